// For diagonal Gaussian inputs, E[k k'] = height 2^(own_exponent + other_exponent + rate·gap²).
#pragma once

#include "diagonal.cuh"

namespace psi {

class Gaussian {
 public:
  static constexpr int kPairsInFlight = 4;  // to hide the exponential's latency

  PSI_INLINE Gaussian(Warp& warp, const Pairs& pairs)
      : pairs_(pairs), row_(warp, pairs), other_exponent_(warp) {}

  PSI_INLINE void load_row() {
    row_.load_row();
    height_ = 1;
    PSI_EACH_DIM(q) height_ *= row_.widths.height[q];
  }

  PSI_INLINE void load_tile() {
    PSI_LOOP for (int j = 0; j < pairs_.count; ++j) {
      other_exponent_[j] = exponent_of(
          [&](int q) { return (row_.mean[q] - pairs_.other(j, q)) * row_.other_scaling(q); });
    }
  }

  PSI_INLINE void load_own() {
    own_exponent_ = exponent_of([&](int q) { return row_.own_residual(q); });
  }

  // `evaluate` leaves this factor out.
  PSI_INLINE double height() const { return height_; }

  PSI_INLINE double evaluate(int j) {
    double exponent = own_exponent_ + other_exponent_[j];
    PSI_EACH_DIM(q) exponent = fma(row_.rate[q], pairs_.squared_gap(j, q), exponent);
    return power_of_two(exponent);
  }

  class Backward;

 private:
  struct Storage {
    template <class>
    using TileArray = Tiered<kRegisters, kScratch>;
    using Mean = TileArray<void>;
    using Rate = PairArray;
  };

  template <class Residual>
  static PSI_INLINE double exponent_of(Residual residual_of) {
    double squares = 0;
    PSI_EACH_DIM(q) {
      const double residual = residual_of(q);
      squares = fma(residual, residual, squares);
    }
    return kHalfLog2e * squares;
  }

  const Pairs& pairs_;
  Diagonal<Storage> row_;
  Tiered<kShared, kShared, struct OtherExponent, kTile> other_exponent_;
  double height_, own_exponent_;
};

class Gaussian::Backward {
 public:
  static constexpr int kPairsInFlight = kTier == 0 ? 2 : 1;

  PSI_INLINE Backward(Warp& warp, Gaussian& form, GapSums& gaps)
      : form_(form), chain_(warp, form.row_, gaps) {}

  PSI_INLINE void begin_row() {
    chain_.begin_row();
    row_total_ = 0;
  }

  PSI_INLINE void begin_pairs() { total_ = 0; }

  // Returns the pair's value, as `evaluate` does.
  PSI_INLINE double pair_vjp(int j, double upstream) {
    const double value = form_.evaluate(j), weight = upstream * value;
    total_ += weight;
    PSI_EACH_DIM(q) chain_.gaps.add(j, q, weight);
    return value;
  }

  PSI_INLINE void end_pairs() { row_total_ += total_; }

  PSI_INLINE double point_vjp(int q) { return chain_.point_vjp(q, total_, form_.height_); }

  PSI_INLINE void end_row() {}

  PSI_INLINE LengthGradients row_vjp(int q) { return chain_.row_vjp(q, row_total_, form_.height_); }

  // Returns the sum of upstream times value over the row's pairs.
  PSI_INLINE double objective() const { return row_total_ * form_.height_; }

 private:
  Gaussian& form_;
  ChainRule<Storage> chain_;
  double total_, row_total_;
};

}  // namespace psi
