// Working memory that can be counted without being allocated, so that plans are exact.
#pragma once

#include <algorithm>
#include <vector>

#include "parallel/aligned.hpp"
#include "parallel/simd.hpp"

namespace psi {

inline Index divide_up(Index count, Index step) { return (count + step - 1) / step; }
inline Index round_up(Index count, Index step) { return divide_up(count, step) * step; }

// A view of `count` lines of `width` vectors each. The word "row" is kept for the N inputs.
struct Table {
  Vec* data = nullptr;
  Index count = 0;
  Index width = 0;

  Vec* operator[](Index line) const { return data + line * width; }
  Table part(Index first, Index lines) const { return {(*this)[first], lines, width}; }
  void clear() const { std::fill_n(data, count * width, Vec{}); }
};

class Workspace {
 public:
  enum Mode { kCountOnly, kAllocate };
  explicit Workspace(Mode mode) : mode_(mode) {}

  Table table(Index count, Index width) {
    const size_t size = count * width * sizeof(Vec);
    bytes_ += size;
    if (mode_ == kCountOnly) return {nullptr, count, width};
    if (small_used_ + count * width <= kSmallVectors) {
      small_used_ += count * width;
      return {small_ + small_used_ - count * width, count, width};
    }
    owned_.push_back(allocate_aligned(size));
    return {static_cast<Vec*>(owned_.back().get()), count, width};
  }

  // A table with a block's rows along the lanes. The odd width avoids cache-set conflicts.
  Table by_row(Index count, Index vectors) { return table(count, vectors + 1); }

  double* doubles(Index count) { return lanes(table(1, divide_up(count, kLanes)).data); }

  Index bytes() const { return bytes_; }

 private:
  // The first small tables lie on the stack, as allocating them would be most of a small call.
  // AddressSanitizer sees the bounds of allocations only.
#if defined(__SANITIZE_ADDRESS__)
  static constexpr Index kSmallVectors = 1;
#else
  static constexpr Index kSmallVectors = 16384 / sizeof(Vec);
#endif

  alignas(kCacheLine) Vec small_[kSmallVectors];
  Index small_used_ = 0;
  Mode mode_;
  Index bytes_ = 0;
  std::vector<AlignedBytes> owned_;
};

}  // namespace psi
