// Values and gradients for Gaussian inputs with full covariances C. With L Lᵀ = joint length² + C,
//   E[k k'] = height exp(-(|white + white'|² + |gap|²) / 2),  white = L⁻¹ (share (mean - z))
#pragma once

#include "inputs/whitening.hpp"
#include "layout/strip.hpp"
#include "parallel/exp.hpp"

namespace psi {

class FullGaussian {
 public:
  static constexpr Index kBlockRows = 32;
  static Index cost(Index dims) { return 8 * dims + 40; }

  FullGaussian(const Geometry& geometry, Workspace& workspace, Index vectors)
      : geometry_(geometry),
        dims_(geometry.dims),
        whitening_(geometry, workspace, vectors),
        widths_(whitening_.widths),
        height_(whitening_.height),
        residuals_(workspace.table(1, dims_)),
        white_(geometry, workspace, dims_, vectors) {
    if (!geometry.problem.backward) return;
    weights_ = workspace.table(Strip::kCapacity, vectors);
    total_ = workspace.table(1, vectors);
    moments_ = workspace.table(dims_ + 2, dims_);
    point_sums_ = SideTables(geometry, workspace, dims_, vectors);
  }

  void load(const Block& block) {
    block_ = block;
    whitening_.load(block);
    for (Index i = 0; i < block.vectors; ++i)
      geometry_.for_each_side([&](Side side) { whiten(side, i); });
  }

  const Vec* height() const { return height_[0]; }

  PSI_NOINLINE void evaluate(const Strip& strip, const Table& values) const {
    for (Index j = 0; j < strip.padded; j += 2) {
      double gap[2] = {};
      for (Index q = 0; q < dims_; ++q)
        for (int pair = 0; pair < 2; ++pair) gap[pair] += strip.squared_gaps(j + pair)[q];
      for (Index group = 0; group < block_.vectors; group += kGroup) {
        Vec x[2 * kGroup];
        PSI_UNROLL for (int i = 0; i < 2 * kGroup; ++i) x[i] = splat(gap[i / kGroup]);
        for (Index q = 0; q < dims_; ++q) {
          PSI_UNROLL for (int pair = 0; pair < 2; ++pair) {
            const Vec* left = white_[kLeft][strip.point[kLeft][j + pair] * dims_ + q] + group;
            const Vec* right = white_[kRight][strip.point[kRight][j + pair] * dims_ + q] + group;
            PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
              const Vec residual = left[i] + right[i];
              x[pair * kGroup + i] = fma(residual, residual, x[pair * kGroup + i]);
            }
          }
        }
        PSI_UNROLL for (int i = 0; i < 2 * kGroup; ++i) x[i] *= kHalfLog2e;
        exp2(x);
        PSI_UNROLL for (int i = 0; i < 2 * kGroup; ++i) values[j + i / kGroup][group + i % kGroup] =
            x[i];
      }
    }
  }

  void begin_backward() {
    total_.clear();
    point_sums_.clear();
  }

  // upstream(j, i, value) returns the gradient for the value of pair j in vector i of the rows.
  template <class Upstream>
  PSI_NOINLINE void differentiate(const Strip& strip, const Upstream upstream,
                                  SharedGradients& shared) {
    evaluate(strip, weights_);
    const Index vectors = block_.vectors;
    for (Index j = 0; j < strip.count; ++j) {
      const Index left = strip.point[kLeft][j], right = strip.point[kRight][j];
      Vec* weights = weights_[j];
      Vec pair_total{};
      for (Index i = 0; i < vectors; ++i) {
        weights[i] *= upstream(j, i, weights[i]);
        total_[0][i] += weights[i];
        pair_total = fma(weights[i], height_[0][i], pair_total);
      }
      for (Index q = 0; q < dims_; ++q) {
        const Vec *left_white = white_[kLeft][left * dims_ + q],
                  *right_white = white_[kRight][right * dims_ + q];
        Vec *left_sums = point_sums_[kLeft][left * dims_ + q],
            *right_sums = point_sums_[kRight][right * dims_ + q];
        for (Index i = 0; i < vectors; ++i) {
          const Vec weighted = weights[i] * (left_white[i] + right_white[i]);
          left_sums[i] += weighted;
          right_sums[i] += weighted;
        }
        const Dimension& dimension = geometry_.dimensions[q];
        const Vec grad = pair_total * strip.gaps(j)[q];
        shared.inducing[geometry_.line(kLeft, left)][q] -= grad * dimension.gap_scale;
        shared.inducing[right][q] += grad * dimension.gap_scale;
        for (const Side side : {kLeft, kRight})
          shared.log_length[side][q] += grad * (strip.gaps(j)[q] * dimension.share(other(side)));
      }
    }
  }

  void end_backward(SharedGradients& shared) {
    for (Index i = 0; i < block_.vectors; ++i) {
      moments_.clear();
      geometry_.for_each_side([&](Side side) { points_vjp(side, i, shared); });
      row_vjp(i, shared);
      shared.total += total_[0][i] * height_[0][i];
    }
  }

 private:
  Vec whitener(Index q, Index r, Index i) const { return whitening_.matrix(q, r, i); }

  Vec residual(Side side, Index m, Index q, Index i) const {
    const Vec scaling = widths_.inverse[q][i] * geometry_.dimensions[q].share(side);
    return clamp((widths_.mean[q][i] - lanes(geometry_.point(side, m))[q]) * scaling, kFar);
  }

  void whiten(Side side, Index i) const {
    Vec* residuals = residuals_[0];
    for (Index m = 0; m < geometry_.points[side] && !geometry_.cancelled(); ++m) {
      for (Index q = 0; q < dims_; ++q) {
        residuals[q] = residual(side, m, q, i);
        Vec white{};
        for (Index r = 0; r <= q; ++r) white = fma(whitener(q, r, i), residuals[r], white);
        white_[side][m * dims_ + q][i] = white;
      }
    }
  }

  // These two lines of `moments_` follow the (dims, dims) second moment of the whitened residual.
  Vec* minus_dmean() const { return moments_[dims_]; }
  Vec* unwhitened() const { return moments_[dims_ + 1]; }

  void points_vjp(Side side, Index i, SharedGradients& shared) const {
    for (Index m = 0; m < geometry_.points[side] && !geometry_.cancelled(); ++m) {
      for (Index q = 0; q < dims_; ++q) {
        const Vec white = white_[side][m * dims_ + q][i];
        Vec grad{};
        for (Index r = q; r < dims_; ++r) {
          const Vec sum = point_sums_[side][m * dims_ + r][i];
          grad = fma(whitener(r, q, i), sum, grad);
          moments_[r][q] = fma(white, sum, moments_[r][q]);
        }
        const Dimension& dimension = geometry_.dimensions[q];
        grad *= height_[0][i];
        const Vec dz = grad * dimension.share(side) * widths_.inverse[q][i];
        shared.inducing[geometry_.line(side, m)][q] += dz;
        minus_dmean()[q] += dz;
        // A lengthscale also moves the split of the residual between the two sides.
        const Vec split = grad * residual(side, m, q, i) * (2 * dimension.share(other(side)));
        if (geometry_.symmetric) continue;
        shared.log_length[side][q] += split;
        shared.log_length[other(side)][q] -= split;
      }
    }
  }

  void row_vjp(Index i, SharedGradients& shared) const {
    const Problem& problem = geometry_.problem;
    const Vec total = total_[0][i], height = height_[0][i];
    for (Index q = 0; q < dims_ && !geometry_.cancelled(); ++q) {
      const Dimension& dimension = geometry_.dimensions[q];
      block_.scatter_add(i, -problem.scale * minus_dmean()[q], problem.gradients.mean,
                         dimension.column, problem.columns);
      // This forms line q of whitenerᵀ moments. `moments_` holds only its lower triangle.
      for (Index k = 0; k < dims_; ++k) {
        Vec value{};
        for (Index l = q; l < dims_; ++l)
          value = fma(whitener(l, q, i), moments_[std::max(k, l)][std::min(k, l)], value);
        unwhitened()[k] = value;
      }
      lengths_vjp(q, i, shared);
      if (!problem.gradients.variance) continue;
      for (Index k = q; k < dims_; ++k) unwhitened()[k] -= total * whitener(k, q, i);
      for (Index r = 0; r <= q; ++r) {
        Vec curvature{};
        for (Index k = r; k < dims_; ++k)
          curvature = fma(unwhitened()[k], whitener(k, r, i), curvature);
        const Vec gradient = curvature * (0.5 * problem.scale) * (height * widths_.inverse[q][i]) *
                             widths_.inverse[r][i];
        const Index stride = problem.columns * problem.columns;
        block_.scatter_add(i, gradient, problem.gradients.variance, geometry_.entry(q, r), stride);
        if (r < q)
          block_.scatter_add(i, gradient, problem.gradients.variance, geometry_.entry(r, q),
                             stride);
      }
    }
  }

  // Every term shrinks as 1 / length², so a long length keeps its relative accuracy.
  void lengths_vjp(Index q, Index i, SharedGradients& shared) const {
    Vec second_moment = unwhitened()[q] * whitener(q, q, i);
    for (Index k = q + 1; k < dims_; ++k)
      second_moment = fma(unwhitened()[k], whitener(k, q, i), second_moment);
    const Vec height_sq = widths_.height[q][i] * widths_.height[q][i];
    const Vec gain = whitening_.gain(q, i);
    const Vec dlog_length = height_[0][i] * (total_[0][i] * gain + height_sq * second_moment);
    for (const Side side : {kLeft, kRight})
      shared.log_length[side][q] += geometry_.dimensions[q].share(side) * dlog_length;
  }

  const Geometry& geometry_;
  const Index dims_;
  Block block_{};
  Whitening whitening_;
  Widths widths_;
  Table height_, residuals_;
  SideTables white_;
  Table weights_, total_, moments_;
  SideTables point_sums_;
};

}  // namespace psi
