// Tensors as the kernels see them: borrowed memory that Python has allocated and checked.
#pragma once

#include <cstdint>

// For a function that the CPU kernels and the CUDA kernels both call.
#ifdef __CUDACC__
#define VITFAST_ANYWHERE __host__ __device__ inline
#else
#define VITFAST_ANYWHERE inline
#endif

namespace vitfast {

enum class Dtype { float32, bfloat16, float16, boolean, uint8, int32, int64 };

constexpr int64_t item_size(Dtype dtype) {
  constexpr int64_t sizes[] = {4, 2, 2, 1, 1, 4, 8};
  return sizes[static_cast<int>(dtype)];
}

constexpr int64_t ceil_div(int64_t n, int64_t step) { return (n + step - 1) / step; }
constexpr int64_t round_up(int64_t n, int64_t step) { return ceil_div(n, step) * step; }

// A run of elements along a tensor's last dimension.
struct Span {
  char* data;
  Dtype dtype;
  int64_t stride;

  Span from(int64_t index) const { return {data + index * stride * item_size(dtype), dtype, stride}; }
};

// Strides count elements. Python's None arrives as a view that converts to false.
struct View {
  static constexpr int kMaxDims = 4;

  char* data = nullptr;
  Dtype dtype = Dtype::float32;
  int dims = -1;
  int64_t size[kMaxDims] = {};
  int64_t stride[kMaxDims] = {};

  explicit operator bool() const { return dims >= 0; }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }

  Span row(int64_t i = 0, int64_t j = 0, int64_t k = 0) const {
    return {data + (i * stride[0] + j * stride[1] + k * stride[2]) * item_size(dtype), dtype,
            stride[dims - 1]};
  }
};

// A contiguous tensor of any shape. None converts to false here too.
struct Flat {
  char* data = nullptr;
  Dtype dtype = Dtype::float32;
  int64_t count = -1;

  explicit operator bool() const { return count >= 0; }
};

}  // namespace vitfast
