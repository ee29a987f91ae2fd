// The covariance of two RBFs under Gaussian inputs with full covariances, and its gradients:
//   C = psi1 psi1' (exp(δ) - 1),  with δ as in covariance/correlation.hpp.
//
// A wide row's psi2 far exceeds psi1 psi1', so it may simply subtract them. It takes δ = -∞ here,
// and adds psi2 from that statistic's own code.
#pragma once

#include "covariance/correlation.hpp"
#include "inputs/full_gaussian.hpp"

namespace psi {

class FullCovariance {
 public:
  static constexpr Index kBlockRows = 32;
  static Index cost(Index dims) { return 8 * dims + 40; }

  FullCovariance(const Geometry& geometry, Workspace& workspace, Index vectors)
      : geometry_(geometry),
        problem_(geometry.problem),
        dims_(geometry.dims),
        correlation_(geometry, workspace, vectors),
        psi2_(geometry, workspace, vectors),
        ones_(workspace.table(1, vectors)),
        by_pair_(workspace.table(3 * Strip::kCapacity, vectors)),
        by_dimension_(workspace.table(2, dims_)),
        matrices_(workspace.table(problem_.backward * kMatrices, dims_ * dims_)),
        white_(geometry, workspace, dims_, vectors),
        coupled_(workspace.table(geometry.points[kLeft] * dims_, vectors)),
        psi1_(geometry, workspace, 1, vectors),
        exponents_(geometry, workspace, 1, vectors),
        covariance_sums_(geometry, workspace, problem_.backward, vectors),
        psi2_sums_(geometry, workspace, problem_.backward, vectors),
        white_sums_(geometry, workspace, problem_.backward * dims_, vectors) {}

  void load(const Block& block) {
    block_ = block;
    std::fill_n(ones_[0], block.vectors, splat(1));
    correlation_.load(block);
    has_wide_ = Interval(correlation_.is_wide[0], block.vectors).top > 0;
    if (has_wide_) psi2_.load(block);
    for (Index i = 0; i < block.vectors; ++i)
      geometry_.for_each_side([&](Side side) { compute_factors(side, i); });
  }

  const Vec* height() const { return ones_[0]; }

  // It also leaves psi2 in `narrow_psi2()`, where that is 0 for the wide rows.
  PSI_NOINLINE void evaluate(const Strip& strip, const Table values) const {
    const Table narrow = narrow_psi2();
    for (Index j = 0; j < strip.padded; j += 2) {
      const Index *left = strip.point[kLeft] + j, *right = strip.point[kRight] + j;
      for (Index group = 0; group < block_.vectors; group += kGroup) {
        Vec x[2 * kGroup];
        PSI_UNROLL for (int k = 0; k < 2 * kGroup; ++k) {
          const Index pair = k / kGroup, i = group + k % kGroup;
          x[k] = exponents_[kLeft][left[pair]][i] + exponents_[kRight][right[pair]][i];
        }
        for (Index q = 0; q < dims_; ++q) {
          PSI_UNROLL for (int k = 0; k < 2 * kGroup; ++k) {
            const Index pair = k / kGroup, i = group + k % kGroup;
            x[k] = fma(coupled_[left[pair] * dims_ + q][i],
                       white_[kRight][right[pair] * dims_ + q][i], x[k]);
          }
        }
        // psi2 is at most either psi1, so δ passes this bound only where both are 0.
        PSI_UNROLL for (Vec& each : x) each = at_most(each, splat(1022));
        exp2<true>(x);
        PSI_UNROLL for (int k = 0; k < 2 * kGroup; ++k) {
          const Index pair = k / kGroup, i = group + k % kGroup;
          const Vec first = psi1_[kLeft][left[pair]][i], second = psi1_[kRight][right[pair]][i];
          values[j + pair][i] = first * (second * x[k]);
          narrow[j + pair][i] = first * fma(second, x[k], second);
        }
      }
    }
    if (!has_wide_) return;
    psi2_.evaluate(strip, spare());
    for (Index j = 0; j < strip.padded; ++j)
      for (Index i = 0; i < block_.vectors; ++i)
        values[j][i] += spare()[j][i] * psi2_.height()[i] * correlation_.is_wide[0][i];
  }

  void begin_backward() {
    for (const SideTables* table : {&covariance_sums_, &psi2_sums_, &white_sums_}) table->clear();
    if (has_wide_) psi2_.begin_backward();
  }

  template <class Upstream>
  PSI_NOINLINE void differentiate(const Strip& strip, const Upstream upstream,
                                  SharedGradients& shared) {
    const Table values = by_pair_.part(0, Strip::kCapacity), of_wide = spare();
    evaluate(strip, values);
    for (Index j = 0; j < strip.count; ++j) {
      const Index points[] = {strip.point[kLeft][j], strip.point[kRight][j]};
      for (Index group = 0; group < block_.vectors; group += kGroup) {
        Vec weights[kGroup];
        PSI_UNROLL for (int k = 0; k < kGroup; ++k) {
          const Index i = group + k;
          const Vec gradient = upstream(j, i, values[j][i]), is_wide = correlation_.is_wide[0][i];
          const Vec product = psi1_[kLeft][points[kLeft]][i] * psi1_[kRight][points[kRight]][i];
          const Vec of_covariance = gradient * (is_wide > 0 ? -product : values[j][i]);
          of_wide[j][i] = gradient * is_wide;
          weights[k] = gradient * narrow_psi2()[j][i];
          PSI_UNROLL for (const Side side : {kLeft, kRight}) {
            covariance_sums_[side][points[side]][i] += of_covariance;
            psi2_sums_[side][points[side]][i] += weights[k];
          }
        }
        for (const Side side : {kLeft, kRight}) {
          const Table sums = white_sums_[side].part(points[side] * dims_, dims_);
          const Table far = white_[other(side)].part(points[other(side)] * dims_, dims_);
          for (Index q = 0; q < sums.count; ++q) {
            PSI_UNROLL for (int k = 0; k < kGroup; ++k) sums[q][group + k] =
                fma(weights[k], far[q][group + k], sums[q][group + k]);
          }
        }
      }
    }
    if (has_wide_)
      psi2_.differentiate(
          strip, [of_wide](Index j, Index i, Vec) { return of_wide[j][i]; }, shared);
  }

  // A symmetric problem's sums hold each pair at both of its ends, so one side stands for both.
  void end_backward(SharedGradients& shared) {
    if (has_wide_) psi2_.end_backward(shared);
    for (Index i = 0; i < block_.vectors && !geometry_.cancelled(); ++i) {
      matrices_.clear();
      Totals totals{};
      geometry_.for_each_side([&](Side side) { totals = points_vjp(side, i, shared); });
      const double copies = geometry_.symmetric ? 2 : 1;
      shared.total += totals.covariance / copies;
      correlation_vjp(i, totals.psi2);
      add_to_covariance(kLeft, kRight, i, matrix(kDR), 1 / copies);
      geometry_.for_each_side(
          [&](Side side) { whitening_vjp(side, i, totals.covariance, shared); });
    }
  }

 private:
  // With V the upstream gradient times psi2, these are Σ V w wᵀ and Σ dw wᵀ for each side, and then
  // Σ V w wᵀ across the sides and the gradient for R.
  enum { kOwnMoments = 0, kDwMoments = 2, kCrossMoments = 4, kDR, kFirst, kSecond, kMatrices };

  // The sums over all pairs of the upstream gradient times the covariance, and times psi2.
  struct Totals {
    Vec covariance, psi2;
  };

  LaneMatrix matrix(int which) const { return {matrices_[which], dims_}; }
  Table narrow_psi2() const { return by_pair_.part(Strip::kCapacity, Strip::kCapacity); }
  Table spare() const { return by_pair_.part(2 * Strip::kCapacity, Strip::kCapacity); }

  PSI_NOINLINE void compute_factors(Side side, Index i) const {
    const Whitening& own = correlation_.whitening(side);
    const Index step = white_[side].width;
    const Vec constant =
        correlation_.is_wide[0][i] > 0 ? splat(kFar) : correlation_.log_det[0][i] / 2;
    Vec* residuals = by_dimension_[0];
    for (Index m = 0; m < geometry_.points[side] && !geometry_.cancelled(); ++m) {
      Vec *white = white_[side][m * dims_] + i, power[] = {Vec{}}, exponent = constant;
      for (Index q = 0; q < dims_; ++q)
        residuals[q] = clamp(
            (own.widths.mean[q][i] - geometry_.coordinate(side, m, q)) * own.widths.inverse[q][i],
            kFar);
      correlation_.W(side, i).times(residuals, 1, [&](Index q, Vec w) PSI_INLINED {
        white[q * step] = w;
        power[0] = fma(w, kHalfLog2e * w, power[0]);
      });
      correlation_.A(side, i).times(white, step, [&](Index q, Vec sum) PSI_INLINED {
        exponent = fma(sum, white[q * step], exponent);
      });
      if (side == kLeft || geometry_.symmetric)
        correlation_.B(kRight, i).times(white, step, [&](Index q, Vec sum) PSI_INLINED {
          coupled_[m * dims_ + q][i] = sum / kLn2;
        });
      exp2(power);
      psi1_[side][m][i] = own.height[0][i] * power[0];
      exponents_[side][m][i] = kHalfLog2e * exponent;
    }
  }

  // Adds the gradients for a side's points and for the mean, and takes that side's moments.
  PSI_NOINLINE Totals points_vjp(Side side, Index i, SharedGradients& shared) const {
    const Table inverse = correlation_.whitening(side).widths.inverse;
    const Index step = white_[side].width;
    Vec *work = by_dimension_[0], *dmean = by_dimension_[1];
    std::fill_n(dmean, dims_, Vec{});
    Totals totals{};
    for (Index m = 0; m < geometry_.points[side] && !geometry_.cancelled(); ++m) {
      const Vec *white = white_[side][m * dims_] + i, *far = white_sums_[side][m * dims_] + i;
      const Vec of_covariance = covariance_sums_[side][m][i], of_psi2 = psi2_sums_[side][m][i];
      totals = {totals.covariance + of_covariance, totals.psi2 + of_psi2};
      for (Index q = 0; q < dims_; ++q) work[q] = of_psi2 * white[q * step];
      matrix(kOwnMoments + side).add_outer(work, white, step);
      for (Index q = 0; q < dims_; ++q) work[q] = far[q * step];
      if (side == kRight) matrix(kCrossMoments).add_outer(work, white, step);

      // From here on, `work` is the gradient for the whitened residual.
      correlation_.B(side, i).times(far, step,
                                    [&](Index q, Vec sum) PSI_INLINED { work[q] = sum; });
      correlation_.A(side, i).times(white, step, [&](Index q, Vec sum) PSI_INLINED {
        work[q] -= fma(of_psi2, sum, of_covariance * white[q * step]);
      });
      matrix(kDwMoments + side).add_outer(work, white, step);
      correlation_.W(side, i).transposed().times(work, 1, [&](Index q, Vec sum) PSI_INLINED {
        shared.inducing[geometry_.line(side, m)][q] -= sum * inverse[q][i];
        dmean[q] += sum;
      });
    }
    for (Index q = 0; q < dims_; ++q)
      block_.scatter_add(i, problem_.scale * dmean[q] * inverse[q][i], problem_.gradients.mean,
                         geometry_.dimensions[q].column, problem_.columns);
    return totals;
  }

  // dR = Σ V (B + ν ν'ᵀ), where ν = (I + A) w - B w' and ν' = (I + A') w' - Bᵀ w.
  void correlation_vjp(Index i, Vec psi2_total) const {
    const LaneMatrix B = correlation_.B(kLeft, i), A = correlation_.A(kLeft, i);
    const LaneMatrix left = matrix(kOwnMoments + (geometry_.symmetric ? kRight : kLeft));
    const LaneMatrix cross = matrix(kCrossMoments), dR = matrix(kDR);
    const LaneMatrix with_right = matrix(kFirst),
                     with_left = matrix(kSecond);  // Σ V ν w'ᵀ, Σ V ν wᵀ
    with_right.fill(cross);
    with_right.add_product(A, cross);
    with_right.add_product(B, matrix(kOwnMoments + kRight), -1);
    with_left.fill(left);
    with_left.add_product(A, left);
    with_left.add_product(B, cross.transposed(), -1);
    dR.fill([&](Index q, Index r) { return fma(psi2_total, B(q, r), with_right(q, r)); });
    dR.add_product(with_right, correlation_.A(kRight, i));
    dR.add_product(with_left, B, -1);
  }

  // A change in a side's length² + covariance moves its w, R and the height of its psi1.
  void whitening_vjp(Side side, Index i, Vec total, SharedGradients& shared) const {
    const Whitening& own = correlation_.whitening(side);
    const LaneMatrix moments = matrix(kDwMoments + side), W = correlation_.W(side, i);
    moments.add_product(side == kLeft ? matrix(kDR) : matrix(kDR).transposed(),
                        correlation_.R(side, i).transposed());
    matrix(kFirst).set_product(moments, W);
    for (Index q = 0; q < dims_; ++q) {
      Vec diagonal{};
      for (Index k = q; k < dims_; ++k) diagonal = fma(W(k, q), matrix(kFirst)(k, q), diagonal);
      const Vec height = own.widths.height[q][i];
      shared.log_length[side][q] += total * own.gain(q, i) - height * height * diagonal;
      moments(q, q) += total;
    }
    add_to_covariance(side, side, i, moments, -0.5);
  }

  // Adds the symmetric part of a gradient for the covariance that two sides have whitened.
  void add_to_covariance(Side down, Side across, Index i, const LaneMatrix& whitened,
                         double factor) const {
    if (!problem_.gradients.variance) return;
    const LaneMatrix half = matrix(kFirst), scaled = matrix(kSecond);
    half.set_product(whitened, correlation_.W(across, i));
    scaled.set_product(correlation_.W(down, i).transposed(), half);
    const Table first = correlation_.whitening(down).widths.inverse,
                second = correlation_.whitening(across).widths.inverse;
    scaled.fill([&](Index q, Index r) { return scaled(q, r) * first[q][i] * second[r][i]; });
    for (Index q = 0; q < dims_; ++q)
      for (Index r = 0; r < dims_; ++r)
        block_.scatter_add(i, (scaled(q, r) + scaled(r, q)) * (problem_.scale * factor / 2),
                           problem_.gradients.variance, geometry_.entry(q, r),
                           problem_.columns * problem_.columns);
  }

  const Geometry& geometry_;
  const Problem& problem_;
  const Index dims_;
  Block block_{};
  Correlation correlation_;
  FullGaussian psi2_;
  bool has_wide_ = false;
  Table ones_, by_pair_, by_dimension_, matrices_;
  SideTables white_;  // w, by point and dimension
  Table coupled_;     // Bᵀ w for the left points, in base two
  SideTables psi1_;
  SideTables exponents_;  // each side's own part of δ, in base two
  // These sum, over the pairs that hold a point, the upstream gradient times the covariance, times
  // psi2, and times psi2 and the other end's w.
  SideTables covariance_sums_, psi2_sums_, white_sums_;
};

}  // namespace psi
