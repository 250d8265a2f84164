// Attention for a few queries, such as a step of decoding: too few to fill the lanes, or to pay for a copy of
// the keys. Channels lie across the lanes, and keys and values are read in place, a query at a time.
#pragma once

#include "cpu/kernels/attention_terms.h"

namespace vitfast::VITFAST_ISA {

// For float32 tensors, with no dropout and no statistics.
class FewQueries {
 public:
  static bool suits(const Attention& problem, const Head& head) {
    const bool adjacent = problem.q.stride[3] == 1 && problem.k.stride[3] == 1 && problem.v.stride[3] == 1 &&
                          problem.out.stride[3] == 1;
    return head.queries <= kMostQueries && problem.q.size[3] % kLanes == 0 && adjacent;
  }

  FewQueries(const Attention& problem, int64_t capacity)
      : problem_(problem),
        width_(problem.q.size[3]),
        band_(problem),
        rows_(1, 2 * round_up(capacity, kLanes)),
        terms_(rows_[0]),
        weights_(terms_ + round_up(capacity, kLanes)) {}

  void run(const Head& head) {
    const Head shared = key_head(problem_, head);
    for (int64_t query = 0; query < head.queries; ++query) {
      const Range keys = band_.reach({query, query + 1}, head.keys);
      read_mask(problem_, head, query, keys, terms_);
      if (problem_.bias) add_bias(problem_, head, query, keys, weights_, terms_);
      const Matrix k{floats(shared.key_row(problem_.k, keys.begin)), problem_.k.stride[2]};
      const Matrix v{floats(shared.key_row(problem_.v, keys.begin)), problem_.v.stride[2]};
      const float largest = score(floats(head.query_row(problem_.q, query)), k, keys.size());
      const float total = weigh(largest == -INFINITY ? 0 : largest, keys.size());
      mix(v, keys.size(), total == 0 ? 0 : 1 / total, 0, floats(head.query_row(problem_.out, query)));
    }
  }

 private:
  static constexpr int64_t kMostQueries = kLanes / 4 + 1;

  static float* floats(Span row) { return reinterpret_cast<float*>(row.data); }

  // Leaves the scores in `weights_`, and returns the largest.
  float score(const float* q, Matrix k, int64_t keys) {
    const Floats hidden = splat(-INFINITY);
    Floats largest = hidden;
    for (int64_t first = 0; first < keys; first += kLanes) {
      const float* rows[kLanes];
      VITFAST_EACH(lane, kLanes) rows[lane] = k[std::min(first + lane, keys - 1)];
      Floats sums[kLanes] = {};
      for (int64_t i = 0; i < width_; i += kLanes) {
        const Floats channels = in_register(load(q + i));
        VITFAST_EACH(lane, kLanes) sums[lane] = fma(channels, load(rows[lane] + i), sums[lane]);
      }
      const Floats terms = load(terms_ + first);
      const Ints seen = terms != hidden && lane_indices() < static_cast<int32_t>(keys - first);
      const Floats scores = seen ? fma(sum_each(sums), splat(problem_.scale), terms) : hidden;
      store(weights_ + first, scores);
      largest = max(scores, largest);
    }
    float top = -INFINITY;
    VITFAST_EACH(lane, kLanes) top = std::max(top, largest[lane]);
    return top;
  }

  // Lane i of the result is the sum of the lanes of `rows[i]`.
  template <int kHalf = kLanes / 2>
  static VITFAST_INLINE Floats sum_each(Floats (&rows)[kLanes]) {
    VITFAST_EACH(i, kHalf) {
      const Floats a = rows[i], b = rows[i + kHalf];
      rows[i] = shuffle(a, b, [](int lane) { return lane & kHalf ? kLanes + lane - kHalf : lane; }) +
                shuffle(a, b, [](int lane) { return lane & kHalf ? kLanes + lane : lane + kHalf; });
    }
    if constexpr (kHalf > 1) return sum_each<kHalf / 2>(rows);
    return rows[0];
  }

  // Scores become unnormalised weights. Returns their sum.
  float weigh(float largest, int64_t keys) {
    Floats total{};
    for (int64_t first = 0; first < keys; first += kLanes) {
      Floats weights[] = {load(weights_ + first) - largest};
      exp_nonpositive(weights);
      store(weights_ + first, weights[0]);
      total += weights[0];
    }
    return sum_lanes(total);
  }

  // The channels from `first` on, kVectors at a time. A hidden value is not read, since it may be NaN.
  template <int kVectors = 8>
  void mix(Matrix v, int64_t keys, float factor, int64_t first, float* out) {
    for (; first + kVectors * kLanes <= width_; first += kVectors * kLanes) {
      Floats sums[kVectors] = {};
      for (int64_t key = 0; key < keys; ++key) {
        if (terms_[key] == -INFINITY) continue;
        const Floats weight = splat(weights_[key]);
        VITFAST_EACH(i, kVectors) sums[i] = fma(weight, load(v[key] + first + i * kLanes), sums[i]);
      }
      VITFAST_EACH(i, kVectors) store(out + first + i * kLanes, sums[i] * factor);
    }
    if constexpr (kVectors > 1) mix<kVectors / 2>(v, keys, factor, first, out);
  }

  const Attention& problem_;
  const int64_t width_;
  const Band band_;
  Scratch rows_;
  float *const terms_, *const weights_;
};

}  // namespace vitfast::VITFAST_ISA
