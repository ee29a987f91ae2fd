// The Cholesky factor of joint length² + covariance, for a row where that sum is nearly singular.
// The sum would round the lengths away, so the covariance is factored alone, and Givens rotations
// fold its factor into the diagonal of lengths. Pivots differ by row, so this is scalar code.
#pragma once

#include "inputs/double_double.hpp"
#include "layout/block.hpp"

namespace psi {

class SingularFactor {
 public:
  SingularFactor(const Geometry& geometry, Workspace& workspace)
      : geometry_(geometry),
        dims_(geometry.dims),
        storage_(workspace.table(dims_ + 1, divide_up(dims_ * sizeof(DoubleDouble), sizeof(Vec)))) {
  }

  // Writes the factor, scaled by the widths, to the lane of `factor` that holds this row.
  void find(const Block& block, Index row, const Widths& widths, const Table& factor) const {
    const Index lane = row % kLanes;
    for (Index q = 0; q < dims_; ++q) {
      for (Index r = 0; r <= q; ++r) {
        remainder(q, r) = {covariance(block.first + row, q, r)};
        factor[q][r][lane] = 0;
      }
      factor[q][q][lane] = std::max(lanes(widths.height[q])[row], kMinHeight);
    }
    for (Index rank = 0; rank < dims_ && !geometry_.cancelled(); ++rank) {
      if (!take_column(block.first + row)) return;
      for (Index q = 0; q < dims_; ++q) column()[q].high *= lanes(widths.inverse[q])[row];
      rotate_column_into(factor, lane);
    }
  }

 private:
  // This floor keeps the squared inverse finite. It changes only results that are below it.
  static constexpr double kMinHeight = 1e-100;

  double covariance(Index row, Index q, Index r) const {
    const Index columns = geometry_.problem.columns;
    return geometry_.problem.variance[(row * columns + geometry_.dimensions[q].column) * columns +
                                      geometry_.dimensions[r].column];
  }
  // The Schur complements cancel to their last digits.
  DoubleDouble& remainder(Index q, Index r) const {
    return reinterpret_cast<DoubleDouble*>(storage_[std::max(q, r)])[std::min(q, r)];
  }
  DoubleDouble* column() const { return reinterpret_cast<DoubleDouble*>(storage_[dims_]); }

  // Takes one Cholesky step, pivoting on the largest remaining variance. Returns false if it is 0.
  bool take_column(Index row) const {
    const double rounding = dims_ * 0x1p-100;
    Index pivot = 0;
    for (Index q = 0; q < dims_; ++q) {
      if (remainder(q, q).high <= rounding * std::fabs(covariance(row, q, q))) remainder(q, q) = {};
      if (remainder(q, q).high > remainder(pivot, pivot).high) pivot = q;
    }
    if (remainder(pivot, pivot).high == 0) return false;
    const DoubleDouble deviation = remainder(pivot, pivot).root();
    for (Index q = 0; q < dims_; ++q)  // Only rounding takes a correlation past 1.
      column()[q] = (remainder(q, pivot) / deviation).within(remainder(q, q).root());
    for (Index q = 0; q < dims_; ++q)
      for (Index r = 0; r <= q; ++r) remainder(q, r) = remainder(q, r) - column()[q] * column()[r];
    return true;
  }

  void rotate_column_into(const Table& factor, Index lane) const {
    for (Index q = 0; q < dims_; ++q) {
      const double diagonal = factor[q][q][lane], entry = column()[q].high;
      const double length = std::sqrt(diagonal * diagonal + entry * entry);
      const double cosine = diagonal / length, sine = entry / length;
      factor[q][q][lane] = length;
      for (Index r = q + 1; r < dims_; ++r) {
        const double kept = factor[r][q][lane], added = column()[r].high;
        factor[r][q][lane] = cosine * kept + sine * added;
        column()[r].high = cosine * added - sine * kept;
      }
    }
  }

  const Geometry& geometry_;
  const Index dims_;
  Table storage_;
};

}  // namespace psi
