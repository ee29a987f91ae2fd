// The method for Gaussian rows that all have the same variances. A value is then a product E[n, i]
// E'[n, j] P[i, j], with one factor for each of its two points and one for the pair. So the sum
// over rows is a matrix product: psi2 = (Eᵀ E') ∘ P.
#pragma once

#include "inputs/gaussian.hpp"

namespace psi {

class SharedVariance {
 public:
  using Shape = Geometry;
  static constexpr PsiMethod kMethod = PSI_MATRIX_PRODUCTS;
  static constexpr Index kBlockRows = 256, kMinBlocks = 8;

  static bool applies(const Geometry& geometry) {
    const Problem& problem = geometry.problem;
    if (problem.form != PSI_GAUSSIAN || !problem.has_left() || !problem.sums) return false;
    for (Index row = 0; row < problem.rows; ++row)
      for (const Dimension& dimension : geometry.dimensions)
        if (problem.variance[row * problem.columns + dimension.column] !=
            problem.variance[dimension.column])
          return false;
    return true;
  }

  SharedVariance(const Geometry& geometry, Workspace& workspace)
      : geometry_(geometry),
        problem_(geometry.problem),
        width_(round_up(geometry.points[kRight], std::max(kGroup, kLanes))),
        size_(geometry.points[kLeft] * width_),
        widths_(geometry, workspace, 1),
        pair_factors_(workspace.doubles(size_)),
        products_(workspace.doubles(problem_.sums * size_)),
        upstream_(workspace.doubles(problem_.backward * problem_.sums * size_)),
        right_points_(workspace.table(geometry.dims, width_ / kLanes)),
        by_right_(workspace.table(problem_.backward * (geometry.dims + 1), width_ / kLanes)),
        gap_gradients_(workspace.doubles(problem_.backward * StoredGradients::size(geometry))) {}

  double cost() const {
    const double dims = geometry_.dims, sums = problem_.sums, pairs = geometry_.pairs;
    const double by_point = 16 * dims + 60 + 12 * sums, by_pair = dims + 3 + 7 * sums;
    return problem_.rows * (pairs * by_pair + geometry_.lines * by_point) +
           pairs * (24 * dims + 250 * sums);
  }

  Index partial_size() const { return problem_.sums * size_ + StoredGradients::size(geometry_); }

  template <class Sweep>
  void run(Sweep&& sweep) {
    prepare();
    sweep(
        problem_.rows,
        [](Worker& worker, const Block& block, double* partial) { worker.run(block, partial); },
        [&](double* partial) { add_partial(partial); });
    if (problem_.forward) add_values();
    if (problem_.backward && needs_products()) add_gap_gradients();
  }

  class Worker : Gaussian {
   public:
    Worker(const SharedVariance& method, Workspace& workspace, Index vectors)
        : Gaussian(method.geometry_, workspace, vectors),
          method_(method),
          strip_(geometry_, workspace),
          row_weights_(workspace.by_row(problem_.sums, vectors)),
          scratch_(workspace.by_row(std::max(geometry_.points[kLeft], geometry_.points[kRight]) + 1,
                                    vectors)),
          shared_(geometry_, workspace) {}

    void run(const Block& block, double* partial) {
      load(block, true);
      block.gather_weights(problem_, row_weights_);
      if (problem_.backward) begin_backward();
      for (Index k = 0; k < problem_.sums && !geometry_.cancelled(); ++k) {
        if (method_.needs_products()) multiply_sides(k, partial + k * method_.size_);
        if (problem_.backward) sum_for_points(k);
        if (method_.visits_pairs()) sum_gaps_for_rows(k);
      }
      if (!problem_.backward) return;
      shared_.clear();
      end_backward(shared_);
      shared_.store(partial + problem_.sums * method_.size_);
    }

   private:
    static constexpr Index kLinesAtOnce = 16 * kTileLines;  // between checks of the cancel flag

    Table factors(Side side) const { return exponents_[side].part(0, geometry_.points[side]); }

    Table weighted_left(Index k) const {
      if (!problem_.weights && block_.rows == block_.vectors * kLanes) return factors(kLeft);
      scale_rows<false>(factors(kLeft), row_weights_[k], block_.vectors, scratch_);
      return scratch_.part(0, geometry_.points[kLeft]);
    }

    void multiply_sides(Index k, double* out) const {
      [[maybe_unused]] const FlushSubnormals flush;
      const Table left = weighted_left(k), right = factors(kRight);
      for (Index first = 0; first < left.count && !geometry_.cancelled(); first += kLinesAtOnce) {
        const Index start = geometry_.first_right(first);
        inner_products(left.part(first, std::min(kLinesAtOnce, left.count - first)),
                       right.part(start, right.count - start), block_.vectors, geometry_.symmetric,
                       out + first * method_.width_ + start, method_.width_);
      }
    }

    // Adds each pair's value, times its upstream gradient, to the sums of its two points.
    void sum_for_points(Index k) const {
      geometry_.for_each_side([&](Side side) {
        const Table own = factors(side), partners = scratch_.part(0, own.count);
        multiply_upstream(k, side, partners);
        for (Index m = 0; m < own.count; ++m)
          for (Index i = 0; i < block_.vectors; ++i)
            point_sums_[side][m][i] =
                fma(partners[m][i] * own[m][i], row_weights_[k][i], point_sums_[side][m][i]);
        if (side == kLeft || !problem_.gradients.weights) return;
        Vec* totals = scratch_[own.count];
        sum_products(partners, own, block_.vectors, totals);
        const double scale = problem_.scale * (geometry_.symmetric ? 0.5 : 1);
        for (Index i = 0; i < block_.vectors; ++i)
          block_.scatter_add(i, totals[i] * scale * height()[i], problem_.gradients.weights, k,
                             problem_.sums);
      });
    }

    void multiply_upstream(Index k, Side side, const Table& out) const {
      [[maybe_unused]] const FlushSubnormals flush;
      Matrix matrix{method_.upstream_ + k * method_.size_, method_.width_, 1};
      if (side == kRight && !geometry_.symmetric) matrix = matrix.transposed();
      for (Index first = 0; first < out.count && !geometry_.cancelled(); first += kLinesAtOnce) {
        multiply<false>(matrix, factors(other(side)), block_.vectors,
                        out.part(first, std::min(kLinesAtOnce, out.count - first)));
        matrix.data += kLinesAtOnce * matrix.line_step;
      }
    }

    // Only the gradient for each row's own variance needs this visit to every pair.
    PSI_NOINLINE void sum_gaps_for_rows(Index k) {
      [[maybe_unused]] const FlushSubnormals flush;
      const Table left = weighted_left(k), right = factors(kRight), weights = pair_weights_;
      const double* upstream = method_.upstream_ + k * method_.size_;
      const Index vectors = block_.vectors;
      for (strip_.rewind(); !geometry_.cancelled() && strip_.advance();) {
        for (Index j = 0; j < strip_.count; ++j) {
          const Index a = strip_.point[kLeft][j], b = strip_.point[kRight][j];
          const double gradient = upstream[a * method_.width_ + b];
          for (Index group = 0; group < vectors; group += kGroup) {
            PSI_UNROLL for (int i = 0; i < kGroup; ++i) weights[j][group + i] =
                gradient * left[a][group + i] * right[b][group + i];
          }
        }
        sum_squared_gaps(strip_);
      }
    }

    const SharedVariance& method_;
    Strip strip_;
    Table row_weights_, scratch_;
    SharedGradients shared_;
  };

 private:
  // Returns whether this pass needs the matrix product Eᵀ E'.
  bool needs_products() const {
    return problem_.forward || problem_.wants_points() || problem_.wants_lengths() ||
           (problem_.gradients.variance && !visits_pairs());
  }

  bool visits_pairs() const { return problem_.gradients.variance && !problem_.pools_variance; }

  double blur(Index q) const { return widths_.blur[q][0][0]; }

  // Returns the gaps from one left point to a vector of right points.
  Vec gap(Index left, Index q, Index j) const {
    const Vec difference = geometry_.coordinate(kLeft, left, q) - right_points_[q][j];
    return clamp(difference * geometry_.dimensions[q].gap_scale, kFar);
  }

  void prepare() {
    widths_.load(geometry_, {0, 1, 1});
    geometry_.lay_along_lanes(kRight, right_points_);
    for (Index q = 0; q < geometry_.dims; ++q) height_ *= widths_.height[q][0][0];
    std::fill_n(products_, problem_.sums * size_, 0.0);
    for (Index left = 0; left < geometry_.points[kLeft] && !geometry_.cancelled(); ++left) {
      double* factors = pair_factors_ + left * width_;
      for (Index j = 0; j < right_points_.width; ++j) {
        Vec exponent[1] = {};
        for (Index q = 0; q < geometry_.dims; ++q)
          exponent[0] = fma(kHalfLog2e * blur(q) * gap(left, q, j), gap(left, q, j), exponent[0]);
        exp2(exponent);
        store_unaligned(factors + j * kLanes, exponent[0]);
      }
      for (Index k = 0; problem_.backward && k < problem_.sums; ++k) {
        double* line = upstream_ + k * size_ + left * width_;
        for (Index right = 0; right < geometry_.points[kRight]; ++right)
          line[right] = factors[right] * problem_.upstream_at(k, problem_.place(left, right),
                                                              problem_.mirror(left, right));
        if (geometry_.symmetric) line[left] *= 2;  // that pair holds the point twice
      }
    }
  }

  void add_partial(double* partial) const {
    if (problem_.backward)
      StoredGradients{geometry_, partial + problem_.sums * size_}.add_to_results();
    for (Index k = 0; needs_products() && k < problem_.sums; ++k)
      for (Index left = 0; left < geometry_.points[kLeft] && !geometry_.cancelled(); ++left) {
        const Index line = k * size_ + left * width_;
        for (Index right = geometry_.first_right(left); right < geometry_.points[kRight]; ++right)
          products_[line + right] += partial[line + right];
      }
  }

  void add_values() const {
    for (Index k = 0; k < problem_.sums; ++k)
      for (Index left = 0; left < geometry_.points[kLeft] && !geometry_.cancelled(); ++left)
        for (Index right = geometry_.first_right(left); right < geometry_.points[kRight]; ++right) {
          const Index pair = left * width_ + right;
          problem_.add_value(
              k, left, right,
              products_[k * size_ + pair] * pair_factors_[pair] * (problem_.scale * height_));
        }
  }

  // Adds the gradients that pass through P to those for the points, lengthscales and variance.
  void add_gap_gradients() const {
    const Index dims = geometry_.dims;
    const StoredGradients gradients{geometry_, gap_gradients_};
    gradients.clear();
    by_right_.clear();
    Vec* weights = by_right_[dims];
    for (Index left = 0; left < geometry_.points[kLeft] && !geometry_.cancelled(); ++left) {
      std::fill_n(weights, by_right_.width, Vec{});
      for (Index line = left * width_; line < problem_.sums * size_; line += size_)
        for (Index right = geometry_.first_right(left); right < geometry_.points[kRight]; ++right)
          lanes(weights)[right] += upstream_[line + right] * products_[line + right];
      for (Index q = 0; q < dims; ++q) {
        const Dimension& dimension = geometry_.dimensions[q];
        const double to_dz = height_ * dimension.gap_scale * blur(q);
        Vec gap_sum{}, squares{};
        for (Index j = geometry_.first_right(left) / kLanes; j < by_right_.width; ++j) {
          const Vec weighted = weights[j] * gap(left, q, j);
          gap_sum += weighted;
          squares = fma(weighted, gap(left, q, j), squares);
          by_right_[q][j] = fma(weighted, splat(to_dz), by_right_[q][j]);
        }
        gradients.inducing(kLeft, left, q) -= sum_lanes(gap_sum) * to_dz;
        if (visits_pairs()) continue;  // the rows have counted their squared gaps
        const double height_sq = widths_.height[q][0][0] * widths_.height[q][0][0];
        const double inverse = widths_.inverse[q][0][0];
        if (double* of_first_row = problem_.gradients.variance)
          of_first_row[dimension.column] -=
              0.5 * problem_.scale * height_sq * sum_lanes(squares) * (height_ * inverse) * inverse;
        for (const Side side : {kLeft, kRight})
          gradients.log_length(side, q) +=
              height_ * (dimension.share(other(side)) + dimension.share(side) * height_sq) *
              (blur(q) * sum_lanes(squares));
      }
    }
    for (Index right = 0; right < geometry_.points[kRight]; ++right)
      for (Index q = 0; q < dims; ++q)
        gradients.inducing(kRight, right, q) += lanes(by_right_[q])[right];
    gradients.add_to_results();
  }

  const Geometry& geometry_;
  const Problem& problem_;
  const Index width_, size_;  // of the matrices below, whose lines are padded
  Widths widths_;             // of the first row, which equal those of all rows
  double height_ = 1;
  double* pair_factors_;
  double* products_;  // for each sum
  double* upstream_;  // for each sum, times the pair factors
  Table right_points_, by_right_;
  double* gap_gradients_;
};

}  // namespace psi
