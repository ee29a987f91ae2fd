// The covariance of two RBFs under Gaussian inputs with diagonal covariances, and its gradients.
//
// With V = psi2 and C = V - psi1 psi1', and in the terms of covariance/diagonal.hpp,
//   dC = C dlog(height E E') + V d(-blur gap² / 2) + psi1 psi1' d(a + a').
// The first two are psi2's own gradients with other weights, so they reuse its code.
#pragma once

#include "covariance/diagonal.hpp"
#include "inputs/gaussian.hpp"

namespace psi {

class GaussianCovariance : public Gaussian {
 public:
  static constexpr Index kBlockRows = 32 * kLanes;
  GaussianCovariance(const Geometry& geometry, Workspace& workspace, Index vectors)
      : Gaussian(geometry, workspace, vectors),
        shortfalls_(geometry, workspace, 1, vectors + 1),
        by_dimension_(workspace.table(geometry.dims, 2 * kGroup)),
        product_sums_(geometry, workspace, problem_.backward, vectors + 1),
        product_total_(workspace.table(1, vectors)) {}

  void load(const Block& block) {
    Gaussian::load(block);
    for (Index group = 0; group < block.vectors && !geometry_.cancelled(); group += kGroup)
      geometry_.for_each_side([&](Side side) { compute_factors(side, group); });
  }

  PSI_NOINLINE void evaluate(const Strip& strip, const Table values) const {
    for_each_tile<true>(strip, [&](Index first, Index group, const Vec* X) PSI_INLINED {
      PSI_UNROLL for (int pair = 0; pair < 2; ++pair) {
        const Ends ends =
            ends_of(strip.point[kLeft][first + pair], strip.point[kRight][first + pair], group);
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) values[first + pair][group + i] =
            ends.covariance(i, X[pair * kGroup + i]);
      }
    });
  }

  void begin_backward() {
    Gaussian::begin_backward();
    product_sums_.clear();
  }

  template <class Upstream>
  PSI_NOINLINE void differentiate(const Strip& strip, const Upstream upstream,
                                  SharedGradients& shared) {
    const Table weights = pair_weights_;
    const SideTables sums = point_sums_, product_sums = product_sums_;
    for_each_tile<true>(strip, [&](Index j, Index group, const Vec* X) PSI_INLINED {
      const Index *left = strip.point[kLeft] + j, *right = strip.point[kRight] + j;
      const auto add = [&](auto shares_left) PSI_INLINED {
        const Ends ends[] = {ends_of(left[0], right[0], group),
                             ends_of(left[!shares_left], right[1], group)};
        Vec *to_covariance[2][2], *to_product[2][2];  // by pair and side
        PSI_UNROLL for (int pair = 0; pair < 2; ++pair) {
          PSI_UNROLL for (const Side side : {kLeft, kRight}) {
            to_covariance[pair][side] = sums[side][strip.point[side][j + pair]] + group;
            to_product[pair][side] = product_sums[side][strip.point[side][j + pair]] + group;
          }
        }
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
          Vec of_covariance[2], of_product[2], of_psi2[2];
          PSI_UNROLL for (int pair = 0; pair < 2; ++pair) {
            const Ends& at = ends[pair];
            const Vec gap_term = X[pair * kGroup + i], value = at.covariance(i, gap_term);
            const Vec product = at.mean(kLeft, i) * at.mean(kRight, i);
            const Vec psi2 = fma(at.E[kLeft][i], gap_term, at.E[kLeft][i]) * at.E[kRight][i];
            const Vec gradient = upstream(j + pair, group + i, value);
            of_covariance[pair] = gradient * value;
            of_product[pair] = gradient * product;
            of_psi2[pair] = gradient * psi2;
          }
          PSI_UNROLL for (int pair = 0; pair < 2; ++pair) weights[j + pair][group + i] =
              of_psi2[pair];
          add_to_points(to_covariance, i, of_covariance, shares_left);
          add_to_points(to_product, i, of_product, shares_left);
        }
      };
      if (left[0] == left[1])
        add(std::true_type{});
      else
        add(std::false_type{});
    });
    pairs_vjp(strip, shared);
  }

  void end_backward(SharedGradients& shared) {
    Gaussian::end_backward(shared);
    sum_over_pairs(geometry_, block_, product_sums_, 1, 0, product_total_[0]);
    for (Index q = 0; q < geometry_.dims; ++q)
      means_vjp(geometry_, block_, widths_, q,
                {product_total_[0], nullptr, height_[0], product_sums_, 1, 0}, shared);
  }

 private:
  // Adds two pairs' weights to their points' sums. Adding to one place twice would wait for a
  // store.
  static PSI_INLINE void add_to_points(Vec* const (&sums)[2][2], int i, const Vec (&weights)[2],
                                       bool shares_left) {
    sums[0][kRight][i] += weights[0];
    sums[1][kRight][i] += weights[1];
    sums[0][kLeft][i] += shares_left ? weights[0] + weights[1] : weights[0];
    if (!shares_left) sums[1][kLeft][i] += weights[1];
  }

  PSI_INLINE Ends ends_of(Index left, Index right, Index group) const {
    return {{exponents_[kLeft][left] + group, exponents_[kRight][right] + group},
            {shortfalls_[kLeft][left] + group, shortfalls_[kRight][right] + group}};
  }

  // Fills in E and D for one group of rows. Their exponents add up over the dimensions.
  PSI_NOINLINE void compute_factors(Side side, Index group) const {
    RootHeight roots[kGroup];
    const Table points = geometry_.packed(side), means = widths_.mean, factors = by_dimension_;
    for (int i = 0; i < kGroup; ++i) {
      Vec correlation_sq{}, rest = splat(1);
      for (Index q = 0; q < means.count; ++q) {
        const Overlap overlap(geometry_.dimensions[q], widths_, q, group + i);
        correlation_sq = fma(rest, overlap.correlation_sq(), correlation_sq);
        rest *= overlap.rest();
        factors[q][i] = overlap.scaling[side];
        factors[q][kGroup + i] = overlap.ratio[side];
      }
      roots[i] = RootHeight(correlation_sq, rest);
    }
    for (Index m = 0; m < points.count; ++m) {
      Vec E[kGroup] = {}, minus_one[kGroup] = {};
      for (Index q = 0; q < means.count; ++q) {
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
          const Vec residual = (means[q][group + i] - lanes(points[m])[q]) * factors[q][i];
          const Vec square = at_most(residual * residual, splat(kFar));
          E[i] += square;
          minus_one[i] = fma(square, factors[q][kGroup + i], minus_one[i]);
        }
      }
      PSI_UNROLL for (int i = 0; i < kGroup; ++i) E[i] *= kHalfLog2e, minus_one[i] *= kHalfLog2e;
      exp2(E);
      exp2<true>(minus_one);
      PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
        exponents_[side][m][group + i] = E[i];
        shortfalls_[side][m][group + i] = E[i] * roots[i].shortfall(minus_one[i]);
      }
    }
  }

  SideTables shortfalls_;    // D, by point. `exponents_` holds E.
  Table by_dimension_;       // a group's scalings, and then its ratios b / n
  SideTables product_sums_;  // of the upstream gradient times psi1 psi1', by point
  Table product_total_;
};

}  // namespace psi
