// Counter-based dropout. vitfast/ops/_dropout.py defines the mask; this computes the same bits.
#pragma once

#include "cpu/kernels/dropout_rate.h"
#include "cpu/vector/simd.h"

namespace vitfast::VITFAST_ISA {

class DropoutMask {
 public:
  explicit DropoutMask(const Dropout& dropout)
      : active(dropout.seed), keep_scale(dropout.keep_scale), threshold_(dropout.threshold) {
    if (active) std::memcpy(seed_, dropout.seed.data, sizeof seed_);
  }

  const bool active;
  const float keep_scale;

  // For one index or a vector of them.
  template <class Index>
  Index row_key(Index row) const {
    return mix(mix(row + seed_[0]) ^ seed_[1]);
  }
  template <class Index>
  Index column_key(Index column) const {
    return mix(mix(column + seed_[1]) ^ seed_[0]);
  }

  // `keys` is row_key ^ column_key.
  VITFAST_INLINE Floats drop(Floats values, Words keys) const {
    keys *= kFirst;
    return (Ints)((keys ^ (keys >> 16)) * kSecond) < threshold_ ? Floats{} : values;
  }

 private:
  static constexpr uint32_t kFirst = 0x85EBCA6B, kSecond = 0xC2B2AE35;

  template <class Bits>
  static Bits mix(Bits x) {
    x = (x ^ (x >> 16)) * kFirst;
    x = (x ^ (x >> 13)) * kSecond;
    return x ^ (x >> 16);
  }

  uint32_t seed_[2] = {};
  int32_t threshold_;
};

}  // namespace vitfast::VITFAST_ISA
