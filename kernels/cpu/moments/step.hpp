// The small algebra around the moments, which would cost a call of few rows more in NumPy than the
// moments themselves. psistats/prediction/steps.py says which Python functions each part mirrors.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "api.h"
#include "moments/square.hpp"

namespace psi {

class Step {
 public:
  Step(const PsiMomentsCall& given, const PsiOutputs& outputs)
      : call(given), out_(outputs), dims_(call.columns), count_(outputs.count) {
    if (!call.is_full) return;
    symmetric_.assign(call.variance, call.variance + call.rows * dims_ * dims_);
    call.variance = symmetric_.data();
    for (Index row = 0; row < call.rows; ++row) symmetrize(&symmetric_[row * dims_ * dims_]);
  }

  // Whether the inputs are plainly valid, and not all certain. Python judges every other case.
  bool accepts() const {
    const double* end = call.variance + call.rows * dims_ * (call.is_full ? dims_ : 1);
    const auto is_finite = [](double x) { return std::isfinite(x); };
    if (!is_close_ || !std::all_of(call.mean, call.mean + call.rows * dims_, is_finite) ||
        !std::all_of(call.variance, end, is_finite) ||
        std::all_of(call.variance, end, [](double x) { return x == 0; }))
      return false;
    for (Index row = 0; row < call.rows; ++row)
      if (!has_cholesky(covariance(row))) return false;
    return true;
  }

  // Turns the moments of f into those of scale f + [x, 1] trend.
  void transform(const PsiMoments& parts) const {
    for (Index row = 0; row < call.rows; ++row)
      for (Index d = 0, at = row * count_; d < count_; ++d, ++at) {
        const double own = scale(d);
        double trend = 0;
        for (Index q = 0; q < dims_; ++q) {
          double& jacobian = parts.jacobian[(row * dims_ + q) * count_ + d];
          jacobian = jacobian * own + slope(q, d);
          trend += call.mean[row * dims_ + q] * slope(q, d);
        }
        parts.mean[at] = parts.mean[at] * own + (trend + slope(dims_, d));
        for (Index e = 0; e < (parts.between ? count_ : 0); ++e)
          parts.nonlinear[at * count_ + e] *= own * scale(e);
        if (!parts.between) parts.nonlinear[at] *= own * own;
        for (double* variance : {parts.expected_variance, parts.prior_variance, parts.error})
          variance[at] *= own * own;
      }
  }

  bool is_sure(const PsiMoments& parts, double margin) const {
    for (Index at = 0; at < call.rows * count_; ++at)
      if (!(parts.error[at] * margin < parts.expected_variance[at])) return false;
    return true;
  }

  void add_up(const PsiMoments& parts, const PsiPrediction& result) const {
    std::copy_n(parts.mean, call.rows * count_, result.mean);
    for (Index row = 0; row < call.rows; ++row) {
      const Square input = covariance(row);
      const double* jacobian = parts.jacobian + row * dims_ * count_;
      double* cross = result.cross + row * dims_ * count_;
      for (Index q = 0; q < dims_; ++q)
        for (Index d = 0; d < count_; ++d)
          cross[q * count_ + d] =
              sum([&](Index r) { return input(q, r) * jacobian[r * count_ + d]; });
      const auto linear = [&](Index d, Index e) {
        return sum([&](Index q) { return jacobian[q * count_ + d] * cross[q * count_ + e]; });
      };
      for (Index d = 0, at = row * count_; d < count_; ++d, ++at) {
        const double own = linear(d, d) + parts.nonlinear[parts.between ? at * count_ + d : at];
        result.variance[at] =
            std::max(own + parts.expected_variance[at], 0.0) + (out_.noise ? out_.noise[d] : 0);
        if (!parts.between) continue;
        double* square = result.covariance + row * count_ * count_;
        square[d * count_ + d] = result.variance[at];
        for (Index e = 0; e < d; ++e)
          square[d * count_ + e] = square[e * count_ + d] =
              (linear(d, e) + linear(e, d)) / 2 + parts.nonlinear[at * count_ + e];
      }
    }
  }

  // Turns the gradients for a prediction into those for f. The trend also reaches the inputs
  // directly, and that gradient is written to `dmean` and `dvariance`.
  void spread(const PsiPrediction& given, const PsiPrediction& of_f, double* dmean,
              double* dvariance) const {
    const auto entry = [](const double* array, Index at) { return array ? array[at] : 0.0; };
    for (Index row = 0; row < call.rows; ++row) {
      double* mean = of_f.mean + row * count_;
      double* square = of_f.covariance + row * count_ * count_;
      double* cross = of_f.cross + row * dims_ * count_;
      for (Index d = 0, at = row * count_; d < count_; ++d, ++at) {
        mean[d] = entry(given.mean, at);
        for (Index e = 0; e < count_; ++e)
          square[d * count_ + e] = (entry(given.covariance, at * count_ + e) +
                                    entry(given.covariance, (row * count_ + e) * count_ + d)) /
                                   2;
        square[d * count_ + d] += entry(given.variance, at);
      }
      Square dinput(dims_);
      for (Index q = 0; q < dims_; ++q) {
        dmean[row * dims_ + q] = 0;
        for (Index d = 0; d < count_; ++d) {
          const double direct = entry(given.cross, (row * dims_ + q) * count_ + d);
          double moved = 0;
          for (Index e = 0; out_.trend && e < count_; ++e)
            moved += slope(q, e) * square[e * count_ + d];
          for (Index r = 0; r < dims_; ++r) dinput(q, r) += (moved + direct) * slope(r, d);
          dmean[row * dims_ + q] += mean[d] * slope(q, d);
          cross[q * count_ + d] = (direct + 2 * moved) * scale(d);
        }
      }
      for_each_variance(row, [&](Index at, Index q, Index r) {
        dvariance[at] = (dinput(q, r) + dinput(r, q)) / 2;
      });
      for (Index d = 0; d < count_; ++d) {
        mean[d] *= scale(d);
        for (Index e = 0; e < count_; ++e) square[d * count_ + e] *= scale(d) * scale(e);
      }
    }
  }

  // Adds up each GP's gradients for the inputs.
  void collect(const PsiMomentsGradients& by_gp, double* dmean, double* dvariance) const {
    for (Index row = 0; row < call.rows; ++row)
      for (Index g = 0, first = row * call.gps * dims_; g < call.gps; ++g, first += dims_) {
        for (Index q = 0; q < dims_; ++q) dmean[row * dims_ + q] += by_gp.mean[first + q];
        for_each_variance(row, [&](Index at, Index q, Index r) {
          dvariance[at] += by_gp.covariance[(first + q) * dims_ + r];
        });
      }
  }

  PsiMomentsCall call;  // with symmetric covariances

 private:
  // These are _ASYMMETRY and _ROUNDING of psistats/inputs.py.
  static constexpr double kAsymmetry = 0.05, kRounding = 1e-10;

  double scale(Index d) const { return out_.scale ? out_.scale[d] : 1; }
  double slope(Index q, Index d) const { return out_.trend ? out_.trend[q * count_ + d] : 0; }

  template <class Term>
  double sum(Term&& term) const {
    double total = 0;
    for (Index q = 0; q < dims_; ++q) total += term(q);
    return total;
  }

  // Calls use(index, q, r) for each entry that the inputs hold of a row's covariance.
  template <class Use>
  void for_each_variance(Index row, Use&& use) const {
    for (Index q = 0, at = row * dims_; q < dims_; ++q, ++at) {
      if (!call.is_full) use(at, q, q);
      for (Index r = 0; call.is_full && r < dims_; ++r) use(at * dims_ + r, q, r);
    }
  }

  Square covariance(Index row) const {
    Square result(dims_);
    for_each_variance(row, [&](Index at, Index q, Index r) { result(q, r) = call.variance[at]; });
    return result;
  }

  // Values of single precision stay so, as in `symmetric_where_close`.
  void symmetrize(double* square) {
    const bool is_single =
        std::all_of(square, square + dims_ * dims_, [](double x) { return float(x) == x; });
    for (Index q = 0; q < dims_; ++q)
      for (Index r = 0; r < q; ++r) {
        double &lower = square[q * dims_ + r], &upper = square[r * dims_ + q];
        const double allowed =
            kAsymmetry * std::sqrt(square[q * dims_ + q]) * std::sqrt(square[r * dims_ + r]);
        const double middle = (lower + upper) / 2;
        is_close_ = is_close_ && std::fabs(lower - upper) <= allowed;
        lower = upper = is_single ? float(middle) : middle;
      }
  }

  // A dimension with no variance at all passes too.
  bool has_cholesky(Square left) const {
    for (Index q = 0; q < dims_; ++q) left(q, q) *= 1 + kRounding;
    for (Index pivot = 0; pivot < dims_; ++pivot) {
      if (!(left(pivot, pivot) >= 0)) return false;
      for (Index q = pivot + 1; q < dims_; ++q) {
        if (left(q, pivot) == 0) continue;
        const double gain = left(q, pivot) / left(pivot, pivot);
        for (Index r = pivot + 1; r <= q; ++r) left(q, r) -= gain * left(r, pivot);
      }
    }
    return true;
  }

  const PsiOutputs& out_;
  const Index dims_, count_;
  std::vector<double> symmetric_;
  bool is_close_ = true;
};

}  // namespace psi
