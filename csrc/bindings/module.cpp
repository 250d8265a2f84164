#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "bindings/tensor_caster.h"
#include "isa.h"

namespace py = pybind11;

namespace vitfast {

void bind_encoder_ops(py::module_& module);

namespace {

// Both lists are in the order of their enums.
constexpr const char* kDtypeNames[] = {"float32", "bfloat16", "float16", "bool", "uint8", "int32", "int64"};
constexpr const char* kIsaNames[] = {"plain", "avx2", "avx512", "avx512_bf16"};

// Filled at import and never released: torch's dtype objects outlive this module.
py::handle torch_dtypes[std::size(kDtypeNames)];

Dtype dtype_of(py::handle tensor) {
  const py::object dtype = tensor.attr("dtype");
  for (size_t i = 0; i < std::size(torch_dtypes); ++i) {
    if (dtype.is(torch_dtypes[i])) return static_cast<Dtype>(i);
  }
  throw py::type_error("no native kernel takes " + std::string(py::str(dtype)));
}

bool fits_storage(const View& view, py::handle tensor) {
  int64_t end = tensor.attr("storage_offset")().cast<int64_t>() + 1;
  for (int i = 0; i < view.dims; ++i) {
    if (view.size[i] == 0) return true;
    end += (view.size[i] - 1) * view.stride[i];
  }
  return end * item_size(view.dtype) <= tensor.attr("untyped_storage")().attr("nbytes")().cast<int64_t>();
}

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

View view_of(py::handle tensor) {
  const py::tuple sizes = tensor.attr("shape"), strides = tensor.attr("stride")();
  if (sizes.size() > View::kMaxDims)
    throw py::value_error("a native kernel was given more than 4 dimensions");
  View view{reinterpret_cast<char*>(tensor.attr("data_ptr")().cast<uintptr_t>()), dtype_of(tensor),
            static_cast<int>(sizes.size())};
  for (int i = 0; i < view.dims; ++i) {
    view.size[i] = sizes[i].cast<int64_t>();
    view.stride[i] = strides[i].cast<int64_t>();
  }
  if (!fits_storage(view, tensor)) throw py::value_error("a tensor's storage has been freed or shrunk");
  return view;
}

}  // namespace vitfast

PYBIND11_MODULE(_C, module) {
  using namespace vitfast;
  const py::module_ torch = py::module_::import("torch");
  for (size_t i = 0; i < std::size(kDtypeNames); ++i) {
    torch_dtypes[i] = py::object(torch.attr(kDtypeNames[i])).release();
  }
  active_isa = widest_isa();

  module.attr("compiler") = __VERSION__;
  module.def("instruction_sets", instruction_sets);
  module.def("instruction_set", [] { return kIsaNames[static_cast<int>(active_isa)]; });
  module.def("use_instruction_set", use_instruction_set);
  bind_encoder_ops(module);
}
