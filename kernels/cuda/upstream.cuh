// Reads the upstream gradient for one row and pair, and computes that for the row's weights.
#pragma once

#include "warp.cuh"

namespace psi {

// `kPlain` is the usual case: one matrix serves every row, and the weights need no gradient.
template <bool kPlain>
class Upstream {
 public:
  PSI_INLINE explicit Upstream(Warp& warp)
      : sweep_(warp.sweep),
        warp_(warp),
        staged_(warp.common<Stage>().entries),
        weights_(warp.scratch.lane_array(sweep_.sums)),
        dweights_(warp.scratch.lane_array(sweep_.sums)) {}

  PSI_INLINE void begin_row() {
    first_weight_ = given_weight(0);
    if constexpr (!kPlain) {
      for (Index k = 0; k < sweep_.sums; ++k) weights_[k] = given_weight(k), dweights_[k] = 0;
    }
  }

  PSI_INLINE void begin_pairs(Index own, Tile tile) {
    own_ = own, first_other_ = tile.first;
    if (has_one_matrix() && warp_.lane < tile.count) staged_[warp_.lane] = entry(0, warp_.lane);
  }

  PSI_INLINE double weighted(int j) const {
    if (has_one_matrix()) return first_weight_ * staged_[j];
    double total = 0;
    for (Index k = 0; k < sweep_.sums; ++k) total = fma(weights_[k], entry(k, j), total);
    return total;
  }

  PSI_INLINE void weights_vjp(int j, double value) const {
    if (!weights_want_gradient()) return;
    for (Index k = 0; k < sweep_.sums; ++k)
      dweights_[k] = fma(has_one_matrix() ? staged_[j] : entry(k, j), value, dweights_[k]);
  }

  // The values left out the factor `height`, which is applied here.
  PSI_INLINE void end_row(double height) const {
    if (!weights_want_gradient()) return;
    for (Index k = 0; k < sweep_.sums; ++k) {
      warp_.add_to_row(sweep_.dweights, sweep_.sums, k,
                       sweep_.scale * sweep_.portion * dweights_[k] * height);
    }
  }

 private:
  struct Stage {
    double entries[kTile];
  };

  PSI_INLINE bool has_one_matrix() const { return kPlain || (sweep_.sums == 1 && !sweep_.per_row); }

  PSI_INLINE bool weights_want_gradient() const { return !kPlain && sweep_.dweights; }

  PSI_INLINE double given_weight(Index k) const {
    return sweep_.weights ? sweep_.weights[warp_.row * sweep_.sums + k] : 1;
  }

  // Adding the transpose also lets one symmetric sweep stand for the sweeps of both sides.
  PSI_INLINE double entry(Index k, int j) const {
    const Index slice = !kPlain && sweep_.per_row ? warp_.row : k, other = first_other_ + j;
    const double* matrix = sweep_.upstream + slice * sweep_.own_points * sweep_.other_points;
    const Index as_left = own_ * sweep_.other_points + other;
    const Index as_right = other * sweep_.own_points + own_;
    if (sweep_.symmetrized) return matrix[as_left] + matrix[as_right];
    return matrix[sweep_.own_side ? as_right : as_left];
  }

  const Sweep& sweep_;
  const Warp& warp_;
  double* const staged_;
  LaneArray weights_, dweights_;
  double first_weight_;
  Index own_, first_other_;
};

}  // namespace psi
