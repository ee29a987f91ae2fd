// For spike-and-slab inputs, E[k k'] = Π over dimensions (slab_weight slab + spike_weight spike).
#pragma once

#include "forms/diagonal.cuh"

namespace psi {

// Returns a point's distance from the spike at 0, in lengthscales.
PSI_INLINE double spike_distance(const Sweep& sweep, Side side, Index point, int q) {
  return clamp(sweep.coordinate(side, point, q) * sweep.dimensions[q].inverse_length[side], kFar);
}

class SpikeAndSlab {
  // A point has both of these in each dimension, as factors and as sums.
  static constexpr int kSlab = 0, kSpike = kDims;

 public:
  static constexpr int kFactors = 2 * kDims, kSums = kFactors, kGapWeights = kDims;

  struct Evaluated {
    Real value;
  };

  // The dimensions' exponentials overlap already.
  static __device__ constexpr int pairs_in_flight(bool) { return 1; }

  PSI_INLINE explicit SpikeAndSlab(Warp& warp)
      : warp_(warp),
        row_(warp),
        slab_weight_(warp),
        spike_weight_(warp),
        slabs_(warp),
        prefixes_(warp),
        of_slabs_(warp),
        of_spikes_(warp) {}

  PSI_INLINE void load_row() {
    PSI_EACH_DIM(q) {
      row_.load_row(q);
      const double probability = warp_.of_row(warp_.sweep.probability, q);
      slab_weight_[q] = probability * row_.widths.height[q];
      spike_weight_[q] = 1 - probability;
      of_slabs_[q] = of_spikes_[q] = 0;
    }
  }

  PSI_INLINE double height() const { return 1; }
  PSI_INLINE double weighted_blur(int q) { return slab_weight_[q] * row_.widths.blur[q]; }

  PSI_INLINE double prepare(Side side, Index point, Strided<Real> factors) const {
    PSI_EACH_DIM(q) {
      const double e = row_.residual(side, point, q);
      const double distance = spike_distance(warp_.sweep, side, point, q);
      factors[kSlab + q] = kHalfLog2e * e * e;
      factors[kSpike + q] = power_of_two(kHalfLog2e * distance * distance);
    }
    return 0;
  }

  template <class Pair>
  PSI_INLINE Evaluated evaluate(const Pair& pair) {
    Real product = 1;
    PSI_EACH_DIM(q) {
      const Real ends = pair.left(kSlab + q) + pair.right(kSlab + q);
      slabs_[q] = power_of_two(fma(row_.rate[q], pair.squared_gap(q), ends));
      prefixes_[q] = product;
      product *= factor(pair, q);
    }
    return {product};
  }

  // Prefix times suffix products leave one factor out without dividing by it, as it may be 0.
  template <class Pair>
  PSI_INLINE void pair_vjp(const Pair& pair, Evaluated, Real upstream) {
    Real suffix = upstream;
    PSI_EACH_DIM(step) {
      const int q = kDims - 1 - step;
      const Real others = prefixes_[q] * suffix, weight = others * slabs_[q];
      suffix *= factor(pair, q);
      pair.add(kSpike + q, others * spike(pair, q));
      pair.add(kSlab + q, weight);
      pair.add_gap_weight(q, weight);
    }
  }

  PSI_INLINE void point_vjp(const PointSums& of, LaneArray dz) {
    PSI_EACH_DIM(q) {
      const double distance = spike_distance(warp_.sweep, of.side, of.point, q);
      const double spike_moment = of[kSpike + q] * spike_weight_[q] * distance;
      of_slabs_[q] += 0.5 * of[kSlab + q], of_spikes_[q] += 0.5 * of[kSpike + q];  // Two ends.
      warp_.dlog_length(of.side, q) += spike_moment * distance;
      dz[q] = row_.point_vjp(of, q, of[kSlab + q], 0, slab_weight_[q]) -
              spike_moment * warp_.dimension(q).inverse_length[of.side];
    }
  }

  template <class Gaps>
  PSI_INLINE void row_vjp(double, Gaps gaps) {
    PSI_EACH_DIM(q) {
      const double dprobability = of_slabs_[q] * row_.widths.height[q] - of_spikes_[q];
      warp_.add_to_row(warp_.sweep.dprobability, q, dprobability);
      row_.row_vjp(q, of_slabs_[q], 0, gaps(q), slab_weight_[q]);
    }
  }

 private:
  template <class Pair>
  static PSI_INLINE Real spike(const Pair& pair, int q) {
    return pair.left(kSpike + q) * pair.right(kSpike + q);
  }

  template <class Pair>
  PSI_INLINE Real factor(const Pair& pair, int q) {
    return fma(slab_weight_[q], slabs_[q], Real(spike_weight_[q]) * spike(pair, q));
  }

  const Warp& warp_;
  Diagonal<false> row_;
  Local<Real, kDims, 0> slab_weight_;
  ByDimension spike_weight_;             // The backward pass has no registers to spare for it.
  Local<Real, kDims> slabs_, prefixes_;  // of the latest pair
  ByDimension of_slabs_, of_spikes_;     // These are the sums over all the row's pairs.
};

}  // namespace psi
