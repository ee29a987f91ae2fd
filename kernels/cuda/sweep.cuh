// What one launch of the primitive is told, at compile time and at run time.
#pragma once

#include "numbers.cuh"

// The launch logic defines all three. These values let a file compile on its own.
#ifndef PSI_DIMS
#define PSI_DIMS 10
#define PSI_SPIKE_AND_SLAB 0
#define PSI_IN_REGISTERS 1
#endif

#if PSI_IN_REGISTERS
#define PSI_EACH_DIM(q) _Pragma("unroll") for (int q = 0; q < kDims; ++q)
#else
#define PSI_EACH_DIM(q) _Pragma("unroll 4") for (int q = 0; q < kDims; ++q)
#endif

namespace psi {

constexpr int kDims = PSI_DIMS;  // the columns that either kernel reads; may be 0
// Of a staged line. It is even, so that entries load two at a time.
constexpr int kPitch = kDims ? kDims + kDims % 2 : 2;
constexpr bool kInRegisters = PSI_IN_REGISTERS;

// One such column. The fields are those of kernels/cpu/geometry.hpp, seen from the own side.
struct Dimension {
  Index column;
  double joint_length, gap_scale;
  double own_inverse_length, own_root_share;
  double other_inverse_length, other_root_share;
};

// A sweep pairs each point of the own side with each point of the other side, for every row.
// Blocks along x are groups, which share out the rows. Along y they are splits, which share out
// the own points. Every sum has one writer, and the launch logic adds them up in a fixed order.
struct Sweep {
  const Dimension* dimensions;
  const double* own_z;    // (own_points, kDims)
  const double* other_z;  // (other_points, kDims)
  Index own_points, other_points;
  Index own_side;   // 0 for left, 1 for right
  Index symmetric;  // the sides are one kernel
  double scale;

  const double* mean;         // (rows, columns)
  const double* variance;     // likewise
  const double* probability;  // likewise, or null
  const double* weights;      // (rows, sums), or null for ones
  Index rows, columns, sums, per_row;

  double* scratch;  // (splits, groups, scratch_lines, 32)
  Index scratch_lines;

  double* values;  // (rows, own, other) to fill, or (groups, sums, own, other) to add to

  // The backward sweep adds to these.
  const double* upstream;  // (rows or sums, left, right)
  double portion;          // this sweep's, of the terms that belong to neither side
  double* dmean;           // (splits, rows, columns)
  double* dvariance;       // likewise
  double* dprobability;    // likewise, or null
  double* dweights;        // (splits, rows, sums), or null
  double* dz;              // (groups, own_points, kDims), at unit scale
  double* dparameters;     // (splits, groups, 2 kDims + 1), at unit scale
};

}  // namespace psi
