// Sums up a call's arguments as the key of a cache. vitfast/ops/_signatures.py says what each key holds.
// These are written against Python's own interface, since pybind11's dispatch would double their cost.
#include <cstdlib>
#include <string>

#include "bindings/tensor_reader.h"

namespace vitfast {
namespace {

struct Key {
  std::string bytes;

  Key() { bytes.reserve(1024); }

  bool put(const void* data, size_t count) {
    bytes.append(static_cast<const char*>(data), count);
    return true;
  }
  template <class T>
  bool put(T value) {
    return put(&value, sizeof value);
  }

  // All that Triton compiles in of an integer, and whether it is zero.
  bool put_class(int64_t n) {
    return put<char>((n == 0) | (n == 1) << 1 | (n % 16 == 0) << 2 | (n == static_cast<int32_t>(n)) << 3);
  }

  // Its device, dtype, alignment and number of dimensions.
  void put_type(const Described& it) {
    put(&it.device_type, offsetof(dlpack::Tensor, lanes) - offsetof(dlpack::Tensor, device_type));
    put<char>(reinterpret_cast<uintptr_t>(it.data) % 16);
  }

  PyObject* finished() const { return PyBytes_FromStringAndSize(bytes.data(), bytes.size()); }
};

template <bool kWithSizes>
class Signature : public Key {
 public:
  // False for a value that it cannot sum up.
  bool add(PyObject* value) {
    const PyTypeObject* type = Py_TYPE(value);
    if (type == tensor_type || type == parameter_type) return put('t') && add_tensor(value);
    if (value == Py_None || type == &PyBool_Type || type == dtype_type) return put('c') && put(value);
    if (type == &PyFloat_Type) return put('f') && put(PyFloat_AS_DOUBLE(value));
    if (type == &PyLong_Type) {
      const int64_t number = PyLong_AsLongLong(value);
      return put('i') && (kWithSizes ? put(number) : put_class(number)) && !PyErr_Occurred();
    }
    if (type == &PyUnicode_Type) {
      Py_ssize_t length;
      const char* text = PyUnicode_AsUTF8AndSize(value, &length);
      return text && put('s') && put(length) && put(text, length);
    }
    if (is_plain_subclass(value)) return put('t') && add_tensor(value);
    if (type != &PyList_Type && type != &PyTuple_Type) return false;
    put('[');
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) {
      PyObject* item = PySequence_Fast_GET_ITEM(value, i);
      if (PyList_Check(item) || PyTuple_Check(item) || !add(item)) return false;
    }
    return put(']');
  }

 private:
  bool add_tensor(py::handle tensor) {
    Described it;
    if (!it.read(tensor)) return false;
    put_type(it);
    if (kWithSizes) return add_layout(tensor, it);
    for (int i = 0; i < it.dims; ++i) put(it.size[i] == 1), put_class(it.stride[i]);
    return true;
  }

  // False for a tensor that a kernel cannot read as it lies.
  bool add_layout(py::handle tensor, const Described& it) {
    static const Name is_neg("is_neg"), requires_grad("requires_grad"), storage("untyped_storage"),
        nbytes("nbytes");
    const AsPlain plain(tensor);
    if (is_neg.call(tensor).ptr() == Py_True) return false;
    if (const int64_t extent = it.extent()) {
      const int64_t before = bytes_before(tensor, it);
      if (reinterpret_cast<intptr_t>(it.data) <= before) return false;
      if (before + extent * it.bits / 8 > nbytes.number(storage.call(tensor))) return false;
    }
    put(it.size, it.dims * sizeof(int64_t));
    put(it.stride, it.dims * sizeof(int64_t));
    return put(requires_grad.of(tensor).ptr() == Py_True);
  }
};

template <bool kWithSizes>
PyObject* signature(PyObject* const* values, Py_ssize_t count) {
  Signature<kWithSizes> signature;
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (signature.add(values[i])) continue;
    PyErr_Clear();
    Py_RETURN_NONE;
  }
  // Every choice depends on this too, and `os.environ` takes longer than all the rest.
  if (const char* forced = std::getenv("VITFAST_BACKEND")) signature.bytes += forced;
  return signature.finished();
}

// The arguments of a Triton kernel. Launches with equal keys and constants run the same compiled code.
struct LaunchKey : Key {
  enum Role : char { kConstant = 'c', kLength = 'n', kOther = 's' };  // a length is `do_not_specialize`

  py::list constants;

  // `value` with each tensor replaced by its address.
  py::object add(PyObject* value, char role) {
    const PyTypeObject* type = Py_TYPE(value);
    if (role == kConstant) {
      put('c'), constants.append(value);
    } else if (value == Py_None || type == &PyFloat_Type) {
      put(value == Py_None ? '0' : 'f');
    } else if (type == &PyLong_Type) {
      const int64_t number = py::handle(value).cast<int64_t>();
      put('i'), role == kLength ? put(number == static_cast<int32_t>(number)) : put_class(number);
    } else if (type == &PyTuple_Type) {
      py::tuple filled(PyTuple_GET_SIZE(value));
      put('(');
      for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(value); ++i) {
        PyTuple_SET_ITEM(filled.ptr(), i, add(PyTuple_GET_ITEM(value, i), kOther).release().ptr());
      }
      put(')');
      return filled;
    } else if (PyObject_TypeCheck(value, tensor_type)) {
      Described it;
      if (!it.read(value)) throw py::error_already_set();
      put('t'), put_type(it);
      return py::int_(reinterpret_cast<uintptr_t>(it.data));
    } else if (type == &PyBool_Type) {
      put('b'), put(value);
    } else {
      throw py::type_error(std::string("a kernel cannot be launched with a ") + type->tp_name);
    }
    return py::reinterpret_borrow<py::object>(value);
  }
};

// Takes bytes with each parameter's role, and a tuple of arguments. Returns the key and the raw arguments.
PyObject* launch_key(PyObject* const* values, Py_ssize_t count) {
  if (count != 2 || !PyBytes_Check(values[0]) || !PyTuple_Check(values[1]) ||
      PyBytes_GET_SIZE(values[0]) != PyTuple_GET_SIZE(values[1])) {
    throw py::type_error("a launch needs one argument for each parameter of its kernel");
  }
  const char* roles = PyBytes_AS_STRING(values[0]);
  LaunchKey key;
  py::tuple raw(PyTuple_GET_SIZE(values[1]));
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(raw.ptr()); ++i) {
    PyTuple_SET_ITEM(raw.ptr(), i, key.add(PyTuple_GET_ITEM(values[1], i), roles[i]).release().ptr());
  }
  key.constants.append(Name::checked(key.finished()));
  return PyTuple_Pack(2, Name::checked(PyList_AsTuple(key.constants.ptr())).ptr(), raw.ptr());
}

template <auto function>
PyMethodDef fast_call(const char* name) {
  const auto call = +[](PyObject*, PyObject* const* values, Py_ssize_t count) -> PyObject* {
    try {
      return function(values, count);
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const py::builtin_exception& error) {
      error.set_error();
    }
    return nullptr;
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)), METH_FASTCALL};
}

}  // namespace

void bind_signatures(py::module_& module) {
  static PyMethodDef functions[] = {fast_call<signature<true>>("signature"),
                                    fast_call<signature<false>>("variant"),
                                    fast_call<launch_key>("launch_key"),
                                    {}};
  if (PyModule_AddFunctions(module.ptr(), functions)) throw py::error_already_set();
}

}  // namespace vitfast
