// Rounds a row to int8, bit for bit as vitfast/ops/_linear/int8.py does.
//
// Each run of kRotation channels first goes through a Walsh-Hadamard transform, which spreads an outlier
// over the run. Weights get the same one, so products are unchanged, and one scale then serves a whole row.
//
// A value hundreds of times the rest would still leave them a few levels. Such a *coarse* row also keeps what
// rounding took from it, as a second row of bytes, and the product multiplies both.
#pragma once

#include "cpu/product/unit.h"

namespace vitfast::VITFAST_ISA {

constexpr int kRunVectors = kRotation / kLanes;

// Channels that lie kDistance apart become their sum and their difference; then those twice as far apart.
template <int kDistance = 1>
VITFAST_INLINE void rotate(Floats (&run)[kRunVectors]) {
  VITFAST_EACH(i, kRunVectors) {
    if constexpr (kDistance < kLanes) {
      const Floats sign = (lane_indices() & kDistance) ? splat(-1) : splat(1);
      run[i] = fma(run[i], sign, shuffle(run[i], run[i], [](int lane) { return lane ^ kDistance; }));
    } else if (constexpr int kApart = kDistance / kLanes; !(i & kApart)) {
      const Floats first = run[i], second = run[i | kApart];
      run[i] = first + second, run[i | kApart] = first - second;
    }
  }
  if constexpr (2 * kDistance < kRotation) rotate<2 * kDistance>(run);
}

constexpr float kCoarse = 4.5f;    // a row is coarse if most of its values are smaller than this, in levels
constexpr int kRemainderBits = 7;  // a remainder's level is this much finer

// The words of a rounded row: its bytes, a header, and the remainders. Each part starts on a cache line.
struct Int8Row {
  float* words;
  int64_t steps;

  Int8Row(float* words, int64_t width) : words(words), steps(round_up(width, 64) / 4) {}
  static int64_t size(int64_t width) { return round_up(width, 64) / 2 + 16; }

  float& scale() const { return words[steps]; }
  float& is_coarse() const { return words[steps + 1]; }
  float* remainders() const { return words + steps + 16; }
};

// Writes an Int8Row, up to the end of the last run. `spare` has room for as many values, and may be `values`.
inline void quantize_row(const float* values, int64_t width, float* spare, float* words) {
  constexpr float kSmallest = 0x1p-100f;
  const int64_t padded = round_up(width, kRotation);
  if (padded != width) {
    std::fill(std::copy_n(values, width, spare), spare + padded, 0.0f);
    values = spare;
  }
  Ints largest = (Ints)splat(kSmallest);  // compared as integers, among which a NaN is the largest
#pragma GCC unroll 2
  for (int64_t first = 0; first < padded; first += kRotation) {
    Floats run[kRunVectors];
    VITFAST_EACH(i, kRunVectors) run[i] = load(values + first + i * kLanes);
    rotate(run);
    VITFAST_EACH(i, kRunVectors) {
      store(spare + first + i * kLanes, run[i]);
      largest = max(largest, (Ints)abs(run[i]));
    }
  }

  const Int8Row row(words, width);
  const float size = __builtin_bit_cast(float, max_lanes(largest)), factor = 127 / size;
  constexpr float kRounder = 0x1.8p23f + kInt8Offset;  // leaves the rounded value in the lowest byte
  const auto store_bytes = [](float* to, int64_t i, Floats levels) {
    store(reinterpret_cast<uint8_t*>(to) + i, low_bytes((Words)(levels + kRounder)));
  };
  Ints small{};
#pragma GCC unroll 4
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Floats levels = load(spare + i) * factor;
    store_bytes(words, i, levels);
    small = abs(levels) < kCoarse ? small + 1 : small;
  }
  row.scale() = size / 127;
  row.is_coarse() = 2 * sum_lanes(__builtin_convertvector(small, Floats)) > padded && size > kSmallest;
  for (int64_t i = 0; row.is_coarse() && i < padded; i += kLanes) {
    const Floats levels = load(spare + i) * factor;
    store_bytes(row.remainders(), i, (levels - (levels + kRounder - kRounder)) * (1 << kRemainderBits));
  }
}

}  // namespace vitfast::VITFAST_ISA
