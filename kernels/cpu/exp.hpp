// Powers of two, several vectors at a time so that the polynomial's latency is hidden.
#pragma once

#include "simd.hpp"

namespace psi {

// Exponents are kept in base two: exp(-x² / 2) = 2^(kHalfLog2e x²).
constexpr double kHalfLog2e = -0.7213475204444817;

// x <- 2^x for x <= 0, within 2 ulp. Gives 0 on underflow and passes NaN through.
template <int kCount>
PSI_INLINE void exp2(Vec (&x)[kCount]) {
  // Chebyshev fit of (2^r - 1) / r on [-1/2, 1/2], highest power first.
  constexpr double kSeries[] = {
      4.4549605981865186e-10, 7.072585949269223e-09, 1.0178062445845774e-07, 1.321544258792169e-06,
      1.525273382983612e-05,  0.0001540353044173605, 0.0013333558146416936,  0.009618129107606888,
      0.0555041086648216,     0.24022650695910097,   0.6931471805599453,     1.0};
  // Adding this rounds to an integer and leaves its biased exponent in the low bits.
  constexpr double kRounder = 0x1.8p52 + 1023;
  Vec whole_power[kCount], fraction[kCount];
  PSI_UNROLL for (int i = 0; i < kCount; ++i) {
    const Vec bounded = at_least(x[i], splat(-1023));  // whose biased exponent spells 0.0
    const Vec rounded = bounded + kRounder;
    fraction[i] = bounded - (rounded - kRounder);
    whole_power[i] = (Vec)((Bits)rounded << 52);
    x[i] = splat(kSeries[0]);
  }
  PSI_UNROLL for (int term = 1; term < 12; ++term) {
    PSI_UNROLL for (int i = 0; i < kCount; ++i) x[i] = fma(x[i], fraction[i], splat(kSeries[term]));
  }
  PSI_UNROLL for (int i = 0; i < kCount; ++i) x[i] *= whole_power[i];
}

// The Taylor series of 2^x, for exponents so near 0 that it beats the range reduction above.
class ShortSeries {
 public:
  static constexpr int kLongest = 12;

  // Shortens the series to what |x| <= bound needs at full precision. False if none is enough.
  bool fit(double bound) {
    double next_term = bound * kLn2;
    for (degree_ = 0; !(next_term <= 0x1p-55); next_term *= bound * kLn2 / (degree_ + 1)) {
      if (++degree_ > kLongest) return false;
      coefficients_[degree_] = coefficients_[degree_ - 1] * kLn2 / degree_;
    }
    return true;
  }

  int degree() const { return degree_; }

  template <int kCount>
  PSI_INLINE void exp2(Vec (&x)[kCount]) const {
    Vec sums[kCount];
    PSI_UNROLL for (int i = 0; i < kCount; ++i) sums[i] = splat(coefficients_[degree_]);
    for (int term = degree_ - 1; term >= 0; --term) {
      const Vec coefficient = splat(coefficients_[term]);
      PSI_UNROLL for (int i = 0; i < kCount; ++i) sums[i] = fma(sums[i], x[i], coefficient);
    }
    PSI_UNROLL for (int i = 0; i < kCount; ++i) x[i] = sums[i];
  }

 private:
  static constexpr double kLn2 = 0.6931471805599453;
  int degree_ = 0;
  double coefficients_[kLongest + 1] = {1};
};

}  // namespace psi
