// Rounds a row to int8, bit for bit as vitfast/ops/_linear/reference.py does.
//
// Each run of kRotation channels first goes through a Walsh-Hadamard transform, which spreads an outlier
// over the run. Weights get the same one, so products are unchanged, and one scale then serves a whole row.
#pragma once

#include "cpu/product/linear.h"
#include "cpu/vector/matrix.h"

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

// Writes each int8 value + 128, up to the end of the last run, and returns their scale. `spare` has room for
// as many, and may be `values` itself.
inline float quantize_row(const float* values, int64_t width, float* spare, float* words) {
  auto* bytes = reinterpret_cast<uint8_t*>(words);
  const int64_t padded = round_up(width, kRotation);
  if (padded != width) {
    std::fill(std::copy_n(values, width, spare), spare + padded, 0.0f);
    values = spare;
  }
  Ints largest = (Ints)splat(0x1p-100f);  // compared as integers, among which a NaN is the largest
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
  const float size = __builtin_bit_cast(float, max_lanes(largest)), factor = 127 / size;
  constexpr float kRounder = 0x1.8p23f + 128;  // leaves the rounded value + 128 in the lowest byte
#pragma GCC unroll 4
  for (int64_t i = 0; i < padded; i += kLanes) {
    store(bytes + i, low_bytes((Words)(load(spare + i) * factor + kRounder)));
  }
  return size / 127;
}

}  // namespace vitfast::VITFAST_ISA
