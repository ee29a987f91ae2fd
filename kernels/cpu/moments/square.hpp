// Small dense Q × Q matrices, for the algebra that is done once for a row and a pair of terms.
#pragma once

#include <cmath>
#include <vector>

#include "parallel/products.hpp"

namespace psi {

class Square {
 public:
  explicit Square(Index order = 0, double diagonal = 0)
      : size(order), step_(round_up(order, kLanes)), entries_(order * step_) {
    for (Index q = 0; diagonal && q < size; ++q) (*this)(q, q) = diagonal;
  }

  double& operator()(Index q, Index r) { return entries_[q * step_ + r]; }
  double operator()(Index q, Index r) const { return entries_[q * step_ + r]; }
  Matrix view() const { return {entries_.data(), step_, 1}; }

  Square transposed() const {
    return filled([&](Index q, Index r) { return (*this)(r, q); });
  }
  // Returns this matrix times a diagonal matrix.
  Square scaled(const double* diagonal) const {
    return filled([&](Index q, Index r) { return (*this)(q, r) * diagonal[r]; });
  }

  Square operator+(const Square& other) const {
    return by_vector([&](Index q, Index r) { return at(q, r) + other.at(q, r); });
  }
  Square operator-(const Square& other) const {
    return by_vector([&](Index q, Index r) { return at(q, r) - other.at(q, r); });
  }
  Square operator*(double factor) const {
    return by_vector([&](Index q, Index r) { return at(q, r) * factor; });
  }
  Square operator*(const Square& other) const {
    return by_vector([&](Index q, Index r) {
      Vec sum{};
      for (Index k = 0; k < size; ++k) sum = fma(splat((*this)(q, k)), other.at(k, r), sum);
      return sum;
    });
  }
  void operator+=(const Square& other) { *this = *this + other; }

  template <class Entry>
  Square filled(Entry&& entry) const {
    Square result(size);
    for (Index q = 0, order = size; q < order; ++q)
      for (Index r = 0; r < order; ++r) result(q, r) = entry(q, r);
    return result;
  }

  Index size;

 private:
  Vec at(Index q, Index r) const { return load_unaligned(&entries_[q * step_ + r]); }

  template <class Entries>
  Square by_vector(Entries&& entries) const {
    Square result(size);
    for (Index q = 0; q < size; ++q)
      for (Index r = 0; r < size; r += kLanes) store_unaligned(&result(q, r), entries(q, r));
    return result;
  }

  Index step_;  // the stride of the lines, which are padded to whole vectors
  std::vector<double> entries_;
};

// An RBF with these precisions, which may be 0, averaged over a Gaussian with this covariance.
struct Widened {
  Widened() = default;
  Widened(const Square& covariance, const double* precisions) {
    const Index size = covariance.size;
    std::vector<double> roots(size);
    for (Index q = 0; q < size; ++q) roots[q] = std::sqrt(precisions[q]);
    Square sum = covariance.filled(
        [&](Index q, Index r) { return roots[q] * covariance(q, r) * roots[r] + (q == r); });
    double determinant = 1;
    for (Index pivot = 0; pivot < size; ++pivot) {  // Gauss-Jordan, in place
      const double inverse = 1 / sum(pivot, pivot);
      determinant *= sum(pivot, pivot);
      sum(pivot, pivot) = 1;
      for (Index r = 0; r < size; ++r) sum(pivot, r) *= inverse;
      for (Index q = 0; q < size; ++q) {
        if (q == pivot) continue;
        const double factor = std::exchange(sum(q, pivot), 0.0);
        for (Index r = 0; r < size; ++r) sum(q, r) -= factor * sum(pivot, r);
      }
    }
    precision = sum.filled([&](Index q, Index r) { return roots[q] * sum(q, r) * roots[r]; });
    log_height = -0.5 * std::log(determinant);
  }

  // Returns the covariance of x, weighted by the RBF.
  Square conditional(const Square& covariance) const {
    return covariance - covariance * precision * covariance;
  }

  Square precision;  // the inverse of covariance + length²
  double log_height = 0;
};

inline double inner_product(const Vec* a, const Vec* b, Index vectors) {
  Vec sum{};
  for (Index i = 0; i < vectors; ++i) sum = fma(a[i], b[i], sum);
  return sum_lanes(sum);
}

inline double total(const Vec* a, Index vectors) {
  Vec sum{};
  for (Index i = 0; i < vectors; ++i) sum += a[i];
  return sum_lanes(sum);
}

inline void add_multiple(double factor, const Vec* a, Index vectors, Vec* out) {
  for (Index i = 0; i < vectors; ++i) out[i] = fma(splat(factor), a[i], out[i]);
}

// Returns a bᵀ. The table `b` must be no wider than `a`.
inline Square inner_products(const Table& a, const Table& b) {
  return Square(a.count).filled(
      [&](Index q, Index r) { return inner_product(a[q], b[r], b.width); });
}

}  // namespace psi
