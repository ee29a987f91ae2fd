// Small Q × Q matrices with one input row in each lane.
#pragma once

#include "parallel/products.hpp"

namespace psi {

// A view, whose entries may be changed.
struct LaneMatrix {
  LaneMatrix(Vec* entries, Index order) : data(entries), size(order), line_step(order) {}

  Vec& operator()(Index q, Index r) const { return data[q * line_step + r * column_step]; }

  LaneMatrix transposed() const {
    LaneMatrix view = *this;
    std::swap(view.line_step, view.column_step);
    return view;
  }

  template <class Entry>
  void fill(Entry&& entry) const {
    for (Index q = 0; q < size; ++q)
      for (Index r = 0; r < size; ++r) (*this)(q, r) = entry(q, r);
  }

  void clear() const { std::fill_n(data, size * size, Vec{}); }

  // Calls use(q, entry q of this matrix times x), where x has `step` vectors between its entries.
  template <class Use>
  PSI_INLINE void times(const Vec* x, Index step, Use&& use) const {
    in_chunks<6>(0, size, [&](auto width, Index first) PSI_INLINED {
      constexpr int kLines = decltype(width)::value;
      Vec sums[kLines] = {};
      for (Index r = 0; r < size; ++r) {
        PSI_UNROLL for (int k = 0; k < kLines; ++k) sums[k] =
            fma((*this)(first + k, r), x[r * step], sums[k]);
      }
      PSI_UNROLL for (int k = 0; k < kLines; ++k) use(first + k, sums[k]);
    });
  }

  PSI_NOINLINE void add_product(const LaneMatrix a, const LaneMatrix b, double factor = 1) const {
    for (Index r = 0; r < size; ++r)
      a.times(&b(0, r), b.line_step,
              [&](Index q, Vec sum) PSI_INLINED { (*this)(q, r) += factor * sum; });
  }

  void set_product(const LaneMatrix& a, const LaneMatrix& b) const {
    clear();
    add_product(a, b);
  }

  // Adds x yᵀ, where y has `step` vectors between its entries.
  PSI_INLINE void add_outer(const Vec* x, const Vec* y, Index step) const {
    for (Index r = 0; r < size; ++r)
      for (Index q = 0; q < size; ++q) (*this)(q, r) = fma(x[q], y[r * step], (*this)(q, r));
  }

  Vec* data;
  Index size, line_step, column_step = 1;
};

}  // namespace psi
