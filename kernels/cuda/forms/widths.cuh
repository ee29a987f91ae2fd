// Averaging an RBF over N(mean, variance) gives a wider and lower RBF, in each dimension of a row.
//
// As on the CPU, everything is formed from ratios of lengths, never from 1 / lengthscale².
#pragma once

#include "threads.cuh"

namespace psi {

constexpr double kLargest = 1.7976931348623157e308;
constexpr double kHuge = 1e300;  // stands in for infinity, and gives the same results

struct Widths {
  PSI_INLINE Widths(Scratch& scratch, int dims)
      : inverse(scratch.lane_array(dims)),
        height(scratch.lane_array(dims)),
        blur(scratch.lane_array(dims)) {}

  // Returns the width.
  PSI_INLINE double set(int q, double variance, double length) const {
    const double deviation = sqrt(at_most(variance, kHuge));
    const double larger = at_least(deviation, length);
    const double ratio = at_most(deviation, length) / larger;
    const double width = larger * sqrt(fma(ratio, ratio, 1.0));
    const double root_blur = deviation / width;
    inverse[q] = at_most(1 / width, kLargest);
    height[q] = length / width;
    blur[q] = root_blur * root_blur;
    return width;
  }

  LaneArray inverse;  // 1 / width, where width² = length² + variance
  LaneArray height;   // length / width
  LaneArray blur;     // variance / width², or 1 - height²
};

}  // namespace psi
