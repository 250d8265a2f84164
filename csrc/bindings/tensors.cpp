// Gives torch's tensors to the kernels, as a View or a Flat.
#include <algorithm>

#include "bindings/tensor_caster.h"
#include "bindings/tensor_reader.h"

namespace vitfast {

View view_of(py::handle tensor) {
  const Described described = borrow(tensor);
  if (described.dims > View::kMaxDims) {
    throw py::value_error("a native kernel was given more than 4 dimensions");
  }
  View view{described.data, described.dtype(), described.dims};
  std::copy_n(described.size, view.dims, view.size);
  std::copy_n(described.stride, view.dims, view.stride);
  return view;
}

Flat flat_of(py::handle tensor) {
  const Described described = borrow(tensor);
  if (!described.is_contiguous()) throw py::value_error("a tensor must be contiguous");
  return {described.data, described.dtype(), described.extent()};
}

std::optional<Flat> plain_floats(py::handle tensor, std::span<const int64_t> shape, py::handle other) {
  Described it, beside;
  if (Py_TYPE(tensor.ptr()) != tensor_type || !it.read(tensor) || !beside.read(other)) {
    PyErr_Clear();
    return {};
  }
  const bool is_float = it.code == dlpack::kBfloat || (it.code == dlpack::kFloat && it.bits <= 32);
  if (!is_float || it.device_type != beside.device_type || it.device_index != beside.device_index) return {};
  if (!std::ranges::equal(std::span(it.size, it.dims), shape) || !it.is_contiguous()) return {};
  if (it.extent() && reinterpret_cast<intptr_t>(it.data) <= bytes_before(tensor, it)) return {};
  return Flat{it.data, it.dtype(), it.extent()};
}

void bind_tensors(py::module_& module) {
  const py::module_ torch = py::module_::import("torch");
  const auto type = [](py::object found) { return reinterpret_cast<PyTypeObject*>(found.release().ptr()); };
  tensor_type = type(torch.attr("Tensor"));
  parameter_type = type(torch.attr("nn").attr("Parameter"));
  dtype_type = type(torch.attr("dtype"));
  disable_torch_function = py::object(torch.attr("_C").attr("DisableTorchFunctionSubclass")).release().ptr();
  plain_parameters = py::set().release().ptr();
  module.attr("plain_parameters") = py::handle(plain_parameters);

  exchange = py::capsule(torch.attr("Tensor").attr("__dlpack_c_exchange_api__"));
  while (exchange && exchange->major_version != 1) exchange = exchange->previous;
  if (!exchange || !exchange->describe) throw py::import_error("this torch does not speak DLPack 1");
}

}  // namespace vitfast
