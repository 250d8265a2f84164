// Kernels on channels-last grids: a row for each cell, picture after picture, and a column for each channel.
// Rows have room for whole vectors, which these kernels may read, and write after the last channel.
//
// A dense convolution is the product on gathered windows. A grouped one is too narrow for the product's
// strips, and has a register tile of its own: kCells cells x a few vectors of one group's outputs, whose
// inputs it reads in place through a pointer for each cell and tap. A group's weights stay in the cache while
// a run of cells passes.
#pragma once

#include <vector>

#include "cpu/engine/program.h"
#include "cpu/engine/team.h"
#include "cpu/vector/matrix.h"

namespace vitfast::VITFAST_ISA {

// The cells of one grid that lie under each cell of another.
struct Windows {
  Matrix x;
  int64_t channels;
  const engine::Space &from, &to;
  engine::Window window;

  int64_t taps() const { return window.size * window.size; }

  // Calls `body(tap, values)` row by row. `values` is null in the padding.
  template <class Body>
  VITFAST_INLINE void each_tap(int64_t cell, Body&& body) const {
    const int64_t line = cell / to.width, picture = line / to.height;
    const int64_t top = line % to.height * window.stride - window.padding,
                  left = cell % to.width * window.stride - window.padding;
    for (int64_t i = 0, tap = 0; i < window.size; ++i) {
      for (int64_t j = 0; j < window.size; ++j, ++tap) {
        const int64_t y = top + i * window.dilation, column = left + j * window.dilation;
        const bool is_inside = 0 <= y && y < from.height && 0 <= column && column < from.width;
        body(tap, is_inside ? x[(picture * from.height + y) * from.width + column] : nullptr);
      }
    }
  }
};

// The product's input: a row for each cell from `first_cell` on, and a column for each tap and then channel.
class GatheredWindows final : public Gather {
 public:
  GatheredWindows(const Windows& windows, int64_t first_cell) : windows_(windows), first_cell_(first_cell) {}

  void read(int64_t row, int64_t first, int64_t count, float* to) const override {
    const int64_t channels = windows_.channels;
    windows_.each_tap(first_cell_ + row, [&](int64_t tap, const float* values) {
      const int64_t begin = std::max(first, tap * channels),
                    end = std::min(first + count, (tap + 1) * channels);
      int64_t i = begin;
      // A vector may run on into the next tap's place, which is written after it.
      for (; i < end && i + kLanes <= first + count &&
             i + kLanes <= tap * channels + round_up(channels, kLanes);
           i += kLanes) {
        store(to + i - first, values ? load(values + i - tap * channels) : Floats{});
      }
      for (; i < end; ++i) to[i - first] = values ? values[i - tap * channels] : 0;
    });
  }

 private:
  const Windows& windows_;
  const int64_t first_cell_;
};

// As in torch, a NaN is the largest.
inline void max_pool(const Windows& windows, int64_t cell, float* out) {
  const int64_t channels = windows.channels;
  fill({out, 0}, 1, channels, -INFINITY);
  windows.each_tap(cell, [&](int64_t, const float* values) {
    for (int64_t i = 0; values && i < channels; i += kLanes) {
      const Floats value = load(values + i);
      store(out + i, value == value ? max(value, load(out + i)) : value);
    }
  });
}

class GroupedConvolution {
 public:
  // `weight` is contiguous float32 (groups, taps, a group's inputs, its outputs padded to 16). `bias` has
  // room for one vector more than the outputs. `residual` may be null, or `out` itself.
  GroupedConvolution(const Windows& windows, const View& weight, int64_t outputs, const float* bias,
                     Matrix residual, bool relu, Matrix out)
      : windows_(windows),
        weight_(weight),
        inputs_(weight.size[2]),
        outputs_(outputs / weight.size[0]),
        bias_(bias),
        residual_(residual),
        out_(out),
        relu_(relu),
        zeros_(windows.channels),
        sources_(kRunCells * windows.taps()) {}

  // 12 + 2 + 1 of 16 registers, or 24 + 4 + 1 of 32.
  static constexpr int kCells = 6, kMostVectors = kLanes == 8 ? 2 : 4;
  static constexpr int64_t kRunCells = 16 * kCells;

  // Takes up to kRunCells cells.
  void operator()(Range run, Range groups) {
    find_sources(run);
    for (int64_t group = groups.begin; group < groups.end; ++group) convolve(run, group, 0);
  }

 private:
  // By tile, tap and cell. A last tile that is not whole repeats its last cell.
  void find_sources(Range run) {
    for (int64_t i = 0; i < round_up(run.size(), kCells); ++i) {
      const float** tile = &sources_[i / kCells * kCells * windows_.taps()];
      windows_.each_tap(std::min(run.begin + i, run.end - 1), [&](int64_t tap, const float* values) {
        tile[tap * kCells + i % kCells] = values ? values : zeros_.data();
      });
    }
  }

  template <int kVectors = kMostVectors>
  void convolve(Range run, int64_t group, int64_t output) const {
    for (; outputs_ - output > kVectors * kLanes - kLanes; output += kVectors * kLanes) {
      for (int64_t i = 0; i < run.size(); i += kCells) {
        multiply_tile<kVectors>(&sources_[i * windows_.taps()], {run.begin + i, run.end}, group, output);
      }
    }
    if constexpr (kVectors > 1) convolve<kVectors / 2>(run, group, output);
  }

  template <int kVectors>
  __attribute__((noinline)) void multiply_tile(const float* const* sources, Range cells, int64_t group,
                                               int64_t output) const {
    const int64_t column = group * outputs_ + output, step = weight_.size[3];
    const float* w = weight_.as<float>() + group * weight_.stride[0] + output;
    Floats sums[kCells * kVectors];
    VITFAST_EACH(i, kCells * kVectors) sums[i] = load(bias_ + column + i % kVectors * kLanes);
    for (const auto* end = sources + kCells * windows_.taps(); sources < end; sources += kCells) {
      const float* x[kCells];
      VITFAST_EACH(cell, kCells) x[cell] = sources[cell];
#pragma GCC unroll 2
      for (int64_t channel = group * inputs_, last = channel + inputs_; channel < last;
           ++channel, w += step) {
        Floats weights[kVectors];
        VITFAST_EACH(i, kVectors) weights[i] = in_register(load(w + i * kLanes));
        VITFAST_EACH(cell, kCells) {
          const Floats input = splat(x[cell][channel]);
          VITFAST_EACH(i, kVectors)
          sums[cell * kVectors + i] = fma(input, weights[i], sums[cell * kVectors + i]);
        }
      }
    }
    alignas(64) float tile[kCells][kVectors * kLanes];
    VITFAST_EACH(i, kCells * kVectors) store(tile[i / kVectors] + i % kVectors * kLanes, sums[i]);
    const int64_t count = std::min<int64_t>(kVectors * kLanes, outputs_ - output);
    for (int64_t i = 0; i < std::min<int64_t>(kCells, cells.size()); ++i) {
      finish(tile[i], count, cells.begin + i, column);
    }
  }

  // Writes exactly `count` values, since the next group's may be another thread's.
  VITFAST_INLINE void finish(float* sums, int64_t count, int64_t cell, int64_t column) const {
    for (int64_t i = 0; residual_.data && i < count; ++i) sums[i] += residual_[cell][column + i];
    for (int64_t i = 0; relu_ && i < count; i += kLanes) store(sums + i, max(Floats{}, load(sums + i)));
    write(sums, count, {reinterpret_cast<char*>(out_[cell] + column), Dtype::float32, 1});
  }

  const Windows& windows_;
  const View& weight_;
  const int64_t inputs_, outputs_;  // of a group
  const float* const bias_;
  const Matrix residual_, out_;
  const bool relu_;
  const std::vector<float> zeros_;
  std::vector<const float*> sources_;
};

// ROIAlign, as vitfast/vinvl/_roi_align.py defines it. A bin is a weighted sum of the cells under it, and the
// weights separate by axis. So a cell is read once for a bin, however many samples touch it.
class RoiAligner {
 public:
  // `map` is float32 (pictures, height, width, contiguous channels).
  RoiAligner(const View& map, int64_t bins, int64_t samples) : map_(map), bins_(bins), samples_(samples) {}

  // `box` is a picture's index and x1, y1, x2, y2.
  void operator()(const float* box, int64_t bin_y, int64_t bin_x, const float* bias, bool relu, float* out) {
    const int64_t top = weigh_axis(box[2], box[4], map_.size[1], bin_y, rows_),
                  left = weigh_axis(box[1], box[3], map_.size[2], bin_x, columns_);
    terms_.clear();
    for (size_t y = 0; y < rows_.size(); ++y) {
      for (size_t x = 0; x < columns_.size(); ++x) {
        const Span cell = map_.row(static_cast<int64_t>(box[0]), top + y, left + x);
        const float weight = rows_[y] * columns_[x];
        if (weight != 0) terms_.push_back({reinterpret_cast<const float*>(cell.data), weight});
      }
    }
    constexpr int kVectors = 8;
    int64_t channel = 0;
    for (; channel + kVectors * kLanes <= map_.size[3]; channel += kVectors * kLanes) {
      Floats sums[kVectors];
      VITFAST_EACH(i, kVectors) sums[i] = load(bias + channel + i * kLanes);
      for (const Term& term : terms_) {
        VITFAST_EACH(i, kVectors)
        sums[i] = fma(splat(term.weight), load(term.cell + channel + i * kLanes), sums[i]);
      }
      VITFAST_EACH(i, kVectors) store(out + channel + i * kLanes, relu ? max(Floats{}, sums[i]) : sums[i]);
    }
    for (; channel < map_.size[3]; ++channel) {
      float sum = bias[channel];
      for (const Term& term : terms_) sum += term.weight * term.cell[channel];
      out[channel] = relu && sum < 0 ? 0 : sum;
    }
  }

 private:
  struct Term {
    const float* cell;
    float weight;
  };

  // Finds the weights of a run of cells, and returns the first of those.
  int64_t weigh_axis(float low, float high, int64_t cells, int64_t bin, std::vector<float>& weights) const {
    const float size = std::max(high - low, 1.0f) / bins_, count = samples_ ? samples_ : std::ceil(size);
    int64_t first = 0;
    weights.clear();
    for (int64_t sample = 0; sample < count; ++sample) {
      float point = low + bin * size + (sample + 0.5f) * size / count;
      if (point < -1 || point > cells) continue;
      point = std::clamp<float>(point, 0, cells - 1);
      const int64_t below = std::min<int64_t>(point, cells - 1), above = std::min(below + 1, cells - 1);
      if (weights.empty()) first = below;
      weights.resize(above - first + 1);
      weights[below - first] += (1 - (point - below)) / count;
      weights[above - first] += (point - below) / count;
    }
    return first;
  }

  const View& map_;
  const int64_t bins_, samples_;
  std::vector<float> rows_, columns_;
  std::vector<Term> terms_;
};

}  // namespace vitfast::VITFAST_ISA
