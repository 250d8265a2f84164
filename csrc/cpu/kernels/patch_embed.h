// Entry points of patch embedding. Floating tensors are float32, bf16 or float16, with any strides.
#pragma once

#include "isa.h"
#include "view.h"

namespace vitfast {

struct PatchEmbed {
  View images;  // (B,C,H,W)
  View weight;  // (D, C * patch_height * patch_width)
  int64_t patch_height, patch_width;
};

template <Isa>
void patch_embed_forward(const PatchEmbed& problem, View bias, View cls_token, View pos_embed, View out,
                         int threads);
template <Isa>
void patch_embed_backward(const PatchEmbed& problem, View grad_patches, View grad_images, View grad_weight,
                          int threads);

}  // namespace vitfast
