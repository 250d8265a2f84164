// Flash-style attention. A task is one head; it walks blocks of queries, and for each the tiles of keys
// (attention_tiles.h). Results with a row per query are accumulated transposed, width x kQueryBlock.
// Forward keeps a running softmax. Backward recomputes each tile from the saved row statistics. Each gradient
// has one writer, which adds in one order, so there are no atomics and results do not depend on the threads.
#include "cpu/engine/parallel.h"
#include "cpu/kernels/attention_few.h"
#include "cpu/kernels/attention_tiles.h"

namespace vitfast::VITFAST_ISA {
namespace {

template <Dtype kOperand>
class Forward : AttentionTiles<kOperand> {
  using Tiles = AttentionTiles<kOperand>;
  using Tiles::dropout_, Tiles::head_, Tiles::problem_, Tiles::product, Tiles::q_, Tiles::scores_,
      Tiles::width_;

 public:
  // `splits` tasks share each head's query blocks.
  Forward(const Attention& problem, int64_t capacity, int64_t splits)
      : Tiles(problem, capacity),
        splits_(splits),
        out_(round_up(width_, kLanes), kQueryBlock),
        v_(round_up(width_, kLanes), this->words(capacity)),
        pairs_(kOperand == Dtype::float32 ? 0 : kKeyTile / 2, kQueryBlock) {}

  void operator()(int64_t task, int64_t upcoming) {
    run(head_at(problem_, task / splits_), task % splits_, head_at(problem_, splits_ == 1 ? upcoming : -1));
  }

  void run(const Head& head, int64_t split, const Head& upcoming) {
    const int64_t start = split * kQueryBlock;
    if (start >= head.queries) return;
    this->gather_keys(head);
    this->prefetch_head(upcoming);
    this->transposed(this->by_slot(problem_.v), this->visible_, width_, q_.spare(), v_);
    for (int64_t first = start; first < head.queries; first += splits_ * kQueryBlock) {
      this->prefetch_block(problem_.q, first + splits_ * kQueryBlock);
      this->prefetch_block(problem_.out, first);
      attend(first, std::min(kQueryBlock, head.queries - first));
    }
  }

 private:
  void attend(int64_t first, int64_t queries) {
    q_.gather(this->queries_from(first, problem_.q), queries);
    Into into = Into::overwrite;
    std::fill_n(largest_, kQueryBlock, -INFINITY);
    std::fill_n(total_, kQueryBlock, 0.0f);
    this->for_each_tile(first, queries, {0, this->visible_}, [&](int64_t first_key, int64_t keys) {
      for (int64_t lane = 0; lane < queries; lane += kLanes) {
        const Floats decay = softmax(first, lane, first_key, keys);
        if (into == Into::accumulate) rescale(lane, decay);
      }
      product(v_.from(0, this->words(first_key)), weights(), out_, width_, queries, keys,
              std::exchange(into, Into::accumulate));
    });
    if (into == Into::overwrite) fill(out_, width_, queries);

    float factors[kQueryBlock];
    for (int64_t lane = 0; lane < queries; lane += kLanes) {
      const Floats total = load(total_ + lane);
      const Floats inverse = total == 0 ? Floats{} : 1 / total;
      store(total_ + lane, inverse);
      store(factors + lane, inverse * dropout_.keep_scale);
    }
    for (int64_t i = 0; problem_.stats && i < queries; ++i) {
      float* stats = this->stats(first + i);
      stats[0] = largest_[i] == -INFINITY ? 0 : largest_[i];
      stats[1] = total_[i];
    }
    q_.scatter(out_, factors, this->queries_from(first, problem_.out), queries);
  }

  Matrix weights() const { return kOperand == Dtype::float32 ? scores_.from(0) : pairs_.from(0); }

  // Turns one vector of queries' scores into unnormalised weights, and moves their running sums on.
  // Returns the factor by which earlier weights shrink.
  Floats softmax(int64_t first, int64_t lane, int64_t first_key, int64_t keys) {
    const Matrix words = weights().from(0, lane);
    const Floats previous = load(largest_ + lane);
    const Floats largest = max(this->scale_and_mask(first, lane, first_key, keys), previous);
    const Floats shift = largest == -INFINITY ? Floats{} : largest;

    const DropoutMask dropout = dropout_;
    const Words rows = this->dropout_rows(first + lane);
    const uint32_t* columns = this->dropout_keys_.data();
    Floats total{};
    this->for_each_weight(lane, keys, shift, [&]<int kCount>(int64_t key, Floats(&found)[kCount]) {
      VITFAST_EACH(i, kCount) total += found[i];
      if (dropout.active) {
        VITFAST_EACH(i, kCount) found[i] = dropout.drop(found[i], rows ^ columns[first_key + key + i]);
      }
      if constexpr (kOperand == Dtype::float32) {
        VITFAST_EACH(i, kCount) store(words[key + i], found[i]);
      } else if constexpr (kCount == 1) {
        store(words[key >> 1], interleave_bf16(found[0], Floats{}));
      } else {
        VITFAST_EACH(i, kCount / 2)
        store(words[(key >> 1) + i], interleave_bf16(found[2 * i], found[2 * i + 1]));
      }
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
  Scratch out_, v_, pairs_;
  float largest_[kQueryBlock], total_[kQueryBlock];
};

template <Dtype kOperand>
class Backward : AttentionTiles<kOperand> {
  using Tiles = AttentionTiles<kOperand>;
  using Tiles::dropout_, Tiles::head_, Tiles::problem_, Tiles::product, Tiles::q_, Tiles::scores_,
      Tiles::kKeyStep, Tiles::queries_from, Tiles::visible_, Tiles::width_;

 public:
  Backward(const Attention& problem, const AttentionGrads& grads, int64_t capacity)
      : Tiles(problem, capacity),
        grads_(grads),
        grad_out_(width_),
        grad_q_(round_up(width_, kLanes), kQueryBlock),
        grad_k_(capacity, width_),
        grad_v_(capacity, width_),
        grad_scores_(kKeyTile, kQueryBlock),
        k_transposed_(round_up(width_, kLanes), this->words(capacity)),
        v_(capacity, round_up(width_, kLanes) / this->kPerWord),
        pairs_(kOperand == Dtype::float32 ? 0 : kKeyTile, kQueryBlock) {}

  // A part of a head gives the gradients of some blocks of queries, and of a run of keys. Where there are
  // several parts, two of them compute most tiles' scores, which is cheaper than to add up their results.
  void run(const Head& head, Share part, const Head& upcoming) {
    this->gather_keys(head);
    this->prefetch_head(upcoming);
    this->transposed(this->by_slot(problem_.k), visible_, width_, q_.spare(), k_transposed_);
    this->along(this->by_slot(problem_.v), visible_, width_, v_);
    const Range steps = part.of(ceil_div(visible_, kKeyStep));
    const Range own{std::min(steps.begin * kKeyStep, visible_), std::min(steps.end * kKeyStep, visible_)};
    fill(grad_k_.from(own.begin), own.size(), width_);
    fill(grad_v_.from(own.begin), own.size(), width_);
    for (int64_t first = 0; first < head.queries; first += kQueryBlock) {
      for (const View* tensor : {&problem_.out, &grads_.out, &problem_.q}) {
        this->prefetch_block(*tensor, first + kQueryBlock);
      }
      this->prefetch_block(grads_.q, first);
      differentiate(first, own, first / kQueryBlock % part.count == part.index);
    }

    write_by_key(grad_k_, problem_.scale, grads_.k, own, part.index == 0);
    write_by_key(grad_v_, 1, grads_.v, own, part.index == 0);
  }

  // Adds a head's gradient of the scores to `sums`, in the rows of a part's blocks of queries.
  void add_to_bias(const Head& head, Share part, Matrix sums) {
    if (part.index * kQueryBlock >= head.queries) return;
    this->gather_keys(head);
    this->along(this->by_slot(problem_.v), visible_, width_, v_);
    for (int64_t first = part.index * kQueryBlock; first < head.queries; first += part.count * kQueryBlock) {
      const int64_t queries = gather_queries(first);
      this->for_each_tile(first, queries, {0, visible_}, [&](int64_t first_key, int64_t keys) {
        differentiate_scores(first, queries, first_key, keys);
        for (int64_t i = 0; i < queries; ++i) {
          for (int64_t key = 0; key < keys; ++key) sums[first + i][first_key + key] += grad_scores_[key][i];
        }
      });
    }
  }

 private:
  void differentiate(int64_t first, Range own, bool owns_queries) {
    if (!owns_queries && own.size() == 0) return;
    const int64_t queries = gather_queries(first);
    const Matrix q = q_.by_query(queries_from(first, problem_.q), queries);
    const Matrix grad_out = grad_out_.by_query(queries_from(first, grads_.out), queries);
    Into into = Into::overwrite;

    const Range slots = owns_queries ? Range{0, visible_} : own;
    this->for_each_tile(first, queries, slots, [&](int64_t first_key, int64_t keys) {
      differentiate_scores(first, queries, first_key, keys);
      const int64_t begin = std::max(first_key, own.begin),
                    rows = std::min(first_key + keys, own.end) - begin;
      if (rows > 0) {
        product(this->tile_along(scores_.from(begin - first_key), rows, queries, pairs_), grad_out,
                grad_v_.from(begin), rows, width_, queries, Into::accumulate);
        product(this->tile_along(grad_scores_.from(begin - first_key), rows, queries, pairs_), q,
                grad_k_.from(begin), rows, width_, queries, Into::accumulate);
      }
      if (!owns_queries) return;
      product(k_transposed_.from(0, this->words(first_key)),
              this->tile_across(grad_scores_, keys, queries, pairs_), grad_q_, width_, queries, keys,
              std::exchange(into, Into::accumulate));
    });
    if (!owns_queries) return;
    if (into == Into::overwrite) fill(grad_q_, width_, queries);
    float scales[kQueryBlock];
    std::fill_n(scales, kQueryBlock, problem_.scale);
    q_.scatter(grad_q_, scales, queries_from(first, grads_.q), queries);
  }

  // Returns how many the block has.
  int64_t gather_queries(int64_t first) {
    const int64_t queries = std::min(kQueryBlock, head_.queries - first);
    q_.gather(queries_from(first, problem_.q), queries);
    grad_out_.gather(queries_from(first, grads_.out), queries);
    gather_row_terms(first, queries);
    return queries;
  }

  void differentiate_scores(int64_t first, int64_t queries, int64_t first_key, int64_t keys) {
    product(v_.from(first_key), grad_out_.transposed, grad_scores_, keys, queries, width_, Into::overwrite);
    for (int64_t lane = 0; lane < queries; lane += kLanes) softmax_backward(first, lane, first_key, keys);
  }

  // A key with no slot has a gradient of zero.
  void write_by_key(Matrix grads, float scale, const View& tensor, Range own, bool writes_zeros) const {
    const Lines lines(tensor, head_.key_row(tensor, 0));
    for (int64_t key = 0, slot = 0, width = width_; key < head_.keys; ++key) {
      const Line line = lines(key);
      if (slot == visible_ || this->positions_[slot] != key) {
        for (int64_t i = 0; writes_zeros && i < width; i += kLanes) line.put(i, Floats{});
        continue;
      }
      const bool is_own = own.begin <= slot && slot < own.end;
      for (int64_t i = 0; is_own && i < width; i += kLanes) line.put(i, load(grads[slot] + i) * scale);
      ++slot;
    }
  }

  // The saved statistics and dO . O for each query. Lanes past the last query get weight zero.
  void gather_row_terms(int64_t first, int64_t queries) {
    std::fill_n(largest_, kQueryBlock, INFINITY);
    std::fill_n(inverse_total_, kQueryBlock, 0.0f);
    std::fill_n(delta_, kQueryBlock, 0.0f);
    const Lines outs = queries_from(first, problem_.out), grads = queries_from(first, grads_.out);
    const float* stats = this->stats(first);
    for (int64_t i = 0, width = width_; i < queries; ++i) {
      const Line out = outs(i), grad = grads(i);
      Floats dot{};
      for (int64_t j = 0; j < width; j += kLanes) dot = fma(out(j), grad(j), dot);
      delta_[i] = sum_lanes(dot), largest_[i] = stats[2 * i], inverse_total_[i] = stats[2 * i + 1];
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
    const uint32_t* columns = this->dropout_keys_.data();
    this->for_each_weight(lane, keys, largest, [&]<int kCount>(int64_t key, Floats(&found)[kCount]) {
      VITFAST_EACH(i, kCount) {
        const Floats weight = found[i] * inverse;
        Floats kept = weight;
        if (dropout.active)
          kept = dropout.drop(weight * dropout.keep_scale, rows ^ columns[first_key + key + i]);
        store(scores[key + i], kept);
        store(grads[key + i], kept * load(grads[key + i]) - weight * delta);
      }
    });
  }

  const AttentionGrads& grads_;
  QueryBlock<kOperand> grad_out_;
  Scratch grad_q_, grad_k_, grad_v_, grad_scores_, k_transposed_, v_, pairs_;
  float largest_[kQueryBlock], inverse_total_[kQueryBlock], delta_[kQueryBlock];
};

// Into how many parts each of `heads` is cut, so that every thread has one. A part has a block of queries.
int64_t parts_of_a_head(int64_t heads, int64_t queries, int threads) {
  return std::clamp<int64_t>(threads / heads, 1, std::max<int64_t>(ceil_div(queries, kQueryBlock), 1));
}

}  // namespace

// Each thread takes a run of tasks of the same cost, which are mostly those whose rows it has just written.
void attend_share(const Attention& problem, std::span<const Head> heads, Dtype operands, bool by_length,
                  Share share) {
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
  with_operand(operands, [&]<Dtype kOperand> {
    std::optional<Forward<kOperand>> tiled;
    std::optional<FewQueries> few;
    for (int64_t task = 0, done = 0; task < count * splits; ++task) {
      const Head& head = heads[task / splits];
      const int64_t middle = done + cost(head) / 2;
      done += cost(head);
      if (middle < own.begin || middle >= own.end) continue;
      if (!by_length || !FewQueries::suits(problem, head)) {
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
  const int64_t splits =
      std::min(ceil_div(2 * threads, heads), ceil_div(longest(problem, &Head::queries), kQueryBlock));
  with_operand(problem.q.dtype, [&]<Dtype kOperand> {
    parallel_workers(threads, heads * splits, [&] { return Forward<kOperand>(problem, capacity, splits); });
  });
}

template <>
void attention_backward<kIsa>(const Attention& problem, const AttentionGrads& grads, int threads) {
  const int64_t heads = head_count(problem), capacity = longest(problem, &Head::keys);
  if (heads == 0) return;
  const int64_t parts = parts_of_a_head(heads, longest(problem, &Head::queries), threads);
  with_operand(problem.q.dtype, [&]<Dtype kOperand> {
    parallel_workers(threads, heads * parts, [&] {
      return
          [&, backward = Backward<kOperand>(problem, grads, capacity)](int64_t task, int64_t next) mutable {
            backward.run(head_at(problem, task / parts), {task % parts, parts},
                         head_at(problem, parts == 1 ? next : -1));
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
  with_operand(problem.q.dtype, [&]<Dtype kOperand> {
    parallel_workers(threads, heads * parts, [&] {
      return [&, backward = Backward<kOperand>(problem, grads, capacity)](int64_t task) mutable {
        const Matrix sums{grad_bias.as<float>() + task / parts * rows * columns, columns};
        for (int64_t head = task / parts; head < head_count(problem); head += heads) {
          backward.add_to_bias(head_at(problem, head), {task % parts, parts}, sums);
        }
      };
    });
  });
}

}  // namespace vitfast
