// Numbers of about 31 digits, as the sum of two doubles. They stand in for long double, which has
// no more digits than a double on Windows and on Apple's processors.
#pragma once

#include <cmath>

namespace psi {

struct DoubleDouble {
  double high = 0, low = 0;

  static DoubleDouble sum(double a, double b) {
    const double rounded = a + b, of_b = rounded - a;
    return {rounded, (a - (rounded - of_b)) + (b - of_b)};
  }

  // The error is relative to the operands, not to their difference.
  DoubleDouble operator-(DoubleDouble other) const {
    const DoubleDouble leading = sum(high, -other.high);
    return sum(leading.high, leading.low + (low - other.low));
  }
  DoubleDouble operator*(DoubleDouble other) const {
    const double rounded = high * other.high;
    return sum(rounded,
               std::fma(high, other.high, -rounded) + (high * other.low + low * other.high));
  }
  DoubleDouble operator/(DoubleDouble other) const {
    const double rounded = high / other.high;
    return sum(rounded, (*this - other * DoubleDouble{rounded}).high / other.high);
  }
  DoubleDouble root() const {
    if (high == 0) return {};
    const DoubleDouble rounded{std::sqrt(high)};
    return sum(rounded.high, (*this - rounded * rounded).high / (2 * rounded.high));
  }

  // The nearest number from -bound to bound.
  DoubleDouble within(DoubleDouble bound) const {
    const DoubleDouble sign{std::copysign(1.0, high)};
    return (sign * *this - bound).high > 0 ? sign * bound : *this;
  }
};

}  // namespace psi
