// The forward and backward pass over one block of rows, for any input form.
#pragma once

#include "block.hpp"
#include "strip.hpp"

namespace psi {

// What the two passes share. Each thread owns one pass.
template <class Form>
class Pass {
 protected:
  Pass(const Geometry& geometry, Workspace& workspace, Index vectors, bool backward)
      : geometry_(geometry),
        problem_(geometry.problem),
        slice_size_(geometry.points[kLeft] * geometry.points[kRight]),
        form_(geometry, workspace, vectors, backward),
        strip_(geometry, workspace),
        values_(workspace.table(Strip::kCapacity, vectors)),
        weights_(workspace.table(std::max<Index>(problem_.sums, 1), vectors)) {}

  void load(const Block& block) {
    block_ = block;
    form_.load(block);
    for (Index k = 0; k < weights_.count; ++k) {
      if (problem_.weights)
        block.gather(problem_.weights + k, weights_.count, weights_[k]);
      else
        std::fill_n(weights_[k], block.vectors, splat(1));
      std::fill(lanes(weights_[k]) + block.rows, lanes(weights_[k] + block.vectors), 0.0);
    }
    strip_.rewind();
  }

  bool next_strip() { return !geometry_.cancelled() && strip_.advance(); }

  // Where pair j of the strip, and its mirror image, lie in one slice of `out` or `upstream`.
  Index place(Index j) const {
    return strip_.point[kLeft][j] * geometry_.points[kRight] + strip_.point[kRight][j];
  }
  Index mirror(Index j) const {
    if (!problem_.symmetric && !problem_.mirrored) return place(j);
    return strip_.point[kRight][j] * geometry_.points[kRight] + strip_.point[kLeft][j];
  }

  const Geometry& geometry_;
  const Problem& problem_;
  const Index slice_size_;
  Block block_{};
  Form form_;
  Strip strip_;
  Table values_, weights_;
};

template <class Form>
class Forward : Pass<Form> {
  using Base = Pass<Form>;
  using Base::block_, Base::form_, Base::geometry_, Base::problem_, Base::slice_size_, Base::strip_,
      Base::values_, Base::weights_;

 public:
  using Arrays = double*;  // the output

  Forward(const Geometry& geometry, Workspace& workspace, Index vectors)
      : Base(geometry, workspace, vectors, false) {}

  static Index partial_size(const Geometry& geometry) {
    return geometry.problem.sums * geometry.pairs;
  }

  void run(const Block& block, double* out, double* partial) {
    Base::load(block);
    for (Index k = 0; k < weights_.count; ++k)
      for (Index i = 0; i < block.vectors; ++i)
        weights_[k][i] *= problem_.scale * form_.height()[i];
    [[maybe_unused]] const FlushSubnormals flush;
    while (Base::next_strip()) {
      form_.evaluate(strip_, values_);
      if (problem_.sums)
        sum_rows(partial);
      else if (problem_.is_alone)
        write_rows(out);
      else
        add_rows(out);
    }
  }

  // Of a symmetric result only one half of each pair of entries is added, to either triangle.
  static void add_partial(const Geometry& geometry, const double* partial, double* out) {
    const Index width = geometry.points[kRight];
    for (Index k = 0; k < geometry.problem.sums; ++k)
      for (Index left = 0; left < geometry.points[kLeft] && !geometry.cancelled();
           ++left, out += width) {
        if (geometry.problem.mirrored) out[left] += partial[left];
        for (Index right = geometry.first_right(left); right < width; ++right)
          out[right] += *partial++;
      }
  }

 private:
  PSI_NOINLINE void sum_rows(double* partial) const {
    for (Index k = 0; k < problem_.sums; ++k, partial += geometry_.pairs) {
      for (Index j = 0; j < strip_.padded; j += Strip::kStep) {
        Vec sums[Strip::kStep] = {};
        for (Index i = 0; i < block_.vectors; ++i) {
          PSI_UNROLL for (int pair = 0; pair < Strip::kStep; ++pair) sums[pair] =
              fma(values_[j + pair][i], weights_[k][i], sums[pair]);
        }
        PSI_UNROLL for (int pair = 0; pair < Strip::kStep; ++pair) if (j + pair < strip_.count)
            partial[strip_.first + j + pair] = sum_lanes(sums[pair]);
      }
    }
  }

  PSI_NOINLINE void write_rows(double* out) const {
    Index places[Strip::kCapacity], mirrors[Strip::kCapacity];
    for (Index j = 0; j < strip_.count; ++j) {
      places[j] = Base::place(j);
      mirrors[j] = Base::mirror(j);
    }
    for (Index row = 0; row < block_.rows; ++row) {
      double* slice = out + (block_.first + row) * slice_size_;
      const double weight = lanes(weights_[0])[row];
      for (Index j = 0; j < strip_.count; ++j)
        slice[places[j]] = slice[mirrors[j]] = weight * lanes(values_[j])[row];
    }
  }

  PSI_NOINLINE void add_rows(double* out) const {
    Index places[Strip::kCapacity];
    double copies[Strip::kCapacity];
    for (Index j = 0; j < strip_.count; ++j) {
      places[j] = Base::place(j);
      copies[j] = problem_.mirrored && places[j] == Base::mirror(j) ? 2 : 1;
    }
    for (Index row = 0; row < block_.rows; ++row) {
      double* slice = out + (block_.first + row) * slice_size_;
      const double weight = lanes(weights_[0])[row];
      for (Index j = 0; j < strip_.count; ++j)
        slice[places[j]] += copies[j] * weight * lanes(values_[j])[row];
    }
  }
};

template <class Form>
class Backward : Pass<Form> {
  using Base = Pass<Form>;
  using Base::block_, Base::form_, Base::geometry_, Base::problem_, Base::slice_size_, Base::strip_,
      Base::values_, Base::weights_;

 public:
  struct Arrays {
    const double* upstream;
    PsiGradients gradients;
  };

  Backward(const Geometry& geometry, Workspace& workspace, Index vectors)
      : Base(geometry, workspace, vectors, true),
        shared_(geometry, workspace),
        upstream_(workspace.table(Strip::kCapacity, vectors)),
        row_upstream_(workspace.table(problem_.sums ? 0 : Strip::kCapacity, vectors)),
        weight_sums_(workspace.table(weights_.count, vectors)) {}

  static Index partial_size(const Geometry& geometry) { return SharedGradients::size(geometry); }

  void run(const Block& block, const Arrays& arrays, double* partial) {
    const PsiGradients& gradients = arrays.gradients;
    Base::load(block);
    form_.begin_backward(gradients);
    shared_.clear();
    weight_sums_.clear();
    {
      [[maybe_unused]] const FlushSubnormals flush;
      while (Base::next_strip()) {
        if (problem_.sums == 1 && !gradients.weights)
          differentiate_one_sum(arrays.upstream);
        else
          differentiate_by_table(arrays);
      }
    }
    form_.end_backward(shared_, gradients);
    shared_.store(partial);
    if (!gradients.weights) return;
    for (Index k = 0; k < weights_.count; ++k)
      for (Index i = 0; i < block.vectors; ++i)
        block.scatter_add(i, weight_sums_[k][i] * problem_.scale * form_.height()[i],
                          gradients.weights, k, weights_.count);
  }

  static void add_partial(const Geometry& geometry, const double* partial, const Arrays& arrays) {
    SharedGradients::add_stored(geometry, partial, arrays.gradients);
  }

 private:
  // An asymmetric upstream gradient is folded onto the triangle.
  double folded(const double* slice, Index place, Index mirror) const {
    return place == mirror && !problem_.mirrored ? slice[place] : slice[place] + slice[mirror];
  }

  // The usual case, which needs neither the upstream gradients nor the values stored.
  void differentiate_one_sum(const double* upstream) {
    double by_pair[Strip::kCapacity] = {};
    for (Index j = 0; j < strip_.count; ++j)
      by_pair[j] = folded(upstream, Base::place(j), Base::mirror(j));
    const Vec* weights = weights_[0];
    form_.differentiate(
        strip_, [&by_pair, weights](Index j, Index i, Vec) { return by_pair[j] * weights[i]; },
        shared_);
  }

  void differentiate_by_table(const Arrays& arrays) {
    if (problem_.sums)
      spread_sums(arrays.upstream);
    else
      read_rows(arrays.upstream);
    for (Index j = strip_.count; j < strip_.padded; ++j)
      std::fill_n(upstream_[j], block_.vectors, Vec{});
    const auto look_up = [values = values_, upstream = upstream_](Index j, Index i, Vec value) {
      values[j][i] = value;
      return upstream[j][i];
    };
    form_.differentiate(strip_, look_up, shared_);
    if (arrays.gradients.weights) pull_weights(arrays.upstream);
  }

  PSI_NOINLINE void spread_sums(const double* upstream) const {
    const Index vectors = block_.vectors;
    for (Index j = 0; j < strip_.count; ++j) {
      const Index place = Base::place(j), mirror = Base::mirror(j);
      Vec* target = upstream_[j];
      for (Index group = 0; group < vectors; group += kGroup) {
        Vec sums[kGroup] = {};
        for (Index k = 0; k < problem_.sums; ++k) {
          const Vec gradient = splat(folded(upstream + k * slice_size_, place, mirror));
          PSI_UNROLL for (int i = 0; i < kGroup; ++i) sums[i] =
              fma(weights_[k][group + i], gradient, sums[i]);
        }
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) target[group + i] = sums[i];
      }
    }
  }

  PSI_NOINLINE void read_rows(const double* upstream) const {
    Index places[Strip::kCapacity], mirrors[Strip::kCapacity];
    for (Index j = 0; j < strip_.count; ++j) {
      places[j] = Base::place(j);
      mirrors[j] = Base::mirror(j);
    }
    for (Index row = 0; row < block_.vectors * kLanes; ++row) {
      const double* slice =
          upstream + (block_.first + std::min(row, block_.rows - 1)) * slice_size_;
      for (Index j = 0; j < strip_.count; ++j)
        lanes(row_upstream_[j])[row] = folded(slice, places[j], mirrors[j]);
    }
    for (Index j = 0; j < strip_.count; ++j)
      for (Index i = 0; i < block_.vectors; ++i)
        upstream_[j][i] = row_upstream_[j][i] * weights_[0][i];
  }

  PSI_NOINLINE void pull_weights(const double* upstream) const {
    for (Index k = 0; k < weights_.count; ++k) {
      double shared_by_rows[Strip::kCapacity] = {};
      for (Index j = 0; problem_.sums && j < strip_.count; ++j)
        shared_by_rows[j] = folded(upstream + k * slice_size_, Base::place(j), Base::mirror(j));
      for (Index group = 0; group < block_.vectors; group += kGroup) {
        Vec sums[kGroup] = {};
        for (Index j = 0; j < strip_.count; ++j) {
          PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
            const Vec gradient =
                problem_.sums ? splat(shared_by_rows[j]) : row_upstream_[j][group + i];
            sums[i] = fma(values_[j][group + i], gradient, sums[i]);
          }
        }
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) weight_sums_[k][group + i] += sums[i];
      }
    }
  }

  SharedGradients shared_;
  Table upstream_, row_upstream_, weight_sums_;
};

}  // namespace psi
