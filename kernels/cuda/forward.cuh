// Computes E[k(x, z) k'(x, z')], with the left kernel as the own side. A symmetric sweep takes own
// <= other and halves the diagonal, so that adding the transpose completes the result.
#pragma once

#include "pairs.cuh"

namespace psi {

// `values` holds one pair's value for each row of the warp. `kPlain` is the case of one sum.
template <bool kPlain>
PSI_INLINE void write_results(const Warp& warp, const double* values, Index own, Index other) {
  const Sweep& sweep = warp.sweep;
  const Index pairs = sweep.own_points * sweep.other_points;
  const double portion = sweep.symmetric && own == other ? 0.5 : 1;
  double* const target = sweep.values + own * sweep.other_points + other;
  if constexpr (kPlain) {
    accumulate(target + warp.group * pairs, portion * warp.sum_over_rows(values));
  } else if (sweep.per_row) {
    for (int r = 0; r < warp.valid; ++r)
      accumulate(target + (warp.first_row + r) * pairs, portion * values[r]);
  } else {
    for (Index k = 0; k < sweep.sums; ++k) {
      const double* weights = sweep.weights + warp.first_row * sweep.sums + k;
      double total = 0;
#pragma unroll 8
      for (int r = 0; r < warp.valid; ++r) total = fma(weights[r * sweep.sums], values[r], total);
      accumulate(target + (warp.group * sweep.sums + k) * pairs, portion * total);
    }
  }
}

template <class Form, bool kPlain>
PSI_INLINE void forward(const Sweep& sweep) {
  Warp warp(sweep);
  Pairs pairs(warp);
  Form form(warp, pairs);
  auto& values = warp.common<Transposer<kTile>>().lines;
  warp.for_each_row([&] {
    form.load_row();
    const double weight = sweep.weights && sweep.sums == 1 ? sweep.weights[warp.row] : 1;
    const double factor = sweep.scale * weight * form.height();
    for_each_tile(sweep.other_points, [&](Tile tile) {
      const Index tile_end = tile.first + tile.count;
      const Index end = sweep.symmetric && tile_end < sweep.span.end ? tile_end : sweep.span.end;
      if (warp.first_own >= end) return;
      pairs.load_tile(tile);
      form.load_tile();
      for (Index own = warp.first_own; own < end; own += gridDim.y) {
        const int begin = sweep.symmetric && own > tile.first ? int(own - tile.first) : 0;
        pairs.load_own(own, [](int, double) {});
        form.load_own();
        __syncwarp();  // the pairs are staged for their values
#pragma unroll Form::kPairsInFlight
        for (int j = begin; j < tile.count; ++j) values[j][warp.lane] = factor * form.evaluate(j);
        __syncwarp();  // the values are in, and the stage is free
        if (begin <= warp.lane && warp.lane < tile.count)
          write_results<kPlain>(warp, values[warp.lane], own, tile.first + warp.lane);
      }
    });
  });
}

}  // namespace psi
