// The register tile of every vector unit, and the loops that lay it over a block.
//
// A tile is kRows x kVectors vectors of sums. Each step loads kVectors vectors of B, and multiplies them by
// one word from each row of A. A `Dot` says how. Where no instruction multiplies such words whole, a step
// takes them in two halves.
#pragma once

#include <array>

#include "cpu/product/unit.h"

namespace vitfast::VITFAST_ISA {

// The sums, a row of B and a word of A fill the register file: 24 of its 32 are sums, or 12 of its 16.
constexpr int kRegisters = kIsa == Isa::avx512 || kIsa == Isa::neon ? 32 : 16;
constexpr int kTileSums = kRegisters * 3 / 4, kGroupVectors = kGroup / kLanes;
constexpr int kTileVectors = kIsa == Isa::avx512 ? 3 : kGroupVectors;
constexpr int kTileRows = kTileSums / kTileVectors;
constexpr int kTurnSteps = 4;

// Where the operands of one tile start. In a packed block, the stride between steps of B is a constant.
template <bool kPacked>
struct Cursor {
  const float *a, *b;
  int64_t a_row, b_step, b_group;

  VITFAST_INLINE Cursor(const Block& block, int64_t row, int64_t column)
      : a(block.a + row * block.a_row_stride),
        b(block.b + column / kGroup * block.b_group_stride + column % kGroup),
        a_row(block.a_row_stride),
        b_step(block.b_step_stride),
        b_group(block.b_group_stride) {}

  VITFAST_INLINE const float* input(int row) const { return a + row * a_row; }
  VITFAST_INLINE Words weights(int vector) const {
    if constexpr (!kPacked) return load<Words>(b + vector * kLanes);
    return load<Words>(b + vector / kGroupVectors * b_group + vector % kGroupVectors * kLanes);
  }
  VITFAST_INLINE void advance(int words) { a += words, b += kPacked ? kGroup : b_step; }
  VITFAST_INLINE void skip(int64_t steps) { a += steps, b += steps * kGroup; }  // packed, and of one word
};

template <class Sums, int kRows, int kVectors>
VITFAST_INLINE void store_sums(Sums (&sums)[kRows][kVectors], Matrix c, bool accumulates) {
  VITFAST_EACH(row, kRows) {
    asm("" : "+r"(c.data));  // or GCC works out every address beforehand, and spills them
    if (accumulates) {
      VITFAST_EACH(i, kVectors) sums[row][i] += load<Sums>(c.data + i * kLanes);
    }
    VITFAST_EACH(i, kVectors) store(c.data + i * kLanes, sums[row][i]);
    c.data += c.stride;
  }
}

template <class Dot, bool kOnlyLive = false>
struct VectorTile {
  using Live = VectorTile<Dot, true>;

  template <int kRows, int kVectors, bool kPacked>
  static VITFAST_INLINE void multiply(Block& block, int64_t first_row, int64_t column) {
    typename Dot::Sums sums[kRows][kVectors];
    VITFAST_EACH(i, kRows * kVectors) sums[i / kVectors][i % kVectors] = typename Dot::Sums{};
    Cursor<kPacked> at(block, first_row, column);
    const Cursor<kPacked> first = at;
    const int32_t* live = block.live;
    const auto step = [&]() __attribute__((always_inline)) {
      if constexpr (kOnlyLive) at = first, at.skip(*++live);
      VITFAST_EACH(half, Dot::kHalves) {
        Floats weights[kVectors];
        VITFAST_EACH(i, kVectors) weights[i] = in_register(Dot::weights(at.weights(i), half));
        VITFAST_EACH(row, kRows) {
          const auto input = Dot::input(at.input(row), half);
          VITFAST_EACH(i, kVectors) sums[row][i] = Dot::add(sums[row][i], input, weights[i]);
          // Or GCC loads the next rows early, and has no registers left.
          if constexpr (kIsa == Isa::neon) asm volatile("" ::: "memory");
        }
      }
      at.advance(Dot::kInputWords);
    };
    int64_t left = kOnlyLive ? *live : block.steps;
    if constexpr (kPacked) {
      for (; left >= kTurnSteps; left -= kTurnSteps) {
        block.ahead.advance();
        VITFAST_EACH(i, kTurnSteps) step();
        asm("" : "+m"(block.ahead));  // it stays in memory, since the rows' addresses need the registers
      }
#pragma GCC unroll 1
      for (; left > 0; --left) step();
    } else {
#pragma GCC unroll 2
      for (; left > 0; --left) step();
    }
    store_sums(sums, block.c.from(first_row, column), block.accumulates);
  }
};

template <class Tile, int kRows>
void multiply_rows(Block& block) {
  if constexpr (kTileVectors > kGroupVectors) {
    if (block.columns == kTileVectors * kLanes)
      return Tile::template multiply<kRows, kTileVectors, true>(block, 0, 0);
  }
  for (int64_t column = 0; column < block.columns; column += kGroup) {
    Tile::template multiply<kRows, kGroupVectors, true>(block, 0, column);
  }
}

template <class Tile>
void multiply_tile(Block& block) {
  static constexpr auto kByRows = []<int... index>(std::integer_sequence<int, index...>) {
    return std::array{multiply_rows<Tile, index + 1>...};
  }(std::make_integer_sequence<int, kTileRows>{});
  kByRows[block.rows - 1](block);
}

// kVectors of columns, from `row` down: tiles of kRows while they fit, then smaller ones.
template <class Tile, int kVectors, int kRows = std::min(kTileSums / kVectors, kIsa == Isa::neon ? 6 : 8)>
__attribute__((noinline)) void multiply_down(Block& block, int64_t row, int64_t column,
                                             Prefetcher* prefetcher) {
  for (; row + kRows <= block.rows; row += kRows) {
    prefetcher->advance(ceil_div(kRows * kVectors * kLanes, 64));
    Tile::template multiply<kRows, kVectors, false>(block, row, column);
  }
  if constexpr (kRows > 1) {
    if (row < block.rows)
      multiply_down<Tile, kVectors, (kRows > 4 ? 4 : kRows / 2)>(block, row, column, prefetcher);
  }
}

template <class Tile, int kVectors = kRegisters / 8>
void multiply_across(Block& block, Prefetcher* prefetcher, int64_t column) {
  for (; block.columns - column > (kVectors - 1) * kLanes; column += kVectors * kLanes) {
    multiply_down<Tile, kVectors>(block, 0, column, prefetcher);
  }
  if constexpr (kVectors > 1) {
    if (column < block.columns) multiply_across<Tile, kVectors - 1>(block, prefetcher, column);
  }
}

// kInput is the dtype of A. A block of B is 24 KB, or as deep as a float32 one if it is widened.
template <class Tile, Dtype kInput, int kPerWord>
constexpr Unit vector_unit(const char* name) {
  constexpr int64_t kInputWords = kPerWord * item_size(kInput) / 4;
  Unit unit{name,
            kInput,
            kPerWord,
            kTileRows,
            48,
            128 / kInputWords,
            kTurnSteps * kTileVectors * kLanes,
            multiply_tile<Tile>};
  if constexpr (kInputWords == 1 && kInput != Dtype::uint8) {
    unit.multiply_any = [](Block& block, Prefetcher* prefetcher) {
      multiply_across<Tile>(block, prefetcher, 0);
    };
    if constexpr (requires { typename Tile::Live; }) unit.multiply_live = multiply_tile<typename Tile::Live>;
  }
  return unit;
}

struct Float32Dot {
  using Sums = Floats;
  static constexpr int kHalves = 1, kInputWords = 1;
  static VITFAST_INLINE Floats weights(Words words, int) { return (Floats)words; }
#ifdef VITFAST_NEON  // which multiplies by one lane, and so needs no broadcast
  static VITFAST_INLINE float input(const float* words, int) { return *words; }
  static VITFAST_INLINE Sums add(Sums sums, float x, Floats w) {
    asm("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sums) : "w"(w), "w"(x));
    return sums;
  }
#else
  static VITFAST_INLINE Floats input(const float* words, int) { return splat(*words); }
  static VITFAST_INLINE Sums add(Sums sums, Floats x, Floats w) {
#if defined(VITFAST_AVX512) || defined(VITFAST_AVX2)
    // Given the choice of three forms, GCC moves the sums about and spills them.
    asm("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(x), "v"(w));
    return sums;
#else
    return fma(x, w, sums);
#endif
  }
#endif
};

// bf16 weights with float32 inputs.
struct WidenedBf16Dot : Float32Dot {
  static constexpr int kHalves = 2, kInputWords = 2;
  static VITFAST_INLINE Floats weights(Words words, int half) {
    return (Floats)(half ? words & 0xFFFF0000 : words << 16);
  }
  static VITFAST_INLINE auto input(const float* words, int half) {
    return Float32Dot::input(words + half, 0);
  }
};

}  // namespace vitfast::VITFAST_ISA
