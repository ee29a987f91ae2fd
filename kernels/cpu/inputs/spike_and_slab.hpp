// The gradients of E[k(x, z) k'(x, z')] for spike-and-slab inputs.
#pragma once

#include "inputs/diagonal.hpp"
#include "inputs/spike_and_slab_values.hpp"

namespace psi {

class SpikeAndSlab : public SpikeAndSlabValues {
 public:
  SpikeAndSlab(const Geometry& geometry, Workspace& workspace, Index vectors)
      : SpikeAndSlabValues(geometry, workspace, vectors) {
    if (!problem_.backward) return;
    gap_factor_ = workspace.table(dims_, vectors);
    gap_sums_ = workspace.table(dims_, vectors);
    spike_sums_ = workspace.table(dims_, vectors);
    total_ = workspace.table(1, vectors);
    point_sums_ = SideTables(geometry, workspace, dims_, vectors);
    point_spike_sums_ = SideTables(geometry, workspace, 1, dims_);
  }

  void begin_backward() {
    gap_sums_.clear();
    spike_sums_.clear();
    point_sums_.clear();
    point_spike_sums_.clear();
    for (Index q = 0; q < dims_; ++q)
      for (Index i = 0; i < block_.vectors; ++i)
        gap_factor_[q][i] =
            slab_weight_[q][i] * geometry_.dimensions[q].gap_scale * widths_.blur[q][i];
  }

  // upstream(j, i, value) returns the gradient for the value of pair j in vector i of the rows.
  template <class Upstream>
  PSI_NOINLINE void differentiate(const Strip& strip, const Upstream upstream,
                                  SharedGradients& shared) {
    const bool wants_kernel = problem_.wants_points() || problem_.wants_lengths();
    for_each_tile<true>(strip, [&](Index j, Index group, const Tile& values) PSI_INLINED {
      Tile gradients;
      Vec total{};
      PSI_UNROLL for (int i = 0; i < kTile; ++i) {
        gradients[i] = upstream(j + i / kGroup, group + i % kGroup, values[i]);
        total = fma(gradients[i], values[i], total);
      }
      shared.total += total;
      if (strip.point[kLeft][j] != strip.point[kLeft][j + 1])
        leave_each_out<false, true>(strip, j, group, gradients, shared);
      else if (wants_kernel)
        leave_each_out<true, true>(strip, j, group, gradients, shared);
      else
        leave_each_out<true, false>(strip, j, group, gradients, shared);
    });
  }

  void end_backward(SharedGradients& shared) {
    for (Index q = 0; q < dims_ && !geometry_.cancelled(); ++q) {
      for (Index i = 0; i < block_.vectors; ++i) {
        Vec total{};
        for (Index m = 0; m < geometry_.points[kLeft]; ++m)
          total += point_sums_[kLeft][m * dims_ + q][i];
        total_[0][i] = geometry_.symmetric ? 0.5 * total : total;  // each pair holds two points
        block_.scatter_add(
            i, problem_.scale * (total_[0][i] * widths_.height[q][i] - spike_sums_[q][i]),
            problem_.gradients.probability, geometry_.dimensions[q].column, problem_.columns);
      }
      dimension_vjp(geometry_, block_, widths_, q,
                    {total_[0], gap_sums_[q], slab_weight_[q], point_sums_, dims_, q}, shared);
    }
    geometry_.for_each_side([&](Side side) { spikes_vjp(side, shared); });
  }

 private:
  void spikes_vjp(Side side, SharedGradients& shared) const {
    for (Index m = 0; m < geometry_.points[side] && !geometry_.cancelled(); ++m) {
      for (Index q = 0; q < dims_; ++q) {
        const double distance = spike_distance(side, m, q);
        const Vec grad = point_spike_sums_[side][m][q] * distance;
        shared.inducing[geometry_.line(side, m)][q] -= grad / geometry_.dimensions[q].length[side];
        shared.log_length[side][q] += grad * distance;
      }
    }
  }

  // Prefix times suffix products leave one factor out without dividing by it, as it may be 0.
  template <bool kSharesLeft, bool kWantsKernel>
  PSI_NOINLINE void leave_each_out(const Strip& strip, Index j, Index group, const Tile& upstream,
                                   SharedGradients& shared) const {
    Vec *sums[2][2], *dz[2][2], *dspikes[2][2];  // by pair and side
    PSI_UNROLL for (int pair = 0; pair < 2; ++pair) {
      PSI_UNROLL for (const Side side : {kLeft, kRight}) {
        const Index m = strip.point[side][j + pair];
        sums[pair][side] = point_sums_[side][m * dims_];
        dz[pair][side] = shared.inducing[geometry_.line(side, m)];
        dspikes[pair][side] = point_spike_sums_[side][m];
      }
    }
    const Index stride = gap_sums_.width, pitch = pair_spikes_.width * kLanes;
    const double *spikes = lanes(pair_spikes_[j]), *gaps = strip.gaps(j),
                 *squares = strip.squared_gaps(j);
    Vec *gap_sums = gap_sums_[0], *spike_sums = spike_sums_[0];
    const Vec *gap_factor = gap_factor_[0], *spike_weight = spike_weight_[0],
              *all_saved = saved_[0];
    // Adding to one place twice would wait for the first store.
    const auto add = [](const auto& to, Index at, Vec first, Vec second, double left_sign)
                         PSI_INLINED {
                           to[0][kRight][at] += first;
                           to[1][kRight][at] += second;
                           to[0][kLeft][at] += left_sign * (kSharesLeft ? first + second : first);
                           if (!kSharesLeft) to[1][kLeft][at] += left_sign * second;
                         };
    Tile suffix;
    PSI_UNROLL for (int i = 0; i < kTile; ++i) suffix[i] = upstream[i];
    for (Index q = dims_ - 1; q >= 0; --q) {
      const Vec* saved = all_saved + q * 3 * kTile;
      const Vec spike[] = {splat(spikes[q]), splat(spikes[pitch + q])};
      const Vec square[] = {splat(squares[q]), splat(squares[pitch + q])};
      Vec gap_grad[2] = {}, spike_grad[2] = {};
      PSI_UNROLL for (int row = 0; row < kGroup; ++row) {
        const Index at = q * stride + group + row;
        Vec gap_sum = gap_sums[at], spike_sum = spike_sums[at], weights[2];
        PSI_UNROLL for (int pair = 0; pair < 2; ++pair) {
          const int i = pair * kGroup + row;
          const Vec others = saved[kPrefix + i] * suffix[i];
          weights[pair] = others * saved[kSlab + i];
          suffix[i] *= saved[kFactor + i];
          gap_sum = fma(weights[pair], square[pair], gap_sum);
          spike_sum = fma(others, spike[pair], spike_sum);
          if constexpr (!kWantsKernel) continue;
          gap_grad[pair] = fma(weights[pair], gap_factor[at], gap_grad[pair]);
          spike_grad[pair] = fma(others, spike_weight[at], spike_grad[pair]);
        }
        gap_sums[at] = gap_sum;
        spike_sums[at] = spike_sum;
        add(sums, at, weights[0], weights[1], 1);
      }
      if constexpr (!kWantsKernel) continue;
      add(dz, q, gap_grad[0] * gaps[q], gap_grad[1] * gaps[pitch + q], -1);
      add(dspikes, q, spike_grad[0] * spike[0], spike_grad[1] * spike[1], 1);
    }
  }

  Table gap_factor_, gap_sums_, spike_sums_, total_;
  SideTables point_sums_, point_spike_sums_;
};

}  // namespace psi
