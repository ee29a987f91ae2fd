// Gradients under independent Gaussian inputs.
#pragma once

#include "diagonal.hpp"
#include "gaussian_values.hpp"

namespace psi {

class Gaussian : public GaussianValues {
 public:
  Gaussian(const Geometry& geometry, Workspace& workspace, Index vectors, bool backward)
      : GaussianValues(geometry, workspace, vectors) {
    if (!backward) return;
    weights_ = workspace.table(Strip::kCapacity, vectors);
    gap_lever_ = workspace.table(geometry.dims, vectors);
    gap_sums_ = workspace.table(geometry.dims, vectors);
    total_ = workspace.table(1, vectors);
    point_sums_ = SideTables(geometry, workspace, 1, vectors);
  }

  void begin_backward(const PsiGradients& wanted) {
    const auto &left = wanted.sides[kLeft], &right = wanted.sides[kRight];
    const bool has_gaps = geometry_.problem.has_left();  // the constant has none
    sums_gaps_ = has_gaps && (wanted.variance || left.log_lengths || right.log_lengths);
    pulls_gaps_ = has_gaps && (left.inducing || right.inducing);
    gap_sums_.clear();
    point_sums_.clear();
    for (Index q = 0; q < geometry_.dims; ++q)
      for (Index i = 0; i < block_.vectors; ++i)
        gap_lever_[q][i] = height_[0][i] * geometry_.dimensions[q].gap_scale * widths_.blur[q][i];
  }

  // upstream(j, i, value) is told each value and gives the gradient for it.
  template <class Upstream>
  PSI_NOINLINE void differentiate(const Strip& strip, const Upstream upstream,
                                  SharedGradients& shared) {
    const Table weights = weights_, left_sums = point_sums_[kLeft],
                right_sums = point_sums_[kRight];
    for_each_tile(strip, [&](Index j, Index group, const Tile& tile) {
      PSI_UNROLL for (int pair = 0; pair < 2; ++pair) {
        Vec* left = left_sums[strip.point[kLeft][j + pair]] + group;
        Vec* right = right_sums[strip.point[kRight][j + pair]] + group;
        Vec weight[kGroup];
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
          const Vec value = tile[pair * kGroup + i];
          weight[i] = value * upstream(j + pair, group + i, value);
        }
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) weights[j + pair][group + i] = weight[i];
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) left[i] += weight[i];
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) right[i] += weight[i];
      }
    });
    if (sums_gaps_) sum_over_pairs(strip, weights);
    if (pulls_gaps_) sum_over_rows(strip, weights, shared);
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
          Vec* left = shared.inducing[geometry_.line(kLeft, strip.point[kLeft][j + pair])] + first;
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

  Table weights_;  // value times upstream gradient, for the strip
  Table gap_lever_, gap_sums_, total_;
  SideTables point_sums_;
  bool sums_gaps_ = false, pulls_gaps_ = false;  // each is a matrix product that may be skipped
};

}  // namespace psi
