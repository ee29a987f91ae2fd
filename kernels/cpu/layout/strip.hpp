// A strip is a run of pairs of inducing points, few enough that a block's values stay in L1.
#pragma once

#include "layout/geometry.hpp"

namespace psi {

class Strip {
 public:
  static constexpr int kCapacity = 16;
  static constexpr int kStep = kGroup;  // `padded` is a multiple of this

  Strip(const Geometry& geometry, Workspace& workspace)
      : geometry_(geometry),
        gaps_(workspace.table(kCapacity, geometry.dim_vectors)),
        squared_gaps_(workspace.table(kCapacity, geometry.dim_vectors)) {}

  void rewind() { first = count = next_left_ = next_right_ = 0; }

  // Moves to the next pairs, in row-major order. Returns false when there are none.
  bool advance() {
    first += count;
    count = std::min<Index>(kCapacity, geometry_.pairs - first);
    padded = divide_up(count, kStep) * kStep;
    const Index width = geometry_.points[kRight], last = geometry_.pairs - first - 1;
    const bool symmetric = geometry_.symmetric, has_mirror = geometry_.problem.has_mirror();
    Index left = next_left_, right = next_right_;
    for (Index j = 0, end = padded; j < end; ++j) {
      point[kLeft][j] = left;
      point[kRight][j] = right;
      place[j] = left * width + right;
      mirror[j] = has_mirror ? right * width + left : left * width + right;
      if (j < last && ++right == width) right = symmetric * ++left;
    }
    next_left_ = left;
    next_right_ = right;
    if (geometry_.problem.has_left() || geometry_.problem.form != PSI_GAUSSIAN) compute_gaps();
    return count > 0;
  }

  // The gap of pair j is (z_left - z_right) / hypot(left length, right length), in each dimension.
  const double* gaps(Index j) const { return lanes(gaps_[j]); }
  const double* squared_gaps(Index j) const { return lanes(squared_gaps_[j]); }

  Matrix gaps_by_dimension() const { return {gaps(0), 1, gaps_.width * kLanes}; }
  Matrix squared_gaps_by_dimension() const {
    return {squared_gaps(0), 1, squared_gaps_.width * kLanes};
  }
  const Vec* squared_gap_vectors(Index j) const { return squared_gaps_[j]; }

  Index first = 0, count = 0, padded = 0;  // padding repeats the last pair
  Index point[2][kCapacity], place[kCapacity], mirror[kCapacity];

 private:
  void compute_gaps() const {
    const Table left = geometry_.packed(kLeft), right = geometry_.packed(kRight);
    const Table gaps = gaps_, squares = squared_gaps_;
    for (Index i = 0, end = padded; i < gaps.width; ++i) {
      const Vec scale = geometry_.gap_scales()[i];
      for (Index j = 0; j < end; ++j) {
        const Vec gap =
            clamp((left[point[kLeft][j]][i] - right[point[kRight][j]][i]) * scale, kFar);
        gaps[j][i] = gap;
        squares[j][i] = gap * gap;
      }
    }
  }

  const Geometry& geometry_;
  Table gaps_, squared_gaps_;
  Index next_left_ = 0, next_right_ = 0;
};

}  // namespace psi
