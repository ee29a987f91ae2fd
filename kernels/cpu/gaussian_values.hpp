// Values under independent Gaussian inputs:
//   height[n] 2^(near[n,left] + near[n,right] + rate[n]·gap²)
//
// In a fitted model, or with one variance for all rows, the rates within a block are nearly equal.
// Then powers are taken once for each point and once for each pair, at the middle rate, and only a
// short series is left for each row and pair.
#pragma once

#include "block.hpp"
#include "exp.hpp"
#include "strip.hpp"

namespace psi {

class GaussianValues {
 public:
  static constexpr Index kBlockRows = 128;
  static Index cost(Index dims) { return 2 * dims + 16; }

  GaussianValues(const Geometry& geometry, Workspace& workspace, Index vectors)
      : geometry_(geometry),
        widths_(geometry, workspace, vectors),
        height_(workspace.table(1, vectors)),
        rate_(workspace.table(geometry.dims, vectors)),
        slope_(workspace.table(geometry.dims, kGroup)),
        middle_rate_(workspace.table(1, geometry.dim_vectors)),
        near_(geometry, workspace, 1, vectors) {}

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
    factorised_ = geometry_.problem.has_left() && centre_rates();
    geometry_.for_each_side([&](Side side) { measure_nearness(side); });
  }

  // The factor that the values leave out, as it may be subnormal.
  const Vec* height() const { return height_[0]; }

  PSI_NOINLINE void evaluate(const Strip& strip, const Table values) const {
    for_each_tile(strip, [&](Index j, Index group, const Tile& tile) {
      PSI_UNROLL for (int i = 0; i < 2 * kGroup; ++i) values[j + i / kGroup][group + i % kGroup] =
          tile[i];
    });
  }

 protected:
  using Tile = Vec[2 * kGroup];  // one group of rows for pair j, then for pair j + 1

  template <class Use>
  PSI_INLINE void for_each_tile(const Strip& strip, Use&& use) const {
    if (factorised_)
      visit_tiles<true>(strip, use);
    else
      visit_tiles<false>(strip, use);
  }

  const Geometry& geometry_;
  Block block_{};
  Widths widths_;
  Table height_;

 private:
  // If a short series can cover what is left, takes each dimension's middle rate out of `rate_`.
  bool centre_rates() {
    middle_rate_.clear();
    double bound = 0;
    for (Index q = 0; q < geometry_.dims; ++q) {
      Vec lowest = rate_[q][0], highest = lowest;
      for (Index i = 1; i < block_.vectors; ++i) {
        lowest = at_most(rate_[q][i], lowest);
        highest = at_least(rate_[q][i], highest);
      }
      const double low = *std::min_element(lanes(&lowest), lanes(&lowest) + kLanes);
      const double high = *std::max_element(lanes(&highest), lanes(&highest) + kLanes);
      const double gap = geometry_.dimensions[q].widest_gap;
      lanes(middle_rate_[0])[q] = (low + high) / 2;
      bound += (high - low) / 2 * gap * gap;
    }
    // A NaN may hide other rows from the bound, but it always shows in the height.
    Vec heights{};
    for (Index i = 0; i < block_.vectors; ++i) heights += height_[0][i];
    if (std::isnan(sum_lanes(heights)) || !series_.fit(bound)) return false;
    for (Index q = 0; q < geometry_.dims; ++q)
      for (Index i = 0; i < block_.vectors; ++i) rate_[q][i] -= lanes(middle_rate_[0])[q];
    return true;
  }

  PSI_NOINLINE void measure_nearness(Side side) const {
    const Index dims = geometry_.dims;
    for (Index group = 0; group < block_.vectors && !geometry_.cancelled(); group += kGroup) {
      for (Index q = 0; q < dims; ++q)
        for (int i = 0; i < kGroup; ++i)
          slope_[q][i] = widths_.inverse[q][group + i] * geometry_.dimensions[q].root_share[side];
      for (Index m = 0; m < geometry_.points[side]; ++m) {
        const double* z = lanes(geometry_.point(side, m));
        Vec near[kGroup] = {};
        for (Index q = 0; q < dims; ++q) {
          PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
            const Vec residual = (widths_.mean[q][group + i] - z[q]) * slope_[q][i];
            near[i] = fma(residual, residual, near[i]);
          }
        }
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) near[i] *= kHalfLog2e;
        if (factorised_) exp2(near);
        std::copy_n(near, kGroup, near_[side][m] + group);
      }
    }
  }

  using PairFactors = Vec[Strip::kCapacity / kLanes];

  void measure_pair_factors(const Strip& strip, PairFactors& factors) const {
    for (Index j = 0; j < strip.padded; ++j) {
      const Vec* gaps = strip.squared_gap_vectors(j);
      Vec exponent{};
      for (Index i = 0; i < middle_rate_.width; ++i)
        exponent = fma(middle_rate_[0][i], gaps[i], exponent);
      lanes(factors)[j] = sum_lanes(exponent);
    }
    exp2(factors);
  }

  template <bool kFactorised, class Use>
  PSI_INLINE void visit_tiles(const Strip& strip, Use&& use) const {
    const bool has_gaps = kFactorised ? series_.degree() > 0 : geometry_.problem.has_left();
    const Index dims = has_gaps ? geometry_.dims : 0, vectors = block_.vectors;
    const Table rates = rate_;
    PairFactors pair_factors = {};
    if constexpr (kFactorised) measure_pair_factors(strip, pair_factors);

    for (Index j = 0; j < strip.padded; j += 2) {
      const Vec *left[2], *right[2];
      const double* gaps[2];
      PSI_UNROLL for (int pair = 0; pair < 2; ++pair) {
        left[pair] = near_[kLeft][strip.point[kLeft][j + pair]];
        right[pair] = near_[kRight][strip.point[kRight][j + pair]];
        gaps[pair] = strip.squared_gaps(j + pair);
      }
      for (Index group = 0; group < vectors; group += kGroup) {
        Tile x;
        PSI_UNROLL for (int i = 0; i < 2 * kGroup; ++i) {
          const Index pair = i / kGroup, at = group + i % kGroup;
          x[i] = kFactorised ? Vec{} : left[pair][at] + right[pair][at];
        }
        for (Index q = 0; q < dims; ++q) {
          Vec rate[kGroup];
          PSI_UNROLL for (int i = 0; i < kGroup; ++i) rate[i] = rates[q][group + i];
          PSI_UNROLL for (int i = 0; i < 2 * kGroup; ++i) x[i] =
              fma(rate[i % kGroup], splat(gaps[i / kGroup][q]), x[i]);
        }
        if constexpr (kFactorised) {
          series_.exp2(x);
          PSI_UNROLL for (int i = 0; i < 2 * kGroup; ++i) {
            const Index pair = i / kGroup, at = group + i % kGroup;
            x[i] *= left[pair][at] * right[pair][at] * lanes(pair_factors)[j + pair];
          }
        } else {
          exp2(x);
        }
        use(j, group, x);
      }
    }
  }

  Table rate_, slope_, middle_rate_;
  SideTables near_;  // exponents, or their powers if `factorised_`
  bool factorised_ = false;
  ShortSeries series_;
};

}  // namespace psi
