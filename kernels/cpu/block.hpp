// A block of input rows, laid along the lanes, and the sums that its backward pass builds up.
#pragma once

#include "geometry.hpp"

namespace psi {

constexpr int kGroup = 4;  // a block is a whole number of groups of this many vectors

struct Block {
  Index first;  // row
  Index rows;   // lanes beyond these repeat the last row, with zero weight
  Index vectors;

  // target[row] = source[first + row], for a column of an array with `stride` values a row.
  void gather(const double* source, Index stride, Vec* target) const {
    for (Index row = 0; row < vectors * kLanes; ++row)
      lanes(target)[row] = source[(first + std::min(row, rows - 1)) * stride];
  }

  // The reverse, for vector i alone: target[first + row, column] += value[row], unless it is null.
  void scatter_add(Index i, Vec value, double* target, Index column, Index stride) const {
    if (!target) return;
    for (Index lane = 0; lane < std::min<Index>(kLanes, rows - i * kLanes); ++lane)
      target[(first + i * kLanes + lane) * stride + column] += value[lane];
  }
};

// How the variance of each row widens the joint kernel in each dimension.
struct Widths {
  Widths(const Geometry& geometry, Workspace& workspace, Index vectors)
      : mean(workspace.table(geometry.dims, vectors)),
        inverse(workspace.table(geometry.dims, vectors)),
        height(workspace.table(geometry.dims, vectors)),
        blur(workspace.table(geometry.dims, vectors)) {}

  void load(const Geometry& geometry, const Block& block) const {
    constexpr double kHuge = 1e300;  // stands in for infinity, whose limits it shares
    const Problem& problem = geometry.problem;
    const Index columns = problem.columns;
    const bool full = problem.form == PSI_FULL_GAUSSIAN;
    for (Index q = 0; q < geometry.dims; ++q) {
      const Index column = geometry.dimensions[q].column;
      block.gather(problem.mean + column, columns, mean[q]);
      block.gather(problem.variance + (full ? column * (columns + 1) : column),
                   full ? columns * columns : columns, blur[q]);
      const Vec length = splat(geometry.dimensions[q].joint_length);
      for (Index i = 0; i < block.vectors; ++i) {
        // A covariance that is singular up to rounding may have a diagonal entry just below 0.
        const Vec variance = full ? at_least(blur[q][i], Vec{}) : blur[q][i];
        const Vec deviation = sqrt(at_most(variance, splat(kHuge)));
        const Vec larger = at_least(deviation, length);
        const Vec ratio = at_most(deviation, length) / larger;
        const Vec width = larger * sqrt(fma(ratio, ratio, splat(1)));
        const Vec root_blur = deviation / width;
        mean[q][i] = clamp(mean[q][i], kHuge);
        inverse[q][i] = at_most(1 / width, splat(DBL_MAX));
        height[q][i] = length / width;
        blur[q][i] = root_blur * root_blur;
      }
    }
  }

  Table mean;
  Table inverse;  // 1 / width, where width² = joint length² + variance
  Table height;   // joint length / width
  Table blur;     // variance / width², or 1 - height²
};

// Gradients that sum over rows. Lanes are kept apart until the block ends.
struct SharedGradients {
  SharedGradients(const Geometry& geometry, Workspace& workspace)
      : inducing(workspace.table(geometry.lines, geometry.dims)),
        log_length(workspace.table(2, geometry.dims)) {}

  static Index size(const Geometry& geometry) { return (geometry.lines + 2) * geometry.dims + 1; }

  void clear() {
    inducing.clear();
    log_length.clear();
    total = Vec{};
  }

  void store(double* partial) const {
    for (const Table& table : {inducing, log_length})
      for (Index i = 0; i < table.count * table.width; ++i) *partial++ = sum_lanes(table.data[i]);
    *partial = sum_lanes(total);
  }

  static void add_stored(const Geometry& geometry, const double* partial, const PsiGradients& to) {
    const Index dims = geometry.dims;
    add(
        geometry, to, [&](Index line, Index q) { return partial[line * dims + q]; },
        [&](Side side, Index q) { return partial[(geometry.lines + side) * dims + q]; },
        partial[size(geometry) - 1]);
  }

  void add_to(const Geometry& geometry, const PsiGradients& to) const {
    add(
        geometry, to, [&](Index line, Index q) { return sum_lanes(inducing[line][q]); },
        [&](Side side, Index q) { return sum_lanes(log_length[side][q]); }, sum_lanes(total));
  }

  template <class ByLine, class BySide>
  static void add(const Geometry& geometry, const PsiGradients& to, ByLine&& of_inducing,
                  BySide&& of_log_length, double objective) {
    const Problem& problem = geometry.problem;
    const auto add_line = [&](double* target, Index line, auto&& gradient) {
      for (Index q = 0; target && q < geometry.dims; ++q)
        target[line * problem.columns + geometry.dimensions[q].column] +=
            problem.scale * gradient(q);
    };
    geometry.for_each_side([&](Side side) {
      for (Index m = 0; m < geometry.points[side]; ++m)
        add_line(to.sides[side].inducing, m,
                 [&](Index q) { return of_inducing(geometry.line(side, m), q); });
    });
    for (const Side side : {kLeft, kRight}) {
      add_line(to.sides[side].log_lengths, problem.term[side],
               [&](Index q) { return of_log_length(side, q); });
      if (double* scales = to.sides[side].scales)
        scales[problem.term[side]] += objective * problem.side_scale[other(side)];
    }
  }

  Table inducing;    // by Geometry::line and dimension
  Table log_length;  // by side and dimension
  Vec total{};       // the objective at unit scale
};

}  // namespace psi
