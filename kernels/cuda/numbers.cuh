// Scalar helpers: bounds and 2^x. They use no standard header, because NVRTC has none.
#pragma once

#define PSI_INLINE __device__ __forceinline__
#define PSI_LOOP _Pragma("unroll 1")  // for loops that are not worth unrolling

namespace psi {

using Index = long long;

// Unlike fmin and fmax, these pass a NaN in `x` through.
PSI_INLINE double at_most(double x, double bound) { return x > bound ? bound : x; }
PSI_INLINE double at_least(double x, double bound) { return x < bound ? bound : x; }
PSI_INLINE double clamp(double x, double bound) { return fabs(x) > bound ? copysign(bound, x) : x; }

// 2^x for x <= 0, within 2 ulp. Gives 0 on underflow and passes NaN through. It has no branch,
// unlike the library's, so the compiler can interleave several.
PSI_INLINE double power_of_two(double x) {
  // Adding this rounds to an integer and leaves its biased exponent in the low bits.
  constexpr double kRounder = 0x1.8p52 + 1023;
  const double bounded = at_least(x, -1023);  // 2^-1023 gets the bits of 0.0
  const double rounded = bounded + kRounder;
  const double fraction = bounded - (rounded - kRounder);
  double series = 4.4549605981865186e-10;  // the fit of kernels/cpu/parallel/exp.hpp
  series = fma(series, fraction, 7.072585949269223e-09);
  series = fma(series, fraction, 1.0178062445845774e-07);
  series = fma(series, fraction, 1.321544258792169e-06);
  series = fma(series, fraction, 1.525273382983612e-05);
  series = fma(series, fraction, 0.0001540353044173605);
  series = fma(series, fraction, 0.0013333558146416936);
  series = fma(series, fraction, 0.009618129107606888);
  series = fma(series, fraction, 0.0555041086648216);
  series = fma(series, fraction, 0.24022650695910097);
  series = fma(series, fraction, 0.6931471805599453);
  series = fma(series, fraction, 1.0);
  return series * __hiloint2double(unsigned(__double2loint(rounded)) << 20, 0);
}

}  // namespace psi
