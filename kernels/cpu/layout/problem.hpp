// Splits the expectation of two sums of RBFs into problems, one for each pair of terms.
#pragma once

#include "api.h"
#include "parallel/simd.hpp"

namespace psi {

enum Side { kLeft = 0, kRight = 1 };

inline Side other(Side side) { return side == kLeft ? kRight : kLeft; }

// A pass computes the values, the gradients, or both at once.
struct Request {
  bool forward, backward;
  double* values;
  const double* upstream;
  PsiGradients gradients;
};

// scale * E[k_left(x_n, z_i) k_right(x_n, z_j)] for two unit-variance RBFs.
struct Problem : PsiCall, Request {
  Problem(const PsiCall& call, const Request& request, const PsiExpectation& parent,
          Index left_term, Index right_term)
      : PsiCall(call),
        Request(request),
        sums(parent.sums),
        weights(parent.weights),
        term{left_term, right_term},
        symmetric(parent.symmetric && left_term == right_term),
        mirrored(parent.symmetric && left_term != right_term),
        is_covariance(parent.is_covariance),
        is_only_pair(parent.sides[kLeft].terms <= 1 && parent.sides[kRight].terms == 1) {
    for (const Side side : {kLeft, kRight}) {
      const PsiRbfSum& sum = parent.sides[side];
      points[side] = sum.points;
      inducing[side] = sum.inducing;
      lengths[side] = sum.terms ? sum.lengths + term[side] * columns : nullptr;
      side_scale[side] = sum.terms ? sum.scales[term[side]] : 1;
    }
    scale = side_scale[kLeft] * side_scale[kRight];
  }

  bool has_left() const { return lengths[kLeft]; }  // if not, the left side is the constant 1

  bool wants_points() const {
    return gradients.sides[kLeft].inducing || gradients.sides[kRight].inducing;
  }
  bool wants_only_weights() const {
    const bool wants_scales = gradients.sides[kLeft].scales || gradients.sides[kRight].scales;
    return gradients.weights && !(wants_scales || wants_lengths() || wants_points() ||
                                  gradients.mean || gradients.variance || gradients.probability);
  }
  bool wants_lengths() const {
    return gradients.sides[kLeft].log_lengths || gradients.sides[kRight].log_lengths;
  }

  // A slice is one matrix of the result. Entry (left, right) has a mirror image at (right, left).
  Index slice_size() const { return points[kLeft] * points[kRight]; }
  bool has_mirror() const { return symmetric || mirrored; }
  Index place(Index left, Index right) const { return left * points[kRight] + right; }
  Index mirror(Index left, Index right) const {
    return has_mirror() ? place(right, left) : place(left, right);
  }

  // Returns the upstream gradient for a pair of points, summed over its entry and its mirror image.
  double upstream_at(Index slice, Index place, Index mirror) const {
    const double* entries = upstream + slice * slice_size();
    return place == mirror && !mirrored ? entries[place] : entries[place] + entries[mirror];
  }

  // For a symmetric result this adds to one triangle only; `join_triangles` completes it later.
  void add_value(Index slice, Index left, Index right, double value) const {
    values[slice * slice_size() + place(left, right)] +=
        mirrored && left == right ? 2 * value : value;
  }

  Index sums;
  const double* weights;
  Index term[2], points[2];
  const double *inducing[2], *lengths[2];
  double side_scale[2], scale;
  bool symmetric;      // a term is paired with itself, so one triangle is enough
  bool mirrored;       // two terms of one sum are paired, and stand for both orders
  bool is_covariance;  // E[k_left] E[k_right] is taken away from each row
  bool is_only_pair;   // no other pair of terms adds to the result
};

// Calls visit(problem) for each pair of terms, until one gives another status than PSI_OK.
template <class Visit>
PsiStatus for_each_problem(const PsiCall& call, const Request& request,
                           const PsiExpectation& parent, Visit&& visit) {
  const Index left_terms = parent.sides[kLeft].terms ? parent.sides[kLeft].terms : 1;
  for (Index left = 0; left < left_terms; ++left)
    for (Index right = parent.symmetric ? left : 0; right < parent.sides[kRight].terms; ++right)
      if (const PsiStatus status = visit(Problem(call, request, parent, left, right)))
        return status;
  return PSI_OK;
}

// Every loop that can run long must check this. The results of a cancelled call are discarded.
template <class Call>
bool is_cancelled(const Call& call) {
  return call.cancelled && __atomic_load_n(call.cancelled, __ATOMIC_RELAXED);
}

}  // namespace psi
