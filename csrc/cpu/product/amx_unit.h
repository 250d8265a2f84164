// Intel's AMX, in bf16 and int8. It has eight registers of up to 16 rows x 16 words, and needs no vectors.
//
// A tile is 2 x 2 registers of sums (0 to 3). Each turn takes 16 steps: it loads two registers of A (4, 5)
// and two of B (6, 7) for four products. A block of 32 columns x 192 steps of B stays in L1, and A streams
// past it, which was the quickest blocking on an Emerald Rapids. Registers are cut to a ragged tile's rows
// and columns, and ragged steps go through a copy that is padded with zeros, so nothing past an edge is read.
#pragma once

#include "cpu/product/unit.h"

namespace vitfast::VITFAST_ISA::amx {

constexpr int64_t kSide = 16;

// All is in assembly, since GCC's intrinsics do not say which memory they touch.
template <int kTo>
VITFAST_INLINE void load(const float* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTo) : "memory");
}

template <int kTo>
VITFAST_INLINE void stream(const float* from, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTo) : "memory");
}

template <int kSums>
VITFAST_INLINE void start(Matrix c, bool accumulates) {
  if (accumulates) return load<kSums>(c[kSums / 2 * kSide] + kSums % 2 * kSide, c.stride);
  asm volatile("tilezero %%tmm%c0" ::"i"(kSums));
}

template <int kSums>
VITFAST_INLINE void finish(Matrix c) {
  const float* to = c[kSums / 2 * kSide] + kSums % 2 * kSide;
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(c.stride), "i"(kSums) : "memory");
}

template <Dtype kInput, int kSums>
VITFAST_INLINE void add() {
  if constexpr (kInput == Dtype::bfloat16) {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(4 + kSums / 2),
                 "i"(6 + kSums % 2));
  } else {
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(4 + kSums / 2), "i"(6 + kSums % 2));
  }
}

inline void configure(int64_t rows, int64_t columns) {
  struct alignas(64) {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t bytes[16] = {};
    uint8_t rows[16] = {};
  } config;
  const auto set = [&](int index, int64_t height, int64_t words) {
    if (height <= 0 || words <= 0) return;
    config.rows[index] = std::min(height, kSide), config.bytes[index] = 4 * std::min(words, kSide);
  };
  for (int i = 0; i < 4; ++i) set(i, rows - i / 2 * kSide, columns - i % 2 * kSide);
  for (int i = 0; i < 2; ++i) set(4 + i, rows - i * kSide, kSide), set(6 + i, kSide, columns - i * kSide);
  asm volatile("ldtilecfg %0" ::"m"(config) : "memory");
}

// The configuration belongs to the thread, on which oneDNN loads its own between our calls.
inline void release() { asm volatile("tilerelease"); }

// The last steps of a tile, padded to a whole turn.
struct Remainder {
  alignas(64) float a[2 * kSide][kSide] = {}, b[2][kSide][kSide] = {};

  Remainder(const Block& tile, int64_t first) {
    const int64_t steps = tile.steps - first;
    for (int64_t row = 0; row < tile.rows; ++row)
      std::copy_n(tile.a + row * tile.a_row_stride + first, steps, a[row]);
    for (int64_t column = 0; column < tile.columns; column += kLanes) {
      const float* from = tile.b + column / kSide * tile.b_group_stride + column % kSide;
      for (int64_t step = 0; step < steps; ++step) {
        std::copy_n(from + (first + step) * tile.b_step_stride, kLanes,
                    b[column / kSide][step] + column % kSide);
      }
    }
  }
};

template <Dtype kInput>
void multiply_tile(Block& tile) {
  if (const int64_t shape = tile.rows << 8 | tile.columns; std::exchange(tile.configured, shape) != shape) {
    configure(tile.rows, tile.columns);
  }
  const bool is_tall = tile.rows > kSide, is_wide = tile.columns > kSide;
  const auto turn = [&](const float* a, int64_t a_row, const float* b, int64_t b_step, int64_t b_group) {
    stream<4>(a, a_row), load<6>(b, b_step), add<kInput, 0>();
    if (is_wide) load<7>(b + b_group, b_step), add<kInput, 1>();
    if (is_tall) stream<5>(a + kSide * a_row, a_row), add<kInput, 2>();
    if (is_tall && is_wide) add<kInput, 3>();
  };
  const Block at = tile;  // a copy, which the compiler may keep in registers across the assembly
  Lookahead ahead = tile.ahead;

  start<0>(at.c, at.accumulates);
  if (is_wide) start<1>(at.c, at.accumulates);
  if (is_tall) start<2>(at.c, at.accumulates);
  if (is_tall && is_wide) start<3>(at.c, at.accumulates);
  int64_t step = 0;
  for (; step + kSide <= at.steps; step += kSide) {
    turn(at.a + step, at.a_row_stride, at.b + step * at.b_step_stride, at.b_step_stride, at.b_group_stride);
    ahead.advance();
  }
  if (step < at.steps) {
    const Remainder rest(tile, step);
    turn(rest.a[0], kSide, rest.b[0][0], kSide, kSide * kSide);
  }
  finish<0>(at.c);
  if (is_wide) finish<1>(at.c);
  if (is_tall) finish<2>(at.c);
  if (is_tall && is_wide) finish<3>(at.c);
  tile.ahead = ahead;
}

// Down the columns, so that the registers change their shape as seldom as can be.
inline void multiply_any(Block& block, Prefetcher* prefetcher) {
  const int64_t columns = round_up(block.columns, kLanes);
  Block tile = block;
  for (int64_t column = 0; column < columns; column += 2 * kSide) {
    tile.b = block.b + column, tile.columns = std::min(2 * kSide, columns - column);
    for (int64_t row = 0; row < block.rows; row += 2 * kSide) {
      tile.a = block.a + row * block.a_row_stride, tile.rows = std::min(2 * kSide, block.rows - row);
      tile.c = block.c.from(row, column);
      prefetcher->advance(ceil_div(tile.rows * tile.columns, 64));
      multiply_tile<Dtype::bfloat16>(tile);
    }
  }
  release();
}

constexpr Unit kBf16{"amx",        Dtype::bfloat16, 2, 32, 32, 192, 512, multiply_tile<Dtype::bfloat16>,
                     multiply_any, release};
constexpr Unit kInt8{"amx", Dtype::uint8, 4, 32, 32, 192, 512, multiply_tile<Dtype::uint8>, nullptr, release};

}  // namespace vitfast::VITFAST_ISA::amx
