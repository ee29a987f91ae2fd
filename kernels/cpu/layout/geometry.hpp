// The lengthscales and inducing points of one pair of RBFs: all that does not depend on the rows.
//
// Everything is formed from ratios of lengths, never from 1 / lengthscale², which overflows at
// lengthscales that optimisers do visit. docs/maths.rst derives the formulas.
#pragma once

#include <cfloat>
#include <cmath>
#include <vector>

#include "layout/problem.hpp"
#include "parallel/products.hpp"

namespace psi {

// A scaled distance this large already gives 0. Capping it keeps 0 * distance finite.
constexpr double kFar = 1e8;

// One input column that at least one of the two kernels reads.
struct Dimension {
  Index column;
  double length[2];      // by side; infinite where that side ignores the column
  double joint_length;   // lengthscale of the product of the two kernels
  double root_share[2];  // square root of each side's share of the joint precision
  double gap_scale;      // 1 / hypot(left length, right length)

  double max_gap = 0;  // the largest distance between inducing points, times gap_scale

  Dimension(Index input_column, double left, double right) : column(input_column) {
    length[kLeft] = std::max(std::fabs(left), DBL_TRUE_MIN);
    length[kRight] = std::max(std::fabs(right), DBL_TRUE_MIN);
    const Side shorter = length[kLeft] < length[kRight] ? kLeft : kRight;
    const double ratio = length[shorter] / length[other(shorter)];
    root_share[shorter] = 1 / std::sqrt(1 + ratio * ratio);
    root_share[other(shorter)] = ratio * root_share[shorter];
    joint_length = std::max(length[shorter] * root_share[shorter], DBL_TRUE_MIN);
    gap_scale = std::min(root_share[shorter] / length[other(shorter)], DBL_MAX);
  }

  double share(Side side) const { return root_share[side] * root_share[side]; }
};

class Geometry {
 public:
  explicit Geometry(const Problem& pair)
      : problem(pair), symmetric(pair.symmetric), points{pair.points[kLeft], pair.points[kRight]} {
    dimensions.reserve(pair.columns);
    for (Index column = 0; column < pair.columns; ++column) {
      const double left = pair.has_left() ? pair.lengths[kLeft][column] : INFINITY;
      const double right = pair.lengths[kRight][column];
      if (!std::isinf(left) || !std::isinf(right)) dimensions.emplace_back(column, left, right);
    }
    dims = static_cast<Index>(dimensions.size());
    dim_vectors = divide_up(dims, kLanes);
    pairs = symmetric ? points[kRight] * (points[kRight] + 1) / 2 : points[kLeft] * points[kRight];
    lines = line(kLeft, points[kLeft]);
    pack();
  }

  // Writes a line for each dimension, with a side's points along the lanes. The last point pads it.
  void lay_along_lanes(Side side, const Table& target) const {
    for (Index q = 0; q < dims; ++q)
      for (Index m = 0; m < target.width * kLanes; ++m)
        lanes(target[q])[m] = coordinate(side, std::min(m, points[side] - 1), q);
  }

  Index bytes() const { return workspace_.bytes(); }

  // Tables of points list the right points first, and then the left ones unless they are the same.
  Index line(Side side, Index m) const {
    return side == kLeft && !symmetric ? points[kRight] + m : m;
  }
  const Vec* point(Side side, Index m) const { return inducing_[line(side, m)]; }
  Table packed(Side side) const { return inducing_.part(line(side, 0), points[side]); }
  double coordinate(Side side, Index m, Index q) const { return lanes(point(side, m))[q]; }
  // The place of entry (q, r) in a row's full covariance.
  Index entry(Index q, Index r) const {
    return dimensions[q].column * problem.columns + dimensions[r].column;
  }
  const Vec* gap_scales() const { return gap_scales_[0]; }

  // A symmetric pair visits one triangle and keeps one copy of what belongs to a side.
  Index first_right(Index left) const { return symmetric ? left : 0; }
  template <class Visit>
  void for_each_side(Visit&& visit) const {
    if (!symmetric) visit(kLeft);
    visit(kRight);
  }

  bool cancelled() const { return is_cancelled(problem); }

  const Problem& problem;
  const bool symmetric;
  const Index points[2];
  std::vector<Dimension> dimensions;
  Index dims, dim_vectors, pairs, lines;

 private:
  // Lays the inducing points out with the active dimensions along the lanes. The constant side has
  // one point, at the origin.
  void pack() {
    gap_scales_ = workspace_.table(1, dim_vectors);
    inducing_ = workspace_.table(lines, dim_vectors);
    gap_scales_.clear();
    inducing_.clear();
    for (Index q = 0; q < dims && !cancelled(); ++q) {
      lanes(gap_scales_[0])[q] = dimensions[q].gap_scale;
      double lowest = INFINITY, highest = -INFINITY;
      for_each_side([&](Side side) {
        for (Index m = 0; problem.inducing[side] && m < points[side]; ++m) {
          const double z = problem.inducing[side][m * problem.columns + dimensions[q].column];
          lanes(inducing_[line(side, m)])[q] = z;
          lowest = std::min(lowest, z);
          highest = std::max(highest, z);
        }
      });
      dimensions[q].max_gap = std::min((highest - lowest) * dimensions[q].gap_scale, kFar);
    }
  }

  Workspace workspace_{Workspace::kAllocate};
  Table gap_scales_, inducing_;
};

// One table for each side, with `lines` lines for each point, padded to a multiple of kGroup.
struct SideTables {
  SideTables() = default;
  SideTables(const Geometry& geometry, Workspace& workspace, Index lines, Index width) {
    geometry.for_each_side([&](Side side) {
      of[side] = workspace.table(round_up(geometry.points[side] * lines, kGroup), width);
    });
    if (geometry.symmetric) of[kLeft] = of[kRight];
  }

  const Table& operator[](Side side) const { return of[side]; }
  void clear() const {
    of[kRight].clear();
    if (of[kLeft].data != of[kRight].data) of[kLeft].clear();
  }

  Table of[2];
};

}  // namespace psi
