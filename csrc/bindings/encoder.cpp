// The native encoder. Python checks its weights; a batch is checked here, where that takes no time.
#include <pybind11/stl.h>

#include <algorithm>

#include "bindings/tensor_caster.h"
#include "cpu/engine/encoder.h"

namespace py = pybind11;

namespace vitfast {
namespace {

void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

bool is_float(const View& tensor) { return tensor.dtype <= Dtype::float16; }

bool is_list_of(const View& tensor, Dtype dtype) {
  return tensor.dims == 1 && tensor.dtype == dtype && (tensor.stride[0] == 1 || tensor.size[0] < 2);
}

// The size of the longest sequence, or -1 unless `offsets` cut `total` items into sequences.
int64_t longest_of(const View& offsets, int64_t total) {
  if (!is_list_of(offsets, Dtype::int32) || offsets.size[0] == 0) return -1;
  const int32_t *at = offsets.as<int32_t>(), *last = at + offsets.size[0] - 1;
  if (*at != 0 || *last != total || !std::is_sorted(at, last + 1)) return -1;
  int64_t longest = 0;
  for (; at < last; ++at) longest = std::max<int64_t>(longest, at[1] - at[0]);
  return longest;
}

// Returns the most rows that any sequence has chosen.
int64_t check_chosen(const Batch& batch) {
  require(is_list_of(batch.chosen, Dtype::int64), "the chosen rows must be a contiguous list of int64");
  const int64_t most = longest_of(batch.chosen_offsets, batch.chosen.size[0]);
  require(most >= 0 && batch.chosen_offsets.size[0] == batch.offsets.size[0],
          "the chosen rows' offsets must be int32, one for each offset, rising from 0 to their number");
  const int32_t *tokens = batch.offsets.as<int32_t>(), *picks = batch.chosen_offsets.as<int32_t>();
  for (int64_t i = 0; i + 1 < batch.offsets.size[0]; ++i) {
    const int64_t* rows = batch.chosen.as<int64_t>();
    require(std::all_of(rows + picks[i], rows + picks[i + 1],
                        [&](int64_t row) { return tokens[i] <= row && row < tokens[i + 1]; }),
            "each chosen row must lie in its own sequence");
  }
  return most;
}

// Gives a dimension of size 1 the stride 0.
void broadcast_mask(View& mask, int64_t sequences, int64_t heads, int64_t queries, int64_t keys) {
  require(mask.dims == 4 && (is_float(mask) || mask.dtype == Dtype::boolean),
          "a mask must be a bool or floating tensor of 4 dimensions");
  const int64_t full[] = {sequences, heads, queries, keys};
  for (int i = 0; i < 4; ++i) {
    if (mask.size[i] == 1) mask.size[i] = full[i], mask.stride[i] = 0;
    require(i < 2 ? mask.size[i] == full[i] : mask.size[i] >= full[i],
            "a mask must broadcast to (sequences, heads, most queries, most keys)");
  }
}

void check_angles(const View& table, int64_t tokens, int64_t head_width) {
  require(table.dims == 2 && table.dtype == Dtype::float32 && table.size[0] == tokens &&
              table.size[1] == head_width && table.stride[1] == 1 && head_width % 2 == 0,
          "rotary tables must be float32 (tokens, an even head width), with contiguous rows");
}

void check_cache(const Encoder& encoder, const Batch& batch, int64_t longest) {
  const KeyValueCache& cache = batch.cache;
  const int64_t sequences = batch.offsets.size[0] - 1, layers = encoder.layers.size();
  require(longest * sequences == batch.tokens.size[0], "with a cache, all sequences must have one length");
  require(cache.stored >= 0 && cache.stored <= cache.capacity - longest,
          "the cache has no room for the tokens");
  for (const Flat& tensor : {cache.keys, cache.values}) {
    for (const Layer& layer : encoder.layers) {
      require(tensor.dtype == Dtype::float32 &&
                  tensor.count == layers * sequences * cache.capacity * layer.key.features,
              "the cache must be float32 (layers, sequences, heads, capacity, head width)");
    }
  }
}

void check_batch(const Encoder& encoder, Batch& batch) {
  const int64_t tokens = batch.tokens.size[0], longest = longest_of(batch.offsets, tokens);
  require(longest >= 0, "offsets must be a contiguous list of int32, rising from 0 to the number of tokens");
  const int64_t most_chosen = batch.chosen ? check_chosen(batch) : longest;
  if (batch.cache.keys) check_cache(encoder, batch, longest);

  const size_t layers = encoder.layers.size();
  require(batch.masks.empty() || batch.masks.size() == layers, "masks must have an entry for each layer");
  require(batch.rotary.empty() || batch.rotary.size() == layers, "rotary must have an entry for each layer");
  for (size_t i = 0; i < layers; ++i) {
    const Layer& layer = encoder.layers[i];
    if (!batch.masks.empty() && batch.masks[i]) {
      broadcast_mask(batch.masks[i], batch.offsets.size[0] - 1, layer.query.features / layer.head_width,
                     i + 1 == layers ? most_chosen : longest, batch.cache.stored + longest);
    }
    if (!batch.rotary.empty() && batch.rotary[i]) {
      check_angles(batch.rotary[i]->first, tokens, layer.head_width);
      check_angles(batch.rotary[i]->second, tokens, layer.head_width);
    }
  }
}

}  // namespace

void bind_encoder(py::module_& module) {
  // These borrow their tensors, and Python sees that they have not moved.
  py::class_<Dense>(module, "Dense")
      .def(py::init([](View weight, View scales, View offsets, bool is_paired, View bias, View factor, int64_t features) {
        return Dense{{weight, scales, offsets, is_paired}, bias, factor, features};
      }));
  py::class_<Norm>(module, "Norm").def(py::init<View, View, float>());
  using MaybeNorm = std::optional<Norm>;
  py::class_<Layer>(module, "Layer")
      .def(py::init([](bool pre_norm, int64_t head_width, float scale, bool causal, int activation,
                       MaybeNorm attention_norm, Dense query, Dense key, Dense value, Dense output,
                       MaybeNorm mlp_norm, Dense expand, std::optional<Dense> gate, Dense contract) {
        return Layer{pre_norm,       head_width, scale, causal,  Activation{activation},
                     attention_norm, query,      key,   value,   output,
                     mlp_norm,       expand,     gate,  contract};
      }));
  py::class_<Encoder>(module, "Encoder").def(py::init<std::vector<Layer>, MaybeNorm>());

  module.def(
      "encode",
      [](const Encoder& encoder, View tokens, View offsets, View chosen, View chosen_offsets,
         std::vector<View> masks, std::vector<std::optional<Angles>> rotary, Flat keys, Flat values,
         int64_t capacity, int64_t stored, View out, int threads) {
        Batch batch{tokens,
                    offsets,
                    chosen,
                    chosen_offsets,
                    std::move(masks),
                    std::move(rotary),
                    {keys, values, capacity, stored},
                    out};
        check_batch(encoder, batch);
        dispatch([&]<Isa isa> { encode<isa>(encoder, batch, threads); });
      },
      WithoutGil());
}

}  // namespace vitfast
