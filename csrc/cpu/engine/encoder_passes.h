// How the native encoder cuts a batch into passes of whole sequences, and the memory that a pass works in.
#pragma once

#include <span>

#include "cpu/engine/encoder.h"
#include "cpu/product/quantize.h"
#include "cpu/engine/team.h"

namespace vitfast::VITFAST_ISA {

constexpr int64_t kPassRows = 128;  // for each thread

struct Pass {
  Range sequences, tokens, results;
};

// A pass has at least `rows` rows. If they `taper`, the last ones are smaller, for threads to end together.
inline std::vector<Pass> passes_of(const Batch& batch, int64_t rows, bool taper) {
  const int32_t* offsets = batch.offsets.as<int32_t>();
  const int32_t* results = batch.chosen ? batch.chosen_offsets.as<int32_t>() : offsets;
  const int64_t sequences = batch.offsets.size[0] - 1, total = offsets[sequences];
  std::vector<Pass> passes;
  for (int64_t first = 0, end = 0; offsets[first] < total; first = end) {
    const int64_t left = total - offsets[first], least = taper && 4 * left <= total ? rows / 2 : rows;
    const int64_t wanted = left / std::max<int64_t>(1, left / least);
    while (offsets[end] - offsets[first] < wanted) ++end;
    passes.push_back({{first, end}, {offsets[first], offsets[end]}, {results[first], results[end]}});
  }
  return passes;
}

// Whether the last pass, during which some threads would be idle, is a small part of each one's work.
inline bool has_many_sequences(const Batch& batch, int threads) {
  const int32_t* offsets = batch.offsets.as<int32_t>();
  int64_t longest = kPassRows / 2;
  for (int64_t i = 1; i < batch.offsets.size[0]; ++i)
    longest = std::max<int64_t>(longest, offsets[i] - offsets[i - 1]);
  return threads > 1 && batch.tokens.size[0] >= 6 * threads * longest;
}

// The work buffer. Each matrix has a row for each token of a pass.
struct Buffers {
  Matrix stream;   // the residual stream
  Matrix picked;   // its chosen rows
  Matrix narrow;   // a norm's result, then attention's
  Matrix wide;     // queries, keys and values side by side, then the MLP's hidden values
  Matrix rounded;  // the next product's input, in bf16 or int8
  int64_t widest;

  Buffers(const Encoder& encoder, const Batch& batch, std::span<const Pass> passes) {
    int64_t rows = 0, picked_rows = 0, attended = batch.tokens.size[1];
    for (const Pass& pass : passes) {
      rows = std::max({rows, pass.tokens.size(), pass.results.size()});
      if (batch.chosen) picked_rows = std::max(picked_rows, pass.results.size());
    }
    widest = attended;
    for (const Layer& layer : encoder.layers) {
      attended = std::max(attended, layer.query.features);
      widest = std::max({widest, 3 * layer.query.features, layer.expand.features});
    }
    widest = round_up(widest, kRotation);

    const struct {
      Matrix& matrix;
      int64_t rows, columns;
    } layout[] = {{stream, rows, batch.tokens.size[1]},
                  {picked, picked_rows, batch.tokens.size[1]},
                  {narrow, rows, attended},
                  {wide, rows, widest},
                  {rounded, rows, Int8Row::size(widest)}};
    int64_t size = 0;
    for (const auto& part : layout) size += part.rows * Scratch::padded(part.columns);
    float* memory = reserve(size);
    for (const auto& part : layout) {
      part.matrix = {memory, Scratch::padded(part.columns)};
      memory += part.rows * part.matrix.stride;
    }
  }

  // Each calling thread keeps its memory, since new pages would cost a short call a fifth of its time.
  static float* reserve(int64_t size) {
    static thread_local std::optional<Scratch> memory;
    if (!memory || memory->stride < size) memory.emplace(1, size);
    return memory->data;
  }
};

}  // namespace vitfast::VITFAST_ISA
