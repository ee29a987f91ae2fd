// The compile-time and run-time arguments of one launch that computes E[k(x, z) k'(x, z')].
#pragma once

#include "threads.cuh"

// The launch logic defines all five. These values let a file compile on its own.
#ifndef PSI_DIMS
#define PSI_DIMS 10
#define PSI_FORM Gaussian
#define PSI_TIER 0
#define PSI_REAL double
#define PSI_STATISTIC kPsi2
#endif

#if PSI_TIER < 2
#define PSI_UNROLL _Pragma("unroll")
#else
#define PSI_UNROLL _Pragma("unroll 2")
#endif
#define PSI_EACH(k, count) PSI_UNROLL for (int k = 0; k < (count); ++k)
#define PSI_EACH_DIM(q) PSI_EACH(q, kDims)

namespace psi {

constexpr int kDims = PSI_DIMS;  // the columns that either kernel reads; may be 0
// With more dimensions, a row's arrays move to device memory: some at tier 1, and all at tier 2.
constexpr int kTier = PSI_TIER;

using Real = PSI_REAL;  // the type of the work for each row and pair; all else is double
constexpr bool kIsMixed = sizeof(Real) < sizeof(double);

// In mixed precision psi2 is the covariance, plus the product of the two means in double.
enum Statistic { kPsi2, kCovariance, kCovariancePlusMeans };
constexpr bool kFormsCovariance = PSI_STATISTIC != kPsi2;
constexpr bool kAddsMeans = PSI_STATISTIC == kCovariancePlusMeans;

// A scaled distance this large already gives 0. Capping it keeps 0 * distance finite.
constexpr double kFar = 1e8;

enum Side { kLeft, kRight, kSides };
PSI_INLINE Side other(Side side) { return Side(1 - side); }

template <class Visit>
PSI_INLINE void for_each_side(Visit visit) {
  visit(kLeft);
  visit(kRight);
}

// One input column, with the fields of kernels/cpu/layout/geometry.hpp.
struct Dimension {
  Index column;
  double joint_length, gap_scale;
  double length[kSides], inverse_length[kSides], root_share[kSides];

  PSI_INLINE double share(Side side) const { return root_share[side] * root_share[side]; }
};

// A sweep visits each distinct pair of a left and a right point once, for every row. Blocks along x
// (groups) divide the rows, and blocks along y (splits) divide the pairs. Every sum has one writer,
// and the launch logic adds the sums up in a fixed order.
struct Sweep {
  Span span;  // of the left points
  const Dimension* dimensions;
  const double* z[kSides];  // (points, columns), or null for the origin
  Index points[kSides];
  Real* gaps;         // (the span's points, right points, 2, kDims), or null if all are 0
  Index symmetric;    // the sides are one kernel, so only a triangle of pairs is visited
  Index symmetrized;  // the result's transpose is added to it afterwards
  Index by_strips;    // splits divide the right points, and hold only the span of left ones
  double scale;

  const double* mean;         // (rows, columns)
  const double* variance;     // likewise, or (rows, columns, columns)
  const double* probability;  // (rows, columns), or null
  const double* weights;      // (rows, sums), or null for ones
  Index rows, columns, sums, per_row;
  Index* deferred;    // (rows,): a sweep marks here the rows that it leaves to a second one
  const Index* only;  // that second sweep's view of the marks, or null for all rows

  double* scratch;  // (splits, groups, scratch_lines, 32)
  Index scratch_lines;

  const double* upstream;          // (rows or sums, left, right)
  const double* largest_upstream;  // its largest magnitude, in mixed precision

  // A sweep adds to those of these that are not null.
  double* values;        // (rows, left, right) or (groups, sums, left, right)
  double* dmean;         // (splits, rows, columns)
  double* dvariance;     // likewise, or (splits, rows, columns, columns)
  double* dprobability;  // (splits, rows, columns)
  double* dweights;      // (splits, rows, sums)
  double* dz[kSides];    // (splits, groups, points, columns); one array if symmetric
  double* dparameters;   // (splits, groups, 2 kDims + 1), at unit scale

  // The left points that each warp prepares.
  PSI_INLINE Span held() const { return by_strips ? span : Span{0, points[kLeft]}; }
  // If so, the right points are among those, and count as left ones.
  PSI_INLINE bool shares_points() const { return symmetric && !by_strips; }

  PSI_INLINE double coordinate(Side side, Index point, int q) const {
    return z[side] ? z[side][point * columns + dimensions[q].column] : 0;
  }

  // A pair's squared gaps come first, and then the gaps themselves.
  PSI_INLINE Real* gaps_of(Index left, Index right) const {
    return gaps + ((left - span.begin) * points[kRight] + right) * (2 * kDims);
  }
};

// One left point and a strip of consecutive right points, of which those from `begin` on count.
struct Tile {
  Index left, first_right;
  int begin, count;
  bool symmetric;

  PSI_INLINE bool has(int j) const { return begin <= j && j < count; }
  // Places past the end of a short strip repeat its last point.
  PSI_INLINE Index right(int j) const { return first_right + (j < count ? j : count - 1); }
  // Adding the transpose will count a point's pair with itself twice.
  PSI_INLINE double portion(int j) const {
    return !has(j) ? 0 : symmetric && right(j) == left ? 0.5 : 1;
  }
};

}  // namespace psi
