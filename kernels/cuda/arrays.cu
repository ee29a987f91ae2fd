// Array operations around the primitive: enough that no array need visit the host.
#include "numbers.cuh"

namespace psi {

constexpr int kOperands = 2;
constexpr int kKeptAxes = 4;
constexpr int kAxes = kKeptAxes + 3;

enum Operation : Index { kProduct = 0, kQuotient = 1, kWidth = 2 };

// target[slice, kept axes] += the sum over the other axes of the operation on the two operands.
// Each slice takes every `slices`th step along the first summed axis.
struct Contraction {
  double* target;
  const double* operands[kOperands];  // null is 1
  Index strides[kOperands][kAxes];    // in entries
  Index target_strides[kKeptAxes];
  Index sizes[kAxes];
  Index slices;  // more than one needs a packed target
  Index operation;
};

// To C-ordered float64.
struct Conversion {
  double* target;
  const char* source;
  Index strides[kKeptAxes];  // in bytes
  Index sizes[kKeptAxes];
  Index is_single;  // float32
};

// Copies the upper triangle of each matrix onto the lower.
struct Mirror {
  double* matrices;
  Index count, order;
};

// Lowers `first` to the index of any entry that is NaN or outside [low, high].
struct RangeCheck {
  const double* values;
  Index size;
  double low, high;
  unsigned long long* first;
};

template <class Visit>
PSI_INLINE void for_each_index(Index size, Visit visit) {
  const Index threads = Index(gridDim.x) * blockDim.x;
  for (Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x; i < size; i += threads) visit(i);
}

PSI_INLINE Index count_kept(const Index* sizes) {
  return sizes[0] * sizes[1] * sizes[2] * sizes[3];
}

struct Position {
  PSI_INLINE Position(Index i, const Index* sizes) {
#pragma unroll
    for (int axis = kKeptAxes - 1; axis >= 0; --axis) kept[axis] = i % sizes[axis], i /= sizes[axis];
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

}  // namespace psi

using psi::Index;

extern "C" __global__ void psi_contract(const psi::Contraction job) {
  const Index kept = psi::count_kept(job.sizes);
  const Index* summed = job.sizes + psi::kKeptAxes;
  psi::for_each_index(job.slices * kept, [&](Index i) {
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
  psi::for_each_index(psi::count_kept(job.sizes), [&](Index i) {
    const char* entry = job.source + psi::Position(i, job.sizes).offset(job.strides);
    job.target[i] = job.is_single ? double(*reinterpret_cast<const float*>(entry))
                                  : *reinterpret_cast<const double*>(entry);
  });
}

extern "C" __global__ void psi_mirror(const psi::Mirror job) {
  psi::for_each_index(job.count * job.order * job.order, [&](Index i) {
    const Index row = i / job.order % job.order, column = i % job.order;
    if (column < row) job.matrices[i] = job.matrices[i - (row - column) * (job.order - 1)];
  });
}

extern "C" __global__ void psi_check_range(const psi::RangeCheck job) {
  psi::for_each_index(job.size, [&](Index i) {
    if (!(job.low <= job.values[i] && job.values[i] <= job.high))
      atomicMin(job.first, static_cast<unsigned long long>(i));
  });
}
