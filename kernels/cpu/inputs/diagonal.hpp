// The gradients in one dimension of height exp(-(e² + e'² + blur gap²) / 2), as in docs/maths.rst.
#pragma once

#include "layout/block.hpp"

namespace psi {

// Sums over pairs of points. W is the upstream gradient times the value, over the row's height.
struct DimensionSums {
  const Vec* total;            // of W
  const Vec* squared_gaps;     // of W gap²
  const Vec* height;           // the factor that W lacks
  const SideTables& by_point;  // of W, over the pairs that hold a point; at line m * step + offset
  Index step, offset;
};

// Adds up sums by point, which lie at the lines m * step + offset, to the sum over all pairs.
inline void sum_over_pairs(const Geometry& geometry, const Block& block, const SideTables& by_point,
                           Index step, Index offset, Vec* totals) {
  for (Index i = 0; i < block.vectors; ++i) {
    Vec total{};
    for (Index m = 0; m < geometry.points[kLeft]; ++m)
      total += by_point[kLeft][m * step + offset][i];
    totals[i] = geometry.symmetric ? 0.5 * total : total;  // Each pair holds two points.
  }
}

// Adds dimension q's gradients, for a Gaussian input or a slab, kCount vectors of rows at a time.
template <int kCount = kGroup>
void dimension_vjp(const Geometry& geometry, const Block& block, const Widths& widths, Index q,
                   const DimensionSums& sums, SharedGradients& shared) {
  const Dimension& dimension = geometry.dimensions[q];
  const Problem& problem = geometry.problem;
  const PsiGradients& rows = problem.gradients;
  for (Index group = 0; group < block.vectors && !geometry.cancelled(); group += kCount) {
    Vec minus_dmean[kCount] = {};  // sums W residual d(residual)/d(mean)
    Vec squares[2][kCount] = {};   // sums W residual², by side
    geometry.for_each_side([&](Side side) {
      if (side == kLeft && !problem.has_left()) return;
      Vec mean[kCount], scaling[kCount], to_dz[kCount], moment[kCount] = {}, square[kCount] = {};
      PSI_UNROLL for (int i = 0; i < kCount; ++i) {
        mean[i] = widths.mean[q][group + i];
        scaling[i] = widths.inverse[q][group + i] * dimension.root_share[side];
        to_dz[i] = scaling[i] * sums.height[group + i];
      }
      const Table points = geometry.packed(side), by_point = sums.by_point[side];
      const Table dpoints = shared.inducing.part(geometry.line(side, 0), points.count);
      for (Index m = 0, line = sums.offset, step = sums.step; m < points.count; ++m, line += step) {
        const double z = lanes(points[m])[q];
        Vec dz = dpoints[m][q];
        PSI_UNROLL for (int i = 0; i < kCount; ++i) {
          const Vec residual = clamp((mean[i] - z) * scaling[i], kFar);
          const Vec weighted = by_point[line][group + i] * residual;
          moment[i] += weighted;
          square[i] = fma(weighted, residual, square[i]);
          dz = fma(weighted, to_dz[i], dz);
        }
        dpoints[m][q] = dz;
      }
      PSI_UNROLL for (int i = 0; i < kCount; ++i) {
        minus_dmean[i] = fma(moment[i], to_dz[i], minus_dmean[i]);
        squares[side][i] = square[i];
      }
    });

    for (Index k = 0; k < kCount; ++k) {
      const Index i = group + k;
      const Vec inverse = widths.inverse[q][i], blur = widths.blur[q][i];
      const Vec height_sq = widths.height[q][i] * widths.height[q][i];
      const Vec curvature =
          squares[kLeft][k] + squares[kRight][k] - sums.total[i] - height_sq * sums.squared_gaps[i];
      block.scatter_add(i, -problem.scale * minus_dmean[k], rows.mean, dimension.column,
                        problem.columns);
      block.scatter_add(i, curvature * (0.5 * problem.scale) * (sums.height[i] * inverse) * inverse,
                        rows.variance, dimension.column, problem.columns);
      for (const Side side : {kLeft, kRight}) {
        const double share = dimension.share(side), other_share = dimension.share(other(side));
        const Vec dlog_length =
            share * blur * (sums.total[i] - squares[other(side)][k]) +
            (other_share + share * height_sq) * (squares[side][k] + blur * sums.squared_gaps[i]);
        shared.log_length[side][q] += sums.height[i] * dlog_length;
      }
    }
  }
}

}  // namespace psi
