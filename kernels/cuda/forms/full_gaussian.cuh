// Values and gradients for Gaussian inputs with full covariances C. With L Lᵀ = joint length² + C,
//   E[k k'] = height exp(-(|white + white'|² + |gap|²) / 2),  white = L⁻¹ (share (mean - z))
#pragma once

#include "forms/exponential.cuh"
#include "forms/whitening.cuh"
#include "sweep/points.cuh"

namespace psi {

// A lane's row with a full covariance, whitened for an RBF of some lengthscales.
class FullRow : public Whitening {
 public:
  PSI_INLINE explicit FullRow(Warp& warp)
      : Whitening(warp.scratch, kDims), warp_(warp), mean_(warp) {}

  template <class Length>
  PSI_INLINE void load_row(Length length) const {
    PSI_LOOP for (int q = 0; q < kDims; ++q) {
      mean_[q] = clamp(warp_.of_row(warp_.sweep.mean, q), kHuge);
      widths.set(q, at_least(covariance()(q, q), 0), length(warp_.dimension(q)));
    }
    load(covariance());
  }

  struct Column {
    PSI_INLINE Index operator()(int q) const { return dimensions[q].column; }
    const Dimension* dimensions;
  };

  PSI_INLINE Covariance<Column> covariance() const {
    const Sweep& sweep = warp_.sweep;
    return {sweep.variance + warp_.row * sweep.columns * sweep.columns,
            sweep.columns,
            {sweep.dimensions}};
  }

  // Returns share (mean - z) / width.
  PSI_INLINE double residual(Side side, Index point, int q, double share) const {
    const double z = warp_.sweep.coordinate(side, point, q);
    return clamp((mean_[q] - z) * (widths.inverse[q] * share), kFar);
  }

  // Works in place from the last entry back, as entry q needs only the residuals up to q.
  PSI_INLINE void whiten(Strided<Real> residuals) const {
    PSI_LOOP for (int q = kDims - 1; q >= 0; --q) residuals[q] =
        sum(0, q + 1, [&](int r) { return matrix(q, r) * residuals[r]; });
  }

  // Adds to the gradient for the covariance at (q, r), and at its mirror image.
  PSI_INLINE void add_to_covariance(int q, int r, double gradient) const {
    const Index columns = warp_.sweep.columns;
    const Index down = warp_.dimension(q).column, across = warp_.dimension(r).column;
    warp_.add_to_row(warp_.sweep.dvariance, columns * columns, down * columns + across, gradient);
    if (r != q)
      warp_.add_to_row(warp_.sweep.dvariance, columns * columns, across * columns + down, gradient);
  }

 private:
  const Warp& warp_;
  ByDimension mean_;
};

class FullGaussian {
 public:
  // A point's factors are its `white`. Its sums are of W (white + white').
  static constexpr int kFactors = kDims, kSums = kDims, kGapWeights = 1;

  struct Evaluated {
    Real value;
  };

  static __device__ constexpr int pairs_in_flight(bool backward) {
    return !backward ? 4 : kDims <= 10 ? 2 : 1;
  }

  PSI_INLINE explicit FullGaussian(Warp& warp)
      : warp_(warp),
        row_(warp),
        moments_(warp.scratch, kDims),
        dmean_(warp),
        split_(warp),
        line_(warp) {}

  PSI_INLINE void load_row() {
    row_.load_row([](const Dimension& dimension) { return dimension.joint_length; });
    height_ = row_.height();
    PSI_LOOP for (int q = 0; q < kDims; ++q) {
      dmean_[q] = split_[q] = 0;
      PSI_LOOP for (int r = 0; r <= q; ++r) moments_(q, r) = 0;
    }
  }

  PSI_INLINE double height() const { return height_; }
  PSI_INLINE double weighted_blur(int) const { return height_; }

  PSI_INLINE double prepare(Side side, Index point, Strided<Real> white) const {
    PSI_EACH_DIM(q) white[q] = row_.residual(side, point, q, warp_.dimension(q).share(side));
    row_.whiten(white);
    return 0;
  }

  template <class Pair>
  PSI_INLINE Evaluated evaluate(const Pair& pair) const {
    Real squares = 0;
    PSI_EACH_DIM(q) {
      const Real white = pair.left(q) + pair.right(q);
      squares = fma(white, white, squares + pair.squared_gap(q));
    }
    return {Real(power_of_two(kHalfLog2e * clamp(squares, kFar)))};
  }

  template <class Pair>
  PSI_INLINE void pair_vjp(const Pair& pair, Evaluated found, Real upstream) const {
    const Real weight = upstream * found.value;
    PSI_EACH_DIM(q) {
      pair.add(q, weight * (pair.left(q) + pair.right(q)));
      pair.add_gap_weight(q, weight);
    }
  }

  PSI_INLINE void point_vjp(const PointSums& of, LaneArray dz) const {
    PSI_EACH_DIM(q) line_[q] = of[q];
    PSI_LOOP for (int q = 0; q < kDims; ++q) {
      const Dimension& dimension = warp_.dimension(q);
      const double share = dimension.share(of.side), white = of.factors[q];
      // This is minus the gradient for the residual.
      const double pull =
          height_ * sum(q, kDims, [&](int r) { return row_.matrix(r, q) * line_[r]; });
      PSI_LOOP for (int r = q; r < kDims; ++r) accumulate(&moments_(r, q), white * line_[r]);
      dz[q] = pull * share * row_.widths.inverse[q];
      dmean_[q] -= dz[q];
      // A lengthscale also moves the split of the residual between the two sides.
      const double split =
          2 * dimension.share(other(of.side)) * pull * row_.residual(of.side, of.point, q, share);
      if (!warp_.sweep.symmetric) split_[q] += of.side == kLeft ? split : -split;
    }
  }

  template <class Gaps>
  PSI_INLINE void row_vjp(double total, Gaps gaps) const {
    const LaneArray& inverse = row_.widths.inverse;
    PSI_LOOP for (int q = 0; q < kDims; ++q) {
      // With `line_` as line q of matrixᵀ moments, this is entry (q, r) of matrixᵀ moments matrix.
      const auto unwhitened = [&](int r) {
        return sum(r, kDims, [&](int k) { return line_[k] * row_.matrix(k, r); });
      };
      PSI_LOOP for (int k = 0; k < kDims; ++k) line_[k] =
          sum(q, kDims, [&](int l) { return row_.matrix(l, q) * moments_.symmetric(k, l); });
      PSI_LOOP for (int r = 0; warp_.sweep.dvariance && r <= q; ++r) {
        const double curvature = unwhitened(r) - total * row_.precision(q, r);
        row_.add_to_covariance(q, r, 0.5 * curvature * (height_ * inverse[q]) * inverse[r]);
      }
      warp_.add_to_row(warp_.sweep.dmean, q, dmean_[q]);
      // Every term shrinks as 1 / length², so a long length keeps its relative accuracy.
      const double height_sq = row_.widths.height[q] * row_.widths.height[q];
      const double djoint = total * row_.gain_diagonal(q) + height_sq * unwhitened(q);
      for_each_side([&](Side side) {
        const Dimension& dimension = warp_.dimension(q);
        warp_.dlog_length(side, q) +=
            height_ * (dimension.share(side) * djoint + dimension.share(other(side)) * gaps(q)) +
            (side == kLeft ? split_[q] : -split_[q]);
      });
    }
  }

 private:
  const Warp& warp_;
  FullRow row_;
  Triangle moments_;  // of W (white + white'), over all pairs
  ByDimension dmean_, split_, line_;
  double height_;
};

}  // namespace psi
