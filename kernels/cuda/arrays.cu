// Array operations around the primitive: enough that no array need visit the host.
#include "numbers.cuh"

namespace psi {

constexpr int kOperands = 4;
constexpr int kKeptAxes = 3;
constexpr int kAxes = kKeptAxes + 2;

// target[slice, a, b, c] += scale * the sum over d and e of the operands' product.
// Each slice takes every `slices`th d.
struct Contraction {
  double* target;
  const double* operands[kOperands];  // null is 1
  Index strides[kOperands][kAxes];    // in entries
  Index sizes[kAxes];
  Index slices;
  double scale;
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

struct Position {
  PSI_INLINE Position(Index i, const Index* sizes) {
    c = i % sizes[2], i /= sizes[2];
    b = i % sizes[1], i /= sizes[1];
    a = i % sizes[0], slice = i / sizes[0];
  }
  PSI_INLINE Index offset(const Index* strides) const {
    return a * strides[0] + b * strides[1] + c * strides[2];
  }
  Index slice, a, b, c;
};

}  // namespace psi

using psi::Index;

extern "C" __global__ void psi_contract(const psi::Contraction job) {
  psi::for_each_index(job.slices * job.sizes[0] * job.sizes[1] * job.sizes[2], [&](Index i) {
    const psi::Position at(i, job.sizes);
    double total = 0;
    for (Index e = 0; e < job.sizes[4]; ++e) {
#pragma unroll 4
      for (Index d = at.slice; d < job.sizes[3]; d += job.slices) {
        double product = 1;
#pragma unroll
        for (int k = 0; k < psi::kOperands; ++k) {
          const Index* strides = job.strides[k];
          if (job.operands[k])
            product *= job.operands[k][at.offset(strides) + d * strides[3] + e * strides[4]];
        }
        total += product;
      }
    }
    job.target[i] += job.scale * total;
  });
}

extern "C" __global__ void psi_convert(const psi::Conversion job) {
  psi::for_each_index(job.sizes[0] * job.sizes[1] * job.sizes[2], [&](Index i) {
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
