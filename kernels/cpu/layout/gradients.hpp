// The gradients that all rows share: for the inducing points, the log lengthscales and the scale.
#pragma once

#include "layout/geometry.hpp"

namespace psi {

// One finished block's part of these gradients, not yet multiplied by the problem's scale.
struct StoredGradients {
  static Index size(const Geometry& geometry) { return (geometry.lines + 2) * geometry.dims + 1; }

  double& inducing(Side side, Index m, Index q) const {
    return data[geometry.line(side, m) * geometry.dims + q];
  }
  double& log_length(Side side, Index q) const {
    return data[(geometry.lines + side) * geometry.dims + q];
  }
  double& objective() const { return data[size(geometry) - 1]; }

  void clear() const { std::fill_n(data, size(geometry), 0.0); }

  void add_to_results() const {
    const Problem& problem = geometry.problem;
    const auto& to = problem.gradients.sides;
    const auto add_line = [&](double* target, Index line, const double* gradient) {
      for (Index q = 0; target && q < geometry.dims; ++q)
        target[line * problem.columns + geometry.dimensions[q].column] +=
            problem.scale * gradient[q];
    };
    geometry.for_each_side([&](Side side) {
      for (Index m = 0; m < geometry.points[side]; ++m)
        add_line(to[side].inducing, m, &inducing(side, m, 0));
    });
    for (const Side side : {kLeft, kRight}) {
      add_line(to[side].log_lengths, problem.term[side], &log_length(side, 0));
      if (double* scales = to[side].scales)
        scales[problem.term[side]] += objective() * problem.side_scale[other(side)];
    }
  }

  const Geometry& geometry;
  double* data;
};

// The running sums of a block, which keep one partial sum in each lane.
struct SharedGradients {
  SharedGradients(const Geometry& geometry, Workspace& workspace)
      : inducing(workspace.table(geometry.problem.backward * geometry.lines, geometry.dims)),
        log_length(workspace.table(geometry.problem.backward * 2, geometry.dims)) {}

  void clear() {
    inducing.clear();
    log_length.clear();
    total = Vec{};
  }

  // Sums the lanes, and writes the results in the layout of StoredGradients.
  void store(double* partial) const {
    for (const Table& table : {inducing, log_length}) {
      const Index size = table.count * table.width;
      Index i = 0;
      for (; i + 4 <= size; i += 4) sum_lanes_of_four(table.data + i, partial + i);
      for (; i < size; ++i) partial[i] = sum_lanes(table.data[i]);
      partial += size;
    }
    *partial = sum_lanes(total);
  }

  Table inducing;    // by Geometry::line and dimension
  Table log_length;  // by side and dimension
  Vec total{};       // the objective at unit scale
};

}  // namespace psi
