// Keeps what a form knows of each row and point: its factors, and the sums for their gradients.
//
// The left points are prepared once for each row, and lie in device memory. While pairs are being
// visited, one left point is in registers and a strip of right points is in shared memory.
#pragma once

#include "sweep/warp.cuh"

namespace psi {

// One kind of number, of which each point has `kSize`.
template <class Name, class T, int kSize, int kStrip>
class ByPoint {
 public:
  struct Stage {
    Lines<T, kStrip * kSize> lines;
  };

  PSI_INLINE explicit ByPoint(Warp& warp)
      : left(warp),
        stage(warp.common<Stage>()),
        lane_(warp.lane),
        stored_(
            warp.scratch.lane_array<T>((warp.sweep.held().end - warp.sweep.held().begin) * kSize)),
        first_(warp.sweep.held().begin) {}

  PSI_INLINE Strided<T> stored(Index point) const { return stored_.from((point - first_) * kSize); }
  PSI_INLINE Strided<T> right(int j) const { return {stage.lines[j * kSize] + lane_, kLanes + 1}; }

  template <class Array>
  PSI_INLINE void fetch(Index point, Array&& into) const {
    PSI_EACH(k, kSize) into[k] = stored(point)[k];
  }

  template <class Array>
  PSI_INLINE void add_to(Index point, Array&& from) const {
    PSI_EACH(k, kSize) accumulate(&stored(point)[k], from[k]);
  }

  template <class Array>
  static PSI_INLINE void clear(Array&& array) {
    PSI_EACH(k, kSize) array[k] = 0;
  }

  Local<T, kSize, 0> left;
  Stage& stage;

 private:
  const int lane_;
  const Strided<T> stored_;
  const Index first_;
};

// What a form is given, to carry the sums over a point's pairs back to the parameters.
struct PointSums {
  PSI_INLINE double operator[](int k) const { return unit * sums[k]; }

  Side side;
  Index point;
  Strided<Real> factors, sums;
  double unit;
  double mean, dmean;  // If the product of the means is added, these are this end's, or else 0.
};

template <class Form, bool kBackward, int kStrip>
class Points {
  struct Gradients {
    Lines<double, kBackward * kDims> dz;
  };

 public:
  using Factors = ByPoint<struct OfFactors, Real, Form::kFactors, kStrip>;
  using Sums = ByPoint<struct OfSums, Real, kBackward * Form::kSums, kStrip>;
  using Means = ByPoint<struct OfMeans, double, kAddsMeans, kStrip>;
  using MeanSums = ByPoint<struct OfMeanSums, double, kBackward && kAddsMeans, kStrip>;
  static constexpr int kSharedBytes = sizeof(typename Factors::Stage) +
                                      sizeof(typename Sums::Stage) + sizeof(typename Means::Stage) +
                                      sizeof(typename MeanSums::Stage) + sizeof(Gradients);

  PSI_INLINE Points(Warp& warp, Form& form)
      : factors(warp),
        sums(warp),
        means(warp),
        dmeans(warp),
        warp_(warp),
        form_(form),
        gradients_(warp.common<Gradients>()) {}

  // Returns the left point that has the largest mean, in mixed precision.
  PSI_INLINE Index prepare_left() {
    Index nearest = 0;
    double largest = 0;
    PSI_LOOP for (Index point = held().begin; point < held().end; ++point) {
      const double mean = form_.prepare(kLeft, point, factors.stored(point));
      if (kIsMixed && mean > largest) nearest = point, largest = mean;
      if (kAddsMeans) means.stored(point)[0] = mean;
      sums.clear(sums.stored(point)), dmeans.clear(dmeans.stored(point));
    }
    return nearest;
  }

  PSI_INLINE void load_right(int j, Index point) {
    if (warp_.sweep.shares_points())
      factors.fetch(point, factors.right(j)), means.fetch(point, means.right(j));
    else
      prepare_right(j, point);
    sums.clear(sums.right(j)), dmeans.clear(dmeans.right(j));
  }

  PSI_INLINE void load_left(Index point) {
    factors.fetch(point, factors.left), means.fetch(point, means.left);
    sums.clear(sums.left), dmeans.clear(dmeans.left);
  }

  PSI_INLINE void store_left(Index point) {
    sums.add_to(point, sums.left), dmeans.add_to(point, dmeans.left);
  }

  // The sums are in these units, for this lane's row.
  PSI_INLINE void store_right(int j, Index point, double unit) {
    if (warp_.sweep.shares_points())
      sums.add_to(point, sums.right(j)), dmeans.add_to(point, dmeans.right(j));
    else
      finish_right(j, point, unit);
  }

  PSI_INLINE void finish_left(double unit) {
    PSI_LOOP for (Index point = held().begin; point < held().end; ++point) {
      point_vjp({kLeft, point, factors.stored(point), sums.stored(point), unit},
                means.stored(point), dmeans.stored(point));
    }
  }

  Factors factors;
  Sums sums;
  Means means;
  MeanSums dmeans;

 private:
  PSI_INLINE Span held() const { return warp_.sweep.held(); }

  PSI_INLINE void prepare_right(int j, Index point) {
    const double mean = form_.prepare(kRight, point, factors.right(j));
    if (kAddsMeans) means.right(j)[0] = mean;
  }

  PSI_INLINE void finish_right(int j, Index point, double unit) {
    point_vjp({kRight, point, factors.right(j), sums.right(j), unit}, means.right(j),
              dmeans.right(j));
  }

  PSI_INLINE void point_vjp(PointSums of, LaneArray mean, LaneArray dmean) {
    if (kAddsMeans) {
      of.mean = mean[0], of.dmean = of.unit * dmean[0];
      warp_.dscale() += of.mean * of.dmean * (0.5 * form_.height());  // A pair has two ends.
    }
    form_.point_vjp(of, LaneArray{gradients_.dz[0] + warp_.lane, kLanes + 1});
    warp_.sum_lines<kDims>([&](int q, int r) { return gradients_.dz[q][r]; },
                           [&](int q, double dz) { warp_.add_to_point(of.side, of.point, q, dz); });
  }

  const Warp& warp_;
  Form& form_;
  Gradients& gradients_;
};

}  // namespace psi
