// Values and gradients for Gaussian inputs with full covariances C. With L Lᵀ = joint length² + C,
//   E[k k'] = height exp(-(|white + white'|² + |gap|²) / 2),  white = L⁻¹ (share (mean - z))
#pragma once

#include "pairs.cuh"
#include "whitening.cuh"

namespace psi {

class FullGaussian {
 public:
  static constexpr int kPairsInFlight = 4;

  PSI_INLINE FullGaussian(Warp& warp, const Pairs& pairs)
      : warp_(warp),
        pairs_(pairs),
        whitening_(warp.scratch, kDims),
        mean_(warp.scratch.lane_array(kDims)),
        own_white_(warp),
        other_white_(warp),
        stage_(warp.common<Stage>()) {}

  PSI_INLINE void load_row() {
    const Sweep& sweep = warp_.sweep;
    const auto column = [&](int q) { return pairs_.dimension(q).column; };
    const Covariance<decltype(column)> covariance{
        sweep.variance + warp_.row * sweep.columns * sweep.columns, sweep.columns, column};
    PSI_LOOP for (int q = 0; q < kDims; ++q) {
      mean_[q] = clamp(pairs_.of_row(sweep.mean, q), kHuge);
      whitening_.widths.set(q, at_least(covariance(q, q), 0), pairs_.dimension(q).joint_length);
    }
    whitening_.load(covariance);
    height_ = whitening_.height();
  }

  // This uses `own_white_` as scratch space, before `load_own` fills it.
  PSI_INLINE void load_tile() {
    PSI_LOOP for (int j = 0; j < pairs_.count; ++j) {
      whiten([&](int q) { return residual(q, pairs_.other(j, q), other_share(q)); });
      PSI_EACH_DIM(q) other_white_[j * kDims + q] = own_white_[q];
    }
  }

  PSI_INLINE void load_own() {
    whiten([&](int q) { return own_residual(q); });
    if (!pairs_.has_pair()) return;
    double squares = 0;
    PSI_EACH_DIM(q) squares += pairs_.squared_gap(warp_.lane, q);
    stage_.squared_distances[warp_.lane] = squares;
  }

  PSI_INLINE double height() const { return height_; }

  PSI_INLINE double evaluate(int j) {
    double squares = stage_.squared_distances[j];
    PSI_EACH_DIM(q) squares = fma(white(j, q), white(j, q), squares);
    return power_of_two(kHalfLog2e * squares);
  }

  class Backward;

 private:
  struct Stage {
    double squared_distances[kTile];
  };

  static PSI_INLINE double square(double x) { return x * x; }
  PSI_INLINE double own_share(int q) const { return square(pairs_.dimension(q).own_root_share); }
  PSI_INLINE double other_share(int q) const {
    return square(pairs_.dimension(q).other_root_share);
  }

  PSI_INLINE double residual(int q, double z, double share) const {
    return clamp((mean_[q] - z) * (whitening_.widths.inverse[q] * share), kFar);
  }
  PSI_INLINE double own_residual(int q) const { return residual(q, pairs_.own(q), own_share(q)); }

  // Fills `own_white_` in place from the last entry back, as entry q needs only residuals up to q.
  template <class Residual>
  PSI_INLINE void whiten(Residual residual_of) {
    PSI_EACH_DIM(q) own_white_[q] = residual_of(q);
    PSI_EACH_DIM(step) {
      const int q = kDims - 1 - step;
      double total = 0;
      PSI_UNROLL for (int r = 0; r <= q; ++r) total =
          fma(whitening_.matrix(q, r), own_white_[r], total);
      own_white_[q] = total;
    }
  }

  PSI_INLINE double white(int j, int q) { return own_white_[q] + other_white_[j * kDims + q]; }

  const Warp& warp_;
  const Pairs& pairs_;
  Whitening whitening_;
  LaneArray mean_;
  PairArray own_white_;
  Tiered<kShared, kScratch, struct OtherWhite, kTile * kDims> other_white_;
  Stage& stage_;
  double height_;
};

class FullGaussian::Backward {
 public:
  static constexpr int kPairsInFlight = kTier == 0 ? 2 : 1;

  PSI_INLINE Backward(Warp& warp, FullGaussian& form, GapSums& gaps)
      : form_(form),
        gaps_(gaps),
        whites_(warp),
        moments_(warp.scratch, kDims),
        minus_dmean_(warp.scratch.lane_array(kDims)),
        split_(warp.scratch.lane_array(kDims)),
        dlog_length_(warp.scratch.lane_array(kDims)),
        line_(warp.scratch.lane_array(kDims)) {}

  PSI_INLINE void begin_row() {
    row_total_ = 0;
    PSI_LOOP for (int q = 0; q < kDims; ++q) {
      minus_dmean_[q] = split_[q] = 0;
      PSI_LOOP for (int r = 0; r <= q; ++r) moments_(q, r) = 0;
    }
  }

  PSI_INLINE void begin_pairs() {
    total_ = 0;
    PSI_EACH_DIM(q) whites_[q] = 0;
  }

  PSI_INLINE double pair_vjp(int j, double upstream) {
    const double value = form_.evaluate(j), weight = upstream * value;
    total_ += weight;
    PSI_EACH_DIM(q) {
      whites_[q] = fma(weight, form_.white(j, q), whites_[q]);
      gaps_.add(j, q, weight);
    }
    return value;
  }

  PSI_INLINE void end_pairs() { row_total_ += total_; }

  PSI_INLINE double point_vjp(int q) {
    const Whitening& whitening = form_.whitening_;
    double grad = 0;  // minus the gradient for the residual
    PSI_UNROLL for (int r = q; r < kDims; ++r) grad = fma(whitening.matrix(r, q), whites_[r], grad);
    PSI_UNROLL for (int r = q; r < kDims; ++r)
        accumulate(&moments_(r, q), form_.own_white_[q] * whites_[r]);
    grad *= form_.height_;
    const double dz = grad * form_.own_share(q) * whitening.widths.inverse[q];
    accumulate(&minus_dmean_[q], dz);
    accumulate(&split_[q], grad * form_.own_residual(q));
    return dz - gaps_.of_point[q] * form_.height_ * form_.pairs_.dimension(q).gap_scale;
  }

  PSI_INLINE void end_row() const {
    const Sweep& sweep = form_.warp_.sweep;
    const Whitening& whitening = form_.whitening_;
    const double total = sweep.portion * row_total_;
    PSI_LOOP for (int q = 0; q < kDims; ++q) {
      form_.pairs_.add_to_row(sweep.dmean, q, -sweep.scale * minus_dmean_[q]);
      unwhiten_moments(q);
      if (sweep.dvariance) covariance_vjp(q, total);
      // Every term shrinks as 1 / length², so a long length keeps its relative accuracy.
      const double height_sq = square(whitening.widths.height[q]);
      dlog_length_[q] = total * whitening.gain_diagonal(q) + height_sq * second_moment(q);
    }
  }

  PSI_INLINE LengthGradients row_vjp(int q) {
    const Sweep& sweep = form_.warp_.sweep;
    const double height = form_.height_, dlog_length = height * dlog_length_[q];
    const double gaps = height * (sweep.portion * gaps_.squares_of_row[q]);
    const double own = form_.own_share(q), other = form_.other_share(q);
    // A lengthscale also moves the split of the residual between the two sides.
    const double split = sweep.symmetric ? 0 : 2 * other * split_[q];
    return {own * dlog_length + other * gaps + split, other * dlog_length + own * gaps - split};
  }

  PSI_INLINE double objective() const { return row_total_ * form_.height_; }

 private:
  // Writes line q of matrixᵀ moments to `line_`.
  PSI_INLINE void unwhiten_moments(int q) const {
    PSI_LOOP for (int k = 0; k < kDims; ++k) {
      double total = 0;
      PSI_LOOP for (int l = q; l < kDims; ++l) total =
          fma(form_.whitening_.matrix(l, q), moments_.symmetric(k, l), total);
      line_[k] = total;
    }
  }

  // Returns entry (q, r) of matrixᵀ moments matrix, after `unwhiten_moments(q)`.
  PSI_INLINE double second_moment(int r) const {
    double total = 0;
    PSI_LOOP for (int k = r; k < kDims; ++k) total =
        fma(line_[k], form_.whitening_.matrix(k, r), total);
    return total;
  }

  PSI_INLINE void covariance_vjp(int q, double total) const {
    const Warp& warp = form_.warp_;
    const Sweep& sweep = warp.sweep;
    const LaneArray& inverse = form_.whitening_.widths.inverse;
    const Index columns = sweep.columns, down = form_.pairs_.dimension(q).column;
    PSI_LOOP for (int r = 0; r <= q; ++r) {
      const double curvature = second_moment(r) - total * form_.whitening_.precision(q, r);
      const double gradient =
          curvature * (0.5 * sweep.scale) * (form_.height_ * inverse[q]) * inverse[r];
      const Index across = form_.pairs_.dimension(r).column;
      warp.add_to_row(sweep.dvariance, columns * columns, down * columns + across, gradient);
      if (r < q)
        warp.add_to_row(sweep.dvariance, columns * columns, across * columns + down, gradient);
    }
  }

  FullGaussian& form_;
  GapSums& gaps_;
  PairArray whites_;  // sums of W white, over the staged pairs
  Triangle moments_;  // this side's part of the sums of W white whiteᵀ, over all pairs
  LaneArray minus_dmean_, split_, dlog_length_, line_;
  double total_, row_total_;
};

}  // namespace psi
