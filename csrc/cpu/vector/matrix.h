// Float32 scratch matrices, and the moves between them and tensors of any dtype and stride.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>

#include "cpu/vector/simd.h"
#include "view.h"

namespace vitfast::VITFAST_ISA {

struct Matrix {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix from(int64_t row, int64_t column = 0) const { return {data + row * stride + column, stride}; }
};

// `columns` counts values of `dtype`, which are what the matrix's words hold.
inline View view_of(Matrix matrix, int64_t rows, int64_t columns, Dtype dtype = Dtype::float32) {
  return {reinterpret_cast<char*>(matrix.data),
          dtype,
          2,
          {rows, columns},
          {matrix.stride * 4 / item_size(dtype), 1}};
}

// Owns uninitialised memory. Both sides are rounded up to whole vectors, so kernels need no tail loops.
class Scratch : public Matrix {
 public:
  Scratch(int64_t rows, int64_t columns) : Matrix{nullptr, padded(columns)} {
    if (rows == 0) return;
    // Aligned by hand, since the aligned allocator was a large part of a small call.
    storage_.reset(
        new char[(rows > 1 ? round_up(rows, kLanes) : rows) * stride * sizeof(float) + kCacheLine - 1]);
    data =
        reinterpret_cast<float*>(storage_.get() + -reinterpret_cast<uintptr_t>(storage_.get()) % kCacheLine);
  }

  // A stride of a multiple of 256 bytes would send a whole column to a few sets of the L1 cache.
  static int64_t padded(int64_t columns) {
    const int64_t width = round_up(columns, kLanes);
    return width % 64 ? width : width + 16;
  }

 private:
  static constexpr size_t kCacheLine = 64;

  std::unique_ptr<char[]> storage_;
};

inline void fill(Matrix matrix, int64_t rows, int64_t columns, float value = 0) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < columns; i += kLanes) store(matrix[row] + i, splat(value));
  }
}

// float16 is rare on a CPU, so its moves stay out of line.
__attribute__((noinline)) inline void read_fp16(Span from, int64_t count, float* to) {
  const auto* values = reinterpret_cast<const uint16_t*>(from.data);
  const int64_t whole = from.stride == 1 ? count - count % kLanes : 0;
  for (int64_t i = 0; i < whole; i += kLanes) store(to + i, from_fp16(load<Halves>(values + i)));
  for (int64_t i = whole; i < count; ++i) to[i] = from_fp16(Halves{values[i * from.stride]})[0];
}

__attribute__((noinline)) inline void write_fp16(const float* from, int64_t count, Span to) {
  auto* values = reinterpret_cast<uint16_t*>(to.data);
  const int64_t whole = to.stride == 1 ? count - count % kLanes : 0;
  for (int64_t i = 0; i < whole; i += kLanes) store(values + i, to_fp16(load(from + i)));
  for (int64_t i = whole; i < count; ++i) values[i * to.stride] = to_fp16(splat(from[i]))[0];
}

// Reads exactly `count` values. A boolean arrives as an additive mask: 0 where true, -inf where false.
VITFAST_INLINE void read(Span from, int64_t count, float* to) {
  const int64_t whole = from.stride == 1 ? count - count % kLanes : 0;
  if (from.dtype == Dtype::float32) {
    const auto* values = reinterpret_cast<const float*>(from.data);
    for (int64_t i = 0; i < whole; i += kLanes) store(to + i, load(values + i));
    for (int64_t i = whole; i < count; ++i) to[i] = values[i * from.stride];
  } else if (from.dtype == Dtype::bfloat16) {
    const auto* values = reinterpret_cast<const uint16_t*>(from.data);
    for (int64_t i = 0; i < whole; i += kLanes) store(to + i, from_bf16(load<Halves>(values + i)));
    for (int64_t i = whole; i < count; ++i) store(to + i, uint32_t{values[i * from.stride]} << 16);
  } else if (from.dtype == Dtype::float16) {
    read_fp16(from, count, to);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = from.data[i * from.stride] ? 0.0f : -INFINITY;
  }
}

// As `read`, then zeros up to the end of the last vector.
VITFAST_INLINE void read_padded(Span from, int64_t count, float* to) {
  if (count % kLanes) store(to + count - count % kLanes, Floats{});
  read(from, count, to);
}

VITFAST_INLINE void write(const float* from, int64_t count, Span to) {
  const int64_t whole = to.stride == 1 ? count - count % kLanes : 0;
  if (to.dtype == Dtype::float32) {
    auto* values = reinterpret_cast<float*>(to.data);
    for (int64_t i = 0; i < whole; i += kLanes) store(values + i, load(from + i));
    for (int64_t i = whole; i < count; ++i) values[i * to.stride] = from[i];
  } else if (to.dtype == Dtype::float16) {
    write_fp16(from, count, to);
  } else {
    auto* values = reinterpret_cast<uint16_t*>(to.data);
    for (int64_t i = 0; i < whole; i += kLanes) store(values + i, to_bf16(load(from + i)));
    for (int64_t i = whole; i < count; ++i) values[i * to.stride] = to_bf16(splat(from[i]))[0];
  }
}

// Works on whole blocks of kLanes x kLanes, so it reads and writes the padding of both matrices.
inline void transpose(Matrix from, int64_t rows, int64_t columns, Matrix to) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Floats block[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) block[i] = load(from[row + i] + column);
      transpose_lanes(block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(to[column + i] + row, block[i]);
    }
  }
}

}  // namespace vitfast::VITFAST_ISA
