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
        const Ends ends = ends_of(strip, first + pair, group);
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
      const Ends ends[] = {ends_of(strip, j, group), ends_of(strip, j + 1, group)};
      Vec of_covariance[2][kGroup], of_product[2][kGroup];
      PSI_UNROLL for (int pair = 0; pair < 2; ++pair) {
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
          const Vec gap_term = X[pair * kGroup + i], value = ends[pair].covariance(i, gap_term);
          const Vec gradient = upstream(j + pair, group + i, value);
          const Vec weight = gradient * ends[pair].E[kLeft][i] * ends[pair].E[kRight][i];
          weights[j + pair][group + i] = fma(weight, gap_term, weight);
          of_covariance[pair][i] = gradient * value;
          of_product[pair][i] = gradient * ends[pair].mean(kLeft, i) * ends[pair].mean(kRight, i);
        }
      }
      add_to_points(strip, j, group, of_covariance, sums);
      add_to_points(strip, j, group, of_product, product_sums);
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
  // Adds the weights of the pairs j and j + 1 to the sums of their points.
  static PSI_INLINE void add_to_points(const Strip& strip, Index j, Index group,
                                       const Vec (&weights)[2][kGroup], const SideTables& sums) {
    PSI_UNROLL for (int pair = 0; pair < 2; ++pair) {
      Vec* right = sums[kRight][strip.point[kRight][j + pair]] + group;
      PSI_UNROLL for (int i = 0; i < kGroup; ++i) right[i] += weights[pair][i];
    }
    Vec *left = sums[kLeft][strip.point[kLeft][j]] + group,
        *next = sums[kLeft][strip.point[kLeft][j + 1]] + group;
    if (left == next) {  // Adding to one place twice would wait for the first store.
      PSI_UNROLL for (int i = 0; i < kGroup; ++i) left[i] += weights[0][i] + weights[1][i];
    } else {
      PSI_UNROLL for (int i = 0; i < kGroup; ++i) left[i] += weights[0][i],
          next[i] += weights[1][i];
    }
  }

  PSI_INLINE Ends ends_of(const Strip& strip, Index j, Index group) const {
    const Index left = strip.point[kLeft][j], right = strip.point[kRight][j];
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
