// Flash-style attention. A task is one head; it walks blocks of queries, and for each the tiles of keys
// (attention_tiles.h). Results with a row per query are accumulated transposed, width x kQueryBlock.
// Forward keeps a running softmax. Backward recomputes each tile from the saved row statistics. Each gradient
// has one writer, which adds in one order, so there are no atomics and results do not depend on the threads.
#include "cpu/engine/parallel.h"
#include "cpu/kernels/attention_few.h"
#include "cpu/kernels/attention_tiles.h"

namespace vitfast::VITFAST_ISA {
namespace {

template <class Format>
class Forward : AttentionTiles<Format> {
  using Tiles = AttentionTiles<Format>;
  using Tiles::dropout_, Tiles::head_, Tiles::problem_, Tiles::product, Tiles::q_, Tiles::scores_,
      Tiles::width_;

 public:
  // `splits` tasks share each head's query blocks.
  Forward(const Attention& problem, int64_t capacity, int64_t splits)
      : Tiles(problem, capacity),
        splits_(splits),
        out_(round_up(width_, kLanes), kQueryBlock),
        v_words_(word_scratch<Format>(capacity, width_)),
        p_words_(word_scratch<Format>(kKeyTile, kQueryBlock)) {}

  void operator()(int64_t task, int64_t upcoming) {
    run(head_at(problem_, task / splits_), task % splits_, head_at(problem_, splits_ == 1 ? upcoming : -1));
  }

  void run(const Head& head, int64_t split, const Head& upcoming) {
    const int64_t start = split * kQueryBlock;
    if (start >= head.queries) return;
    this->gather_keys(head);
    this->prefetch_head(upcoming);
    const Matrix v = Format::pair_rows(this->v_, this->visible_, width_, v_words_);
    for (int64_t first = start; first < head.queries; first += splits_ * kQueryBlock) {
      this->prefetch_block(problem_.q, first + splits_ * kQueryBlock);
      this->prefetch_block(problem_.out, first);
      attend(v, first, std::min(kQueryBlock, head.queries - first));
    }
  }

 private:
  void attend(Matrix v, int64_t first, int64_t queries) {
    q_.gather(problem_.q, head_, first, queries);
    Into into = Into::overwrite;
    std::fill_n(largest_, kQueryBlock, -INFINITY);
    std::fill_n(total_, kQueryBlock, 0.0f);
    this->for_each_tile(first, queries, {0, this->visible_}, [&](int64_t first_key, int64_t keys) {
      for (int64_t lane = 0; lane < queries; lane += kLanes) {
        const Floats decay = softmax(first, lane, first_key, keys);
        if (into == Into::accumulate) rescale(lane, decay);
      }
      const Matrix p = Format::pair_rows(scores_, keys, queries, p_words_);
      const auto v_tile = Broadcast::transposed(v.from(first_key / Format::kPerWord));
      product(v_tile, p, out_, width_, queries, keys, std::exchange(into, Into::accumulate));
    });
    if (into == Into::overwrite) fill(out_, width_, queries);

    for (int64_t lane = 0; lane < queries; lane += kLanes) {
      const Floats total = load(total_ + lane);
      const Floats inverse = total == 0 ? Floats{} : 1 / total;
      store(total_ + lane, inverse);
      rescale(lane, inverse * dropout_.keep_scale);
    }
    for (int64_t i = 0; problem_.stats && i < queries; ++i) {
      float* stats = this->stats(first + i);
      stats[0] = largest_[i] == -INFINITY ? 0 : largest_[i];
      stats[1] = total_[i];
    }
    q_.scatter(out_, problem_.out, head_, first, queries);
  }

  // Turns one vector of queries' scores into unnormalised weights, and moves their running sums on.
  // Returns the factor by which earlier weights shrink.
  Floats softmax(int64_t first, int64_t lane, int64_t first_key, int64_t keys) {
    const Matrix scores = scores_.from(0, lane);
    const Floats previous = load(largest_ + lane);
    const Floats largest = max(this->scale_and_mask(first, lane, first_key, keys), previous);
    const Floats shift = largest == -INFINITY ? Floats{} : largest;

    const DropoutMask dropout = dropout_;
    const Words rows = this->dropout_rows(first + lane);
    const uint32_t* columns = this->dropout_keys_.data() + first_key;
    Floats total{};
    this->for_each_weight(lane, keys, shift, [&](int64_t key, Floats weight) {
      total += weight;
      store(scores[key], dropout.active ? dropout.drop(weight, rows ^ columns[key]) : weight);
    });

    Floats decay[] = {previous - shift};
    exp_nonpositive(decay);
    store(total_ + lane, fma(load(total_ + lane), decay[0], total));
    store(largest_ + lane, largest);
    return decay[0];
  }

  void rescale(int64_t lane, Floats factor) {
    const Matrix out = out_.from(0, lane);
#pragma GCC unroll 4
    for (int64_t i = 0, width = width_; i < width; ++i) store(out[i], load(out[i]) * factor);
  }

  const int64_t splits_;
  Scratch out_, v_words_, p_words_;
  float largest_[kQueryBlock], total_[kQueryBlock];
};

template <class Format>
class Backward : AttentionTiles<Format> {
  using Tiles = AttentionTiles<Format>;
  using Tiles::dropout_, Tiles::head_, Tiles::problem_, Tiles::product, Tiles::q_, Tiles::scores_,
      Tiles::visible_, Tiles::width_;

 public:
  Backward(const Attention& problem, const AttentionGrads& grads, int64_t capacity)
      : Tiles(problem, capacity),
        grads_(grads),
        grad_out_(width_),
        grad_q_(round_up(width_, kLanes), kQueryBlock),
        grad_k_(capacity, width_),
        grad_v_(capacity, width_),
        grad_scores_(kKeyTile, kQueryBlock),
        row_(1, width_),
        k_words_(word_scratch<Format>(capacity, width_)),
        v_words_(word_scratch<Format>(capacity, width_)),
        tile_words_(word_scratch<Format>(kKeyTile, kQueryBlock)) {}

  // A part of a head gives the gradients of some blocks of queries, and of a run of keys. Where there are
  // several parts, two of them compute most tiles' scores, which is cheaper than to add up their results.
  void run(const Head& head, Share part, const Head& upcoming) {
    this->gather_keys(head);
    this->prefetch_head(upcoming);
    const Matrix k = Format::pair_rows(this->k_, visible_, width_, k_words_);
    const Matrix v = Format::pair_columns(this->v_, visible_, width_, v_words_);
    const Range steps = part.of(ceil_div(visible_, kKeyStep));
    const Range own{std::min(steps.begin * kKeyStep, visible_), std::min(steps.end * kKeyStep, visible_)};
    fill(grad_k_.from(own.begin), own.size(), width_);
    fill(grad_v_.from(own.begin), own.size(), width_);
    for (int64_t first = 0; first < head.queries; first += kQueryBlock) {
      for (const View* tensor : {&problem_.out, &grads_.out, &problem_.q}) {
        this->prefetch_block(*tensor, first + kQueryBlock);
      }
      this->prefetch_block(grads_.q, first);
      differentiate(k, v, first, own, first / kQueryBlock % part.count == part.index);
    }

    scale(grad_k_.from(own.begin), own.size(), width_);
    for (int64_t slot = own.begin; slot < own.end; ++slot) {
      write(grad_k_[slot], width_, head.key_row(grads_.k, this->positions_[slot]));
      write(grad_v_[slot], width_, head.key_row(grads_.v, this->positions_[slot]));
    }
    fill(row_, 1, width_);  // the gradient of a hidden key
    for (int64_t key = 0, slot = 0; part.index == 0 && key < head.keys; ++key) {
      if (slot < visible_ && this->positions_[slot] == key) {
        ++slot;
      } else {
        for (const View* grad : {&grads_.k, &grads_.v}) write(row_[0], width_, head.key_row(*grad, key));
      }
    }
  }

  // Adds a head's gradient of the scores to `sums`, in the rows of a part's blocks of queries.
  void add_to_bias(const Head& head, Share part, Matrix sums) {
    if (part.index * kQueryBlock >= head.queries) return;
    this->gather_keys(head);
    const Matrix v = Format::pair_columns(this->v_, visible_, width_, v_words_);
    for (int64_t first = part.index * kQueryBlock; first < head.queries; first += part.count * kQueryBlock) {
      const int64_t queries = gather_queries(first);
      this->for_each_tile(first, queries, {0, visible_}, [&](int64_t first_key, int64_t keys) {
        differentiate_scores(v, first, queries, first_key, keys);
        for (int64_t i = 0; i < queries; ++i) {
          for (int64_t key = 0; key < keys; ++key) sums[first + i][first_key + key] += grad_scores_[key][i];
        }
      });
    }
  }

 private:
  void differentiate(Matrix k, Matrix v, int64_t first, Range own, bool owns_queries) {
    if (!owns_queries && own.size() == 0) return;
    const int64_t queries = gather_queries(first);
    const Matrix q = Format::pair_rows(q_.rows, queries, width_, q_.words);
    const Matrix grad_out = Format::pair_rows(grad_out_.rows, queries, width_, grad_out_.words);
    Into into = Into::overwrite;

    const Range slots = owns_queries ? Range{0, visible_} : own;
    this->for_each_tile(first, queries, slots, [&](int64_t first_key, int64_t keys) {
      differentiate_scores(v, first, queries, first_key, keys);
      const int64_t begin = std::max(first_key, own.begin), rows = std::min(first_key + keys, own.end) - begin;
      if (rows > 0) {
        product(Format::pair_columns(scores_.from(begin - first_key), rows, queries, tile_words_), grad_out,
                grad_v_.from(begin), rows, width_, queries, Into::accumulate);
        product(Format::pair_columns(grad_scores_.from(begin - first_key), rows, queries, tile_words_), q,
                grad_k_.from(begin), rows, width_, queries, Into::accumulate);
      }
      if (!owns_queries) return;
      product(Broadcast::transposed(k.from(first_key / Format::kPerWord)),
              Format::pair_rows(grad_scores_, keys, queries, tile_words_), grad_q_, width_, queries, keys,
              std::exchange(into, Into::accumulate));
    });
    if (!owns_queries) return;
    if (into == Into::overwrite) fill(grad_q_, width_, queries);
    scale(grad_q_, width_, queries);
    q_.scatter(grad_q_, grads_.q, head_, first, queries);
  }

  // Returns how many the block has.
  int64_t gather_queries(int64_t first) {
    const int64_t queries = std::min(kQueryBlock, head_.queries - first);
    q_.gather(problem_.q, head_, first, queries);
    grad_out_.gather(grads_.out, head_, first, queries);
    gather_row_terms(first, queries);
    return queries;
  }

  void differentiate_scores(Matrix v, int64_t first, int64_t queries, int64_t first_key, int64_t keys) {
    product(v.from(first_key), grad_out_.transposed, grad_scores_, keys, queries, width_, Into::overwrite);
    for (int64_t lane = 0; lane < queries; lane += kLanes) softmax_backward(first, lane, first_key, keys);
  }

  void scale(Matrix grads, int64_t rows, int64_t columns) const {
    const Floats factor = splat(problem_.scale);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < columns; i += kLanes) store(grads[row] + i, load(grads[row] + i) * factor);
    }
  }

  // The saved statistics and dO . O for each query. Lanes past the last query get weight zero.
  void gather_row_terms(int64_t first, int64_t queries) {
    std::fill_n(largest_, kQueryBlock, INFINITY);
    std::fill_n(inverse_total_, kQueryBlock, 0.0f);
    std::fill_n(delta_, kQueryBlock, 0.0f);
    for (int64_t i = 0; i < queries; ++i) {
      read_padded(head_.query_row(problem_.out, first + i), width_, row_[0]);
      Floats dot{};
      for (int64_t j = 0; j < width_; j += kLanes)
        dot = fma(load(row_[0] + j), load(grad_out_.rows[i] + j), dot);
      delta_[i] = sum_lanes(dot);
      largest_[i] = this->stats(first + i)[0];
      inverse_total_[i] = this->stats(first + i)[1];
    }
  }

  // Scores become the weights after dropout; the gradient of those weights becomes that of the scores.
  void softmax_backward(int64_t first, int64_t lane, int64_t first_key, int64_t keys) {
    this->scale_and_mask(first, lane, first_key, keys);
    const Matrix scores = scores_.from(0, lane), grads = grad_scores_.from(0, lane);
    const Floats largest = load(largest_ + lane), inverse = load(inverse_total_ + lane),
                 delta = load(delta_ + lane);
    const DropoutMask dropout = dropout_;
    const Words rows = this->dropout_rows(first + lane);
    const uint32_t* columns = this->dropout_keys_.data() + first_key;
    this->for_each_weight(lane, keys, largest, [&](int64_t key, Floats weight) {
      weight *= inverse;
      const Floats kept =
          dropout.active ? dropout.drop(weight * dropout.keep_scale, rows ^ columns[key]) : weight;
      store(scores[key], kept);
      store(grads[key], kept * load(grads[key]) - weight * delta);
    });
  }

  const AttentionGrads& grads_;
  QueryBlock<Format> grad_out_;
  Scratch grad_q_, grad_k_, grad_v_, grad_scores_, row_, k_words_, v_words_, tile_words_;
  float largest_[kQueryBlock], inverse_total_[kQueryBlock], delta_[kQueryBlock];
};

// Into how many parts each of `heads` is cut, so that every thread has one. A part has a block of queries.
int64_t parts_of_a_head(int64_t heads, int64_t queries, int threads) {
  return std::clamp<int64_t>(threads / heads, 1, std::max<int64_t>(ceil_div(queries, kQueryBlock), 1));
}

}  // namespace

// Each thread takes a run of tasks of the same cost, which are mostly those whose rows it has just written.
void attend_share(const Attention& problem, std::span<const Head> heads, Dtype operands, Share share) {
  const auto cost = [](const Head& head) { return round_up(head.queries, kLanes) * (head.keys + 16); };
  int64_t total = 0, capacity = 0, most_queries = 1;
  for (const Head& head : heads) {
    total += cost(head);
    capacity = std::max(capacity, head.keys);
    most_queries = std::max(most_queries, head.queries);
  }
  const int64_t count = heads.size();
  if (count == 0) return;
  const int64_t splits = std::min(ceil_div(2 * share.count, count), ceil_div(most_queries, kQueryBlock));
  const Range own = share.of(total * splits);
  with_format(operands, [&]<class Format> {
    std::optional<Forward<Format>> tiled;
    std::optional<FewQueries> few;
    for (int64_t task = 0, done = 0; task < count * splits; ++task) {
      const Head& head = heads[task / splits];
      const int64_t middle = done + cost(head) / 2;
      done += cost(head);
      if (middle < own.begin || middle >= own.end) continue;
      if (!FewQueries::suits(problem, head)) {
        const bool has_next = splits == 1 && done < own.end && task + 1 < count;
        if (!tiled) tiled.emplace(problem, capacity, splits);
        tiled->run(head, task % splits, has_next ? heads[task + 1] : Head{});
      } else if (task % splits == 0) {
        if (!few) few.emplace(problem, capacity);
        few->run(head);
      }
    }
  });
}

}  // namespace vitfast::VITFAST_ISA

namespace vitfast {

using namespace VITFAST_ISA;

template <>
void attention_forward<kIsa>(const Attention& problem, int threads) {
  const int64_t heads = head_count(problem), capacity = longest(problem, &Head::keys);
  if (heads == 0) return;
  const int64_t splits = std::min(ceil_div(2 * threads, heads), ceil_div(longest(problem, &Head::queries), kQueryBlock));
  with_format(problem.q.dtype, [&]<class Format> {
    parallel_workers(threads, heads * splits, [&] { return Forward<Format>(problem, capacity, splits); });
  });
}

template <>
void attention_backward<kIsa>(const Attention& problem, const AttentionGrads& grads, int threads) {
  const int64_t heads = head_count(problem), capacity = longest(problem, &Head::keys);
  if (heads == 0) return;
  const int64_t parts = parts_of_a_head(heads, longest(problem, &Head::queries), threads);
  with_format(problem.q.dtype, [&]<class Format> {
    parallel_workers(threads, heads * parts, [&] {
      return [&, backward = Backward<Format>(problem, grads, capacity)](int64_t task, int64_t next) mutable {
        backward.run(head_at(problem, task / parts), {task % parts, parts}, head_at(problem, parts == 1 ? next : -1));
      };
    });
  });
}

// A task owns some rows of one head's bias, and walks all the sequences.
template <>
void attention_bias_backward<kIsa>(const Attention& problem, View grad_out, View grad_bias, int threads) {
  const int64_t heads = grad_bias.size[1], rows = grad_bias.size[2], columns = grad_bias.size[3];
  std::fill_n(grad_bias.as<float>(), heads * rows * columns, 0.0f);
  if (heads == 0) return;
  const int64_t parts = parts_of_a_head(heads, rows, threads), capacity = longest(problem, &Head::keys);
  const AttentionGrads grads{grad_out, {}, {}, {}};
  with_format(problem.q.dtype, [&]<class Format> {
    parallel_workers(threads, heads * parts, [&] {
      return [&, backward = Backward<Format>(problem, grads, capacity)](int64_t task) mutable {
        const Matrix sums{grad_bias.as<float>() + task / parts * rows * columns, columns};
        for (int64_t head = task / parts; head < head_count(problem); head += heads) {
          backward.add_to_bias(head_at(problem, head), {task % parts, parts}, sums);
        }
      };
    });
  });
}

}  // namespace vitfast
