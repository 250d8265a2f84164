// Checks a batch against a program, before any of its pointers is used. Python has checked the program.
#pragma once

#include <cmath>
#include <stdexcept>
#include <string>

#include "cpu/engine/partition.h"

namespace vitfast::engine {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline bool is_float(const View& tensor) { return tensor.dtype <= Dtype::float16; }

inline bool is_list_of(const View& tensor, Dtype dtype) {
  return tensor.dims == 1 && tensor.dtype == dtype && (tensor.stride[0] == 1 || tensor.size[0] < 2);
}

// Cuts `rows` where `offsets` says, or evenly.
inline Space space_of(const View& offsets, int64_t sequences, int64_t rows) {
  require(sequences >= 0, "the number of sequences must not be negative");
  Space space{};
  if (offsets) {
    require(is_list_of(offsets, Dtype::int32) && offsets.size[0] == sequences + 1,
            "offsets must be a contiguous list of int32, one more than there are sequences");
    space.offsets.assign(offsets.as<int32_t>(), offsets.as<int32_t>() + sequences + 1);
  } else {
    for (int64_t i = 0; i <= sequences; ++i) space.offsets.push_back(i ? rows / sequences * i : 0);
  }
  require(space.offsets[0] == 0 && space.offsets.back() == rows && std::ranges::is_sorted(space.offsets),
          offsets ? "offsets must rise from 0 to the number of rows"
                  : "without offsets, all sequences must have as many rows");
  return space;
}

// Gives a dimension of size 1 the stride 0.
inline View broadcast(View tensor) {
  for (int i = 0; i < tensor.dims; ++i) tensor.stride[i] *= tensor.size[i] != 1;
  return tensor;
}

class BatchCheck {
 public:
  BatchCheck(const Program& program, const Batch& batch)
      : batch_(batch),
        tokens_(batch.spaces[kTokens].offsets.back()),
        longest_(longest_of(batch.spaces[kTokens])) {
    for (const Instruction& instruction : program.instructions) {
      space_ = instruction.space;
      std::visit([&](const auto& op) { check(op); }, instruction.op);
    }
  }

 private:
  void check(const auto&) const {}

  void check(const op::Load& op) const {
    const View& input = batch_.inputs.at(op.input);
    require(input.dims == 2 && is_float(input) && input.size[0] == tokens_ && input.size[1] == op.out.width,
            "every input must be a floating matrix with a row for each token");
  }

  void check(const op::Store& op) const {
    const View& out = batch_.out;
    require(out.dims == 2 && is_float(out) && out.size[0] == batch_.spaces.at(space_).offsets.back() &&
                out.size[1] == op.x.width,
            "the result must be a matrix of float32, bfloat16 or float16");
  }

  void check(const op::Embed& op) const {
    for (size_t i = 0; i < op.tables.size(); ++i) {
      const View& ids = batch_.inputs.at(op.inputs[i]);
      require(ids.dims == 1 && ids.dtype == Dtype::int64 && ids.size[0] == tokens_,
              "ids must be int64, one for each token");
      for (int64_t token = 0; token < tokens_; ++token) {
        const int64_t id = ids.as<int64_t>()[token * ids.stride[0]], rows = op.tables[i].size[0];
        if (0 <= id && id < rows) continue;
        throw std::out_of_range("index out of range in self: " + std::to_string(id) + " in a table of " +
                                std::to_string(rows) + " rows");
      }
    }
  }

  void check(const op::Pick&) const {
    require(is_list_of(batch_.chosen, Dtype::int64), "the chosen rows must be a contiguous list of int64");
    const std::vector<int64_t>&tokens = batch_.spaces[kTokens].offsets,
          &picks = batch_.spaces[kChosen].offsets;
    const int64_t* rows = batch_.chosen.as<int64_t>();
    for (int64_t i = 0; i < batch_.sequences(); ++i) {
      require(std::all_of(rows + picks[i], rows + picks[i + 1],
                          [&](int64_t row) { return tokens[i] <= row && row < tokens[i + 1]; }),
              "each chosen row must lie in its own sequence");
    }
  }

  void check(const op::Attend& op) const {
    const Cache& cache = batch_.cache;
    const int64_t heads = op.q.width / op.head_width, keys = cache.length + longest_;
    const auto covers = [&](const View& tensor, int64_t sequences) {
      const int64_t* size = tensor.size;
      return tensor.dims == 4 && (size[0] == 1 || size[0] == sequences) &&
             (size[1] == 1 || size[1] == heads) && (size[2] == 1 || size[2] >= longest_) &&
             (size[3] == 1 || size[3] >= keys);
    };
    const View &mask = batch_.mask, &bias = batch_.bias;
    require(!mask || ((is_float(mask) || mask.dtype == Dtype::boolean) && covers(mask, batch_.sequences())),
            "a mask must be bool or floating, and broadcast to (sequences, heads, most queries, most keys)");
    require(!bias || (is_float(bias) && covers(bias, 1)),
            "a bias must be floating (1, heads, queries, keys)");
    require(space_ == kTokens || (!bias && (!mask || mask.stride[2] == 0)),
            "chosen queries take no bias, and no mask that has rows");
    require(!cache.length || !(op.causal || op.window >= 0 || bias),
            "after stored keys, only a mask can say what a query sees");
    if (!cache.keys) return;
    require(longest_ * batch_.sequences() == tokens_, "with a cache, all sequences must have one length");
    require(cache.length >= 0 && cache.length <= cache.capacity - longest_,
            "the cache has no room for the tokens");
    for (const Flat& tensor : {cache.keys, cache.values}) {
      require(tensor.dtype == Dtype::float32 &&
                  tensor.count >= (op.cache_slot + 1) * batch_.sequences() * cache.capacity * op.k.width,
              "the cache must be float32 (slots, sequences, heads, capacity, head width)");
    }
  }

  void check(const op::RoiAlign& op) const {
    constexpr float kFarthest = 1 << 16;  // cells. A box's samples take time in proportion to its size
    const View &map = batch_.inputs.at(op.map_input), &boxes = batch_.inputs.at(op.boxes_input);
    require(map.dims == 4 && map.dtype == Dtype::float32 && map.size[1] > 0 && map.size[2] > 0 &&
                map.size[3] == op.out.width && (map.stride[3] == 1 || map.size[3] == 1),
            "a map must be float32 (pictures, height, width, contiguous channels)");
    require(boxes.dims == 2 && boxes.dtype == Dtype::float32 && boxes.size[0] == batch_.sequences() &&
                boxes.size[1] == 5,
            "boxes must be float32 (sequences, 5)");
    for (int64_t row = 0; row < boxes.size[0]; ++row) {
      const auto at = [&](int i) { return boxes.as<float>()[row * boxes.stride[0] + i * boxes.stride[1]]; };
      require(at(0) >= 0 && at(0) < map.size[0], "each box must start with the index of a picture");
      for (int i = 1; i < 5; ++i) require(std::abs(at(i)) <= kFarthest, "a box must lie within 65536 cells");
    }
  }

  const Batch& batch_;
  const int64_t tokens_, longest_;
  int64_t space_ = 0;
};

struct GridSize {
  int64_t height, width;
};

// A batch, as Python passes it.
struct Arguments {
  std::vector<View> inputs;
  int64_t sequences, tokens;
  View offsets, mask, bias, chosen, chosen_offsets;
  Cache cache;
  std::vector<GridSize> grids;  // one for each space, or none if no space is a grid
  View out;
};

inline Batch checked_batch(const Program& program, Arguments given) {
  Batch batch{std::move(given.inputs),
              {},
              broadcast(given.mask),
              broadcast(given.bias),
              given.chosen,
              given.cache,
              given.out};
  batch.spaces.push_back(space_of(given.offsets, given.sequences, given.tokens));
  batch.spaces.push_back(space_of(given.chosen_offsets, given.sequences, given.chosen.size[0]));
  for (size_t i = 0; i < given.grids.size(); ++i) {
    const auto [height, width] = given.grids[i];
    if (i > kChosen) batch.spaces.push_back(space_of({}, given.sequences, given.sequences * height * width));
    batch.spaces[i].height = height, batch.spaces[i].width = width;
  }
  BatchCheck{program, batch};
  return batch;
}

}  // namespace vitfast::engine
