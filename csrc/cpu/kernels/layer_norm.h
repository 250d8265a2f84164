// LayerNorm or RMSNorm of one float32 row, which is padded with zeros to whole vectors.
#pragma once

#include "cpu/vector/matrix.h"

namespace vitfast::VITFAST_ISA {

// Four running sums that take turns, so that no addition waits for the one before it.
struct Sum {
  Floats next{}, second{}, third{}, fourth{};

  VITFAST_INLINE void advance(Floats updated) { *this = {second, third, fourth, updated}; }
  VITFAST_INLINE float value() const { return sum_lanes((next + second) + (third + fourth)); }
};

struct Moments {
  float mean, inverse_std;  // RMSNorm's mean is zero
};

// The squares are summed around a rough mean, where they cannot cancel. `result` may be `values`.
// Memory would be idle meanwhile, so the float32 rows `upcoming` are fetched in step with the arithmetic.
VITFAST_INLINE Moments normalize_row(const float* values, int64_t width, const float* gain,
                                     const float* shift, float eps, bool rms, float* result,
                                     auto... upcoming) {
  Sum plain, total, squares;
  if (!rms) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < width; i += kLanes) plain.advance(plain.next + load(values + i));
  }
  const float rough = plain.value() / width;
  const auto take = [&](Floats centred) __attribute__((always_inline)) {
    total.advance(total.next + centred);
    squares.advance(fma(centred, centred, squares.next));
  };
  const int64_t whole = width - width % kLanes;
#pragma GCC unroll 4
  for (int64_t i = 0; i < whole; i += kLanes) {
    take(load(values + i) - rough);
    (__builtin_prefetch(upcoming + i / 2), ...);
  }
  if (const int32_t rest = width - whole)
    take(lane_indices() < rest ? load(values + whole) - rough : Floats{});

  const float remainder = rms ? 0 : total.value() / width;
  const float inverse_std =
      1 / std::sqrt(std::max(squares.value() / width - remainder * remainder, 0.0f) + eps);
#pragma GCC unroll 4
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats unit = (load(values + i) - rough - remainder) * inverse_std;
    store(result + i, fma(unit, load(gain + i), load(shift + i)));
    (__builtin_prefetch(upcoming + (width + i) / 2), ...);
  }
  return {rough + remainder, inverse_std};
}

}  // namespace vitfast::VITFAST_ISA
