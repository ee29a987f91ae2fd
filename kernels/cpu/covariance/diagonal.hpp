// What Gaussian rows and slabs share: the product of two RBFs' means in one independent dimension.
//
// With E = exp(-e² / 2) as in psi2, a side's mean psi1 is E - D up to the row's height, where
//   D = E (1 - exp(-a)),  a = (b / n) e² / 2 - log(1 - correlation²) / 4,
//   b = blur share',  n = 1 - b,  correlation² = b b' / (n n').
// Every term of a has the variance as a factor, so D is formed with no cancellation. With
// X = exp(-blur gap² / 2) - 1, the covariance is then height (E E' X + D E' + (E - D) D').
#pragma once

#include "inputs/diagonal.hpp"
#include "parallel/exp.hpp"

namespace psi {

// The quantities above for vector i of the rows in dimension q.
struct Overlap {
  Overlap(const Dimension& dimension, const Widths& widths, Index q, Index i)
      : height_sq(at_least(widths.height[q][i] * widths.height[q][i], splat(kLeastSquare))) {
    for (const Side side : {kLeft, kRight}) {
      b[side] = widths.blur[q][i] * dimension.share(other(side));
      n[side] = fma(widths.blur[q][i], splat(dimension.share(side)), height_sq);
      ratio[side] = b[side] / n[side];
      scaling[side] = widths.inverse[q][i] * dimension.root_share[side];
    }
  }

  Vec correlation_sq() const { return (b[kLeft] / n[kRight]) * (b[kRight] / n[kLeft]); }
  Vec rest() const { return height_sq / n[kLeft] / n[kRight]; }  // 1 - correlation²

  // Keeps the ratios finite. It changes only values that are below its root.
  static constexpr double kLeastSquare = 1e-200;

  Vec height_sq, b[2], n[2], ratio[2];
  Vec scaling[2];  // e = (mean - z) scaling
};

// The factor (1 - correlation²)^¼ that each side's mean has, and 1 minus that factor.
struct RootHeight {
  RootHeight() = default;
  RootHeight(Vec correlation_sq, Vec rest)
      : value(sqrt(sqrt(rest))), lack(correlation_sq / ((1 + value) * (1 + sqrt(rest)))) {}

  // Returns D / E, from exp(-(b / n) e² / 2) - 1.
  Vec shortfall(Vec minus_one) const { return lack - value * minus_one; }

  Vec value, lack;
};

// E and D at the two points of a pair, for a group of rows.
struct Ends {
  PSI_INLINE Vec mean(Side side, int i) const { return E[side][i] - D[side][i]; }
  PSI_INLINE Vec covariance(int i, Vec X) const {
    return fma(fma(E[kLeft][i], X, D[kLeft][i]), E[kRight][i], mean(kLeft, i) * D[kRight][i]);
  }

  const Vec *E[2], *D[2];
};

// Adds the gradients of Σ W (a + a') in dimension q. W is the upstream gradient times the product
// of the means, and `sums` holds its sums. Those of the gaps are not read.
inline void means_vjp(const Geometry& geometry, const Block& block, const Widths& widths, Index q,
                      const DimensionSums& sums, SharedGradients& shared) {
  const Dimension& dimension = geometry.dimensions[q];
  const Problem& problem = geometry.problem;
  for (Index i = 0; i < block.vectors && !geometry.cancelled(); ++i) {
    const Overlap at(dimension, widths, q, i);
    const Vec mean = widths.mean[q][i], height = sums.height[i], total = sums.total[i];
    Vec dmean{}, squares[2] = {};
    geometry.for_each_side([&](Side side) {
      const Vec to_dz = -height * at.ratio[side] * at.scaling[side];
      const Table points = geometry.packed(side), by_point = sums.by_point[side];
      const Table dpoints = shared.inducing.part(geometry.line(side, 0), points.count);
      Vec moment{}, square{};
      for (Index m = 0; m < points.count; ++m) {
        const Vec residual = clamp((mean - lanes(points[m])[q]) * at.scaling[side], kFar);
        const Vec weighted = by_point[m * sums.step + sums.offset][i] * residual;
        moment += weighted;
        square = fma(weighted, residual, square);
        dpoints[m][q] = fma(weighted, to_dz, dpoints[m][q]);
      }
      dmean -= moment * to_dz;
      squares[side] = square;
    });

    Vec curvature{};
    for (const Side side : {kLeft, kRight}) {
      const Side far = other(side);
      const Vec own_squares = squares[side] / at.n[side];
      const Vec tilt = at.ratio[side] * dimension.share(side);
      curvature += own_squares * (at.height_sq * dimension.share(far) - tilt) + total * tilt;
      shared.log_length[side][q] +=
          height * (own_squares * at.b[side] * (at.b[far] - at.height_sq / at.n[side]) -
                    at.b[far] * (squares[far] + total * at.ratio[side]));
    }
    const Vec inverse = widths.inverse[q][i];
    block.scatter_add(i, problem.scale * dmean, problem.gradients.mean, dimension.column,
                      problem.columns);
    block.scatter_add(i, curvature * (0.5 * problem.scale) * (height * inverse) * inverse,
                      problem.gradients.variance, dimension.column, problem.columns);
  }
}

}  // namespace psi
