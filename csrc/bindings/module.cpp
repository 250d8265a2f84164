#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "bindings/tensor_caster.h"
#include "isa.h"
#include "stream.h"

namespace py = pybind11;

namespace vitfast {

void bind_encoder_ops(py::module_& module);
void bind_gradient_mask(py::module_& module);
void bind_nms(py::module_& module);

namespace {

// Both lists are in the order of their enums.
constexpr const char* kDtypeNames[] = {"float32", "bfloat16", "float16", "bool", "uint8", "int32", "int64"};
constexpr const char* kIsaNames[] = {"plain", "avx2", "avx512", "avx512_bf16"};

// Filled at import and never released: torch's dtype objects outlive this module.
py::handle torch_dtypes[std::size(kDtypeNames)];

// Looking an attribute up by an interned name is several times faster than by a C string.
struct Name {
  const py::handle text;

  explicit Name(const char* name) : text(PyUnicode_InternFromString(name)) {}

  py::object of(py::handle object) const { return checked(PyObject_GetAttr(object.ptr(), text.ptr())); }
  py::object call(py::handle object) const {
    return checked(PyObject_CallMethodNoArgs(object.ptr(), text.ptr()));
  }

  static py::object checked(PyObject* result) {
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }
};

Dtype dtype_of(py::handle tensor) {
  static const Name name("dtype");
  const py::object dtype = name.of(tensor);
  for (size_t i = 0; i < std::size(torch_dtypes); ++i) {
    if (dtype.is(torch_dtypes[i])) return static_cast<Dtype>(i);
  }
  throw py::type_error("no native kernel takes " + std::string(py::str(dtype)));
}

// The address of a tensor that reaches over `extent` elements of its storage.
char* data_of(py::handle tensor, Dtype dtype, int64_t extent) {
  static const Name data_ptr("data_ptr"), offset("storage_offset"), storage("untyped_storage"),
      nbytes("nbytes");
  char* data = reinterpret_cast<char*>(data_ptr.call(tensor).cast<uintptr_t>());
  if (extent == 0) return data;
  const int64_t end = (offset.call(tensor).cast<int64_t>() + extent) * item_size(dtype);
  if (!data || end > nbytes.call(storage.call(tensor)).cast<int64_t>()) {
    throw py::value_error("a tensor's storage has been freed or shrunk");
  }
  return data;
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
  static const Name shape("shape"), stride("stride");
  const py::tuple sizes = shape.of(tensor), strides = stride.call(tensor);
  if (sizes.size() > View::kMaxDims) {
    throw py::value_error("a native kernel was given more than 4 dimensions");
  }
  View view{nullptr, dtype_of(tensor), static_cast<int>(sizes.size())};
  int64_t extent = 1;
  bool empty = false;
  for (int i = 0; i < view.dims; ++i) {
    view.size[i] = sizes[i].cast<int64_t>();
    view.stride[i] = strides[i].cast<int64_t>();
    extent += (view.size[i] - 1) * view.stride[i];
    empty |= view.size[i] == 0;
  }
  view.data = data_of(tensor, view.dtype, empty ? 0 : extent);
  return view;
}

Flat flat_of(py::handle tensor) {
  static const Name is_contiguous("is_contiguous"), numel("numel");
  if (!is_contiguous.call(tensor).cast<bool>()) throw py::value_error("a tensor must be contiguous");
  const Dtype dtype = dtype_of(tensor);
  const int64_t count = numel.call(tensor).cast<int64_t>();
  return {data_of(tensor, dtype, count), dtype, count};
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

  py::class_<cuda::Stream>(module, "Stream")
      .def(py::init<int, uintptr_t, decltype(cuda::Stream::allocate)>());
#ifdef VITFAST_CUDA_ARCHITECTURES
  module.attr("cuda_architectures") = py::tuple(py::str(VITFAST_CUDA_ARCHITECTURES).attr("split")());
  module.def("cuda_driver_problem", cuda::driver_problem);
#else
  module.attr("cuda_architectures") = py::tuple();
#endif

  bind_encoder_ops(module);
  bind_gradient_mask(module);
  bind_nms(module);
}
