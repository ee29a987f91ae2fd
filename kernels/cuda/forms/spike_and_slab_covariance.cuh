// The covariance under spike-and-slab inputs. In one dimension, let p be an RBF's mean under the
// slab and k its value at the spike. Then
//   mean = k + γ (p - k),  covariance = γ (the slab's covariance) + γ (1 - γ) (p - k) (p' - k').
// With P the product of the two sides' means so far, each dimension turns the covariance C into
// C (covariance + mean mean') + P covariance, in which nothing cancels.
#pragma once

#include "forms/spike_and_slab.cuh"

namespace psi {

class SpikeAndSlabCovariance {
  // A point has these in each dimension, where the jump is p - k. The last two sums are their own
  // gradients. The first two are of the slab's covariance, and of the product of the slab's means.
  static constexpr int kE = 0, kD = kDims, kJump = 2 * kDims, kMean = 3 * kDims;
  static constexpr int kOfSlab = kE, kOfProduct = kD;

 public:
  static constexpr int kFactors = 4 * kDims, kSums = kFactors, kGapWeights = kDims;

  struct Evaluated {
    Real value;
  };

  static __device__ constexpr int pairs_in_flight(bool) { return 1; }

  PSI_INLINE explicit SpikeAndSlabCovariance(Warp& warp)
      : warp_(warp),
        row_(warp),
        slab_weight_(warp),
        switch_variance_(warp),
        X_(warp),
        covariances_(warp),
        products_(warp),
        on_(warp),
        lack_(warp),
        of_slabs_(warp),
        of_products_(warp),
        dvariance_(warp),
        dprobability_(warp),
        later_means_(warp),
        height_(warp),
        height_lack_(warp),
        scaling_(warp) {}

  PSI_INLINE void load_row() {
    PSI_EACH_DIM(q) {
      row_.load_row(q);
      const Overlap overlap = row_.overlap(q);
      const double on = on_[q] = warp_.of_row(warp_.sweep.probability, q);
      slab_weight_[q] = Real(on * row_.widths.height[q]), switch_variance_[q] = Real(on * (1 - on));
      lack_[q] = lack_of_height(overlap.correlation_sq(), overlap.rest());
      of_slabs_[q] = of_products_[q] = dvariance_[q] = dprobability_[q] = 0;
      for_each_side([&](Side side) {
        const double inverse_n = overlap.inverse_n[side],
                     height = sqrt(overlap.height_sq * inverse_n);
        height_(side, q) = height;
        height_lack_(side, q) = overlap.b[other(side)] * inverse_n / (1 + height);
        scaling_(side, q) = row_.scaling(side, q) * sqrt(inverse_n);
      });
    }
  }

  PSI_INLINE double height() const { return 1; }
  PSI_INLINE double weighted_blur(int q) const { return slab_weight(q) * row_.widths.blur[q]; }

  PSI_INLINE double prepare(Side side, Index point, Strided<Real> factors) const {
    double mean = 1;
    PSI_LOOP for (int q = 0; q < kDims; ++q) {
      const double e = row_.residual(side, point, q), E = power_of_two(kHalfLog2e * e * e);
      const Alone alone = alone_at(side, point, q);
      factors[kE + q] = Real(E);
      factors[kD + q] = Real(E * shortfall(lack_[q], e * e * row_.ratio(side, q)));
      factors[kJump + q] = Real(alone.jump), factors[kMean + q] = Real(alone.mean);
      mean *= alone.mean;
    }
    return mean;
  }

  template <class Pair>
  PSI_INLINE Evaluated evaluate(const Pair& pair) {
    Real covariance = 0, product = 1;
    PSI_EACH_DIM(q) {
      X_[q] = power_less_one(row_.rate[q] * pair.squared_gap(q));
      covariances_[q] = covariance, products_[q] = product;
      const Joined at = join(pair, q);
      covariance = fma(covariance, at.covariance + at.means, product * at.covariance);
      product *= at.means;
    }
    return {covariance};
  }

  template <class Pair>
  PSI_INLINE void pair_vjp(const Pair& pair, Evaluated, Real upstream) {
    Real dcovariance = upstream, dproduct = 0;
    PSI_EACH_DIM(step) {
      const int q = kDims - 1 - step;
      const Joined at = join(pair, q);
      const Real down = dcovariance * (covariances_[q] + products_[q]);
      const Real dmeans = fma(dcovariance, covariances_[q], dproduct * products_[q]);
      dproduct = fma(dcovariance, at.covariance, dproduct * at.means);
      dcovariance *= at.covariance + at.means;

      const Real E = pair.left(kE + q), other_E = pair.right(kE + q), weight = down * E * other_E;
      pair.add(kOfProduct + q, down * (E - pair.left(kD + q)) * (other_E - pair.right(kD + q)));
      pair.add(kOfSlab + q, down * at.slab);
      pair.add(kJump + q, down * pair.right(kJump + q), down * pair.left(kJump + q));
      pair.add(kMean + q, dmeans * pair.right(kMean + q), dmeans * pair.left(kMean + q));
      pair.add_gap_weight(q, fma(weight, X_[q], weight));
    }
  }

  PSI_INLINE void point_vjp(const PointSums& of, LaneArray dz) const {
    const Side side = of.side;
    double later = 1, earlier = of.dmean;  // The whole mean is a product over the dimensions.
    PSI_LOOP for (int q = kDims - 1; kAddsMeans && q >= 0; --q) {
      later_means_[q] = later;
      later *= alone_at(side, of.point, q).mean;
    }
    PSI_LOOP for (int q = 0; q < kDims; ++q) {
      const Alone at = alone_at(side, of.point, q);
      const double on = on_[q], scaling = scaling_(side, q), height = height_(side, q);
      const double dmean = of[kMean + q] + (kAddsMeans ? earlier * later_means_[q] : 0);
      const double djump = on * (1 - on) * of[kJump + q];
      const double dlog_slab = fma(on, dmean, djump) * at.slab, moment = dlog_slab * at.t * scaling;
      const double spike_moment = ((1 - on) * dmean - djump) * at.spike * at.distance;
      earlier *= at.mean;
      // Both ends of a pair count its sums and its product of jumps, so each takes half.
      of_slabs_[q] += 0.5 * of[kOfSlab + q], of_products_[q] += 0.5 * of[kOfProduct + q];
      dprobability_[q] += (dmean + (0.5 - on) * of[kJump + q]) * at.jump;
      dvariance_[q] += 0.5 * dlog_slab * (at.t * at.t - 1) * scaling * scaling;
      row_.dmean[q] -= moment;
      warp_.dlog_length(side, q) +=
          dlog_slab * (height * height * at.t * at.t + blur(side, q)) + spike_moment * at.distance;
      dz[q] = row_.point_vjp(of, q, of[kOfSlab + q], of[kOfProduct + q], slab_weight(q)) + moment -
              spike_moment * warp_.dimension(q).inverse_length[side];
    }
  }

  template <class Gaps>
  PSI_INLINE void row_vjp(double, Gaps gaps) const {
    PSI_LOOP for (int q = 0; q < kDims; ++q) {
      row_.row_vjp(q, of_slabs_[q], of_products_[q], gaps(q), slab_weight(q));
      warp_.add_to_row(warp_.sweep.dvariance, q, dvariance_[q]);
      warp_.add_to_row(warp_.sweep.dprobability, q,
                       dprobability_[q] + of_slabs_[q] * row_.widths.height[q]);
    }
  }

 private:
  // One RBF alone in one dimension: slab = height exp(-t² / 2), and spike = exp(-distance² / 2).
  struct Alone {
    double t, distance, slab, spike, jump, mean;
  };

  struct Joined {
    Real slab, covariance, means;
  };

  PSI_INLINE double slab_weight(int q) const { return on_[q] * row_.widths.height[q]; }
  PSI_INLINE double blur(Side side, int q) const {
    return height_lack_(side, q) * (1 + height_(side, q));
  }

  PSI_INLINE Alone alone_at(Side side, Index point, int q) const {
    const double z = warp_.sweep.coordinate(side, point, q), mean = row_.mean[q];
    const double scaling = scaling_(side, q), t = clamp((mean - z) * scaling, kFar);
    const double distance = spike_distance(warp_.sweep, side, point, q), height = height_(side, q);
    const double bell = power_of_two(kHalfLog2e * t * t);
    const double spike = power_of_two(kHalfLog2e * distance * distance);
    // This is t² - distance², which decides the jump where the two nearly agree.
    const double excess =
        mean * scaling * ((mean - 2 * z) * scaling) - blur(side, q) * distance * distance;
    const double difference =
        fabs(excess) < 1 ? spike * power_less_one(kHalfLog2e * excess) : bell - spike;
    const double jump = height * difference - height_lack_(side, q) * spike;
    return {t,     distance, height * bell,
            spike, jump,     fma(on_[q], height * bell, (1 - on_[q]) * spike)};
  }

  template <class Pair>
  PSI_INLINE Joined join(const Pair& pair, int q) {
    const Real slab = covariance_of(pair.left(kE + q), pair.left(kD + q), pair.right(kE + q),
                                    pair.right(kD + q), X_[q]);
    const Real jumps = pair.left(kJump + q) * pair.right(kJump + q);
    return {slab, fma(slab_weight_[q], slab, switch_variance_[q] * jumps),
            pair.left(kMean + q) * pair.right(kMean + q)};
  }

  const Warp& warp_;
  Diagonal<true> row_;
  Local<Real, kDims, 0> slab_weight_, switch_variance_;  // γ height and γ (1 - γ)
  Local<Real, kDims> X_, covariances_,
      products_;  // of the latest pair; C and P before each dimension
  ByDimension on_, lack_, of_slabs_, of_products_, dvariance_, dprobability_, later_means_;
  BySide height_, height_lack_, scaling_;  // of one RBF alone under the slab
};

}  // namespace psi
