// Entry points of the dense product. vitfast/ops/_linear defines it, and lays packed weights out.
#pragma once

#include <span>
#include <utility>

#include "isa.h"
#include "view.h"

namespace vitfast {

constexpr int64_t kGroup = 16;     // output features that lie side by side in a packed weight
constexpr int64_t kRotation = 32;  // channels that are mixed before they are rounded to int8

enum class Activation { none, gelu, gelu_tanh, quick_gelu, silu, relu };

// Rows that lie nowhere whole, such as the patches of a picture.
class Gather {
 public:
  virtual void read(int64_t row, int64_t first, int64_t count, float* to) const = 0;

 protected:
  ~Gather() = default;
};

// A matrix that a product reads: a view, or the shape of what `gather` gives.
struct Source : View {
  const Gather* gather = nullptr;

  Source(const View& view = {}) : View(view) {}
  Source(const Gather& rows, int64_t count, int64_t width)
      : View{nullptr, Dtype::float32, 2, {count, width}, {0, 1}}, gather(&rows) {}

  bool is_column_major() const { return stride[0] == 1 && stride[1] != 1; }
  Source transposed() const {
    Source other = *this;
    std::swap(other.size[0], other.size[1]);
    std::swap(other.stride[0], other.stride[1]);
    return other;
  }
};

// A plain weight is (N,K), of any floating dtype and strides. A packed one is (groups, steps, kGroup, values
// in a 32-bit word), and each group is contiguous: float32, bf16, or int8 passed as uint8.
struct Weight {
  Source values;
  View scales;             // int8: float32, one for each column of each group
  View offsets;            // int8: int32, what an offset of 128 on the inputs adds to each column's sum
  bool is_paired = false;  // int8: two neighbouring values sum to no more than 128 in size

  bool is_packed() const { return values.dims == 4; }
  bool is_int8() const { return values.dtype == Dtype::uint8; }
};

// out = activation(x W^T + bias) * gate + residual. `out` may be the gate or the residual itself.
struct Linear {
  Source x;  // (rows,K). For an int8 weight, only `linear` takes rows that are not yet rounded (quantize.h)
  Weight weight;
  View bias;  // (N)
  Activation activation = Activation::none;
  View gate, residual, out;  // (rows,N)
  View slope;                // (rows,N): receives the activation's derivative
  bool in_bf16 = false;      // whether x and a plain weight may be rounded to bf16
  bool rectifies = false;    // a ReLU after the residual
  bool skips_zeros = false;  // whether to look for them in x, as live_steps.h does
};

// The backward pass of products that share their input. Any result may be absent.
struct LinearGrads {
  View x;
  std::span<const View> weights, grad_outs;
  View slope, grad_sums;  // with an activation: its derivative, and room for the gradient before it
  View grad_x_so_far, grad_x;
  std::span<const View> grad_weights, grad_biases;
  bool in_bf16;
};

// The problems share one parallel region.
template <Isa>
void linear(std::span<const Linear> problems, int threads);
template <Isa>
void linear_backward(const LinearGrads& problem, int threads);

template <Isa>
const char* unit_name(Dtype dtype);
template <Isa>
bool amx_agrees_with_vectors();

}  // namespace vitfast
