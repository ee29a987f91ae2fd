// For Gaussian inputs with diagonal covariances, and with e a point's scaled residual:
//   E[k(x, z) k'(x, z')] = height 2^(exponent + exponent' + rate·gap²),  exponent = kHalfLog2e e²
//
// The rate is kHalfLog2e blur. In a fitted model it is nearly equal for all rows of a block. Then
// powers are taken once for each point and once for each pair, at the middle rate, and only a short
// Taylor series is left for each row and pair.
#pragma once

#include "layout/block.hpp"
#include "layout/strip.hpp"
#include "parallel/exp.hpp"

namespace psi {

class GaussianValues {
 public:
  static constexpr Index kBlockRows = kLanes == 8 ? 192 : 128;
  static Index cost(Index dims) { return 4 * dims + 40; }

  GaussianValues(const Geometry& geometry, Workspace& workspace, Index vectors)
      : geometry_(geometry),
        problem_(geometry.problem),
        widths_(geometry, workspace, vectors),
        height_(workspace.table(1, vectors)),
        exponents_(geometry, workspace, 1, vectors + 1),
        rate_(workspace.by_row(geometry.dims, vectors)),
        scaling_(workspace.table(geometry.dims, kGroup)),
        middle_rate_(workspace.table(1, geometry.dim_vectors)) {}

  void load(const Block& block, bool shares_variance = false) {
    block_ = block;
    widths_.load(geometry_, block);
    std::fill_n(height_[0], block.vectors, splat(1));
    for (Index q = 0; q < geometry_.dims; ++q) {
      for (Index i = 0; i < block.vectors; ++i) {
        height_[0][i] *= widths_.height[q][i];
        rate_[q][i] = kHalfLog2e * widths_.blur[q][i];
      }
    }
    factorised_ = shares_variance || (problem_.has_left() && centre_rates());
    if (problem_.is_covariance) return;  // That has factors of its own for each point.
    geometry_.for_each_side([&](Side side) { compute_exponents(side); });
  }

  // The values leave this factor out, because it may be subnormal.
  const Vec* height() const { return height_[0]; }

  PSI_NOINLINE void evaluate(const Strip& strip, const Table values) const {
    for_each_tile(strip, [&](Index j, Index group, const Vec* x) PSI_INLINED {
      PSI_UNROLL for (int i = 0; i < 2 * kGroup; ++i) values[j + i / kGroup][group + i % kGroup] =
          x[i];
    });
  }

 protected:
  // Calls use(j, first vector, values), with one group of rows for pair j and then for pair j + 1.
  // With kGapsOnly the values are 2^(rate·gap²) - 1.
  template <bool kGapsOnly = false, class Use>
  PSI_INLINE void for_each_tile(const Strip& strip, Use&& use) const {
    if (factorised_)
      visit_tiles<true, kGapsOnly>(strip, use);
    else
      visit_tiles<false, kGapsOnly>(strip, use);
  }

  const Geometry& geometry_;
  const Problem& problem_;
  Block block_{};
  Widths widths_;
  Table height_;
  SideTables exponents_;  // by point; 2^exponent if `factorised_`

 private:
  // Subtracts each dimension's middle rate from `rate_`, if a short series covers the differences.
  // A covariance takes the rate nearest 0 instead, so that the two parts cannot cancel.
  bool centre_rates() {
    const bool from_top = problem_.is_covariance;
    middle_rate_.clear();
    double bound = 0;
    for (Index q = 0; q < geometry_.dims; ++q) {
      const Interval rates(rate_[q], block_.vectors);
      const double gap = geometry_.dimensions[q].max_gap;
      lanes(middle_rate_[0])[q] = from_top ? rates.top : rates.middle;
      bound += rates.radius * gap * gap;
    }
    degree_ = series_degree(from_top ? 2 * bound : bound, from_top);
    if (degree_ > kMaxDegree) return false;
    for (Index q = 0; q < geometry_.dims; ++q)
      for (Index i = 0; i < block_.vectors; ++i) rate_[q][i] -= lanes(middle_rate_[0])[q];
    return true;
  }

  PSI_NOINLINE void compute_exponents(Side side) const {
    const Table points = geometry_.packed(side), means = widths_.mean, scalings = scaling_,
                out = exponents_[side];
    const bool takes_powers = factorised_;
    for (Index group = 0; group < block_.vectors && !geometry_.cancelled(); group += kGroup) {
      for (Index q = 0; q < means.count; ++q)
        for (int i = 0; i < kGroup; ++i)
          scalings[q][i] = widths_.inverse[q][group + i] * geometry_.dimensions[q].root_share[side];
      in_chunks<kRegisters / 10>(0, points.count, [&](auto width, Index first) PSI_INLINED {
        constexpr int kPoints = decltype(width)::value;
        Vec exponent[kPoints * kGroup];
        PSI_UNROLL for (Vec& each : exponent) each = Vec{};
        for (Index q = 0; q < means.count; ++q) {
          PSI_UNROLL for (int i = 0; i < kPoints * kGroup; ++i) {
            const double z = lanes(points[first + i / kGroup])[q];
            const Vec residual = (means[q][group + i % kGroup] - z) * scalings[q][i % kGroup];
            exponent[i] = fma(residual, residual, exponent[i]);
          }
        }
        PSI_UNROLL for (Vec& each : exponent) each *= kHalfLog2e;
        if (takes_powers) exp2(exponent);
        PSI_UNROLL for (int i = 0; i < kPoints * kGroup; ++i)
            out[first + i / kGroup][group + i % kGroup] = exponent[i];
      });
    }
  }

  using PairFactors = Vec[Strip::kCapacity / kLanes];

  template <bool kMinusOne>
  void compute_pair_factors(const Strip& strip, PairFactors& factors) const {
    for (Index j = 0; j < strip.padded; ++j) {
      const Vec* gaps = strip.squared_gap_vectors(j);
      Vec exponent{};
      for (Index i = 0; i < middle_rate_.width; ++i)
        exponent = fma(middle_rate_[0][i], gaps[i], exponent);
      lanes(factors)[j] = sum_lanes(exponent);
    }
    exp2<kMinusOne>(factors);
  }

  template <bool kFactorised, bool kGapsOnly, class Use>
  PSI_INLINE void visit_tiles(const Strip& strip, Use&& use) const {
    const bool has_gaps = kFactorised ? degree_ > 0 : problem_.has_left();
    const Index dims = has_gaps ? geometry_.dims : 0, vectors = block_.vectors;
    const Table rates = rate_;
    PairFactors pair_factors = {};
    if constexpr (kFactorised) compute_pair_factors<kGapsOnly>(strip, pair_factors);

    const Matrix gaps = strip.squared_gaps_by_dimension();

    for (Index first = 0; first < strip.padded; first += kTilePairs) {
      const Vec *left[kTilePairs], *right[kTilePairs];
      PSI_UNROLL for (int pair = 0; pair < kTilePairs; ++pair) {
        left[pair] = exponents_[kLeft][strip.point[kLeft][first + pair]];
        right[pair] = exponents_[kRight][strip.point[kRight][first + pair]];
      }
      for (Index group = 0; group < vectors; group += kGroup) {
        Vec x[kTilePairs][kGroup];
        PSI_UNROLL for (int pair = 0; pair < kTilePairs; ++pair) {
          PSI_UNROLL for (int i = 0; i < kGroup; ++i) x[pair][i] =
              kFactorised || kGapsOnly ? Vec{} : left[pair][group + i] + right[pair][group + i];
        }
        for (Index q = 0; q < dims; ++q) {
          PSI_UNROLL for (int pair = 0; pair < kTilePairs; ++pair) {
            const Vec gap = splat(gaps.data[q + (first + pair) * gaps.column_step]);
            PSI_UNROLL for (int i = 0; i < kGroup; ++i) x[pair][i] =
                fma(rates[q][group + i], gap, x[pair][i]);
          }
        }
        PSI_UNROLL for (int pair = 0; pair < kTilePairs; pair += 2) {
          Vec two[2 * kGroup];  // enough independent chains to hide the latency
          PSI_UNROLL for (int i = 0; i < 2 * kGroup; ++i) two[i] = x[pair + i / kGroup][i % kGroup];
          if constexpr (kFactorised) {
            short_exp2<kGapsOnly>(two, degree_);
            PSI_UNROLL for (int i = 0; i < 2 * kGroup; ++i) {
              const Index j = pair + i / kGroup, at = group + i % kGroup;
              const double factor = lanes(pair_factors)[first + j];
              if constexpr (kGapsOnly)
                two[i] = fma(two[i], splat(1 + factor), splat(factor));
              else
                two[i] *= left[j][at] * right[j][at] * factor;
            }
          } else {
            exp2<kGapsOnly>(two);
          }
          use(first + pair, group, two);
        }
      }
    }
  }

  static constexpr int kTilePairs = kRegisters / 8;

  Table rate_, scaling_, middle_rate_;
  bool factorised_ = false;
  int degree_ = 0;  // of the short series
};

}  // namespace psi
