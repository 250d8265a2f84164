#include "cpu/encoder_ops.h"

#include "bindings/tensor_caster.h"

namespace py = pybind11;

namespace vitfast {

void bind_encoder_ops(py::module_& module) {
  py::class_<Dropout>(module, "Dropout").def(py::init<View, int32_t, float>());
  py::class_<Attention>(module, "Attention")
      .def(py::init<View, View, View, View, View, View, View, View, Dropout, bool, float>());
  py::class_<PatchEmbed>(module, "PatchEmbed").def(py::init<View, View, int64_t, int64_t>());
  py::class_<AddLayerNorm>(module, "AddLayerNorm").def(py::init<View, View, View, Dropout>());

  module.def(
      "attention_forward",
      [](const Attention& problem, int threads) {
        dispatch([&]<Isa isa> { attention_forward<isa>(problem, threads); });
      },
      WithoutGil());
  module.def(
      "attention_backward",
      [](const Attention& problem, View grad_out, View grad_q, View grad_k, View grad_v, int threads) {
        dispatch(
            [&]<Isa isa> { attention_backward<isa>(problem, {grad_out, grad_q, grad_k, grad_v}, threads); });
      },
      WithoutGil());

  module.def(
      "patch_embed_forward",
      [](const PatchEmbed& problem, View bias, View cls_token, View pos_embed, View out, int threads) {
        dispatch(
            [&]<Isa isa> { patch_embed_forward<isa>(problem, bias, cls_token, pos_embed, out, threads); });
      },
      WithoutGil());
  module.def(
      "patch_embed_backward",
      [](const PatchEmbed& problem, View grad_patches, View grad_images, View grad_weight, int threads) {
        dispatch([&]<Isa isa> {
          patch_embed_backward<isa>(problem, grad_patches, grad_images, grad_weight, threads);
        });
      },
      WithoutGil());

  module.def(
      "add_layer_norm_forward",
      [](const AddLayerNorm& problem, View x, View x_bias, View residual, View bias, View out, float eps,
         int threads) {
        dispatch([&]<Isa isa> {
          add_layer_norm_forward<isa>(problem, x, x_bias, residual, bias, out, eps, threads);
        });
      },
      WithoutGil());
  module.def(
      "add_layer_norm_backward",
      [](const AddLayerNorm& problem, View grad_out, View grad_sum, View grad_x, View grad_residual,
         View partials, int threads) {
        const AddLayerNormGrads grads{grad_out, grad_sum, grad_x, grad_residual, partials};
        dispatch([&]<Isa isa> { add_layer_norm_backward<isa>(problem, grads, threads); });
      },
      WithoutGil());

  module.def(
      "few_rows_product",
      [](View x, View weight, View bias, View out, bool with_gelu, int threads) {
        dispatch([&]<Isa isa> { few_rows_product<isa>(x, weight, bias, out, with_gelu, threads); });
      },
      WithoutGil());
}

}  // namespace vitfast
