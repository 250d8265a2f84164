// A unit is whatever multiplies: a vector instruction, or a matrix one. It states its own tile.
//
// Operands are 32-bit words. A word is one float32, two bf16 or four int8 values, which are neighbours along
// the summed dimension, and a step takes one word from each row of A and from each column of B.
#pragma once

#include "cpu/product/linear.h"
#include "cpu/vector/matrix.h"
#include "cpu/vector/prefetch.h"

namespace vitfast::VITFAST_ISA {

// C (rows x columns) = or += A (rows x steps) B (steps x columns). B's columns lie in groups of kGroup.
struct Block {
  const float* a;
  int64_t a_row_stride;
  const float* b;
  int64_t b_step_stride, b_group_stride;
  Matrix c;  // float32, or int32 for int8
  int64_t rows, columns, steps;
  bool accumulates;
  Lookahead ahead;
  int64_t configured = 0;         // the shape that a matrix unit has been set to, from one tile to the next
  const int32_t* live = nullptr;  // for `multiply_live`, as `list_live_steps` writes it
};

struct Unit {
  const char* name;
  Dtype input;             // of A. A unit that widens bf16 weights takes float32, two words a step
  int64_t per_word;        // values of B
  int64_t rows;            // of a tile, at most
  int64_t columns, steps;  // of the block of B that stays in L1 while tiles pass it
  int64_t turn;            // words of B that a tile reads between two calls of `ahead.advance`

  // One tile: whole groups of columns, in each of which the steps follow one another.
  void (*multiply_tile)(Block&);
  // Any number of rows and of vectors of columns, of a B that is row-major. It is for float32 and bf16.
  void (*multiply_any)(Block&, Prefetcher*) = nullptr;
  // Ends a run of tiles, if the unit keeps any state.
  void (*release)() = nullptr;
  // As `multiply_tile`, but only the live steps (live_steps.h), if the unit gains by that.
  void (*multiply_live)(Block&) = nullptr;
};

constexpr int64_t kMostTileRows = 32, kMostBlockColumns = 48, kMostBlockSteps = 192;

// What is added to the bytes of A. x86 multiplies unsigned bytes by signed ones, and Arm two of a kind.
constexpr int kInt8Offset = kIsa == Isa::neon ? 0 : 128;

// The quickest unit for a B of float32, bf16 or int8 (uint8), among the features in use.
const Unit& unit_for(Dtype dtype, bool is_paired = false);

// Whether any unit multiplies bf16 by bf16.
inline bool has_bf16_unit() { return unit_for(Dtype::bfloat16).input == Dtype::bfloat16; }

}  // namespace vitfast::VITFAST_ISA
