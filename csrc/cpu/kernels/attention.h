// Entry points of attention. Floating tensors are float32, bf16 or float16, with any strides.
#pragma once

#include "cpu/kernels/dropout_rate.h"
#include "isa.h"
#include "view.h"

namespace vitfast {

struct Attention {
  View q, k, v, out;  // (B,H,N,D); packed tokens are one batch entry
  View stats;         // contiguous (B,H,N,2): each row's largest score, and 1 / its sum of exponentials
  View mask;          // (sequences,H,queries,keys), broadcast by zero strides
  View q_offsets, k_offsets;  // contiguous int32 (sequences + 1), for packed tokens
  Dropout dropout;
  bool causal;
  float scale;
};

struct AttentionGrads {
  View out, q, k, v;
};

template <Isa>
void attention_forward(const Attention& problem, int threads);
template <Isa>
void attention_backward(const Attention& problem, const AttentionGrads& grads, int threads);

}  // namespace vitfast
