// The dense product. Python checks its arguments.
#include "cpu/product/linear.h"

#include <pybind11/stl.h>

#include <vector>

#include "bindings/tensor_caster.h"

namespace py = pybind11;

namespace vitfast {

void bind_linear(py::module_& module) {
  using Views = const std::vector<View>&;
  module.def(
      "linear",
      [](View x, View weight, View scales, View offsets, bool is_paired, View bias, View residual,
         int activation, bool in_bf16, View out, View slope, int threads) {
        const Linear problem{x,      {weight, scales, offsets, is_paired},
                             bias,   Activation{activation},
                             {},     residual,
                             out,    slope,
                             in_bf16};
        dispatch([&]<Isa isa> { linear<isa>({&problem, 1}, threads); });
      },
      WithoutGil());
  module.def(
      "linear_forward",
      [](View x, Views weights, Views biases, View residual, int activation, bool in_bf16, Views outs,
         View slope, int threads) {
        std::vector<Linear> problems;
        problems.reserve(weights.size());
        for (size_t i = 0; i < weights.size(); ++i) {
          problems.push_back({x,
                              {weights[i]},
                              biases.at(i),
                              Activation{activation},
                              {},
                              residual,
                              outs.at(i),
                              slope,
                              in_bf16});
        }
        dispatch([&]<Isa isa> { linear<isa>(problems, threads); });
      },
      WithoutGil());
  module.def(
      "linear_backward",
      [](View x, Views weights, Views grad_outs, View slope, View grad_sums, View grad_x_so_far, View grad_x,
         Views grad_weights, Views grad_biases, bool in_bf16, int threads) {
        const LinearGrads problem{x,      weights,      grad_outs,   slope,  grad_sums, grad_x_so_far,
                                  grad_x, grad_weights, grad_biases, in_bf16};
        dispatch([&]<Isa isa> { linear_backward<isa>(problem, threads); });
      },
      WithoutGil());
}

}  // namespace vitfast
