// Adds a tile's values to the result: summed over the warp's rows, or row by row.
#pragma once

#include "sweep/warp.cuh"

namespace psi {

// `kPlain` is the case of one sum.
template <bool kPlain, int kStrip>
class Values {
  struct Stage {
    Lines<Real, kStrip> values;
    Real factors[kLanes];  // of the rows, which the values lack
    double left_means[kAddsMeans ? kLanes : 1];
  };

 public:
  static constexpr int kSharedBytes = sizeof(Stage);

  PSI_INLINE explicit Values(Warp& warp) : warp_(warp), stage_(warp.common<Stage>()) {}

  PSI_INLINE void load_row(double height) {
    factor_ = warp_.weight * height;
    unit_ = warp_.unit_of(factor_);
    stage_.factors[warp_.lane] = Real(factor_ / unit_);
  }

  PSI_INLINE void put(int j, Real value) const { stage_.values[j][warp_.lane] = value; }
  PSI_INLINE void put_left_mean(double mean) const {
    stage_.left_means[warp_.lane] = factor_ * mean;
  }

  template <class RightMeans>
  PSI_INLINE void add_tile(const Tile& tile, const RightMeans& right_means) const {
    const Sweep& sweep = warp_.sweep;
    const auto value = [&](int j, int r) { return stage_.factors[r] * stage_.values[j][r]; };
    const auto product = [&](int j, int r) { return stage_.left_means[r] * right_means[j][r]; };
    const auto add = [&](Index slice, int j, double total) {
      const Index entry = (slice * sweep.points[kLeft] + tile.left) * sweep.points[kRight];
      if (tile.has(j))
        accumulate(sweep.values + entry + tile.right(j), total * tile.portion(j) * sweep.scale);
    };
    if constexpr (kPlain) {
      double of_means = 0;
      if (kAddsMeans) warp_.sum_lines<kStrip>(product, [&](int, double sum) { of_means = sum; });
      warp_.sum_lines<kStrip>(value, [&](int j, Real sum) {
        add(blockIdx.x, j, kIsMixed ? of_means + unit_ * sum : sum);
      });
    } else {
      constexpr int kParts = kLanes / kStrip;
      const int j = warp_.lane % kStrip, part = warp_.lane / kStrip;
      if (part == kParts || !tile.has(j)) return;
      const auto whole = [&](int r) {
        return unit_ * value(j, r) + (kAddsMeans ? product(j, r) : 0);
      };
      if (sweep.per_row) {
        for (int r = part; r < warp_.valid; r += kParts) add(warp_.first_row + r, j, whole(r));
        return;
      }
      double column[kLanes];
#pragma unroll
      for (int r = 0; r < kLanes; ++r) column[r] = whole(r);
      for (Index k = part; k < sweep.sums; k += kParts) {
        const double* weights = sweep.weights + warp_.first_row * sweep.sums + k;
        double total = 0;
#pragma unroll
        for (int r = 0; r < kLanes; ++r) {
          if (r < warp_.valid)
            total = fma(sweep.sums > 1 ? weights[r * sweep.sums] : 1, column[r], total);
        }
        add(blockIdx.x * sweep.sums + k, j, total);
      }
    }
  }

 private:
  const Warp& warp_;
  Stage& stage_;
  double factor_, unit_;
};

}  // namespace psi
