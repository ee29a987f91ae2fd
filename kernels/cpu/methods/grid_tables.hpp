// Spreads a block of rows or pairs onto the grid, and gathers from it. Each row or pair is a
// product of one bell along each axis, so both directions are matrix products.
#pragma once

#include <array>

#include "methods/grid_axis.hpp"

namespace psi {

// A grid is a C-ordered array of shape (sums, axis 2, axis 1, axis 0), with axis 0 padded.
struct GridShape {
  static constexpr Index kAxes = 3;

  explicit GridShape(const Geometry& of) : geometry(of) {
    for (Index q = 0; q < geometry.dims; ++q) axes[q] = GridAxis(geometry, q);
  }
  operator const Geometry&() const { return geometry; }

  Index line_size() const { return round_up(axes[0].lines(), kGroup); }
  Index slice_size() const { return axes[1].lines() * line_size(); }
  Index size() const { return geometry.problem.sums * axes[2].lines() * slice_size(); }

  bool is_usable() const {
    return axes[0].nodes && axes[1].nodes && axes[2].nodes && resolves_gradients();
  }

  const Geometry& geometry;
  GridAxis axes[kAxes];

 private:
  // Gradients on the grid are differences of terms as large as the values. So they lose digits
  // where the rows lie far closer to the points than a bell is wide, as at a very long lengthscale.
  bool resolves_gradients() const {
    constexpr Index kSampledRows = 16;
    constexpr double kMinSquare = 0.05 * 0.05, kReachSquared = 9;
    const Problem& problem = geometry.problem;
    Index within_reach = 0, resolved[kAxes] = {};
    for (Index row = 0; row < problem.rows; row += divide_up(problem.rows, kSampledRows)) {
      for (Index m = 0; m < std::max(geometry.points[kLeft], geometry.points[kRight]); ++m) {
        double squares[kAxes] = {};
        for (Index q = 0; q < geometry.dims; ++q) {
          const Dimension& dimension = geometry.dimensions[q];
          const Index at = row * problem.columns + dimension.column;
          double residual = 0;
          for (const Side side : {kLeft, kRight}) {
            const double z = geometry.coordinate(side, std::min(m, geometry.points[side] - 1), q);
            residual += dimension.share(side) * (problem.mean[at] - z);
          }
          squares[q] = residual * residual /
                       (dimension.joint_length * dimension.joint_length + problem.variance[at]);
        }
        if (!(squares[0] + squares[1] + squares[2] < kReachSquared)) continue;
        ++within_reach;
        for (Index q = 0; q < geometry.dims; ++q) resolved[q] += squares[q] > kMinSquare;
      }
    }
    return 4 * *std::min_element(resolved, resolved + geometry.dims) > within_reach;
  }
};

class GridTables {
 protected:
  GridTables(const GridShape& shape, Workspace& workspace, Index vectors)
      : shape_(shape),
        geometry_(shape.geometry),
        problem_(geometry_.problem),
        bells_{{{shape.axes[0], workspace, vectors, problem_.backward},
                {shape.axes[1], workspace, vectors, problem_.backward},
                {shape.axes[2], workspace, vectors, problem_.backward}}},
        weights_(workspace.by_row(problem_.sums, vectors)),
        values_(workspace.by_row(problem_.sums, vectors)),
        scratch_(workspace.by_row(shape.axes[1].lines(), vectors)),
        lines_(workspace.by_row(2, vectors)) {}

  // For each sum, writes the total over the block of weight times bells.
  void spread(double* grid) const {
    if (!covers_all()) std::fill_n(grid, shape_.size(), 0.0);
    for_each_slice([&](Index k, Index depth, Index start) {
      weigh_second_axis(k, depth);
      inner_products(scratch(), bells_[0].factors, block_.vectors, false, grid + start,
                     shape_.line_size());
    });
  }

  // Sets `values_` to the inner product of each row or pair with the grid. With `differentiate`, it
  // also computes the gradients of their weighted sum for the bells.
  void gather(const double* grid, bool differentiate) const {
    const Index vectors = block_.vectors;
    Vec* slice_values = lines_[1];
    values_.clear();
    for (const Bells& bells : bells_)
      if (differentiate) bells.dfactors.clear();
    for_each_slice([&](Index k, Index depth, Index start) {
      const Matrix slice{grid + start, shape_.line_size(), 1};
      multiply<false>(slice, bells_[0].factors, vectors, scratch());
      sum_products(scratch(), bells_[1].factors, vectors, slice_values);
      for (Index i = 0; i < vectors; ++i)
        values_[k][i] = fma(slice_values[i], bells_[2].factors[depth][i], values_[k][i]);
      if (!differentiate) return;
      scale_rows<true>(lines_.part(1, 1), weights_[k], vectors, bells_[2].dfactors.part(depth, 1));
      scale_rows<true>(scratch(), slice_weights(k, depth), vectors, bells_[1].dfactors);
      weigh_second_axis(k, depth);
      multiply<true>(slice.transposed(), scratch(), vectors, bells_[0].dfactors);
    });
  }

  bool covers_all() const {
    return std::all_of(bells_.begin(), bells_.end(),
                       [](const Bells& bells) { return bells.nodes == bells.axis.nodes; });
  }

  // Returns the sum over k of weights[k] values[k], for vector i.
  Vec weighted_value(Index i) const {
    Vec total{};
    for (Index k = 0; k < problem_.sums; ++k) total = fma(weights_[k][i], values_[k][i], total);
    return total;
  }

  const GridShape& shape_;
  const Geometry& geometry_;
  const Problem& problem_;
  Block block_{};
  std::array<Bells, GridShape::kAxes> bells_;
  Table weights_, values_;  // by sum

 private:
  template <class Visit>
  void for_each_slice(Visit&& visit) const {
    [[maybe_unused]] const FlushSubnormals flush;
    const Index corner = bells_[1].begin * shape_.line_size() + bells_[0].begin;
    for (Index k = 0; k < problem_.sums; ++k)
      for (Index depth = 0; depth < bells_[2].factors.count && !geometry_.cancelled(); ++depth) {
        const Index slice = k * shape_.axes[2].lines() + bells_[2].begin + depth;
        visit(k, depth, slice * shape_.slice_size() + corner);
      }
  }

  Table scratch() const { return scratch_.part(0, bells_[1].factors.count); }

  const Vec* slice_weights(Index k, Index depth) const {
    scale_rows<false>(weights_.part(k, 1), bells_[2].factors[depth], block_.vectors, lines_);
    return lines_[0];
  }

  void weigh_second_axis(Index k, Index depth) const {
    scale_rows<false>(bells_[1].factors, slice_weights(k, depth), block_.vectors, scratch_);
  }

  Table scratch_, lines_;
};

}  // namespace psi
