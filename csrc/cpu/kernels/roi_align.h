// ROIAlign, as vitfast/vinvl/_roi_align.py defines it. A bin is a weighted sum of the cells under it, and the
// weights separate by axis. So for a line of bins, and a block of channels that registers hold, each column
// of the map is summed once from top to bottom, and the bins sum those results from L1.
#pragma once

#include <vector>

#include "cpu/engine/team.h"
#include "cpu/vector/matrix.h"

namespace vitfast::VITFAST_ISA {

class RoiAligner {
 public:
  static constexpr int kVectors = 8;
  static constexpr int64_t kBlock = kVectors * kLanes;

  // `map` is float32 (pictures, height, width, contiguous channels).
  RoiAligner(const View& map, int64_t bins, int64_t samples)
      : map_(map), bins_(bins), samples_(samples), summed_(map.size[2], kBlock) {}

  // Some bins of one line, of which every `stride`-th is kept. `box` is a picture's index and x1, y1, x2, y2.
  // `out` has a row for each of `kept`.
  void operator()(const float* box, int64_t line, Range kept, int64_t stride, const float* bias, bool relu,
                  const View& out) {
    weigh(box[2], box[4], map_.size[1], line * stride, rows_);
    columns_.resize(kept.size());
    int64_t left = map_.size[2], right = 0;
    for (int64_t i = 0; i < kept.size(); ++i) {
      weigh(box[1], box[3], map_.size[2], (kept.begin + i) * stride, columns_[i]);
      for (const Term& term : columns_[i])
        left = std::min(left, term.cell), right = std::max(right, term.cell + 1);
    }
    const float* picture = map_.as<float>() + static_cast<int64_t>(box[0]) * map_.stride[0];
    for (int64_t channel = 0; channel < map_.size[3]; channel += kBlock) {
      const int64_t count = std::min(kBlock, map_.size[3] - channel);
      for (int64_t x = left; x < right; ++x) {
        sum(rows_, picture + x * map_.stride[2] + channel, map_.stride[1], count, kZeros, false, summed_[x]);
      }
      for (int64_t i = 0; i < kept.size(); ++i) {
        alignas(64) float bin[kBlock];
        sum(columns_[i], summed_.data, summed_.stride, count, bias + channel, relu, bin);
        write(bin, count, out.row(i).from(channel));
      }
    }
  }

 private:
  static constexpr float kZeros[kBlock] = {};

  struct Term {
    int64_t cell;
    float weight;
  };

  static VITFAST_INLINE void sum(const std::vector<Term>& terms, const float* cells, int64_t stride,
                                 int64_t count, const float* start, bool relu, float* out) {
    if (count == kBlock) {
      Floats sums[kVectors];
      VITFAST_EACH(i, kVectors) sums[i] = load(start + i * kLanes);
      for (const auto [cell, weight] : terms) {
        VITFAST_EACH(i, kVectors)
        sums[i] = fma(splat(weight), load(cells + cell * stride + i * kLanes), sums[i]);
      }
      VITFAST_EACH(i, kVectors) store(out + i * kLanes, relu ? max(Floats{}, sums[i]) : sums[i]);
      return;
    }
    std::copy_n(start, count, out);
    for (const auto [cell, weight] : terms) {
      for (int64_t i = 0; i < count; ++i) out[i] += weight * cells[cell * stride + i];
    }
    for (int64_t i = 0; relu && i < count; ++i) out[i] = out[i] < 0 ? 0 : out[i];
  }

  // The cells of one axis that a bin's samples touch, each once and in order.
  void weigh(float low, float high, int64_t cells, int64_t bin, std::vector<Term>& terms) const {
    const float size = std::max(high - low, 1.0f) / bins_, count = samples_ ? samples_ : std::ceil(size);
    terms.clear();
    const auto add = [&](int64_t cell, float weight) {
      const auto term = std::ranges::lower_bound(terms, cell, {}, &Term::cell);
      if (term != terms.end() && term->cell == cell) {
        term->weight += weight;
      } else if (weight != 0) {
        terms.insert(term, {cell, weight});
      }
    };
    for (int64_t sample = 0; sample < count; ++sample) {
      float point = low + bin * size + (sample + 0.5f) * size / count;
      if (point < -1 || point > cells) continue;
      point = std::clamp<float>(point, 0, cells - 1);
      const int64_t below = std::min<int64_t>(point, cells - 1);
      add(below, (1 - (point - below)) / count);
      add(std::min(below + 1, cells - 1), (point - below) / count);
    }
  }

  const View& map_;
  const int64_t bins_, samples_;
  const Scratch summed_;  // a row for each column of the map
  std::vector<Term> rows_;
  std::vector<std::vector<Term>> columns_;  // by bin
};

}  // namespace vitfast::VITFAST_ISA
