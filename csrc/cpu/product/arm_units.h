// The units of Arm. Instructions past Armv8.0 are in assembly, so that they need no build of their own.
#pragma once

#include "cpu/product/vector_tile.h"

#define VITFAST_ARM_EXTENSIONS ".arch armv8.2-a+dotprod+i8mm+bf16\n"

namespace vitfast::VITFAST_ISA {

// Two products of bytes from -127 to 127 sum within 16 bits.
struct WidenedInt8Dot : Float32Dot {
  using Sums = Words;
  static VITFAST_INLINE int8x16_t input(const float* words, int) { return (int8x16_t)splat(*words); }
  static VITFAST_INLINE Sums add(Sums sums, int8x16_t x, Floats w) {
    const int16x8_t low = vmull_s8(vget_low_s8(x), vget_low_s8((int8x16_t)w));
    return (Words)vpadalq_s16((int32x4_t)sums, vpaddq_s16(low, vmull_high_s8(x, (int8x16_t)w)));
  }
};

struct Int8Dot : Float32Dot {
  using Sums = Words;
  static VITFAST_INLINE Sums add(Sums sums, float x, Floats w) {
    asm(VITFAST_ARM_EXTENSIONS "sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(w), "w"(x));
    return sums;
  }
};

struct Int8Square {
  using Sums = Words;
  static VITFAST_INLINE Sums add(Sums sums, Words x, Words w) {
    asm(VITFAST_ARM_EXTENSIONS "smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(x), "w"(w));
    return sums;
  }
};

struct Bf16Square {
  using Sums = Floats;
  static VITFAST_INLINE Sums add(Sums sums, Words x, Words w) {
    asm(VITFAST_ARM_EXTENSIONS "bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(x), "w"(w));
    return sums;
  }
};

// The matrix instructions multiply two rows by two columns, two steps at once, into a square of four sums.
// So two steps of B are interleaved on their way in, and the squares are sorted into rows on their way out.
// An odd last row is multiplied twice, and an odd last step is paired with zeros.
template <class Square>
struct SquareTile {
  template <int kRows, int kVectors, bool kPacked>
  static VITFAST_INLINE void multiply(Block& block, int64_t first_row, int64_t column) {
    using Sums = typename Square::Sums;
    constexpr int kPairs = (kRows + 1) / 2;
    Sums squares[kPairs][2 * kVectors];
    VITFAST_EACH(i, kPairs * 2 * kVectors) squares[i % kPairs][i / kPairs] = Sums{};
    Cursor<kPacked> at(block, first_row, column);
    const auto two_steps = [&](bool is_whole) __attribute__((always_inline)) {
      Cursor<kPacked> next = at;
      next.advance(1);
      const auto words = [&](int row) {
        row = std::min(row, kRows - 1);
        if (is_whole) return load<uint32x2_t>(at.input(row));
        return uint32x2_t{load<uint32_t>(at.input(row)), 0};
      };
      Words inputs[kPairs];
      VITFAST_EACH(pair, kPairs) inputs[pair] = vcombine_u32(words(2 * pair), words(2 * pair + 1));
      VITFAST_EACH(i, kVectors) {
        asm volatile("" ::: "memory");  // or GCC loads all of B first, and has no registers left
        const Words first = at.weights(i), second = is_whole ? next.weights(i) : Words{};
        VITFAST_EACH(half, 2) {
          const Words w = half ? vzip2q_u32(first, second) : vzip1q_u32(first, second);
          VITFAST_EACH(pair, kPairs) {
            squares[pair][2 * i + half] = Square::add(squares[pair][2 * i + half], inputs[pair], w);
          }
        }
      }
      at = next, at.advance(1);
    };
    Lookahead ahead = block.ahead;
    int64_t left = block.steps;
    for (; left >= kTurnSteps; left -= kTurnSteps) {
      if (kPacked) ahead.advance();
      VITFAST_EACH(i, kTurnSteps / 2) two_steps(true);
    }
    block.ahead = ahead;
    for (; left >= 2; left -= 2) two_steps(true);
    if (left) two_steps(false);

    Sums sums[kRows][kVectors];
    VITFAST_EACH(row, kRows) {
      VITFAST_EACH(i, kVectors) {
        const auto left = (uint64x2_t)squares[row / 2][2 * i],
                   right = (uint64x2_t)squares[row / 2][2 * i + 1];
        sums[row][i] = (Sums)(row % 2 ? vzip2q_u64(left, right) : vzip1q_u64(left, right));
      }
    }
    store_sums(sums, block.c.from(first_row, column), block.accumulates);
  }
};

}  // namespace vitfast::VITFAST_ISA
