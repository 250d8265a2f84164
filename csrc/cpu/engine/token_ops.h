// The instructions on tokens, as one worker does its part of them.
#pragma once

#include "cpu/engine/worker.h"
#include "cpu/kernels/layer_norm.h"

namespace vitfast::VITFAST_ISA {

inline Span span_of(float* values) { return {reinterpret_cast<char*>(values), Dtype::float32, 1}; }

inline void run(Worker& worker, const op::Load& op) {
  const View& input = worker.batch.inputs[op.input];
  worker.each_row(
      [&](int64_t row) { read(input.row(worker.first_row + row), op.out.width, worker.work[op.out][row]); });
}

inline void run(Worker& worker, const op::Store& op) {
  worker.each_row([&](int64_t row) {
    write(worker.work[op.x][row], op.x.width, worker.batch.out.row(worker.first_row + row));
  });
}

inline void run(Worker& worker, const op::Embed& op) {
  worker.each_row([&](int64_t row) {
    float* out = worker.work[op.out][row];
    for (size_t i = 0; i < op.tables.size(); ++i) {
      const View& ids = worker.batch.inputs[op.inputs[i]];
      read(op.tables[i].row(ids.as<int64_t>()[(worker.first_row + row) * ids.stride[0]]), op.out.width,
           i ? worker.spare(0) : out);
      if (i) add(out, worker.spare(0), op.out.width, out);
    }
  });
}

inline void run(Worker& worker, const op::Pick& op) {
  const int64_t* chosen = worker.batch.chosen.as<int64_t>() + worker.first_row;
  const int64_t first_token = worker.batch.spaces[kTokens].offsets[worker.pass.begin];
  worker.each_row([&](int64_t row) {
    std::copy_n(worker.work[op.x][chosen[row] - first_token], op.x.width, worker.work[op.out][row]);
  });
}

inline void run(Worker& worker, const op::Norm& op) {
  const int64_t width = op.width;
  const float *gain = floats_of(op.weight, width, 1, worker.spare(0)),
              *shift = floats_of(op.bias, width, 0, worker.spare(1)),
              *x_bias = op.x_bias ? floats_of(op.x_bias, width, 0, worker.spare(2)) : nullptr;
  const bool is_whole = width % kLanes == 0;
  float* const copy = worker.spare(3);
  worker.each_row([&](int64_t row) {
    for (int64_t column = 0; column < op.x.width; column += width) {
      float *x = worker.work[op.x][row] + column, *out = worker.work[op.out][row] + column;
      if (x_bias) add(x, x_bias, width, copy), x = copy;
      if (op.residual) add(x, worker.work[op.residual][row], width, copy), x = copy;
      if (op.sum) write(x, width, span_of(worker.work[op.sum][row] + column));
      if (!is_whole) {
        if (x != copy) x = std::copy_n(x, width, copy) - width;
        std::fill(copy + width, copy + round_up(width, kLanes), 0.0f);
      }
      normalize_row(x, width, gain, shift, op.eps, op.rms, is_whole ? out : copy);
      if (!is_whole) std::copy_n(copy, width, out);
    }
  });
}

inline void run(Worker& worker, const op::Rotate& op) {
  const int64_t half = op.cos.width / 2;
  worker.each_row([&](int64_t row) {
    const float *cos = worker.work[op.cos][row], *sin = worker.work[op.sin][row];
    for (int64_t head = 0; head < op.x.width; head += 2 * half) {
      const float* x = worker.work[op.x][row] + head;
      float* out = worker.work[op.out][row] + head;
      const auto turn = [&]<class T>(int64_t i, T) {
        const T first = load<T>(x + i), second = load<T>(x + half + i);
        store(out + i, first * load<T>(cos + i) - second * load<T>(sin + i));
        store(out + half + i, second * load<T>(cos + half + i) + first * load<T>(sin + half + i));
      };
      int64_t i = 0;
      for (; i + kLanes <= half; i += kLanes) turn(i, Floats{});
      for (; i < half; ++i) turn(i, 0.0f);
    }
  });
}

inline void run(Worker& worker, const op::Round& op) {
  worker.each_row([&](int64_t row) {
    float *x = worker.work[op.x][row], *out = worker.work[op.out][row];
    if (op.dtype == Dtype::uint8) return quantize_row(x, op.x.width, worker.spare(0), out);
    for (int64_t i = 0; i < op.x.width; i += kLanes) {
      store(reinterpret_cast<uint16_t*>(out) + i, to_bf16_flushing(load(x + i)));
    }
  });
}

inline void run(Worker& worker, const op::Multiply& op) {
  const Range rows = worker.crew.rows;
  const Dtype input = unit_for(op.weight.values.dtype).input;
  const View& factor = op.factor;
  worker.multiply({.x = rows_for_product(worker.matrix(op.x, rows.begin), rows.size(), op.x.width, input),
                   .weight = op.weight,
                   .bias = op.bias,
                   .activation = op.activation,
                   .gate = factor ? View{factor.data, factor.dtype, 2, {}, {0, factor.stride[0]}}
                                  : worker.view(op.gate, rows),
                   .residual = worker.view(op.residual, rows),
                   .out = worker.view(op.out, rows, op.rounds_out ? Dtype::bfloat16 : Dtype::float32),
                   .in_bf16 = input == Dtype::bfloat16,
                   .rectifies = op.rectifies,
                   .skips_zeros = op.skips_zeros});
}

// (1, heads, rows, head width), as attention takes packed tokens.
inline View heads_of(float* data, int64_t heads, int64_t head_stride, int64_t row_stride,
                     int64_t head_width) {
  return {span_of(data).data, Dtype::float32, 4, {1, heads, 0, head_width}, {0, head_stride, row_stride, 1}};
}

inline float* cache_rows(const Batch& batch, const op::Attend& op, const Flat& tensor, int64_t sequence) {
  return reinterpret_cast<float*>(tensor.data) +
         (op.cache_slot * batch.sequences() + sequence) * batch.cache.capacity * op.k.width;
}

inline void store_in_cache(Worker& worker, const op::Attend& op) {
  const Cache& cache = worker.batch.cache;
  const int64_t length = worker.batch.spaces[kTokens].offsets[1], width = op.head_width;
  const Range rows = worker.thread.of(worker.pass.size() * length);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t sequence = worker.pass.begin + row / length, position = cache.length + row % length;
    for (int64_t head = 0; head < op.k.width / width; ++head) {
      const int64_t at = (head * cache.capacity + position) * width;
      std::copy_n(worker.work[op.k][row] + head * width, width,
                  cache_rows(worker.batch, op, cache.keys, sequence) + at);
      std::copy_n(worker.work[op.v][row] + head * width, width,
                  cache_rows(worker.batch, op, cache.values, sequence) + at);
    }
  }
  worker.meet_team();
}

inline void run(Worker& worker, const op::Attend& op) {
  const Cache& cache = worker.batch.cache;
  const int64_t width = op.head_width, heads = op.q.width / width, key_heads = op.k.width / width;
  const auto side_by_side = [&](Buffer buffer) {
    return heads_of(worker.work[buffer].data, buffer.width / width, width, worker.work[buffer].stride, width);
  };
  const auto cached = [&](const Flat& tensor) {
    return heads_of(cache_rows(worker.batch, op, tensor, 0), key_heads, cache.capacity * width, width, width);
  };
  if (cache.keys) store_in_cache(worker, op);
  Attention problem{};
  problem.q = side_by_side(op.q);
  problem.k = cache.keys ? cached(cache.keys) : side_by_side(op.k);
  problem.v = cache.keys ? cached(cache.values) : side_by_side(op.v);
  problem.out = side_by_side(op.out);
  problem.mask = worker.batch.mask;
  problem.bias = worker.batch.bias;
  if (op.window >= 0) problem.window = op.window;
  problem.dropout.keep_scale = 1;
  problem.causal = op.causal;
  problem.scale = op.scale;

  const std::vector<int64_t>&queries = worker.space->offsets, &keys = worker.batch.spaces[kTokens].offsets;
  worker.heads.clear();
  for (int64_t i = worker.pass.begin; i < worker.pass.end; ++i) {
    const int64_t first_key = cache.keys ? i * key_heads * cache.capacity : keys[i] - keys[worker.pass.begin];
    for (int64_t head = 0; head < heads; ++head) {
      worker.heads.push_back({i, 0, head, queries[i] - worker.first_row, queries[i + 1] - queries[i],
                              first_key, cache.length + keys[i + 1] - keys[i]});
    }
  }
  // Rounding a whole cache for a step's few queries would cost more than it saves. Beside int8 products, the
  // error of bf16 is slight.
  const bool rounds = !cache.keys && op.dtype != Dtype::float32;
  // Narrow products magnify the least difference, and then padding a short text would change its answer.
  const bool by_length = !rounds || worker.space == &worker.batch.spaces[kChosen];
  attend_share(problem, worker.heads, rounds ? Dtype::bfloat16 : Dtype::float32, by_length, worker.thread);
}

}  // namespace vitfast::VITFAST_ISA
