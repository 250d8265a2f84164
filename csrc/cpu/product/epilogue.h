// What happens to a tile of sums while it is still in L1: scales, bias, activation, gate and residual.
#pragma once

#include "cpu/product/unit.h"
#include "cpu/vector/activations.h"

namespace vitfast::VITFAST_ISA {

// Finishes the tiles of one strip of columns. A float32 operand is used where it lies; any other, and a last
// group that is not whole, goes through a copy.
class Epilogue {
 public:
  explicit Epilogue(const Linear& problem) : problem_(problem) {}

  void start_strip(int64_t column, int64_t columns) {
    column_ = column, columns_ = columns, width_ = round_up(columns, kGroup);
    rounds_out_ = lies_whole(problem_.out, Dtype::bfloat16);
    touched_count_ = 0;
    for (const View* tensor : {&problem_.residual, &problem_.out, &problem_.slope}) {
      if (!*tensor || tensor->stride[1] != 1) continue;
      const int64_t item = item_size(tensor->dtype);
      touched_[touched_count_++] = {tensor->data + column * item, tensor->stride[0] * item,
                                    columns * item / 2 - 1};
    }
    if (problem_.bias) copy_in(problem_.bias.row(), bias_);
    for (int64_t i = 0; problem_.weight.is_int8() && i < width_; i += kGroup) {
      __builtin_prefetch(problem_.weight.scales.as<float>() + column_ + i);
      __builtin_prefetch(problem_.weight.offsets.as<int32_t>() + column_ + i);
    }
  }

  void prefetch(int64_t row, int64_t rows) const {
    for (const Lines& tensor : std::span(touched_, touched_count_)) {
      const char* line = tensor.first + row * tensor.stride;
      for (int64_t i = 0; i < rows; ++i, line += tensor.stride) {
        VITFAST_EACH(third, 3) __builtin_prefetch(line + third * tensor.half, 0, 2);
      }
    }
  }

  // An int8 sum, less what the offset of the inputs has added to it.
  VITFAST_INLINE Ints without_offset(Words sums, int64_t column) const {
    if constexpr (kInt8Offset == 0) return (Ints)sums;
    return (Ints)(sums - load<Words>(problem_.weight.offsets.as<int32_t>() + column_ + column));
  }

  // The rows of `sums` are whole groups, one after another. `x_scales` has one for each, in int8.
  void finish(const float* sums, int64_t row, int64_t rows, const float* x_scales) {
    const Pass pass{
        sums,
        rows,
        x_scales,
        fetch(problem_.gate, row, rows, spare_[0]),
        fetch(problem_.residual, row, rows, spare_[1]),
        rounds_out_ ? Matrix{} : place(problem_.out, row, values_),
        rounds_out_ ? problem_.out.as<uint16_t>() + row * problem_.out.stride[0] + column_ : nullptr};
    if (problem_.activation == Activation::none) {
      run<true, true>(pass);
    } else {
      run<true, false>(pass);
      problem_.slope ? activate_all<true>(rows * width_) : activate_all<false>(rows * width_);
      run<false, true>(pass);
      if (problem_.slope) copy_out(slopes_, problem_.slope, row, rows);
    }
    if (pass.out.data == values_) copy_out(values_, problem_.out, row, rows);
  }

 private:
  static constexpr int kChains = 6;  // vectors that are activated together
  static constexpr int64_t kTile = kMostTileRows * kMostBlockColumns;

  // The strip of a tensor, in bytes. Its start, its middle and its end are all the cache lines of a row.
  struct Lines {
    const char* first;
    int64_t stride, half;
  };

  struct Pass {
    const float* sums;
    int64_t rows;
    const float* x_scales;
    Matrix gate, residual, out;
    uint16_t* rounded_out;
  };

  template <bool kBefore, bool kAfter>
  void run(const Pass& pass) {
    if (width_ == 3 * kGroup) return run<kBefore, kAfter, 3 * kGroup / kLanes>(pass);
    if (width_ == 2 * kGroup) return run<kBefore, kAfter, 2 * kGroup / kLanes>(pass);
    run<kBefore, kAfter, kGroup / kLanes>(pass);
  }

  // What comes before the activation, what comes after it, or both. In between, the tile lies in `values_`.
  template <bool kBefore, bool kAfter, int kVectors>
  __attribute__((noinline)) void run(const Pass pass) {
    const float* scales = pass.x_scales ? problem_.weight.scales.as<float>() + column_ : nullptr;
    const int64_t out_stride = problem_.out.stride[0];
    const bool rectifies = problem_.rectifies;
    for (int64_t row = 0; row < pass.rows; ++row) {
      const int64_t at = row * kVectors * kLanes;
      Floats values[kVectors];
      VITFAST_EACH(i, kVectors) values[i] = load((kBefore ? pass.sums : values_) + at + i * kLanes);
      if (kBefore && scales) {
        VITFAST_EACH(i, kVectors) {
          const Floats sum = __builtin_convertvector(without_offset((Words)values[i], i * kLanes), Floats);
          values[i] = fma(sum * pass.x_scales[row], load(scales + i * kLanes), load(bias_ + i * kLanes));
        }
      } else if (kBefore) {
        VITFAST_EACH(i, kVectors) values[i] += load(bias_ + i * kLanes);
      }
      if constexpr (!kAfter) {
        VITFAST_EACH(i, kVectors) store(values_ + at + i * kLanes, values[i]);
        continue;
      }
      if (pass.gate.data) {
        VITFAST_EACH(i, kVectors) values[i] *= load(pass.gate[row] + i * kLanes);
      }
      if (pass.residual.data) {
        VITFAST_EACH(i, kVectors) values[i] += load(pass.residual[row] + i * kLanes);
      }
      if (rectifies) {
        VITFAST_EACH(i, kVectors) values[i] = max(Floats{}, values[i]);
      }
      if (pass.rounded_out) {
        VITFAST_EACH(i, kVectors) store(pass.rounded_out + row * out_stride + i * kLanes, to_bf16(values[i]));
      } else {
        VITFAST_EACH(i, kVectors) store(pass.out[row] + i * kLanes, values[i]);
      }
    }
  }

  // GELU gets a loop of its own, since a choice inside one sends its values through memory.
  template <bool kWithSlope>
  __attribute__((noinline)) void activate_all(int64_t count) {
    for (int64_t i = count; i % (kChains * kLanes); i += kLanes) store(values_ + i, Floats{});
    const auto loop = [&](auto activation) {
      for (int64_t first = 0; first < count; first += kChains * kLanes) {
        Floats values[kChains], slopes[kChains] = {};
        VITFAST_EACH(i, kChains) values[i] = load(values_ + first + i * kLanes);
        activate<kWithSlope>(activation, values, slopes);
        VITFAST_EACH(i, kChains) store(values_ + first + i * kLanes, values[i]);
        if constexpr (kWithSlope) {
          VITFAST_EACH(i, kChains) store(slopes_ + first + i * kLanes, slopes[i]);
        }
      }
    };
    if (problem_.activation != Activation::gelu) return loop(problem_.activation);
    loop(std::integral_constant<Activation, Activation::gelu>{});
  }

  bool lies_whole(const View& tensor, Dtype dtype = Dtype::float32) const {
    return tensor.dtype == dtype && tensor.stride[1] == 1 && columns_ == width_;
  }

  Matrix place(const View& tensor, int64_t row, float* spare) const {
    if (!lies_whole(tensor)) return {spare, width_};
    return {tensor.as<float>() + row * tensor.stride[0] + column_, tensor.stride[0]};
  }

  Matrix fetch(const View& tensor, int64_t row, int64_t rows, float* spare) const {
    if (!tensor) return {};
    for (int64_t i = 0; !lies_whole(tensor) && i < rows; ++i)
      copy_in(tensor.row(row + i), spare + i * width_);
    return place(tensor, row, spare);
  }

  __attribute__((noinline)) void copy_in(Span row, float* to) const {
    if (columns_ < width_) fill({to + width_ - kGroup, 0}, 1, kGroup);
    read(row.from(column_), columns_, to);
  }

  __attribute__((noinline)) void copy_out(const float* from, const View& tensor, int64_t row,
                                          int64_t rows) const {
    for (int64_t i = 0; i < rows; ++i) write(from + i * width_, columns_, tensor.row(row + i).from(column_));
  }

  const Linear& problem_;
  int64_t column_ = 0, columns_ = 0, width_ = 0;
  Lines touched_[3];
  int touched_count_ = 0;
  bool rounds_out_ = false;  // to bf16, straight from the registers
  alignas(64) float bias_[kMostBlockColumns] = {};
  alignas(64) float values_[kTile], slopes_[kTile], spare_[2][kTile];
  static_assert(kTile % (kChains * kLanes) == 0);
};

}  // namespace vitfast::VITFAST_ISA
