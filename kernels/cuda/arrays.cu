// Contractions, sums, conversions and range checks, so that arrays can stay on the device.
#include "threads.cuh"

namespace psi {

constexpr int kOperands = 2;
constexpr int kKeptAxes = 4;
constexpr int kAxes = kKeptAxes + 3;
constexpr int kFolded = 8;

enum Operation : Index { kProduct = 0, kQuotient = 1, kWidth = 2 };

// target[slice, kept axes] += the sum over the other axes of the operation on the two operands.
// Each slice takes every `slices`th step along the first summed axis.
struct Contraction {
  Span span;
  double* target;
  const double* operands[kOperands];  // null is 1
  Index strides[kOperands][kAxes];    // in entries
  Index target_strides[kKeptAxes];
  Index sizes[kAxes];
  Index slices;  // more than one needs a packed target
  Index operation;
};

// Converts a strided array to C-ordered float64.
struct Conversion {
  Span span;
  double* target;
  const char* source;
  Index strides[kKeptAxes];  // in bytes
  Index sizes[kKeptAxes];
  Index is_single;  // float32
};

// Adds to each of several targets the sum of its slices. The span runs over the targets in turn.
struct Fold {
  Span span;
  double* targets[kFolded];
  const double* slices[kFolded];  // each is (count, size)
  Index counts[kFolded], sizes[kFolded];
};

// Raises `largest` to the magnitude of each value. Magnitudes are in the order of their bits.
struct Largest {
  Span span;
  const double* values;
  unsigned long long* largest;
};

// Adds each matrix's transpose to it.
struct Symmetrization {
  Span span;
  double* matrices;
  Index order;
};

// Lowers `first` to the index of any entry that is NaN or outside [low, high].
struct RangeCheck {
  Span span;
  const double* values;
  double low, high;
  unsigned long long* first;
};

struct Position {
  PSI_INLINE Position(Index i, const Index* sizes) {
#pragma unroll
    for (int axis = kKeptAxes - 1; axis >= 0; --axis)
      kept[axis] = i % sizes[axis], i /= sizes[axis];
    slice = i;
  }
  PSI_INLINE Index offset(const Index* strides) const {
    Index total = 0;
#pragma unroll
    for (int axis = 0; axis < kKeptAxes; ++axis) total += kept[axis] * strides[axis];
    return total;
  }
  Index slice, kept[kKeptAxes];
};

PSI_INLINE double combine(Index operation, double left, double right) {
  if (operation == kProduct) return left * right;
  return operation == kQuotient ? left / right : hypot(sqrt(left), right);
}

// A sum of short runs rounds less than one long run would.
PSI_INLINE double sum_in_runs(const double* first, Index count, Index stride) {
  constexpr int kRun = 32;
  double total = 0;
  for (Index begin = 0; begin < count; begin += kRun) {
    const Index end = begin + kRun < count ? begin + kRun : count;
    double run = 0;
#pragma unroll 8
    for (Index k = begin; k < end; ++k) run += first[k * stride];
    total += run;
  }
  return total;
}

}  // namespace psi

using psi::Index;

extern "C" __global__ void psi_contract(const psi::Contraction job) {
  const Index kept = job.sizes[0] * job.sizes[1] * job.sizes[2] * job.sizes[3];
  const Index* summed = job.sizes + psi::kKeptAxes;
  psi::for_each_index(job.span, [&](Index i) {
    const psi::Position at(i, job.sizes);
    double total = 0;
    for (Index c = 0; c < summed[2]; ++c) {
      for (Index b = 0; b < summed[1]; ++b) {
#pragma unroll 4
        for (Index a = at.slice; a < summed[0]; a += job.slices) {
          const auto operand = [&](int k) {
            const Index* steps = job.strides[k] + psi::kKeptAxes;
            const Index place = a * steps[0] + b * steps[1] + c * steps[2];
            return job.operands[k] ? job.operands[k][at.offset(job.strides[k]) + place] : 1.0;
          };
          total += psi::combine(job.operation, operand(0), operand(1));
        }
      }
    }
    job.target[at.slice * kept + at.offset(job.target_strides)] += total;
  });
}

extern "C" __global__ void psi_convert(const psi::Conversion job) {
  psi::for_each_index(job.span, [&](Index i) {
    const char* entry = job.source + psi::Position(i, job.sizes).offset(job.strides);
    job.target[i] = job.is_single ? double(*reinterpret_cast<const float*>(entry))
                                  : *reinterpret_cast<const double*>(entry);
  });
}

extern "C" __global__ void psi_fold(const psi::Fold job) {
  psi::for_each_index(job.span, [&](Index i) {
#pragma unroll
    for (int t = 0; t < psi::kFolded; i -= job.sizes[t++]) {
      if (0 <= i && i < job.sizes[t])
        job.targets[t][i] += psi::sum_in_runs(job.slices[t] + i, job.counts[t], job.sizes[t]);
    }
  });
}

extern "C" __global__ void psi_largest(const psi::Largest job) {
  unsigned long long largest = 0;
  psi::for_each_index(job.span, [&](Index i) {
    const unsigned long long bits = __double_as_longlong(fabs(job.values[i]));
    largest = bits > largest ? bits : largest;
  });
  atomicMax(job.largest, largest);
}

extern "C" __global__ void psi_symmetrize(const psi::Symmetrization job) {
  psi::for_each_index(job.span, [&](Index i) {
    const Index row = i / job.order % job.order, column = i % job.order;
    const Index opposite = i + (column - row) * (job.order - 1);
    if (row <= column) job.matrices[opposite] = job.matrices[i] += job.matrices[opposite];
  });
}

extern "C" __global__ void psi_check_range(const psi::RangeCheck job) {
  psi::for_each_index(job.span, [&](Index i) {
    if (!(job.low <= job.values[i] && job.values[i] <= job.high))
      atomicMin(job.first, static_cast<unsigned long long>(i));
  });
}
