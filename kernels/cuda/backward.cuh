// The gradients that belong to the own side, and this sweep's portion of those of neither side.
//
// A symmetric pair is visited from both of its ends. That doubles the arithmetic, and in return
// every sum in the pair loop stays in the registers of one lane.
#pragma once

#include "upstream.cuh"

namespace psi {

// target[i] += the sum over the warp's rows of lines[i], for i < count.
template <int kLines>
PSI_INLINE void sum_over_rows(const Warp& warp, const Transposer<kLines>& by_row, int count,
                              double* target) {
  __syncwarp();  // the lines are in
  for (int i = warp.lane; i < count; i += kLanes) {
    double total = 0;
#pragma unroll 8
    for (int r = 0; r < warp.live; ++r) total += by_row.lines[i][r];
    accumulate(target + i, total);
  }
}

template <class Form>
PSI_INLINE void backward(const Sweep& sweep) {
  constexpr int kParameters = 2 * kDims + 1;
  Warp warp(sweep);
  Form form(sweep, warp);
  typename Form::Backward gradients(form, warp);
  auto& by_row = warp.common<Transposer<kParameters>>();
  Upstream upstream(sweep, warp);
  warp.for_each_row(sweep.rows, [&] {
    form.load_row();
    gradients.begin_row();
    upstream.begin_row();
    for_each_tile(sweep.other_points, [&](Tile tile) {
      form.load_tile(tile);
      for (Index own = blockIdx.y; own < sweep.own_points; own += gridDim.y) {
        form.load_pairs(own, tile, true);
        upstream.load_pairs(own, tile);
        gradients.begin_pairs();
        __syncwarp();  // the pairs are staged, and the last lines are summed
#pragma unroll 1
        for (int j = 0; j < tile.count; ++j) {
          const double value = gradients.differentiate(j, upstream.weighted(own, tile, j));
          upstream.pull_weights(own, tile, j, value);
        }
        gradients.end_pairs();
        PSI_EACH_DIM(q) by_row.lines[q][warp.lane] = gradients.pull_point(own, q);
        sum_over_rows(warp, by_row, kDims,
                      sweep.dz + (warp.group * sweep.own_points + own) * kDims);
      }
    });
    upstream.end_row(form.height());
    __syncwarp();  // the last point's lines are summed
    PSI_EACH_DIM(q) {
      const auto lengths = gradients.pull_row(q);
      by_row.lines[sweep.own_side * kDims + q][warp.lane] = lengths.own;
      by_row.lines[(1 - sweep.own_side) * kDims + q][warp.lane] = lengths.other;
    }
    by_row.lines[2 * kDims][warp.lane] = sweep.portion * gradients.objective();
    sum_over_rows(warp, by_row, kParameters, sweep.dparameters + warp.id * kParameters);
  });
}

}  // namespace psi
