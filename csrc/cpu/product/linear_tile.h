// The dense product's register tile, once for every precision.
//
// A tile is up to kTileRows x 3 vectors of sums. Each step loads three vectors of a strip of the weight, and
// multiplies them by one broadcast word from each row of x. A word of the weight is one float32, two bf16 or
// four int8 values, neighbours along the summed dimension. Where no instruction multiplies such words whole,
// a step takes them in two halves.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/product/linear.h"
#include "cpu/vector/simd.h"

namespace vitfast::VITFAST_ISA {

// Sums, three vectors of weights and a broadcast fill the register file: 24 + 4 of 32, or 12 + 4 of 16.
constexpr int kTileRows = kLanes == 16 ? 8 : 4;
constexpr int kTileWidth = 3 * kLanes;

struct Float32Dot {
  using Sums = Floats;
  static constexpr int kHalves = 1, kInputWords = 1;
  static VITFAST_INLINE Floats weights(Words words, int) { return (Floats)words; }
  static VITFAST_INLINE Floats input(const float* words, int) { return splat(*words); }
  static VITFAST_INLINE Sums add(Sums sums, Floats x, Floats w) { return fma(x, w, sums); }
};

struct Bf16Dot : Float32Dot {
  static VITFAST_INLINE Sums add(Sums sums, Floats x, Floats w) { return dot_bf16(x, w, sums); }
};

// bf16 weights with float32 inputs.
struct WidenedBf16Dot : Float32Dot {
  static constexpr int kHalves = 2, kInputWords = 2;
  static VITFAST_INLINE Floats weights(Words words, int half) {
    return (Floats)(half ? words & 0xFFFF0000 : words << 16);
  }
  static VITFAST_INLINE Floats input(const float* words, int half) { return splat(words[half]); }
};

// Inputs are unsigned and weights signed. Sums may wrap: what is left after the offset does not.
struct VnniDot : Float32Dot {
  using Sums = Words;
  static VITFAST_INLINE Sums add(Sums sums, Floats x, Floats w) { return dot_int8(x, w, sums); }
};

// The even bytes, then the odd ones, as int16. `vpmaddubsw` would take both at once, but it saturates.
struct WidenedInt8Dot : VnniDot {
  static constexpr int kHalves = 2;
  static VITFAST_INLINE Floats weights(Words words, int half) {
    return (Floats)((Shorts)(half ? words : words << 8) >> 8);
  }
  static VITFAST_INLINE Floats input(const float* words, int half) {
    const auto pairs = (UnsignedShorts)splat(*words);
    return (Floats)(half ? pairs >> 8 : pairs & 0xFF);
  }
  static VITFAST_INLINE Sums add(Sums sums, Floats x, Floats w) { return sums + dot_int16(x, w); }
};

// Rows of memory that will be read next. They are fetched `pace` cache lines at a time, in step with the
// arithmetic, which hides the wait for them.
struct Lookahead {
  const char* row = nullptr;
  int64_t stride = 0, row_bytes = 0, lines = 0, pace = 0, offset = 0;

  VITFAST_INLINE void advance() {
    const int64_t count = std::min(pace, lines);
    lines -= count;
    for (int64_t i = 0; i < count; ++i) {
      __builtin_prefetch(row + offset, 0, 2);
      if ((offset += 64) >= row_bytes) offset = 0, row += stride;
    }
  }
};

constexpr int kStepsPerLookahead = 4;

struct Tile {
  const float* x;  // words, whatever they hold
  int64_t x_stride;
  const float* weights;  // (steps, kStripColumns) words
  int64_t steps;
  float* sums;  // (rows, kStripColumns) words
  bool accumulates;
  Lookahead ahead;
};

template <class Dot, int kRows>
__attribute__((noinline)) void multiply_tile(Tile& tile) {
  using Sums = typename Dot::Sums;
  Lookahead ahead = tile.ahead;
  const int64_t stride = tile.x_stride;
  for (int64_t column = 0; column < kStripColumns; column += kTileWidth) {
    Sums sums[kRows * 3] = {};
    const float *x = tile.x, *w = tile.weights + column;
    const auto step = [&]() __attribute__((always_inline)) {
      VITFAST_EACH(half, Dot::kHalves) {
        Floats weights[3];
        VITFAST_EACH(i, 3) weights[i] = in_register(Dot::weights(load<Words>(w + i * kLanes), half));
        VITFAST_EACH(row, kRows) {
          const Floats input = Dot::input(x + row * stride, half);
          VITFAST_EACH(i, 3) sums[3 * row + i] = Dot::add(sums[3 * row + i], input, weights[i]);
        }
      }
      x += Dot::kInputWords, w += kStripColumns;
    };
    int64_t left = tile.steps;
    for (; left >= kStepsPerLookahead; left -= kStepsPerLookahead) {
      ahead.advance();
      VITFAST_EACH(i, kStepsPerLookahead) step();
    }
#pragma GCC unroll 1
    for (; left > 0; --left) step();

    float* to = tile.sums + column;
    const auto place = [&](int i) { return to + i / 3 * kStripColumns + i % 3 * kLanes; };
    if (tile.accumulates) {
      VITFAST_EACH(i, kRows * 3) sums[i] += load<Sums>(place(i));
    }
    VITFAST_EACH(i, kRows * 3) store(place(i), sums[i]);
  }
  tile.ahead = ahead;
}

// Entry i takes tiles of i + 1 rows.
using TileKernels = std::array<void (*)(Tile&), kTileRows>;

template <class Dot>
constexpr TileKernels kTileKernels = []<int... index>(std::integer_sequence<int, index...>) {
  return TileKernels{multiply_tile<Dot, index + 1>...};
}(std::make_integer_sequence<int, kTileRows>{});

}  // namespace vitfast::VITFAST_ISA
