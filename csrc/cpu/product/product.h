// The product of small blocks that are already in the cache, as attention has them. It runs on the units of
// the dense product (unit.h), with operands that the caller has made into words.
#pragma once

#include "cpu/product/unit.h"

namespace vitfast::VITFAST_ISA {

// A format turns a float matrix into words: `pair_columns` when its columns are summed over, `pair_rows`
// when its rows are. `words` is where the result may be put. An odd last value is paired with zero.
struct Float32Words {
  static constexpr int kPerWord = 1;
  static Matrix pair_columns(Matrix values, int64_t, int64_t, Matrix) { return values; }
  static Matrix pair_rows(Matrix values, int64_t, int64_t, Matrix) { return values; }
};

struct Bf16Words {
  static constexpr int kPerWord = 2;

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
  if constexpr (kIsa != Isa::plain) {
    if (dtype == Dtype::bfloat16 && has_bf16_unit()) return kernel.template operator()<Bf16Words>();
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

// The broadcast operand, which a vector unit reads either way round at no cost. AMX has to transpose it.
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

// C (rows x columns) = or += A (rows x depth) B (depth x columns). `depth` counts values, not words, and
// `columns` is rounded up to whole vectors.
template <class Format>
void multiply(Broadcast a, Matrix b, Matrix c, int64_t rows, int64_t columns, int64_t depth, Into into,
              Prefetcher* prefetcher = nullptr) {
  Block block{a.data,
              a.row_stride,
              a.step_stride,
              b.data,
              b.stride,
              kGroup,
              c,
              rows,
              columns,
              word_count<Format>(depth),
              into == Into::accumulate};
  unit_for(Format::kPerWord == 1 ? Dtype::float32 : Dtype::bfloat16).multiply_any(block, prefetcher);
}

}  // namespace vitfast::VITFAST_ISA
