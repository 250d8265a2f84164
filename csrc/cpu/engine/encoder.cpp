// A whole encoder in one parallel region.
//
// The batch goes through in passes of whole sequences, small enough for a thread's rows to stay in its cache,
// so the one work buffer does not grow with the batch. Within a pass, threads form crews. A crew owns a run
// of rows, and its members share the columns of each product; only attention makes crews wait for each other.
// With many rows each thread is a crew of its own, and with few all are one crew.
//
// With many sequences, threads never meet: each takes the next small pass when it is free, so a slow core
// holds no other up.
#include "cpu/engine/encoder.h"

#include "cpu/engine/encoder_passes.h"
#include "cpu/engine/parallel.h"
#include "cpu/engine/shares.h"
#include "cpu/kernels/layer_norm.h"
#include "cpu/product/product.h"
#include "cpu/product/quantize.h"

namespace vitfast::VITFAST_ISA {
namespace {

constexpr int64_t kCrewRows = 48;  // with fewer, a crew would wait for the weights, all of which it reads

// A crew would also lay out all of a plain weight, so then there is only one.
int64_t crew_rows(const Encoder& encoder) {
  return encoder.layers[0].query.weight.is_packed() ? kCrewRows : INT64_MAX;
}

// (1, heads, rows, head width), as attention takes packed tokens.
View heads_of(float* data, int64_t heads, int64_t head_stride, int64_t row_stride, int64_t head_width) {
  return {reinterpret_cast<char*>(data),
          Dtype::float32,
          4,
          {1, heads, 0, head_width},
          {0, head_stride, row_stride, 1}};
}

void rotate_heads(float* values, int64_t width, int64_t head_width, const float* cos, const float* sin) {
  const int64_t half = head_width / 2;
  for (float* __restrict head = values; head < values + width; head += head_width) {
    for (int64_t i = 0; i < half; ++i) {
      const float first = head[i], second = head[half + i];
      head[i] = first * cos[i] - second * sin[i];
      head[half + i] = second * cos[half + i] + first * sin[half + i];
    }
  }
}

// The form in which the product reads its input where it lies.
Dtype input_dtype(const Weight& weight) {
  return weight.values.dtype == Dtype::bfloat16 && !has_bf16_unit() ? Dtype::float32 : weight.values.dtype;
}

// A norm, with its weight and bias as float32 in whole vectors.
class Normalizer {
 public:
  explicit Normalizer(int64_t width) : width_(width), rows_(1, 3 * round_up(width, kLanes)) {}

  void load(const std::optional<Norm>& norm) {
    if (!(norm_ = norm ? &*norm : nullptr)) return;
    norm->weight ? read_padded(norm->weight.row(), width_, row(0)) : fill({row(0), 0}, 1, width_, 1);
    norm->bias ? read_padded(norm->bias.row(), width_, row(1)) : fill({row(1), 0}, 1, width_);
  }

  void operator()(float* from, float* to) const {
    if (!norm_) return;
    std::fill(from + width_, from + round_up(width_, kLanes), 0.0f);
    normalize_row(from, width_, row(0), row(1), norm_->eps, false, to);
  }

 private:
  float* row(int64_t index) const { return rows_.data + index * round_up(width_, kLanes); }

  const int64_t width_;
  const Scratch rows_;
  const Norm* norm_ = nullptr;
};

struct Finish {
  Activation activation = Activation::none;
  bool gates = false, adds = false;  // with what the result's place already holds
  bool rounds = false;               // to bf16
};

// One thread's walk through the encoder.
class Runner {
 public:
  Runner(const Encoder& encoder, const Batch& batch, const Buffers& buffers, Team& team, Share thread)
      : encoder_(encoder),
        batch_(batch),
        buffers_(buffers),
        team_(team),
        thread_(thread),
        width_(batch.tokens.size[1]),
        input_dtype_(input_dtype(encoder.layers[0].query.weight)),
        row_(1, buffers.widest),
        first_norm_(width_),
        second_norm_(width_) {}

  void run(const Pass& pass) {
    pass_ = pass;
    stream_ = buffers_.stream;
    regroup(pass.tokens.size());
    each_row([&](int64_t row) { read(batch_.tokens.row(pass.tokens.begin + row), width_, stream_[row]); });

    const std::optional<Norm> none;
    const std::optional<Norm>* owed = &none;  // a post-norm layer leaves its last norm to the next step
    for (size_t index = 0; index < encoder_.layers.size(); ++index) {
      const Layer& layer = encoder_.layers[index];
      feed_stream(*owed, layer.pre_norm ? layer.attention_norm : none);
      attention(index);
      feed_stream(layer.pre_norm ? none : layer.attention_norm, layer.pre_norm ? layer.mlp_norm : none);
      mlp(index);
      owed = layer.pre_norm ? &none : &layer.mlp_norm;
    }

    first_norm_.load(*owed);
    second_norm_.load(encoder_.final_norm);
    meet_crew();
    each_row([&](int64_t row) {
      first_norm_(stream_[row], stream_[row]);
      second_norm_(stream_[row], stream_[row]);
      write(stream_[row], width_, batch_.out.row(pass.results.begin + row));
    });
  }

 private:
  void attention(size_t index) {
    const Layer& layer = encoder_.layers[index];
    const int64_t width = layer.query.features;
    const Matrix q = buffers_.wide, k = q.from(0, width), v = k.from(0, width);
    const bool picks = batch_.chosen && index + 1 == encoder_.layers.size();
    const bool rotates = !batch_.rotary.empty() && batch_.rotary[index];
    const auto rotate_rows = [&](Matrix values, auto token_of) {
      meet_crew();
      each_row([&](int64_t row) {
        const auto angles = [&](const View& table) {
          return table.as<float>() + token_of(row) * table.stride[0];
        };
        rotate_heads(values[row], width, layer.head_width, angles(batch_.rotary[index]->first),
                     angles(batch_.rotary[index]->second));
      });
    };
    const auto own_token = [&](int64_t row) { return pass_.tokens.begin + row; };

    multiply(layer.key, k, &layer.value);
    multiply(layer.value, v, &layer.query);
    if (rotates) rotate_rows(k, own_token);
    if (batch_.cache.keys) store_in_cache(index, k, v);
    if (picks) pick_rows(layer);
    multiply(layer.query, q, &layer.attention_output);
    if (rotates) {
      rotate_rows(q, [&](int64_t row) {
        return picks ? batch_.chosen.as<int64_t>()[pass_.results.begin + row] : own_token(row);
      });
    }

    meet_all();
    attend(index, q, k, v, picks ? batch_.chosen_offsets : batch_.offsets);
    meet_all();
    feed(buffers_.narrow, width);
    multiply(layer.attention_output, stream_, layer.gate ? &*layer.gate : &layer.expand, {.adds = true});
  }

  void mlp(size_t index) {
    const Layer& layer = encoder_.layers[index];
    const int64_t width = layer.expand.features;
    Finish finish{layer.activation, layer.gate.has_value()};
    finish.rounds = input_dtype_ == Dtype::bfloat16 && !layer.gate;
    // A thread has the same share of both products, so it gates only what it has written itself.
    if (layer.gate) multiply(*layer.gate, buffers_.wide, &layer.expand);
    multiply(layer.expand, buffers_.wide, &layer.contract, finish);
    meet_crew();
    finish.rounds ? set_input(buffers_.wide, width) : feed(buffers_.wide, width);
    multiply(layer.contract, stream_, &encoder_.layers[(index + 1) % encoder_.layers.size()].key,
             {.adds = true});
  }

  void attend(size_t index, Matrix q, Matrix k, Matrix v, const View& query_offsets) {
    const Layer& layer = encoder_.layers[index];
    const KeyValueCache& cache = batch_.cache;
    const int64_t width = layer.head_width, heads = layer.query.features / width;
    const auto side_by_side = [&](Matrix rows) {
      return heads_of(rows.data, heads, width, rows.stride, width);
    };
    const auto cached = [&](const Flat& tensor) {
      return heads_of(cache_rows(tensor, index, 0), heads, cache.capacity * width, width, width);
    };
    Attention problem{};
    problem.q = side_by_side(q);
    problem.k = cache.keys ? cached(cache.keys) : side_by_side(k);
    problem.v = cache.keys ? cached(cache.values) : side_by_side(v);
    problem.out = side_by_side(buffers_.narrow);
    if (!batch_.masks.empty()) problem.mask = batch_.masks[index];
    problem.dropout.keep_scale = 1;
    problem.causal = layer.causal;
    problem.scale = layer.scale;

    const int32_t *queries = query_offsets.as<int32_t>(), *keys = batch_.offsets.as<int32_t>();
    heads_.clear();
    for (int64_t i = pass_.sequences.begin; i < pass_.sequences.end; ++i) {
      const int64_t first_key = cache.keys ? i * heads * cache.capacity : keys[i] - pass_.tokens.begin;
      for (int64_t head = 0; head < heads; ++head) {
        heads_.push_back({i, 0, head, queries[i] - queries[pass_.sequences.begin],
                          queries[i + 1] - queries[i], first_key, cache.stored + keys[i + 1] - keys[i]});
      }
    }
    // Rounding a whole cache for a step's few queries would cost more than it saves.
    attend_share(problem, heads_, cache.keys ? Dtype::float32 : input_dtype_, thread_);
  }

  float* cache_rows(const Flat& tensor, size_t layer, int64_t sequence) const {
    const int64_t sequences = batch_.offsets.size[0] - 1, width = encoder_.layers[layer].key.features;
    return reinterpret_cast<float*>(tensor.data) +
           (layer * sequences + sequence) * batch_.cache.capacity * width;
  }

  void store_in_cache(size_t index, Matrix k, Matrix v) {
    const Layer& layer = encoder_.layers[index];
    const KeyValueCache& cache = batch_.cache;
    const int64_t length = batch_.offsets.as<int32_t>()[1], width = layer.head_width;
    meet_crew();
    each_row([&](int64_t row) {
      const int64_t sequence = pass_.sequences.begin + row / length, position = cache.stored + row % length;
      for (int64_t head = 0; head < layer.key.features / width; ++head) {
        const int64_t at = (head * cache.capacity + position) * width;
        std::copy_n(k[row] + head * width, width, cache_rows(cache.keys, index, sequence) + at);
        std::copy_n(v[row] + head * width, width, cache_rows(cache.values, index, sequence) + at);
      }
    });
  }

  // From here on, the stream has only the chosen rows.
  void pick_rows(const Layer& layer) {
    const Matrix all = std::exchange(stream_, buffers_.picked);
    const int64_t* chosen = batch_.chosen.as<int64_t>() + pass_.results.begin;
    regroup(pass_.results.size());
    each_row([&](int64_t row) { std::copy_n(all[chosen[row] - pass_.tokens.begin], width_, stream_[row]); });
    feed_stream({}, layer.pre_norm ? layer.attention_norm : std::nullopt);
  }

  void multiply(const Dense& dense, Matrix to, const Dense* upcoming, Finish finish = {}) {
    const View absent, out = own_rows(to, dense.features, finish.rounds ? Dtype::bfloat16 : Dtype::float32);
    const View& factor = dense.factor;
    const View gate =
        finish.gates ? out : View{factor.data, factor.dtype, factor ? 2 : -1, {}, {0, factor.stride[0]}};
    multiply_share({input_, dense.weight, dense.bias, finish.activation, gate, finish.adds ? out : absent,
                    out, absent, input_dtype_ == Dtype::bfloat16},
                   member_, &upcoming->weight);
  }

  // Makes the stream the input of the next products. `in_place` changes the stream, and `aside` only the
  // input.
  void feed_stream(const std::optional<Norm>& in_place, const std::optional<Norm>& aside) {
    const Matrix input = aside ? buffers_.narrow : stream_;
    first_norm_.load(in_place);
    second_norm_.load(aside);
    meet_crew();
    each_row([&](int64_t row) {
      first_norm_(stream_[row], stream_[row]);
      second_norm_(stream_[row], input[row]);
      round_row(input, row, width_);
    });
    meet_crew();
    set_input(input_dtype_ == Dtype::float32 ? input : buffers_.rounded, width_);
  }

  void feed(Matrix values, int64_t width) {
    if (input_dtype_ == Dtype::float32) return set_input(values, width);
    each_row([&](int64_t row) { round_row(values, row, width); });
    meet_crew();
    set_input(buffers_.rounded, width);
  }

  void set_input(Matrix values, int64_t width) {
    const bool is_int8 = input_dtype_ == Dtype::uint8;
    input_ = own_rows(values, is_int8 ? round_up(width, kRotation) : width, input_dtype_);
  }

  View own_rows(Matrix matrix, int64_t columns, Dtype dtype) const {
    return view_of(matrix.from(rows_.begin), rows_.size(), columns, dtype);
  }

  void round_row(Matrix values, int64_t row, int64_t width) {
    if (input_dtype_ == Dtype::uint8) {
      quantize_row(values[row], width, row_[0], buffers_.rounded[row]);
    } else if (input_dtype_ == Dtype::bfloat16) {
      Bf16Words::pair_columns(values.from(row), 1, width, buffers_.rounded.from(row));
    }
  }

  // Shares `rows` among as many crews of one size as they can keep busy.
  void regroup(int64_t rows) {
    meet_all();
    int64_t crews = std::clamp<int64_t>(rows / crew_rows(encoder_), 1, thread_.count);
    while (thread_.count % crews) --crews;
    const int64_t members = thread_.count / crews;
    crew_ = thread_.index / members;
    member_ = {thread_.index % members, members};
    rows_ = Share{crew_, crews}.of(rows);
  }

  template <class Body>
  void each_row(Body&& body) const {
    const Range own = member_.of(rows_);
    for (int64_t row = own.begin; row < own.end; ++row) body(row);
  }

  void meet_all() { team_.meet(0, thread_.count); }
  void meet_crew() { team_.meet(1 + crew_, member_.count); }

  const Encoder& encoder_;
  const Batch& batch_;
  const Buffers& buffers_;
  Team& team_;
  const Share thread_;
  const int64_t width_;
  const Dtype input_dtype_;
  Scratch row_;
  Normalizer first_norm_, second_norm_;
  std::vector<Head> heads_;
  Pass pass_{};
  Matrix stream_{};
  View input_;  // of the next products: the crew's rows
  int64_t crew_ = 0;
  Share member_{};
  Range rows_{};  // the crew's
};

}  // namespace
}  // namespace vitfast::VITFAST_ISA

namespace vitfast {

using namespace VITFAST_ISA;

template <>
void encode<kIsa>(const Encoder& encoder, const Batch& batch, int threads) {
  if (has_many_sequences(batch, threads)) {
    const std::vector<Pass> passes = passes_of(batch, kPassRows, true);
    return parallel_for(threads, passes.size(), [&](int64_t index) {
      const Buffers buffers(encoder, batch, {&passes[index], 1});
      Team alone(1);
      Runner(encoder, batch, buffers, alone, {0, 1}).run(passes[index]);
    });
  }

  const std::vector<Pass> passes = passes_of(batch, kPassRows * threads, false);
  const Buffers buffers(encoder, batch, passes);
  const auto walk = [&](Team& team, Share thread) {
    Runner runner(encoder, batch, buffers, team, thread);
    for (const Pass& pass : passes) runner.run(pass);
  };
  // Where a product takes less time than a barrier does, one thread is the fastest team.
  const int64_t work = (batch.tokens.size[0] + 16) * batch.tokens.size[1] * encoder.layers[0].expand.features;
  Team::run(threads, work < (1 << 19) ? 1 : threads, walk);
}

}  // namespace vitfast
