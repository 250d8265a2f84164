#include "cpu/kernels/attention.h"

#include <algorithm>

#include "bindings/row_stats.h"
#include "bindings/tensor_caster.h"

namespace py = pybind11;

namespace vitfast {
namespace {

// Packed tokens (N,H,D) become one batch entry (1,H,N,D).
View as_batch(View view) {
  if (view.dims != 3) return view;
  const int64_t *size = view.size, *stride = view.stride;
  return {view.data, view.dtype, 4, {1, size[1], size[0], size[2]}, {0, stride[1], stride[0], stride[2]}};
}

void check_offsets(View offsets, int64_t tokens, int64_t longest) {
  const int32_t *first = offsets.as<int32_t>(), *end = first + offsets.size[0];
  const auto is_bad = [&](int64_t start, int64_t next) { return next < start || next - start > longest; };
  if (*first != 0 || end[-1] != tokens || std::adjacent_find(first, end, is_bad) != end) {
    throw py::value_error("the offsets do not fit the tokens or the mask");
  }
}

Attention attention_of(View q, View k, View v, View mask, View q_offsets, View k_offsets, Dropout dropout,
                       bool causal, float scale, View out, View stats) {
  q = as_batch(q), k = as_batch(k);
  const int64_t full[] = {q_offsets ? q_offsets.size[0] - 1 : q.size[0], q.size[1], q.size[2], k.size[2]};
  for (int i = 0; i < mask.dims; ++i) {
    if (mask.size[i] == 1) mask.size[i] = full[i], mask.stride[i] = 0;
  }
  if (q_offsets) {
    check_offsets(q_offsets, full[2], mask ? mask.size[2] : full[2]);
    check_offsets(k_offsets, full[3], mask ? mask.size[3] : full[3]);
  }
  return {q, k, as_batch(v), as_batch(out), stats, mask, q_offsets, k_offsets, dropout, causal, scale};
}

}  // namespace

void bind_attention(py::module_& module) {
  module.def(
      "attention_forward",
      [](View q, View k, View v, View mask, View q_offsets, View k_offsets, View seed, double dropout_p,
         bool causal, float scale, View out, View stats, int threads) {
        Attention problem = attention_of(q, k, v, mask, q_offsets, k_offsets, dropout_of(seed, dropout_p),
                                         causal, scale, out, stats);
        const auto memory =
            stand_in(problem.stats, problem.q.size[0] * problem.q.size[1] * problem.q.size[2]);
        dispatch([&]<Isa isa> { attention_forward<isa>(problem, threads); });
      },
      WithoutGil());
  module.def(
      "attention_backward",
      [](View q, View k, View v, View mask, View q_offsets, View k_offsets, View seed, double dropout_p,
         bool causal, float scale, View out, View stats, View grad_out, View grad_q, View grad_k, View grad_v,
         int threads) {
        const Attention problem = attention_of(q, k, v, mask, q_offsets, k_offsets,
                                               dropout_of(seed, dropout_p), causal, scale, out, stats);
        const AttentionGrads grads{as_batch(grad_out), as_batch(grad_q), as_batch(grad_k), as_batch(grad_v)};
        dispatch([&]<Isa isa> { attention_backward<isa>(problem, grads, threads); });
      },
      WithoutGil());
}

}  // namespace vitfast
