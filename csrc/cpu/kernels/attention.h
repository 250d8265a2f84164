// Entry points of attention. Floating tensors are float32, bf16 or float16, with any strides.
#pragma once

#include <optional>

#include "cpu/kernels/dropout_rate.h"
#include "isa.h"
#include "view.h"

namespace vitfast {

struct Attention {
  View q, k, v, out;  // (B,H,N,D); packed tokens are one batch entry. A head of k and v may serve several
  View stats;         // contiguous (B,H,N,2): each row's largest score, and 1 / its sum of exponentials
  View mask;          // (sequences,H,queries,keys), broadcast by zero strides
  View q_offsets, k_offsets;  // contiguous int32 (sequences + 1), for packed tokens
  Dropout dropout;
  bool causal;
  float scale;
  std::optional<int64_t> window;  // how far to each side a query sees. Queries and keys count from the first
  View bias;                      // (1,H,queries,keys), which every sequence adds to its scores
};

struct AttentionGrads {
  View out, q, k, v;  // those of k and v have a head for each head of q
};

template <Isa>
void attention_forward(const Attention& problem, int threads);
template <Isa>
void attention_backward(const Attention& problem, const AttentionGrads& grads, int threads);
// `grad_bias` is contiguous float32.
template <Isa>
void attention_bias_backward(const Attention& problem, View grad_out, View grad_bias, int threads);

}  // namespace vitfast
