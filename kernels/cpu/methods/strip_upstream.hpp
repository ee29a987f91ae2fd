// Reads the upstream gradients for a strip, and computes the gradient for the rows' weights.
#pragma once

#include "layout/block.hpp"
#include "layout/strip.hpp"

namespace psi {

class StripUpstream {
 public:
  StripUpstream(const Geometry& geometry, Workspace& workspace, Index vectors)
      : problem_(geometry.problem) {
    if (!problem_.backward) return;
    of_sums_ = workspace.doubles(problem_.sums * Strip::kCapacity);
    of_rows_ = workspace.by_row(problem_.sums ? 0 : Strip::kCapacity, vectors);
    weighted_ = workspace.by_row(Strip::kCapacity, vectors);
    dweights_ = workspace.by_row(std::max<Index>(problem_.sums, 1) + 1, vectors);
  }

  void load(const Block& block) {
    block_ = block;
    if (problem_.gradients.weights) dweights_.clear();
  }

  // Returns the upstream gradients by sum and pair, with 0 for the padding.
  const double* of_sums(const Strip& strip) const {
    for (Index k = 0; k < problem_.sums; ++k) {
      double line[Strip::kCapacity] = {};
      for (Index j = 0; j < strip.count; ++j)
        line[j] = problem_.upstream_at(k, strip.place[j], strip.mirror[j]);
      std::copy_n(line, Strip::kCapacity, of_sums_ + k * Strip::kCapacity);
    }
    return of_sums_;
  }

  // Returns the upstream gradients by pair and row, multiplied by the rows' weights.
  Table by_row(const Strip& strip, const Table& weights) const {
    const Table weighted = weighted_.part(0, strip.count);
    if (problem_.sums) {
      multiply<false>({of_sums(strip), 1, Strip::kCapacity}, weights, block_.vectors, weighted);
    } else {
      read_rows(strip);
      scale_rows<false>(of_rows_.part(0, strip.count), weights[0], block_.vectors, weighted);
    }
    weighted_.part(strip.count, strip.padded - strip.count).clear();
    return weighted_;
  }

  // Call `by_row` for the same strip first, or `of_sums` if there are sums.
  void add_to_weights(const Strip& strip, const Table& all_values) const {
    const Table values = all_values.part(0, strip.count);
    if (problem_.sums) {
      multiply<true>({of_sums_, Strip::kCapacity, 1}, values, block_.vectors, by_column());
      return;
    }
    sum_products(values, of_rows_, block_.vectors, spare_line());
    for (Index i = 0; i < block_.vectors; ++i) dweights_[0][i] += spare_line()[i];
  }

  // The values left out the factor `height`, which is applied here.
  void end(const Vec* height) const {
    if (!problem_.gradients.weights) return;
    for (Index i = 0; i < block_.vectors; ++i) spare_line()[i] = problem_.scale * height[i];
    block_.scatter_columns<true>(by_column(), spare_line(), problem_.gradients.weights,
                                 by_column().count);
  }

 private:
  Table by_column() const { return dweights_.part(0, dweights_.count - 1); }
  Vec* spare_line() const { return dweights_[dweights_.count - 1]; }

  PSI_NOINLINE void read_rows(const Strip& strip) const {
    if (!problem_.has_mirror())
      return block_.gather_columns(problem_.upstream + strip.first, problem_.slice_size(),
                                   of_rows_.part(0, strip.count));
    for (Index row = 0; row < block_.vectors * kLanes; ++row) {
      const Index slice = block_.first + std::min(row, block_.rows - 1);
      for (Index j = 0; j < strip.count; ++j)
        lanes(of_rows_[j])[row] = problem_.upstream_at(slice, strip.place[j], strip.mirror[j]);
    }
  }

  const Problem& problem_;
  Block block_{};
  double* of_sums_ = nullptr;
  Table of_rows_, weighted_, dweights_;
};

}  // namespace psi
