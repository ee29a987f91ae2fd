// Reads the upstream gradient for one row and pair, and computes that for the row's weights.
#pragma once

#include "sweep/warp.cuh"

namespace psi {

// `kPlain` is the usual case: one matrix serves every row, and the weights need no gradient.
template <bool kBackward, bool kPlain, int kStrip>
class Upstream {
  struct Stage {
    double exact[kStrip];
    Real rounded[kStrip];
  };

 public:
  static constexpr int kSharedBytes = sizeof(Stage);

  struct Entry {
    double exact;
    Real rounded;
  };

  PSI_INLINE explicit Upstream(Warp& warp)
      : sweep_(warp.sweep),
        warp_(warp),
        stage_(warp.common<Stage>()),
        weights_(warp.scratch.lane_array(kBackward * sweep_.sums)),
        dweights_(warp.scratch.lane_array(kBackward * sweep_.sums)) {}

  // Returns the unit of the entries, which is the same in all lanes.
  PSI_INLINE double load_row() {
    double largest = sweep_.sums == 1;
    for (Index k = 0; !kPlain && k < sweep_.sums; ++k) {
      weights_[k] = sweep_.sums > 1 ? sweep_.weights[warp_.row * sweep_.sums + k] : 1;
      largest = at_least(largest, fabs(weights_[k]));
      dweights_[k] = 0;
    }
    const double unit = kIsMixed ? warp_.unit_of(largest * *sweep_.largest_upstream) : 1;
    inverse_unit_ = 1 / unit;
    return unit;
  }

  PSI_INLINE void stage(const Tile& tile) const {
    const int j = warp_.lane;
    if (!has_one_matrix() || j >= kStrip) return;
    stage_.exact[j] = given(tile, j, 0) * inverse_unit_;
    stage_.rounded[j] = Real(stage_.exact[j]);
  }

  PSI_INLINE Entry at(const Tile& tile, int j) const {
    if (has_one_matrix()) return {stage_.exact[j], stage_.rounded[j]};
    double total = 0;
    for (Index k = 0; k < sweep_.sums; ++k) total = fma(weights_[k], given(tile, j, k), total);
    return {total * inverse_unit_, Real(total * inverse_unit_)};
  }

  PSI_INLINE bool weights_want_gradient() const { return !kPlain && sweep_.dweights; }

  PSI_INLINE void weights_vjp(const Tile& tile, int j, double value) const {
    for (Index k = 0; k < sweep_.sums; ++k)
      dweights_[k] = fma(given(tile, j, k), value, dweights_[k]);
  }

  // The values left out the factor `height`, which is applied here.
  PSI_INLINE void row_vjp(double height) const {
    for (Index k = 0; weights_want_gradient() && k < sweep_.sums; ++k)
      warp_.add_to_row(sweep_.dweights, sweep_.sums, k, dweights_[k] * height);
  }

 private:
  PSI_INLINE bool has_one_matrix() const { return kPlain || (sweep_.sums == 1 && !sweep_.per_row); }

  PSI_INLINE double given(const Tile& tile, int j, Index k) const {
    const Index slice = !kPlain && sweep_.per_row ? warp_.row : k, width = sweep_.points[kRight];
    const double* matrix = sweep_.upstream + slice * sweep_.points[kLeft] * width;
    const double entry = matrix[tile.left * width + tile.right(j)];
    if (!sweep_.symmetrized) return tile.has(j) ? entry : 0;
    return (entry + matrix[tile.right(j) * width + tile.left]) * tile.portion(j);
  }

  const Sweep& sweep_;
  const Warp& warp_;
  Stage& stage_;
  const LaneArray weights_, dweights_;
  double inverse_unit_;
};

}  // namespace psi
