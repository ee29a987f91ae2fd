// The inverse Cholesky factor of length² + covariance for each row, scaled to a unit diagonal.
#pragma once

#include "inputs/singular.hpp"

namespace psi {

class Whitening {
 public:
  Whitening(const Geometry& geometry, Workspace& workspace, Index vectors)
      : widths(geometry, workspace, vectors),
        height(workspace.table(1, vectors)),
        geometry_(geometry),
        dims_(geometry.dims),
        matrix_(workspace.table(dims_ * dims_, vectors)),
        factor_(workspace.table(dims_, dims_)),
        gain_diagonal_(workspace.table(dims_, vectors)),
        singular_(geometry, workspace) {}

  // The lengths are the joint ones, or those of one `side`.
  void load(const Block& block, std::optional<Side> side = {}) const {
    widths.load(geometry_, block, side);
    const Problem& problem = geometry_.problem;
    for (Index q = 0; q < dims_ && !geometry_.cancelled(); ++q)
      for (Index r = 0; r < q; ++r)
        block.gather(problem.variance + geometry_.entry(q, r), problem.columns * problem.columns,
                     matrix_[q * dims_ + r]);
    for (Index i = 0; i < block.vectors; ++i) factorise(block, i);
  }

  // Entry (q, r) for vector i of the rows, where r <= q.
  Vec& matrix(Index q, Index r, Index i) const { return matrix_[q * dims_ + r][i]; }

  // Entry (q, q) of covariance (length² + covariance)⁻¹. Each of its terms shrinks as 1 / length².
  Vec gain(Index q, Index i) const {
    Vec later_precision{};
    for (Index k = q + 1; k < dims_; ++k)
      later_precision = fma(matrix(k, q, i), matrix(k, q, i), later_precision);
    return gain_diagonal_[q][i] - widths.height[q][i] * widths.height[q][i] * later_precision;
  }

  const Widths widths;
  const Table height;  // Π length / √det(length² + covariance)

 private:
  // Replaces the covariance by the inverse Cholesky factor of joint length² + covariance, scaled
  // to a unit diagonal. The covariance itself is never inverted, so it may be singular.
  void factorise(const Block& block, Index i) const {
    constexpr double kMaxMagnification = 1e3;  // of the rounding errors in the matrix
    factorise_sum(i);
    const Vec magnification = invert_factor(i);
    bool changed = false;
    for (Index lane = 0; lane < kLanes; ++lane) {
      if (magnification[lane] <= kMaxMagnification) continue;
      changed = true;
      if (i * kLanes + lane < block.rows) {
        singular_.find(block, i * kLanes + lane, widths, factor_);
      } else {  // padding has no weight, and need only be finite
        for (Index q = 0; q < dims_; ++q)
          for (Index r = 0; r <= q; ++r) factor_[q][r][lane] = q == r;
      }
    }
    if (!changed) return;
    for (Index q = 0; q < dims_; ++q) matrix(q, q, i) = 1 / factor_[q][q];
    invert_factor(i);
  }

  // Leaves the factor in `factor_`, and the diagonal of its inverse in the matrix.
  void factorise_sum(Index i) const {
    for (Index q = 0; q < dims_ && !geometry_.cancelled(); ++q) {
      Vec pivot = splat(1);
      for (Index r = 0; r < q; ++r) {
        Vec value = matrix(q, r, i) * widths.inverse[q][i] * widths.inverse[r][i];
        for (Index k = 0; k < r; ++k) value -= factor_[q][k] * factor_[r][k];
        factor_[q][r] = value * matrix(r, r, i);
        pivot -= factor_[q][r] * factor_[q][r];
      }
      factor_[q][q] = sqrt(pivot);
      matrix(q, q, i) = 1 / factor_[q][q];
    }
  }

  // Returns the largest squared norm of a line of the inverse, or NaN if a pivot was negative.
  Vec invert_factor(Index i) const {
    Vec product = splat(1), largest{};
    for (Index q = 0; q < dims_ && !geometry_.cancelled(); ++q) {
      const Vec inverse = matrix(q, q, i), ratio = widths.height[q][i] * inverse;
      Vec norm = inverse * inverse, unexplained = widths.blur[q][i];
      for (Index r = 0; r < q; ++r) {
        Vec value{};
        for (Index k = r; k < q; ++k) value -= factor_[q][k] * matrix(k, r, i);
        matrix(q, r, i) = value * inverse;
        norm = fma(matrix(q, r, i), matrix(q, r, i), norm);
        unexplained -= factor_[q][r] * factor_[q][r];
      }
      product *= ratio;
      largest = at_least(norm, largest);
      // The two forms are equal. The second cancels at long lengths, and the first at short ones.
      gain_diagonal_[q][i] =
          widths.blur[q][i] < 0.5 ? unexplained * inverse * inverse : 1 - ratio * ratio;
    }
    height[0][i] = product;
    return largest;
  }

  const Geometry& geometry_;
  const Index dims_;
  Table matrix_, factor_;
  Table gain_diagonal_;  // 1 - (height / the factor's diagonal)², by dimension
  SingularFactor singular_;
};

}  // namespace psi
