// The exponential in base two, which takes most of the time of a pair.
#pragma once

#include "numbers.cuh"

namespace psi {

// Exponents are kept in base two: exp(-x² / 2) = 2^(kHalfLog2e x²).
constexpr double kHalfLog2e = -0.7213475204444817, kLn2 = 0.6931471805599453;

// These are 2^(j / 16). They fill one line of the cache, so a warp reads any of them at once.
alignas(128) __device__ const double kSixteenths[] = {1.0,
                                                      1.0442737824274138,
                                                      1.0905077326652577,
                                                      1.1387886347566916,
                                                      1.189207115002721,
                                                      1.241857812073484,
                                                      1.2968395546510096,
                                                      1.3542555469368927,
                                                      1.4142135623730951,
                                                      1.4768261459394993,
                                                      1.5422108254079407,
                                                      1.6104903319492543,
                                                      1.681792830507429,
                                                      1.7562521603732995,
                                                      1.8340080864093424,
                                                      1.9152065613971474};

// 2^x within 2 ulp, or with `kLessOne` 2^x - 1, for x from -1e40 to 1023. It gives 0 on underflow
// and passes NaN through. It has no branch, so the compiler can interleave several.
template <bool kLessOne = false>
PSI_INLINE double power_of_two(double x) {
  constexpr double kRounder = 0x1.8p48;  // Adding this leaves 16 x, rounded, in the low bits.
  const unsigned high = __double2hiint(x), lowest = __double2hiint(-1023.0);  // whose power is 0.0
  const double bounded = __hiloint2double(high < lowest ? high : lowest, __double2loint(x));
  const double rounded = bounded + kRounder, fraction = x - (rounded - kRounder);
  const unsigned steps = __double2loint(rounded);
  const double entry = kSixteenths[steps % 16];
  const double power =
      __hiloint2double(__double2hiint(entry) + (steps / 16 << 20), __double2loint(entry));
  double series = 0.00015403723980749256;  // the fit of kernels/cpu/parallel/exp.hpp
  series = fma(series, fraction, 0.0013333781576784268);
  series = fma(series, fraction, 0.009618129106919537);
  series = fma(series, fraction, 0.0555041086566393);
  series = fma(series, fraction, 0.24022650695910075);
  series = fma(series, fraction, 0.6931471805599457);
  return fma(series * fraction, power, kLessOne ? power - 1 : power);
}

PSI_INLINE double power_less_one(double x) { return power_of_two<true>(x); }
PSI_INLINE float power_less_one(float x) { return expm1f(x * float(kLn2)); }

}  // namespace psi
