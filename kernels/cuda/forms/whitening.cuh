// The inverse Cholesky factor of length² + covariance, scaled by the widths to a unit diagonal.
// The covariance itself is never inverted, so it may be singular.
#pragma once

#include "forms/singular.cuh"

namespace psi {

// Factors the matrix whose lower triangle `entry` gives. Returns whether it is positive definite.
template <class Entry>
PSI_INLINE bool cholesky(int order, Entry entry, const Triangle& factor) {
  PSI_LOOP for (int q = 0; q < order; ++q) {
    PSI_LOOP for (int r = 0; r <= q; ++r) {
      double value = entry(q, r);
      PSI_LOOP for (int k = 0; k < r; ++k) value -= factor(q, k) * factor(r, k);
      if (r == q && !(value > 0)) return false;
      factor(q, r) = r == q ? sqrt(value) : value / factor(r, r);
    }
  }
  return true;
}

class Whitening {
 public:
  PSI_INLINE Whitening(Scratch& scratch, int dims)
      : widths(scratch, dims),
        matrix(scratch, dims),
        dims_(dims),
        factor_(scratch, dims),
        singular_(scratch, dims) {}

  // Set the widths first.
  template <class Column>
  PSI_INLINE void load(const Covariance<Column>& covariance) const {
    const auto scaled = [&](int q, int r) {
      return q == r ? 1 : covariance(q, r) * widths.inverse[q] * widths.inverse[r];
    };
    if (cholesky(dims_, scaled, factor_) && invert_factor()) return;
    singular_.find(covariance, widths, factor_);
    invert_factor();
  }

  // Returns the product of the lengths, over the determinant of the unscaled factor.
  PSI_INLINE double height() const {
    double product = 1;
    PSI_LOOP for (int q = 0; q < dims_; ++q) product *= widths.height[q] * matrix(q, q);
    return product;
  }

  // Returns entry (q, r) of the inverse of the scaled length² + covariance, for r <= q.
  PSI_INLINE double precision(int q, int r) const {
    double total = 0;
    PSI_LOOP for (int k = q; k < dims_; ++k) total = fma(matrix(k, q), matrix(k, r), total);
    return total;
  }

  // Returns entry (q, q) of the gain, covariance (length² + covariance)⁻¹.
  PSI_INLINE double gain_diagonal(int q) const {
    const double height_sq = widths.height[q] * widths.height[q];
    if (!(widths.blur[q] < 0.5)) return 1 - height_sq * precision(q, q);
    // That form cancels at long lengths. Each term of this one shrinks as 1 / length².
    double unexplained = widths.blur[q], later = 0;
    PSI_LOOP for (int r = 0; r < q; ++r) unexplained -= factor_(q, r) * factor_(q, r);
    PSI_LOOP for (int k = q + 1; k < dims_; ++k) later = fma(matrix(k, q), matrix(k, q), later);
    return unexplained * matrix(q, q) * matrix(q, q) - height_sq * later;
  }

  Widths widths;
  Triangle matrix;

 private:
  // Returns false if the inverse magnifies the matrix's rounding errors too much.
  PSI_INLINE bool invert_factor() const {
    constexpr double kMaxMagnification = 1e3;
    bool is_accurate = true;
    PSI_LOOP for (int q = 0; q < dims_; ++q) {
      const double inverse = matrix(q, q) = 1 / factor_(q, q);
      double norm = inverse * inverse;
      PSI_LOOP for (int r = 0; r < q; ++r) {
        double value = 0;
        PSI_LOOP for (int k = r; k < q; ++k) value -= factor_(q, k) * matrix(k, r);
        matrix(q, r) = value *= inverse;
        norm = fma(value, value, norm);
      }
      is_accurate &= norm <= kMaxMagnification;
    }
    return is_accurate;
  }

  const int dims_;
  Triangle factor_;
  SingularFactor singular_;
};

}  // namespace psi
