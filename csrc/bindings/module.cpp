#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "bindings/tensor_caster.h"
#include "isa.h"
#include "stream.h"

namespace py = pybind11;

namespace vitfast {

void bind_add_layer_norm(py::module_& module);
void bind_attention(py::module_& module);
void bind_gradient_mask(py::module_& module);
void bind_linear(py::module_& module);
void bind_nms(py::module_& module);
void bind_patch_embed(py::module_& module);
void bind_program(py::module_& module);
void bind_tensors(py::module_& module);
void bind_digests(py::module_& module);
void bind_signatures(py::module_& module);

namespace {

// In the order of the enum.
constexpr const char* kIsaNames[] = {"plain", "avx2", "avx512", "avx512_bf16"};

Isa widest_isa() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) {
    return Isa::plain;
  }
#ifndef VITFAST_EMULATED
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return Isa::avx2;
  }
  if (!__builtin_cpu_supports("avx512bf16")) return Isa::avx512;
#endif
  return Isa::avx512_bf16;
#else
  return Isa::plain;
#endif
}

std::vector<std::string> instruction_sets() {
  return {kIsaNames, kIsaNames + static_cast<int>(widest_isa()) + 1};
}

void use_instruction_set(const std::string& name) {
  const auto names = instruction_sets();
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw py::value_error("this processor has no instruction set '" + name + "'");
  active_isa = static_cast<Isa>(found - names.begin());
}

}  // namespace

}  // namespace vitfast

PYBIND11_MODULE(_C, module) {
  using namespace vitfast;
  bind_tensors(module);
  bind_digests(module);
  bind_signatures(module);
  active_isa = widest_isa();

  module.attr("compiler") = __VERSION__;
  module.def("instruction_sets", instruction_sets);
  module.def("instruction_set", [] { return kIsaNames[static_cast<int>(active_isa)]; });
  module.def("use_instruction_set", use_instruction_set);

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
