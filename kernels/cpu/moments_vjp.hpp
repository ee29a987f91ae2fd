// The adjoint of moments.hpp, for the input's mean and covariance. It follows the same expansion,
// and so cancels no more than that does.
#pragma once

#include "moments.hpp"

namespace psi {

class MomentsVjp : MomentsRow {
 public:
  using Arrays = PsiMomentsGradients;

  MomentsVjp(const PsiPosterior* posteriors, const PsiMomentsCall& call, const Arrays& arrays,
             Workspace& workspace)
      : MomentsRow(posteriors, call, workspace),
        all_(arrays),
        remainder_(dims_, vectors_, workspace),
        dfeatures_(workspace.table(1 + dims_, vectors_)),
        solved_(workspace.table(1 + dims_, vectors_)),
        dterm_(workspace.table(1 + dims_, vectors_)),
        sums_(workspace.table(1 + 2 * dims_, vectors_)),
        batch_(workspace.table(3 * kBatch, vectors_)),
        mixed_(workspace.table(outputs_, vectors_)),
        slopes_(dims_ * outputs_),
        dweighted_((1 + dims_) * outputs_) {}

  // With few rows, threads share a row by its GPs, each of which has its own results.
  static Index shares(const PsiMomentsCall& call, const Arrays&) {
    return call.rows < call.threads ? call.gps : 1;
  }

  void run(Index row, Index share, Index shares) {
    doutputs_ = all_.of_covariance + row * outputs_ * outputs_;
    const bool suits = load(row);
    if (suits) measure_slopes();
    for (Index b = share; b < call_.gps; b += shares) {
      const Index at = (row * call_.gps + b) * dims_;
      dmean_ = all_.mean + at;
      std::fill_n(dmean_, dims_, suits ? 0 : NAN);
      if (!suits) continue;
      dcovariance_ = Square(dims_);
      slopes_vjp(b, all_.of_mean + row * outputs_, all_.of_cross + row * dims_ * outputs_);
      features_vjp(b);
      for (const Term& term : gps_[b].terms) term_vjp(b, term);
      for (Index q = 0; q < dims_; ++q)
        for (Index r = 0; r < dims_; ++r)
          all_.covariance[(at + q) * dims_ + r] = (dcovariance_(q, r) + dcovariance_(r, q)) / 2;
    }
  }

 private:
  double doutput(Index d, Index e) const { return doutputs_[d * outputs_ + e]; }

  void measure_slopes() {
    for (Index g = 0; g < call_.gps; ++g)
      for (Index d = 0; d < gps_[g].gp.outputs; ++d)
        for (Index q = 0; q < dims_; ++q)
          slopes_[q * outputs_ + first_output_[g] + d] = weighted_feature(gps_[g], 1 + q, d);
  }

  // Through covariance slope, and slopeᵀ covariance slope, to GP b's mean and slope.
  void slopes_vjp(Index b, const double* of_mean, const double* of_cross) {
    std::fill(std::copy_n(of_mean, outputs_, dweighted_.begin()), dweighted_.end(), 0.0);
    for (Index q = 0; q < dims_; ++q)
      for (Index d = first_output_[b]; d < first_output_[b] + gps_[b].gp.outputs; ++d) {
        double moved = 0;
        for (Index e = 0; e < outputs_; ++e) moved += slopes_[q * outputs_ + e] * doutput(e, d);
        const double direct = of_cross[q * outputs_ + d];
        for (Index r = 0; r < dims_; ++r) {
          dweighted_[(1 + r) * outputs_ + d] += covariance_(r, q) * (direct + 2 * moved);
          dcovariance_(q, r) += (direct + moved) * slopes_[r * outputs_ + d];
        }
      }
  }

  // Sets `dfeatures_` and `downs_`, and passes them on through the linear kernel.
  void features_vjp(Index b) {
    Expansion& each = gps_[b];
    const PsiPosterior& gp = each.gp;
    each.whiten();
    downs_.assign(gp.matrices, 0);
    for (Index d = 0, at = first_output_[b]; d < gp.outputs; ++d, ++at)
      downs_[gp.pattern[d]] += doutput(at, at);
    multiply<false>({dweighted_.data() + first_output_[b], outputs_, 1}, each.weights, each.vectors,
                    dfeatures_);
    for (Index k = 0; k < gp.matrices; ++k) {
      const Table& gram = each.gram(k);
      const double down = downs_[k], twice = -2 * down;
      dcovariance_ += covariance_.filled([&](Index q, Index r) {
        return down * ((q == r) * gp.linear[q] - lanes(gram[1 + q])[1 + r]);
      });
      for (Index q = 0; q < dims_; ++q) dmean_[q] += 2 * down * gp.linear[q] * mean_[q];
      each.solve(solved_);
      multiply<true>({&twice, 1, 1}, solved_.part(0, 1), each.vectors, dfeatures_.part(0, 1));
      multiply<true>((covariance_ * twice).view(), solved_.part(1, dims_), each.vectors,
                     dfeatures_.part(1, dims_));
    }
    for (Index q = 0; q < dims_; ++q)
      dmean_[q] += gp.linear[q] * inner_product(each.points[q], dfeatures_[0], each.vectors);
  }

  void term_vjp(Index b, const Term& term) {
    const Index vectors = gps_[b].vectors;
    Vec* dlog_value = dterm_[0];
    const Table dtilt = dterm_.part(1, dims_), weighted = sums_.part(0, dims_);
    sum_products(dfeatures_.part(1, dims_), term.tilt, vectors, dlog_value);
    for (Index j = 0; j < vectors; ++j)
      dlog_value[j] = (dlog_value[j] + dfeatures_[0][j]) * term.value[j];
    scale_rows<false>(dfeatures_.part(1, dims_), term.value, vectors, dtilt);
    for (Index a = 0; a < call_.gps; ++a)
      for (const Term& left : gps_[a].terms) remainder_vjp(a, left, b, term);

    // The logarithm's gradient is the tilt, whose own is minus the precision.
    const Square& precision = term.widened.precision;
    scale_rows<false>(term.tilt, dlog_value, vectors, weighted);
    dcovariance_ +=
        (inner_products(weighted, term.tilt) - precision * total(dlog_value, vectors)) * 0.5 -
        precision * inner_products(dtilt, term.tilt);
    for (Index q = 0; q < dims_; ++q) {
      dmean_[q] += total(weighted[q], vectors);
      const double dtilts = total(dtilt[q], vectors);
      for (Index r = 0; r < dims_; ++r) dmean_[r] -= precision(r, q) * dtilts;
    }
  }

  PSI_NOINLINE void remainder_vjp(Index a, const Term& left_term, Index b, const Term& right_term) {
    const Expansion &left = gps_[a], &right = gps_[b];
    const Index vectors = right.vectors, end = divide_up(right.gp.points, kLanes);
    const Table mixed = mixed_.part(0, left.gp.outputs);
    const Table rest_by_tilt = sums_.part(1, dims_), linear_by_tilt = sums_.part(1 + dims_, dims_);
    Vec *dlog_value = dterm_[0], *rests = sums_[0];
    const Vec* right_values = right_term.value;
    multiply<false>({doutputs_ + first_output_[a] * outputs_ + first_output_[b], outputs_, 1},
                    right.weights, vectors, mixed);
    remainder_.load(covariance_, left_term, right_term);
    batch_.clear();
    sums_.clear();
    for (Index first = 0; first < left.gp.points && !cancelled(); first += kBatch) {
      const Index count = std::min(kBatch, left.gp.points - first);
      const Table upstream = batch_.part(0, count), drest = batch_.part(kBatch, count),
                  dlinear = batch_.part(2 * kBatch, count);
      multiply<false>({lanes(left.weights[0]) + first, 1, left.vectors * kLanes}, mixed, vectors,
                      upstream);
      for (Index i = 0; i < count; ++i) {
        for (Index k = 0; a == b && k < left.gp.matrices; ++k)
          for (Index j = 0; j < end; ++j)
            upstream[i][j] -= downs_[k] * left.inverse(k, first + i, j);
        const double value = lanes(left_term.value)[first + i];
        remainder_.for_each_vector(first + i, 0, end,
                                   [=](Index j, Vec remainder, Vec linear) PSI_INLINED {
                                     const Vec weight = upstream[i][j] * value * right_values[j];
                                     const Vec by_linear = weight * (remainder + linear);
                                     dlog_value[j] += 2 * weight * remainder;
                                     dlinear[i][j] = by_linear;
                                     rests[j] += drest[i][j] = weight + by_linear;
                                   });
      }
      const Matrix tilts{lanes(left_term.tilt[0]) + first, left.vectors * kLanes, 1};
      multiply<true>(tilts, drest, vectors, rest_by_tilt);
      multiply<true>(tilts, dlinear, vectors, linear_by_tilt);
    }
    dcovariance_ +=
        remainder_.vjp(covariance_, {rests, rest_by_tilt, linear_by_tilt}, dterm_.part(1, dims_));
  }

  const Arrays all_;
  const double* doutputs_ = nullptr;
  double* dmean_ = nullptr;
  Square dcovariance_;
  Remainder remainder_;
  Table dfeatures_, solved_;
  Table dterm_;  // for a term's logarithm, then for its tilt
  Table sums_, batch_, mixed_;
  std::vector<double> slopes_, dweighted_;  // by feature and output
  std::vector<double> downs_;               // for the GP's own variance, by matrix
};

}  // namespace psi
