// The predictive moments of several GPs at one Gaussian input, computed without storing psi2.
#pragma once

#include "layout/problem.hpp"
#include "moments/remainder.hpp"

namespace psi {

// A block of work is one of the `parts` of so many `rows`.
struct Sharing {
  Index rows, parts;
  Index slots_per_thread = 4;  // blocks that may wait to be committed in order

  static Sharing of(const PsiMomentsCall& call, Index parts_of_a_row) {
    return {std::clamp<Index>(call.rows / (8 * call.threads), 1, 32),
            call.rows < call.threads ? parts_of_a_row : 1};
  }
};

// One thread's expansions of all GPs at its current row.
class MomentsRow {
 protected:
  static constexpr Index kBatch = kLanes < 4 ? 4 : kLanes;  // left points at a time

  MomentsRow(const PsiPosterior* posteriors, const PsiMomentsCall& call, Workspace& workspace)
      : call_(call), dims_(call.columns), covariance_(dims_) {
    for (Index g = 0; g < call.gps; ++g) {
      gps_.emplace_back(posteriors[g], dims_, workspace);
      first_output_.push_back(outputs_);
      outputs_ += posteriors[g].outputs;
      vectors_ = std::max(vectors_, gps_[g].vectors);
    }
  }

  // Returns whether the method applies to that row.
  bool load(Index row) {
    if (row == loaded_row_) return true;
    loaded_row_ = -1;
    mean_ = call_.mean + row * dims_;
    covariance_ = covariance_.filled([&](Index q, Index r) {
      if (!call_.is_full) return q == r ? call_.variance[row * dims_ + q] : 0.0;
      return call_.variance[(row * dims_ + std::max(q, r)) * dims_ + std::min(q, r)];
    });
    for (const Expansion& model : gps_)
      if (!model.applies(covariance_)) return false;
    for (Expansion& model : gps_) model.load(mean_, covariance_);
    loaded_row_ = row;
    return true;
  }

  // Returns output d's mean for f = 0, and its derivative in input dimension f - 1 otherwise.
  static double weighted_feature(const Expansion& model, Index f, Index d) {
    return inner_product(model.features[f], model.weights[d], model.vectors);
  }

  bool cancelled() const { return is_cancelled(call_); }

  const PsiMomentsCall& call_;
  const Index dims_;
  const double* mean_ = nullptr;
  Square covariance_;
  std::vector<Expansion> gps_;
  std::vector<Index> first_output_;
  Index outputs_ = 0, vectors_ = 0, loaded_row_ = -1;
};

class Moments : MomentsRow {
 public:
  using Arrays = PsiMoments;

  struct Sums {  // Nothing is summed over the rows.
    Sums(const PsiPosterior*, const PsiMomentsCall&, const Arrays&, Workspace&) {}
    void begin(Index) {}
    void commit() {}
  };

  Moments(const PsiPosterior* posteriors, const PsiMomentsCall& call, const Arrays& arrays,
          Workspace& workspace)
      : MomentsRow(posteriors, call, workspace),
        all_(arrays),
        remainder_(dims_, vectors_, workspace),
        batch_(workspace.table(kBatch, vectors_)),
        contracted_(workspace.table(outputs_, vectors_)),
        scratch_(workspace.table(dims_ + 1, vectors_)) {}

  // With few rows, threads share a row by its pairs of GPs, each of which has its own results.
  static Sharing sharing(const PsiMomentsCall& call, const Arrays& arrays) {
    return Sharing::of(call, arrays.between ? call.gps * (call.gps + 1) / 2 : call.gps);
  }

  void run(Index row, Index part, Index parts, Sums&) {
    const Index at = row * outputs_, width = all_.between ? outputs_ : 1;
    out_ = {all_.between,
            all_.mean + at,
            all_.jacobian + at * dims_,
            all_.nonlinear + at * width,
            all_.expected_variance + at,
            all_.prior_variance + at,
            all_.error + at};
    const bool applies = load(row);
    for (Index a = 0, pair = 0; a < call_.gps; ++a)
      for (Index b = a; b < (out_.between ? call_.gps : a + 1); ++b) {
        if (pair++ % parts != part) continue;
        if (applies)
          add_pair(a, b);
        else if (a == b)
          std::fill_n(out_.error + first_output_[a], gps_[a].gp.outputs, NAN);
      }
  }

 private:
  static constexpr double kRounding = 4e-16;  // ROUNDING of psistats/prediction/parts.py

  // The remainder's part of the variances of k(x, Z). An explicit inverse magnifies their rounding.
  Vec* variances() const { return scratch_[dims_]; }

  void add_pair(Index a, Index b) {
    explained_.assign(gps_[a].gp.matrices, 0);
    std::fill_n(variances(), vectors_, Vec{});
    for (Index t = 0; t < gps_[a].gp.terms; ++t)
      for (Index u = a == b ? t : 0; u < gps_[b].gp.terms; ++u) add_remainder(a, t, b, u);
    if (a == b) finish(a);
  }

  // Each pair of terms counts for both of its orders, so a term paired with itself is halved.
  PSI_NOINLINE void add_remainder(Index a, Index t, Index b, Index u) {
    const Expansion &left = gps_[a], &right = gps_[b];
    const bool is_square = a == b && t == u;
    const Index end = divide_up(right.gp.points, kLanes);
    const double* left_values = lanes(left.terms[t].value);
    const Vec* right_values = right.terms[u].value;
    const Table batch = batch_, contracted = contracted_.part(0, left.gp.outputs);
    remainder_.load(covariance_, left.terms[t], right.terms[u]);
    batch.clear();
    contracted.clear();
    for (Index first = 0; first < left.gp.points && !cancelled(); first += kBatch) {
      const Index count = std::min(kBatch, left.gp.points - first);
      const Index start = is_square ? first / kLanes : 0;
      for (Index i = 0; i < count; ++i) {
        const double value = left_values[first + i];
        Vec* line = batch[i];
        remainder_.for_each_vector(first + i, start, end,
                                   [=](Index j, Vec remainder, Vec) PSI_INLINED {
                                     line[j] = remainder * value * right_values[j];
                                   });
        if (is_square) {
          lanes(variances())[first + i] += left.gp.terms * std::fabs(lanes(line)[first + i]);
          std::fill(line + start / kGroup * kGroup, line + start, Vec{});
          for (Index j = start; j < start + kBatch / kLanes; ++j) line[j] *= 0.5;
        }
      }
      const Index skipped = start / kGroup * kGroup;
      multiply<true>({lanes(left.weights[0]) + first, left.vectors * kLanes, 1},
                     {batch.data + skipped, count, batch.width}, right.vectors - skipped,
                     {contracted.data + skipped, contracted.count, contracted.width});
      if (a == b) contract_with_inverses(left, first, count, start, end);
    }
    for (Index d = 0; d < left.gp.outputs; ++d)
      for (Index e = out_.between ? 0 : d; e < (out_.between ? right.gp.outputs : d + 1); ++e) {
        const double half = inner_product(contracted[d], right.weights[e], right.vectors);
        nonlinear(first_output_[a] + d, first_output_[b] + e) += half;
        nonlinear(first_output_[b] + e, first_output_[a] + d) += half;
      }
  }

  void contract_with_inverses(const Expansion& model, Index first, Index count, Index start,
                              Index end) {
    for (Index k = 0; k < model.gp.matrices; ++k) {
      Vec sums[kBatch] = {};
      for (Index j = start; j < end; ++j) {
        PSI_UNROLL for (int i = 0; i < kBatch; ++i) if (i < count) sums[i] =
            fma(batch_[i][j], model.inverse(k, first + i, j), sums[i]);
      }
      explained_[k] += 2 * total(sums, kBatch);
    }
  }

  double& nonlinear(Index d, Index e) const {
    return out_.nonlinear[out_.between ? d * outputs_ + e : d];
  }

  void finish(Index a) {
    Expansion& model = gps_[a];
    const PsiPosterior& gp = model.gp;
    model.whiten();
    double prior = gp.prior;
    for (Index q = 0; q < dims_; ++q)
      if (gp.linear[q]) prior += gp.linear[q] * (mean_[q] * mean_[q] + covariance_(q, q));
    for (Index k = 0; k < gp.matrices; ++k) {
      const Table& gram = model.gram(k);
      explained_[k] += gram[0][0][0];
      for (Index q = 0; q < dims_; ++q)
        for (Index r = 0; r < dims_; ++r)
          explained_[k] += covariance_(q, r) * lanes(gram[1 + q])[1 + r];
    }
    const double magnified = magnified_rounding(model);
    for (Index d = 0; d < gp.outputs; ++d) {
      const Index output = first_output_[a] + d;
      out_.mean[output] = weighted_feature(model, 0, d);
      for (Index q = 0; q < dims_; ++q)
        out_.jacobian[q * outputs_ + output] = weighted_feature(model, 1 + q, d);
      out_.expected_variance[output] = prior - explained_[gp.pattern[d]];
      out_.prior_variance[output] = prior;
      scale_rows<false>(model.weights.part(d, 1), variances(), model.vectors, scratch_);
      out_.error[output] =
          kRounding * (magnified + inner_product(scratch_[0], model.weights[d], model.vectors));
    }
  }

  // Without a factor, psi1 and its Jacobian are contracted with the explicit inverse too.
  double magnified_rounding(const Expansion& model) const {
    const Table jacobians = model.features.part(1, dims_);
    if (!model.gp.factor)
      multiply<false>(covariance_.view(), jacobians, model.vectors, scratch_.part(0, dims_));
    double sum = 0;
    for (Index m = 0; m < model.gp.points; ++m) {
      double square = lanes(variances())[m];
      for (Index q = 0; !model.gp.factor && q < dims_; ++q)
        square += lanes(jacobians[q])[m] * lanes(scratch_[q])[m];
      if (!model.gp.factor) square += lanes(model.features[0])[m] * lanes(model.features[0])[m];
      sum += model.gp.sizes[m] * square;
    }
    return sum;
  }

  const Arrays all_;
  Arrays out_{};  // of the current row
  Remainder remainder_;
  Table batch_, contracted_, scratch_;
  std::vector<double> explained_;  // by matrix
};

}  // namespace psi
