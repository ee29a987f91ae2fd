// The gradients of E[k(x, z) k'(x, z')] for Gaussian inputs with diagonal covariances.
#pragma once

#include "inputs/diagonal.hpp"
#include "inputs/gaussian_values.hpp"

namespace psi {

class Gaussian : public GaussianValues {
 public:
  Gaussian(const Geometry& geometry, Workspace& workspace, Index vectors)
      : GaussianValues(geometry, workspace, vectors) {
    if (!problem_.backward) return;
    pair_weights_ = workspace.by_row(Strip::kCapacity, vectors);
    gap_factor_ = workspace.by_row(geometry.dims, vectors);
    gap_sums_ = workspace.by_row(geometry.dims, vectors);
    total_ = workspace.table(1, vectors);
    point_sums_ = SideTables(geometry, workspace, 1, vectors + 1);
  }

  void begin_backward() {
    gap_sums_.clear();
    point_sums_.clear();
    for (Index q = 0; q < geometry_.dims; ++q)
      for (Index i = 0; i < block_.vectors; ++i)
        gap_factor_[q][i] = height_[0][i] * geometry_.dimensions[q].gap_scale * widths_.blur[q][i];
  }

  // upstream(j, i, value) returns the gradient for the value of pair j in vector i of the rows.
  template <class Upstream>
  PSI_NOINLINE void differentiate(const Strip& strip, const Upstream upstream,
                                  SharedGradients& shared) {
    Vec* sums[2][Strip::kCapacity];
    for (const Side side : {kLeft, kRight})
      for (Index j = 0; j < strip.padded; ++j)
        sums[side][j] = point_sums_[side][strip.point[side][j]];
    const Table weights = pair_weights_;
    for_each_tile(strip, [&](Index j, Index group, const Vec* values) PSI_INLINED {
      Vec weight[2][kGroup];
      PSI_UNROLL for (int pair = 0; pair < 2; ++pair) {
        Vec *stored = weights[j + pair] + group, *right = sums[kRight][j + pair] + group;
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
          const Vec value = values[pair * kGroup + i];
          weight[pair][i] = value * upstream(j + pair, group + i, value);
        }
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) stored[i] = weight[pair][i];
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) right[i] += weight[pair][i];
      }
      Vec *left = sums[kLeft][j] + group, *next_left = sums[kLeft][j + 1] + group;
      if (left == next_left) {  // adding to one place twice would wait for the first store
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) left[i] += weight[0][i] + weight[1][i];
      } else {
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) left[i] += weight[0][i],
            next_left[i] += weight[1][i];
      }
    });
    if (problem_.has_left()) pairs_vjp(strip, shared);  // The constant has no gaps.
  }

  void end_backward(SharedGradients& shared) {
    sum_over_pairs(geometry_, block_, point_sums_, 1, 0, total_[0]);
    for (Index i = 0; i < block_.vectors; ++i) shared.total += total_[0][i] * height_[0][i];
    for (Index q = 0; q < geometry_.dims; ++q)
      dimension_vjp(geometry_, block_, widths_, q,
                    {total_[0], gap_sums_[q], height_[0], point_sums_, 1, 0}, shared);
  }

 protected:
  // Adds the gradients of the gap term, from `pair_weights_`.
  PSI_INLINE void pairs_vjp(const Strip& strip, SharedGradients& shared) const {
    if (problem_.gradients.variance || problem_.wants_lengths()) sum_squared_gaps(strip);
    if (problem_.wants_points()) gaps_vjp(strip, shared);
  }

  PSI_INLINE void sum_squared_gaps(const Strip& strip) const {
    multiply<true>(strip.squared_gaps_by_dimension(), pair_weights_.part(0, strip.count),
                   block_.vectors, gap_sums_);
  }

  Table pair_weights_;  // value times upstream gradient, for the strip
  SideTables point_sums_;

 private:
  // Pair j moves gap[j, q] Σ_n weight[j, n] gap_factor[q, n] from its left dz to its right dz.
  PSI_NOINLINE void gaps_vjp(const Strip& strip, SharedGradients& shared) const {
    Vec *left[Strip::kCapacity], *right[Strip::kCapacity];
    for (Index j = 0; j < strip.padded; ++j) {
      left[j] = shared.inducing[geometry_.line(kLeft, strip.point[kLeft][j])];
      right[j] = shared.inducing[strip.point[kRight][j]];
    }
    const Matrix gaps = strip.gaps_by_dimension();
    for_each_inner_product(gap_factor_, pair_weights_.part(0, strip.padded), block_.vectors, false,
                           [&](Index q, Index j, const Vec* sums) PSI_INLINED {
                             Vec dz[kGroup];
                             PSI_UNROLL for (int k = 0; k < kGroup; ++k) {
                               dz[k] = sums[k] * gaps.data[q + (j + k) * gaps.column_step];
                               right[j + k][q] += dz[k];
                             }
                             if (left[j] == left[j + kGroup - 1]) {
                               left[j][q] -= (dz[0] + dz[1]) + (dz[2] + dz[3]);
                             } else {
                               PSI_UNROLL for (int k = 0; k < kGroup; ++k) left[j + k][q] -= dz[k];
                             }
                           });
  }

  Table gap_factor_, gap_sums_, total_;
};

}  // namespace psi
