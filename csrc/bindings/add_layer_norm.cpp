#include "cpu/kernels/add_layer_norm.h"

#include "bindings/row_stats.h"
#include "bindings/tensor_caster.h"

namespace py = pybind11;

namespace vitfast {

void bind_add_layer_norm(py::module_& module) {
  module.def(
      "add_layer_norm_forward",
      [](View x, View x_bias, View residual, View weight, View bias, View seed, double dropout_p, float eps,
         bool rms, View out, View sum, View stats, int threads) {
        const auto memory = stand_in(stats, x.size[0]);
        const AddLayerNorm problem{sum, weight, stats, dropout_of(seed, dropout_p), rms};
        dispatch([&]<Isa isa> {
          add_layer_norm_forward<isa>(problem, x, x_bias, residual, bias, out, eps, threads);
        });
      },
      WithoutGil());
  module.def(
      "add_layer_norm_backward",
      [](View sum, View stats, View weight, View seed, double dropout_p, View grad_out, View grad_sum,
         bool rms, View grad_x, View grad_residual, View partials, int threads) {
        if (partials.dims == 2) {  // one chunk, whose sums are the gradients themselves
          partials = {partials.data, partials.dtype, 3, {1, 3, sum.size[1]}, {0, sum.size[1], 1}};
        }
        const AddLayerNorm problem{sum, weight, stats, dropout_of(seed, dropout_p), rms};
        const AddLayerNormGrads grads{grad_out, grad_sum, grad_x, grad_residual, partials};
        dispatch([&]<Isa isa> { add_layer_norm_backward<isa>(problem, grads, threads); });
      },
      WithoutGil());
}

}  // namespace vitfast
