#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "bindings/tensor_caster.h"
#include "stream.h"

namespace py = pybind11;

namespace vitfast {

void bind_add_layer_norm(py::module_& module);
void bind_attention(py::module_& module);
void bind_gradient_mask(py::module_& module);
void bind_linear(py::module_& module);
void bind_nms(py::module_& module);
void bind_patch_embed(py::module_& module);
void bind_processor(py::module_& module);
void bind_program(py::module_& module);
void bind_tensors(py::module_& module);
void bind_digests(py::module_& module);
void bind_signatures(py::module_& module);

}  // namespace vitfast

PYBIND11_MODULE(_C, module) {
  using namespace vitfast;
  bind_tensors(module);
  bind_digests(module);
  bind_signatures(module);
  bind_processor(module);

  module.attr("compiler") = __VERSION__;

  py::class_<cuda::Stream>(module, "Stream")
      .def(py::init<int, uintptr_t, decltype(cuda::Stream::allocate)>());
#ifdef VITFAST_CUDA_ARCHITECTURES
  module.attr("cuda_architectures") = py::tuple(py::str(VITFAST_CUDA_ARCHITECTURES).attr("split")());
  module.def("cuda_driver_problem", cuda::driver_problem);
#else
  module.attr("cuda_architectures") = py::tuple();
#endif

  bind_add_layer_norm(module);
  bind_attention(module);
  bind_gradient_mask(module);
  bind_linear(module);
  bind_nms(module);
  bind_patch_embed(module);
  bind_program(module);
}
