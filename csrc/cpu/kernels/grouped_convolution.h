// A grouped convolution, whose groups are too narrow for the product's strips.
//
// For a run of cells and one group, the inputs under the run are copied side by side, with their padding.
// Any input of a window then lies at a fixed offset from the window's corner. A register tile is a few cells
// x a few vectors of the group's outputs, and walks a list of the offsets of its live steps (live_steps.h).
// The group's weights stay in the cache while the run passes, and meanwhile the next group's are fetched.
//
// Weights are (groups, taps, a group's input words, its outputs padded to 16). A word is one float32 or two
// bf16, as the `Dot` has it (vector_tile.h).
#pragma once

#include <vector>

#include "cpu/engine/team.h"
#include "cpu/kernels/grids.h"
#include "cpu/product/live_steps.h"
#include "cpu/product/vector_tile.h"

namespace vitfast::VITFAST_ISA {

struct GroupedProblem {
  const Windows& windows;
  const View& weight;
  const float* bias;  // has room for one vector more than the outputs
  Matrix residual;    // may be null, or `out` itself
  bool relu;
  View out;  // float32 or bf16
};

template <class Dot>
class GroupedConvolution {
 public:
  static constexpr int64_t kRunCells = 480;

  explicit GroupedConvolution(const GroupedProblem& problem)
      : problem_(problem),
        windows_(problem.windows),
        steps_(problem.weight.size[2]),
        vectors_(ceil_div(steps_, kLanes)),
        outputs_(problem.out.size[1] / problem.weight.size[0]),
        step_words_(problem.weight.size[3] * item_size(problem.weight.dtype) / 4),
        input_offsets_(windows_.taps() * steps_ + kLanes),
        weight_offsets_(input_offsets_.size()) {
    const engine::Window& window = windows_.window;
    for (int64_t tap = 0; tap < windows_.taps(); ++tap) {
      taps_.push_back((tap / window.size * windows_.padded_width() + tap % window.size) * window.dilation);
    }
  }

  // Takes up to kRunCells cells.
  void operator()(Range run, Range groups) {
    if (run.size() == 0) return;
    find_sources(run);
    for (int64_t group = groups.begin; group < groups.end; ++group) {
      copy_inputs(group);
      convolve(run, group, group + 1 < groups.end);
    }
  }

 private:
  static constexpr int kMostCells = 10;  // each has a register for its address

  const float* weights_of(int64_t group) const {
    return problem_.weight.as<float>() + group * windows_.taps() * steps_ * step_words_;
  }

  // A last tile that is not whole repeats its last cell.
  void find_sources(Range run) {
    const int64_t first = windows_.padded_corner(run.begin);
    for (int64_t i = 0; i < run.size() + kMostCells; ++i) {
      corners_[i] = windows_.padded_corner(std::min(run.begin + i, run.end - 1)) - first;
    }
    sources_.resize(corners_[run.size()] + taps_.back() + 1);
    for (size_t i = 0; i < sources_.size(); ++i) sources_[i] = windows_.at_padded(first + i);
    inputs_.assign(sources_.size() * vectors_, Words{});
    live_.assign(inputs_.size(), 0);
  }

  __attribute__((noinline)) void copy_inputs(int64_t group) {
    const int64_t steps = steps_, vectors = vectors_, first = group * steps;
    const bool has_room = first + vectors * kLanes <= windows_.x.stride;
    Words* words = inputs_.data();
    uint32_t* live = live_.data();
    for (const float* source : sources_) {
      if (source && !has_room) std::copy_n(source + first, steps, reinterpret_cast<float*>(words));
      for (int64_t i = 0; source && i < vectors; ++i) {
        if (has_room) words[i] = load<Words>(source + first + i * kLanes);
        live[i] = live_lanes(words[i], steps - i * kLanes);
      }
      words += vectors, live += vectors;
    }
  }

  template <int kVectors = kRegisters / 8>
  void convolve(Range run, int64_t group, bool has_next) {
    if constexpr (kVectors > 1) {
      if (ceil_div(outputs_, kLanes) % kVectors) return convolve<kVectors / 2>(run, group, has_next);
    }
    // Fewer cells have fewer live steps, but there must be enough sums to hide an instruction's latency.
    constexpr int kCells = std::min(kTileSums / kVectors, kVectors == 1 ? kMostCells : 8);
    const int64_t depth = windows_.taps() * steps_, turns = run.size() / kCells * depth / kTurnSteps / 2;
    ahead_ = has_next ? Lookahead(weights_of(group + 1), 1, 0, 4 * depth * step_words_, turns) : Lookahead{};
    for (int64_t i = 0; i < run.size(); i += kCells) {
      const int64_t steps = list_steps<kCells>(corners_ + i);
      if (has_next) prefetch(run, i, kCells, group + 1);
      for (int64_t output = 0; output < outputs_; output += kVectors * kLanes) {
        multiply_tile<kCells, kVectors>(corners_ + i, steps, {run.begin + i, run.end}, group, output);
      }
    }
  }

  // A tile's share of a group's inputs.
  VITFAST_INLINE void prefetch(Range run, int64_t cell, int64_t cells, int64_t group) const {
    const Range share = Share{cell / cells, ceil_div(run.size(), cells)}.of(sources_.size());
    for (int64_t i = share.begin; i < share.end; ++i) {
      for (int64_t step = 0; sources_[i] && step < steps_; step += 16) {
        __builtin_prefetch(sources_[i] + group * steps_ + step, 0, 2);
      }
    }
  }

  template <int kCells>
  __attribute__((noinline)) int64_t list_steps(const int64_t* corners) {
    const int64_t vectors = vectors_;
    const uint32_t* live[kCells];
    VITFAST_EACH(cell, kCells) live[cell] = &live_[corners[cell] * vectors];
    int32_t *input = input_offsets_.data(), *weight = weight_offsets_.data();
    const int32_t step_words = step_words_, tap_words = steps_ * step_words_;
    Ints tap_weights = lane_indices() * step_words;
    for (const int64_t tap : taps_) {
      Ints weights = tap_weights;
      for (int32_t at = tap * vectors, end = at + vectors; at < end; ++at, weights += kLanes * step_words) {
        uint32_t bits = 0;
        VITFAST_EACH(cell, kCells) bits |= live[cell][at];
        input = append_lanes(bits, lane_indices() + at * kLanes, input);
        weight = append_lanes(bits, weights, weight);
      }
      tap_weights += tap_words;
    }
    return input - input_offsets_.data();
  }

  template <int kCells, int kVectors>
  __attribute__((noinline)) void multiply_tile(const int64_t* corners, int64_t steps, Range cells,
                                               int64_t group, int64_t output) {
    const int64_t column = group * outputs_ + output;
    const float *w = weights_of(group) + output, *x[kCells];
    VITFAST_EACH(cell, kCells) x[cell] = reinterpret_cast<const float*>(&inputs_[corners[cell] * vectors_]);
    Floats sums[kCells * kVectors];
    VITFAST_EACH(i, kCells * kVectors) sums[i] = load(problem_.bias + column + i % kVectors * kLanes);
    const int64_t count = std::min<int64_t>(kVectors * kLanes, outputs_ - output);
    const int64_t rows = std::min<int64_t>(kCells, cells.size()), item = item_size(problem_.out.dtype);
    const int64_t row_bytes = problem_.out.stride[0] * item;
    char* out = problem_.out.row(cells.begin).from(column).data;
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t byte = 0; byte < count * item; byte += 64) __builtin_prefetch(out + i * row_bytes + byte);
    }
    accumulate<kCells, kVectors>(sums, x, w, steps);
    if (count == kVectors * kLanes && rows == kCells && !problem_.residual.data) {
      const Floats floor = splat(problem_.relu ? 0 : -INFINITY);
      VITFAST_EACH(i, kCells * kVectors) {
        char* to = out + i / kVectors * row_bytes + i % kVectors * kLanes * item;
        item == 4 ? store(to, max(floor, sums[i])) : store(to, to_bf16_flushing(max(floor, sums[i])));
      }
      return;
    }
    alignas(64) float tile[kCells][kVectors * kLanes];
    VITFAST_EACH(i, kCells * kVectors) store(tile[i / kVectors] + i % kVectors * kLanes, sums[i]);
    for (int64_t i = 0; i < rows; ++i) finish(tile[i], count, cells.begin + i, column);
  }

  template <int kCells, int kVectors>
  VITFAST_INLINE void accumulate(Floats (&sums)[kCells * kVectors], const float* (&x)[kCells], const float* w,
                                 int64_t steps) {
    const int32_t *input_offset = input_offsets_.data(), *weight_offset = weight_offsets_.data();
    for (const int32_t* end = input_offset + steps; input_offset < end; ++input_offset, ++weight_offset) {
      if (kVectors > 1 && (end - input_offset) % kTurnSteps == 0) {
        ahead_.advance();
        asm("" : "+m"(ahead_));  // it stays in memory, since the cells' addresses need the registers
      }
      const float* step_weights = w + *weight_offset;
      asm("" : "+r"(step_weights));  // or GCC keeps an address for each vector
      Floats weights[kVectors];
      VITFAST_EACH(i, kVectors) weights[i] = in_register(load(step_weights + i * kLanes));
      VITFAST_EACH(cell, kCells) {
        const auto input = Dot::input(x[cell] + *input_offset, 0);
        VITFAST_EACH(i, kVectors) {
          sums[cell * kVectors + i] = Dot::add(sums[cell * kVectors + i], input, weights[i]);
        }
      }
    }
  }

  // Writes exactly `count` values, since the next group's may be another thread's.
  __attribute__((noinline)) void finish(float* sums, int64_t count, int64_t cell, int64_t column) const {
    const Matrix residual = problem_.residual;
    for (int64_t i = 0; residual.data && i < count; ++i) sums[i] += residual[cell][column + i];
    for (int64_t i = 0; problem_.relu && i < count; ++i) sums[i] = sums[i] < 0 ? 0 : sums[i];
    write(sums, count, problem_.out.row(cell).from(column));
  }

  const GroupedProblem problem_;
  const Windows& windows_;
  const int64_t steps_, vectors_;  // of one tap of a group
  const int64_t outputs_, step_words_;
  std::vector<int64_t> taps_;                // as cells of the copy, from a window's corner
  int64_t corners_[kRunCells + kMostCells];  // as cells of the copy
  std::vector<const float*> sources_;        // of the copy's cells. Padding has none
  std::vector<Words> inputs_;
  std::vector<uint32_t> live_;  // the lanes of each of those vectors
  std::vector<int32_t> input_offsets_, weight_offsets_;
  Lookahead ahead_;
};

}  // namespace vitfast::VITFAST_ISA
