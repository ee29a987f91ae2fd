// The one place that knows the instruction set: SSE2, AVX2+FMA, AVX-512 or NEON.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "the native backend supports x86-64 and 64-bit Arm"
#endif

#define PSI_INLINE inline __attribute__((always_inline))
#define PSI_NOINLINE __attribute__((noinline))
#define PSI_UNROLL _Pragma("GCC unroll 16")

namespace psi {

using Index = int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 8;
#elif defined(__AVX2__)
constexpr int kLanes = 4;
#else
constexpr int kLanes = 2;
#endif

using Vec = double __attribute__((vector_size(8 * kLanes)));
using Bits = uint64_t __attribute__((vector_size(8 * kLanes)));

PSI_INLINE Vec splat(double x) { return x - Vec{}; }

// at_least and at_most return x when x is NaN.
#if defined(__AVX512F__)
constexpr __mmask8 kAll = 0xff;  // GCC's unmasked forms trip its own uninitialised-value warning
PSI_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_pd(a, b, c); }
PSI_INLINE Vec at_least(Vec x, Vec bound) { return _mm512_maskz_max_pd(kAll, bound, x); }
PSI_INLINE Vec at_most(Vec x, Vec bound) { return _mm512_maskz_min_pd(kAll, bound, x); }
PSI_INLINE Vec sqrt(Vec x) { return _mm512_maskz_sqrt_pd(kAll, x); }
#elif defined(__AVX2__)
PSI_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_pd(a, b, c); }
PSI_INLINE Vec at_least(Vec x, Vec bound) { return _mm256_max_pd(bound, x); }
PSI_INLINE Vec at_most(Vec x, Vec bound) { return _mm256_min_pd(bound, x); }
PSI_INLINE Vec sqrt(Vec x) { return _mm256_sqrt_pd(x); }
#elif defined(__x86_64__)
PSI_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
PSI_INLINE Vec at_least(Vec x, Vec bound) { return _mm_max_pd(bound, x); }
PSI_INLINE Vec at_most(Vec x, Vec bound) { return _mm_min_pd(bound, x); }
PSI_INLINE Vec sqrt(Vec x) { return _mm_sqrt_pd(x); }
#else
PSI_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f64(c, a, b); }
PSI_INLINE Vec at_least(Vec x, Vec bound) { return vmaxq_f64(bound, x); }
PSI_INLINE Vec at_most(Vec x, Vec bound) { return vminq_f64(bound, x); }
PSI_INLINE Vec sqrt(Vec x) { return vsqrtq_f64(x); }
#endif

PSI_INLINE Vec clamp(Vec x, double bound) {
  return at_most(at_least(x, splat(-bound)), splat(bound));
}

PSI_INLINE double sum_lanes(Vec x) {
  double part[kLanes];
  PSI_UNROLL for (int lane = 0; lane < kLanes; ++lane) part[lane] = x[lane];
  PSI_UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    PSI_UNROLL for (int lane = 0; lane < half; ++lane) part[lane] += part[lane + half];
  }
  return part[0];
}

// Views an array of vectors as the array of their lanes.
PSI_INLINE double* lanes(Vec* x) { return reinterpret_cast<double*>(x); }
PSI_INLINE const double* lanes(const Vec* x) { return reinterpret_cast<const double*>(x); }

// Calls body(width, first) over [0, count) in chunks of kWidth, then once for what is left.
// `width` is a compile-time constant, so that a chunk's accumulators stay in registers.
template <int kWidth, class Body>
PSI_INLINE void in_chunks(Index count, Body&& body, Index first = 0) {
  for (; first + kWidth <= count; first += kWidth)
    body(std::integral_constant<int, kWidth>{}, first);
  if constexpr (kWidth > 1) in_chunks<kWidth - 1>(count, body, first);
}

// Subnormal arithmetic is very slow on x86. This flushes it to zero until the scope ends.
class FlushSubnormals {
#if defined(__x86_64__)
 public:
  FlushSubnormals() : callers_mode_(_mm_getcsr()) { _mm_setcsr(callers_mode_ | kFlushBits); }
  ~FlushSubnormals() { _mm_setcsr(callers_mode_); }

 private:
  static constexpr unsigned kFlushBits = 0x8040;
  unsigned callers_mode_;
#endif
};

}  // namespace psi
