// Independent Gaussian inputs: value = height 2^(near[own] + near[other] + rate·gap²).
#pragma once

#include "diagonal.cuh"

namespace psi {

class Gaussian {
 public:
  static constexpr int kPairsInFlight = 4;  // in the forward loop, to hide the exponential's chain
  static constexpr int kWarpsPerProcessor = kDims <= 10 ? 12 : 8;

  PSI_INLINE Gaussian(const Sweep& sweep, Warp& warp)
      : sweep_(sweep), warp_(warp), widths_(warp), rate_(warp), stage_(warp.common<Stage>()) {}

  PSI_INLINE void load_row() {
    widths_.load(sweep_, warp_.row);
    height_ = 1;
    PSI_EACH_DIM(q) {
      height_ *= widths_.height[q];
      rate_[q] = kHalfLog2e * widths_.blur[q];
    }
  }

  PSI_INLINE void load_tile(Tile tile) {
    for (int j = 0; j < tile.count; ++j)
      stage_.near[j][warp_.lane] = nearness(sweep_.other_z, tile.first + j, false);
  }

  // Each lane stages one pair for all. The backward loop needs the gaps' signs, so squares its own.
  PSI_INLINE void load_pairs(Index own, Tile tile, bool backward) {
    own_near_ = nearness(sweep_.own_z, own, true);
    if (warp_.lane >= tile.count) return;
    PSI_EACH_DIM(q) {
      const double gap = gap_between(sweep_, own, tile.first + warp_.lane, q);
      stage_.gaps[warp_.lane][q] = backward ? gap : gap * gap;
    }
  }

  // The factor that `evaluate` leaves out.
  PSI_INLINE double height() const { return height_; }

  PSI_INLINE double evaluate(int j) {
    double exponent = own_near_ + stage_.near[j][warp_.lane];
    PSI_EACH_DIM(q) exponent = fma(rate_[q], stage_.gaps[j][q], exponent);
    return power_of_two(exponent);
  }

  class Backward;

 private:
  struct alignas(16) Stage {
    double gaps[kTile][kPitch];
    double near[kTile][kLanes];
  };

  PSI_INLINE double nearness(const double* z, Index point, bool is_own) const {
    double squares = 0;
    PSI_EACH_DIM(q) {
      const Dimension& dimension = sweep_.dimensions[q];
      const double root_share = is_own ? dimension.own_root_share : dimension.other_root_share;
      const double residual = widths_.residual(q, z[point * kDims + q], root_share);
      squares = fma(residual, residual, squares);
    }
    return kHalfLog2e * squares;
  }

  const Sweep& sweep_;
  const Warp& warp_;
  Widths widths_;
  HotArray rate_;
  Stage& stage_;
  double height_, own_near_;
};

class Gaussian::Backward {
 public:
  PSI_INLINE Backward(Gaussian& form, Warp& warp)
      : form_(form), chain_(form.sweep_, warp, form.widths_), gaps_(warp), squared_gaps_(warp) {}

  PSI_INLINE void begin_row() {
    chain_.clear();
    row_total_ = 0;
    PSI_EACH_DIM(q) squared_gaps_[q] = 0;
  }

  PSI_INLINE void begin_pairs() {
    total_ = 0;
    PSI_EACH_DIM(q) gaps_[q] = 0;
  }

  // Returns what `evaluate` would.
  PSI_INLINE double differentiate(int j, double upstream) {
    const double* gap = form_.stage_.gaps[j];
    double exponent = form_.own_near_ + form_.stage_.near[j][form_.warp_.lane];
    PSI_EACH_DIM(q) exponent = fma(form_.rate_[q], gap[q] * gap[q], exponent);
    const double value = power_of_two(exponent), weight = upstream * value;
    total_ += weight;
    PSI_EACH_DIM(q) {
      gaps_[q] = fma(weight, gap[q], gaps_[q]);
      squared_gaps_[q] = fma(weight, gap[q] * gap[q], squared_gaps_[q]);
    }
    return value;
  }

  PSI_INLINE void end_pairs() { row_total_ += total_; }

  PSI_INLINE double pull_point(Index own, int q) {
    return chain_.pull_point(own, q, total_, gaps_[q], form_.height_);
  }

  PSI_INLINE ChainRule::LengthGradients pull_row(int q) {
    return chain_.pull_row(q, row_total_, squared_gaps_[q], form_.height_);
  }

  // The sum of upstream times value over the row's pairs.
  PSI_INLINE double objective() const { return row_total_ * form_.height_; }

 private:
  Gaussian& form_;
  ChainRule chain_;
  HotArray gaps_;          // sums of W gap, over the staged pairs
  HotArray squared_gaps_;  // sums of W gap², over the row's pairs
  double total_, row_total_;
};

}  // namespace psi
