// Lays part of a plain matrix out as a unit reads it: as rows of words for A, or as groups of columns for B.
//
// A matrix's *lines* are its rows if it is row-major, and else its columns. Only whole runs of a line are
// read. So a word's values either lie along one line, or across neighbouring ones, and words that then lie
// the wrong way round are transposed, a square of vectors at a time.
#pragma once

#include "cpu/engine/team.h"
#include "cpu/product/unit.h"

namespace vitfast::VITFAST_ISA {

constexpr int64_t kLongestRun = 2 * kMostBlockSteps;  // of a line, in values

// Whether a matrix's rows are already words of `dtype`, with a whole number of steps of `per_step` values.
inline bool lies_in_words(const Source& matrix, Dtype dtype, int64_t per_step) {
  const int64_t per_word = 4 / item_size(dtype);
  return !matrix.gather && matrix.dtype == dtype && matrix.stride[1] == 1 && matrix.size[1] % per_step == 0 &&
         matrix.stride[0] % per_word == 0 && reinterpret_cast<uintptr_t>(matrix.data) % 4 == 0;
}

class Layout {
 public:
  // `matrix` is (rows, depth), and a word holds `per_word` values of the depth: 1 or 2.
  Layout(const Source& matrix, int64_t per_word)
      : is_transposed_(matrix.is_column_major()),
        lines_(is_transposed_ ? matrix.transposed() : matrix),
        per_word_(per_word),
        in_floats_(lies_in_words(lines_, Dtype::float32, 1)),
        in_pairs_(lies_in_words(lines_, Dtype::bfloat16, 2)) {}

  // Both sides of `to` must have room for whole vectors.
  void as_rows(Range rows, Range depth, Matrix to) {
    const int64_t steps = ceil_div(depth.size(), per_word_);
    if (!is_transposed_) {
      for (int64_t i = 0; i < rows.size(); ++i) {
        const float* words = along(rows.begin + i, depth, to[i]);
        if (words == to[i]) continue;
        for (int64_t step = 0; step < steps; step += kLanes) store(to[i] + step, load(words + step));
      }
      return;
    }
    for (int64_t first = 0; first < rows.size(); first += kLongestRun) {
      const Range run{rows.begin + first, std::min(rows.begin + first + kLongestRun, rows.end)};
      for (int64_t step = 0; step < steps; step += kLanes) {
        const auto line = [&](int i) {
          return step + i < steps ? across(depth, step + i, run, spare_[i]) : kZeros;
        };
        transpose_lines(line, run.size(), to.from(first, step));
      }
    }
  }

  // The rows become columns. `to` has a row for each group, with room for whole vectors of steps.
  void as_groups(Range rows, Range depth, Matrix to) {
    const int64_t steps = ceil_div(depth.size(), per_word_), columns = round_up(rows.size(), kGroup);
    const auto place = [&](int64_t step, int64_t i) { return to[i / kGroup] + step * kGroup + i % kGroup; };
    if (is_transposed_) {
      for (int64_t step = 0; step < steps; ++step) {
        const float* words = across(depth, step, rows, spare_[0]);
        for (int64_t i = 0; i < columns; i += kLanes)
          store(place(step, i), i < rows.size() ? load(words + i) : Floats{});
      }
      return;
    }
    for (int64_t first = 0; first < columns; first += kLanes) {
      const auto line = [&](int i) {
        return first + i < rows.size() ? along(rows.begin + first + i, depth, spare_[i]) : kZeros;
      };
      transpose_lines(line, steps, {place(0, first), kGroup});
    }
  }

  // Covers the same part of the matrix, in `turns` calls of `advance`.
  Lookahead lookahead(Range rows, Range depth, int64_t turns) const {
    if (lines_.gather || lines_.stride[1] != 1) return {};
    const Range lines = is_transposed_ ? depth : rows, run = is_transposed_ ? rows : depth;
    const int64_t item = item_size(lines_.dtype);
    return {lines_.row(lines.begin).from(run.begin).data, lines.size(), lines_.stride[0] * item,
            run.size() * item, turns};
  }

 private:
  static constexpr float kZeros[kLongestRun] = {};

  // Word i of `line(lane)` goes to row i of `to`, in that lane.
  template <class Line>
  static VITFAST_INLINE void transpose_lines(Line&& line, int64_t words, Matrix to) {
    const float* from[kLanes];
#pragma GCC unroll 1
    for (int i = 0; i < kLanes; ++i) from[i] = line(i);
    for (int64_t first = 0; first < words; first += kLanes) {
      Floats square[kLanes];
      VITFAST_EACH(i, kLanes) square[i] = load(from[i] + first);
      transpose_lanes(square);
      VITFAST_EACH(i, kLanes) store(to[first + i], square[i]);
    }
  }

  // These three give whole vectors, which end in zeros: where they lie if they can, and else in `spare`.
  VITFAST_INLINE const float* floats(int64_t line, Range run, float* spare) const {
    if (in_floats_ && run.size() % kLanes == 0)
      return lines_.as<float>() + line * lines_.stride[0] + run.begin;
    return copy_floats(line, run, spare);
  }

  VITFAST_INLINE const float* along(int64_t line, Range run, float* spare) {
    if (per_word_ == 1) return floats(line, run, spare);
    if (in_pairs_ && run.size() % (2 * kLanes) == 0)
      return reinterpret_cast<float*>(lines_.row(line).from(run.begin).data);
    const float* values = floats(line, run, values_[0]);
    if (run.size() % (2 * kLanes)) store(spare + run.size() / (2 * kLanes) * kLanes, Floats{});
    auto* halves = reinterpret_cast<uint16_t*>(spare);
    for (int64_t i = 0; i < run.size(); i += kLanes) store(halves + i, to_bf16_flushing(load(values + i)));
    return spare;
  }

  VITFAST_INLINE const float* across(Range depth, int64_t step, Range run, float* spare) {
    const int64_t line = depth.begin + step * per_word_;
    if (per_word_ == 1) return floats(line, run, spare);
    if (in_pairs_ && run.size() % kLanes == 0 && line + 1 < depth.end) {
      const uint16_t *low = lines_.as<uint16_t>() + line * lines_.stride[0] + run.begin,
                     *high = low + lines_.stride[0];
      for (int64_t i = 0; i < run.size(); i += kLanes) {
        store(spare + i,
              (Words)from_bf16(load<Halves>(low + i)) >> 16 | (Words)from_bf16(load<Halves>(high + i)));
      }
      return spare;
    }
    const float* low = floats(line, run, values_[0]);
    const float* high = line + 1 < depth.end ? floats(line + 1, run, values_[1]) : kZeros;
    for (int64_t i = 0; i < run.size(); i += kLanes)
      store(spare + i, interleave_bf16(load(low + i), load(high + i)));
    return spare;
  }

  __attribute__((noinline)) const float* copy_floats(int64_t line, Range run, float* to) const {
    if (run.size() % kLanes) store(to + run.size() / kLanes * kLanes, Floats{});
    if (lines_.gather) {
      lines_.gather->read(line, run.begin, run.size(), to);
    } else {
      read(lines_.row(line).from(run.begin), run.size(), to);
    }
    return to;
  }

  const bool is_transposed_;
  const Source lines_;
  const int64_t per_word_;
  const bool in_floats_, in_pairs_;
  alignas(64) float spare_[kLanes][kLongestRun + kGroup], values_[2][kLongestRun];
};

}  // namespace vitfast::VITFAST_ISA
