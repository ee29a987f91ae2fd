// Stages the gaps between one own point and a tile of other points, which all rows share.
#pragma once

#include "warp.cuh"

namespace psi {

// A scaled distance this large already gives 0. Capping it keeps 0 * distance finite.
constexpr double kFar = 1e8;
// Exponents are kept in base two: exp(-x² / 2) = 2^(kHalfLog2e x²).
constexpr double kHalfLog2e = -0.7213475204444817;

// The stride of staged lines. Twice an odd number allows paired loads without bank conflicts.
constexpr int kPitch = (kDims + 1) / 4 * 4 + 2;

// Each lane stages one pair, which all lanes then read.
class Pairs {
 public:
  PSI_INLINE explicit Pairs(Warp& warp) : warp_(warp), stage_(warp.common<Stage>()) {
    PSI_LOOP for (int q = warp.lane; q < kDims; q += kLanes) stage_.dimensions[q] =
        warp.sweep.dimensions[q];
    __syncwarp();  // the dimensions are staged
  }

  PSI_INLINE void load_tile(Tile tile) {
    count = tile.count;
    if (has_pair()) {
      PSI_EACH_DIM(q) {
        stage_.other[warp_.lane][q] = coordinate(warp_.sweep.other_z, tile.first + warp_.lane, q);
      }
    }
    __syncwarp();  // the other points are staged
  }

  // Calls on_gap(q, gap) for this lane's pair, where gap = (z - z') / hypot(length, length').
  template <class OnGap>
  PSI_INLINE void load_own(Index point, OnGap on_gap) const {
    PSI_LOOP for (int q = warp_.lane; q < kDims; q += kLanes) stage_.own[q] =
        coordinate(warp_.sweep.own_z, point, q);
    __syncwarp();  // the own point is staged
    if (!has_pair()) return;
    PSI_EACH_DIM(q) {
      const double gap = clamp((own(q) - other(warp_.lane, q)) * dimension(q).gap_scale, kFar);
      stage_.squared_gaps[warp_.lane][q] = gap * gap;
      on_gap(q, gap);
    }
  }

  PSI_INLINE bool has_pair() const { return warp_.lane < count; }
  PSI_INLINE const Dimension& dimension(int q) const { return stage_.dimensions[q]; }
  PSI_INLINE double own(int q) const { return stage_.own[q]; }
  PSI_INLINE double other(int j, int q) const { return stage_.other[j][q]; }
  PSI_INLINE double squared_gap(int j, int q) const { return stage_.squared_gaps[j][q]; }

  // Returns this lane's entry of an array of shape (rows, columns).
  PSI_INLINE double of_row(const double* array, int q) const {
    return array[warp_.row * warp_.sweep.columns + dimension(q).column];
  }

  PSI_INLINE void add_to_row(double* gradient, int q, double value) const {
    warp_.add_to_row(gradient, warp_.sweep.columns, dimension(q).column, value);
  }

  int count;

 private:
  struct alignas(16) Stage {
    double own[kPitch], other[kTile][kPitch], squared_gaps[kTile][kPitch];
    Dimension dimensions[kDims ? kDims : 1];
  };

  PSI_INLINE double coordinate(const double* z, Index point, int q) const {
    return z ? z[point * warp_.sweep.columns + dimension(q).column] : 0;
  }

  const Warp& warp_;
  Stage& stage_;
};

// In every backward pass, W is the upstream gradient times the value without the factor `height`,
// which may be subnormal. Every formula is linear in W, so sweeps and splits each add their part.
class GapSums {
 public:
  PSI_INLINE GapSums(Warp& warp, const Pairs& pairs)
      : of_point(warp),
        squares_of_row(warp),
        warp_(warp),
        pairs_(pairs),
        stage_(warp.common<Stage>()) {}

  PSI_INLINE void begin_row() { PSI_EACH_DIM(q) squares_of_row[q] = 0; }

  PSI_INLINE void begin_pairs() { PSI_EACH_DIM(q) of_point[q] = 0; }

  PSI_INLINE void stage(int q, double gap) const { stage_.gaps[warp_.lane][q] = gap; }

  PSI_INLINE void add(int j, int q, double weight) {
    of_point[q] = fma(weight, stage_.gaps[j][q], of_point[q]);
    squares_of_row[q] = fma(weight, pairs_.squared_gap(j, q), squares_of_row[q]);
  }

  PairArray of_point;        // of W gap, over the staged pairs
  PairArray squares_of_row;  // of W gap², over all pairs

 private:
  struct alignas(16) Stage {
    double gaps[kTile][kPitch];
  };

  const Warp& warp_;
  const Pairs& pairs_;
  Stage& stage_;
};

struct LengthGradients {
  double own, other;  // for their logarithms
};

}  // namespace psi
