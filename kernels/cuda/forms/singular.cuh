// The Cholesky factor of length² + covariance, for a row where that sum is nearly singular. The sum
// would round the lengths away, so the covariance is factored alone, and Givens rotations fold its
// factor into the diagonal of lengths.
#pragma once

#include "forms/double_double.cuh"
#include "forms/widths.cuh"

namespace psi {

// One row's covariance matrix, restricted to some of the input columns.
template <class Column>
struct Covariance {
  PSI_INLINE double operator()(int q, int r) const { return matrix[column(q) * order + column(r)]; }
  const double* matrix;
  Index order;
  Column column;
};

class SingularFactor {
 public:
  PSI_INLINE SingularFactor(Scratch& scratch, int dims)
      : dims_(dims),
        high_(scratch, dims),
        low_(scratch, dims),
        column_(scratch.lane_array(dims)),
        column_low_(scratch.lane_array(dims)) {}

  // Writes the factor, scaled by the widths.
  template <class Column>
  PSI_INLINE void find(const Covariance<Column>& covariance, const Widths& widths,
                       const Triangle& factor) const {
    // This floor keeps the squared inverse finite. It changes only results that are below it.
    constexpr double kMinHeight = 1e-100;
    PSI_LOOP for (int q = 0; q < dims_; ++q) {
      PSI_LOOP for (int r = 0; r <= q; ++r) {
        set_remainder(q, r, {covariance(q, r), 0});
        factor(q, r) = r == q ? at_least(widths.height[q], kMinHeight) : 0;
      }
    }
    PSI_LOOP for (int rank = 0; rank < dims_ && take_column(covariance); ++rank) {
      PSI_LOOP for (int q = 0; q < dims_; ++q) column_[q] *= widths.inverse[q];
      rotate_column_into(factor);
    }
  }

 private:
  // The Schur complements of a nearly singular matrix cancel to their last digits.
  PSI_INLINE DoubleDouble remainder(int q, int r) const {
    return {high_.symmetric(q, r), low_.symmetric(q, r)};
  }
  PSI_INLINE void set_remainder(int q, int r, DoubleDouble value) const {
    high_(q, r) = value.high, low_(q, r) = value.low;
  }
  PSI_INLINE DoubleDouble column(int q) const { return {column_[q], column_low_[q]}; }

  // Takes one Cholesky step, pivoting on the largest remaining variance. Returns false if it is 0.
  template <class Column>
  PSI_INLINE bool take_column(const Covariance<Column>& covariance) const {
    const double rounding = dims_ * 0x1p-100;
    int pivot = 0;
    PSI_LOOP for (int q = 0; q < dims_; ++q) {
      if (high_(q, q) <= rounding * fabs(covariance(q, q))) set_remainder(q, q, {0, 0});
      if (high_(q, q) > high_(pivot, pivot)) pivot = q;
    }
    if (high_(pivot, pivot) == 0) return false;
    const DoubleDouble deviation = square_root(remainder(pivot, pivot));
    PSI_LOOP for (int q = 0; q < dims_; ++q) {
      const DoubleDouble limit = square_root(remainder(q, q));
      DoubleDouble entry = remainder(q, pivot) / deviation;
      const DoubleDouble bound = entry.high < 0 ? -limit : limit;
      // Only rounding takes a correlation past 1.
      if ((entry - bound).high * copysign(1.0, entry.high) > 0) entry = bound;
      column_[q] = entry.high, column_low_[q] = entry.low;
    }
    PSI_LOOP for (int q = 0; q < dims_; ++q) {
      PSI_LOOP for (int r = 0; r <= q; ++r)
          set_remainder(q, r, remainder(q, r) - column(q) * column(r));
    }
    return true;
  }

  PSI_INLINE void rotate_column_into(const Triangle& factor) const {
    PSI_LOOP for (int q = 0; q < dims_; ++q) {
      const double diagonal = factor(q, q), entry = column_[q];
      const double length = sqrt(diagonal * diagonal + entry * entry);
      const double cosine = diagonal / length, sine = entry / length;
      factor(q, q) = length;
      PSI_LOOP for (int r = q + 1; r < dims_; ++r) {
        const double kept = factor(r, q), added = column_[r];
        factor(r, q) = cosine * kept + sine * added;
        column_[r] = cosine * added - sine * kept;
      }
    }
  }

  const int dims_;
  Triangle high_, low_;
  LaneArray column_, column_low_;
};

}  // namespace psi
