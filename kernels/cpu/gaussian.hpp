// Independent Gaussian inputs: value = height[n] 2^(near[n,left] + near[n,right] + rate[n]·gap²).
#pragma once

#include "diagonal.hpp"
#include "exp.hpp"
#include "strip.hpp"

namespace psi {

class Gaussian {
 public:
  static constexpr Index kBlockRows = 64;
  static Index cost(Index dims) { return 2 * dims + 16; }

  Gaussian(const Geometry& geometry, Workspace& workspace, Index vectors, bool backward)
      : geometry_(geometry),
        widths_(geometry, workspace, vectors),
        height_(workspace.table(1, vectors)),
        rate_(workspace.table(geometry.dims, vectors)),
        near_(geometry, workspace, 1, vectors) {
    if (!backward) return;
    gap_lever_ = workspace.table(geometry.dims, vectors);
    gap_sums_ = workspace.table(geometry.dims, vectors);
    total_ = workspace.table(1, vectors);
    point_sums_ = SideTables(geometry, workspace, 1, vectors);
  }

  void load(const Block& block) {
    block_ = block;
    widths_.load(geometry_, block);
    std::fill_n(height_[0], block.vectors, splat(1));
    for (Index q = 0; q < geometry_.dims; ++q) {
      for (Index i = 0; i < block.vectors; ++i) {
        height_[0][i] *= widths_.height[q][i];
        rate_[q][i] = kHalfLog2e * widths_.blur[q][i];
      }
    }
    geometry_.for_each_side([&](Side side) { measure_nearness(side); });
  }

  // The factor that `evaluate` leaves out, as it may be subnormal.
  const Vec* height() const { return height_[0]; }

  PSI_NOINLINE void evaluate(const Strip& strip, const Table& values) const {
    const Index dims = geometry_.problem.left ? geometry_.dims : 0;  // the constant has no gaps
    for (Index j = 0; j < strip.padded; j += 2) {
      for (Index group = 0; group < block_.vectors; group += kGroup) {
        Vec x[2 * kGroup];
        PSI_UNROLL for (int pair = 0; pair < 2; ++pair) {
          const Vec* left = near_[kLeft][strip.point[kLeft][j + pair]] + group;
          const Vec* right = near_[kRight][strip.point[kRight][j + pair]] + group;
          PSI_UNROLL for (int i = 0; i < kGroup; ++i) x[pair * kGroup + i] = left[i] + right[i];
        }
        for (Index q = 0; q < dims; ++q) {
          const Vec* rate = rate_[q] + group;
          PSI_UNROLL for (int pair = 0; pair < 2; ++pair) {
            const Vec gap = splat(strip.squared_gaps(j + pair)[q]);
            PSI_UNROLL for (int i = 0; i < kGroup; ++i) x[pair * kGroup + i] =
                fma(rate[i], gap, x[pair * kGroup + i]);
          }
        }
        exp2(x);
        Vec *first = values[j] + group, *second = values[j + 1] + group;
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
          first[i] = x[i];
          second[i] = x[kGroup + i];
        }
      }
    }
  }

  void begin_backward() {
    gap_sums_.clear();
    point_sums_.clear();
    for (Index q = 0; q < geometry_.dims; ++q)
      for (Index i = 0; i < block_.vectors; ++i)
        gap_lever_[q][i] = height_[0][i] * geometry_.dimensions[q].gap_scale * widths_.blur[q][i];
  }

  // Fills `values`, and uses `upstream` up.
  PSI_NOINLINE void differentiate(const Strip& strip, const Table& upstream, const Table& values,
                                  SharedGradients& shared) {
    evaluate(strip, values);
    const Index vectors = block_.vectors;
    for (Index j = 0; j < strip.padded; ++j) {
      Vec* left = point_sums_[kLeft][strip.point[kLeft][j]];
      Vec* right = point_sums_[kRight][strip.point[kRight][j]];
      Vec* weights = upstream[j];
      const Vec* value = values[j];
      for (Index i = 0; i < vectors; ++i) {
        const Vec weight = weights[i] * value[i];
        weights[i] = weight;
        left[i] += weight;
        right[i] += weight;
      }
    }
    if (!geometry_.problem.left) return;
    sum_over_pairs(strip, upstream);
    sum_over_rows(strip, upstream, shared);
  }

  void end_backward(SharedGradients& shared, const PsiGradients& rows) {
    for (Index i = 0; i < block_.vectors; ++i) {
      Vec total{};
      for (Index m = 0; m < geometry_.points[kLeft]; ++m) total += point_sums_[kLeft][m][i];
      total_[0][i] = geometry_.symmetric ? 0.5 * total : total;  // each pair holds two points
      shared.total += total_[0][i] * height_[0][i];
    }
    for (Index q = 0; q < geometry_.dims; ++q)
      pull_dimension(geometry_, block_, widths_, q,
                     {total_[0], gap_sums_[q], height_[0], point_sums_, 1, 0}, shared, rows);
  }

 private:
  void measure_nearness(Side side) const {
    for (Index m = 0; m < geometry_.points[side]; ++m) {
      const double* z = lanes(geometry_.point(side, m));
      for (Index group = 0; group < block_.vectors; group += kGroup) {
        Vec squares[kGroup] = {};
        for (Index q = 0; q < geometry_.dims; ++q) {
          const double root_share = geometry_.dimensions[q].root_share[side];
          PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
            const Vec residual =
                (widths_.mean[q][group + i] - z[q]) * (widths_.inverse[q][group + i] * root_share);
            squares[i] = fma(residual, residual, squares[i]);
          }
        }
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) near_[side][m][group + i] =
            kHalfLog2e * squares[i];
      }
    }
  }

  // gap_sums[q, row] += sum over j of weights[j, row] gap²[j, q]
  PSI_NOINLINE void sum_over_pairs(const Strip& strip, const Table& weights) const {
    for (Index group = 0; group < block_.vectors; group += kGroup) {
      in_chunks<3>(geometry_.dims, [&](auto width, Index first) {
        constexpr int kDims = decltype(width)::value;
        Vec sums[kDims][kGroup];
        PSI_UNROLL for (int q = 0; q < kDims; ++q) {
          PSI_UNROLL for (int i = 0; i < kGroup; ++i) sums[q][i] = gap_sums_[first + q][group + i];
        }
        for (Index j = 0; j < strip.padded; ++j) {
          const double* gaps = strip.squared_gaps(j) + first;
          PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
            const Vec weight = weights[j][group + i];
            PSI_UNROLL for (int q = 0; q < kDims; ++q) sums[q][i] =
                fma(weight, splat(gaps[q]), sums[q][i]);
          }
        }
        PSI_UNROLL for (int q = 0; q < kDims; ++q) {
          PSI_UNROLL for (int i = 0; i < kGroup; ++i) gap_sums_[first + q][group + i] = sums[q][i];
        }
      });
    }
  }

  // The pull of each gap on its two ends: gap[j, q] times the sum over rows of weights gap_lever.
  PSI_NOINLINE void sum_over_rows(const Strip& strip, const Table& weights,
                                  SharedGradients& shared) const {
    for (Index j = 0; j < strip.padded; j += Strip::kStep) {
      in_chunks<3>(geometry_.dims, [&](auto width, Index first) {
        constexpr int kDims = decltype(width)::value;
        Vec sums[Strip::kStep][kDims] = {};
        for (Index i = 0; i < block_.vectors; ++i) {
          PSI_UNROLL for (int pair = 0; pair < Strip::kStep; ++pair) {
            const Vec weight = weights[j + pair][i];
            PSI_UNROLL for (int q = 0; q < kDims; ++q) sums[pair][q] =
                fma(weight, gap_lever_[first + q][i], sums[pair][q]);
          }
        }
        PSI_UNROLL for (int pair = 0; pair < Strip::kStep; ++pair) {
          Vec* left = shared.inducing[strip.point[kLeft][j + pair]] + first;
          Vec* right = shared.inducing[strip.point[kRight][j + pair]] + first;
          const double* gaps = strip.gaps(j + pair) + first;
          PSI_UNROLL for (int q = 0; q < kDims; ++q) {
            const Vec pull = sums[pair][q] * gaps[q];
            left[q] -= pull;
            right[q] += pull;
          }
        }
      });
    }
  }

  const Geometry& geometry_;
  Block block_{};
  Widths widths_;
  Table height_, rate_;
  SideTables near_;
  Table gap_lever_, gap_sums_, total_;
  SideTables point_sums_;
};

}  // namespace psi
