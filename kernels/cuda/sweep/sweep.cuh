// Visits each distinct pair of points once for each row: for values, for gradients, or for both.
//
// A form of inputs supplies the formulas. For each row (`load_row`) and point (`prepare`) it finds
// a few factors, from which it joins a pair's value (`evaluate`). The gradients go back the same
// way, by `pair_vjp`, `point_vjp` and `row_vjp`. All its values lack the row's factor `height`.
#pragma once

#include "sweep/gaps.cuh"
#include "sweep/points.cuh"
#include "sweep/upstream.cuh"
#include "sweep/values.cuh"

namespace psi {

template <class Form, bool kBackward, bool kPlain, int kStrip>
class Sweeper {
  using Points = psi::Points<Form, kBackward, kStrip>;
  using Gaps = psi::Gaps<Form, kBackward, kStrip>;
  using Values = psi::Values<kPlain, kStrip>;
  using Upstream = psi::Upstream<kBackward, kPlain, kStrip>;

  static constexpr int kMost = Form::pairs_in_flight(kBackward);

 public:
  static constexpr int kInFlight = kStrip % kMost == 0 ? kMost : kStrip % 2 == 0 ? 2 : 1;
  static constexpr int kSharedBytes =
      Points::kSharedBytes + Gaps::kSharedBytes + Values::kSharedBytes + Upstream::kSharedBytes;

  // The parts refer to each other, so as members of one object they could not lie in registers.
  static PSI_INLINE void run(const Sweep& sweep) {
    Warp warp(sweep);
    Form form(warp);
    Gaps gaps(warp);
    Values values(warp);
    Points points(warp, form);
    Upstream upstream(warp);
    warp.for_each_row(
        [&] { Sweeper{sweep, warp, form, points, gaps, values, upstream}.visit_row(); });
    if (kBackward) warp.add_up_parameters();
  }

  const Sweep& sweep_;
  Warp& warp_;
  Form& form_;
  Points& points_;
  Gaps& gaps_;
  Values& values_;
  Upstream& upstream_;
  double unit_;  // of this row's sums, which lack its weight
  // These are sums over pairs of the upstream gradient times the value.
  Real of_strip_;
  double of_row_;

 private:
  PSI_INLINE void visit_row() {
    form_.load_row();
    const Index nearest = points_.prepare_left();
    if (kIsMixed && !suits_single_precision(nearest)) {
      if (warp_.is_active) sweep_.deferred[warp_.row] = 1;
      return;
    }
    begin_row();
    visit_strips();
    if (kBackward) finish_row();
  }

  // What a form sees of the pair in place j of the tile.
  struct Pair {
    PSI_INLINE Real left(int k) const { return points.factors.left[k]; }
    PSI_INLINE Real right(int k) const { return points.factors.right(j)[k]; }
    PSI_INLINE Real squared_gap(int q) const { return gaps.square(j, q); }

    // Adds to each end's sum number k.
    PSI_INLINE void add(int k, Real to_left, Real to_right) const {
      points.sums.left[k] += to_left, points.sums.right(j)[k] += to_right;
    }
    PSI_INLINE void add(int k, Real to_both) const { add(k, to_both, to_both); }
    PSI_INLINE void add_gap_weight(int q, Real weight) const { gaps.add(j, q, weight); }

    Points& points;
    Gaps& gaps;
    int j;
  };

  // Two points' factors, as if there were no gap between them.
  struct Probe {
    PSI_INLINE Real left(int k) const { return ends[kLeft][k]; }
    PSI_INLINE Real right(int k) const { return ends[kRight][k]; }
    PSI_INLINE Real squared_gap(int) const { return 0; }
    Strided<Real> ends[kSides];
  };

  // Single precision fails if the warp's largest covariance nears underflow, or is a difference of
  // much larger terms. Those terms are largest in the pairs that hold the nearest point.
  PSI_INLINE bool suits_single_precision(Index nearest) {
    constexpr double kLeastSize = 1e-20, kMostCancellation = 1.5;
    const auto with_right = [&](Index left, int j) {
      const Probe probe{{points_.factors.stored(left), points_.factors.right(j)}};
      return fabs(form_.evaluate(probe).value);
    };
    Real size = 0, terms = 0;
    PSI_LOOP for (Index point = 0; point < sweep_.points[kLeft]; ++point) {
      points_.load_right(0, point);
      size = fmax(size, with_right(point, 0));
      terms = fmax(terms, with_right(nearest, 0));
    }
    const double factor = warp_.weight * form_.height(), largest = warp_.largest(factor * size);
    return largest >= kLeastSize * warp_.largest(factor) &&
           kMostCancellation * largest >= warp_.largest(factor * terms);
  }

  PSI_INLINE void begin_row() {
    values_.load_row(form_.height());
    if (!kBackward) return;
    const double upstream_unit = upstream_.load_row();
    gaps_.load_row(form_, upstream_unit);
    unit_ = warp_.weight * upstream_unit, of_row_ = of_strip_ = 0;
  }

  // The short strip comes first, where a triangle has the fewest left points.
  PSI_INLINE void visit_strips() {
    const Index rights = sweep_.points[kRight];
    Tile tile{0, 0, 0, int((rights - 1) % kStrip + 1), bool(sweep_.symmetric)};
    for (unsigned turn = blockIdx.y; tile.first_right < rights; ++turn) {
      const Index next = tile.first_right + tile.count;
      const Index end = tile.symmetric && next < sweep_.span.end ? next : sweep_.span.end;
      tile.left = sweep_.span.begin + turn % gridDim.y;
      if (tile.left < end && (!sweep_.by_strips || turn % gridDim.y == 0)) visit_strip(tile, end);
      tile.first_right = next, tile.count = kStrip;
    }
  }

  PSI_INLINE void visit_strip(Tile tile, Index end) {
    PSI_LOOP for (int j = 0; j < kStrip; ++j) points_.load_right(j, tile.right(j));
    for (; tile.left < end; tile.left += sweep_.by_strips ? 1 : gridDim.y) {
      const bool meets_diagonal = tile.symmetric && tile.left > tile.first_right;
      tile.begin = meets_diagonal ? int(tile.left - tile.first_right) : 0;
      visit_tile(tile);
    }
    __syncwarp();  // the strip's last tile is done with
    if (kBackward) finish_strip(tile);
  }

  PSI_INLINE void visit_tile(const Tile& tile) {
    gaps_.stage(tile);
    if (kBackward) upstream_.stage(tile);
    points_.load_left(tile.left);
    __syncwarp();  // the tile is staged
    if (kAddsMeans) values_.put_left_mean(points_.means.left[0]);
    PSI_LOOP for (int j = tile.begin / kInFlight * kInFlight; j < tile.count; j += kInFlight)
        visit_pairs(tile, j);
    __syncwarp();  // the tile's values and weights are in
    if (sweep_.values) values_.add_tile(tile, points_.means.stage.lines);
    if (kBackward) gaps_.tile_vjp(tile), points_.store_left(tile.left);
  }

  // All the values are found before anything is stored, or each would wait for the last one's
  // store.
  PSI_INLINE void visit_pairs(const Tile& tile, int first) {
    typename Form::Evaluated found[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) found[k] = form_.evaluate(Pair{points_, gaps_, first + k});
    if (kBackward && kInFlight == 1)
      __syncwarp();  // makes the compiler read the stage again, not spill it
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (!kBackward || sweep_.values) values_.put(first + k, found[k].value);
      if constexpr (kBackward) pair_vjp(tile, first + k, found[k]);
    }
  }

  PSI_INLINE void pair_vjp(const Tile& tile, int j, const typename Form::Evaluated& found) {
    const auto upstream = upstream_.at(tile, j);
    of_strip_ = fma(upstream.rounded, found.value, of_strip_);
    form_.pair_vjp(Pair{points_, gaps_, j}, found, upstream.rounded);
    double product = 0;
    if constexpr (kAddsMeans) {
      const double left = points_.means.left[0], right = points_.means.right(j)[0];
      points_.dmeans.left[0] += upstream.exact * right;
      points_.dmeans.right(j)[0] += upstream.exact * left;
      product = left * right;
    }
    if (upstream_.weights_want_gradient()) upstream_.weights_vjp(tile, j, found.value + product);
  }

  PSI_INLINE void finish_strip(const Tile& tile) {
    of_row_ += of_strip_, of_strip_ = 0;
    gaps_.strip_vjp(tile);
    PSI_LOOP for (int j = 0; j < tile.count; ++j) points_.store_right(j, tile.right(j), unit_);
  }

  PSI_INLINE void finish_row() {
    points_.finish_left(unit_);
    upstream_.row_vjp(form_.height());
    warp_.dscale() += unit_ * of_row_ * form_.height();
    form_.row_vjp(unit_ * of_row_, [&](int q) { return unit_ * gaps_.of_row(q); });
  }
};

// The widest strip that shares the lanes out evenly and fits in shared memory, up to 16 points.
// A wider one would waste more lanes on the diagonal, and leave room for fewer warps.
template <class Form, bool kBackward, int kParts = 2>
__device__ constexpr int widest_strip() {
  constexpr int kStrip = kLanes / kParts, kMostBytes = 47 * 1024;
  if constexpr (kTier == 2)
    return 8;
  else if constexpr (kStrip == 1 ||
                     Sweeper<Form, kBackward, true, kStrip>::kSharedBytes <= kMostBytes)
    return kStrip;
  else
    return widest_strip<Form, kBackward, kParts + 1>();
}

template <class Form, bool kBackward, bool kPlain>
PSI_INLINE void run_sweep(const Sweep& sweep) {
  Sweeper<Form, kBackward, kPlain, widest_strip<Form, kBackward>()>::run(sweep);
}

}  // namespace psi
