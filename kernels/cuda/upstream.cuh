// The upstream gradient that one row sees for one pair, and the gradient for the row's weights.
#pragma once

#include "warp.cuh"

namespace psi {

class Upstream {
 public:
  PSI_INLINE Upstream(const Sweep& sweep, Warp& warp)
      : sweep_(sweep),
        warp_(warp),
        staged_(warp.common<Stage>().entries),
        weights_(warp.lane_array(2 * sweep.sums)) {}

  PSI_INLINE void begin_row() {
    for (Index k = 0; k < sweep_.sums; ++k) {
      weight(k) = sweep_.weights ? sweep_.weights[warp_.row * sweep_.sums + k] : 1;
      dweight(k) = 0;
    }
    only_weight_ = weight(0);
  }

  PSI_INLINE void load_pairs(Index own, Tile tile) const {
    if (is_common() && warp_.lane < tile.count)
      staged_[warp_.lane] = entry(0, own, tile.first + warp_.lane);
  }

  PSI_INLINE double weighted(Index own, Tile tile, int j) const {
    if (is_common()) return only_weight_ * staged_[j];
    double total = 0;
    for (Index k = 0; k < sweep_.sums; ++k)
      total = fma(weight(k), entry(k, own, tile.first + j), total);
    return total;
  }

  PSI_INLINE void pull_weights(Index own, Tile tile, int j, double value) const {
    if (!sweep_.dweights) return;
    for (Index k = 0; k < sweep_.sums; ++k)
      dweight(k) = fma(is_common() ? staged_[j] : entry(k, own, tile.first + j), value, dweight(k));
  }

  // `height` is the factor that the values lacked.
  PSI_INLINE void end_row(double height) const {
    if (!sweep_.dweights || warp_.lane >= warp_.live) return;
    double* target = sweep_.dweights + (blockIdx.y * sweep_.rows + warp_.row) * sweep_.sums;
    for (Index k = 0; k < sweep_.sums; ++k)
      accumulate(target + k, sweep_.scale * sweep_.portion * dweight(k) * height);
  }

 private:
  struct Stage {
    double entries[kTile];
  };

  PSI_INLINE double& weight(Index k) const { return weights_[2 * k]; }
  PSI_INLINE double& dweight(Index k) const { return weights_[2 * k + 1]; }

  // One matrix serves every row: the usual case.
  PSI_INLINE bool is_common() const { return sweep_.sums == 1 && !sweep_.per_row; }

  // Adding the transpose lets one symmetric sweep stand for the sweeps of both sides.
  PSI_INLINE double entry(Index k, Index own, Index other) const {
    const Index slice = sweep_.per_row ? warp_.row : k;
    const double* matrix = sweep_.upstream + slice * sweep_.own_points * sweep_.other_points;
    const Index as_left = own * sweep_.other_points + other;
    const Index as_right = other * sweep_.own_points + own;
    if (sweep_.symmetric) return matrix[as_left] + matrix[as_right];
    return matrix[sweep_.own_side ? as_right : as_left];
  }

  const Sweep& sweep_;
  const Warp& warp_;
  double* const staged_;
  LaneArray weights_;
  double only_weight_;
};

}  // namespace psi
