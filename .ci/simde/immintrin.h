// Stands in for the compiler's header, so that the AVX-512 code builds for any x86-64 processor.
#pragma once

#include <xmmintrin.h>

#include <cstdint>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>
#include <simde/x86/avx512/mov.h>
#include <simde/x86/avx512/permutex2var.h>
#include <simde/x86/avx512/sqrt.h>

// SIMDe 0.7 lacks these two.
using __mmask8 = uint8_t;
#ifndef _mm512_maskz_sqrt_pd
#define _mm512_maskz_sqrt_pd(mask, x) _mm512_maskz_mov_pd(mask, _mm512_sqrt_pd(x))
#endif

#define __AVX512F__ 1  // only now, or SIMDe would use the real instructions
