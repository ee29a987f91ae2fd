// A block of input rows with one row in each SIMD lane, and the widths that their variances give.
#pragma once

#include <optional>

#include "layout/gradients.hpp"

namespace psi {

struct Block {
  Index first;  // row
  Index rows;   // lanes beyond these repeat the last row, with zero weight
  Index vectors;

  // target[row] = source[first + row], for a column of an array with `stride` values a row.
  void gather(const double* source, Index stride, Vec* target) const {
    for (Index row = 0; row < vectors * kLanes; ++row)
      lanes(target)[row] = source[(first + std::min(row, rows - 1)) * stride];
  }

  // Gathers several neighbouring columns, each into one line of `target`.
  void gather_columns(const double* source, Index stride, const Table& target) const {
    const Index squares = target.count / kLanes * kLanes;
    for (Index i = 0; i < vectors; ++i) {
      for (Index column = 0; column < squares; column += kLanes) {
        Vec square[kLanes];
        PSI_UNROLL for (int lane = 0; lane < kLanes; ++lane) square[lane] = load_unaligned(
            source + (first + std::min(i * kLanes + lane, rows - 1)) * stride + column);
        transpose(square);
        PSI_UNROLL for (int lane = 0; lane < kLanes; ++lane) target[column + lane][i] =
            square[lane];
      }
    }
    for (Index column = squares; column < target.count; ++column)
      gather(source + column, stride, target[column]);
  }

  // Reverses `gather_columns`, with a factor for each row. It adds to the target or overwrites it.
  template <bool kAdds>
  void scatter_columns(const Table& source, const Vec* factors, double* target,
                       Index stride) const {
    const Index squares = source.count / kLanes * kLanes;
    for (Index i = 0; i * kLanes < rows; ++i) {
      double* lines = target + (first + i * kLanes) * stride;
      const Index valid = std::min<Index>(kLanes, rows - i * kLanes);
      for (Index column = 0; column < squares; column += kLanes) {
        Vec square[kLanes];
        PSI_UNROLL for (int lane = 0; lane < kLanes; ++lane) square[lane] =
            source[column + lane][i] * factors[i];
        transpose(square);
        PSI_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          if (lane >= valid) break;
          double* place = lines + lane * stride + column;
          store_unaligned(place, kAdds ? square[lane] + load_unaligned(place) : square[lane]);
        }
      }
      for (Index column = squares; column < source.count; ++column) {
        const Vec values = source[column][i] * factors[i];
        for (Index lane = 0; lane < valid; ++lane) {
          double& place = lines[lane * stride + column];
          place = kAdds ? values[lane] + place : values[lane];
        }
      }
    }
  }

  // Gathers each column of the problem's weights into a line of `target`, with 0 for the padding.
  void gather_weights(const Problem& problem, const Table& target) const {
    if (problem.weights) gather_columns(problem.weights, target.count, target);
    for (Index k = 0; k < target.count; ++k) {
      if (!problem.weights) std::fill_n(target[k], vectors, splat(1));
      std::fill(lanes(target[k]) + rows, lanes(target[k] + vectors), 0.0);
    }
  }

  // Reverses `gather` for vector i alone. It adds to the target, unless that is null.
  void scatter_add(Index i, Vec value, double* target, Index column, Index stride) const {
    if (!target) return;
    for (Index lane = 0; lane < std::min<Index>(kLanes, rows - i * kLanes); ++lane)
      target[(first + i * kLanes + lane) * stride + column] += value[lane];
  }
};

// Averaging an RBF over N(mean, variance) gives a wider and lower RBF, in each row and dimension.
struct Widths {
  Widths(const Geometry& geometry, Workspace& workspace, Index vectors)
      : mean(workspace.table(geometry.dims, vectors)),
        inverse(workspace.table(geometry.dims, vectors)),
        height(workspace.table(geometry.dims, vectors)),
        blur(workspace.table(geometry.dims, vectors)) {}

  // With a `side`, that side's own lengths take the place of the joint ones.
  void load(const Geometry& geometry, const Block& block, std::optional<Side> side = {}) const {
    constexpr double kHuge = 1e300;  // stands in for infinity, and gives the same results
    const Problem& problem = geometry.problem;
    const Index columns = problem.columns;
    const bool full = problem.form == PSI_FULL_GAUSSIAN;
    for (Index q = 0; q < geometry.dims; ++q) {
      const Index column = geometry.dimensions[q].column;
      block.gather(problem.mean + column, columns, mean[q]);
      block.gather(problem.variance + (full ? column * (columns + 1) : column),
                   full ? columns * columns : columns, blur[q]);
      const Dimension& dimension = geometry.dimensions[q];
      const Vec length =
          splat(side ? std::min(dimension.length[*side], kHuge) : dimension.joint_length);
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

}  // namespace psi
