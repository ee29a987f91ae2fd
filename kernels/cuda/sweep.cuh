// The compile-time and run-time arguments of one launch that computes E[k(x, z) k'(x, z')].
#pragma once

#include "threads.cuh"

// The launch logic defines all four. These values let a file compile on its own.
#ifndef PSI_DIMS
#define PSI_DIMS 10
#define PSI_FORM Gaussian
#define PSI_TIER 0
#define PSI_TILE 32
#endif

#if PSI_TIER < 2
#define PSI_UNROLL _Pragma("unroll")
#else
#define PSI_UNROLL _Pragma("unroll 4")
#endif
#define PSI_EACH_DIM(q) PSI_UNROLL for (int q = 0; q < kDims; ++q)

namespace psi {

constexpr int kDims = PSI_DIMS;  // the columns that either kernel reads; may be 0
constexpr int kTile = PSI_TILE;  // the most other points that one own point meets at a time
// With more dimensions, a row's arrays move to device memory: some at tier 1, and all at tier 2.
constexpr int kTier = PSI_TIER;

// One input column, with the fields of kernels/cpu/layout/geometry.hpp as the own side sees them.
struct Dimension {
  Index column;
  double joint_length, gap_scale;
  double own_inverse_length, own_root_share;
  double other_inverse_length, other_root_share;
};

// A sweep pairs each point of one kernel (the own side) with each point of the other, for every
// row. Blocks along x (groups) divide the rows, and blocks along y (splits) divide the own points.
// Every sum has one writer, and the launch logic adds the sums up in a fixed order.
struct Sweep {
  Span span;  // of the own points
  const Dimension* dimensions;
  const double* own_z;    // (own_points, columns), or null for the origin
  const double* other_z;  // (other_points, columns), likewise
  Index own_points, other_points;
  Index own_side;     // 0 for left, 1 for right
  Index symmetric;    // the sides are one kernel
  Index symmetrized;  // the result's transpose is added to it afterwards
  double scale;

  const double* mean;         // (rows, columns)
  const double* variance;     // likewise, or (rows, columns, columns)
  const double* probability;  // (rows, columns), or null
  const double* weights;      // (rows, sums), or null for ones
  Index rows, columns, sums, per_row;

  double* scratch;  // (splits, groups, scratch_lines, 32)
  Index scratch_lines;

  double* values;  // to add to: (rows, own, other) or (groups, sums, own, other)

  const double* upstream;  // (rows or sums, left, right)
  double portion;          // this sweep's fraction of the gradients that belong to neither side
  // The backward sweep adds to those of these that are not null.
  double* dmean;         // (splits, rows, columns)
  double* dvariance;     // likewise, or (splits, rows, columns, columns)
  double* dprobability;  // (splits, rows, columns)
  double* dweights;      // (splits, rows, sums)
  double* dz;            // (groups, own_points, columns)
  double* dparameters;   // (splits, groups, 32, 2 kDims + 1), at unit scale
};

}  // namespace psi
