// Memory that starts on a cache line. C++17's aligned `new` is missing before macOS 10.13, where an
// ordinary `new` of a type that holds vectors would give too little alignment.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#if defined(_WIN32)
#include <malloc.h>
#endif

namespace psi {

constexpr size_t kCacheLine = 64;

struct FreeAligned {
  void operator()(void* memory) const {
#if defined(_WIN32)
    _aligned_free(memory);
#else
    free(memory);
#endif
  }
};
using AlignedBytes = std::unique_ptr<void, FreeAligned>;

inline AlignedBytes allocate_aligned(size_t size) {
#if defined(_WIN32)
  void* memory = _aligned_malloc(size, kCacheLine);
  if (!memory) throw std::bad_alloc();
#else
  void* memory = nullptr;
  if (posix_memalign(&memory, kCacheLine, size)) throw std::bad_alloc();
#endif
  return AlignedBytes(memory);
}

struct DeleteAligned {
  template <class Object>
  void operator()(Object* object) const {
    object->~Object();
    FreeAligned()(object);
  }
};
template <class Object>
using Aligned = std::unique_ptr<Object, DeleteAligned>;

// This takes the place of std::make_unique.
template <class Object, class... Arguments>
Aligned<Object> make_aligned(Arguments&&... arguments) {
  static_assert(alignof(Object) <= kCacheLine);
  AlignedBytes memory = allocate_aligned(sizeof(Object));
  Aligned<Object> object(new (memory.get()) Object(std::forward<Arguments>(arguments)...));
  static_cast<void>(memory.release());
  return object;
}

template <class Object>
struct AlignedAllocator {
  using value_type = Object;
  AlignedAllocator() = default;
  template <class Other>
  AlignedAllocator(const AlignedAllocator<Other>&) {}
  Object* allocate(size_t count) {
    return static_cast<Object*>(allocate_aligned(count * sizeof(Object)).release());
  }
  void deallocate(Object* memory, size_t) { FreeAligned()(memory); }
  bool operator==(const AlignedAllocator&) const { return true; }
  bool operator!=(const AlignedAllocator&) const { return false; }
};
template <class Object>
using AlignedVector = std::vector<Object, AlignedAllocator<Object>>;

}  // namespace psi
