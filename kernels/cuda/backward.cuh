// Computes the gradients for the own side, and this sweep's portion of those for neither side.
//
// A symmetric pair is visited from both of its ends. That doubles the arithmetic, and in return
// every sum in the pair loop stays in the registers of one lane.
#pragma once

#include "pairs.cuh"
#include "upstream.cuh"

namespace psi {

// `by_row` holds each row's gradient for the point.
PSI_INLINE void add_to_point(const Warp& warp, const Pairs& pairs, const Transposer<kDims>& by_row,
                             Index own) {
  const Sweep& sweep = warp.sweep;
  if (!sweep.dz) return;
  double* const dz = sweep.dz + (warp.group * sweep.own_points + own) * sweep.columns;
  PSI_LOOP for (int q = warp.lane; q < kDims; q += kLanes)
      accumulate(dz + pairs.dimension(q).column, sweep.scale * warp.sum_over_rows(by_row.lines[q]));
}

PSI_INLINE void add_to_parameter(const Warp& warp, Index parameter, double value) {
  double* const dparameters = warp.sweep.dparameters;
  if (dparameters && warp.lane < warp.valid)
    accumulate(dparameters + (warp.id * kLanes + warp.lane) * (2 * kDims + 1) + parameter, value);
}

template <class Form, bool kPlain>
PSI_INLINE void backward(const Sweep& sweep) {
  Warp warp(sweep);
  if (warp.first_own >= sweep.span.end) return;
  Pairs pairs(warp);
  Form form(warp, pairs);
  GapSums gaps(warp, pairs);
  typename Form::Backward gradients(warp, form, gaps);
  auto& by_row = warp.common<Transposer<kDims>>();
  Upstream<kPlain> upstream(warp);
  warp.for_each_row([&] {
    form.load_row();
    gaps.begin_row();
    gradients.begin_row();
    upstream.begin_row();
    for_each_tile(sweep.other_points, [&](Tile tile) {
      pairs.load_tile(tile);
      form.load_tile();
      for (Index own = warp.first_own; own < sweep.span.end; own += gridDim.y) {
        upstream.begin_pairs(own, tile);
        pairs.load_own(own, [&](int q, double gap) { gaps.stage(q, gap); });
        form.load_own();
        gaps.begin_pairs();
        gradients.begin_pairs();
        __syncwarp();  // the pairs are staged for their gradients
#pragma unroll kPlain ? Form::Backward::kPairsInFlight : 1
        for (int j = 0; j < tile.count; ++j)
          upstream.weights_vjp(j, gradients.pair_vjp(j, upstream.weighted(j)));
        gradients.end_pairs();
        PSI_EACH_DIM(q) by_row.lines[q][warp.lane] = gradients.point_vjp(q);
        __syncwarp();  // the point's gradients are in, and the stage is free
        add_to_point(warp, pairs, by_row, own);
      }
    });
    upstream.end_row(form.height());
    gradients.end_row();
    PSI_EACH_DIM(q) {
      const LengthGradients lengths = gradients.row_vjp(q);
      add_to_parameter(warp, sweep.own_side * kDims + q, lengths.own);
      add_to_parameter(warp, (1 - sweep.own_side) * kDims + q, lengths.other);
    }
    add_to_parameter(warp, 2 * kDims, sweep.portion * gradients.objective());
  });
}

}  // namespace psi
