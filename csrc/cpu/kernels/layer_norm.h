// LayerNorm of one float32 row, which is padded with zeros to whole vectors.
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
  float mean, inverse_std;
};

// Subtracts a rough mean into `centred`, and takes the sums around that, where they cannot cancel. Any of the
// three rows may be the same.
VITFAST_INLINE Moments normalize_row(const float* values, int64_t width, const float* gain,
                                     const float* shift, float eps, float* centred, float* result) {
  Sum plain, total, squares;
#pragma GCC unroll 4
  for (int64_t i = 0; i < width; i += kLanes) plain.advance(plain.next + load(values + i));
  const float rough = plain.value() / width;
  const auto centre = [&](int64_t i, Floats value) __attribute__((always_inline)) {
    total.advance(total.next + value);
    squares.advance(fma(value, value, squares.next));
    store(centred + i, value);
  };
  const int64_t whole = width - width % kLanes;
#pragma GCC unroll 4
  for (int64_t i = 0; i < whole; i += kLanes) centre(i, load(values + i) - rough);
  if (const int32_t rest = width - whole) {
    centre(whole, lane_indices() < rest ? load(values + whole) - rough : Floats{});
  }

  const float remainder = total.value() / width;
  const float inverse_std =
      1 / std::sqrt(std::max(squares.value() / width - remainder * remainder, 0.0f) + eps);
#pragma GCC unroll 4
  for (int64_t i = 0; i < width; i += kLanes) {
    store(result + i, fma((load(centred + i) - remainder) * inverse_std, load(gain + i), load(shift + i)));
  }
  return {rough + remainder, inverse_std};
}

}  // namespace vitfast::VITFAST_ISA
