// What attention's forward and backward passes share: one head's keys, and its scores a tile at a time.
//
// A tile is kKeyTile x kQueryBlock, keys down and queries across the lanes. Softmax is then lane by lane,
// with no horizontal reduction, and keys cost nothing to round: a key that a key mask hides is left out
// when the head is gathered, so it is never read. Keys are then counted by *slot*. Under a bias, or a mask
// with rows, a key's slot is its position, and one that no query sees is zero.
#pragma once

#include <vector>

#include "cpu/kernels/attention_operands.h"
#include "cpu/kernels/attention_terms.h"
#include "cpu/kernels/dropout.h"

namespace vitfast::VITFAST_ISA {

constexpr int64_t kQueryBlock = 64, kKeyTile = 128;

enum class Into { overwrite, accumulate };

inline int64_t head_count(const Attention& problem) {
  return (problem.q_offsets ? problem.q_offsets.size[0] - 1 : problem.q.size[0]) * problem.q.size[1];
}

inline Head head_at(const Attention& problem, int64_t task) {
  if (task < 0) return {};
  const int64_t sequence = task / problem.q.size[1], index = task % problem.q.size[1];
  if (!problem.q_offsets) return {sequence, sequence, index, 0, problem.q.size[2], 0, problem.k.size[2]};
  const int32_t *q = problem.q_offsets.as<int32_t>() + sequence,
                *k = problem.k_offsets.as<int32_t>() + sequence;
  return {sequence, 0, index, q[0], q[1] - q[0], k[0], k[1] - k[0]};
}

// The most queries, or keys, that a sequence has.
inline int64_t longest(const Attention& problem, int64_t Head::* tokens) {
  int64_t most = 0;
  for (int64_t task = 0; task < head_count(problem); task += problem.q.size[1]) {
    most = std::max(most, head_at(problem, task).*tokens);
  }
  return most;
}

// A block of query-side rows (Q or dO) as words, transposed to put queries across the lanes.
template <Dtype kOperand>
class QueryBlock : Operands<kOperand> {
 public:
  explicit QueryBlock(int64_t width)
      : transposed(round_up(width, kLanes), kQueryBlock), width_(width), rows_(kQueryBlock, width) {}

  void gather(Lines lines, int64_t count) {
    this->along(lines, count, width_, rows_);
    fill(rows_.from(count), round_up(count, kLanes) - count, width_);
    transpose(rows_, count, this->words(width_), transposed);
  }

  // The lines that were gathered last, for a sum over queries.
  Matrix by_query(Lines lines, int64_t count) {
    if (kOperand != Dtype::float32) this->across(lines, count, width_, rows_);
    return rows_;
  }

  // Writes a result that was accumulated with queries across the lanes, times a factor for each query.
  void scatter(Matrix result, const float* factors, Lines lines, int64_t count) {
    const Matrix rows = rows_;
    const int64_t width = width_;
    transpose(result, width, count, rows);
    for (int64_t query = 0; query < count; ++query) {
      const Line line = lines(query);
      const Floats factor = splat(factors[query]);
      for (int64_t i = 0; i < width; i += kLanes) line.put(i, load(rows[query] + i) * factor);
    }
  }

  Matrix spare() const { return rows_; }

  Scratch transposed;

 private:
  const int64_t width_;
  Scratch rows_;
};

template <Dtype kOperand>
class AttentionTiles : protected Operands<kOperand> {
 protected:
  // Tiles start at a multiple of this. In bf16 it is a whole turn of a matrix unit.
  static constexpr int64_t kKeyStep = kOperand == Dtype::float32 ? 8 : 32;

  AttentionTiles(const Attention& problem, int64_t capacity)
      : problem_(problem),
        width_(problem.q.size[3]),
        dropout_(problem.dropout),
        band_(problem),
        q_(width_),
        scores_(kKeyTile, kQueryBlock),
        positions_(capacity),
        dropout_keys_(dropout_.active ? capacity : 0),
        unit_(unit_for(kOperand)),
        k_(capacity, round_up(width_, kLanes) / this->kPerWord),
        key_bias_(1, capacity + kLanes),
        spare_(has_rows(), capacity),
        term_rows_(has_rows() ? kQueryBlock : 0, kKeyTile),
        term_tile_(has_rows() ? kKeyTile : 0, kQueryBlock) {}

  // Gives the visible keys their slots, and copies them next to each other.
  void gather_keys(const Head& head) {
    head_ = head;
    int64_t keys = head.queries ? band_.reach({0, head.queries}, head.keys).end : 0, slot = 0;
    float* bias = key_bias_[0];
    int32_t* positions = positions_.data();
    if (mask_has_rows()) {
      find_seen_keys(keys);
    } else {
      read_mask(problem_, head, 0, {0, keys}, bias);
    }
    while (keys > 0 && bias[keys - 1] == -INFINITY) --keys;
    for (int64_t key = 0, keeps_hidden = has_rows(); key < keys; ++key) {
      if (keeps_hidden || bias[key] != -INFINITY) bias[slot] = bias[key], positions[slot++] = key;
    }
    visible_ = slot;
    while (dropout_.active && slot--) dropout_keys_[slot] = dropout_.column_key<uint32_t>(positions[slot]);
    this->along(by_slot(problem_.k), visible_, width_, k_);
  }

  auto by_slot(const View& tensor) const {
    const Lines lines(tensor, key_head(problem_, head_).key_row(tensor, 0));
    return [lines, bias = key_bias_[0], positions = positions_.data()](int64_t slot) {
      return bias[slot] == -INFINITY ? Line{} : lines(positions[slot]);
    };
  }

  Lines queries_from(int64_t first, const View& tensor) const {
    return {tensor, head_.query_row(tensor, first)};
  }

  // Starts a new list of rows to prefetch: the next head's keys and values, and its first queries.
  void prefetch_head(const Head& head) {
    prefetcher_.clear();
    prefetcher_.add(problem_.q, head.query_row(problem_.q, 0), std::min(kQueryBlock, head.queries));
    for (const View* tensor : {&problem_.v, &problem_.k}) {
      prefetcher_.add(*tensor, key_head(problem_, head).key_row(*tensor, 0), head.keys);
    }
  }

  // Query-side rows come a block at a time: a whole head of each would crowd a few sets of the L2 cache.
  void prefetch_block(const View& tensor, int64_t first) {
    if (first >= head_.queries) return;
    prefetcher_.add(tensor, head_.query_row(tensor, first), std::min(kQueryBlock, head_.queries - first));
  }

  // C (rows x columns) = or += A (rows x depth) B (depth x columns). `depth` counts values, not words.
  void product(Matrix a, Matrix b, Matrix c, int64_t rows, int64_t columns, int64_t depth, Into into) {
    Block block{.a = a.data,
                .a_row_stride = a.stride,
                .b = b.data,
                .b_step_stride = b.stride,
                .b_group_stride = kGroup,
                .c = c,
                .rows = rows,
                .columns = columns,
                .steps = this->words(depth),
                .accumulates = into == Into::accumulate};
    unit_.multiply_any(block, &prefetcher_);
  }

  // For each tile of `slots` that the queries in `q_` can see, leaves Q . K in `scores_` and calls
  // `body(first_key, keys)`. Tiles are of one size: a last one of a few keys would cost nearly as much.
  template <class Body>
  void for_each_tile(int64_t first_query, int64_t queries, Range slots, Body&& body) {
    const Range reach = band_.reach({first_query, first_query + queries}, head_.keys);
    const auto slot_of = [&](int64_t position) {
      return std::lower_bound(positions_.data(), positions_.data() + visible_, position) - positions_.data();
    };
    const int64_t begin = std::max<int64_t>(slots.begin, slot_of(reach.begin) / kKeyStep * kKeyStep);
    const int64_t end = std::min<int64_t>(slots.end, slot_of(reach.end));
    if (begin >= end) return;
    const int64_t tile = round_up(ceil_div(end - begin, ceil_div(end - begin, kKeyTile)), kKeyStep);
    for (int64_t first_key = begin; first_key < end; first_key += tile) {
      const int64_t keys = std::min(tile, end - first_key);
      if (has_rows() && !gather_terms(first_query, queries, {first_key, first_key + keys})) continue;
      product(k_.from(first_key), q_.transposed, scores_, keys, queries, width_, Into::overwrite);
      body(first_key, keys);
    }
  }

  // Scales and masks one vector of queries' column of `scores_`, and returns each query's largest score.
  Floats scale_and_mask(int64_t first_query, int64_t lane, int64_t first_key, int64_t keys) {
    const Floats scale = splat(problem_.scale), hidden = splat(-INFINITY);
    const Matrix scores = scores_.from(0, lane), terms = term_tile_;
    const float* key_bias = key_bias_[0] + first_key;
    const int32_t* positions = positions_.data() + first_key;
    const Ints query = lane_indices() + static_cast<int32_t>(first_query + lane);
    const Ints first = query - band_.behind, last = query + band_.ahead;
    const auto pass = [&](auto by_row, auto banded) {
      Floats largest = hidden, other = hidden;  // they take turns, since a maximum has a latency
#pragma GCC unroll 4
      for (int64_t key = 0; key < keys; ++key) {
        const Floats bias = by_row ? load(terms[key] + lane) : splat(key_bias[key]);
        Floats score = fma(load(scores[key]), scale, bias);
        if (by_row) score = bias == hidden ? hidden : score;
        if (banded) score = positions[key] < first || positions[key] > last ? hidden : score;
        store(scores[key], score);
        other = std::exchange(largest, max(score, other));
      }
      return max(largest, other);
    };
    const bool banded = positions[0] < first[kLanes - 1] || positions[keys - 1] > last[0];
    if (has_rows() || banded) return pass(has_rows(), banded);
    return pass(std::false_type{}, std::false_type{});
  }

  // Calls `body(key, weights)` down one vector of queries' column of `scores_`. The weights are e^(score -
  // shift), in an array for a few keys from `key` on. Only the last key of all may come alone.
  template <class Body>
  VITFAST_INLINE void for_each_weight(int64_t lane, int64_t keys, Floats shift, Body&& body) {
    const Matrix scores = scores_.from(0, lane);
    int64_t key = 0;
    const auto in_groups_of = [&]<int kCount>() __attribute__((always_inline)) {
      for (; key + kCount <= keys; key += kCount) {
        Floats weights[kCount];
        VITFAST_EACH(i, kCount) weights[i] = load(scores[key + i]) - shift;
        exp_nonpositive(weights);
        body(key, weights);
      }
    };
    in_groups_of.template operator()<4>();
    in_groups_of.template operator()<2>();
    in_groups_of.template operator()<1>();
  }

  // A query's index among all rows of all heads: its place in `stats`, and its dropout counter.
  int64_t flat_row(int64_t query) const {
    return (head_.batch * problem_.q.size[1] + head_.index) * problem_.q.size[2] + head_.first_query + query;
  }
  float* stats(int64_t query) const { return problem_.stats.as<float>() + 2 * flat_row(query); }
  Words dropout_rows(int64_t query) const {
    return dropout_.row_key((Words)lane_indices() + static_cast<uint32_t>(flat_row(query)));
  }

  const Attention& problem_;
  const int64_t width_;
  const DropoutMask dropout_;
  const Band band_;
  Head head_{};
  int64_t visible_ = 0;
  QueryBlock<kOperand> q_;
  Scratch scores_;
  std::vector<int32_t> positions_;
  std::vector<uint32_t> dropout_keys_;

 private:
  bool mask_has_rows() const {
    return problem_.mask && problem_.mask.size[2] > 1 && problem_.mask.stride[2] != 0;
  }

  bool has_rows() const { return mask_has_rows() || problem_.bias; }

  // Leaves -inf in `key_bias_` for each key that the mask and the band, between them, hide from every query.
  void find_seen_keys(int64_t keys) {
    float *seen = key_bias_[0], *row = spare_[0];
    fill(key_bias_, 1, keys + kLanes, -INFINITY);
    // From the last query, which in most masks sees every key that any does.
    for (int64_t query = head_.queries - 1, unseen = 1; query >= 0 && unseen; --query) {
      const Range reach = band_.reach({query, query + 1}, keys);
      read_mask(problem_, head_, query, reach, row);
      unseen = reach.begin;
      for (int64_t i = 0; i < reach.size(); i += kLanes) {
        const Ints reached = lane_indices() < static_cast<int32_t>(reach.size() - i);
        const Floats updated =
            reached && load(row + i) != -INFINITY ? Floats{} : load(seen + reach.begin + i);
        store(seen + reach.begin + i, updated);
        unseen |= lane_bits(reached && updated != 0);
      }
    }
  }

  // The mask plus the bias, into `term_tile_`. False if they hide the whole tile.
  bool gather_terms(int64_t first_query, int64_t queries, Range keys) {
    Ints any_visible{};
    for (int64_t i = 0; i < queries; ++i) {
      float* row = term_rows_[i];
      if (mask_has_rows()) {
        read_mask(problem_, head_, first_query + i, keys, row);
      } else {
        read_padded(view_of(key_bias_, 1, 0).row().from(keys.begin), keys.size(), row);
      }
      if (problem_.bias) add_bias(problem_, head_, first_query + i, keys, spare_[0], row);
      for (int64_t key = 0; key < keys.size(); key += kLanes) {
        any_visible |=
            load(row + key) != -INFINITY && lane_indices() < static_cast<int32_t>(keys.size() - key);
      }
    }
    if (!lane_bits(any_visible)) return false;
    fill(term_rows_.from(queries), round_up(queries, kLanes) - queries, keys.size(), -INFINITY);
    transpose(term_rows_, queries, keys.size(), term_tile_);
    return true;
  }

  const Unit& unit_;
  Scratch k_, key_bias_, spare_, term_rows_, term_tile_;
  Prefetcher prefetcher_;
};

}  // namespace vitfast::VITFAST_ISA
