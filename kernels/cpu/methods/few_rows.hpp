// The method for too few Gaussian rows to fill a block. The right points lie along the lanes.
#pragma once

#include "inputs/diagonal.hpp"
#include "parallel/exp.hpp"

namespace psi {

class FewRows {
 public:
  static bool applies(const Problem& problem) {
    return problem.form == PSI_GAUSSIAN && problem.rows <= kLanes && !problem.block_rows &&
           !problem.method && !problem.is_covariance;
  }

  FewRows(const Geometry& geometry, Workspace& workspace)
      : geometry_(geometry),
        problem_(geometry.problem),
        block_{0, problem_.rows, 1},
        widths_(geometry, workspace, 1),
        vectors_(divide_up(geometry.points[kRight], kLanes)),
        right_points_(workspace.table(geometry.dims, vectors_)),
        lines_(workspace.table(3, divide_up(vectors_, kGroup) * kGroup)) {}

  // Adds to the upper triangle alone if the problem is symmetric, as the block passes do.
  void forward() {
    load();
    for (Index row = 0; row < problem_.rows; ++row) {
      compute_right_squares(row);
      for (Index left = 0; left < geometry_.points[kLeft] && !geometry_.cancelled(); ++left) {
        const Index first = geometry_.first_right(left), width = geometry_.points[kRight];
        evaluate(row, left, first / kLanes);
        const double* line = lanes(values());
        for_each_slice(row, [&](Index, Index slice, double weight) {
          double* target = problem_.values + slice + left * width;
          weight *= problem_.scale * height_[row];
          for (Index right = first; right < width; ++right) target[right] += weight * line[right];
          if (problem_.mirrored) target[left] += weight * line[left];
        });
      }
    }
  }

  // The sums that only the backward pass needs. Where they are by row, row n has lane n.
  struct Sums {
    Sums(const Geometry& geometry, Workspace& workspace)
        : shared(geometry, workspace),
          stored{geometry, workspace.doubles(StoredGradients::size(geometry))},
          by_point(geometry, workspace, 1, 1),
          squared_gaps(workspace.table(geometry.dims, 1)),
          by_right(workspace.table(geometry.dims + 1, divide_up(geometry.points[kRight], kLanes))) {
    }

    SharedGradients shared;
    StoredGradients stored;
    SideTables by_point;
    Table squared_gaps;
    Table by_right;  // the gaps' part of dz in each dimension, and then one row's weights
  };

  void backward(Sums& sums) {
    load();
    sums.shared.clear();
    sums.by_point.clear();
    sums.squared_gaps.clear();
    sums.by_right.clear();
    Vec total{};
    for (Index row = 0; row < problem_.rows; ++row) {
      compute_right_squares(row);
      Vec* by_right = sums.by_right[geometry_.dims];
      std::fill_n(by_right, vectors_, Vec{});
      for (Index left = 0; left < geometry_.points[kLeft] && !geometry_.cancelled(); ++left) {
        evaluate(row, left, 0);
        weigh(row, left);
        Vec by_left{};
        for (Index j = 0; j < vectors_; ++j) {
          by_left += weights()[j];
          by_right[j] += weights()[j];
        }
        const double line_total = sum_lanes(by_left);
        sums.by_point[kLeft][left][0][row] += line_total;
        total[row] += line_total;
        if (problem_.has_left()) gaps_vjp(row, left, sums);
      }
      for (Index right = 0; right < geometry_.points[kRight]; ++right)
        sums.by_point[kRight][right][0][row] += lanes(by_right)[right];
    }

    sums.shared.total = total * height_;
    for (Index q = 0; q < geometry_.dims; ++q) {
      for (Index right = 0; right < geometry_.points[kRight]; ++right)
        sums.shared.inducing[right][q][0] += lanes(sums.by_right[q])[right];
      dimension_vjp<1>(geometry_, block_, widths_, q,
                       {&total, sums.squared_gaps[q], &height_, sums.by_point, 1, 0}, sums.shared);
    }
    sums.shared.store(sums.stored.data);
    sums.stored.add_to_results();
  }

 private:
  Vec* right_squares() const { return lines_[0]; }
  Vec* values() const { return lines_[1]; }   // of one left point, without the row's height
  Vec* weights() const { return lines_[2]; }  // the values times their upstream gradients

  void load() {
    widths_.load(geometry_, block_);
    lines_.clear();
    height_ = splat(1);
    for (Index q = 0; q < geometry_.dims; ++q) height_ *= widths_.height[q][0];
    geometry_.lay_along_lanes(kRight, right_points_);
  }

  // Calls visit(column of weights, start of its slice of the result, weight) for one row.
  template <class Visit>
  PSI_INLINE void for_each_slice(Index row, Visit&& visit) const {
    const Index count = std::max<Index>(problem_.sums, 1);
    const Index size = geometry_.points[kLeft] * geometry_.points[kRight];
    for (Index k = 0; k < count; ++k)
      visit(row * count + k, (problem_.sums ? k : row) * size,
            problem_.weights ? problem_.weights[row * count + k] : 1.0);
  }

  template <class Point>
  PSI_INLINE Point residual(Side side, Index row, Index q, Point z) const {
    return (widths_.mean[q][0][row] - z) *
           (widths_.inverse[q][0][row] * geometry_.dimensions[q].root_share[side]);
  }

  PSI_INLINE Vec gap(double left_z, Index q, Index j) const {
    return clamp((left_z - right_points_[q][j]) * geometry_.dimensions[q].gap_scale, kFar);
  }

  void compute_right_squares(Index row) const {
    for (Index j = 0; j < vectors_; ++j) {
      Vec squares{};
      for (Index q = 0; q < geometry_.dims; ++q) {
        const Vec distance = residual(kRight, row, q, right_points_[q][j]);
        squares = fma(distance, distance, squares);
      }
      right_squares()[j] = squares;
    }
  }

  void evaluate(Index row, Index left, Index first_vector) const {
    const double* z = lanes(geometry_.point(kLeft, left));
    const Index dims = problem_.has_left() ? geometry_.dims : 0;
    double left_squares = 0;
    for (Index q = 0; q < dims; ++q) {
      const double distance = residual(kLeft, row, q, z[q]);
      left_squares += distance * distance;
    }
    in_chunks<kGroup>(first_vector, vectors_, [&](auto width, Index first) {
      constexpr int kCount = decltype(width)::value;
      Vec x[kCount];
      PSI_UNROLL for (int j = 0; j < kCount; ++j) x[j] = left_squares + right_squares()[first + j];
      for (Index q = 0; q < dims; ++q) {
        const Vec blur = splat(widths_.blur[q][0][row]);
        PSI_UNROLL for (int j = 0; j < kCount; ++j) {
          const Vec distance = gap(z[q], q, first + j);
          x[j] = fma(blur * distance, distance, x[j]);
        }
      }
      PSI_UNROLL for (int j = 0; j < kCount; ++j) x[j] *= kHalfLog2e;
      exp2(x);
      std::copy_n(x, kCount, values() + first);
    });
  }

  void weigh(Index row, Index left) const {
    const double* upstream = problem_.upstream;
    double* dweights = problem_.gradients.weights;
    const Index width = geometry_.points[kRight];
    const double* value = lanes(values());
    double* line = lanes(weights());
    std::fill_n(line, width, 0.0);
    for_each_slice(row, [&](Index column, Index slice, double weight) {
      const auto add = [&](const double* given, Index stride) {
        for (Index right = 0; right < width; ++right)
          line[right] += weight * given[right * stride] * value[right];
        if (!dweights) return;
        double sum = 0;
        for (Index right = 0; right < width; ++right) sum += given[right * stride] * value[right];
        dweights[column] += sum * problem_.scale * height_[row];
      };
      add(upstream + slice + left * width, 1);
      if (problem_.mirrored) add(upstream + slice + left, width);
    });
  }

  void gaps_vjp(Index row, Index left, Sums& sums) const {
    const double* z = lanes(geometry_.point(kLeft, left));
    for (Index q = 0; q < geometry_.dims; ++q) {
      const double to_dz =
          height_[row] * geometry_.dimensions[q].gap_scale * widths_.blur[q][0][row];
      Vec gap_sum{}, squares{};
      for (Index j = 0; j < vectors_; ++j) {
        const Vec distance = gap(z[q], q, j), weighted = weights()[j] * distance;
        gap_sum += weighted;
        squares = fma(weighted, distance, squares);
        sums.by_right[q][j] = fma(weighted, splat(to_dz), sums.by_right[q][j]);
      }
      sums.shared.inducing[geometry_.line(kLeft, left)][q] -= gap_sum * to_dz;
      sums.squared_gaps[q][0][row] += sum_lanes(squares);
    }
  }

  const Geometry& geometry_;
  const Problem& problem_;
  const Block block_;
  Widths widths_;
  Vec height_{};
  const Index vectors_;  // the number of vectors that the right points fill
  Table right_points_, lines_;
};

}  // namespace psi
