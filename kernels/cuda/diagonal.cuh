// One Gaussian dimension and its chain rule, shared by Gaussian and spike-and-slab inputs.
//
// As on the CPU, everything is formed from ratios of lengths, never from 1 / lengthscale².
#pragma once

#include "warp.cuh"

namespace psi {

constexpr double kLargest = 1.7976931348623157e308;
// A scaled distance this large already gives 0. Capping it keeps 0 * distance finite.
constexpr double kFar = 1e8;
// Exponents are kept in base two: exp(-x² / 2) = 2^(kHalfLog2e x²).
constexpr double kHalfLog2e = -0.7213475204444817;

// How the variance of this lane's row widens the joint kernel in each dimension.
struct Widths {
  PSI_INLINE explicit Widths(Warp& warp)
      : mean(warp.lane_array(kDims)),
        inverse(warp.lane_array(kDims)),
        height(warp.lane_array(kDims)),
        blur(warp.lane_array(kDims)) {}

  PSI_INLINE void load(const Sweep& sweep, Index row) const {
    constexpr double kHuge = 1e300;  // stands in for infinity, whose limits it shares
#pragma unroll 1
    for (int q = 0; q < kDims; ++q) {
      const Index entry = row * sweep.columns + sweep.dimensions[q].column;
      const double length = sweep.dimensions[q].joint_length;
      const double deviation = sqrt(at_most(sweep.variance[entry], kHuge));
      const double larger = at_least(deviation, length);
      const double ratio = at_most(deviation, length) / larger;
      const double width = larger * sqrt(fma(ratio, ratio, 1.0));
      const double root_blur = deviation / width;
      mean[q] = clamp(sweep.mean[entry], kHuge);
      inverse[q] = at_most(1 / width, kLargest);
      height[q] = length / width;
      blur[q] = root_blur * root_blur;
    }
  }

  PSI_INLINE double residual(int q, double z, double root_share) const {
    return (mean[q] - z) * (inverse[q] * root_share);
  }

  LaneArray mean;
  LaneArray inverse;  // 1 / width, where width² = joint length² + variance
  LaneArray height;   // joint length / width
  LaneArray blur;     // variance / width², or 1 - height²
};

// The distance between two points, in units of the two kernels' combined lengthscale.
PSI_INLINE double gap_between(const Sweep& sweep, Index own, Index other, int q) {
  const double difference = sweep.own_z[own * kDims + q] - sweep.other_z[other * kDims + q];
  return clamp(difference * sweep.dimensions[q].gap_scale, kFar);
}

// Below, W is the upstream gradient times the value without the factor `height`, which may be
// subnormal. Every formula is linear in W, so sweeps and splits each add their own part.
class ChainRule {
 public:
  PSI_INLINE ChainRule(const Sweep& sweep, Warp& warp, const Widths& widths)
      : sweep_(sweep),
        warp_(warp),
        widths_(widths),
        moment_(warp.lane_array(kDims)),
        spread_(warp.lane_array(kDims)) {}

  PSI_INLINE void clear() const { PSI_EACH_DIM(q) moment_[q] = spread_[q] = 0; }

  // From the sums of W and of W gap over some pairs of an own point, gives that point's gradient.
  PSI_INLINE double pull_point(Index own, int q, double total, double gaps, double height) const {
    const Dimension& dimension = sweep_.dimensions[q];
    const double z = sweep_.own_z[own * kDims + q];
    const double residual = clamp(widths_.residual(q, z, dimension.own_root_share), kFar);
    const double weighted = total * residual;
    moment_[q] += weighted;
    spread_[q] = fma(weighted, residual, spread_[q]);
    return weighted * lever(q, height) - gaps * (height * dimension.gap_scale * widths_.blur[q]);
  }

  struct LengthGradients {
    double own, other;  // for their logarithms
  };

  // From the sums of W and of W gap² over all pairs, adds the gradients for the mean and variance.
  PSI_INLINE LengthGradients pull_row(int q, double total, double squared_gaps,
                                      double height) const {
    const Dimension& dimension = sweep_.dimensions[q];
    const double inverse = widths_.inverse[q], blur = widths_.blur[q], spread = spread_[q];
    const double sharpness = widths_.height[q] * widths_.height[q];
    total *= sweep_.portion;
    squared_gaps *= sweep_.portion;
    const double curvature = spread - total - sharpness * squared_gaps;
    add_to_row(sweep_.dmean, q, -sweep_.scale * (moment_[q] * lever(q, height)));
    add_to_row(sweep_.dvariance, q,
               curvature * (0.5 * sweep_.scale) * (height * inverse) * inverse);
    const double own = dimension.own_root_share * dimension.own_root_share;
    const double other = dimension.other_root_share * dimension.other_root_share;
    const double blurred_gaps = blur * squared_gaps;
    return {height * (own * blur * total + (other + own * sharpness) * (spread + blurred_gaps)),
            height * (other * blur * (total - spread) + (own + other * sharpness) * blurred_gaps)};
  }

  PSI_INLINE void add_to_row(double* gradient, int q, double value) const {
    const Index line = blockIdx.y * sweep_.rows + warp_.row;
    if (warp_.lane < warp_.live)
      accumulate(gradient + line * sweep_.columns + sweep_.dimensions[q].column, value);
  }

 private:
  PSI_INLINE double lever(int q, double height) const {
    return widths_.inverse[q] * sweep_.dimensions[q].own_root_share * height;
  }

  const Sweep& sweep_;
  const Warp& warp_;
  const Widths& widths_;
  LaneArray moment_;  // of W residual
  LaneArray spread_;  // of W residual²
};

}  // namespace psi
