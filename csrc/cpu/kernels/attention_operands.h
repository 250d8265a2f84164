// Lays the rows of a head out as the words that a unit multiplies (product/unit.h).
//
// A word's values lie *along* a row where its columns are summed over, and *across* neighbouring rows where
// those are. An odd last value is paired with zero.
#pragma once

#include "cpu/product/unit.h"

namespace vitfast::VITFAST_ISA {

// One token's channels in a tensor of any dtype and strides, a vector at a time. Past its end are zeros.
struct Line {
  Span span{};
  int64_t width = 0;
  int64_t in_floats = 0, in_bf16 = 0;  // how many of its values lie in whole vectors of each kind

  VITFAST_INLINE Floats operator()(int64_t i) const {
    if (i < in_floats) return load(span.data + 4 * i);
    if (i < in_bf16) return from_bf16(load<Halves>(span.data + 2 * i));
    return read_part(span, i, width);
  }

  VITFAST_INLINE void put(int64_t i, Floats values) const {
    if (i < in_floats) return store(span.data + 4 * i, values);
    if (i < in_bf16) return store(span.data + 2 * i, to_bf16(values));
    write_part(values, span, i, width);
  }

 private:
  __attribute__((noinline)) static Floats read_part(Span span, int64_t i, int64_t width) {
    float values[kLanes] = {};
    if (i < width) read(span.from(i), std::min<int64_t>(kLanes, width - i), values);
    return load(values);
  }

  __attribute__((noinline)) static void write_part(Floats values, Span span, int64_t i, int64_t width) {
    write(reinterpret_cast<float*>(&values), std::min<int64_t>(kLanes, width - i), span.from(i));
  }
};

// The tokens of one head, from `first` on.
class Lines {
 public:
  Lines(const View& tensor, Span first)
      : first_{first, tensor.size[3]}, stride_(tensor.stride[2] * item_size(tensor.dtype)) {
    const int64_t whole = first.stride == 1 ? first_.width - first_.width % kLanes : 0;
    if (tensor.dtype == Dtype::float32) first_.in_floats = whole;
    if (tensor.dtype == Dtype::bfloat16) first_.in_bf16 = whole;
  }

  VITFAST_INLINE Line operator()(int64_t token) const {
    Line line = first_;
    line.span.data += token * stride_;
    return line;
  }

 private:
  Line first_;
  int64_t stride_;
};

// `line_of(row)` gives a Line, or anything that reads like one.
template <Dtype kOperand>
struct Operands {
  static constexpr int64_t kPerWord = 4 / item_size(kOperand);

  static constexpr int64_t words(int64_t values) { return ceil_div(values, kPerWord); }

  static void along(auto line_of, int64_t rows, int64_t columns, Matrix to) {
    for (int64_t row = 0; row < rows; ++row) {
      const auto line = line_of(row);
      auto* halves = reinterpret_cast<uint16_t*>(to[row]);
      for (int64_t i = 0; i < columns; i += kLanes) {
        kPerWord == 1 ? store(to[row] + i, line(i)) : store(halves + i, to_bf16_flushing(line(i)));
      }
      if (columns % kPerWord) halves[columns] = 0;
    }
  }

  static void across(auto line_of, int64_t rows, int64_t columns, Matrix to) {
    if constexpr (kPerWord == 1) return along(line_of, rows, columns, to);
    for (int64_t row = 0; row < rows; row += 2) {
      const bool is_last = row + 1 == rows;
      const auto low = line_of(row), high = line_of(row + !is_last);
      for (int64_t i = 0; i < columns; i += kLanes) {
        store(to[row / 2] + i, interleave_bf16(low(i), is_last ? Floats{} : high(i)));
      }
    }
  }

  // `across`, with a row for each column. `spare` has kLanes rows.
  static void transposed(auto line_of, int64_t rows, int64_t columns, Matrix spare, Matrix to) {
    for (int64_t first = 0; first < rows; first += kLanes * kPerWord) {
      const int64_t count = std::min(kLanes * kPerWord, rows - first);
      across([=](int64_t row) { return line_of(first + row); }, count, columns, spare);
      transpose(spare, kLanes, columns, to.from(0, first / kPerWord));
    }
  }

  // These two are for a tile of float32, which may serve where it lies.
  static Matrix tile_along(Matrix tile, int64_t rows, int64_t columns, Matrix spare) {
    if constexpr (kPerWord == 1) return tile;
    return along(lines_of(tile), rows, columns, spare), spare;
  }
  static Matrix tile_across(Matrix tile, int64_t rows, int64_t columns, Matrix spare) {
    if constexpr (kPerWord == 1) return tile;
    return across(lines_of(tile), rows, columns, spare), spare;
  }

 private:
  static auto lines_of(Matrix tile) {
    return [=](int64_t row) { return [values = tile[row]](int64_t i) { return load(values + i); }; };
  }
};

// Calls `kernel.operator()<operand>()` with the dtype of the quickest unit that holds `dtype` exactly.
template <class Kernel>
void with_operand(Dtype dtype, Kernel&& kernel) {
  if constexpr (kIsa != Isa::plain) {
    if (dtype == Dtype::bfloat16 && has_bf16_unit()) return kernel.template operator()<Dtype::bfloat16>();
  }
  kernel.template operator()<Dtype::float32>();
}

}  // namespace vitfast::VITFAST_ISA
