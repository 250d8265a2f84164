// After a ReLU, neighbouring cells of a picture have many of their zeros in the same channels. A step of a
// tile is *live* if any of the tile's rows has a word there that is not zero. The other steps add nothing,
// and are left out: the sums keep their bits, unless a weight is not finite.
#pragma once

#include <bit>

#include "cpu/vector/matrix.h"

namespace vitfast::VITFAST_ISA {

// A bit for each word that is not zero, among the first `count` or all.
VITFAST_INLINE uint32_t live_lanes(Words words, int64_t count) {
  return lane_bits(words != 0) & ((1u << std::min<int64_t>(count, kLanes)) - 1);
}

// Appends the lanes that have a bit, and returns the new end. There must be room for a whole vector.
VITFAST_INLINE int32_t* append_lanes(uint32_t bits, Ints lanes, int32_t* end) {
#ifdef VITFAST_AVX512
  store(end, _mm512_mask_compress_epi32((__m512i)lanes, bits, (__m512i)lanes));
  return end + std::popcount(bits);
#else
  VITFAST_EACH(lane, kLanes)* end = lanes[lane], end += bits >> lane & 1;
  return end;
#endif
}

// Writes the number of live steps and then those, and returns the end. Steps that fill no whole vector count
// as live, so that nothing is read beyond them.
VITFAST_INLINE int32_t* list_live_steps(Matrix x, int64_t rows, int64_t steps, int32_t* list) {
  int32_t *end = list + 1, step = 0;
  for (; step + kLanes <= steps; step += kLanes) {
    Words any{};
    for (int64_t row = 0; row < rows; ++row) any |= load<Words>(x[row] + step);
    end = append_lanes(live_lanes(any, kLanes), lane_indices() + step, end);
  }
  while (step < steps) *end++ = step++;
  *list = end - list - 1;
  return end;
}

}  // namespace vitfast::VITFAST_ISA
