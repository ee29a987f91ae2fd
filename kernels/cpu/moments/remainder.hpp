// The covariance of two RBFs beyond its linear part, computed without cancellation:
//
//   cov(k(x, z), k'(x, z')) = value value' (linear + remainder)
//   linear = tiltᵀ covariance tilt'
//   remainder = exp(linear + rest) - 1 - linear
//
// `rest` is quadratic in the tilts. It and the remainder fall as the square of the covariance.
#pragma once

#include "moments/expansion.hpp"

namespace psi {

// (exp(r) - 1 - r) / r², for |r| <= ln 2 / 2.
template <int kCount>
PSI_INLINE void exp_tail_series(const Vec (&r)[kCount], Vec (&sums)[kCount]) {
  // The coefficients are a Chebyshev fit, highest power first.
  constexpr double kSeries[] = {2.5100375832561234e-08, 2.7620075879983367e-07,
                                2.7557268480310024e-06, 2.4801521322368692e-05,
                                0.00019841269863040545, 0.0013888888917196719,
                                0.008333333333330065,   0.041666666666624164,
                                0.16666666666666669,    0.5000000000000001};
  constexpr int kTerms = std::size(kSeries);
  PSI_UNROLL for (int i = 0; i < kCount; ++i) sums[i] = splat(kSeries[0]);
  PSI_UNROLL for (int term = 1; term < kTerms; ++term) {
    PSI_UNROLL for (int i = 0; i < kCount; ++i) sums[i] = fma(sums[i], r[i], splat(kSeries[term]));
  }
}

// sums += exp(x) - 1 - x, within a few ulp. `is_small` promises that all |x| <= ln 2 / 2.
template <int kCount>
PSI_INLINE void add_exp_tail(const Vec (&x)[kCount], bool is_small, Vec (&sums)[kCount]) {
  constexpr double kRounder = 0x1.8p52 + 1023;  // as in exp2
  constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 1.9082149292705877e-10;
  Vec series[kCount], power[kCount], r[kCount];
  if (is_small) {
    exp_tail_series(x, series);
    PSI_UNROLL for (int i = 0; i < kCount; ++i) sums[i] = fma(x[i] * x[i], series[i], sums[i]);
    return;
  }
  PSI_UNROLL for (int i = 0; i < kCount; ++i) {
    const Vec bounded = at_least(x[i], splat(-700));
    const Vec rounded = fma(bounded, splat(1 / kLn2), splat(kRounder)), whole = rounded - kRounder;
    r[i] = fma(whole, splat(-kLn2Low), fma(whole, splat(-kLn2High), bounded));
    power[i] = (Vec)((Bits)rounded << 52);
  }
  exp_tail_series(r, series);
  PSI_UNROLL for (int i = 0; i < kCount; ++i) {
    const Vec scaled = power[i] * r[i];  // near 0 the power is 1, and all but the series is 0
    sums[i] += fma(scaled * r[i], series[i], (power[i] - 1) + (scaled - x[i]));
  }
}

class Remainder {
 public:
  Remainder(Index dims, Index vectors, Workspace& workspace)
      : left_linear_(workspace.table(dims, vectors)),
        left_rest_(workspace.table(dims, vectors)),
        own_rest_(workspace.table(2, vectors)),
        bounds_(workspace.table(1, vectors).data) {}

  void load(const Square& covariance, const Term& left, const Term& right) {
    left_ = &left;
    right_ = &right;
    std::vector<double> precisions(covariance.size);
    for (Index q = 0; q < covariance.size; ++q)
      precisions[q] = left.precisions[q] + right.precisions[q];
    joint_ = Widened(covariance, precisions.data());
    conditional_ = joint_.conditional(covariance);
    left_gain_ = covariance.scaled(left.precisions);
    right_gain_ = covariance.scaled(right.precisions);
    const Square left_product = conditional_ * left_gain_.transposed();
    cross_ = right_gain_ * left_product;
    right_curvature_ = left_gain_ * (left_product - covariance);
    const Square left_curvature =
        right_gain_ * (conditional_ * right_gain_.transposed() - covariance);

    const double constant = joint_.log_height - left.widened.log_height - right.widened.log_height;
    compute_own_rest(left_curvature, left.tilt, constant, own_rest_[0]);
    compute_own_rest(right_curvature_, right.tilt, 0, own_rest_[1]);
    multiply<false>(covariance.view(), left.tilt, left.tilt.width, left_linear_);
    multiply<false>(cross_.view().transposed(), left.tilt, left.tilt.width, left_rest_);
    compute_bounds();
  }

  // Calls use(j, remainder, linear) for left point m and the right vectors j in [first, end).
  template <class Use>
  PSI_INLINE void for_each_vector(Index m, Index first, Index end, Use&& use) const {
    const Table tilt = right_->tilt, left_linear = left_linear_, left_rest = left_rest_;
    const Vec* right_rest = own_rest_[1];
    const double own_rest = lanes(own_rest_[0])[m];
    const bool is_small = lanes(bounds_)[m] <= kLn2 / 2;
    in_chunks<kRegisters / 6>(first, end, [&](auto width, Index start) PSI_INLINED {
      constexpr int kCount = decltype(width)::value;
      Vec linear[kCount], rest[kCount], exponent[kCount];
      PSI_UNROLL for (int j = 0; j < kCount; ++j) linear[j] = Vec{},
                                                  rest[j] = own_rest + right_rest[start + j];
      for (Index q = 0; q < tilt.count; ++q) {
        const Vec by_linear = splat(lanes(left_linear[q])[m]),
                  by_rest = splat(lanes(left_rest[q])[m]);
        PSI_UNROLL for (int j = 0; j < kCount; ++j) {
          linear[j] = fma(by_linear, tilt[q][start + j], linear[j]);
          rest[j] = fma(by_rest, tilt[q][start + j], rest[j]);
        }
      }
      PSI_UNROLL for (int j = 0; j < kCount; ++j) exponent[j] = linear[j] + rest[j];
      add_exp_tail(exponent, is_small, rest);
      PSI_UNROLL for (int j = 0; j < kCount; ++j) use(start + j, rest[j], linear[j]);
    });
  }

  // Sums over the left points, for each right point, of the gradients for `rest` and `linear`.
  struct Sums {
    const Vec* rest;
    Table rest_by_tilt, linear_by_tilt;  // times the left tilt
  };

  // Returns the gradient for the covariance. The objective must hold each pair of terms in both
  // orders, because this adds twice the gradient for the right tilt and none for the left.
  // It also adds to the gradients for each side's precisions, unless they are null.
  Square vjp(const Square& covariance, const Sums& sums, const Table& dtilt,
             double* dleft_precisions, double* dright_precisions) const {
    const Table &tilt = right_->tilt, weighted{left_rest_.data, tilt.count, tilt.width};
    scale_rows<false>(tilt, sums.rest, tilt.width, weighted);
    multiply<true>((right_curvature_ * 2).view(), weighted, tilt.width, dtilt);
    multiply<true>((cross_ * 2).view().transposed(), sums.rest_by_tilt, tilt.width, dtilt);
    multiply<true>((covariance * 2).view(), sums.linear_by_tilt, tilt.width, dtilt);

    const Square dcurvature = inner_products(weighted, tilt),
                 dcross = inner_products(sums.rest_by_tilt, tilt);
    const Square left = left_gain_.transposed(), right = right_gain_.transposed();
    const Square dconditional = (right * dcross + left * dcurvature) * left_gain_;
    const Square dleft_gain =
        (dcross.transposed() * right_gain_ + dcurvature * left_gain_ * 2) * conditional_ -
        dcurvature * covariance;
    const Square dright_gain = dcross * left_gain_ * conditional_;
    const Square kept = Square(tilt.count, 1) - joint_.precision * covariance;
    const Square heights = left_->widened.precision + right_->widened.precision - joint_.precision;
    const double dconstant = total(sums.rest, tilt.width);
    const auto precisions_vjp = [&](const Term& own, const Term& other, const Square& dgain,
                                    double* dprecisions) {
      // The last term is the difference of two conditional covariances, formed as a product.
      const Square by_entry = covariance * dgain - conditional_ * dconditional * conditional_ +
                              own.widened.conditional(covariance).scaled(other.precisions) *
                                  conditional_ * (0.5 * dconstant);
      for (Index q = 0; q < tilt.count; ++q) dprecisions[q] += by_entry(q, q);
    };
    if (dleft_precisions) precisions_vjp(*left_, *right_, dleft_gain, dleft_precisions);
    if (dright_precisions) precisions_vjp(*right_, *left_, dright_gain, dright_precisions);
    return inner_products(sums.linear_by_tilt, tilt) - left * dcurvature +
           dleft_gain.scaled(left_->precisions) + dright_gain.scaled(right_->precisions) +
           kept * dconditional * kept.transposed() + heights * (0.5 * dconstant);
  }

 private:
  void compute_own_rest(const Square& curvature, const Table& tilt, double constant,
                        Vec* out) const {
    multiply<false>(curvature.view(), tilt, tilt.width, left_rest_);
    sum_products(tilt, left_rest_, tilt.width, out);
    for (Index j = 0; j < tilt.width; ++j) out[j] = constant + 0.5 * out[j];
  }

  void compute_bounds() const {
    const auto absolute = [](Vec x) { return at_least(x, -x); };
    const auto largest = [&](const Vec* line) {
      Vec most{};
      for (Index j = 0; j < right_->tilt.width; ++j) most = at_least(absolute(line[j]), most);
      return *std::max_element(lanes(&most), lanes(&most) + kLanes);
    };
    const Index vectors = left_->tilt.width;
    const double of_right = largest(own_rest_[1]);
    for (Index j = 0; j < vectors; ++j) bounds_[j] = absolute(own_rest_[0][j]) + of_right;
    for (Index q = 0; q < left_rest_.count; ++q) {
      const double tilt = largest(right_->tilt[q]);
      for (Index j = 0; j < vectors; ++j)
        bounds_[j] += tilt * absolute(left_linear_[q][j] + left_rest_[q][j]);
    }
  }

  const Term *left_ = nullptr, *right_ = nullptr;
  Widened joint_;
  Square conditional_;             // the covariance of x, weighted by both RBFs
  Square left_gain_, right_gain_;  // the covariance times each side's precisions
  Square cross_, right_curvature_;
  // The first two multiply the right tilt. The third is the part of `rest` from one side alone.
  Table left_linear_, left_rest_, own_rest_;
  Vec* bounds_;  // by left point, a bound on |linear + rest|
};

}  // namespace psi
