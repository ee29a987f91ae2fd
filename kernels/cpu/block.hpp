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

  // The reverse, for vector i alone: target[first + row] += value[row].
  void scatter_add(Index i, Vec value, double* target, Index stride) const {
    for (Index lane = 0; lane < std::min<Index>(kLanes, rows - i * kLanes); ++lane)
      target[(first + i * kLanes + lane) * stride] += value[lane];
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
    const PsiProblem& problem = geometry.problem;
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
      : inducing(workspace.table(geometry.problem.points + 1, geometry.dims)),
        log_length(workspace.table(2, geometry.dims)) {}

  static Index size(const Geometry& geometry) {
    return (geometry.problem.points + 2) * geometry.dims + 1;
  }

  void clear() {
    inducing.clear();
    log_length.clear();
    total = Vec{};
  }

  void store(double* partial) const {
    for (Index i = 0; i < (inducing.count - 1) * inducing.width; ++i)
      *partial++ = sum_lanes(inducing.data[i]);
    for (Index i = 0; i < 2 * log_length.width; ++i) *partial++ = sum_lanes(log_length.data[i]);
    *partial = sum_lanes(total);
  }

  static void add_stored(const Geometry& geometry, const double* partial, const PsiGradients& to) {
    const PsiProblem& problem = geometry.problem;
    const auto add_lines = [&](double* target, Index lines) {
      for (Index line = 0; line < lines; ++line)
        for (const Dimension& dimension : geometry.dimensions)
          target[line * problem.columns + dimension.column] += problem.scale * *partial++;
    };
    add_lines(to.inducing, problem.points);
    add_lines(to.parameters, 2);
    to.parameters[2 * problem.columns] += *partial;
  }

  Table inducing;    // by Geometry::line and dimension
  Table log_length;  // by side and dimension
  Vec total{};       // the objective at unit scale
};

}  // namespace psi
