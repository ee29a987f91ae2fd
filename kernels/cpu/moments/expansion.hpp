// Expands one GP's k(x, Z) about a Gaussian input: k = psi1 + J (x - mean) + a remainder. The
// features are psi1 and J. The points lie along the lanes. docs/maths.rst derives the formulas.
#pragma once

#include "api.h"
#include "moments/square.hpp"
#include "parallel/exp.hpp"

namespace psi {

// One RBF of a kernel at one row. `value` is psi1, and `tilt` is d log(psi1) / d mean.
struct Term {
  const double* precisions;
  Widened widened;
  Vec* value;
  Table tilt;  // by dimension
};

// The width of a table that has a GP's points along the lanes.
inline Index vectors_for(const PsiPosterior& gp) {
  return round_up(divide_up(gp.points, kLanes), kGroup);
}

class Expansion {
 public:
  Expansion(const PsiPosterior& posterior, Index columns, Workspace& workspace)
      : gp(posterior),
        dims(columns),
        vectors(vectors_for(gp)),
        points(workspace.table(dims, vectors)),
        weights(workspace.table(gp.outputs, vectors)),
        features(workspace.table(1 + dims, vectors)),
        offsets(workspace.table(dims, vectors)),
        whitened_(workspace.table(gp.points, divide_up(1 + dims, kLanes))),
        reduced_(workspace.table(gp.points, whitened_.width)),
        gram_(workspace.table(1 + dims, whitened_.width)) {
    lay_out(gp.inducing, points);
    lay_out(gp.weights, weights);
    for (Index t = 0; t < gp.terms; ++t)
      terms.push_back({gp.precisions + t * dims,
                       {},
                       workspace.table(1, vectors).data,
                       workspace.table(dims, vectors)});
  }

  // Larger variances would lose digits, because this method expands squares.
  bool applies(const Square& covariance) const {
    constexpr double kMaxRatio = 30;  // variance over lengthscale²
    for (Index at = 0; at < gp.terms * dims; ++at)
      if (!(covariance(at % dims, at % dims) * gp.precisions[at] <= kMaxRatio)) return false;
    return true;
  }

  void load(const double* mean, const Square& covariance) {
    std::fill_n(features[0], vectors, splat(gp.bias));
    for (Index q = 0; q < dims; ++q)
      for (Index j = 0; j < vectors; ++j) {
        offsets[q][j] = points[q][j] - mean[q];
        features[1 + q][j] = gp.linear[q] * points[q][j];
        features[0][j] += features[1 + q][j] * mean[q];
      }
    for (Index t = 0; t < gp.terms; ++t) {
      Term& term = terms[t];
      term.widened = Widened(covariance, term.precisions);
      evaluate(term, gp.scales[t]);
      for (Index j = 0; j < vectors; ++j) features[0][j] += term.value[j];
      scale_rows<true>(term.tilt, term.value, vectors, features.part(1, dims));
    }
  }

  // Computes factor⁻¹ features, with the features along the lanes. Call this before `gram`.
  PSI_NOINLINE void whiten() const {
    const Table x = whitened_;
    x.clear();
    for (Index f = 0; f < features.count; ++f)
      for (Index m = 0; m < gp.points; ++m) lanes(x[m])[f] = lanes(features[f])[m];
    for (Index i = 0; gp.factor && i < x.width; ++i) {
      in_chunks<8>(0, gp.points, [&](auto width, Index first) PSI_INLINED {
        constexpr int kWidth = decltype(width)::value;
        Vec known[kWidth] = {};
        add_lines(gp.factor, first, first, i, known);
        const double* corner = gp.factor + first * gp.points + first;
        PSI_UNROLL for (int r = 0; r < kWidth; ++r) {
          const Vec solved = (x[first + r][i] - known[r]) * (1 / corner[r * gp.points + r]);
          x[first + r][i] = solved;
          PSI_UNROLL for (int later = r + 1; later < kWidth; ++later) known[later] =
              fma(splat(corner[later * gp.points + r]), solved, known[later]);
        }
      });
    }
  }

  // Returns featuresᵀ inverses[k] features, by way of the factor. Entry (0, 0) belongs to psi1.
  const Table& gram(Index k) {
    const Table& product = times_reduction(k);
    for (Index i = 0; i < gram_.width; ++i) {
      in_chunks<8>(0, gram_.count, [&](auto width, Index first) PSI_INLINED {
        constexpr int kWidth = decltype(width)::value;
        Vec sums[kWidth] = {};
        for (Index m = 0; m < gp.points; ++m) {
          PSI_UNROLL for (int f = 0; f < kWidth; ++f) sums[f] =
              fma(splat(lanes(whitened_[m])[first + f]), product[m][i], sums[f]);
        }
        PSI_UNROLL for (int f = 0; f < kWidth; ++f) gram_[first + f][i] = sums[f];
      });
    }
    return gram_;
  }

  // Writes inverses[k] features, in the layout of `features`. Call `gram(k)` first.
  void solve(const Table& out) const {
    const Table x = reduced_;
    if (!gp.reductions) std::copy_n(whitened_.data, gp.points * x.width, x.data);
    for (Index m = gp.points - 1; gp.factor && m >= 0; --m) {
      const double* line = gp.factor + m * gp.points;
      for (Index i = 0; i < x.width; ++i) {
        const Vec solved = x[m][i] /= line[m];
        for (Index before = 0; before < m; ++before)
          x[before][i] = fma(splat(-line[before]), solved, x[before][i]);
      }
    }
    by_feature(x, out);
  }

  // Writes factor⁻¹ features, in the layout of `features`. Call `whiten` first.
  void whitened(const Table& out) const { by_feature(whitened_, out); }

  // Returns vector j of line m of inverses[k]. Its padding is finite.
  PSI_INLINE Vec inverse(Index k, Index m, Index j) const {
    const Index first = (k * gp.points + m) * gp.points + j * kLanes;
    const Index left = gp.matrices * gp.points * gp.points - first;
    if (left >= kLanes) return load_unaligned(gp.inverses + first);
    Vec last{};
    for (Index lane = 0; lane < left; ++lane) last[lane] = gp.inverses[first + lane];
    return last;
  }

  const PsiPosterior& gp;
  const Index dims, vectors;
  const Table points, weights;  // by dimension and by output, with 0 for padding
  const Table features;         // psi1, then its gradient for the mean
  const Table offsets;          // the points less the mean
  std::vector<Term> terms;

 private:
  void by_feature(const Table& by_point, const Table& out) const {
    out.clear();
    for (Index m = 0; m < gp.points; ++m)
      for (Index f = 0; f < out.count; ++f) lanes(out[f])[m] = lanes(by_point[m])[f];
  }

  void lay_out(const double* by_point, const Table& target) const {
    target.clear();
    for (Index m = 0; m < gp.points; ++m)
      for (Index line = 0; line < target.count; ++line)
        lanes(target[line])[m] = by_point[m * target.count + line];
  }

  void evaluate(Term& term, double scale) const {
    constexpr double kMinLog = -340;  // so that the product of two values stays in range
    multiply<false>(term.widened.precision.view(), offsets, vectors, term.tilt);
    sum_products(term.tilt, offsets, vectors, term.value);
    Vec index;
    for (int lane = 0; lane < kLanes; ++lane) index[lane] = lane;
    for (Index j = 0; j < vectors; ++j, index += kLanes) {
      const Vec logarithm = term.widened.log_height - 0.5 * term.value[j];
      const auto is_kept = (logarithm > kMinLog) & (index < double(gp.points));
      Vec power[] = {logarithm * (-2 * kHalfLog2e)};
      exp2(power);
      term.value[j] = is_kept ? scale * power[0] : Vec{};
      for (Index q = 0; q < dims; ++q) term.tilt[q][j] = is_kept ? term.tilt[q][j] : Vec{};
    }
  }

  // sums[r] += line first + r of an (M, M) matrix, up to `end`, times vector i of `whitened_`.
  template <int kLines>
  PSI_INLINE void add_lines(const double* matrix, Index first, Index end, Index i,
                            Vec (&sums)[kLines]) const {
    const Table x = whitened_;
    const Index step = gp.points;
    matrix += first * step;
    for (Index m = 0; m < end; ++m) {
      PSI_UNROLL for (int r = 0; r < kLines; ++r) sums[r] =
          fma(splat(matrix[r * step + m]), x[m][i], sums[r]);
    }
  }

  const Table& times_reduction(Index k) const {
    for (Index i = 0; gp.reductions && i < reduced_.width; ++i) {
      in_chunks<8>(0, gp.points, [&](auto width, Index first) PSI_INLINED {
        constexpr int kWidth = decltype(width)::value;
        Vec sums[kWidth] = {};
        add_lines(gp.reductions + k * gp.points * gp.points, first, gp.points, i, sums);
        PSI_UNROLL for (int r = 0; r < kWidth; ++r) reduced_[first + r][i] = sums[r];
      });
    }
    return gp.reductions ? reduced_ : whitened_;
  }

  const Table whitened_, reduced_;  // by point
  const Table gram_;
};

}  // namespace psi
