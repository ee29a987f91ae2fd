// Pairs of inducing points, taken a few at a time so that their values for a block stay in L1.
#pragma once

#include "geometry.hpp"

namespace psi {

class Strip {
 public:
  static constexpr int kCapacity = 16;
  static constexpr int kStep = 4;  // `padded` is a multiple of this, so loops need no remainder

  Strip(const Geometry& geometry, Workspace& workspace)
      : geometry_(geometry),
        gaps_(workspace.table(kCapacity, geometry.dim_vectors)),
        squared_gaps_(workspace.table(kCapacity, geometry.dim_vectors)) {}

  void rewind() { first = count = next_left_ = next_right_ = 0; }

  // Moves to the next pairs, in row-major order. False when there are none.
  bool advance() {
    first += count;
    count = std::min<Index>(kCapacity, geometry_.pairs - first);
    padded = divide_up(count, kStep) * kStep;
    for (Index j = 0; j < padded; ++j) {
      point[kLeft][j] = next_left_;
      point[kRight][j] = next_right_;
      if (first + j + 1 < geometry_.pairs && ++next_right_ == geometry_.points[kRight])
        next_right_ = geometry_.first_right(++next_left_);
      measure_gaps(j);
    }
    return count > 0;
  }

  // (z_left - z_right) / hypot(left length, right length), by dimension.
  const double* gaps(Index j) const { return lanes(gaps_[j]); }
  const double* squared_gaps(Index j) const { return lanes(squared_gaps_[j]); }

  const Vec* squared_gap_vectors(Index j) const { return squared_gaps_[j]; }

  Index first = 0, count = 0, padded = 0;  // padding repeats the last pair
  Index point[2][kCapacity];

 private:
  void measure_gaps(Index j) {
    const Vec* left = geometry_.point(kLeft, point[kLeft][j]);
    const Vec* right = geometry_.point(kRight, point[kRight][j]);
    const Vec* scales = geometry_.gap_scales();
    Vec *gaps = gaps_[j], *squares = squared_gaps_[j];
    for (Index i = 0; i < gaps_.width; ++i) {
      const Vec gap = clamp((left[i] - right[i]) * scales[i], kFar);
      gaps[i] = gap;
      squares[i] = gap * gap;
    }
  }

  const Geometry& geometry_;
  Table gaps_, squared_gaps_;
  Index next_left_ = 0, next_right_ = 0;
};

}  // namespace psi
