// What happens to a tile of sums while it is still in L1: scales, bias, activation, gate and residual.
#pragma once

#include "cpu/vector/activations.h"
#include "cpu/product/linear_tile.h"
#include "cpu/vector/matrix.h"

namespace vitfast::VITFAST_ISA {

// Finishes the tiles of one strip. A float32 operand is used where it lies; any other, and a last strip that
// is not whole, goes through a copy.
class Epilogue {
 public:
  explicit Epilogue(const Linear& problem) : problem_(problem) {}

  void start_strip(int64_t strip) {
    column_ = strip * kStripColumns;
    columns_ = std::min(kStripColumns, problem_.out.size[1] - column_);
    rounds_out_ = kHasDotBf16 && lies_whole(problem_.out, Dtype::bfloat16);
    if (problem_.bias) read(problem_.bias.row().from(column_), columns_, bias_);
    if (!problem_.x_scales) return;
    VITFAST_EACH(line, 3) {
      __builtin_prefetch(problem_.weight.scales.as<float>() + column_ + 16 * line);
      __builtin_prefetch(problem_.weight.offsets.as<int32_t>() + column_ + 16 * line);
    }
  }

  void prefetch(int64_t row, int64_t rows) const {
    if (!problem_.residual || !lies_whole(problem_.residual)) return;
    const Matrix residual = place(problem_.residual, row, nullptr);
    for (int64_t i = 0; i < rows; ++i) {
      VITFAST_EACH(line, 3) __builtin_prefetch(residual[i] + 16 * line, 0, 2);
    }
  }

  void finish(const float* sums, int64_t row, int64_t rows) {
    const Operands operands{fetch(problem_.gate, row, rows, spare_[0]),
                            fetch(problem_.residual, row, rows, spare_[1]),
                            place(problem_.out, row, spare_[0]), place(problem_.slope, row, spare_[1])};
    // The usual activations get loops of their own, since a choice inside one sends its values through
    // memory.
    const Activation activation = problem_.activation;
    if (problem_.slope) {
      apply<true>(activation, sums, row, rows, operands);
    } else if (activation == Activation::none) {
      apply<false>(Known<Activation::none>{}, sums, row, rows, operands);
    } else if (activation == Activation::gelu) {
      apply<false>(Known<Activation::gelu>{}, sums, row, rows, operands);
    } else {
      apply<false>(activation, sums, row, rows, operands);
    }
    if (!rounds_out_) deliver(problem_.out, row, rows, operands.out);
    deliver(problem_.slope, row, rows, operands.slope);
  }

 private:
  template <Activation kActivation>
  using Known = std::integral_constant<Activation, kActivation>;

  struct Operands {
    Matrix gate, residual, out, slope;
  };

  // Two rows at a time, for six independent chains. An odd last row is done twice.
  template <bool kWithSlope>
  __attribute__((noinline)) void apply(auto activation, const float* sums, int64_t first_row, int64_t rows,
                                       const Operands operands) const {
    const float* x_scales = problem_.x_scales ? problem_.x_scales.as<float>() + first_row : nullptr;
    const float* scales = x_scales ? problem_.weight.scales.as<float>() + column_ : nullptr;
    const int32_t* offsets = x_scales ? problem_.weight.offsets.as<int32_t>() + column_ : nullptr;
    for (int64_t top = 0; top < rows; top += 2) {
      for (int64_t left = 0; left < kStripColumns; left += kTileWidth) {
        const int64_t pair[] = {top, std::min(top + 1, rows - 1)};
        const auto column = [&](int i) { return left + i % 3 * kLanes; };
        const auto at = [&](Matrix matrix, int i) { return matrix[pair[i / 3]] + column(i); };
        Floats values[6], slope[6];
        VITFAST_EACH(i, 6) values[i] = load(sums + pair[i / 3] * kStripColumns + column(i));
        if (x_scales) {
          VITFAST_EACH(i, 6) {
            const auto sum = (Ints)((Words)values[i] - load<Words>(offsets + column(i)));
            values[i] = fma(__builtin_convertvector(sum, Floats) * x_scales[pair[i / 3]],
                            load(scales + column(i)), load(bias_ + column(i)));
          }
        } else {
          VITFAST_EACH(i, 6) values[i] += load(bias_ + column(i));
        }
        activate<kWithSlope>(activation, values, slope);
        if (operands.gate.data) {
          VITFAST_EACH(i, 6) values[i] *= load(at(operands.gate, i));
        }
        if (operands.residual.data) {
          VITFAST_EACH(i, 6) values[i] += load(at(operands.residual, i));
        }
        if (rounds_out_) {
          const View& out = problem_.out;
          VITFAST_EACH(i, 6) {
            store(out.as<uint16_t>() + (first_row + pair[i / 3]) * out.stride[0] + column_ + column(i),
                  to_bf16(values[i]));
          }
        } else {
          VITFAST_EACH(i, 6) store(at(operands.out, i), values[i]);
        }
        if constexpr (kWithSlope) {
          VITFAST_EACH(i, 6) store(at(operands.slope, i), slope[i]);
        }
      }
    }
  }

  bool lies_whole(const View& tensor, Dtype dtype = Dtype::float32) const {
    return tensor.dtype == dtype && tensor.stride[1] == 1 && columns_ == kStripColumns;
  }

  Matrix place(const View& tensor, int64_t row, float* spare) const {
    if (!tensor) return {};
    if (!lies_whole(tensor)) return {spare, kStripColumns};
    return {tensor.as<float>() + row * tensor.stride[0] + column_, tensor.stride[0]};
  }

  Matrix fetch(const View& tensor, int64_t row, int64_t rows, float* spare) const {
    if (tensor && !lies_whole(tensor)) copy_in(tensor, row, rows, spare);
    return place(tensor, row, spare);
  }

  void deliver(const View& tensor, int64_t row, int64_t rows, Matrix values) const {
    if (tensor && !lies_whole(tensor)) copy_out(tensor, row, rows, values);
  }

  __attribute__((noinline)) void copy_in(const View& tensor, int64_t row, int64_t rows, float* to) const {
    for (int64_t i = 0; i < rows; ++i, to += kStripColumns) {
      std::fill(to + columns_, to + kStripColumns, 0.0f);
      read(tensor.row(row + i).from(column_), columns_, to);
    }
  }

  __attribute__((noinline)) void copy_out(const View& tensor, int64_t row, int64_t rows, Matrix from) const {
    for (int64_t i = 0; i < rows; ++i) write(from[i], columns_, tensor.row(row + i).from(column_));
  }

  const Linear& problem_;
  int64_t column_ = 0, columns_ = 0;
  bool rounds_out_ = false;  // to bf16, straight from the registers
  alignas(64) float bias_[kStripColumns] = {};
  alignas(64) float spare_[2][kTileRows * kStripColumns];
};

}  // namespace vitfast::VITFAST_ISA
