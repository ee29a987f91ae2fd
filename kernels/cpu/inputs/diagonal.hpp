// The chain rule of one Gaussian dimension, shared by Gaussian and spike-and-slab inputs.
#pragma once

#include "layout/block.hpp"

namespace psi {

// Sums over pairs of W, the upstream gradient times the value without its row's height.
struct DimensionSums {
  const Vec* total;            // of W
  const Vec* squared_gaps;     // of W gap²
  const Vec* height;           // the factor that W lacks
  const SideTables& by_point;  // of W, over the pairs that hold a point; at line m * step + offset
  Index step, offset;
};

// It takes the block's rows kCount vectors at a time.
template <int kCount = kGroup>
void dimension_vjp(const Geometry& geometry, const Block& block, const Widths& widths, Index q,
                   const DimensionSums& sums, SharedGradients& shared) {
  const Dimension& dimension = geometry.dimensions[q];
  const Problem& problem = geometry.problem;
  const PsiGradients& rows = problem.gradients;
  for (Index group = 0; group < block.vectors && !geometry.cancelled(); group += kCount) {
    Vec drift[kCount] = {};      // of W residual d(residual)/d(mean)
    Vec spread[2][kCount] = {};  // of W residual², by side
    geometry.for_each_side([&](Side side) {
      if (side == kLeft && !problem.has_left()) return;
      Vec mean[kCount], slope[kCount], lever[kCount], moment[kCount] = {}, square[kCount] = {};
      PSI_UNROLL for (int i = 0; i < kCount; ++i) {
        mean[i] = widths.mean[q][group + i];
        slope[i] = widths.inverse[q][group + i] * dimension.root_share[side];
        lever[i] = slope[i] * sums.height[group + i];
      }
      const Table points = geometry.packed(side), by_point = sums.by_point[side];
      const Table dpoints = shared.inducing.part(geometry.line(side, 0), points.count);
      for (Index m = 0, line = sums.offset, step = sums.step; m < points.count; ++m, line += step) {
        const double z = lanes(points[m])[q];
        Vec dz = dpoints[m][q];
        PSI_UNROLL for (int i = 0; i < kCount; ++i) {
          const Vec residual = clamp((mean[i] - z) * slope[i], kFar);
          const Vec weighted = by_point[line][group + i] * residual;
          moment[i] += weighted;
          square[i] = fma(weighted, residual, square[i]);
          dz = fma(weighted, lever[i], dz);
        }
        dpoints[m][q] = dz;
      }
      PSI_UNROLL for (int i = 0; i < kCount; ++i) {
        drift[i] = fma(moment[i], lever[i], drift[i]);
        spread[side][i] = square[i];
      }
    });

    for (Index lane_set = 0; lane_set < kCount; ++lane_set) {
      const Index i = group + lane_set;
      const Vec inverse = widths.inverse[q][i], blur = widths.blur[q][i];
      const Vec sharpness = widths.height[q][i] * widths.height[q][i];
      const Vec curvature = spread[kLeft][lane_set] + spread[kRight][lane_set] - sums.total[i] -
                            sharpness * sums.squared_gaps[i];
      block.scatter_add(i, -problem.scale * drift[lane_set], rows.mean, dimension.column,
                        problem.columns);
      block.scatter_add(i, curvature * (0.5 * problem.scale) * (sums.height[i] * inverse) * inverse,
                        rows.variance, dimension.column, problem.columns);
      for (const Side side : {kLeft, kRight}) {
        const double share = dimension.share(side), rest = dimension.share(other(side));
        const Vec stretch =
            share * blur * (sums.total[i] - spread[other(side)][lane_set]) +
            (rest + share * sharpness) * (spread[side][lane_set] + blur * sums.squared_gaps[i]);
        shared.log_length[side][q] += sums.height[i] * stretch;
      }
    }
  }
}

}  // namespace psi
