// Entry points of the encoder's CPU kernels. Floating tensors are float32, bf16 or float16, with any strides.
#pragma once

#include "isa.h"
#include "view.h"

namespace vitfast {

struct Dropout {
  View seed;  // two int32 words; absent when nothing is dropped
  int32_t threshold;
  float keep_scale;
};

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

struct PatchEmbed {
  View images;  // (B,C,H,W)
  View weight;  // (D, C * patch_height * patch_width)
  int64_t patch_height, patch_width;
};

struct AddLayerNorm {
  View sum;     // (rows,D): the norm's input
  View weight;  // (D)
  View stats;   // contiguous (rows,2): mean and 1 / standard deviation
  Dropout dropout;
};

struct AddLayerNormGrads {
  View out, sum, x, residual;
  View partials;  // contiguous float32 (chunks,3,D): per chunk of rows, the gradients of weight, bias and
                  // x_bias
};

template <Isa>
void attention_forward(const Attention& problem, int threads);
template <Isa>
void attention_backward(const Attention& problem, const AttentionGrads& grads, int threads);

template <Isa>
void patch_embed_forward(const PatchEmbed& problem, View bias, View cls_token, View pos_embed, View out,
                         int threads);
template <Isa>
void patch_embed_backward(const PatchEmbed& problem, View grad_patches, View grad_images, View grad_weight,
                          int threads);

template <Isa>
void add_layer_norm_forward(const AddLayerNorm& problem, View x, View x_bias, View residual, View bias,
                            View out, float eps, int threads);
template <Isa>
void add_layer_norm_backward(const AddLayerNorm& problem, const AddLayerNormGrads& grads, int threads);

}  // namespace vitfast
