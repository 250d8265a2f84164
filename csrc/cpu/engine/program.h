// What the engine runs: instructions over buffers, with their barriers and their places in memory.
// vitfast/ops/_program makes them from steps, and lists each struct's fields in the order that they have
// here.
#pragma once

#include <variant>
#include <vector>

#include "cpu/product/linear.h"

namespace vitfast::engine {

// Some columns of a slot. They hold float32, unless an instruction says otherwise.
struct Buffer {
  int64_t slot, column, width;

  explicit operator bool() const { return slot >= 0; }
};

// A matrix of the work buffer, with a row for each of a space's rows in a pass.
struct Slot {
  int64_t space, words;
  int64_t first_phase, last_phase;  // in which it is used. Each barrier of the whole team starts a phase
};

// A square of cells that slides over a grid.
struct Window {
  int64_t size, stride, padding, dilation;
};

// Most are the steps of vitfast/ops/_program/steps.py. An `input` counts the batch's inputs.
namespace op {

struct Load {
  Buffer out;
  int64_t input;
};

struct Store {
  Buffer x;
};

struct Embed {
  Buffer out;
  std::vector<int64_t> inputs;
  std::vector<View> tables;
};

struct Pick {
  Buffer out, x;
};

struct Norm {
  Buffer out, sum, x, residual;
  int64_t width;
  View weight, bias, x_bias;
  float eps;
  bool rms;
};

struct Rotate {
  Buffer out, x, cos, sin;
};

// Makes the rows that products by weights of this dtype read.
struct Round {
  Buffer out, x;
  Dtype dtype;
};

struct Multiply {
  Buffer out, x, gate, residual;  // `x` is as `Round` makes it, if the weight has a use for that
  Weight weight;
  View bias, factor;
  Activation activation;
  bool rectifies, skips_zeros;
  bool rounds_out;  // to bf16
};

struct Attend {
  Buffer out, q, k, v;
  int64_t head_width;
  float scale;
  bool causal;
  int64_t window;  // negative for none
  int64_t cache_slot;
  Dtype dtype;  // of the weight that made the queries
};

struct Convolve {
  Buffer out, x, residual;  // `x` is as `Round` makes it, for groups in bf16
  Weight weight;            // vitfast/ops/_program/kernel.py lays it out
  View bias;
  Window window;
  int64_t groups;
  bool relu;
  bool rounds_out;  // to bf16
};

struct MaxPool {
  Buffer out, x;
  Window window;
};

struct RoiAlign {
  Buffer out;
  int64_t map_input, boxes_input, bins, samples, stride;
  View bias;
  bool relu;
  bool rounds_out;  // to bf16
};

struct Mean {
  Buffer out, x;
};

}  // namespace op

enum class Wait { none, crew, team };

struct Instruction {
  Wait wait;      // for whom, before it starts
  int64_t space;  // of the rows that it writes
  std::variant<op::Load, op::Store, op::Embed, op::Pick, op::Norm, op::Rotate, op::Round, op::Multiply,
               op::Attend, op::Convolve, op::MaxPool, op::RoiAlign, op::Mean>
      op;
};

struct Program {
  std::vector<Instruction> instructions;
  std::vector<Slot> slots;
  int64_t pass_space;      // by whose rows passes are measured
  double threads_per_row;  // that its largest product is worth
  bool is_packed;          // whether every weight is
};

// A set of rows that buffers have: the tokens, the chosen ones, or the cells of a grid.
struct Space {
  std::vector<int64_t> offsets;  // where each sequence starts, and then the number of rows
  int64_t height, width;         // of a grid
};

constexpr int64_t kTokens = 0, kChosen = 1;

struct Cache {
  Flat keys, values;  // float32 (slots, sequences, heads, capacity, head width), or absent
  int64_t capacity, length;
};

struct Batch {
  std::vector<View> inputs;
  std::vector<Space> spaces;
  View mask, bias;  // (sequences, heads, queries, keys), broadcast by zero strides; or absent
  View chosen;      // contiguous int64 tokens
  Cache cache;
  View out;

  int64_t sequences() const { return spaces[kTokens].offsets.size() - 1; }
};

// `poll` is called now and then on the calling thread, and throws to end the call.
template <Isa>
void run(const Program& program, const Batch& batch, int threads, void (*poll)());

// The 32-bit words of a row that `op::Round` makes, or 0 if such products read float32.
template <Isa>
int64_t rounded_words(Dtype weight, int64_t width);

}  // namespace vitfast::engine
