// For spike-and-slab inputs, E[k k'] = Π over dimensions (slab_weight slab + spike_weight spike).
#pragma once

#include "diagonal.cuh"

namespace psi {

class SpikeAndSlab {
 public:
  static constexpr int kPairsInFlight = 1;  // the dimensions' exponentials overlap already

  PSI_INLINE SpikeAndSlab(Warp& warp, const Pairs& pairs)
      : warp_(warp),
        pairs_(pairs),
        row_(warp, pairs),
        other_scaling_(warp),
        own_exponent_(warp),
        slab_weight_(warp),
        spike_weight_(warp),
        stage_(warp.common<Stage>()) {}

  PSI_INLINE void load_row() {
    row_.load_row();
    PSI_EACH_DIM(q) {
      const double probability = pairs_.of_row(warp_.sweep.probability, q);
      slab_weight_[q] = probability * row_.widths.height[q];
      spike_weight_[q] = 1 - probability;
      other_scaling_[q] = row_.other_scaling(q) * kRootHalfLog2e;
    }
  }

  PSI_INLINE void load_tile() {}

  PSI_INLINE void load_own() {
    PSI_EACH_DIM(q) {
      const double residual = row_.own_residual(q);
      own_exponent_[q] = kHalfLog2e * residual * residual;
    }
    if (!pairs_.has_pair()) return;
#pragma unroll 2
    for (int q = 0; q < kDims; ++q) {
      const double own = spike_distance(q);
      const double other =
          clamp(pairs_.other(warp_.lane, q) * pairs_.dimension(q).other_inverse_length, kFar);
      stage_.spikes[warp_.lane][q] = power_of_two(kHalfLog2e * (own * own + other * other));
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

  // The backward loop leaves few registers, so much lies in shared memory.
  struct Storage {
    template <class Name>
    using TileArray = Tiered<kShared, kScratch, Name>;
    using Mean = Tiered<kRegisters, kShared, struct SlabMean>;
    using Rate = Tiered<kRegisters, kShared, struct SlabRate>;
  };

  struct alignas(16) Stage {
    double spikes[kTile][kPitch];
  };

  // Returns the distance from the spike at 0 to the own point, in lengthscales.
  PSI_INLINE double spike_distance(int q) const {
    return clamp(pairs_.own(q) * pairs_.dimension(q).own_inverse_length, kFar);
  }

  PSI_INLINE double slab(int j, int q) {
    const double residual = (row_.mean[q] - pairs_.other(j, q)) * other_scaling_[q];
    const double exponent = fma(-residual, residual, own_exponent_[q]);
    return power_of_two(fma(row_.rate[q], pairs_.squared_gap(j, q), exponent));
  }

  PSI_INLINE double factor(int j, int q, double slab) const {
    return fma(slab_weight_[q], slab, spike_weight_[q] * stage_.spikes[j][q]);
  }

  const Warp& warp_;
  const Pairs& pairs_;
  Diagonal<Storage> row_;
  Tiered<kRegisters, kShared, struct OtherScaling> other_scaling_;
  Tiered<kShared, kShared, struct OwnExponent> own_exponent_;
  Tiered<kShared, kShared, struct SlabWeight> slab_weight_;
  Tiered<kShared, kShared, struct SpikeWeight> spike_weight_;
  Stage& stage_;
};

class SpikeAndSlab::Backward {
 public:
  static constexpr int kPairsInFlight = 1;

  PSI_INLINE Backward(Warp& warp, SpikeAndSlab& form, GapSums& gaps)
      : form_(form),
        chain_(warp, form.row_, gaps),
        slabs_(warp),
        prefixes_(warp),
        totals_(warp),
        spikes_(warp),
        row_totals_(warp.scratch.lane_array(kDims)),
        row_spikes_(warp.scratch.lane_array(kDims)),
        spike_dlog_length_(warp.scratch.lane_array(kDims)) {}

  PSI_INLINE void begin_row() {
    chain_.begin_row();
    objective_ = 0;
    PSI_EACH_DIM(q) row_totals_[q] = row_spikes_[q] = spike_dlog_length_[q] = 0;
  }

  PSI_INLINE void begin_pairs() { PSI_EACH_DIM(q) totals_[q] = spikes_[q] = 0; }

  // Prefix times suffix products leave one factor out without dividing by it, as it may be 0.
  PSI_INLINE double pair_vjp(int j, double upstream) {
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
      suffix *= form_.factor(j, q, slabs_[q]);
      totals_[q] += weight;
      chain_.gaps.add(j, q, weight);
      spikes_[q] = fma(others, form_.stage_.spikes[j][q], spikes_[q]);
    }
    objective_ += suffix;
    return product;
  }

  PSI_INLINE void end_pairs() {}

  PSI_INLINE double point_vjp(int q) {
    const double distance = form_.spike_distance(q);
    const double spike_moment = spikes_[q] * form_.spike_weight_[q] * distance;
    accumulate(&row_totals_[q], totals_[q]);
    accumulate(&row_spikes_[q], spikes_[q]);
    accumulate(&spike_dlog_length_[q], spike_moment * distance);
    return chain_.point_vjp(q, totals_[q], form_.slab_weight_[q]) -
           spike_moment * form_.pairs_.dimension(q).own_inverse_length;
  }

  PSI_INLINE void end_row() {}

  PSI_INLINE LengthGradients row_vjp(int q) {
    const Sweep& sweep = form_.warp_.sweep;
    const double total = row_totals_[q];
    const double dprobability = total * form_.row_.widths.height[q] - row_spikes_[q];
    form_.pairs_.add_to_row(sweep.dprobability, q, sweep.scale * sweep.portion * dprobability);
    const LengthGradients slab = chain_.row_vjp(q, total, form_.slab_weight_[q]);
    return {slab.own + spike_dlog_length_[q], slab.other};
  }

  PSI_INLINE double objective() const { return objective_; }

 private:
  SpikeAndSlab& form_;
  ChainRule<Storage> chain_;
  PairArray slabs_, prefixes_;
  PairArray totals_, spikes_;  // sums over the staged pairs
  // Sums over the row's pairs. In shared memory they would leave room for fewer warps.
  LaneArray row_totals_, row_spikes_, spike_dlog_length_;
  double objective_;
};

}  // namespace psi
