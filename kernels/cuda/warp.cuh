// The unit of work is a warp, with one row in each lane. A block is one warp, so warps never wait.
#pragma once

#include "sweep.cuh"

namespace psi {

constexpr int kLanes = 32;

// Lanes write down a column and read along a line. The odd pitch avoids bank conflicts in both.
template <int kLines>
struct Transposer {
  double lines[kLines ? kLines : 1][kLanes + 1];
};

// Each target has one writer, so sums repeat bit for bit. The atomic only saves waiting for a load.
PSI_INLINE void accumulate(double* target, double value) { atomicAdd(target, value); }

class Warp {
 public:
  PSI_INLINE explicit Warp(const Sweep& sweep)
      : sweep(sweep),
        lane(threadIdx.x),
        group(blockIdx.x),
        id(Index(blockIdx.y) * gridDim.x + group),
        first_own(sweep.span.begin + blockIdx.y),
        scratch(sweep.scratch + id * sweep.scratch_lines * kLanes, sweep.scratch_lines, kLanes,
                lane) {}

  // Returns one T for all lanes: in shared memory, unless many dimensions make it too large.
  template <class T>
  PSI_INLINE T& common() {
    if constexpr (kTier < 2) {
      __shared__ T shared;
      return shared;
    } else {
      return *reinterpret_cast<T*>(scratch.take((sizeof(T) - 1) / sizeof(double[kLanes]) + 1));
    }
  }

  // Only the first `valid` lanes have a row. The rest repeat the last, and are left out of sums.
  template <class Visit>
  PSI_INLINE void for_each_row(Visit visit) {
    const Index rows = sweep.rows;
    for (first_row = group * kLanes; first_row < rows; first_row += Index(gridDim.x) * kLanes) {
      valid = rows - first_row < kLanes ? int(rows - first_row) : kLanes;
      row = first_row + (lane < valid ? lane : valid - 1);
      visit();
    }
  }

  // Sums one line of a `Transposer`.
  PSI_INLINE double sum_over_rows(const double* line) const {
    double total = 0;
#pragma unroll 8
    for (int r = 0; r < valid; ++r) total += line[r];
    return total;
  }

  // Adds to one of the `entries` of this lane's row, unless `gradient` is null.
  PSI_INLINE void add_to_row(double* gradient, Index entries, Index entry, double value) const {
    if (gradient && lane < valid)
      accumulate(gradient + (blockIdx.y * sweep.rows + row) * entries + entry, value);
  }

  const Sweep& sweep;
  const int lane;
  const Index group, id, first_own;
  Scratch scratch;
  Index first_row, row;
  int valid;
};

enum Place { kRegisters, kShared, kScratch };

// An array that is private to one lane. Each that may lie in shared memory needs its own `Name`.
template <Place kPlace, class Name, int kSize>
struct Placed : LaneArray {
  PSI_INLINE explicit Placed(Warp& warp) : LaneArray(warp.scratch.lane_array(kSize)) {}
};

template <class Name, int kSize>
struct Placed<kShared, Name, kSize> : LaneArray {
  PSI_INLINE explicit Placed(Warp& warp)
      : LaneArray{warp.common<Lines>().entries + warp.lane, kLanes} {}
  struct Lines {
    double entries[(kSize ? kSize : 1) * kLanes];
  };
};

template <class Name, int kSize>
struct Placed<kRegisters, Name, kSize> {
  PSI_INLINE explicit Placed(Warp&) {}
  PSI_INLINE double& operator[](int i) { return entries[i]; }
  double entries[kSize ? kSize : 1];
};

// An array that lies in kFirst at tier 0, in kSecond at tier 1, and in scratch memory at tier 2.
template <Place kFirst, Place kSecond, class Name = void, int kSize = kDims>
using Tiered = Placed<kTier == 0   ? kFirst
                      : kTier == 1 ? kSecond
                                   : kScratch,
                      Name, kSize>;

using PairArray = Tiered<kRegisters, kRegisters>;  // for arrays that every pair reads or writes

// A run of consecutive points of the other side.
struct Tile {
  Index first;
  int count;
};

// Tiles are as equal as they can be, since a short one costs as much to set up as a long one.
template <class Visit>
PSI_INLINE void for_each_tile(Index points, Visit visit) {
  const Index size = (points - 1) / ((points - 1) / kTile + 1) + 1;
  for (Index first = 0; first < points; first += size)
    visit(Tile{first, int(points - first < size ? points - first : size)});
}

}  // namespace psi
