// The gradients for the GPs themselves, summed over one block of rows.
#pragma once

#include "moments/expansion.hpp"

namespace psi {

// The gradients for one GP's kernel, points and weights, in the layouts of its `Expansion`.
class PointSums {
 public:
  PointSums(const PsiPosterior& gp, Index dims, Workspace& workspace)
      : points(workspace.table(dims, vectors_for(gp))),
        weights(workspace.table(gp.outputs, points.width)),
        gp_(gp),
        kernel_(gp.terms * (1 + dims) + dims + 2) {}

  double& log_scale(Index term) { return kernel_[term]; }
  double* precisions(Index term) { return &kernel_[gp_.terms + term * points.count]; }
  double* linear() { return precisions(gp_.terms); }
  double& bias() { return kernel_[kernel_.size() - 2]; }
  double& prior() { return kernel_.back(); }

  void clear() {
    points.clear();
    weights.clear();
    std::fill(kernel_.begin(), kernel_.end(), 0.0);
  }

  void add_to(const PsiPosteriorGradients& total) const {
    for (size_t i = 0; i < kernel_.size(); ++i) total.kernel[i] += kernel_[i];
    add_transposed(points, total.inducing);
    add_transposed(weights, total.weights);
  }

  const Table points, weights;

 private:
  void add_transposed(const Table& table, double* by_point) const {
    for (Index m = 0; m < gp_.points; ++m)
      for (Index line = 0; line < table.count; ++line)
        by_point[m * table.count + line] += lanes(table[line])[m];
  }

  const PsiPosterior& gp_;
  std::vector<double> kernel_;
};

// A block's work concerns one GP. Its covariances with the others reach their points and weights
// too, but not their M × M matrices, so one set of those is enough.
class PosteriorSums {
 public:
  PosteriorSums(const PsiPosterior* gps, const PsiMomentsCall& call,
                const PsiMomentsGradients& arrays, Workspace& workspace)
      : gps_(gps), totals_(arrays.posteriors) {
    Index most = 0;
    for (Index g = 0; totals_ && g < call.gps; ++g) {
      by_gp_.emplace_back(gps[g], call.columns, workspace);
      most = std::max(most, lines(gps[g]) * vectors_for(gps[g]));
    }
    matrices_ = workspace.table(1, most).data;
  }

  // Returns null if that GP's gradients are not wanted.
  PointSums* of(Index g) { return totals_ && totals_[g].kernel ? &by_gp_[g] : nullptr; }

  // These belong to the block's own GP. With no factor, the reductions are the inverses.
  Table inverse(Index k) const { return matrix(k); }
  Table factor() const { return matrix(gps_[own_].matrices); }
  Table reduction(Index k) const {
    return matrix(gps_[own_].factor ? gps_[own_].matrices + 1 + k : k);
  }

  void begin(Index own) {
    own_ = own;
    for (PointSums& each : by_gp_) each.clear();
    if (of(own)) Table{matrices_, lines(gps_[own]), vectors_for(gps_[own])}.clear();
  }

  void commit() {
    for (size_t g = 0; g < by_gp_.size(); ++g)
      if (of(g)) by_gp_[g].add_to(totals_[g]);
    if (!of(own_)) return;
    const PsiPosterior& gp = gps_[own_];
    const PsiPosteriorGradients& total = totals_[own_];
    if (gp.factor) add_matrix(factor(), true, total.factor);
    for (Index k = 0, at = 0; k < gp.matrices; ++k, at += gp.points * gp.points) {
      add_matrix(inverse(k), false, total.inverses + at);
      if (gp.factor && gp.reductions) add_matrix(reduction(k), false, total.reductions + at);
    }
  }

 private:
  static Index lines(const PsiPosterior& gp) {
    return gp.points * (gp.matrices + (gp.factor ? 1 + (gp.reductions ? gp.matrices : 0) : 0));
  }

  Table matrix(Index index) const {
    const Index points = gps_[own_].points, vectors = vectors_for(gps_[own_]);
    return {matrices_ + index * points * vectors, points, vectors};
  }

  static void add_matrix(const Table& table, bool is_lower, double* total) {
    for (Index m = 0; m < table.count; ++m, total += table.count) {
      const double* line = lanes(table[m]);
      const Index end = is_lower ? m + 1 : table.count;
      Index n = 0;
      for (; n + kLanes <= end; n += kLanes)
        store_unaligned(total + n, load_unaligned(total + n) + load_unaligned(line + n));
      for (; n < end; ++n) total[n] += line[n];
    }
  }

  const PsiPosterior* gps_;
  const PsiPosteriorGradients* totals_;
  std::vector<PointSums> by_gp_;
  Vec* matrices_;
  Index own_ = 0;
};

}  // namespace psi
