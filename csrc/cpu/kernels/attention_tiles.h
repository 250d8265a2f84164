// What attention's forward and backward passes share: one head's keys, and its scores a tile at a time.
//
// A tile is kKeyTile x kQueryBlock, keys down and queries across the lanes. Softmax is then lane by lane,
// with no horizontal reduction, and keys cost nothing to round: a key that a key mask hides is left out
// when the head is gathered, so it is never read.
#pragma once

#include <vector>

#include "cpu/kernels/dropout.h"
#include "cpu/product/product.h"
#include "cpu/engine/shares.h"

namespace vitfast::VITFAST_ISA {

constexpr int64_t kQueryBlock = 64, kKeyTile = 128;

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

inline int64_t most_keys(const Attention& problem) {
  int64_t most = 0;
  for (int64_t task = 0; task < head_count(problem); task += problem.q.size[1]) {
    most = std::max(most, head_at(problem, task).keys);
  }
  return most;
}

// A block of query-side rows (Q or dO), as they lie and transposed to put queries across the lanes.
template <class Format>
struct QueryBlock {
  explicit QueryBlock(int64_t width)
      : width(width),
        rows(kQueryBlock, width),
        words(word_scratch<Format>(kQueryBlock, width)),
        transposed(round_up(width, kLanes), kQueryBlock) {}

  void gather(const View& tensor, const Head& head, int64_t first, int64_t count) {
    const int64_t padded = round_up(count, kLanes);
    for (int64_t i = 0; i < count; ++i) read_padded(head.query_row(tensor, first + i), width, rows[i]);
    fill(rows.from(count), padded - count, width);
    transpose(Format::pair_columns(rows, padded, width, words), padded, word_count<Format>(width),
              transposed);
  }

  // Writes a result that was accumulated with queries across the lanes, through `rows`.
  void scatter(Matrix result, const View& tensor, const Head& head, int64_t first, int64_t count) {
    transpose(result, width, count, rows);
    for (int64_t i = 0; i < count; ++i) write(rows[i], width, head.query_row(tensor, first + i));
  }

  const int64_t width;
  Scratch rows, words, transposed;
};

template <class Format>
class AttentionTiles {
 protected:
  AttentionTiles(const Attention& problem, int64_t capacity)
      : problem_(problem),
        width_(problem.q.size[3]),
        dropout_(problem.dropout),
        q_(width_),
        k_(capacity, width_),
        v_(capacity, width_),
        scores_(kKeyTile, kQueryBlock),
        positions_(capacity),
        dropout_keys_(capacity),
        key_bias_(1, capacity),
        is_seen_(1, capacity),
        k_word_storage_(word_scratch<Format>(capacity, width_)),
        mask_rows_(mask_has_rows() ? kQueryBlock : 0, kKeyTile),
        mask_tile_(kKeyTile, kQueryBlock) {}

  // Copies the visible keys and values next to each other, and notes where each came from.
  void gather_keys(const Head& head) {
    head_ = head;
    if (mask_has_rows()) find_seen_keys();
    if (problem_.mask && !mask_has_rows() && head.queries > 0) {
      read(problem_.mask.row(head.sequence, head.index), head.keys, key_bias_[0]);
    } else {
      fill(key_bias_, 1, head.keys);
    }
    visible_ = 0;
    for (int64_t key = 0; key < head.keys; ++key) {
      if (key_bias_[0][key] == -INFINITY || (problem_.causal && key >= head.queries)) continue;
      if (!mask_has_rows() || is_seen_[0][key] == 0) {
        read_padded(head.key_row(problem_.k, key), width_, k_[visible_]);
        read_padded(head.key_row(problem_.v, key), width_, v_[visible_]);
      } else {  // it keeps its place, so that the mask's columns still line up
        fill(k_.from(visible_), 1, width_);
        fill(v_.from(visible_), 1, width_);
      }
      key_bias_[0][visible_] = key_bias_[0][key];
      dropout_keys_[visible_] = dropout_.column_key<uint32_t>(key);
      positions_[visible_++] = key;
    }
    k_words_ = Format::pair_columns(k_, visible_, width_, k_word_storage_);
  }

  // Starts a new list of rows to prefetch: the next head's keys and values, and its first queries.
  void prefetch_head(const Head& head) {
    prefetcher_.clear();
    prefetcher_.add(problem_.q, head.query_row(problem_.q, 0), std::min(kQueryBlock, head.queries));
    for (const View* tensor : {&problem_.v, &problem_.k}) {
      prefetcher_.add(*tensor, head.key_row(*tensor, 0), head.keys);
    }
  }

  // Query-side rows come a block at a time: a whole head of each would crowd a few sets of the L2 cache.
  void prefetch_block(const View& tensor, int64_t first) {
    if (first >= head_.queries) return;
    prefetcher_.add(tensor, head_.query_row(tensor, first), std::min(kQueryBlock, head_.queries - first));
  }

  void product(Broadcast a, Matrix b, Matrix c, int64_t rows, int64_t columns, int64_t depth, Into into) {
    multiply<Format>(a, b, c, rows, columns, depth, into, &prefetcher_);
  }

  // For each tile that the queries in `q_` can see, leaves Q . K in `scores_` and calls `body(first_key,
  // keys)`. Tiles are of one size, because a last tile of a few keys would cost nearly as much as a full one.
  template <class Body>
  void for_each_tile(int64_t first_query, int64_t queries, Body&& body) {
    const int64_t tile = visible_ ? round_up(ceil_div(visible_, ceil_div(visible_, kKeyTile)), 8) : 0;
    for (int64_t first_key = 0; first_key < visible_; first_key += tile) {
      int64_t keys = std::min(tile, visible_ - first_key);
      while (problem_.causal && keys > 0 && positions_[first_key + keys - 1] >= first_query + queries) --keys;
      if (keys == 0) return;
      if (mask_has_rows() && !gather_mask(first_query, queries, first_key, keys)) continue;
      product(k_words_.from(first_key), q_.transposed, scores_, keys, queries, width_, Into::overwrite);
      body(first_key, keys);
    }
  }

  // Scales and masks one vector of queries' column of `scores_`, and returns each query's largest score.
  Floats scale_and_mask(int64_t first_query, int64_t lane, int64_t first_key, int64_t keys) {
    const Floats scale = splat(problem_.scale), hidden = splat(-INFINITY);
    const Matrix scores = scores_.from(0, lane), mask = mask_tile_.from(0, lane);
    const float* key_bias = key_bias_[0] + first_key;
    const int32_t* positions = positions_.data() + first_key;
    const Ints query = lane_indices() + static_cast<int32_t>(first_query + lane);
    const auto pass = [&](auto has_rows, auto causal) {
      Floats largest = hidden;
#pragma GCC unroll 4
      for (int64_t key = 0; key < keys; ++key) {
        const Floats bias = has_rows ? load(mask[key]) : splat(key_bias[key]);
        Floats score = fma(load(scores[key]), scale, bias);
        if (has_rows) score = bias == hidden ? hidden : score;
        if (causal) score = query < positions[key] ? hidden : score;
        store(scores[key], score);
        largest = max(score, largest);
      }
      return largest;
    };
    if (mask_has_rows() || problem_.causal) return pass(mask_has_rows(), problem_.causal);
    return pass(std::false_type{}, std::false_type{});
  }

  // Calls `body(key, e^(score - shift))` down one vector of queries' column of `scores_`.
  template <class Body>
  VITFAST_INLINE void for_each_weight(int64_t lane, int64_t keys, Floats shift, Body&& body) {
    const Matrix scores = scores_.from(0, lane);
    int64_t key = 0;
    const auto in_groups_of = [&]<int kGroup>() __attribute__((always_inline)) {
      for (; key + kGroup <= keys; key += kGroup) {
        Floats weights[kGroup];
        for (int i = 0; i < kGroup; ++i) weights[i] = load(scores[key + i]) - shift;
        exp_nonpositive(weights);
        for (int i = 0; i < kGroup; ++i) body(key + i, weights[i]);
      }
    };
    in_groups_of.template operator()<4>();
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
  Head head_{};
  int64_t visible_ = 0;
  QueryBlock<Format> q_;
  Scratch k_, v_, scores_;
  std::vector<int32_t> positions_;
  std::vector<uint32_t> dropout_keys_;

 private:
  bool mask_has_rows() const {
    return problem_.mask && problem_.mask.size[2] > 1 && problem_.mask.stride[2] != 0;
  }

  // Leaves -inf in `is_seen_` for each key that the mask and causality, between them, hide from every query.
  void find_seen_keys() {
    fill(is_seen_, 1, head_.keys, -INFINITY);
    float *seen = is_seen_[0], *row = key_bias_[0];
    // From the last query, which in most masks sees every key that any does.
    for (int64_t query = head_.queries - 1, unseen = 1; query >= 0 && unseen; --query) {
      const int64_t keys = problem_.causal ? std::min(head_.keys, query + 1) : head_.keys;
      read_padded(problem_.mask.row(head_.sequence, head_.index, query), keys, row);
      unseen = 0;
      for (int64_t key = 0; key < keys; key += kLanes) {
        const Ints reached = lane_indices() < static_cast<int32_t>(keys - key);
        const Floats updated = reached && load(row + key) != -INFINITY ? Floats{} : load(seen + key);
        store(seen + key, updated);
        unseen |= lane_bits(reached && updated != 0);
      }
    }
  }

  // False if the mask hides the whole tile.
  bool gather_mask(int64_t first_query, int64_t queries, int64_t first_key, int64_t keys) {
    Ints any_visible{};
    fill(mask_rows_, round_up(queries, kLanes), keys, -INFINITY);
    for (int64_t i = 0; i < queries; ++i) {
      read(problem_.mask.row(head_.sequence, head_.index, first_query + i).from(first_key), keys,
           mask_rows_[i]);
      for (int64_t key = 0; key < keys; key += kLanes) any_visible |= load(mask_rows_[i] + key) != -INFINITY;
    }
    if (!lane_bits(any_visible)) return false;
    transpose(mask_rows_, queries, keys, mask_tile_);
    return true;
  }

  Scratch key_bias_, is_seen_, k_word_storage_, mask_rows_, mask_tile_;
  Matrix k_words_{};
  Prefetcher prefetcher_;
};

}  // namespace vitfast::VITFAST_ISA
