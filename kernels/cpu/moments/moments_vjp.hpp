// The gradients of the predictive moments for the inputs and, on request, for the GPs. They
// differentiate the expansion of moments.hpp, and so suffer no more cancellation than it does.
#pragma once

#include <numeric>

#include "moments/moments.hpp"
#include "moments/posterior_sums.hpp"

namespace psi {

class MomentsVjp : MomentsRow {
 public:
  using Arrays = PsiMomentsGradients;
  using Sums = PosteriorSums;

  MomentsVjp(const PsiPosterior* posteriors, const PsiMomentsCall& call, const Arrays& arrays,
             Workspace& workspace)
      : MomentsRow(posteriors, call, workspace),
        all_(arrays),
        remainder_(dims_, vectors_, workspace),
        dfeatures_(workspace.table(1 + dims_, vectors_)),
        solved_(workspace.table(1 + dims_, vectors_)),
        whitened_(workspace.table(1 + dims_, vectors_)),
        dwhitened_(workspace.table(1 + dims_, vectors_)),
        dterm_(workspace.table(1 + dims_, vectors_)),
        sums_(workspace.table(1 + 2 * dims_, vectors_)),
        batch_(workspace.table(3 * kBatch, vectors_)),
        mixed_(workspace.table(outputs_, vectors_)),
        factors_{factor_table(workspace), factor_table(workspace)},
        products_{factor_table(workspace), factor_table(workspace)},
        jacobians_(dims_ * outputs_),
        dweighted_((1 + dims_) * outputs_) {}

  // With few rows, threads share a row by its GPs, each of which has its own results.
  // Sums over rows need blocks that do not depend on the threads, to repeat bit for bit.
  static Sharing sharing(const PsiMomentsCall& call, const Arrays& arrays) {
    constexpr Index kSummedRows = 8;
    return arrays.posteriors ? Sharing{kSummedRows, call.gps, 1} : Sharing::of(call, call.gps);
  }

  void run(Index row, Index part, Index parts, Sums& sums) {
    dgps_ = &sums;
    doutputs_ = all_.of_covariance + row * outputs_ * outputs_;
    const bool applies = load(row);
    if (applies) compute_jacobians();
    for (Index b = part; b < call_.gps; b += parts) {
      const Index at = (row * call_.gps + b) * dims_;
      dmean_ = all_.mean + at;
      std::fill_n(dmean_, dims_, applies ? 0 : NAN);
      if (!applies) continue;
      dcovariance_ = Square(dims_);
      jacobians_vjp(b, all_.of_mean + row * outputs_, all_.of_cross + row * dims_ * outputs_);
      features_vjp(b);
      for (const Term& term : gps_[b].terms) within_gp_vjp(b, term);
      for (Index a = 0; a < call_.gps; ++a)
        if (a != b && (a < b) == ((a + b) % 2 == 0))  // each pair once, and evenly shared out
          for (const Term& left : gps_[a].terms)
            for (const Term& right : gps_[b].terms) between_vjp(a, left, b, right);
      for (Index q = 0; q < dims_; ++q)
        for (Index r = 0; r < dims_; ++r)
          all_.covariance[(at + q) * dims_ + r] = (dcovariance_(q, r) + dcovariance_(r, q)) / 2;
    }
  }

 private:
  // Allocates 1 + Q lines for each output of a GP: a factor, and its products with the tilt.
  Table factor_table(Workspace& workspace) const {
    Index most = 0;
    for (Index g = 1; g < call_.gps; ++g)
      most = std::max({most, gps_[g - 1].gp.outputs, gps_[g].gp.outputs});
    return workspace.table(most * (1 + dims_), vectors_);
  }

  double doutput(Index d, Index e) const { return doutputs_[d * outputs_ + e]; }
  Matrix between_outputs(Index a, Index b) const {
    return {doutputs_ + first_output_[a] * outputs_ + first_output_[b], outputs_, 1};
  }

  void compute_jacobians() {
    for (Index g = 0; g < call_.gps; ++g)
      for (Index d = 0; d < gps_[g].gp.outputs; ++d)
        for (Index q = 0; q < dims_; ++q)
          jacobians_[q * outputs_ + first_output_[g] + d] = weighted_feature(gps_[g], 1 + q, d);
  }

  // Backpropagates through covariance Jacobian and slopeᵀ covariance Jacobian to GP b's mean and
  // Jacobian.
  void jacobians_vjp(Index b, const double* of_mean, const double* of_cross) {
    std::fill(std::copy_n(of_mean, outputs_, dweighted_.begin()), dweighted_.end(), 0.0);
    for (Index q = 0; q < dims_; ++q)
      for (Index d = first_output_[b]; d < first_output_[b] + gps_[b].gp.outputs; ++d) {
        double moved = 0;
        for (Index e = 0; e < outputs_; ++e) moved += jacobians_[q * outputs_ + e] * doutput(e, d);
        const double direct = of_cross[q * outputs_ + d];
        for (Index r = 0; r < dims_; ++r) {
          dweighted_[(1 + r) * outputs_ + d] += covariance_(r, q) * (direct + 2 * moved);
          dcovariance_(q, r) += (direct + moved) * jacobians_[r * outputs_ + d];
        }
      }
  }

  // Sets `dfeatures_` and `dvariances_`, and backpropagates them through the linear kernel.
  void features_vjp(Index b) {
    Expansion& model = gps_[b];
    const PsiPosterior& gp = model.gp;
    model.whiten();
    dvariances_.assign(gp.matrices, 0);
    for (Index d = 0, at = first_output_[b]; d < gp.outputs; ++d, ++at)
      dvariances_[gp.pattern[d]] += doutput(at, at);
    multiply<false>({dweighted_.data() + first_output_[b], outputs_, 1}, model.weights,
                    model.vectors, dfeatures_);
    PointSums* dgp = dgps_->of(b);
    if (dgp) model.whitened(whitened_);
    for (Index k = 0; k < gp.matrices; ++k) {
      const Table& gram = model.gram(k);
      const double down = dvariances_[k];
      dcovariance_ += covariance_.filled([&](Index q, Index r) {
        return down * ((q == r) * gp.linear[q] - lanes(gram[1 + q])[1 + r]);
      });
      for (Index q = 0; q < dims_; ++q) dmean_[q] += 2 * down * gp.linear[q] * mean_[q];
      model.solve(solved_);
      times_moments<true>(-2 * down, solved_, model.vectors, dfeatures_);
      if (dgp) matrices_vjp(model, k);
    }
    for (Index q = 0; q < dims_; ++q)
      dmean_[q] += gp.linear[q] * inner_product(model.points[q], dfeatures_[0], model.vectors);
    if (dgp) linear_part_vjp(b, *dgp);
  }

  // Multiplies features by `factor` and by the second moment of (1, x - mean).
  template <bool kAdds>
  void times_moments(double factor, const Table& in, Index vectors, const Table& out) const {
    multiply<kAdds>({&factor, 1, 1}, in.part(0, 1), vectors, out.part(0, 1));
    multiply<kAdds>((covariance_ * factor).view(), in.part(1, dims_), vectors, out.part(1, dims_));
  }

  // The features reach the variance through the factor and reduction k, and not through an inverse.
  void matrices_vjp(const Expansion& model, Index k) const {
    const auto transposed = [&](const Table& table) {
      return Matrix{lanes(table.data), 1, table.width * kLanes};
    };
    if (model.gp.factor) {
      times_moments<false>(2 * dvariances_[k], whitened_, model.vectors, dwhitened_);
      multiply<true>(transposed(solved_), dwhitened_, model.vectors, dgps_->factor());
    }
    if (model.gp.reductions) {
      times_moments<false>(-dvariances_[k], whitened_, model.vectors, dwhitened_);
      multiply<true>(transposed(whitened_), dwhitened_, model.vectors, dgps_->reduction(k));
    }
  }

  // Backpropagates to the weights through the features, and to the linear and constant kernels.
  void linear_part_vjp(Index b, PointSums& dgp) const {
    const Expansion& model = gps_[b];
    const double dprior = std::accumulate(dvariances_.begin(), dvariances_.end(), 0.0);
    multiply<true>({dweighted_.data() + first_output_[b], 1, outputs_}, model.features,
                   model.vectors, dgp.weights);
    dgp.prior() += dprior;
    dgp.bias() += total(dfeatures_[0], model.vectors);
    for (Index q = 0; q < dims_; ++q) {
      Vec dlinear{};
      for (Index j = 0; j < model.vectors; ++j) {
        const Vec dproduct = mean_[q] * dfeatures_[0][j] + dfeatures_[1 + q][j];
        dlinear += dproduct * model.points[q][j];
        dgp.points[q][j] += dproduct * model.gp.linear[q];
      }
      dgp.linear()[q] += sum_lanes(dlinear) + dprior * (mean_[q] * mean_[q] + covariance_(q, q));
    }
  }

  // Backpropagates through one term's features, and through its remainders within one GP.
  void within_gp_vjp(Index b, const Term& term) {
    const Index vectors = gps_[b].vectors;
    Vec* dlog_value = dterm_[0];
    const Table dtilt = dterm_.part(1, dims_);
    sum_products(dfeatures_.part(1, dims_), term.tilt, vectors, dlog_value);
    for (Index j = 0; j < vectors; ++j)
      dlog_value[j] = (dlog_value[j] + dfeatures_[0][j]) * term.value[j];
    scale_rows<false>(dfeatures_.part(1, dims_), term.value, vectors, dtilt);
    for (const Term& left : gps_[b].terms) remainder_vjp(b, left, term);
    term_vjp(b, term);
  }

  // Backpropagates `dterm_`, by d log(psi1) / d mean = tilt and d tilt / d mean = -precision.
  void term_vjp(Index g, const Term& term) {
    const Index vectors = term.tilt.width;
    const Vec* dlog_value = dterm_[0];
    const Table dtilt = dterm_.part(1, dims_), weighted = sums_.part(0, dims_);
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
    if (PointSums* dgp = dgps_->of(g)) term_parameters_vjp(gps_[g], term, *dgp);
  }

  // Backpropagates `dterm_` to the points and the term's own parameters. With K = I - covariance
  // precision, a change dp in the precisions moves the tilt by Kᵀ dp K offset.
  void term_parameters_vjp(const Expansion& model, const Term& term, PointSums& dgp) const {
    const Index vectors = model.vectors, t = &term - model.terms.data();
    const Vec* dlog_value = dterm_[0];
    const Table dtilt = dterm_.part(1, dims_);
    const Table offsets = sums_.part(0, dims_), doffsets = sums_.part(dims_, dims_);
    const Square kept = Square(dims_, 1) - covariance_ * term.widened.precision;
    const Square conditional = term.widened.conditional(covariance_);
    const double dlog_scale = total(dlog_value, vectors);
    dgp.log_scale(t) += dlog_scale;
    multiply<true>(term.widened.precision.view(), dtilt, vectors, dgp.points);
    multiply<false>(kept.view(), model.offsets, vectors, offsets);
    multiply<false>(kept.view(), dtilt, vectors, doffsets);
    for (Index q = 0; q < dims_; ++q) {
      Vec sum{};
      for (Index j = 0; j < vectors; ++j) {
        dgp.points[q][j] -= dlog_value[j] * term.tilt[q][j];
        sum += (doffsets[q][j] - 0.5 * dlog_value[j] * offsets[q][j]) * offsets[q][j];
      }
      dgp.precisions(t)[q] += sum_lanes(sum) - 0.5 * dlog_scale * conditional(q, q);
    }
  }

  // Returns where the gradient for a term's precisions goes, or null if it is not wanted.
  double* dprecisions(Index g, const Term& term) const {
    PointSums* dgp = dgps_->of(g);
    return dgp ? dgp->precisions(&term - gps_[g].terms.data()) : nullptr;
  }

  PSI_NOINLINE void remainder_vjp(Index b, const Term& left_term, const Term& right_term) {
    const Expansion& model = gps_[b];
    const Index vectors = model.vectors, end = divide_up(model.gp.points, kLanes);
    const Table mixed = mixed_.part(0, model.gp.outputs);
    const Table rest_by_tilt = sums_.part(1, dims_), linear_by_tilt = sums_.part(1 + dims_, dims_);
    Vec *dlog_value = dterm_[0], *rests = sums_[0];
    const Vec* right_values = right_term.value;
    multiply<false>(between_outputs(b, b), model.weights, vectors, mixed);
    remainder_.load(covariance_, left_term, right_term);
    batch_.clear();
    sums_.clear();
    for (Index first = 0; first < model.gp.points && !cancelled(); first += kBatch) {
      const Index count = std::min(kBatch, model.gp.points - first);
      const Table upstream = batch_.part(0, count), dlinear = batch_.part(kBatch, count);
      const Table remainders = batch_.part(2 * kBatch, count);
      const Table drest = upstream;  // overwritten in place, to stay in the cache
      multiply<false>({lanes(model.weights[0]) + first, 1, model.vectors * kLanes}, mixed, vectors,
                      upstream);
      for (Index i = 0; i < count; ++i) {
        for (Index k = 0; k < model.gp.matrices; ++k)
          for (Index j = 0; j < end; ++j)
            upstream[i][j] -= dvariances_[k] * model.inverse(k, first + i, j);
        const double value = lanes(left_term.value)[first + i];
        Vec *line = upstream[i], *linear_line = dlinear[i], *remainder_line = remainders[i];
        remainder_.for_each_vector(first + i, 0, end,
                                   [=](Index j, Vec remainder, Vec linear) PSI_INLINED {
                                     const Vec values = value * right_values[j];
                                     const Vec weight = line[j] * values;
                                     remainder_line[j] = remainder * values;
                                     const Vec by_linear = weight * (remainder + linear);
                                     dlog_value[j] += 2 * weight * remainder;
                                     linear_line[j] = by_linear;
                                     rests[j] += line[j] = weight + by_linear;
                                   });
      }
      const Matrix tilts{lanes(left_term.tilt[0]) + first, model.vectors * kLanes, 1};
      multiply<true>(tilts, drest, vectors, rest_by_tilt);
      multiply<true>(tilts, dlinear, vectors, linear_by_tilt);
      if (PointSums* dgp = dgps_->of(b)) contraction_vjp(model, first, remainders, *dgp);
    }
    dcovariance_ +=
        remainder_.vjp(covariance_, {rests, rest_by_tilt, linear_by_tilt}, dterm_.part(1, dims_),
                       dprecisions(b, left_term), dprecisions(b, right_term));
  }

  // Backpropagates to the weights and inverses, with which these remainders were contracted.
  void contraction_vjp(const Expansion& model, Index first, const Table& remainders,
                       PointSums& dgp) const {
    for (Index i = 0; i < remainders.count; ++i) {
      for (Index d = 0; d < model.gp.outputs; ++d)
        add_multiple(2 * lanes(mixed_[d])[first + i], remainders[i], model.vectors, dgp.weights[d]);
      for (Index k = 0; k < model.gp.matrices; ++k)
        add_multiple(-dvariances_[k], remainders[i], model.vectors, dgps_->inverse(k)[first + i]);
    }
  }

  // The covariance of two GPs involves no inverse, so the remainders' upstream gradient is of low
  // rank. One visit to each remainder then serves both sides.
  PSI_NOINLINE void between_vjp(Index a, const Term& left_term, Index b, const Term& right_term) {
    const Expansion &left = gps_[a], &right = gps_[b];
    const Index lines = left.gp.outputs * (1 + dims_), end = divide_up(right.gp.points, kLanes);
    const Table mixed = mixed_.part(0, left.gp.outputs);
    multiply<false>(between_outputs(a, b), right.weights, right.vectors, mixed);
    const Table down = factors_[kLeft].part(0, lines), across = factors_[kRight].part(0, lines);
    fill_factors(left.weights, left_term, down);
    fill_factors(mixed, right_term, across);
    const Table by_left = products_[kLeft].part(0, lines),
                by_right = products_[kRight].part(0, lines);
    const Table batch = batch_.part(0, kBatch);
    for (const Table& table : {by_left, by_right, batch}) table.clear();
    remainder_.load(covariance_, left_term, right_term);
    for (Index first = 0; first < left.gp.points && !cancelled(); first += kBatch) {
      const Index count = std::min(kBatch, left.gp.points - first);
      for (Index i = 0; i < count; ++i)
        remainder_.for_each_vector(first + i, 0, end,
                                   [line = batch[i]](Index j, Vec remainder, Vec)
                                       PSI_INLINED { line[j] = remainder; });
      multiply<true>({lanes(down[0]) + first, vectors_ * kLanes, 1}, batch.part(0, count),
                     right.vectors, by_right);
      inner_products(across, batch, end, false, lanes(by_left[0]) + first, vectors_ * kLanes);
    }
    between_weights_vjp(a, left_term, b, right_term);
    const Side of_left{a, left_term, down}, of_right{b, right_term, across};
    side_vjp(of_left, of_right, by_right);
    remainder_.load(covariance_, right_term, left_term);
    side_vjp(of_right, of_left, by_left);
  }

  // Backpropagates `products_` to the weights of both GPs.
  void between_weights_vjp(Index a, const Term& left, Index b, const Term& right) const {
    PointSums *dleft = dgps_->of(a), *dright = dgps_->of(b);
    for (Index d = 0, line = 0; d < gps_[a].gp.outputs; ++d, line += 1 + dims_) {
      for (Index j = 0; dleft && j < gps_[a].vectors; ++j)
        dleft->weights[d][j] += 2 * left.value[j] * products_[kLeft][line][j];
      for (Index e = 0; dright && e < gps_[b].gp.outputs; ++e) {
        const double twice = 2 * doutput(first_output_[a] + d, first_output_[b] + e);
        for (Index j = 0; j < gps_[b].vectors; ++j)
          dright->weights[e][j] += twice * right.value[j] * products_[kRight][line][j];
      }
    }
  }

  void fill_factors(const Table& weights, const Term& term, const Table& factors) const {
    const Index vectors = term.tilt.width;
    for (Index d = 0, line = 0; d < weights.count; ++d, line += 1 + dims_) {
      scale_rows<false>(weights.part(d, 1), term.value, vectors, factors.part(line, 1));
      scale_rows<false>(term.tilt, factors[line], vectors, factors.part(line + 1, dims_));
    }
  }

  struct Side {
    Index gp;
    const Term& term;
    Table factors;
  };

  // Backpropagates `products` (left factors times remainders) to the right term, overwriting it.
  void side_vjp(const Side& of_left, const Side& of_right, const Table& products) {
    const Term &left = of_left.term, &right = of_right.term;
    const Table &down = of_left.factors, &across = of_right.factors;
    const Index vectors = right.tilt.width;
    const Table of_rest = sums_.part(0, 1 + dims_), of_linear = sums_.part(1 + dims_, dims_);
    const Table moved = solved_.part(0, dims_);
    multiply<false>(covariance_.view(), right.tilt, vectors, moved);
    sums_.clear();
    dterm_.clear();
    for (Index line = 0; line < down.count; line += 1 + dims_) {
      const Table own = products.part(line, 1 + dims_);
      const Vec* factor = across[line];
      for (Index j = 0; j < vectors; ++j) dterm_[0][j] += 2 * factor[j] * own[0][j];
      for (Index f = 0; f <= dims_; ++f) {  // add the linear part, which is of low rank too
        for (Index q = 0; q < dims_; ++q) {
          const double moment = inner_product(down[line + f], left.tilt[q], left.tilt.width);
          for (Index j = 0; j < vectors; ++j) own[f][j] += moment * moved[q][j];
        }
        const double whole = total(down[line + f], left.tilt.width);
        for (Index j = 0; j < vectors; ++j) of_rest[f][j] += factor[j] * (own[f][j] + whole);
      }
      scale_rows<true>(own.part(1, dims_), factor, vectors, of_linear);
    }
    dcovariance_ += remainder_.vjp(covariance_, {of_rest[0], of_rest.part(1, dims_), of_linear},
                                   dterm_.part(1, dims_), dprecisions(of_left.gp, left),
                                   dprecisions(of_right.gp, right));
    term_vjp(of_right.gp, right);
  }

  const Arrays all_;
  const double* doutputs_ = nullptr;
  double* dmean_ = nullptr;
  Square dcovariance_;
  Remainder remainder_;
  Sums* dgps_ = nullptr;
  Table dfeatures_, solved_, whitened_, dwhitened_;
  Table dterm_;  // the gradient for a term's log(psi1), then for its tilt
  Table sums_, batch_, mixed_;
  Table factors_[2], products_[2];             // by side
  std::vector<double> jacobians_, dweighted_;  // by feature and output
  std::vector<double> dvariances_;             // the gradient for the GP's variance, by matrix
};

}  // namespace psi
