// SIMD vectors of doubles. Only this file knows the instruction set: SSE2, AVX2, AVX-512 or NEON.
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

#define PSI_INLINED __attribute__((always_inline))  // for a lambda
#define PSI_INLINE inline PSI_INLINED
#define PSI_NOINLINE __attribute__((noinline))
#define PSI_UNROLL _Pragma("GCC unroll 16")

namespace psi {

using Index = int64_t;

#if defined(__AVX512F__)
#define PSI_HAS_LOOK_UP 1
#else
#define PSI_HAS_LOOK_UP 0
#endif

#if defined(__AVX512F__)
constexpr int kLanes = 8;
#elif defined(__AVX2__)
constexpr int kLanes = 4;
#else
constexpr int kLanes = 2;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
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
// Looks each lane up in a table of sixteen entries, by the lowest four bits of its index.
PSI_INLINE Bits look_up(const Bits (&table)[2], Bits index) {
  return (Bits)_mm512_permutex2var_pd((Vec)table[0], (__m512i)index, (Vec)table[1]);
}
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

// Cuts both vectors into runs of kRun lanes, and alternates their even runs, or their odd ones.
template <int kRun, int kOdd, size_t... kLane>
PSI_INLINE Vec alternate(Vec a, Vec b, std::index_sequence<kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kLane + kOdd * kRun + (kLane & kRun ? kLanes - kRun : 0)...);
#else
  return __builtin_shuffle(a, b, Bits{kLane + kOdd * kRun + (kLane & kRun ? kLanes - kRun : 0)...});
#endif
}
template <int kRun, int kOdd>
PSI_INLINE Vec alternate(Vec a, Vec b) {
  return alternate<kRun, kOdd>(a, b, std::make_index_sequence<kLanes>{});
}

template <int kRun = 1>
PSI_INLINE void transpose(Vec (&square)[kLanes]) {
  PSI_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i & kRun) continue;
    const Vec a = square[i], b = square[i + kRun];
    square[i] = alternate<kRun, 0>(a, b);
    square[i + kRun] = alternate<kRun, 1>(a, b);
  }
  if constexpr (2 * kRun < kLanes) transpose<2 * kRun>(square);
}

template <int kRun>
PSI_INLINE Vec add_runs(Vec a, Vec b) {
  return alternate<kRun, 0>(a, b) + alternate<kRun, 1>(a, b);
}

// target[i] = sum_lanes(x[i]) for four vectors, which share their shuffles.
PSI_INLINE void sum_lanes_of_four(const Vec* x, double* target) {
  Vec sums[] = {add_runs<1>(x[0], x[1]), add_runs<1>(x[2], x[3])};
  if constexpr (kLanes >= 4) sums[0] = add_runs<2 % kLanes>(sums[0], sums[1]);
  if constexpr (kLanes >= 8) sums[0] = add_runs<4 % kLanes>(sums[0], sums[0]);
  __builtin_memcpy(target, sums, sizeof(double[4]));
}

PSI_INLINE Vec load_unaligned(const double* source) {
  Vec x;
  __builtin_memcpy(&x, source, sizeof x);
  return x;
}
PSI_INLINE void store_unaligned(double* target, Vec x) { __builtin_memcpy(target, &x, sizeof x); }

// Views an array of vectors as the array of their lanes.
PSI_INLINE double* lanes(Vec* x) { return reinterpret_cast<double*>(x); }
PSI_INLINE const double* lanes(const Vec* x) { return reinterpret_cast<const double*>(x); }

// Calls body(width) with `width`, from 1 to kMax, as a compile-time constant.
template <int kMax, class Body>
PSI_INLINE void with_constant(Index width, Body&& body) {
  if (width == kMax)
    body(std::integral_constant<int, kMax>{});
  else if constexpr (kMax > 1)
    with_constant<kMax - 1>(width, body);
}

// Calls body(width, first) over [first, end) in chunks whose accumulators stay in registers. The
// last two chunks split the remainder evenly, since a narrow chunk cannot hide the latency.
template <int kMax, class Body>
PSI_INLINE void in_chunks(Index first, Index end, Body&& body) {
  while (first < end) {
    const Index left = end - first;
    const Index width = left >= 2 * kMax ? kMax : left > kMax ? (left + 1) / 2 : left;
    with_constant<kMax>(width, [&](auto constant) PSI_INLINED { body(constant, first); });
    first += width;
  }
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
