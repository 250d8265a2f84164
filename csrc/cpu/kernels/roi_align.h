// ROIAlign, as vitfast/vinvl/_roi_align.py defines it. A bin is a weighted sum of the cells under it, and the
// weights separate by axis. So a cell is read once for a bin, however many samples touch it.
#pragma once

#include <vector>

#include "cpu/vector/matrix.h"

namespace vitfast::VITFAST_ISA {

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
