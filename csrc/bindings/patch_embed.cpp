#include "cpu/kernels/patch_embed.h"

#include "bindings/tensor_caster.h"

namespace py = pybind11;

namespace vitfast {

void bind_patch_embed(py::module_& module) {
  py::class_<PatchEmbed>(module, "PatchEmbed").def(py::init<View, View, int64_t, int64_t>());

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
}

}  // namespace vitfast
