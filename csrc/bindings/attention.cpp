#include "cpu/kernels/attention.h"

#include <pybind11/stl.h>

#include <algorithm>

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
    throw py::value_error("the offsets do not fit the tokens, the mask or the bias");
  }
}

// The fields of `Attention` in vitfast/ops/_attention/problem.py, and then its results.
Attention attention_of(const py::tuple& fields, View out, View stats) {
  if (fields.size() != 12) throw py::value_error("an attention problem has 12 fields");
  const auto view = [&](int index) { return fields[index].cast<View>(); };
  Attention problem{.q = as_batch(view(0)),
                    .k = as_batch(view(1)),
                    .v = as_batch(view(2)),
                    .out = as_batch(out),
                    .stats = stats,
                    .mask = view(3),
                    .q_offsets = view(4),
                    .k_offsets = view(5),
                    .dropout = dropout_of(view(6), fields[7].cast<double>()),
                    .causal = fields[8].cast<bool>(),
                    .scale = fields[9].cast<float>(),
                    .window = fields[10].cast<std::optional<int64_t>>(),
                    .bias = view(11)};
  View &q = problem.q, &mask = problem.mask;
  const int64_t sequences = problem.q_offsets ? problem.q_offsets.size[0] - 1 : q.size[0];
  const int64_t full[] = {sequences, q.size[1], q.size[2], problem.k.size[2]};
  for (int i = 0; i < mask.dims; ++i) {
    if (mask.size[i] == 1) mask.size[i] = full[i], mask.stride[i] = 0;
  }
  for (const auto& [offsets, dim] : {std::pair{&problem.q_offsets, 2}, std::pair{&problem.k_offsets, 3}}) {
    const auto covered = [&, dim = dim](const View& terms) { return terms ? terms.size[dim] : full[dim]; };
    if (*offsets) check_offsets(*offsets, full[dim], std::min(covered(mask), covered(problem.bias)));
  }
  return problem;
}

}  // namespace

void bind_attention(py::module_& module) {
  module.def("attention_forward", [](const py::tuple& fields, View out, View stats, int threads) {
    const Attention problem = attention_of(fields, out, stats);
    const py::gil_scoped_release without_gil;
    dispatch([&]<Isa isa> { attention_forward<isa>(problem, threads); });
  });
  module.def("attention_backward", [](const py::tuple& fields, View out, View stats, View grad_out,
                                      View grad_q, View grad_k, View grad_v, int threads) {
    const Attention problem = attention_of(fields, out, stats);
    const AttentionGrads grads{as_batch(grad_out), as_batch(grad_q), as_batch(grad_k), as_batch(grad_v)};
    const py::gil_scoped_release without_gil;
    dispatch([&]<Isa isa> { attention_backward<isa>(problem, grads, threads); });
  });
  module.def("attention_bias_backward", [](const py::tuple& fields, View out, View stats, View grad_out,
                                           View grad_bias, int threads) {
    const Attention problem = attention_of(fields, out, stats);
    const py::gil_scoped_release without_gil;
    dispatch([&]<Isa isa> { attention_bias_backward<isa>(problem, as_batch(grad_out), grad_bias, threads); });
  });
}

}  // namespace vitfast
