// The vector units of x86, which also serve the plain build. Instructions that come with neither AVX2 nor
// AVX-512 are in assembly, so that they need no build of their own. The checked build spells them out.
#pragma once

#include "cpu/product/vector_tile.h"

namespace vitfast::VITFAST_ISA {

// As in the instruction, the upper pair is added first, and any subnormal operand or sum counts as zero.
struct Bf16Dot : Float32Dot {
  static VITFAST_INLINE Sums add(Sums sums, Floats x, Floats w) {
#ifdef VITFAST_AVX512
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(x), "v"(w));
    return sums;
#else
    return spelled_out(sums, x, w);
#endif
  }

  __attribute__((noinline)) static Sums spelled_out(Sums sums, Floats x, Floats w) {
    sums = flush_subnormals(sums);
    for (const int shift : {0, 16}) {
      const auto half = [&](Floats words) {
        return flush_subnormals((Floats)((Words)words << shift & 0xFFFF0000));
      };
      sums = flush_subnormals(fma(half(x), half(w), sums));
    }
    return sums;
  }
};

// Inputs are unsigned and weights signed. Sums may wrap: what is left after the offset does not.
struct VnniDot : Float32Dot {
  using Sums = Words;
  static VITFAST_INLINE Sums add(Sums sums, Floats x, Floats w) {
#if defined(VITFAST_AVX512)
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(w));
#elif defined(VITFAST_AVX2) && !defined(VITFAST_EMULATED)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(x), "x"(w));
#else
    sums = spelled_out(sums, x, w);
#endif
    return sums;
  }

  __attribute__((noinline)) static Sums spelled_out(Sums sums, Floats x, Floats w) {
    for (const int shift : {0, 8, 16, 24}) {
      sums += ((Words)x >> shift & 0xFF) * (Words)((Ints)((Words)w << (24 - shift)) >> 24);
    }
    return sums;
  }
};

// The dot products of the int16 pairs in each word of `a` and `b`.
VITFAST_INLINE Words dot_int16(Floats a, Floats b) {
#if defined(VITFAST_AVX512)
  return (Words)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(VITFAST_AVX2)
  return (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  const auto low = [](Floats words) { return (Ints)((Words)words << 16) >> 16; };
  return (Words)(low(a) * low(b) + ((Ints)a >> 16) * ((Ints)b >> 16));
#endif
}

// Keeps a sum in its register, where GCC would regroup a turn's integer additions and run out of them.
VITFAST_INLINE Words add_at_once(Words sums, Words terms) {
  return (Words)in_register((Floats)(sums + terms));
}

// The even bytes, then the odd ones, as int16.
struct WidenedInt8Dot : VnniDot {
  static constexpr int kHalves = 2;
  static VITFAST_INLINE Floats weights(Words words, int half) {
    return (Floats)((Shorts)(half ? words : words << 8) >> 8);
  }
  static VITFAST_INLINE Floats input(const float* words, int half) {
    const auto pairs = (UnsignedShorts)splat(*words);
    return (Floats)(half ? pairs >> 8 : pairs & 0xFF);
  }
  static VITFAST_INLINE Sums add(Sums sums, Floats x, Floats w) { return add_at_once(sums, dot_int16(x, w)); }
};

// `vpmaddubsw` sums two products in 16 bits, which is exact if the two weights sum to no more than 128 in
// size.
struct PairedInt8Dot : VnniDot {
  static VITFAST_INLINE Sums add(Sums sums, Floats x, Floats w) {
#if defined(VITFAST_AVX512)
    const auto pairs = (Floats)_mm512_maddubs_epi16((__m512i)x, (__m512i)w);
#elif defined(VITFAST_AVX2)
    const auto pairs = (Floats)_mm256_maddubs_epi16((__m256i)x, (__m256i)w);
#else
    const auto half = [&](int odd) {
      return (UnsignedShorts)WidenedInt8Dot::weights((Words)w, odd) * ((UnsignedShorts)x >> 8 * odd & 0xFF);
    };
    const auto pairs = (Floats)(half(0) + half(1));
#endif
    return add_at_once(sums, dot_int16(pairs, (Floats)(Words{} + 0x10001)));
  }
};

}  // namespace vitfast::VITFAST_ISA
