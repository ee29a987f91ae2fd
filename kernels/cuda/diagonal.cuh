// The gradients in one dimension of height exp(-(e² + e'² + blur gap²) / 2), as in docs/maths.rst.
#pragma once

#include "pairs.cuh"
#include "widths.cuh"

namespace psi {

// `Storage` says where to keep the means, the rates, and the arrays that are used once a tile.
template <class Storage>
struct Diagonal {
  PSI_INLINE Diagonal(Warp& warp, const Pairs& pairs)
      : sweep(warp.sweep),
        pairs(pairs),
        widths(warp.scratch, kDims),
        mean(warp),
        rate(warp),
        own_scaling(warp) {}

  PSI_INLINE void load_row() {
    PSI_LOOP for (int q = 0; q < kDims; ++q)
        widths.set(q, pairs.of_row(sweep.variance, q), pairs.dimension(q).joint_length);
    PSI_EACH_DIM(q) {
      mean[q] = clamp(pairs.of_row(sweep.mean, q), kHuge);
      rate[q] = kHalfLog2e * widths.blur[q];
      own_scaling[q] = widths.inverse[q] * pairs.dimension(q).own_root_share;
    }
  }

  PSI_INLINE double own_residual(int q) { return (mean[q] - pairs.own(q)) * own_scaling[q]; }

  PSI_INLINE double other_scaling(int q) const {
    return widths.inverse[q] * pairs.dimension(q).other_root_share;
  }

  const Sweep& sweep;
  const Pairs& pairs;
  Widths widths;  // in scratch memory, so the loop over own points must not read them
  typename Storage::Mean mean;
  typename Storage::Rate rate;  // kHalfLog2e blur, which multiplies gap²
  typename Storage::template TileArray<struct OwnScaling> own_scaling;
};

template <class Storage>
class ChainRule {
 public:
  PSI_INLINE ChainRule(Warp& warp, Diagonal<Storage>& row, GapSums& gaps)
      : gaps(gaps), row_(row), moment_(warp), squares_(warp) {}

  PSI_INLINE void begin_row() { PSI_EACH_DIM(q) moment_[q] = squares_[q] = 0; }

  // Returns the own point's gradient, given the sum of W over the staged pairs.
  PSI_INLINE double point_vjp(int q, double total, double height) {
    const double residual = clamp(row_.own_residual(q), kFar), weighted = total * residual;
    const double blur = row_.rate[q] * (1 / kHalfLog2e);
    moment_[q] += weighted;
    squares_[q] = fma(weighted, residual, squares_[q]);
    return weighted * (row_.own_scaling[q] * height) -
           gaps.of_point[q] * (height * row_.pairs.dimension(q).gap_scale * blur);
  }

  // Adds the gradients for the mean and the variance, given the sum of W over all pairs.
  PSI_INLINE LengthGradients row_vjp(int q, double total, double height) {
    const Sweep& sweep = row_.sweep;
    const Pairs& pairs = row_.pairs;
    const Widths& widths = row_.widths;
    const double inverse = widths.inverse[q], blur = widths.blur[q], squares = squares_[q];
    const double height_sq = widths.height[q] * widths.height[q];
    const double squared_gaps = sweep.portion * gaps.squares_of_row[q];
    total *= sweep.portion;
    const double curvature = squares - total - height_sq * squared_gaps;
    pairs.add_to_row(sweep.dmean, q, -sweep.scale * (moment_[q] * (row_.own_scaling[q] * height)));
    pairs.add_to_row(sweep.dvariance, q,
                     curvature * (0.5 * sweep.scale) * (height * inverse) * inverse);
    const Dimension& dimension = pairs.dimension(q);
    const double own = dimension.own_root_share * dimension.own_root_share;
    const double other = dimension.other_root_share * dimension.other_root_share;
    const double blurred_gaps = blur * squared_gaps;
    return {height * (own * blur * total + (other + own * height_sq) * (squares + blurred_gaps)),
            height * (other * blur * (total - squares) + (own + other * height_sq) * blurred_gaps)};
  }

  GapSums& gaps;

 private:
  Diagonal<Storage>& row_;
  typename Storage::template TileArray<struct Moment> moment_;    // of W residual
  typename Storage::template TileArray<struct Squares> squares_;  // of W residual²
};

}  // namespace psi
