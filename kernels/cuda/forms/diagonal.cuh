// What Gaussian rows and slabs share: the product of two RBFs in one independent dimension.
//
// In the terms of docs/maths.rst, psi2 = height E E' (1 + X), and the product of the two means is
// height (E - D) (E' - D'), where E = exp(-e² / 2) and D = E (1 - exp(-a)).
#pragma once

#include "forms/exponential.cuh"
#include "forms/widths.cuh"
#include "sweep/points.cuh"

namespace psi {

// How the two sides' residuals overlap, in one dimension of a row.
struct Overlap {
  PSI_INLINE Overlap(const Dimension& dimension, double height, double blur)
      : height_sq(at_least(height * height, 1e-200)) {  // The floor keeps the ratios finite.
    for_each_side([&](Side side) {
      b[side] = blur * dimension.share(other(side));
      inverse_n[side] = 1 / fma(blur, dimension.share(side), height_sq);
      ratio[side] = b[side] * inverse_n[side];
    });
  }

  PSI_INLINE double correlation_sq() const { return ratio[kLeft] * ratio[kRight]; }
  PSI_INLINE double rest() const { return height_sq * inverse_n[kLeft] * inverse_n[kRight]; }

  double height_sq, b[kSides], inverse_n[kSides], ratio[kSides];
};

// Returns 1 - (1 - correlation²)^¼, given the two parts of 1, with no cancellation.
PSI_INLINE double lack_of_height(double correlation_sq, double rest) {
  const double root = sqrt(rest);
  return correlation_sq / ((1 + sqrt(root)) * (1 + root));
}

// Returns D / E, given that lack and the sum of (b / n) e².
PSI_INLINE double shortfall(double lack, double squares) {
  return fma(lack - 1, power_less_one(kHalfLog2e * clamp(squares, kFar)), lack);
}

// The covariance, from each end's E and D.
PSI_INLINE Real covariance_of(Real E, Real D, Real other_E, Real other_D, Real X) {
  return fma(fma(E, X, D), other_E, (E - D) * other_D);
}

// With `kSubtracts`, the gradients are those of psi2 less the product of the means.
template <bool kSubtracts>
class Diagonal {
 public:
  PSI_INLINE explicit Diagonal(Warp& warp)
      : widths(warp.scratch, kDims),
        rate(warp),
        mean(warp),
        dmean(warp),
        scaling(warp),
        ratio(warp),
        warp_(warp),
        squares_(warp),
        product_squares_(warp) {}

  PSI_INLINE void load_row(int q) {
    const Dimension& dimension = warp_.dimension(q);
    widths.set(q, warp_.of_row(warp_.sweep.variance, q), dimension.joint_length);
    mean[q] = clamp(warp_.of_row(warp_.sweep.mean, q), kHuge);
    rate[q] = Real(kHalfLog2e * widths.blur[q]);
    dmean[q] = 0;
    const Overlap at = overlap(q);
    for_each_side([&](Side side) {
      scaling(side, q) = widths.inverse[q] * dimension.root_share[side];
      squares_(side, q) = 0;
      if (kFormsCovariance) ratio(side, q) = at.ratio[side], product_squares_(side, q) = 0;
    });
  }

  PSI_INLINE Overlap overlap(int q) const {
    return {warp_.dimension(q), widths.height[q], widths.blur[q]};
  }

  // Returns e.
  PSI_INLINE double residual(Side side, Index point, int q) const {
    return clamp((mean[q] - warp_.sweep.coordinate(side, point, q)) * scaling(side, q), kFar);
  }

  // Returns the point's gradient. `total` and `product` sum, over its pairs, the upstream gradient
  // times the value and times the product of the means. Both lack `height`, which may be subnormal.
  PSI_INLINE double point_vjp(const PointSums& of, int q, double total, double product,
                              double height) const {
    const double e = residual(of.side, of.point, q);
    double moment = total * e;
    squares_(of.side, q) += moment * e;
    if (kSubtracts) {
      product_squares_(of.side, q) += product * e * e;
      moment -= product * e * ratio(of.side, q);
    }
    const double dz = moment * (scaling(of.side, q) * height);
    dmean[q] -= dz;
    return dz;
  }

  // The same two sums are now over all pairs, and `gaps` sums the weight of psi2 times gap².
  PSI_INLINE void row_vjp(int q, double total, double product, double gaps, double height) const {
    const Dimension& dimension = warp_.dimension(q);
    const double blur = widths.blur[q], height_sq = widths.height[q] * widths.height[q];
    const Overlap at = overlap(q);
    double curvature = squares_(kLeft, q) + squares_(kRight, q) - total - height_sq * gaps;
    for_each_side([&](Side side) {
      const Side far = other(side);
      const double share = dimension.share(side), far_share = dimension.share(far);
      double dlog_length = share * blur * (total - squares_(far, q)) +
                           (far_share + share * height_sq) * (squares_(side, q) + blur * gaps);
      if (kSubtracts) {
        const double own = product_squares_(side, q) * at.inverse_n[side],
                     tilt = at.ratio[side] * share;
        curvature += own * (at.height_sq * far_share - tilt) + product * tilt;
        dlog_length += own * at.b[side] * (at.b[far] - at.height_sq * at.inverse_n[side]) -
                       at.b[far] * (product_squares_(far, q) + product * at.ratio[side]);
      }
      warp_.dlog_length(side, q) += height * dlog_length;
    });
    const double inverse = widths.inverse[q];
    warp_.add_to_row(warp_.sweep.dmean, q, dmean[q]);
    warp_.add_to_row(warp_.sweep.dvariance, q, 0.5 * curvature * (height * inverse) * inverse);
  }

  Widths widths;
  Local<Real, kDims, 0> rate;  // kHalfLog2e blur, which multiplies gap²
  ByDimension mean, dmean;
  BySide scaling, ratio;  // e = (mean - z) scaling, and ratio = b / n

 private:
  const Warp& warp_;
  BySide squares_, product_squares_;  // These are the two sums again, with e² in each term.
};

}  // namespace psi
