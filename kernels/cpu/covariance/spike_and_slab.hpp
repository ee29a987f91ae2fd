// The covariance of two RBFs under spike-and-slab inputs, and its gradients.
//
// In one dimension, let p be an RBF's mean under the slab and k its value at the spike. Then
//   mean = k + γ (p - k),  covariance = γ (the slab's covariance) + γ (1 - γ) (p - k) (p' - k').
// The dimensions are independent. With P the product of the two sides' means so far, each one
// turns the covariance C into C (covariance + mean mean') + P covariance, in which nothing cancels.
#pragma once

#include "covariance/diagonal.hpp"
#include "layout/strip.hpp"

namespace psi {

class SpikeAndSlabCovariance {
 public:
  static constexpr Index kBlockRows = kGroup * kLanes;
  static Index cost(Index dims) { return 90 * dims + 8; }

  SpikeAndSlabCovariance(const Geometry& geometry, Workspace& workspace, Index vectors)
      : geometry_(geometry),
        problem_(geometry.problem),
        dims_(geometry.dims),
        widths_(geometry, workspace, vectors),
        probability_(workspace.table(dims_, vectors)),
        slab_weight_(workspace.table(dims_, vectors)),
        switch_variance_(workspace.table(dims_, vectors)),
        ones_(workspace.table(1, vectors)),
        degrees_(workspace.doubles(dims_)),
        history_(workspace.table(problem_.backward * dims_, kHistory * kGroup)),
        gap_sums_(workspace.table(problem_.backward * dims_, vectors)),
        totals_(workspace.table(2, vectors)) {
    for (SideTables* table : {&E_, &D_, &jumps_, &means_})
      *table = SideTables(geometry, workspace, dims_, vectors);
    for (SideTables* table : {&slab_sums_, &product_sums_, &djumps_, &dmeans_})
      *table = SideTables(geometry, workspace, problem_.backward * dims_, vectors);
  }

  void load(const Block& block) {
    block_ = block;
    widths_.load(geometry_, block);
    std::fill_n(ones_[0], block.vectors, splat(1));
    for (Index q = 0; q < dims_ && !geometry_.cancelled(); ++q) {
      const Dimension& dimension = geometry_.dimensions[q];
      block.gather(problem_.probability + dimension.column, problem_.columns, probability_[q]);
      const Interval blurs(widths_.blur[q], block.vectors);
      const double widest = blurs.top * dimension.max_gap * dimension.max_gap + 0 * blurs.radius;
      degrees_[q] = series_degree(-kHalfLog2e * widest, true);
      for (Index i = 0; i < block.vectors; ++i) {
        slab_weight_[q][i] = probability_[q][i] * widths_.height[q][i];
        switch_variance_[q][i] = probability_[q][i] * (1 - probability_[q][i]);
        geometry_.for_each_side([&](Side side) { compute_factors(side, q, i); });
      }
    }
  }

  const Vec* height() const { return ones_[0]; }

  PSI_NOINLINE void evaluate(const Strip& strip, const Table values) const {
    for (Index j = 0; j < strip.padded; ++j)
      for (Index group = 0; group < block_.vectors; group += kGroup)
        join_dimensions<false>(strip, j, group, values[j] + group);
  }

  void begin_backward() {
    gap_sums_.clear();
    for (const SideTables* table : {&slab_sums_, &product_sums_, &djumps_, &dmeans_})
      table->clear();
  }

  template <class Upstream>
  PSI_NOINLINE void differentiate(const Strip& strip, const Upstream upstream,
                                  SharedGradients& shared) {
    for (Index j = 0; j < strip.count; ++j) {
      for (Index group = 0; group < block_.vectors; group += kGroup) {
        Vec values[kGroup], gradients[kGroup];
        join_dimensions<true>(strip, j, group, values);
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
          gradients[i] = upstream(j, group + i, values[i]);
          shared.total = fma(gradients[i], values[i], shared.total);
        }
        join_dimensions_vjp(strip, j, group, gradients, shared);
      }
    }
  }

  void end_backward(SharedGradients& shared) {
    for (Index q = 0; q < dims_ && !geometry_.cancelled(); ++q) {
      sum_over_pairs(geometry_, block_, slab_sums_, dims_, q, totals_[0]);
      sum_over_pairs(geometry_, block_, product_sums_, dims_, q, totals_[1]);
      dimension_vjp(geometry_, block_, widths_, q,
                    {totals_[0], gap_sums_[q], slab_weight_[q], slab_sums_, dims_, q}, shared);
      means_vjp(geometry_, block_, widths_, q,
                {totals_[1], nullptr, slab_weight_[q], product_sums_, dims_, q}, shared);
      for (Index i = 0; i < block_.vectors; ++i) {
        add_to_rows(problem_.gradients.probability, q, i, totals_[0][i] * widths_.height[q][i]);
        geometry_.for_each_side([&](Side side) { factors_vjp(side, q, i, shared); });
      }
    }
  }

 private:
  // The backward pass reads these of each dimension. The last two are from before that dimension.
  enum History { kGapTerm, kSlab, kOwn, kProduct, kCovarianceSoFar, kProductSoFar, kHistory };

  // One RBF alone under a slab: p = height exp(-t² / 2), where t = (mean - z) scaling.
  struct Slab {
    Slab(const Overlap& overlap, Side side)
        : height_sq(overlap.height_sq / overlap.n[side]),
          height(sqrt(height_sq)),
          blur(overlap.b[other(side)] / overlap.n[side]),
          scaling(overlap.scaling[side] / sqrt(overlap.n[side])) {}

    Vec height_sq, height, blur, scaling;
  };

  // The point's distance from the spike, in lengthscales.
  double spike_distance(Side side, Index m, Index q) const {
    return std::clamp(geometry_.coordinate(side, m, q) / geometry_.dimensions[q].length[side],
                      -kFar, kFar);
  }

  PSI_NOINLINE void compute_factors(Side side, Index q, Index i) const {
    const Overlap overlap(geometry_.dimensions[q], widths_, q, i);
    const RootHeight root(overlap.correlation_sq(), overlap.rest());
    const Slab slab(overlap, side);
    const Vec mean = widths_.mean[q][i], on = probability_[q][i];
    const Vec height_lack = slab.blur / (1 + slab.height);
    for (Index m = 0; m < geometry_.points[side]; ++m) {
      const double z = geometry_.coordinate(side, m, q), distance = spike_distance(side, m, q);
      const Vec e = clamp((mean - z) * overlap.scaling[side], kFar);
      const Vec t = clamp((mean - z) * slab.scaling, kFar);
      // This is t² - distance², which decides p - k where the two nearly agree.
      const Vec excess = (mean * slab.scaling) * ((mean - 2 * z) * slab.scaling) -
                         slab.blur * (distance * distance);
      Vec powers[] = {kHalfLog2e * e * e, kHalfLog2e * t * t,
                      splat(kHalfLog2e * distance * distance)};
      Vec minus_one[] = {powers[0] * overlap.ratio[side], kHalfLog2e * clamp(excess, 1)};
      exp2(powers);
      exp2<true>(minus_one);
      const Vec E = powers[0], bell = powers[1], spike = powers[2];
      const Vec difference = excess * excess < 1 ? spike * minus_one[1] : bell - spike;
      const Index line = m * dims_ + q;
      E_[side][line][i] = E;
      D_[side][line][i] = E * root.shortfall(minus_one[0]);
      jumps_[side][line][i] = slab.height * difference - height_lack * spike;
      means_[side][line][i] = fma(on, slab.height * bell, (1 - on) * spike);
    }
  }

  PSI_INLINE Ends ends_of(Index left, Index right, Index group) const {
    return {{E_[kLeft][left] + group, E_[kRight][right] + group},
            {D_[kLeft][left] + group, D_[kRight][right] + group}};
  }

  template <bool kKeepsHistory>
  PSI_INLINE void join_dimensions(const Strip& strip, Index j, Index group, Vec* out) const {
    Vec covariance[kGroup] = {}, product[kGroup];
    PSI_UNROLL for (Vec& each : product) each = splat(1);
    Index left = strip.point[kLeft][j] * dims_, right = strip.point[kRight][j] * dims_;
    for (Index q = 0; q < dims_; ++q, ++left, ++right) {
      Vec X[kGroup];
      const double rate = kHalfLog2e * strip.squared_gaps(j)[q];
      PSI_UNROLL for (int i = 0; i < kGroup; ++i) X[i] = widths_.blur[q][group + i] * rate;
      if (degrees_[q] > kMaxDegree)
        exp2<true>(X);
      else
        short_exp2<true>(X, int(degrees_[q]));
      const Ends ends = ends_of(left, right, group);
      PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
        const Index at = group + i;
        const Vec slab = ends.covariance(i, X[i]);
        const Vec jumps = jumps_[kLeft][left][at] * jumps_[kRight][right][at];
        const Vec own = fma(slab_weight_[q][at], slab, switch_variance_[q][at] * jumps);
        const Vec means = means_[kLeft][left][at] * means_[kRight][right][at];
        if constexpr (kKeepsHistory) {
          const Vec kept[kHistory] = {X[i], slab, own, means, covariance[i], product[i]};
          std::copy_n(kept, kHistory, history_[q] + i * kHistory);
        }
        covariance[i] = fma(covariance[i], own + means, product[i] * own);
        product[i] *= means;
      }
    }
    std::copy_n(covariance, kGroup, out);
  }

  PSI_NOINLINE void join_dimensions_vjp(const Strip& strip, Index j, Index group,
                                        const Vec* upstream, SharedGradients& shared) const {
    Vec dcovariance[kGroup], dproduct[kGroup] = {};
    std::copy_n(upstream, kGroup, dcovariance);
    const Index points[] = {strip.point[kLeft][j], strip.point[kRight][j]};
    for (Index q = dims_ - 1; q >= 0; --q) {
      const Index lines[] = {points[kLeft] * dims_ + q, points[kRight] * dims_ + q};
      const Ends ends = ends_of(lines[kLeft], lines[kRight], group);
      Vec dz{};
      PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
        const Index at = group + i;
        const Vec* kept = history_[q] + i * kHistory;
        const Vec down = dcovariance[i] * (kept[kCovarianceSoFar] + kept[kProductSoFar]);
        const Vec dmeans =
            fma(dcovariance[i], kept[kCovarianceSoFar], dproduct[i] * kept[kProductSoFar]);
        dproduct[i] = fma(dcovariance[i], kept[kOwn], dproduct[i] * kept[kProduct]);
        dcovariance[i] *= kept[kOwn] + kept[kProduct];

        const Vec weight = down * ends.E[kLeft][i] * ends.E[kRight][i];
        const Vec of_psi2 = fma(weight, kept[kGapTerm], weight), of_slab = down * kept[kSlab];
        const Vec of_product = down * ends.mean(kLeft, i) * ends.mean(kRight, i);
        gap_sums_[q][at] = fma(of_psi2, splat(strip.squared_gaps(j)[q]), gap_sums_[q][at]);
        dz = fma(of_psi2, slab_weight_[q][at] * widths_.blur[q][at], dz);
        PSI_UNROLL for (const Side side : {kLeft, kRight}) {
          const Index line = lines[side], far = lines[other(side)];
          slab_sums_[side][line][at] += of_slab;
          product_sums_[side][line][at] += of_product;
          djumps_[side][line][at] =
              fma(down, jumps_[other(side)][far][at], djumps_[side][line][at]);
          dmeans_[side][line][at] =
              fma(dmeans, means_[other(side)][far][at], dmeans_[side][line][at]);
        }
      }
      dz = dz * strip.gaps(j)[q] * geometry_.dimensions[q].gap_scale;
      shared.inducing[geometry_.line(kLeft, points[kLeft])][q] -= dz;
      shared.inducing[points[kRight]][q] += dz;
    }
  }

  // Carries the gradients for the jumps p - k and for the means back to the parameters.
  void factors_vjp(Side side, Index q, Index i, SharedGradients& shared) const {
    const Dimension& dimension = geometry_.dimensions[q];
    const Slab slab(Overlap(dimension, widths_, q, i), side);
    const Vec on = probability_[q][i];
    Vec dmean{}, dvariance{}, dprobability{};
    for (Index m = 0; m < geometry_.points[side]; ++m) {
      const Index line = m * dims_ + q;
      const double distance = spike_distance(side, m, q);
      const Vec t =
          clamp((widths_.mean[q][i] - geometry_.coordinate(side, m, q)) * slab.scaling, kFar);
      Vec powers[] = {kHalfLog2e * t * t, splat(kHalfLog2e * distance * distance)};
      exp2(powers);
      const Vec of_mean = dmeans_[side][line][i], of_jump = djumps_[side][line][i];
      const Vec djump = switch_variance_[q][i] * of_jump;
      const Vec dlog_slab = fma(on, of_mean, djump) * slab.height * powers[0];
      const Vec dlog_spike = ((1 - on) * of_mean - djump) * powers[1];
      // Both ends of a pair count its product of jumps, so each takes half.
      dprobability = fma(of_mean + (0.5 - on) * of_jump, jumps_[side][line][i], dprobability);
      dmean -= dlog_slab * t;
      dvariance = fma(dlog_slab, t * t - 1, dvariance);
      shared.inducing[geometry_.line(side, m)][q] +=
          dlog_slab * t * slab.scaling - dlog_spike * distance / dimension.length[side];
      shared.log_length[side][q] +=
          dlog_slab * fma(slab.height_sq, t * t, slab.blur) + dlog_spike * (distance * distance);
    }
    add_to_rows(problem_.gradients.mean, q, i, dmean * slab.scaling);
    add_to_rows(problem_.gradients.variance, q, i, 0.5 * dvariance * slab.scaling * slab.scaling);
    add_to_rows(problem_.gradients.probability, q, i, dprobability);
  }

  void add_to_rows(double* target, Index q, Index i, Vec gradient) const {
    block_.scatter_add(i, problem_.scale * gradient, target, geometry_.dimensions[q].column,
                       problem_.columns);
  }

  const Geometry& geometry_;
  const Problem& problem_;
  const Index dims_;
  Block block_{};
  Widths widths_;
  Table probability_, slab_weight_, switch_variance_;  // γ, γ height and γ (1 - γ)
  Table ones_;
  double* degrees_;  // of each dimension's short series
  Table history_, gap_sums_, totals_;
  SideTables E_, D_, jumps_,
      means_;  // These and the next have a line for each point and dimension.
  SideTables slab_sums_, product_sums_, djumps_, dmeans_;
};

}  // namespace psi
