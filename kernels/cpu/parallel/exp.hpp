// Computes 2^x for several vectors at a time, which hides the latency of the polynomial.
#pragma once

#include <algorithm>
#include <array>

#include "parallel/simd.hpp"

namespace psi {

// Exponents are kept in base two: exp(-x² / 2) = 2^(kHalfLog2e x²).
constexpr double kHalfLog2e = -0.7213475204444817;

// x <- 2^x for x <= 0, within 2 ulp. Gives 0 on underflow and passes NaN through.
// With kMinusOne it gives 2^x - 1, which keeps its relative accuracy near 0, for x < 1023.
#if PSI_HAS_LOOK_UP
template <bool kMinusOne = false, int kCount>
PSI_INLINE void exp2(Vec (&x)[kCount]) {
  // The table holds bits(2^(j / 16)) - bits(1 + j / 16). The shift below adds the latter back.
  const Bits table[] = {
      (Bits)Vec{1.0, 1.0442737824274138, 1.0905077326652577, 1.1387886347566916, 1.189207115002721,
                1.241857812073484, 1.2968395546510096, 1.3542555469368927} -
          (Bits)(1 + Vec{0, 1, 2, 3, 4, 5, 6, 7} / 16),
      (Bits)Vec{1.4142135623730951, 1.4768261459394993, 1.5422108254079407, 1.6104903319492543,
                1.681792830507429, 1.7562521603732995, 1.8340080864093424, 1.9152065613971474} -
          (Bits)(1 + Vec{8, 9, 10, 11, 12, 13, 14, 15} / 16)};
  // Chebyshev fit of (2^r - 1) / r on [-1/32, 1/32], highest power first.
  constexpr double kSeries[] = {0.00015403723980749256, 0.0013333781576784268, 0.009618129106919537,
                                0.0555041086566393,     0.24022650695910075,   0.6931471805599457};
  // Adding this rounds to sixteenths, and leaves them with the biased exponent in the low bits.
  constexpr double kRounder = 0x1.8p48 + 1023;
  Vec power[kCount], fraction[kCount];
  PSI_UNROLL for (int i = 0; i < kCount; ++i) {
    const Vec bounded = at_least(x[i], splat(-1023));  // 2^-1023 gets the bits of 0.0
    const Vec rounded = bounded + kRounder;
    fraction[i] = bounded - (rounded - kRounder);
    power[i] = (Vec)(((Bits)rounded << 48) + look_up(table, (Bits)rounded));
    x[i] = splat(kSeries[0]);
  }
  PSI_UNROLL for (int term = 1; term < 6; ++term) {
    PSI_UNROLL for (int i = 0; i < kCount; ++i) x[i] = fma(x[i], fraction[i], splat(kSeries[term]));
  }
  PSI_UNROLL for (int i = 0; i < kCount; ++i) x[i] =
      fma(x[i] * fraction[i], power[i], kMinusOne ? power[i] - 1 : power[i]);
}
#else
template <bool kMinusOne = false, int kCount>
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
    const Vec bounded = at_least(x[i], splat(-1023));  // 2^-1023 gets the bits of 0.0
    const Vec rounded = bounded + kRounder;
    fraction[i] = bounded - (rounded - kRounder);
    whole_power[i] = (Vec)((Bits)rounded << 52);
    x[i] = splat(kSeries[0]);
  }
  PSI_UNROLL for (int term = 1; term < 12 - kMinusOne; ++term) {
    PSI_UNROLL for (int i = 0; i < kCount; ++i) x[i] = fma(x[i], fraction[i], splat(kSeries[term]));
  }
  PSI_UNROLL for (int i = 0; i < kCount; ++i) x[i] =
      kMinusOne ? fma(x[i] * fraction[i], whole_power[i], whole_power[i] - 1)
                : x[i] * whole_power[i];
}
#endif

// For exponents near 0, the Taylor series of 2^x is faster than the range reduction above.
constexpr int kMaxDegree = PSI_HAS_LOOK_UP ? 8 : 12;
constexpr double kLn2 = 0.6931471805599453;

constexpr auto kTaylor = [] {
  std::array<double, kMaxDegree + 1> coefficients{1};
  for (int term = 1; term <= kMaxDegree; ++term)
    coefficients[term] = coefficients[term - 1] * kLn2 / term;
  return coefficients;
}();

// Returns the degree that gives full precision for |x| <= bound, or kMaxDegree + 1 if none does.
// The series of 2^x - 1 must be accurate relative to its first term, so it is longer.
inline int series_degree(double bound, bool minus_one = false) {
  const double allowed = minus_one ? 0x1p-53 * bound * kLn2 : 0x1p-55;
  int degree = 0;
  for (double next = bound * kLn2; degree <= kMaxDegree && !(next <= allowed && next < 1);)
    next *= bound * kLn2 / (++degree + 1);
  return degree;
}

template <bool kMinusOne = false, int kCount>
PSI_INLINE void short_exp2(Vec (&x)[kCount], int degree) {
  Vec sums[kCount];
  PSI_UNROLL for (int i = 0; i < kCount; ++i) sums[i] = splat(kTaylor[degree]);
  for (int term = degree - 1; term >= kMinusOne; --term) {
    PSI_UNROLL for (int i = 0; i < kCount; ++i) sums[i] = fma(sums[i], x[i], splat(kTaylor[term]));
  }
  PSI_UNROLL for (int i = 0; i < kCount; ++i) x[i] = kMinusOne ? sums[i] * x[i] : sums[i];
}

// The smallest interval that holds all lanes of some vectors. Its radius is NaN if any lane is.
struct Interval {
  Interval(const Vec* x, Index vectors) {
    Vec lowest = x[0], highest = x[0], total = x[0];
    for (Index i = 1; i < vectors; ++i) {
      lowest = at_most(x[i], lowest);
      highest = at_least(x[i], highest);
      total += x[i];
    }
    const double low = *std::min_element(lanes(&lowest), lanes(&lowest) + kLanes);
    const double high = *std::max_element(lanes(&highest), lanes(&highest) + kLanes);
    top = high;
    middle = (low + high) / 2;
    radius = (high - low) / 2 + 0 * sum_lanes(total);
  }

  double top, middle, radius;
};

}  // namespace psi
