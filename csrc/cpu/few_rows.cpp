// x W^T + bias for a few rows of x, as in decoding, where the time goes into reading W. BLAS would copy W
// into a packed form first; here it is read once, as it lies. Each thread streams its share of W, kColumns
// rows at a time, and prefetches the next in step with the arithmetic on these. A register tile is up to
// kRows x kColumns dot products, with the depth across the lanes.
#include <array>

#include "cpu/encoder_ops.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace vitfast::VITFAST_ISA {
namespace {

// The sums and their operands fill the register file: 12 + 4 of 16, or 24 + 5 of 32.
constexpr int kRows = kLanes == 16 ? 6 : 4, kColumns = kLanes == 16 ? 4 : 3;

struct Tile {
  const float *x, *w[kColumns];
  int64_t depth;
  uintptr_t ahead;  // where to prefetch. It may pass the end of W, which a prefetch ignores
  int64_t pace;     // bytes to prefetch for each vector of the depth
  float sums[kRows][kColumns];
};

// Not inlined, or the callers' variables would push this loop's pointers out of their registers.
template <int kCount>
__attribute__((noinline)) void multiply(Tile& tile) {
  const float* x = tile.x;
  const auto w = std::to_array(tile.w);
  const int64_t depth = tile.depth, whole = depth - depth % kLanes, pace = tile.pace;
  uintptr_t ahead = tile.ahead;
  Floats sums[kCount][kColumns] = {};
  for (int64_t k = 0; k < whole; k += kLanes, ahead += pace) {
    for (int byte = 0; byte < kColumns * int{sizeof(Floats)}; byte += 64) {
      if (byte == 0 || byte < pace) __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte), 0, 2);
    }
    Floats weights[kColumns];
    for (int j = 0; j < kColumns; ++j) weights[j] = in_register(load(w[j] + k));
#pragma GCC unroll 6
    for (int i = 0; i < kCount; ++i) {
      const Floats value = in_register(load(x + i * depth + k));
      for (int j = 0; j < kColumns; ++j) sums[i][j] = fma(value, weights[j], sums[i][j]);
    }
  }
  tile.ahead = ahead;
#pragma GCC unroll 6
  for (int i = 0; i < kCount; ++i) {
    for (int j = 0; j < kColumns; ++j) tile.sums[i][j] = sum_lanes(sums[i][j]);
  }
  for (int64_t k = whole; k < depth; ++k) {
    for (int i = 0; i < kCount; ++i) {
      for (int j = 0; j < kColumns; ++j) tile.sums[i][j] += x[i * depth + k] * w[j][k];
    }
  }
}

constexpr auto kMultiply = []<int... index>(std::integer_sequence<int, index...>) {
  return std::array{multiply<index + 1>...};
}(std::make_integer_sequence<int, kRows>{});

// Columns `first` to `end` of the result, which are those rows of W.
void multiply_share(const View& x, const View& weight, const View& bias, const View& out, int64_t first,
                    int64_t end) {
  const int64_t rows = x.size[0], depth = x.size[1], tiles = ceil_div(rows, kRows);
  const float* w = weight.as<float>();
  Tile tile{};
  tile.depth = depth;
  tile.pace = ceil_div(kColumns * sizeof(Floats), tiles);
  for (int64_t column = first; column < end; column += kColumns) {
    const int64_t columns = std::min<int64_t>(kColumns, end - column);
    for (int64_t j = 0; j < kColumns; ++j) tile.w[j] = w + (column + std::min(j, columns - 1)) * depth;
    tile.ahead = reinterpret_cast<uintptr_t>(w + (column + columns) * depth);
    for (int64_t index = 0; index < tiles; ++index) {
      const int64_t row = rows * index / tiles, count = rows * (index + 1) / tiles - row;
      tile.x = x.as<float>() + row * depth;
      kMultiply[count - 1](tile);
      for (int64_t j = 0; j < columns; ++j) {
        const float offset = bias ? bias.as<float>()[column + j] : 0;
        float* result = out.as<float>() + row * out.size[1] + column + j;
        for (int64_t i = 0; i < count; ++i) result[i * out.size[1]] = tile.sums[i][j] + offset;
      }
    }
  }
}

// x times the normal distribution at x, whose tail is Abramowitz and Stegun's 7.1.26, right to 1e-7.
Floats gelu(Floats x) {
  constexpr float kTerms[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  const Floats t = 1 / (1 + 0.231641888f * max(x, -x));
  Floats series{}, bell[] = {-0.5f * x * x};
  for (float term : kTerms) series = (series + term) * t;
  exp_nonpositive(bell);
  const Floats tail = 0.5f * series * bell[0];
  return x * (x < 0 ? tail : 1 - tail);
}

void apply_gelu(float* values, int64_t count) {
  for (; count >= kLanes; values += kLanes, count -= kLanes) store(values, gelu(load(values)));
  float rest[kLanes] = {};
  std::copy_n(values, count, rest);
  store(rest, gelu(load(rest)));
  std::copy_n(rest, count, values);
}

}  // namespace
}  // namespace vitfast::VITFAST_ISA

namespace vitfast {

using namespace VITFAST_ISA;

template <>
void few_rows_product<kIsa>(View x, View weight, View bias, View out, bool with_gelu, int threads) {
  const int64_t columns = weight.size[0];
  parallel_for(threads, threads, [&](int64_t share) {
    const int64_t first = columns * share / threads, end = columns * (share + 1) / threads;
    multiply_share(x, weight, bias, out, first, end);
    for (int64_t row = 0; with_gelu && row < x.size[0]; ++row) {
      apply_gelu(out.as<float>() + row * columns + first, end - first);
    }
  });
}

}  // namespace vitfast
