// Numbers of about 31 digits, as the sum of two doubles.
#pragma once

#include "numbers.cuh"

namespace psi {

struct DoubleDouble {
  double high, low;
};

PSI_INLINE DoubleDouble exact_sum(double a, double b) {
  const double sum = a + b, b_part = sum - a;
  return {sum, (a - (sum - b_part)) + (b - b_part)};
}

PSI_INLINE DoubleDouble operator-(DoubleDouble a) { return {-a.high, -a.low}; }

// The error is relative to the operands, not to their difference.
PSI_INLINE DoubleDouble operator-(DoubleDouble a, DoubleDouble b) {
  const DoubleDouble leading = exact_sum(a.high, -b.high);
  return exact_sum(leading.high, leading.low + (a.low - b.low));
}

PSI_INLINE DoubleDouble operator*(DoubleDouble a, DoubleDouble b) {
  const double leading = __dmul_rn(a.high, b.high);  // this is never fused into a later sum
  return exact_sum(leading, fma(a.high, b.high, -leading) + (a.high * b.low + a.low * b.high));
}

PSI_INLINE DoubleDouble operator/(DoubleDouble a, DoubleDouble b) {
  const double leading = a.high / b.high;
  return exact_sum(leading, (a - b * DoubleDouble{leading, 0}).high / b.high);
}

PSI_INLINE DoubleDouble square_root(DoubleDouble a) {
  if (a.high == 0) return {0, 0};
  const DoubleDouble leading{sqrt(a.high), 0};
  return exact_sum(leading.high, (a - leading * leading).high / (2 * leading.high));
}

}  // namespace psi
