// Entry point of the native encoder. vitfast/ops/_native_encoder.py describes its arguments.
#pragma once

#include <optional>
#include <vector>

#include "cpu/product/linear.h"

namespace vitfast {

struct Dense {
  Weight weight;
  View bias, factor;  // (features), or absent
  int64_t features;
};

struct Norm {
  View weight, bias;  // (D), or absent
  float eps;
};

struct Layer {
  bool pre_norm;
  int64_t head_width;
  float scale;
  bool causal;
  Activation activation;
  std::optional<Norm> attention_norm;
  Dense query, key, value, attention_output;
  std::optional<Norm> mlp_norm;
  Dense expand;
  std::optional<Dense> gate;
  Dense contract;
};

// All of its weights have one dtype.
struct Encoder {
  std::vector<Layer> layers;
  std::optional<Norm> final_norm;
};

struct KeyValueCache {
  Flat keys, values;  // float32 (layers, sequences, heads, capacity, head width), or absent
  int64_t capacity, stored;
};

using Angles = std::pair<View, View>;  // cosines and sines: float32 (T, head width), with contiguous rows

struct Batch {
  View tokens;                  // (T,D)
  View offsets;                 // contiguous int32 (sequences + 1)
  View chosen, chosen_offsets;  // contiguous int64 tokens, and int32 (sequences + 1); or absent
  std::vector<View> masks;      // by layer, or empty: (sequences,H,queries,keys), broadcast by zero strides
  std::vector<std::optional<Angles>> rotary;  // by layer, or empty
  KeyValueCache cache;
  View out;  // (T or chosen, D)
};

template <Isa>
void encode(const Encoder& encoder, const Batch& batch, int threads);

}  // namespace vitfast
