// The register-tiled product of small, cache-resident blocks inside attention and patch embedding.
//
// C (rows x columns) accumulates in float32. Each step broadcasts one 32-bit word of A and multiplies it by
// a row of B. A word is one float, or two bf16 values that are neighbours along the summed dimension.
#pragma once

#include "cpu/vector/matrix.h"
#include "cpu/vector/prefetch.h"

namespace vitfast::VITFAST_ISA {

// A format turns a float matrix into words: `pair_columns` when its columns are summed over, `pair_rows`
// when its rows are. `words` is where the result may be put. An odd last value is paired with zero.
struct Float32Words {
  static constexpr int kPerWord = 1;
  static VITFAST_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return fma(a, b, sum); }
  static Matrix pair_columns(Matrix values, int64_t, int64_t, Matrix) { return values; }
  static Matrix pair_rows(Matrix values, int64_t, int64_t, Matrix) { return values; }
};

struct Bf16Words {
  static constexpr int kPerWord = 2;
  static VITFAST_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return dot_bf16(a, b, sum); }

  static Matrix pair_columns(Matrix values, int64_t rows, int64_t columns, Matrix words) {
    for (int64_t row = 0; row < rows; ++row) {
      auto* halves = reinterpret_cast<uint16_t*>(words[row]);
      for (int64_t i = 0; i < columns; i += kLanes)
        store(halves + i, to_bf16_flushing(load(values[row] + i)));
      if (columns % 2) halves[columns] = 0;
    }
    return words;
  }

  static Matrix pair_rows(Matrix values, int64_t rows, int64_t columns, Matrix words) {
    for (int64_t row = 0; row < rows; row += 2) {
      for (int64_t i = 0; i < columns; i += kLanes) {
        const Floats next = row + 1 < rows ? load(values[row + 1] + i) : Floats{};
        store(words[row / 2] + i, interleave_bf16(load(values[row] + i), next));
      }
    }
    return words;
  }
};

// Calls `kernel.operator()<Format>()` with the fastest format that holds `dtype` exactly.
template <class Kernel>
void with_format(Dtype dtype, Kernel&& kernel) {
  if constexpr (kIsa == Isa::avx512_bf16) {
    if (dtype == Dtype::bfloat16) return kernel.template operator()<Bf16Words>();
  }
  kernel.template operator()<Float32Words>();
}

template <class Format>
constexpr int64_t word_count(int64_t values) {
  return ceil_div(values, Format::kPerWord);
}

// Room for what a format's `pair_*` may write: none for float32, which is used where it lies.
template <class Format>
Scratch word_scratch(int64_t rows, int64_t columns) {
  return Scratch(Format::kPerWord > 1 ? rows : 0, columns);
}

// The broadcast operand, which can be read either way round at no cost.
struct Broadcast {
  const float* data;
  int64_t row_stride, step_stride;

  Broadcast(Matrix a) : data(a.data), row_stride(a.stride), step_stride(1) {}
  static Broadcast transposed(Matrix a) {
    Broadcast operand(a);
    std::swap(operand.row_stride, operand.step_stride);
    return operand;
  }
};

enum class Into { overwrite, accumulate };

// Sums, one row of B and one broadcast fill the register file: 12 + 3 + 1 of 16, or 24 + 4 + 1 of 32.
constexpr int kTileVectors = kLanes == 16 ? 4 : 3;
constexpr int kTileSums = kLanes == 16 ? 24 : 12;
constexpr int kTileColumns = kTileVectors * kLanes;

// One strip of C, kVectors wide: tiles of kRows while they fit, then smaller tiles for the rest.
template <class Format, int kVectors, int kRows = std::min(kTileSums / kVectors, 8)>
__attribute__((noinline)) void multiply_strip(Broadcast a, Matrix b, Matrix c, int64_t rows, int64_t steps,
                                              Into into, Prefetcher* prefetcher) {
  for (; rows >= kRows; rows -= kRows, a.data += kRows * a.row_stride, c = c.from(kRows)) {
    if (prefetcher) prefetcher->advance(ceil_div(kRows * kVectors * kLanes, 64));
    Floats sums[kRows][kVectors];
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int row = i / kVectors, vector = i % kVectors;
      sums[row][vector] = into == Into::accumulate ? load(c[row] + vector * kLanes) : Floats{};
    }
    const float *a_step = a.data, *b_step = b.data;
#pragma GCC unroll 2
    for (int64_t step = 0; step < steps; ++step, a_step += a.step_stride, b_step += b.stride) {
      Floats b_row[kVectors];
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector) b_row[vector] = load(b_step + vector * kLanes);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const Floats word = splat(a_step[row * a.row_stride]);
#pragma GCC unroll 4
        for (int vector = 0; vector < kVectors; ++vector) {
          sums[row][vector] = Format::multiply_add(word, b_row[vector], sums[row][vector]);
        }
      }
    }
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) {
      store(c[i / kVectors] + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
    }
  }
  if constexpr (kRows > 1) {
    if (rows)
      multiply_strip<Format, kVectors, (kRows > 4 ? 4 : kRows / 2)>(a, b, c, rows, steps, into, prefetcher);
  }
}

// C (rows x columns) = or += A (rows x depth) B (depth x columns). `depth` counts values, not words.
template <class Format, int kVectors = kTileVectors>
void multiply(Broadcast a, Matrix b, Matrix c, int64_t rows, int64_t columns, int64_t depth, Into into,
              Prefetcher* prefetcher = nullptr) {
  constexpr int kWidth = kVectors * kLanes;
  for (; columns > kWidth - kLanes; columns -= kWidth, b = b.from(0, kWidth), c = c.from(0, kWidth)) {
    multiply_strip<Format, kVectors>(a, b, c, rows, word_count<Format>(depth), into, prefetcher);
  }
  if constexpr (kVectors > 1) {
    if (columns > 0) multiply<Format, kVectors - 1>(a, b, c, rows, columns, depth, into, prefetcher);
  }
}

}  // namespace vitfast::VITFAST_ISA
