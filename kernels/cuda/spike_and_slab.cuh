// Spike-and-slab inputs: a product over dimensions of slab_weight slab + spike_weight spike.
#pragma once

#include "diagonal.cuh"

namespace psi {

class SpikeAndSlab {
 public:
  static constexpr int kPairsInFlight = 1;  // the dimensions' exponentials overlap already
  static constexpr int kWarpsPerProcessor = 8;

  PSI_INLINE SpikeAndSlab(const Sweep& sweep, Warp& warp)
      : sweep_(sweep),
        warp_(warp),
        widths_(warp),
        mean_(warp),
        slope_(warp),
        rate_(warp),
        stage_(warp.common<Stage>()) {}

  PSI_INLINE void load_row() {
    widths_.load(sweep_, warp_.row);
    PSI_EACH_DIM(q) {
      const Dimension& dimension = sweep_.dimensions[q];
      const double probability = sweep_.probability[warp_.row * sweep_.columns + dimension.column];
      slab_weight(q) = probability * widths_.height[q];
      spike_weight(q) = 1 - probability;
      mean_[q] = widths_.mean[q];
      slope_[q] = widths_.inverse[q] * dimension.other_root_share * kRootHalfLog2e;
      rate_[q] = kHalfLog2e * widths_.blur[q];
    }
  }

  PSI_INLINE void load_tile(Tile) {}

  // Each lane stages one pair for all.
  PSI_INLINE void load_pairs(Index own, Tile tile, bool) {
#pragma unroll 2
    for (int q = 0; q < kDims; ++q) {
      const Dimension& dimension = sweep_.dimensions[q];
      const double own_z = sweep_.own_z[own * kDims + q];
      const double residual = widths_.residual(q, own_z, dimension.own_root_share);
      own_near(q) = kHalfLog2e * residual * residual;
      if (warp_.lane >= tile.count) continue;
      const double z = sweep_.other_z[(tile.first + warp_.lane) * kDims + q];
      const double own_reach = distance(own_z, dimension.own_inverse_length);
      const double other_reach = distance(z, dimension.other_inverse_length);
      stage_.z[warp_.lane][q] = z;
      stage_.gaps[warp_.lane][q] = gap_between(sweep_, own, tile.first + warp_.lane, q);
      stage_.spikes[warp_.lane][q] =
          power_of_two(kHalfLog2e * (own_reach * own_reach + other_reach * other_reach));
    }
  }

  PSI_INLINE double height() const { return 1; }

  PSI_INLINE double evaluate(int j) {
    double product = 1;
    PSI_EACH_DIM(q) product *= factor(j, q, slab(j, q));
    return product;
  }

  class Backward;

 private:
  static constexpr double kRootHalfLog2e = 0.8493218002880191;  // sqrt(-kHalfLog2e)

  struct alignas(16) Stage {
    double z[kTile][kPitch], gaps[kTile][kPitch], spikes[kTile][kPitch];
    // Lanes' own numbers, for which the backward loop has no registers left.
    double own_near[kPitch][kLanes], slab_weight[kPitch][kLanes], spike_weight[kPitch][kLanes];
  };

  PSI_INLINE double& own_near(int q) const { return stage_.own_near[q][warp_.lane]; }
  PSI_INLINE double& slab_weight(int q) const { return stage_.slab_weight[q][warp_.lane]; }
  PSI_INLINE double& spike_weight(int q) const { return stage_.spike_weight[q][warp_.lane]; }

  static PSI_INLINE double distance(double z, double inverse_length) {
    return clamp(z * inverse_length, kFar);
  }

  PSI_INLINE double slab(int j, int q) {
    const double residual = (mean_[q] - stage_.z[j][q]) * slope_[q], gap = stage_.gaps[j][q];
    return power_of_two(fma(rate_[q], gap * gap, fma(-residual, residual, own_near(q))));
  }

  PSI_INLINE double factor(int j, int q, double slab) const {
    return fma(slab_weight(q), slab, spike_weight(q) * stage_.spikes[j][q]);
  }

  const Sweep& sweep_;
  const Warp& warp_;
  Widths widths_;
  HotArray mean_, slope_, rate_;
  Stage& stage_;
};

class SpikeAndSlab::Backward {
 public:
  PSI_INLINE Backward(SpikeAndSlab& form, Warp& warp)
      : form_(form),
        chain_(form.sweep_, warp, form.widths_),
        slabs_(warp),
        prefixes_(warp),
        totals_(warp),
        gaps_(warp),
        spikes_(warp),
        squared_gaps_(warp),
        row_totals_(warp.lane_array(kDims)),
        row_spikes_(warp.lane_array(kDims)),
        spike_stretch_(warp.lane_array(kDims)) {}

  PSI_INLINE void begin_row() {
    chain_.clear();
    objective_ = 0;
    PSI_EACH_DIM(q) squared_gaps_[q] = row_totals_[q] = row_spikes_[q] = spike_stretch_[q] = 0;
  }

  PSI_INLINE void begin_pairs() { PSI_EACH_DIM(q) totals_[q] = gaps_[q] = spikes_[q] = 0; }

  // Prefix times suffix products leave one factor out without dividing by it, as it may be 0.
  PSI_INLINE double differentiate(int j, double upstream) {
    double product = 1;
    PSI_EACH_DIM(q) {
      slabs_[q] = form_.slab(j, q);
      prefixes_[q] = product;
      product *= form_.factor(j, q, slabs_[q]);
    }
    __syncwarp();  // makes the compiler read the stage again, where it would spill registers
    double suffix = upstream;
    PSI_EACH_DIM(step) {
      const int q = kDims - 1 - step;
      const double others = prefixes_[q] * suffix, weight = others * slabs_[q];
      const double gap = form_.stage_.gaps[j][q], pull = weight * gap;
      suffix *= form_.factor(j, q, slabs_[q]);
      totals_[q] += weight;
      gaps_[q] += pull;
      squared_gaps_[q] = fma(pull, gap, squared_gaps_[q]);
      spikes_[q] = fma(others, form_.stage_.spikes[j][q], spikes_[q]);
    }
    objective_ += suffix;
    return product;
  }

  PSI_INLINE void end_pairs() {}

  PSI_INLINE double pull_point(Index own, int q) {
    const double inverse_length = form_.sweep_.dimensions[q].own_inverse_length;
    const double reach = distance(form_.sweep_.own_z[own * kDims + q], inverse_length);
    const double spike_pull = spikes_[q] * form_.spike_weight(q) * reach;
    row_totals_[q] += totals_[q];
    row_spikes_[q] += spikes_[q];
    spike_stretch_[q] += spike_pull * reach;
    return chain_.pull_point(own, q, totals_[q], gaps_[q], form_.slab_weight(q)) -
           spike_pull * inverse_length;
  }

  PSI_INLINE ChainRule::LengthGradients pull_row(int q) {
    const Sweep& sweep = form_.sweep_;
    const double contrast = row_totals_[q] * form_.widths_.height[q] - row_spikes_[q];
    chain_.add_to_row(sweep.dprobability, q, sweep.scale * sweep.portion * contrast);
    const auto slab = chain_.pull_row(q, row_totals_[q], squared_gaps_[q], form_.slab_weight(q));
    return {slab.own + spike_stretch_[q], slab.other};
  }

  // The sum of upstream times value over the row's pairs.
  PSI_INLINE double objective() const { return objective_; }

 private:
  SpikeAndSlab& form_;
  ChainRule chain_;
  HotArray slabs_, prefixes_;
  HotArray totals_, gaps_, spikes_;  // sums over the staged pairs
  HotArray squared_gaps_;            // this and the rest: sums over the row's pairs
  LaneArray row_totals_, row_spikes_, spike_stretch_;
  double objective_;
};

}  // namespace psi
