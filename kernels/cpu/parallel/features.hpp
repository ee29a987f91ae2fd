// Which instruction sets this processor has, and its operating system saves the registers of.
// It does not use __builtin_cpu_supports, whose runtime Windows lacks.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace psi {

struct Features {
  bool avx2 = false;    // with FMA
  bool avx512 = false;  // F and DQ
};

inline Features find_features() {
  Features found;
#if defined(__x86_64__)
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !has(ecx, bit_OSXSAVE | bit_AVX | bit_FMA) ||
      !__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx))
    return found;
  // macOS saves AVX-512's registers only after their first use, so it stays with AVX2.
  constexpr unsigned kAvxRegisters = 0x06, kAvx512Registers = 0xe0;
  unsigned saved;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));
  found.avx2 = has(saved, kAvxRegisters) && has(ebx, bit_AVX2);
  found.avx512 = found.avx2 && has(saved, kAvx512Registers) && has(ebx, bit_AVX512F | bit_AVX512DQ);
#endif
  return found;
}

}  // namespace psi
