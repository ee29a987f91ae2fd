// Gaussian inputs with diagonal covariances, for which the dimensions' exponents add up.
#pragma once

#include "forms/diagonal.cuh"

namespace psi {

class Gaussian {
  // If the means are added back, the gradients are those of psi2 itself.
  static constexpr bool kSubtracts = kFormsCovariance && !kAddsMeans;
  enum Factor { kExponent = 0, kE = 0, kD };  // psi2 needs only the exponent of E.
  enum Sum { kOfValue, kOfProduct };

 public:
  static constexpr int kFactors = 1 + kFormsCovariance, kSums = 1 + kSubtracts, kGapWeights = 1;

  struct Evaluated {
    Real value, psi2;
  };

  // Several pairs hide the exponential's latency, and the backward pass holds each one's gaps.
  static __device__ constexpr int pairs_in_flight(bool backward) {
    return !backward || kDims <= 10 ? 4 : kDims <= 16 ? 2 : 1;
  }

  PSI_INLINE explicit Gaussian(Warp& warp) : row_(warp) {}

  PSI_INLINE void load_row() {
    double correlation_sq = 0, rest = 1;
    height_ = 1, of_products_ = 0;
    PSI_EACH_DIM(q) {
      row_.load_row(q);
      height_ *= row_.widths.height[q];
      const Overlap overlap = row_.overlap(q);
      correlation_sq = fma(rest, overlap.correlation_sq(), correlation_sq);
      rest *= overlap.rest();
    }
    if (kFormsCovariance) lack_ = lack_of_height(correlation_sq, rest);
  }

  PSI_INLINE double height() const { return height_; }
  PSI_INLINE double weighted_blur(int q) const { return height_ * row_.widths.blur[q]; }

  // For a covariance it returns the point's mean.
  PSI_INLINE double prepare(Side side, Index point, Strided<Real> factors) const {
    double squares = 0, excess = 0;
    PSI_EACH_DIM(q) {
      const double e = row_.residual(side, point, q);
      squares += e * e;
      if (kFormsCovariance) excess = fma(e * e, row_.ratio(side, q), excess);
    }
    if (!kFormsCovariance) {
      factors[kExponent] = kHalfLog2e * squares;
      return 0;
    }
    const double E = power_of_two(kHalfLog2e * squares), D = E * shortfall(lack_, excess);
    factors[kE] = Real(E), factors[kD] = Real(D);
    return E - D;
  }

  template <class Pair>
  PSI_INLINE Evaluated evaluate(const Pair& pair) {
    Real exponent = kFormsCovariance ? 0 : pair.left(kExponent) + pair.right(kExponent);
    PSI_EACH_DIM(q) exponent = fma(row_.rate[q], pair.squared_gap(q), exponent);
    if constexpr (kFormsCovariance) {
      const Real X = power_less_one(exponent), E = pair.left(kE), other_E = pair.right(kE);
      return {covariance_of(E, pair.left(kD), other_E, pair.right(kD), X), fma(E, X, E) * other_E};
    } else {
      const Real psi2 = power_of_two(exponent);
      return {psi2, psi2};
    }
  }

  template <class Pair>
  PSI_INLINE void pair_vjp(const Pair& pair, const Evaluated& found, Real upstream) const {
    pair.add(kOfValue, upstream * found.value);
    if constexpr (kSubtracts)
      pair.add(kOfProduct,
               upstream * (pair.left(kE) - pair.left(kD)) * (pair.right(kE) - pair.right(kD)));
    PSI_EACH_DIM(q) pair.add_gap_weight(q, upstream * found.psi2);
  }

  PSI_INLINE void point_vjp(const PointSums& of, LaneArray dz) {
    const double product = kSubtracts ? of[kOfProduct] : kAddsMeans ? of.mean * of.dmean : 0;
    const double total = kAddsMeans ? of[kOfValue] + product : of[kOfValue];
    if (kFormsCovariance) of_products_ += 0.5 * product;  // A pair has two ends.
    PSI_EACH_DIM(q) dz[q] = row_.point_vjp(of, q, total, product, height_);
  }

  // `total` sums the upstream gradient times the value of `evaluate`.
  template <class Gaps>
  PSI_INLINE void row_vjp(double total, Gaps gaps) const {
    if (kAddsMeans) total += of_products_;
    PSI_EACH_DIM(q) row_.row_vjp(q, total, of_products_, gaps(q), height_);
  }

 private:
  Diagonal<kSubtracts> row_;
  double height_, lack_, of_products_;
};

}  // namespace psi
