// For spike-and-slab inputs, E[k(x, z) k'(x, z')] is the product over dimensions of
//   slab_weight 2^(exponent + exponent' + rate gap²) + spike_weight k(0, z) k'(0, z')
//
// As in gaussian_values.hpp, nearly equal rates leave only a short series for each row and pair.
#pragma once

#include "layout/block.hpp"
#include "layout/strip.hpp"
#include "parallel/exp.hpp"

namespace psi {

class SpikeAndSlabValues {
 public:
  static constexpr Index kBlockRows = 32;
  static Index cost(Index dims) { return 55 * dims + 8; }

  SpikeAndSlabValues(const Geometry& geometry, Workspace& workspace, Index vectors)
      : geometry_(geometry),
        problem_(geometry.problem),
        dims_(geometry.dims),
        widths_(geometry, workspace, vectors),
        slab_weight_(workspace.table(dims_, vectors)),
        spike_weight_(workspace.table(dims_, vectors)),
        pair_spikes_(workspace.table(Strip::kCapacity, geometry.dim_vectors)),
        saved_(workspace.table(problem_.backward * dims_, 3 * kTile)),
        ones_(workspace.table(1, vectors)),
        rate_(workspace.table(dims_, vectors)),
        middle_rate_(workspace.table(1, geometry.dim_vectors)),
        series_(workspace.table(Strip::kCapacity * (kMaxDegree + 1), geometry.dim_vectors)),
        degrees_(workspace.doubles(dims_)),
        exponents_(geometry, workspace, dims_, vectors),
        spikes_(geometry, workspace, 1, geometry.dim_vectors) {
    if (!ones_.data) return;
    std::fill_n(ones_[0], vectors, splat(1));
    spikes_.clear();
    geometry.for_each_side([&](Side side) { compute_spikes(side); });
  }

  void load(const Block& block) {
    block_ = block;
    widths_.load(geometry_, block);
    for (Index q = 0; q < dims_; ++q) {
      block.gather(problem_.probability + geometry_.dimensions[q].column, problem_.columns,
                   slab_weight_[q]);
      for (Index i = 0; i < block.vectors; ++i) {
        spike_weight_[q][i] = 1 - slab_weight_[q][i];
        slab_weight_[q][i] *= widths_.height[q][i];
        rate_[q][i] = kHalfLog2e * widths_.blur[q][i];
      }
    }
    factorised_ = problem_.has_left() && centre_rates();
    geometry_.for_each_side([&](Side side) { compute_exponents(side); });
  }

  const Vec* height() const { return ones_[0]; }

  PSI_NOINLINE void evaluate(const Strip& strip, const Table values) const {
    for_each_tile<false>(strip, [&](Index j, Index group, const Tile& tile) PSI_INLINED {
      PSI_UNROLL for (int i = 0; i < kTile; ++i) values[j + i / kGroup][group + i % kGroup] =
          tile[i];
    });
  }

 protected:
  static constexpr int kTile = 2 * kGroup;
  using Tile = Vec[kTile];  // one group of rows for pair j, then for pair j + 1
  enum Saved { kSlab = 0, kFactor = kTile, kPrefix = 2 * kTile };

  // Calls use(j, first vector, values). With kSavesFactors, `saved_` gets each dimension's factors.
  template <bool kSavesFactors, class Use>
  PSI_INLINE void for_each_tile(const Strip& strip, Use&& use) const {
    compute_pair_terms(strip);
    for (Index j = 0; j < strip.count; j += 2) {
      for (Index group = 0; group < block_.vectors; group += kGroup) {
        Tile values;
        if (factorised_)
          multiply_factors<true, kSavesFactors>(strip, j, group, values);
        else
          multiply_factors<false, kSavesFactors>(strip, j, group, values);
        use(j, group, values);
      }
    }
  }

  double spike_distance(Side side, Index m, Index q) const {
    return std::clamp(geometry_.coordinate(side, m, q) / geometry_.dimensions[q].length[side],
                      -kFar, kFar);
  }

  const Geometry& geometry_;
  const Problem& problem_;
  const Index dims_;
  Block block_{};
  Widths widths_;
  Table slab_weight_, spike_weight_;
  Table pair_spikes_;  // by pair of the strip, with the dimensions along the lanes
  Table saved_;

 private:
  // Subtracts each dimension's middle rate from `rate_`, if short series cover the differences.
  bool centre_rates() {
    middle_rate_.clear();
    max_degree_ = 0;
    for (Index q = 0; q < dims_; ++q) {
      const Interval rates(rate_[q], block_.vectors);
      const double gap = geometry_.dimensions[q].max_gap;
      const int degree = series_degree(rates.radius * gap * gap);
      lanes(middle_rate_[0])[q] = rates.middle;
      degrees_[q] = degree;
      max_degree_ = std::max(max_degree_, degree);
    }
    if (max_degree_ > kMaxDegree) return false;
    for (Index q = 0; q < dims_; ++q)
      for (Index i = 0; i < block_.vectors; ++i) rate_[q][i] -= lanes(middle_rate_[0])[q];
    return true;
  }

  void compute_spikes(Side side) const {
    for (Index m = 0; m < geometry_.points[side] && !geometry_.cancelled(); ++m) {
      for (Index q = 0; q < dims_; ++q) {
        const double distance = spike_distance(side, m, q);
        lanes(spikes_[side][m])[q] = std::exp(-0.5 * distance * distance);
      }
    }
  }

  PSI_NOINLINE void compute_exponents(Side side) const {
    const Table points = geometry_.packed(side), out = exponents_[side];
    const bool takes_powers = factorised_;
    for (Index q = 0, dims = dims_; q < dims && !geometry_.cancelled(); ++q) {
      for (Index group = 0; group < block_.vectors; group += kGroup) {
        Vec mean[kGroup], scaling[kGroup];
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
          mean[i] = widths_.mean[q][group + i];
          scaling[i] = widths_.inverse[q][group + i] * geometry_.dimensions[q].root_share[side];
        }
        for (Index m = 0; m < points.count; ++m) {
          Vec exponent[kGroup];
          PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
            const Vec residual = (mean[i] - lanes(points[m])[q]) * scaling[i];
            exponent[i] = kHalfLog2e * residual * residual;
          }
          if (takes_powers) exp2(exponent);
          PSI_UNROLL for (int i = 0; i < kGroup; ++i) out[m * dims + q][group + i] = exponent[i];
        }
      }
    }
  }

  // Computes each pair's spike, and the Taylor coefficients in x of 2^((middle rate + x) gap²).
  PSI_NOINLINE void compute_pair_terms(const Strip& strip) const {
    const Table series = series_;
    for (Index i = 0; i < geometry_.dim_vectors; ++i) {
      for (Index first = 0; first < strip.padded; first += kGroup) {
        for (Index j = first; j < first + kGroup; ++j)
          pair_spikes_[j][i] =
              spikes_[kLeft][strip.point[kLeft][j]][i] * spikes_[kRight][strip.point[kRight][j]][i];
        if (!factorised_) continue;
        Vec gaps[kGroup], powers[kGroup];
        PSI_UNROLL for (int k = 0; k < kGroup; ++k) {
          gaps[k] = strip.squared_gap_vectors(first + k)[i];
          powers[k] = middle_rate_[0][i] * gaps[k];
        }
        exp2(powers);
        for (int term = 0, max_degree = max_degree_; term <= max_degree; ++term) {
          PSI_UNROLL for (int k = 0; k < kGroup; ++k) {
            series[term * Strip::kCapacity + first + k][i] = powers[k] * kTaylor[term];
            powers[k] *= gaps[k];
          }
        }
      }
    }
  }

  template <bool kFactorised, bool kSavesFactors>
  PSI_INLINE void multiply_factors(const Strip& strip, Index j, Index group, Tile& product) const {
    const Index dims = dims_, stride = rate_.width, pitch = series_.width * kLanes;
    const Vec *left[2], *right[2];
    PSI_UNROLL for (int pair = 0; pair < 2; ++pair) {
      left[pair] = exponents_[kLeft][strip.point[kLeft][j + pair] * dims];
      right[pair] = exponents_[kRight][strip.point[kRight][j + pair] * dims];
    }
    const double *spikes = lanes(pair_spikes_[j]), *gaps = strip.squared_gaps(j);
    const double *series = lanes(series_[j]), *degrees = degrees_;
    const Vec *rate = rate_[0], *slab_weight = slab_weight_[0], *spike_weight = spike_weight_[0];
    Vec* saved = saved_.data;
    PSI_UNROLL for (Vec& each : product) each = splat(1);
    for (Index q = 0, at = group; q < dims; ++q, at += stride) {
      Tile slab;
      if constexpr (kFactorised) {
        const Index step = Strip::kCapacity * pitch;
        Index term = Index(degrees[q]) * step + q;
        PSI_UNROLL for (int i = 0; i < kTile; ++i) slab[i] =
            splat(series[term + i / kGroup * pitch]);
        while ((term -= step) >= 0) {
          PSI_UNROLL for (int i = 0; i < kTile; ++i) slab[i] =
              fma(slab[i], rate[at + i % kGroup], splat(series[term + i / kGroup * pitch]));
        }
        PSI_UNROLL for (int i = 0; i < kTile; ++i) slab[i] *=
            left[i / kGroup][at + i % kGroup] * right[i / kGroup][at + i % kGroup];
      } else {
        PSI_UNROLL for (int i = 0; i < kTile; ++i) {
          const Index pair = i / kGroup, row = at + i % kGroup;
          slab[i] =
              fma(rate[row], splat(gaps[pair * pitch + q]), left[pair][row] + right[pair][row]);
        }
        exp2(slab);
      }
      const Vec spike[] = {splat(spikes[q]), splat(spikes[pitch + q])};
      PSI_UNROLL for (int row = 0; row < kGroup; ++row) {
        const Vec on = slab_weight[at + row], off = spike_weight[at + row];
        PSI_UNROLL for (int i = row; i < kTile; i += kGroup) {
          const Vec factor = fma(on, slab[i], off * spike[i / kGroup]);
          if constexpr (kSavesFactors) {
            saved[kSlab + i] = slab[i];
            saved[kFactor + i] = factor;
            saved[kPrefix + i] = product[i];
          }
          product[i] *= factor;
        }
      }
      if constexpr (kSavesFactors) saved += 3 * kTile;
    }
  }

  Table ones_, rate_, middle_rate_;
  Table series_;          // by term and pair, with the dimensions along the lanes
  double* degrees_;       // by dimension
  SideTables exponents_;  // by point and dimension; 2^exponent if `factorised_`
  SideTables spikes_;
  bool factorised_ = false;
  int max_degree_ = 0;
};

}  // namespace psi
