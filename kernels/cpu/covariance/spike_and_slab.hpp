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
        gap_factor_(workspace.table(dims_, vectors)),
        totals_(workspace.table(2, vectors)),
        factors_(geometry, workspace, dims_ * kFactors, vectors),
        sums_(geometry, workspace, problem_.backward * dims_ * kFactors, vectors) {}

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
        gap_factor_[q][i] = slab_weight_[q][i] * dimension.gap_scale * widths_.blur[q][i];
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
    sums_.clear();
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
      const Index step = dims_ * kFactors, first = q * kFactors;
      sum_over_pairs(geometry_, block_, sums_, step, first + kOfSlab, totals_[0]);
      sum_over_pairs(geometry_, block_, sums_, step, first + kOfProduct, totals_[1]);
      dimension_vjp(geometry_, block_, widths_, q,
                    {totals_[0], gap_sums_[q], slab_weight_[q], sums_, step, first + kOfSlab},
                    shared);
      means_vjp(geometry_, block_, widths_, q,
                {totals_[1], nullptr, slab_weight_[q], sums_, step, first + kOfProduct}, shared);
      for (Index i = 0; i < block_.vectors; ++i) {
        add_to_rows(problem_.gradients.probability, q, i, totals_[0][i] * widths_.height[q][i]);
        geometry_.for_each_side([&](Side side) { factors_vjp(side, q, i, shared); });
      }
    }
  }

 private:
  // A point has these in each dimension, where the jump is p - k. The backward pass sums the
  // gradients for the last two. In the place of the first two it sums the upstream gradient times
  // the slab's covariance, and times the product of the slab's means.
  enum Factor { kE, kD, kJump, kMean, kFactors, kOfSlab = kE, kOfProduct = kD };

  // One point's factors or sums in dimension q, for one group of rows.
  struct Line {
    Line(Vec* point, Index q, Index vectors, Index group)
        : data(point + q * kFactors * vectors + group), width(vectors) {}
    Vec* operator[](Factor factor) const { return data + factor * width; }

    Vec* data;
    Index width;
  };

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
      const Index line = (m * dims_ + q) * kFactors;
      factors_[side][line + kE][i] = E;
      factors_[side][line + kD][i] = E * root.shortfall(minus_one[0]);
      factors_[side][line + kJump][i] = slab.height * difference - height_lack * spike;
      factors_[side][line + kMean][i] = fma(on, slab.height * bell, (1 - on) * spike);
    }
  }

  // The inner loops read all through local pointers, since any store could change a member.
  template <bool kKeepsHistory>
  PSI_INLINE void join_dimensions(const Strip& strip, Index j, Index group, Vec* out) const {
    Vec covariance[kGroup] = {}, product[kGroup];
    PSI_UNROLL for (Vec& each : product) each = splat(1);
    const Index dims = dims_, width = ones_.width;
    Vec *left = factors_[kLeft][strip.point[kLeft][j] * dims * kFactors],
        *right = factors_[kRight][strip.point[kRight][j] * dims * kFactors];
    const Vec *blur = widths_.blur[0], *slab_weight = slab_weight_[0],
              *of_switch = switch_variance_[0];
    const double *squares = strip.squared_gaps(j), *degrees = degrees_;
    Vec* history = history_.data;
    for (Index q = 0; q < dims; ++q) {
      const Index row = q * width + group;
      const Line lines[] = {{left, q, width, group}, {right, q, width, group}};
      const Ends ends{{lines[0][kE], lines[1][kE]}, {lines[0][kD], lines[1][kD]}};
      Vec X[kGroup];
      PSI_UNROLL for (int i = 0; i < kGroup; ++i) X[i] = blur[row + i] * (kHalfLog2e * squares[q]);
      if (degrees[q] > kMaxDegree)
        exp2<true>(X);
      else
        short_exp2<true>(X, int(degrees[q]));
      PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
        const Vec slab = ends.covariance(i, X[i]);
        const Vec jumps = lines[0][kJump][i] * lines[1][kJump][i];
        const Vec own = fma(slab_weight[row + i], slab, of_switch[row + i] * jumps);
        const Vec means = lines[0][kMean][i] * lines[1][kMean][i];
        if constexpr (kKeepsHistory) {
          const Vec kept[kHistory] = {X[i], slab, own, means, covariance[i], product[i]};
          PSI_UNROLL for (const Vec& each : kept)* history++ = each;
        }
        covariance[i] = fma(covariance[i], own + means, product[i] * own);
        product[i] *= means;
      }
    }
    PSI_UNROLL for (int i = 0; i < kGroup; ++i) out[i] = covariance[i];
  }

  PSI_NOINLINE void join_dimensions_vjp(const Strip& strip, Index j, Index group,
                                        const Vec* upstream, SharedGradients& shared) const {
    Vec dcovariance[kGroup], dproduct[kGroup];
    PSI_UNROLL for (int i = 0; i < kGroup; ++i) dcovariance[i] = upstream[i], dproduct[i] = Vec{};
    const Index width = ones_.width;
    Vec *factors[2], *all_sums[2], *dpoints[2], *gap_sums = gap_sums_[0];
    PSI_UNROLL for (const Side side : {kLeft, kRight}) {
      const Index m = strip.point[side][j];
      factors[side] = factors_[side][m * dims_ * kFactors];
      all_sums[side] = sums_[side][m * dims_ * kFactors];
      dpoints[side] = shared.inducing[geometry_.line(side, m)];
    }
    const Vec *history = history_[0], *gap_factor = gap_factor_[0];
    const double *gaps = strip.gaps(j), *squares = strip.squared_gaps(j);
    for (Index q = dims_ - 1; q >= 0; --q) {
      const Line lines[] = {{factors[0], q, width, group}, {factors[1], q, width, group}};
      const Line sums[] = {{all_sums[0], q, width, group}, {all_sums[1], q, width, group}};
      const Ends ends{{lines[0][kE], lines[1][kE]}, {lines[0][kD], lines[1][kD]}};
      const Vec square = splat(squares[q]);
      Vec dz{};
      PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
        const Index row = q * width + group + i;
        const Vec* kept = history + (q * kGroup + i) * kHistory;
        const Vec down = dcovariance[i] * (kept[kCovarianceSoFar] + kept[kProductSoFar]);
        const Vec dmeans =
            fma(dcovariance[i], kept[kCovarianceSoFar], dproduct[i] * kept[kProductSoFar]);
        dproduct[i] = fma(dcovariance[i], kept[kOwn], dproduct[i] * kept[kProduct]);
        dcovariance[i] *= kept[kOwn] + kept[kProduct];

        const Vec weight = down * ends.E[kLeft][i] * ends.E[kRight][i];
        const Vec of_psi2 = fma(weight, kept[kGapTerm], weight), of_slab = down * kept[kSlab];
        const Vec of_product = down * ends.mean(kLeft, i) * ends.mean(kRight, i);
        gap_sums[row] = fma(of_psi2, square, gap_sums[row]);
        dz = fma(of_psi2, gap_factor[row], dz);
        PSI_UNROLL for (const Side side : {kLeft, kRight}) {
          const Line &to = sums[side], &far = lines[other(side)];
          to[kOfSlab][i] += of_slab;
          to[kOfProduct][i] += of_product;
          to[kJump][i] = fma(down, far[kJump][i], to[kJump][i]);
          to[kMean][i] = fma(dmeans, far[kMean][i], to[kMean][i]);
        }
      }
      dpoints[kLeft][q] -= dz * gaps[q];
      dpoints[kRight][q] += dz * gaps[q];
    }
  }

  // Carries the gradients for the jumps p - k and for the means back to the parameters.
  void factors_vjp(Side side, Index q, Index i, SharedGradients& shared) const {
    const Dimension& dimension = geometry_.dimensions[q];
    const Slab slab(Overlap(dimension, widths_, q, i), side);
    const Vec on = probability_[q][i];
    Vec dmean{}, dvariance{}, dprobability{};
    for (Index m = 0; m < geometry_.points[side]; ++m) {
      const Index line = (m * dims_ + q) * kFactors;
      const double distance = spike_distance(side, m, q);
      const Vec t =
          clamp((widths_.mean[q][i] - geometry_.coordinate(side, m, q)) * slab.scaling, kFar);
      Vec powers[] = {kHalfLog2e * t * t, splat(kHalfLog2e * distance * distance)};
      exp2(powers);
      const Vec of_mean = sums_[side][line + kMean][i], of_jump = sums_[side][line + kJump][i];
      const Vec djump = switch_variance_[q][i] * of_jump;
      const Vec dlog_slab = fma(on, of_mean, djump) * slab.height * powers[0];
      const Vec dlog_spike = ((1 - on) * of_mean - djump) * powers[1];
      // Both ends of a pair count its product of jumps, so each takes half.
      dprobability =
          fma(of_mean + (0.5 - on) * of_jump, factors_[side][line + kJump][i], dprobability);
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
  Table history_, gap_sums_, gap_factor_, totals_;
  SideTables factors_, sums_;  // by point, then dimension, then `Factor`
};

}  // namespace psi
