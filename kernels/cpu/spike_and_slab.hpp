// Spike-and-slab inputs: a product over dimensions of slab_weight slab + spike_weight spike.
#pragma once

#include "diagonal.hpp"
#include "exp.hpp"
#include "strip.hpp"

namespace psi {

class SpikeAndSlab {
 public:
  static constexpr Index kBlockRows = 32;
  static Index cost(Index dims) { return 24 * dims + 4; }

  SpikeAndSlab(const Geometry& geometry, Workspace& workspace, Index vectors, bool backward)
      : geometry_(geometry),
        dims_(geometry.dims),
        widths_(geometry, workspace, vectors),
        ones_(workspace.table(1, vectors)),
        rate_(workspace.table(dims_, vectors)),
        slab_weight_(workspace.table(dims_, vectors)),
        spike_weight_(workspace.table(dims_, vectors)),
        near_(geometry, workspace, dims_, vectors),
        spikes_(geometry, workspace, 1, geometry.dim_vectors) {
    if (ones_.data) {
      std::fill_n(ones_[0], vectors, splat(1));
      geometry.for_each_side([&](Side side) { measure_spikes(side); });
    }
    if (!backward) return;
    history_ = workspace.table(dims_, 3 * kChunk);
    gap_lever_ = workspace.table(dims_, vectors);
    gap_sums_ = workspace.table(dims_, vectors);
    spike_sums_ = workspace.table(dims_, vectors);
    total_ = workspace.table(1, vectors);
    point_sums_ = SideTables(geometry, workspace, dims_, vectors);
    point_spike_sums_ = SideTables(geometry, workspace, 1, dims_);
  }

  void load(const Block& block) {
    block_ = block;
    widths_.load(geometry_, block);
    const Problem& problem = geometry_.problem;
    for (Index q = 0; q < dims_; ++q) {
      block.gather(problem.probability + geometry_.dimensions[q].column, problem.columns,
                   slab_weight_[q]);
      for (Index i = 0; i < block.vectors; ++i) {
        spike_weight_[q][i] = 1 - slab_weight_[q][i];
        slab_weight_[q][i] *= widths_.height[q][i];
        rate_[q][i] = kHalfLog2e * widths_.blur[q][i];
      }
    }
    geometry_.for_each_side([&](Side side) { measure_nearness(side); });
  }

  const Vec* height() const { return ones_[0]; }

  PSI_NOINLINE void evaluate(const Strip& strip, const Table& values) const {
    for (Index j = 0; j < strip.padded; ++j)
      for_each_chunk([&](auto width, Index first) {
        multiply_factors<decltype(width)::value, false>(strip, j, first, values[j] + first);
      });
  }

  void begin_backward(const PsiGradients&) {
    gap_sums_.clear();
    spike_sums_.clear();
    point_sums_.clear();
    point_spike_sums_.clear();
    for (Index q = 0; q < dims_; ++q)
      for (Index i = 0; i < block_.vectors; ++i)
        gap_lever_[q][i] =
            slab_weight_[q][i] * geometry_.dimensions[q].gap_scale * widths_.blur[q][i];
  }

  // upstream(j, i, value) is told each value and gives the gradient for it.
  template <class Upstream>
  PSI_NOINLINE void differentiate(const Strip& strip, const Upstream upstream,
                                  SharedGradients& shared) {
    for (Index j = 0; j < strip.count; ++j) {
      for_each_chunk([&](auto width, Index first) {
        constexpr int kCount = decltype(width)::value;
        Vec values[kCount], gradients[kCount];
        multiply_factors<kCount, true>(strip, j, first, values);
        PSI_UNROLL for (int i = 0; i < kCount; ++i) {
          gradients[i] = upstream(j, first + i, values[i]);
          shared.total = fma(gradients[i], values[i], shared.total);
        }
        leave_each_out<kCount>(strip, j, first, gradients, shared);
      });
    }
  }

  void end_backward(SharedGradients& shared, const PsiGradients& rows) {
    const Problem& problem = geometry_.problem;
    for (Index q = 0; q < dims_ && !geometry_.cancelled(); ++q) {
      for (Index i = 0; i < block_.vectors; ++i) {
        Vec total{};
        for (Index m = 0; m < geometry_.points[kLeft]; ++m)
          total += point_sums_[kLeft][m * dims_ + q][i];
        total_[0][i] = geometry_.symmetric ? 0.5 * total : total;  // each pair holds two points
        block_.scatter_add(
            i, problem.scale * (total_[0][i] * widths_.height[q][i] - spike_sums_[q][i]),
            rows.probability, geometry_.dimensions[q].column, problem.columns);
      }
      pull_dimension(geometry_, block_, widths_, q,
                     {total_[0], gap_sums_[q], slab_weight_[q], point_sums_, dims_, q}, shared,
                     rows);
    }
    geometry_.for_each_side([&](Side side) { pull_spikes(side, shared); });
  }

 private:
  static constexpr int kChunk = 2 * kGroup;
  enum History { kSlab = 0, kFactor = kChunk, kPrefix = 2 * kChunk };

  template <class Body>
  PSI_INLINE void for_each_chunk(Body&& body) const {
    Index first = 0;
    for (; first + kChunk <= block_.vectors; first += kChunk)
      body(std::integral_constant<int, kChunk>{}, first);
    if (first < block_.vectors) body(std::integral_constant<int, kGroup>{}, first);
  }

  double spike_distance(Side side, Index m, Index q) const {
    return std::clamp(lanes(geometry_.point(side, m))[q] / geometry_.dimensions[q].length[side],
                      -kFar, kFar);
  }

  void measure_spikes(Side side) const {
    for (Index m = 0; m < geometry_.points[side] && !geometry_.cancelled(); ++m) {
      for (Index q = 0; q < dims_; ++q) {
        const double distance = spike_distance(side, m, q);
        lanes(spikes_[side][m])[q] = std::exp(-0.5 * distance * distance);
      }
    }
  }

  void pull_spikes(Side side, SharedGradients& shared) const {
    for (Index m = 0; m < geometry_.points[side] && !geometry_.cancelled(); ++m) {
      for (Index q = 0; q < dims_; ++q) {
        const double distance = spike_distance(side, m, q);
        const Vec pull = point_spike_sums_[side][m][q] * distance;
        shared.inducing[geometry_.line(side, m)][q] -= pull / geometry_.dimensions[q].length[side];
        shared.log_length[side][q] += pull * distance;
      }
    }
  }

  void measure_nearness(Side side) const {
    for (Index m = 0; m < geometry_.points[side] && !geometry_.cancelled(); ++m) {
      for (Index q = 0; q < dims_; ++q) {
        const double z = lanes(geometry_.point(side, m))[q];
        const double root_share = geometry_.dimensions[q].root_share[side];
        for (Index i = 0; i < block_.vectors; ++i) {
          const Vec residual = (widths_.mean[q][i] - z) * (widths_.inverse[q][i] * root_share);
          near_[side][m * dims_ + q][i] = kHalfLog2e * residual * residual;
        }
      }
    }
  }

  template <int kCount, bool kKeepHistory>
  PSI_INLINE void multiply_factors(const Strip& strip, Index j, Index first, Vec* product) const {
    const Index left = strip.point[kLeft][j], right = strip.point[kRight][j];
    const double *left_spike = lanes(spikes_[kLeft][left]),
                 *right_spike = lanes(spikes_[kRight][right]);
    const double* squared_gaps = strip.squared_gaps(j);
    const Index stride = rate_.width;
    const Vec *left_near = near_[kLeft][left * dims_], *right_near = near_[kRight][right * dims_];
    const Vec *rate = rate_[0], *slab_weight = slab_weight_[0], *spike_weight = spike_weight_[0];
    Vec* history = history_.data;
    PSI_UNROLL for (int i = 0; i < kCount; ++i) product[i] = splat(1);
    for (Index q = 0, at = first; q < dims_; ++q, at += stride) {
      const Vec gap = splat(squared_gaps[q]);
      Vec slab[kCount];
      PSI_UNROLL for (int i = 0; i < kCount; ++i) slab[i] =
          fma(rate[at + i], gap, left_near[at + i] + right_near[at + i]);
      exp2(slab);
      const Vec spike = splat(left_spike[q] * right_spike[q]);
      PSI_UNROLL for (int i = 0; i < kCount; ++i) {
        const Vec factor = fma(slab_weight[at + i], slab[i], spike_weight[at + i] * spike);
        const Vec prefix = product[i];
        if constexpr (kKeepHistory) {
          history[kSlab + i] = slab[i];
          history[kFactor + i] = factor;
          history[kPrefix + i] = prefix;
        }
        product[i] = prefix * factor;
      }
      if constexpr (kKeepHistory) history += 3 * kChunk;
    }
  }

  // Prefix times suffix products leave one factor out without dividing by it, as it may be 0.
  template <int kCount>
  PSI_INLINE void leave_each_out(const Strip& strip, Index j, Index first, const Vec* upstream,
                                 SharedGradients& shared) const {
    const Index left = strip.point[kLeft][j], right = strip.point[kRight][j];
    const double *left_spike = lanes(spikes_[kLeft][left]),
                 *right_spike = lanes(spikes_[kRight][right]);
    const double *gaps = strip.gaps(j), *squared_gaps = strip.squared_gaps(j);
    const Index stride = rate_.width;
    Vec *left_sums = point_sums_[kLeft][left * dims_],
        *right_sums = point_sums_[kRight][right * dims_];
    Vec *gap_sums = gap_sums_[0], *spike_sums = spike_sums_[0];
    const Vec *gap_lever = gap_lever_[0], *spike_weight = spike_weight_[0];
    Vec *left_inducing = shared.inducing[geometry_.line(kLeft, left)],
        *right_inducing = shared.inducing[right];
    Vec *left_spike_sums = point_spike_sums_[kLeft][left],
        *right_spike_sums = point_spike_sums_[kRight][right];
    Vec suffix[kCount];
    PSI_UNROLL for (int i = 0; i < kCount; ++i) suffix[i] = upstream[i];
    for (Index q = dims_ - 1; q >= 0; --q) {
      const Index at = q * stride + first;
      const Vec* history = history_[q];
      const Vec spike = splat(left_spike[q] * right_spike[q]), gap = splat(squared_gaps[q]);
      Vec gap_pull{}, spike_pull{};
      PSI_UNROLL for (int i = 0; i < kCount; ++i) {
        const Vec others = history[kPrefix + i] * suffix[i];
        const Vec weight = others * history[kSlab + i];
        suffix[i] *= history[kFactor + i];
        left_sums[at + i] += weight;
        right_sums[at + i] += weight;
        gap_sums[at + i] = fma(weight, gap, gap_sums[at + i]);
        spike_sums[at + i] = fma(others, spike, spike_sums[at + i]);
        gap_pull = fma(weight, gap_lever[at + i], gap_pull);
        spike_pull = fma(others, spike_weight[at + i], spike_pull);
      }
      gap_pull *= gaps[q];
      spike_pull *= spike;
      left_inducing[q] -= gap_pull;
      right_inducing[q] += gap_pull;
      left_spike_sums[q] += spike_pull;
      right_spike_sums[q] += spike_pull;
    }
  }

  const Geometry& geometry_;
  const Index dims_;
  Block block_{};
  Widths widths_;
  Table ones_, rate_, slab_weight_, spike_weight_;
  SideTables near_, spikes_;
  Table history_, gap_lever_, gap_sums_, spike_sums_, total_;
  SideTables point_sums_, point_spike_sums_;
};

}  // namespace psi
