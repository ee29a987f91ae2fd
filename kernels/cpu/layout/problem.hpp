// One pair of terms out of an expectation of two sums, which is what a pass computes.
#pragma once

#include "api.h"
#include "parallel/simd.hpp"

namespace psi {

enum Side { kLeft = 0, kRight = 1 };

inline Side other(Side side) { return side == kLeft ? kRight : kLeft; }

// What a pass gives: the values, the gradients, or both at once.
struct Request {
  bool forward, backward;
  double* values;
  const double* upstream;
  PsiGradients gradients;
};

// scale * E[k_left(x_n, z_i) k_right(x_n, z_j)] for two unit-variance RBFs.
struct Problem : PsiCall, Request {
  Problem(const PsiCall& call, const Request& request, const PsiExpectation& whole, Index left_term,
          Index right_term)
      : PsiCall(call),
        Request(request),
        sums(whole.sums),
        weights(whole.weights),
        term{left_term, right_term},
        symmetric(whole.symmetric && left_term == right_term),
        mirrored(whole.symmetric && left_term != right_term),
        is_alone(whole.sides[kLeft].terms <= 1 && whole.sides[kRight].terms == 1) {
    for (const Side side : {kLeft, kRight}) {
      const PsiRbfSum& sum = whole.sides[side];
      points[side] = sum.points;
      inducing[side] = sum.inducing;
      lengths[side] = sum.terms ? sum.lengths + term[side] * columns : nullptr;
      side_scale[side] = sum.terms ? sum.scales[term[side]] : 1;
    }
    scale = side_scale[kLeft] * side_scale[kRight];
  }

  bool has_left() const { return lengths[kLeft]; }  // or else it is the constant 1

  bool wants_points() const {
    return gradients.sides[kLeft].inducing || gradients.sides[kRight].inducing;
  }
  bool wants_lengths() const {
    return gradients.sides[kLeft].log_lengths || gradients.sides[kRight].log_lengths;
  }

  // Where a pair's entry, and its mirror image if the pair stands for that too, lie in a slice.
  Index slice_size() const { return points[kLeft] * points[kRight]; }
  bool has_mirror() const { return symmetric || mirrored; }
  Index place(Index left, Index right) const { return left * points[kRight] + right; }
  Index mirror(Index left, Index right) const {
    return has_mirror() ? place(right, left) : place(left, right);
  }

  // The upstream gradient for a pair, which is that of all the entries that it stands for.
  double folded(Index slice, Index place, Index mirror) const {
    const double* entries = upstream + slice * slice_size();
    return place == mirror && !mirrored ? entries[place] : entries[place] + entries[mirror];
  }

  // Of a symmetric result this adds to one triangle only, and the two are joined at the end.
  void add_value(Index slice, Index left, Index right, double value) const {
    values[slice * slice_size() + place(left, right)] +=
        mirrored && left == right ? 2 * value : value;
  }

  Index sums;
  const double* weights;
  Index term[2], points[2];
  const double *inducing[2], *lengths[2];
  double side_scale[2], scale;
  bool symmetric;  // a term with itself, of which one triangle is enough
  bool mirrored;   // two terms of one sum, which also stand for the same two swapped
  bool is_alone;   // no other pair adds to the result
};

// Calls visit(problem) for each pair of terms, until one gives another status than PSI_OK.
template <class Visit>
PsiStatus for_each_problem(const PsiCall& call, const Request& request, const PsiExpectation& whole,
                           Visit&& visit) {
  const Index left_terms = whole.sides[kLeft].terms ? whole.sides[kLeft].terms : 1;
  for (Index left = 0; left < left_terms; ++left)
    for (Index right = whole.symmetric ? left : 0; right < whole.sides[kRight].terms; ++right)
      if (const PsiStatus status = visit(Problem(call, request, whole, left, right))) return status;
  return PSI_OK;
}

// Every loop that can run long asks this. What a cancelled call leaves behind is thrown away.
template <class Call>
bool is_cancelled(const Call& call) {
  return call.cancelled && __atomic_load_n(call.cancelled, __ATOMIC_RELAXED);
}

}  // namespace psi
