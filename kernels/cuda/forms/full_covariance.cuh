// The covariance under Gaussian inputs with full covariances, by Mehler's formula.
//
// Whiten each side's residual by its own length² + covariance, and stack the two as w. That has
// the covariance I + R, where R is 0 but for the blocks that join the sides. With
// D = (I + R)⁻¹ - I, which has R as a factor, the result is psi1 psi1' (exp(δ) - 1), where
//   δ = -(wᵀ D w + log det(I + R)) / 2.
// That would lose digits in a row so wide that I + R is nearly singular. Such a row takes δ = -∞,
// and is deferred to a sweep of psi2, which then far exceeds psi1 psi1'.
#pragma once

#include "forms/full_gaussian.cuh"

namespace psi {

class FullCovariance {
  static constexpr int kOrder = 2 * kDims;
  // After w, a point has what multiplies the other end's w in δ, and its own part of δ.
  static constexpr int kCoupling = kDims, kExponent = 2 * kDims, kPsi1 = kExponent + 1;
  // With V the upstream gradient times psi2, the first sums are of V times the other end's w.
  static constexpr int kOfPsi2 = kDims, kOfValue = kDims + 1;

 public:
  static constexpr int kFactors = kPsi1 + 1, kSums = kOfValue + 1, kGapWeights = 0;

  struct Evaluated {
    Real value, psi2;
  };

  static __device__ constexpr int pairs_in_flight(bool) { return kDims <= 10 ? 2 : 1; }

  PSI_INLINE explicit FullCovariance(Warp& warp)
      : warp_(warp),
        left_(warp),
        right_(warp),
        dmean_(warp),
        dwhite_(warp),
        D_(warp.scratch, kOrder, kOrder),
        moments_(warp.scratch, kOrder, kOrder),
        own_moments_(warp.scratch, kOrder, kDims),
        work_(warp.scratch, kOrder, kOrder),
        factor_(warp.scratch, kOrder) {}

  PSI_INLINE void load_row() {
    for_each_side([&](Side side) {
      row(side).load_row([&](const Dimension& each) { return at_most(each.length[side], kHuge); });
      heights_[side] = row(side).height();
    });
    correlate();
    const bool is_narrow = solve();
    if (!is_narrow && warp_.is_active) warp_.sweep.deferred[warp_.row] = 1;
    for_each_entry([&](int a, int b) {
      if (!is_narrow) D_(a, b) = 0;
      moments_(a, b) = own_moments_(a, b % kDims) = dmean_[b % kDims] = 0;
    });
    log_det_ = is_narrow ? log_det_ : kFar, of_psi2_ = 0;
  }

  PSI_INLINE double height() const { return 1; }
  PSI_INLINE double weighted_blur(int) const { return 0; }

  PSI_INLINE double prepare(Side side, Index point, Strided<Real> factors) const {
    const int own = side * kDims, far = other(side) * kDims;
    PSI_EACH_DIM(q) factors[q] = row(side).residual(side, point, q, 1);
    row(side).whiten(factors);
    double squares = 0, exponent = log_det_ / 2;
    PSI_LOOP for (int q = 0; q < kDims; ++q) {
      squares += factors[q] * factors[q];
      exponent += factors[q] * times_D(own + q, own, factors);
      factors[kCoupling + q] = 2 * kHalfLog2e * times_D(far + q, own, factors);
    }
    factors[kExponent] = kHalfLog2e * exponent;
    return factors[kPsi1] = heights_[side] * power_of_two(kHalfLog2e * clamp(squares, kFar));
  }

  // psi2 is at most either psi1, so the power is capped only where both are 0.
  template <class Pair>
  PSI_INLINE Evaluated evaluate(const Pair& pair) const {
    Real exponent = pair.left(kExponent) + pair.right(kExponent);
    PSI_EACH_DIM(q) exponent = fma(pair.left(kCoupling + q), pair.right(q), exponent);
    const Real X = power_less_one(clamp(exponent, 1023)), first = pair.left(kPsi1),
               second = pair.right(kPsi1);
    return {first * (second * X), first * fma(second, X, second)};
  }

  template <class Pair>
  PSI_INLINE void pair_vjp(const Pair& pair, const Evaluated& found, Real upstream) const {
    const Real weight = upstream * found.psi2;
    pair.add(kOfPsi2, weight), pair.add(kOfValue, upstream * found.value);
    PSI_EACH_DIM(q) pair.add(q, weight * pair.right(q), weight * pair.left(q));
  }

  PSI_INLINE void point_vjp(const PointSums& of, LaneArray dz) {
    const int own = of.side * kDims, far = other(of.side) * kDims;
    const double of_psi2 = of[kOfPsi2], of_value = of[kOfValue];
    of_psi2_ += 0.5 * of_psi2;  // A pair has two ends.
    PSI_LOOP for (int q = 0; q < kDims; ++q) {
      const double w = of.factors[q];
      dwhite_[q] =
          -(of_value * w + of_psi2 * times_D(own + q, own, of.factors) + times_D(own + q, far, of));
      PSI_LOOP for (int r = 0; r < kDims; ++r) {
        moments_(own + q, own + r) += of_psi2 * w * of.factors[r];
        moments_(own + q, far + r) += w * of[r];
        own_moments_(own + q, r) += of_value * w * of.factors[r];
      }
    }
    const FullRow& end = row(of.side);
    PSI_LOOP for (int q = 0; q < kDims; ++q) {
      dz[q] = -sum(q, kDims, [&](int r) { return end.matrix(r, q) * dwhite_[r]; }) *
              end.widths.inverse[q];
      dmean_[q] -= dz[q];
    }
  }

  // With S = Σ V w wᵀ and F = D S, twice the gradient for the covariance of w is
  //   F + Fᵀ + F D - D Σ V,  plus S across the sides, and Σ upstream value (w wᵀ - I) within each.
  template <class Gaps>
  PSI_INLINE void row_vjp(double total, Gaps) const {
    if (warp_.sweep.shares_points()) share_between_sides();
    for_each_entry([&](int a, int b) {
      work_(a, b) = sum(0, kOrder, [&](int k) { return D_(a, k) * moments_(k, b); });
    });
    for_each_entry([&](int a, int b) {
      const double direct = a / kDims == b / kDims ? own_moments_(a, b % kDims) : moments_(a, b);
      moments_(a, b) = direct + work_(a, b) + work_(b, a) - of_psi2_ * D_(a, b) +
                       sum(0, kOrder, [&](int k) { return work_(a, k) * D_(k, b); });
    });
    for (int turn = 0; turn < 2; ++turn)
      unwhiten_and_transpose(turn ? work_ : moments_, turn ? moments_ : work_);
    PSI_LOOP for (int q = 0; q < kDims; ++q) {
      warp_.add_to_row(warp_.sweep.dmean, q, dmean_[q]);
      for_each_side([&](Side side) {
        const int own = side * kDims + q;
        const double height = row(side).widths.height[q];
        warp_.dlog_length(side, q) +=
            height * height * moments_(own, own) + total * row(side).gain_diagonal(q);
      });
      PSI_LOOP for (int r = 0; warp_.sweep.dvariance && r <= q; ++r) covariance_vjp(q, r, total);
    }
  }

 private:
  PSI_INLINE const FullRow& row(Side side) const { return side == kLeft ? left_ : right_; }

  template <class Visit>
  static PSI_INLINE void for_each_entry(Visit visit) {
    PSI_LOOP for (int a = 0; a < kOrder; ++a) {
      PSI_LOOP for (int b = 0; b < kOrder; ++b) visit(a, b);
    }
  }

  // Returns the product of a vector with half of line a of D, from column `first` on.
  template <class Vector>
  PSI_INLINE double times_D(int a, int first, const Vector& vector) const {
    double total = 0;
    PSI_EACH_DIM(r) total = fma(D_(a, first + r), double(vector[r]), total);
    return total;
  }

  // Sets D to -R.
  PSI_INLINE void correlate() const {
    const auto scaled = [&](int q, int r) {
      return left_.covariance()(q < r ? r : q, q < r ? q : r) * left_.widths.inverse[q] *
             right_.widths.inverse[r];
    };
    for_each_entry([&](int a, int b) { D_(a, b) = 0; });
    PSI_LOOP for (int q = 0; q < kDims; ++q) {
      PSI_LOOP for (int r = 0; r < kDims; ++r) {
        work_(q, r) = sum(0, q + 1, [&](int k) { return left_.matrix(q, k) * scaled(k, r); });
        D_(q, kDims + r) = D_(kDims + r, q) =
            -sum(0, r + 1, [&](int k) { return work_(q, k) * right_.matrix(r, k); });
      }
    }
  }

  // Solves (I + R) D = -R in place. Returns whether the row is narrow enough.
  PSI_INLINE bool solve() {
    constexpr double kLeastLogDet = -4.6;  // That is a determinant of 0.01.
    if (!cholesky(kOrder, [&](int a, int b) { return (a == b) - D_(a, b); }, factor_)) return false;
    log_det_ = sum(0, kOrder, [&](int a) {
      return log1p(-sum(0, a, [&](int k) { return factor_(a, k) * factor_(a, k); }));
    });
    for_each_entry([&](int a, int b) {
      D_(a, b) =
          (D_(a, b) - sum(0, a, [&](int k) { return factor_(a, k) * D_(k, b); })) / factor_(a, a);
    });
    for_each_entry([&](int step, int b) {
      const int a = kOrder - 1 - step;
      D_(a, b) = (D_(a, b) - sum(a + 1, kOrder, [&](int k) { return factor_(k, a) * D_(k, b); })) /
                 factor_(a, a);
    });
    return log_det_ > kLeastLogDet;
  }

  // If the points are shared, the left side's moments hold each pair from both of its ends.
  PSI_INLINE void share_between_sides() const {
    for_each_entry([&](int a, int b) {
      if (a >= kDims) return;
      moments_(kDims + a, (kDims + b) % kOrder) = moments_(a, b) *= 0.5;
      if (b < kDims) own_moments_(kDims + a, b) = own_moments_(a, b) *= 0.5;
    });
  }

  PSI_INLINE void unwhiten_and_transpose(Matrix from, Matrix to) const {
    for_each_side([&](Side side) {
      const int own = side * kDims;
      for_each_entry([&](int a, int q) {
        if (q < kDims)
          to(own + q, a) =
              sum(q, kDims, [&](int k) { return from(a, own + k) * row(side).matrix(k, q); });
      });
    });
  }

  // The input's covariance is in all four blocks of that of the stacked residuals.
  PSI_INLINE void covariance_vjp(int q, int r, double total) const {
    double gradient = 0;
    for_each_side([&](Side down) {
      for_each_side([&](Side across) {
        const double own = down == across ? total * row(down).precision(q, r) : 0;
        gradient += (moments_(down * kDims + q, across * kDims + r) - own) *
                    row(down).widths.inverse[q] * row(across).widths.inverse[r];
      });
    });
    left_.add_to_covariance(q, r, 0.5 * gradient);
  }

  const Warp& warp_;
  FullRow left_, right_;
  ByDimension dmean_, dwhite_;
  Matrix D_, moments_, own_moments_, work_;  // The moments are S, and Σ upstream value w wᵀ.
  Triangle factor_;
  double heights_[kSides], log_det_, of_psi2_;
};

}  // namespace psi
