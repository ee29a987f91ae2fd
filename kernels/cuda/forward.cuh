// The values of the primitive. The own side is the left, and a symmetric sweep fills own <= other.
#pragma once

#include "warp.cuh"

namespace psi {

// `values` holds one pair's value for each row of the warp.
PSI_INLINE void deliver(const Sweep& sweep, const Warp& warp, const double* values, Index pair) {
  const Index pairs = sweep.own_points * sweep.other_points;
  if (sweep.per_row) {
    for (int r = 0; r < warp.live; ++r)
      sweep.values[(warp.first_row + r) * pairs + pair] = values[r];
    return;
  }
  for (Index k = 0; k < sweep.sums; ++k) {
    double total = 0;
    if (sweep.sums == 1) {
#pragma unroll 8
      for (int r = 0; r < warp.live; ++r) total += values[r];
    } else {
      const double* weights = sweep.weights + warp.first_row * sweep.sums + k;
#pragma unroll 8
      for (int r = 0; r < warp.live; ++r) total = fma(weights[r * sweep.sums], values[r], total);
    }
    accumulate(sweep.values + (warp.group * sweep.sums + k) * pairs + pair, total);
  }
}

template <class Form>
PSI_INLINE void forward(const Sweep& sweep) {
  Warp warp(sweep);
  Form form(sweep, warp);
  auto& values = warp.common<Transposer<kTile>>().lines;
  warp.for_each_row(sweep.rows, [&] {
    form.load_row();
    const double weight = sweep.weights && sweep.sums == 1 ? sweep.weights[warp.row] : 1;
    const double factor = sweep.scale * weight * form.height();
    for_each_tile(sweep.other_points, [&](Tile tile) {
      const Index end = sweep.symmetric ? tile.first + tile.count : sweep.own_points;
      if (blockIdx.y < end) form.load_tile(tile);
      for (Index own = blockIdx.y; own < end; own += gridDim.y) {
        const int begin = sweep.symmetric && own > tile.first ? int(own - tile.first) : 0;
        form.load_pairs(own, tile, false);
        __syncwarp();  // the pairs are staged, and the last values are delivered
#pragma unroll Form::kPairsInFlight
        for (int j = begin; j < tile.count; ++j) values[j][warp.lane] = factor * form.evaluate(j);
        __syncwarp();  // the values are in, and the stage is free
        if (begin <= warp.lane && warp.lane < tile.count)
          deliver(sweep, warp, values[warp.lane],
                  own * sweep.other_points + tile.first + warp.lane);
      }
    });
  });
}

}  // namespace psi
