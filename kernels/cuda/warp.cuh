// The unit of work: a warp, with one row a lane. A block is one warp, so none waits for another.
#pragma once

#include "sweep.cuh"

namespace psi {

constexpr int kLanes = 32;
constexpr int kTile = kLanes;  // the most other points that are paired with an own point at once

// An array of a lane's own, in scratch memory. Lanes interleave, so accesses coalesce.
struct LaneArray {
  double* first;
  PSI_INLINE double& operator[](Index i) const { return first[i * kLanes]; }
};

// Lanes write down a column and read along a line. The odd pitch spares both bank conflicts.
template <int kLines>
struct Transposer {
  double lines[kLines][kLanes + 1];
};

class Warp {
 public:
  PSI_INLINE explicit Warp(const Sweep& sweep)
      : lane(threadIdx.x),
        group(blockIdx.x),
        id(Index(blockIdx.y) * gridDim.x + group),
        scratch_(sweep.scratch + id * sweep.scratch_lines * kLanes),
        capacity_(sweep.scratch_lines) {}

  PSI_INLINE LaneArray lane_array(Index size) { return {take(size) + lane}; }

  // One T for all lanes: in shared memory, unless many dimensions make it too large for that.
  template <class T>
  PSI_INLINE T& common() {
    if constexpr (kInRegisters) {
      __shared__ T shared;
      return shared;
    } else {
      return *reinterpret_cast<T*>(take((sizeof(T) - 1) / sizeof(double[kLanes]) + 1));
    }
  }

  // Lanes past the last row repeat it, and are left out of every sum.
  template <class Visit>
  PSI_INLINE void for_each_row(Index rows, Visit visit) {
    for (first_row = group * kLanes; first_row < rows; first_row += Index(gridDim.x) * kLanes) {
      live = rows - first_row < kLanes ? int(rows - first_row) : kLanes;
      row = first_row + (lane < live ? lane : live - 1);
      visit();
    }
  }

  const int lane;
  const Index group, id;
  Index first_row, row;
  int live;

 private:
  PSI_INLINE double* take(Index lines) {
    double* taken = scratch_ + used_ * kLanes;
    used_ += lines;
    if (used_ > capacity_) __trap();  // the launch logic has miscounted
    return taken;
  }

  double* const scratch_;
  const Index capacity_;
  Index used_ = 0;
};

// One number a dimension that the pair loop needs: in registers, while they last.
#if PSI_IN_REGISTERS
struct HotArray {
  PSI_INLINE explicit HotArray(Warp&) {}
  PSI_INLINE double& operator[](int q) { return entries[q]; }
  double entries[kDims + 1];
};
#else
struct HotArray : LaneArray {
  PSI_INLINE explicit HotArray(Warp& warp) : LaneArray(warp.lane_array(kDims)) {}
};
#endif

// Each target has one writer, so sums repeat bit for bit. The atomic only saves waiting for a load.
PSI_INLINE void accumulate(double* target, double value) { atomicAdd(target, value); }

// The next few other points.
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
