// The gaps between points, (z - z') / hypot(length, length'), which all rows share.
//
// A value holds exp(-Σ blur gap² / 2), which over rows and pairs is a matrix product. Its gradients
// are two more, of the weights W: one sums over a row's pairs, and the other over a pair's rows.
#pragma once

#include "sweep/warp.cuh"

namespace psi {

// The difference is taken in double, so a common offset costs no digits in any precision.
PSI_INLINE void tabulate_gaps(const Sweep& sweep) {
  const Index rights = sweep.points[kRight];
  for_each_index({sweep.span.begin * rights, sweep.span.end * rights}, [&](Index pair) {
    const Index left = pair / rights, right = pair % rights;
    PSI_LOOP for (int q = 0; q < kDims; ++q) {
      const double difference =
          sweep.coordinate(kLeft, left, q) - sweep.coordinate(kRight, right, q);
      const double gap = clamp(difference * sweep.dimensions[q].gap_scale, kFar);
      sweep.gaps_of(left, right)[q] = Real(gap * gap);
      sweep.gaps_of(left, right)[kDims + q] = Real(gap);
    }
  });
}

// Outside the pair loop a lane stands for one pair of the tile, and for a share of its dimensions.
template <class Form, bool kBackward, int kStrip>
class Gaps {
  static constexpr int kWeights = kBackward * Form::kGapWeights;  // of a pair: 0, 1 or kDims
  static constexpr int kSummed = kWeights ? kDims : 0;
  static constexpr int kShare = (kDims + kLanes / kStrip - 1) / (kLanes / kStrip);

  struct alignas(16) Stage {
    Real squares[kStrip][kDims / 4 * 4 + 4];  // The pitch allows loads of 16 bytes.
    Real rates[kSummed ? kSummed : 1][kLanes + 4];
    Real by_pair[kSummed ? kSummed : 1][kStrip + 1];
    Lines<Real, kStrip * kWeights> weights;
  };

 public:
  static constexpr int kSharedBytes = sizeof(Stage);

  PSI_INLINE explicit Gaps(Warp& warp)
      : warp_(warp),
        stage_(warp.common<Stage>()),
        j_(warp.lane % kStrip),
        first_dim_(warp.lane / kStrip * kShare),
        line_(warp),
        gaps_(warp),
        of_right_(warp),
        of_strip_(warp),
        of_row_(warp.scratch.lane_array(kSummed)) {
    PSI_EACH(k, kShare) gaps_[k] = of_right_[k] = 0;
    for_each_own([&](int, int q) { stage_.squares[j_][q] = 0; });
  }

  // The weights will be in units of `upstream_unit`.
  PSI_INLINE void load_row(Form& form, double upstream_unit) {
    if (!kWeights) return;
    const double unit = warp_.unit_of(warp_.weight * form.height()), weight = warp_.weight / unit;
    unit_ = unit * upstream_unit;
    PSI_EACH(q, kSummed) {
      stage_.rates[q][warp_.lane] = Real(weight * form.weighted_blur(q));
      of_row_[q] = of_strip_[q] = 0;
    }
  }

  PSI_INLINE void stage(const Tile& tile) {
    if (!warp_.sweep.gaps) return;
    const Real* table = warp_.sweep.gaps_of(tile.left, tile.right(j_));
    // The loads come before the stores, so that they overlap.
    PSI_EACH(k, kShare) line_[k] = table[dimension(k)];
    PSI_EACH(k, kWeights ? kShare : 0) gaps_[k] = table[kDims + dimension(k)];
    for_each_own([&](int k, int q) { stage_.squares[j_][q] = line_[k]; });
  }

  PSI_INLINE Real square(int j, int q) const { return stage_.squares[j][q]; }

  PSI_INLINE void add(int j, int q, Real weight) {
    of_strip_[q] = fma(weight, square(j, q), of_strip_[q]);
    if (q < kWeights) stage_.weights[j * kWeights + q][warp_.lane] = weight;
  }

  // Sums the tile's weights over the rows, and adds the gradient for its left point.
  PSI_INLINE void tile_vjp(const Tile& tile) {
    if (!wants_points()) return;
    PSI_EACH(k, kShare) {
      const int q = dimension(k);
      const Real* weights = stage_.weights[j_ * kWeights + (kWeights > 1 ? q : 0)];
      Real total = 0;
      PSI_EACH(r, kLanes) total = fma(weights[r], stage_.rates[q][r], total);
      line_[k] = total;
    }
    for_each_own([&](int k, int q) {
      const Real moment = tile.has(j_) ? line_[k] * gaps_[k] : 0;
      stage_.by_pair[q][j_] = moment;
      of_right_[k] += moment;
    });
    warp_.sum_lines<kSummed, kStrip>(
        [&](int q, int j) { return stage_.by_pair[q][j]; },
        [&](int q, Real total) { add_to(kLeft, tile.left, q, -total); });
  }

  // Adds the gradients for the strip's points. The row's sums for the gaps move to double.
  PSI_INLINE void strip_vjp(const Tile& tile) {
    PSI_EACH(q, kSummed) {
      of_row_[q] += of_strip_[q];
      of_strip_[q] = 0;
    }
    if (!wants_points()) return;
    for_each_own([&](int k, int q) {
      if (j_ < tile.count) add_to(kRight, tile.right(j_), q, of_right_[k]);
      of_right_[k] = 0;
    });
  }

  // Returns the sum of W gap² over the row's pairs.
  PSI_INLINE double of_row(int q) const { return kWeights ? of_row_[q] : 0; }

 private:
  PSI_INLINE bool owns(int k) const {
    return (kLanes % kStrip == 0 && kShare * (kLanes / kStrip) == kDims) || first_dim_ + k < kDims;
  }

  PSI_INLINE int dimension(int k) const { return owns(k) ? first_dim_ + k : 0; }

  template <class Visit>
  PSI_INLINE void for_each_own(Visit visit) const {
    PSI_EACH(k, kShare) {
      if (owns(k)) visit(k, first_dim_ + k);
    }
  }

  PSI_INLINE bool wants_points() const {
    return kSummed && warp_.sweep.gaps && (warp_.sweep.dz[kLeft] || warp_.sweep.dz[kRight]);
  }

  PSI_INLINE void add_to(Side side, Index point, int q, double moment) const {
    warp_.add_to_point(side, point, q, moment * unit_ * warp_.dimension(q).gap_scale);
  }

  const Warp& warp_;
  Stage& stage_;
  const int j_, first_dim_;
  Local<Real, kShare> line_;  // what the lane is working on
  Local<Real, kShare, 0> gaps_, of_right_;
  Local<Real, kSummed> of_strip_;
  const LaneArray of_row_;
  double unit_;
};

}  // namespace psi
