// Scalar helpers: bounds and sums. They use no standard header, because NVRTC has none.
#pragma once

#define PSI_INLINE __device__ __forceinline__
#define PSI_LOOP _Pragma("unroll 1")  // for loops that are not worth unrolling

namespace psi {

using Index = long long;

// Unlike fmin and fmax, these pass a NaN in `x` through.
PSI_INLINE double at_most(double x, double bound) { return x > bound ? bound : x; }
PSI_INLINE double at_least(double x, double bound) { return x < bound ? bound : x; }

// This compares the leading bits as integers, which leaves the float64 units free.
PSI_INLINE double clamp(double x, double bound) {
  const unsigned size = __double2hiint(x) & 0x7fffffff, limit = __double2hiint(bound);
  constexpr unsigned kInfinity = 0x7ff00000;
  return size - limit <= kInfinity - limit ? copysign(bound, x) : x;
}

template <class Term>
PSI_INLINE double sum(int begin, int end, Term term) {
  double total = 0;
  PSI_LOOP for (int k = begin; k < end; ++k) total += term(k);
  return total;
}

}  // namespace psi
