// Divides indices among threads, and gives each thread (a lane) its own arrays in device memory.
#pragma once

#include "numbers.cuh"

namespace psi {

// The indices that one launch takes.
struct Span {
  Index begin, end;
};

template <class Visit>
PSI_INLINE void for_each_index(Span span, Visit visit) {
  const Index threads = Index(gridDim.x) * blockDim.x;
  const Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  for (Index i = span.begin + thread; i < span.end; i += threads) visit(i);
}

// An array that is private to one lane. The lanes' entries interleave, so accesses coalesce.
template <class T>
struct Strided {
  T* first;
  Index stride;
  PSI_INLINE T& operator[](Index i) const { return first[i * stride]; }
  PSI_INLINE Strided from(Index i) const { return {first + i * stride, stride}; }
};
using LaneArray = Strided<double>;

// Hands out device memory in lines, which hold one number for each lane.
class Scratch {
 public:
  PSI_INLINE Scratch(double* memory, Index lines, Index lanes, Index lane)
      : next_(memory), lines_left_(lines), lanes_(lanes), lane_(lane) {}

  PSI_INLINE double* take(Index lines) {
    double* taken = next_;
    next_ += lines * lanes_;
    lines_left_ -= lines;
    if (lines_left_ < 0) __trap();  // the launch logic has miscounted
    return taken;
  }

  template <class T = double>
  PSI_INLINE Strided<T> lane_array(Index size) {
    const Index lines = (size * sizeof(T) + sizeof(double) - 1) / sizeof(double);
    return {reinterpret_cast<T*>(take(lines)) + lane_, lanes_};
  }

 private:
  double* next_;
  Index lines_left_;
  const Index lanes_, lane_;
};

// A lane's matrix.
struct Matrix {
  PSI_INLINE Matrix(Scratch& scratch, int rows, int columns)
      : entries(scratch.lane_array(Index(rows) * columns)), columns(columns) {}
  PSI_INLINE double& operator()(int q, int r) const { return entries[Index(q) * columns + r]; }
  LaneArray entries;
  int columns;
};

// A lane's lower triangular matrix.
struct Triangle {
  PSI_INLINE Triangle(Scratch& scratch, int order)
      : entries(scratch.lane_array(Index(order) * (order + 1) / 2)) {}
  PSI_INLINE double& operator()(int q, int r) const { return entries[Index(q) * (q + 1) / 2 + r]; }
  PSI_INLINE double& symmetric(int q, int r) const { return q < r ? (*this)(r, q) : (*this)(q, r); }
  LaneArray entries;
};

}  // namespace psi
