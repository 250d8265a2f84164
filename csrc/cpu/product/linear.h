// Entry points of the dense product. vitfast/ops/_linear defines it, and lays packed weights out.
#pragma once

#include "isa.h"
#include "view.h"

namespace vitfast {

constexpr int64_t kStripColumns = 48;  // output features that lie side by side in a packed weight
constexpr int64_t kRotation = 32;      // channels that are mixed before they are rounded to int8

enum class Activation { none, gelu, gelu_tanh, quick_gelu, silu, relu };

// A plain weight is (N,K), of any floating dtype and strides. A packed one is contiguous
// (strips, steps, kStripColumns, values in a 32-bit word): float32, bf16, or int8 passed as uint8.
struct Weight {
  View values;
  View scales;   // int8: float32, one for each column of each strip
  View offsets;  // int8: int32, what the inputs' offset of 128 adds to each column's sum

  bool is_packed() const { return values.dims == 4; }
  bool is_int8() const { return values.dtype == Dtype::uint8; }
};

// out = activation(x W^T + bias) * gate + residual. `out` may be the gate or the residual itself.
struct Linear {
  View x;  // (rows,K)
  Weight weight;
  View bias;  // (N)
  Activation activation;
  View gate, residual, out;  // (rows,N)
  View slope;                // (rows,N): receives the activation's derivative
  View x_scales;             // float32 (rows), once x has been quantised (quantize.h)
  bool in_bf16;              // whether x and a plain weight may be rounded to bf16
};

template <Isa>
void linear(const Linear& problem, int threads);

}  // namespace vitfast
