// Kernels on channels-last grids: a row for each cell, picture after picture, and a column for each channel.
// Rows have room for whole vectors, which these kernels may read, and write after the last channel.
//
// A dense convolution is the product on gathered windows. A grouped one is in grouped_convolution.h.
#pragma once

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

  struct Place {
    int64_t picture, y, x;
  };

  VITFAST_INLINE Place corner_of(int64_t cell) const {
    const int64_t line = cell / to.width;
    return {line / to.height, line % to.height * window.stride - window.padding,
            cell % to.width * window.stride - window.padding};
  }

  // Null in the padding.
  VITFAST_INLINE const float* at(Place place) const {
    const bool is_inside = 0 <= place.y && place.y < from.height && 0 <= place.x && place.x < from.width;
    return is_inside ? x[(place.picture * from.height + place.y) * from.width + place.x] : nullptr;
  }

  // Calls `body(tap, values)` for some of a cell's taps, which go row by row.
  template <class Body>
  VITFAST_INLINE void each_tap(int64_t cell, Range taps, Body&& body) const {
    const auto [picture, top, left] = corner_of(cell);
    for (int64_t tap = taps.begin, i = tap / window.size, j = tap % window.size; tap < taps.end; ++tap) {
      body(tap, at({picture, top + i * window.dilation, left + j * window.dilation}));
      if (++j == window.size) j = 0, ++i;
    }
  }

  // These number the cells of the grids with their padding.
  int64_t padded_width() const { return from.width + 2 * window.padding; }
  int64_t padded_height() const { return from.height + 2 * window.padding; }

  int64_t padded_corner(int64_t cell) const {
    const auto [picture, top, left] = corner_of(cell);
    return (picture * padded_height() + top + window.padding) * padded_width() + left + window.padding;
  }

  const float* at_padded(int64_t index) const {
    const int64_t line = index / padded_width();
    return at({line / padded_height(), line % padded_height() - window.padding,
               index % padded_width() - window.padding});
  }
};

// The product's input: a row for each cell from `first_cell` on, and a column for each tap and then channel.
class GatheredWindows final : public Gather {
 public:
  GatheredWindows(const Windows& windows, int64_t first_cell) : windows_(windows), first_cell_(first_cell) {}

  void read(int64_t row, int64_t first, int64_t count, float* to) const override {
    const Windows windows = windows_;
    const int64_t channels = windows.channels, last = first + count;
    const Range taps{first / channels, ceil_div(last, channels)};
    windows.each_tap(first_cell_ + row, taps, [&](int64_t tap, const float* values) {
      const int64_t start = tap * channels, end = std::min(last, start + channels);
      // A vector may run on into the next tap's place, which is written after it.
      const int64_t room = std::min(last, start + round_up(channels, kLanes));
      int64_t i = std::max(first, start);
      for (; i < end && i + kLanes <= room; i += kLanes) {
        store(to + i - first, values ? load(values + i - start) : Floats{});
      }
      for (; i < end; ++i) to[i - first] = values ? values[i - start] : 0;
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
  windows.each_tap(cell, {0, windows.taps()}, [&](int64_t, const float* values) {
    for (int64_t i = 0; values && i < channels; i += kLanes) {
      const Floats value = load(values + i);
      store(out + i, value == value ? max(value, load(out + i)) : value);
    }
  });
}

}  // namespace vitfast::VITFAST_ISA
