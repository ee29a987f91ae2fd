// Writes a strip's values to the result, either summed over the block's rows or row by row.
#pragma once

#include "layout/block.hpp"
#include "layout/strip.hpp"

namespace psi {

class StripValues {
 public:
  StripValues(const Geometry& geometry, Workspace& workspace, Index vectors)
      : geometry_(geometry),
        problem_(geometry.problem),
        weights_(workspace.by_row(problem_.forward * std::max<Index>(problem_.sums, 1), vectors)) {}

  static Index line_size(const Geometry& geometry) { return round_up(geometry.pairs, kGroup); }
  static Index partial_size(const Geometry& geometry) {
    return geometry.problem.forward * geometry.problem.sums * line_size(geometry);
  }

  // The values leave out the factor `height`, which is applied here.
  void load(const Block& block, const Table& weights, const Vec* height) {
    block_ = block;
    for (Index k = 0; k < weights.count; ++k)
      for (Index i = 0; i < block.vectors; ++i)
        weights_[k][i] = weights[k][i] * (problem_.scale * height[i]);
  }

  void write_results(const Strip& strip, const Table& all_values, double* partial) const {
    const Table values = all_values.part(0, strip.count);
    double* columns = problem_.values + strip.first;
    if (problem_.sums)
      inner_products(weights_, values, block_.vectors, false, partial + strip.first,
                     line_size(geometry_));
    else if (problem_.has_mirror())
      write_mirrored(strip, values);
    else if (problem_.is_only_pair)
      block_.scatter_columns<false>(values, weights_[0], columns, problem_.slice_size());
    else
      block_.scatter_columns<true>(values, weights_[0], columns, problem_.slice_size());
  }

  static void add_partial(const Geometry& geometry, const double* partial) {
    const Problem& problem = geometry.problem;
    const Index width = geometry.points[kRight];
    for (Index k = 0; k < problem.sums; ++k) {
      const double* sums = partial + k * line_size(geometry);
      double* out = problem.values + k * problem.slice_size();
      for (Index left = 0; left < geometry.points[kLeft] && !geometry.cancelled();
           ++left, out += width) {
        if (problem.mirrored) out[left] += sums[left];
        for (Index right = geometry.first_right(left); right < width; ++right)
          out[right] += *sums++;
      }
    }
  }

 private:
  PSI_NOINLINE void write_mirrored(const Strip& strip, const Table& values) const {
    for (Index row = 0; row < block_.rows; ++row) {
      double* slice = problem_.values + (block_.first + row) * problem_.slice_size();
      const double weight = lanes(weights_[0])[row];
      if (problem_.is_only_pair) {
        for (Index j = 0; j < strip.count; ++j)
          slice[strip.place[j]] = slice[strip.mirror[j]] = weight * lanes(values[j])[row];
        continue;
      }
      for (Index j = 0; j < strip.count; ++j) {
        const double copies = problem_.mirrored && strip.place[j] == strip.mirror[j] ? 2 : 1;
        slice[strip.place[j]] += copies * weight * lanes(values[j])[row];
      }
    }
  }

  const Geometry& geometry_;
  const Problem& problem_;
  Block block_{};
  Table weights_;
};

// The partial sums of one block of a pair loop: first its gradients, and then its values.
struct StripPartial {
  const Geometry& geometry;

  Index size() const { return gradients_size() + StripValues::partial_size(geometry); }
  Index gradients_size() const {
    return geometry.problem.backward ? StoredGradients::size(geometry) : 0;
  }

  template <class Worker, class Sweep>
  void run(Sweep&& sweep) const {
    const Problem& problem = geometry.problem;
    sweep(
        problem.rows,
        [&](Worker& worker, const Block& block, double* partial) {
          worker.run(block, partial, partial + gradients_size());
        },
        [&](double* partial) {
          if (problem.backward) StoredGradients{geometry, partial}.add_to_results();
          if (problem.forward) StripValues::add_partial(geometry, partial + gradients_size());
        });
  }
};

}  // namespace psi
