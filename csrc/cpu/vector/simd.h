// The vector types that all CPU kernels are written over. They are the compiler's vector extensions, so
// operators, comparisons and ?: work lane by lane; only what those cannot say is an intrinsic.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(VITFAST_NEON)
#include <arm_neon.h>
#endif

#include "isa.h"

#define VITFAST_INLINE inline __attribute__((always_inline))

// A loop that must be unrolled, so that the vectors which it indexes stay in registers.
#define VITFAST_EACH(index, count) _Pragma("GCC unroll 32") for (int index = 0; index < (count); ++index)

// The checked build has 16 lanes and no AVX-512: it takes the portable branch of every #if on these two.
#if VITFAST_LANES == 16 && defined(__AVX512F__)
#define VITFAST_AVX512
#elif VITFAST_LANES == 8
#define VITFAST_AVX2
#endif

namespace vitfast::VITFAST_ISA {

constexpr Isa kIsa = Isa::VITFAST_ISA;
constexpr int kLanes = VITFAST_LANES;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

// With memcpy instead, GCC sends an array of vectors through the stack on its way to and from registers.
template <class Vector>
struct __attribute__((packed, may_alias)) Unaligned {
  Vector value;
};

template <class Vector = Floats>
VITFAST_INLINE Vector load(const void* from) {
  return static_cast<const Unaligned<Vector>*>(from)->value;
}

template <class Vector>
VITFAST_INLINE void store(void* to, Vector value) {
  static_cast<Unaligned<Vector>*>(to)->value = value;
}

// For a loaded vector with several uses, which GCC may otherwise load again at each.
VITFAST_INLINE Floats in_register(Floats value) {
#if defined(VITFAST_AVX512) || defined(VITFAST_AVX2)
  asm("" : "+v"(value));
#elif defined(VITFAST_NEON)
  asm("" : "+w"(value));
#endif
  return value;
}

// Goes through integers, so that a word which holds two bf16 values keeps its bits.
VITFAST_INLINE Floats splat(float value) { return (Floats)(Words{} + __builtin_bit_cast(uint32_t, value)); }

VITFAST_INLINE Ints lane_indices() {
  return []<int... lane>(std::integer_sequence<int, lane...>) { return Ints{lane...}; }
  (std::make_integer_sequence<int, kLanes>{});
}

VITFAST_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(VITFAST_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(VITFAST_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(VITFAST_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Both give `b` where either is NaN.
VITFAST_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
VITFAST_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
VITFAST_INLINE Ints max(Ints a, Ints b) { return a > b ? a : b; }

VITFAST_INLINE Floats abs(Floats value) { return (Floats)((Words)value & 0x7FFFFFFF); }

// Bit i is set where lane i of a comparison's result is true.
VITFAST_INLINE uint32_t lane_bits(Ints condition) {
#if defined(VITFAST_AVX512)
  return _mm512_movepi32_mask((__m512i)condition);
#elif defined(VITFAST_AVX2)
  return _mm256_movemask_ps((__m256)condition);
#elif defined(VITFAST_NEON)
  return vaddvq_u32((Words)(condition >> 31) & Words{1, 2, 4, 8});
#else
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= uint32_t{condition[lane] < 0} << lane;
  return bits;
#endif
}

// Lane i of the result is lane `Source{}(i)` of `a` followed by `b`.
template <class Source, int... lane>
VITFAST_INLINE Floats shuffle(Floats a, Floats b, Source, std::integer_sequence<int, lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source{}(lane)...);
#else
  return __builtin_shuffle(a, b, Ints{Source{}(lane)...});
#endif
}

template <class Source>
VITFAST_INLINE Floats shuffle(Floats a, Floats b, Source source) {
  return shuffle(a, b, source, std::make_integer_sequence<int, kLanes>{});
}

template <int kHalf = kLanes / 2>
VITFAST_INLINE float sum_lanes(Floats value) {
  value += shuffle(value, value, [](int lane) { return lane ^ kHalf; });
  if constexpr (kHalf > 1) return sum_lanes<kHalf / 2>(value);
  return value[0];
}

template <int kHalf = kLanes / 2>
VITFAST_INLINE int32_t max_lanes(Ints value) {
  value = max(value, (Ints)shuffle((Floats)value, (Floats)value, [](int lane) { return lane ^ kHalf; }));
  if constexpr (kHalf > 1) return max_lanes<kHalf / 2>(value);
  return value[0];
}

// A minimax fit of 2^f on [-1/2, 1/2], from the highest power down.
constexpr float kExp2Terms[] = {1.32647275e-3f, 9.67151299e-3f, 5.55073358e-2f,
                                2.40222424e-1f, 6.93147004e-1f, 1.0f};

// 2^x in place, for x between -126 and 126, to about 2e-7.
template <int kCount>
VITFAST_INLINE void exp2_bounded(Floats (&x)[kCount]) {
  constexpr float kRounder = 0x1.8p23f;
  Floats shifted[kCount], fraction[kCount];
  VITFAST_EACH(i, kCount) {
    shifted[i] = x[i] + kRounder;  // its low bits: the nearest whole number
    fraction[i] = x[i] - (shifted[i] - kRounder);
    x[i] = splat(kExp2Terms[0]);
  }
  VITFAST_EACH(term, 5) {
    VITFAST_EACH(i, kCount) x[i] = fma(x[i], fraction[i], splat(kExp2Terms[term + 1]));
  }
  VITFAST_EACH(i, kCount) x[i] = (Floats)((Words)x[i] + ((Words)shifted[i] << 23));
}

// e^x in place, for x <= 0, to about 2e-7. Results under 2^-100 become zero, which keeps denormals out of
// later products. It is one long dependent chain, so several vectors take each step together.
template <int kCount>
VITFAST_INLINE void exp_nonpositive(Floats (&x)[kCount]) {
  constexpr float kLog2E = 1.44269504f, kRounder = 0x1.8p23f + 127;
  Floats whole[kCount], fraction[kCount];
  for (int i = 0; i < kCount; ++i) {
    const Floats shifted = fma(x[i], splat(kLog2E), splat(kRounder));  // its low bits: the biased exponent
    const Ints tiny = x[i] < -69.0f;
    whole[i] = tiny ? Floats{} : (Floats)((Words)shifted << 23);
    fraction[i] = tiny ? Floats{} : fma(x[i], splat(kLog2E), kRounder - shifted);
    x[i] = splat(kExp2Terms[0]);
  }
  VITFAST_EACH(term, 5) {
    for (int i = 0; i < kCount; ++i) x[i] = fma(x[i], fraction[i], splat(kExp2Terms[term + 1]));
  }
  for (int i = 0; i < kCount; ++i) x[i] *= whole[i];
}

// The lowest byte of each lane. GCC would convert lane by lane.
VITFAST_INLINE Bytes low_bytes(Words words) {
#if defined(VITFAST_AVX512)
  return (Bytes)_mm512_cvtepi32_epi8((__m512i)words);
#elif defined(VITFAST_AVX2)
  const __m256i halves = _mm256_shuffle_epi8((__m256i)words, _mm256_set1_epi32(0x0C080400));
  return (Bytes)_mm_cvtsi128_si64(
      _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
#elif defined(VITFAST_NEON)
  return (Bytes)((Words)vqtbl1q_u8((uint8x16_t)words, (uint8x16_t)vdupq_n_u32(0x0C080400)))[0];
#else
  return __builtin_convertvector(words, Bytes);
#endif
}

VITFAST_INLINE Floats from_bf16(Halves value) {
#if defined(VITFAST_AVX512)
  return (Floats)((Words)_mm512_cvtepu16_epi32((__m256i)value) << 16);
#elif defined(VITFAST_AVX2)
  return (Floats)((Words)_mm256_cvtepu16_epi32((__m128i)value) << 16);
#elif defined(VITFAST_NEON)
  return (Floats)vshll_n_u16(value, 16);
#else
  return (Floats)(__builtin_convertvector(value, Words) << 16);
#endif
}

// Rounds to nearest even, and leaves the result as float32.
VITFAST_INLINE Floats round_to_bf16(Floats value) {
  const Words bits = (Words)value;
  const Words rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000;
  return (Floats)(value == value ? rounded : Words{} + 0x7FC00000);
}

VITFAST_INLINE Floats flush_subnormals(Floats value) {
  const Words bits = (Words)value;
  return (Floats)((bits & 0x7F800000) == 0 ? bits & 0x80000000 : bits);
}

VITFAST_INLINE bool has_subnormals(Floats value) {
#ifdef VITFAST_AVX512
  return _mm512_fpclass_ps_mask(value, 0x20);
#else
  return lane_bits((Words)flush_subnormals(value) != (Words)value);
#endif
}

// The upper half of each lane.
VITFAST_INLINE Halves high_halves(Floats value) {
#ifdef VITFAST_AVX2
  const auto low = (__m256i)((Words)value >> 16);
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
#else
  return __builtin_convertvector((Words)value >> 16, Halves);
#endif
}

// For the operands of a bf16 product. A subnormal may become zero, as it does in every such instruction.
VITFAST_INLINE Halves to_bf16_flushing(Floats value) {
#ifdef VITFAST_AVX512
  if (uses(kAvx512Bf16)) [[likely]] {
    Halves rounded;
    asm volatile("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(value));  // volatile keeps it inside the `if`
    return rounded;
  }
#endif
  return high_halves(round_to_bf16(value));
}

// Rounds as torch does, subnormals included.
VITFAST_INLINE Halves to_bf16(Floats value) {
#ifdef VITFAST_AVX512
  if (!has_subnormals(value)) [[likely]] {
    return to_bf16_flushing(value);
  }
#endif
  return high_halves(round_to_bf16(value));
}

VITFAST_INLINE Floats from_fp16(Halves value) {
  const Ints bits = __builtin_convertvector(value, Ints), size = bits & 0x7FFF;
  const Ints normal = (size << 13) + (size < 0x7C00 ? Ints{} + (112 << 23) : Ints{} + (224 << 23));
  const Ints subnormal = (Ints)(__builtin_convertvector(size, Floats) * 0x1p-24f);
  return (Floats)((Words)(size < 0x400 ? subnormal : normal) | (Words)(bits & 0x8000) << 16);
}

// Rounds to nearest even. Adding 1/2 makes the hardware do that for a subnormal result.
VITFAST_INLINE Halves to_fp16(Floats value) {
  const Words size = (Words)value & 0x7FFFFFFF;
  const Words normal = (size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13;
  const Words subnormal = (Words)((Floats)size + 0.5f) - 0x3F000000;
  const Words rounded = size < (113 << 23) ? subnormal : normal < 0x7C00 ? normal : Words{} + 0x7C00;
  return __builtin_convertvector((value == value ? rounded : Words{} + 0x7E00) | ((Words)value >> 31 << 15),
                                 Halves);
}

// An operand of a bf16 product: each word holds one bf16 from `low` and one from `high`.
VITFAST_INLINE Floats interleave_bf16(Floats low, Floats high) {
#ifdef VITFAST_AVX512
  if (uses(kAvx512Bf16)) [[likely]] {
    __m512i halves;  // all of `low`, then all of `high`
    asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(low), "v"(high));
    return (Floats)_mm512_permutexvar_epi16((__m512i)(lane_indices() * 0x10001 + (kLanes << 16)), halves);
  }
#endif
  return (Floats)((Words)round_to_bf16(low) >> 16 | (Words)round_to_bf16(high));
}

// Transposes kLanes x kLanes words: swaps the off-diagonal blocks of each size in turn. Squares of 4 x 4
// are done by interleaving, which every processor does in one instruction.
template <int kBlock = kLanes / 2>
VITFAST_INLINE void transpose_lanes(Floats (&rows)[kLanes]) {
  if constexpr (kBlock >= 4) {
    VITFAST_EACH(i, kLanes) {
      if (i & kBlock) continue;
      const Floats a = rows[i], b = rows[i + kBlock];
      rows[i] = shuffle(a, b, [](int lane) { return lane & kBlock ? kLanes + lane - kBlock : lane; });
      rows[i + kBlock] =
          shuffle(a, b, [](int lane) { return lane & kBlock ? kLanes + lane : lane + kBlock; });
    }
    transpose_lanes<kBlock / 2>(rows);
  } else {
    const auto low = [](int lane) { return lane % 2 * kLanes + lane / 4 * 4 + lane % 4 / 2; };
    const auto high = [](int lane) { return lane % 2 * kLanes + lane / 4 * 4 + lane % 4 / 2 + 2; };
    VITFAST_EACH(square, kLanes / 4) {
      Floats* row = rows + 4 * square;
      const Floats a = shuffle(row[0], row[2], low), b = shuffle(row[1], row[3], low);
      const Floats c = shuffle(row[0], row[2], high), d = shuffle(row[1], row[3], high);
      row[0] = shuffle(a, b, low), row[1] = shuffle(a, b, high);
      row[2] = shuffle(c, d, low), row[3] = shuffle(c, d, high);
    }
  }
}

}  // namespace vitfast::VITFAST_ISA
