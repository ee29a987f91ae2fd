// The unit of work is a warp, with one row in each lane. A block is one warp, so warps never wait.
#pragma once

#include "sweep/arguments.cuh"

namespace psi {

constexpr int kLanes = 32;

// Lanes write down a column and read along a line. The odd pitch avoids bank conflicts in both.
template <class T, int kLines>
using Lines = T[kLines ? kLines : 1][kLines ? kLanes + 1 : 1];

// Each target has one writer, so sums repeat bit for bit. The atomic only saves waiting for a load.
template <class T>
PSI_INLINE void accumulate(T* target, T value) {
  atomicAdd(target, value);
}

class Warp {
 public:
  PSI_INLINE explicit Warp(const Sweep& sweep)
      : sweep(sweep),
        lane(threadIdx.x),
        id(Index(blockIdx.y) * gridDim.x + blockIdx.x),
        scratch(sweep.scratch + id * sweep.scratch_lines * kLanes, sweep.scratch_lines, kLanes,
                lane),
        dparameters_(scratch.lane_array(kParameters)),
        partial_(common<Partial>().sums) {
    PSI_LOOP for (int p = 0; p < kParameters; ++p) dparameters_[p] = 0;
  }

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

  // A lane that is not `is_active` has a weight of 0. Past the last row, it repeats that row.
  template <class Visit>
  PSI_INLINE void for_each_row(Visit visit) {
    const Index rows = sweep.rows, step = Index(gridDim.x) * kLanes;
    for (first_row = Index(blockIdx.x) * kLanes; first_row < rows; first_row += step) {
      valid = rows - first_row < kLanes ? int(rows - first_row) : kLanes;
      row = first_row + (lane < valid ? lane : valid - 1);
      is_active = lane < valid && (!sweep.only || sweep.only[row]);
      weight = !is_active ? 0 : sweep.weights && sweep.sums == 1 ? sweep.weights[row] : 1;
      if (!sweep.only || largest(is_active) > 0) visit();
    }
  }

  // Calls take(line, total) in one lane for each line, where total sums term(line, entry). If there
  // are few lines, several lanes share each. It first waits for all lanes' earlier writes.
  template <int kLines, int kLength = kLanes, class Term, class Take>
  PSI_INLINE void sum_lines(Term term, Take take) const {
    constexpr int kAtOnce = kLines < 1 ? 1 : kLines < kLanes ? kLines : kLanes;
    constexpr int kShare = (kLength - 1) / (kLanes / kAtOnce) + 1,
                  kParts = (kLength - 1) / kShare + 1;
    using T = decltype(term(0, 0));
    T* const partial = reinterpret_cast<T*>(partial_);
    PSI_LOOP for (int first = 0; first < kLines; first += kAtOnce) {
      const int line = first + lane % kAtOnce, begin = lane / kAtOnce * kShare;
      __syncwarp();  // the lines are complete
      if (line < kLines && begin < kLength) {
        T total = term(line, begin);
        PSI_UNROLL for (int k = 1; k < kShare; ++k) {
          if (kLength % kShare == 0 || begin + k < kLength) total += term(line, begin + k);
        }
        partial[lane] = total;
      }
      __syncwarp();  // the parts of each line are summed
      if (lane >= kAtOnce || line >= kLines) continue;
      T total = partial[lane];
      PSI_UNROLL for (int part = 1; part < kParts; ++part) total += partial[lane + part * kAtOnce];
      take(line, total);
    }
  }

  // Returns the largest magnitude in any lane.
  PSI_INLINE double largest(double value) const {
    __syncwarp();  // the last partial sums have been read
    partial_[lane] = fabs(value);
    __syncwarp();  // the magnitudes are in
    double found = 0;
    PSI_EACH(r, kLanes) found = at_least(found, partial_[r]);
    return found;
  }

  // What to divide by, so that the lanes' values fit in a `Real`.
  PSI_INLINE double unit_of(double value) const {
    return kIsMixed ? at_least(largest(value), 1e-300) : 1;
  }

  PSI_INLINE const Dimension& dimension(int q) const { return sweep.dimensions[q]; }

  // Returns this lane's entry of an array of shape (rows, columns).
  PSI_INLINE double of_row(const double* array, int q) const {
    return array[row * sweep.columns + dimension(q).column];
  }

  // These three add gradients at unit scale, unless their target is null.
  PSI_INLINE void add_to_row(double* gradient, Index entries, Index entry, double value) const {
    if (gradient && is_active)
      accumulate(gradient + (blockIdx.y * sweep.rows + row) * entries + entry, sweep.scale * value);
  }

  PSI_INLINE void add_to_row(double* gradient, int q, double value) const {
    add_to_row(gradient, sweep.columns, dimension(q).column, value);
  }

  PSI_INLINE void add_to_point(Side side, Index point, int q, double value) const {
    const Index entry = (id * sweep.points[side] + point) * sweep.columns + dimension(q).column;
    if (sweep.dz[side]) accumulate(sweep.dz[side] + entry, sweep.scale * value);
  }

  // These hold the sums over this lane's rows, until `add_up_parameters`.
  PSI_INLINE double& dlog_length(Side side, int q) const { return dparameters_[side * kDims + q]; }
  PSI_INLINE double& dscale() const { return dparameters_[2 * kDims]; }

  PSI_INLINE void add_up_parameters() const {
    if (!sweep.dparameters) return;
    sum_lines<kParameters>(
        [&](int p, int r) { return (&dparameters_[p])[r - lane]; },
        [&](int p, double total) { accumulate(sweep.dparameters + id * kParameters + p, total); });
  }

  const Sweep& sweep;
  const int lane;
  const Index id;
  Scratch scratch;
  Index first_row, row;
  int valid;
  bool is_active;
  double weight;  // If there are several sums, their weights are applied later.

 private:
  static constexpr int kParameters = 2 * kDims + 1;

  struct Partial {
    double sums[kLanes];
  };

  const LaneArray dparameters_;
  double* const partial_;
};

// An array that is private to one lane. It lies in registers up to `kLastTier`.
template <class T, int kSize, int kLastTier = 1, bool kFits = (kTier <= kLastTier)>
struct Local : Strided<T> {
  PSI_INLINE explicit Local(Warp& warp) : Strided<T>(warp.scratch.lane_array<T>(kSize)) {}
};

template <class T, int kSize, int kLastTier>
struct Local<T, kSize, kLastTier, true> {
  PSI_INLINE explicit Local(Warp&) {}
  PSI_INLINE T& operator[](int i) { return entries[i]; }
  T entries[kSize ? kSize : 1];
};

// A lane's array of one number for each dimension, in device memory.
struct ByDimension : LaneArray {
  PSI_INLINE explicit ByDimension(Warp& warp) : LaneArray(warp.scratch.lane_array(kDims)) {}
};

struct BySide {
  PSI_INLINE explicit BySide(Warp& warp) : entries(warp.scratch.lane_array(kSides * kDims)) {}
  PSI_INLINE double& operator()(Side side, int q) const { return entries[side * kDims + q]; }
  LaneArray entries;
};

}  // namespace psi
