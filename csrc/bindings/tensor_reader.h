// Reads a torch tensor's layout from its Python object.
#pragma once

#include <pybind11/pybind11.h>

#include "bindings/dlpack.h"
#include "view.h"

namespace py = pybind11;

namespace vitfast {

// Filled at import and never released: they outlive this module.
inline const dlpack::Exchange* exchange;
inline PyTypeObject *tensor_type, *parameter_type, *dtype_type;
inline PyObject *plain_parameters, *disable_torch_function;

// Looking an attribute up by an interned name is several times faster than by a C string.
struct Name {
  const py::handle text;

  explicit Name(const char* name) : text(PyUnicode_InternFromString(name)) {}

  py::object of(py::handle object) const { return checked(PyObject_GetAttr(object.ptr(), text.ptr())); }
  py::object call(py::handle object) const {
    return checked(PyObject_CallMethodNoArgs(object.ptr(), text.ptr()));
  }
  int64_t number(py::handle object) const { return PyLong_AsLongLong(call(object).ptr()); }

  static py::object checked(PyObject* result) {
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }
};

inline bool is_plain_subclass(const PyObject* value) {
  return PySet_Contains(plain_parameters, reinterpret_cast<PyObject*>(value->ob_type)) == 1;
}

// While it lives, a registered subclass of Parameter is read without its `__torch_function__`.
class AsPlain {
 public:
  explicit AsPlain(py::handle tensor) {
    const PyTypeObject* type = Py_TYPE(tensor.ptr());
    if (type == tensor_type || type == parameter_type || !is_plain_subclass(tensor.ptr())) return;
    static const Name enter("__enter__");
    enter.call(guard_ = Name::checked(PyObject_CallNoArgs(disable_torch_function)));
  }
  ~AsPlain() {
    if (!guard_) return;
    static const Name exit("__exit__");
    const py::error_scope pending;
    exit.call(guard_);
  }

 private:
  py::object guard_;
};

struct Described : dlpack::Tensor {
  // False for what is not plain memory: a sparse, nested or meta tensor, or one that a transform wraps.
  bool read(py::handle tensor) {
    if (exchange->describe(tensor.ptr(), this)) return false;
    data += byte_offset;
    return true;
  }

  // The elements from its first to its last.
  int64_t extent() const {
    int64_t extent = 1;
    for (int i = 0; i < dims; ++i) {
      if (size[i] == 0) return 0;
      extent += (size[i] - 1) * stride[i];
    }
    return extent;
  }

  bool is_contiguous() const {
    for (int64_t i = dims - 1, step = 1; i >= 0; step *= size[i--]) {
      if (size[i] > 1 && stride[i] != step) return extent() == 0;
    }
    return true;
  }

  Dtype dtype() const {
    if (code == dlpack::kFloat && bits <= 32) return bits == 32 ? Dtype::float32 : Dtype::float16;
    if (code == dlpack::kInt && bits >= 32) return bits == 32 ? Dtype::int32 : Dtype::int64;
    if (code == dlpack::kBfloat) return Dtype::bfloat16;
    if (code == dlpack::kBool) return Dtype::boolean;
    if (code == dlpack::kUnsigned && bits == 8) return Dtype::uint8;
    throw py::type_error("no native kernel takes a tensor of this dtype");
  }
};

inline int64_t bytes_before(py::handle tensor, const Described& described) {
  static const Name storage_offset("storage_offset");
  return storage_offset.number(tensor) * described.bits / 8;
}

inline Described borrow(py::handle tensor) {
  if (!PyObject_TypeCheck(tensor.ptr(), tensor_type)) throw py::type_error("a kernel was given no tensor");
  const AsPlain plain(tensor);
  Described described;
  if (!described.read(tensor)) throw py::error_already_set();
  if (described.extent() && reinterpret_cast<intptr_t>(described.data) <= bytes_before(tensor, described)) {
    throw py::value_error("a tensor's storage has been freed");
  }
  return described;
}

}  // namespace vitfast
