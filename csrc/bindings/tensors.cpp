// Reads torch's tensors from Python objects: as a View or a Flat for a kernel, or as the key of a plan.
#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "bindings/dlpack.h"
#include "bindings/tensor_caster.h"

namespace py = pybind11;

namespace vitfast {
namespace {

// Filled at import and never released: they outlive this module.
const dlpack::Exchange* exchange;
PyTypeObject *tensor_type, *parameter_type, *dtype_type;
PyObject *plain_parameters, *disable_torch_function;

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

bool is_plain_subclass(const PyObject* value) {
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

int64_t bytes_before(py::handle tensor, const Described& described) {
  static const Name storage_offset("storage_offset");
  return storage_offset.number(tensor) * described.bits / 8;
}

Described borrow(py::handle tensor) {
  if (!PyObject_TypeCheck(tensor.ptr(), tensor_type)) throw py::type_error("a kernel was given no tensor");
  const AsPlain plain(tensor);
  Described described;
  if (!described.read(tensor)) throw py::error_already_set();
  if (described.extent() && reinterpret_cast<intptr_t>(described.data) <= bytes_before(tensor, described)) {
    throw py::value_error("a tensor's storage has been freed");
  }
  return described;
}

// All that a call's checks and launches can depend on, as bytes. Of a tensor, that is all but its values
// and its address, of which only two things count: the alignment, and which earlier tensor shares it.
class Signature {
 public:
  std::string bytes;

  // False for a value that it cannot sum up, or a tensor that a kernel cannot read as it lies.
  bool add(PyObject* value) {
    const PyTypeObject* type = Py_TYPE(value);
    if (type == tensor_type || type == parameter_type) return put('t') && add_tensor(value);
    if (value == Py_None || type == &PyBool_Type || type == dtype_type) return put('c') && put(value);
    if (type == &PyFloat_Type) return put('f') && put(PyFloat_AS_DOUBLE(value));
    if (type == &PyLong_Type) return put('i') && put(PyLong_AsLongLong(value)) && !PyErr_Occurred();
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
  std::vector<const char*> addresses;

  bool add_tensor(py::handle tensor) {
    static const Name is_neg("is_neg"), requires_grad("requires_grad"), storage("untyped_storage"),
        nbytes("nbytes");
    const AsPlain plain(tensor);
    Described it;
    if (!it.read(tensor) || is_neg.call(tensor).ptr() == Py_True) return false;
    if (const int64_t extent = it.extent()) {
      const int64_t before = bytes_before(tensor, it);
      if (reinterpret_cast<intptr_t>(it.data) <= before) return false;
      if (before + extent * it.bits / 8 > nbytes.number(storage.call(tensor))) return false;
    }
    put(&it.device_type, offsetof(dlpack::Tensor, lanes) - offsetof(dlpack::Tensor, device_type));
    put(it.size, it.dims * sizeof(int64_t));
    put(it.stride, it.dims * sizeof(int64_t));
    addresses.push_back(it.data);
    put<int32_t>(std::find(addresses.begin(), addresses.end(), it.data) - addresses.begin());
    put<char>(reinterpret_cast<uintptr_t>(it.data) % 16);
    return put(requires_grad.of(tensor).ptr() == Py_True);
  }

  bool put(const void* data, size_t count) {
    bytes.append(static_cast<const char*>(data), count);
    return true;
  }
  template <class T>
  bool put(T value) {
    return put(&value, sizeof value);
  }
};

// Written against Python's own interface, since pybind11's dispatch would double its cost.
PyObject* signature(PyObject*, PyObject* const* values, Py_ssize_t count) try {
  Signature signature;
  signature.bytes.reserve(1024);
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (signature.add(values[i])) continue;
    PyErr_Clear();
    Py_RETURN_NONE;
  }
  // A plan depends on this too, and `os.environ` takes longer than all the rest.
  if (const char* forced = std::getenv("VITFAST_BACKEND")) signature.bytes += forced;
  return PyBytes_FromStringAndSize(signature.bytes.data(), signature.bytes.size());
} catch (py::error_already_set& error) {
  error.restore();
  return nullptr;
}

struct Digest {
  uint64_t value = 0;

  template <class... Words>
  void add(Words... words) {
    ((value = std::rotl((value ^ (uint64_t)words) * 0x9E3779B97F4A7C15, 31)), ...);
  }
};

// These two are defined by vitfast/ops/_digests.py. They read no key, value or element, which after a
// model's weights have streamed through the caches would each be a miss.
uint64_t digest_of_entries(const py::list& tables) {
  Digest digest;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(tables.ptr()); ++i) {
    PyObject *table = PyList_GET_ITEM(tables.ptr(), i), *key, *value;
    if (!PyDict_Check(table)) throw py::type_error("a table must be a dict");
    if (PyDict_GET_SIZE(table) == 0) continue;
    digest.add(i + 1);
    for (Py_ssize_t at = 0; PyDict_Next(table, &at, &key, &value);) digest.add(key, value);
  }
  return digest.value;
}

uint64_t digest_of_layouts(const py::list& tensors) {
  Digest digest;
  for (const py::handle tensor : tensors) {
    if (!PyObject_TypeCheck(tensor.ptr(), tensor_type)) throw py::type_error("a weight is no tensor");
    Described it;
    if (it.read(tensor)) {
      digest.add(it.data, it.code, it.bits);
      for (int i = 0; i < it.dims; ++i) digest.add(it.size[i], it.stride[i]);
    } else {
      PyErr_Clear();
    }
  }
  return digest.value;
}

// Four chains, each of which folds 16 bytes at a time into its state with one wide multiplication.
uint64_t digest_of_bytes(const char* bytes, int64_t count) {
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
  constexpr int64_t kBlock = 64, kAhead = 2048;
  uint64_t chains[] = {kOdd * 3, kOdd * 5, kOdd * 7, kOdd * 11};
  const auto absorb = [&](const char* block) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      uint64_t words[2];
      std::memcpy(words, block + sizeof words * i, sizeof words);
      const __uint128_t product = __uint128_t{words[0] ^ kOdd} * (words[1] ^ chains[i]);
      chains[i] += static_cast<uint64_t>(product ^ product >> 64) + kOdd;
    }
  };
  int64_t done = 0;
  for (; done + kBlock <= count; done += kBlock) {
    __builtin_prefetch(bytes + done + kAhead);
    absorb(bytes + done);
  }
  char tail[kBlock] = {};
  std::copy(bytes + done, bytes + count, tail);
  absorb(tail);
  Digest digest;
  digest.add(count, chains[0], chains[1], chains[2], chains[3]);
  return digest.value;
}

uint64_t digest_of_values(py::handle tensor) {
  static const Name untyped_storage("untyped_storage"), nbytes("nbytes");
  const Described it = borrow(tensor);
  if (it.device_type != dlpack::kCpu) throw py::value_error("only a CPU tensor's values can be digested");
  const AsPlain plain(tensor);
  const py::object storage = untyped_storage.call(tensor);  // another thread may give the tensor a new one
  const int64_t count = it.extent() * it.bits / 8;
  if (count && bytes_before(tensor, it) + count > nbytes.number(storage)) {
    throw py::value_error("a tensor's storage has been shrunk");
  }
  const py::gil_scoped_release released;
  return digest_of_bytes(it.data, count);
}

// A copy of nested tuples, in which each list `[i]` has become the address of `tensors[i]`.
py::object with_addresses(py::handle form, const py::list& tensors) {
  if (PyList_CheckExact(form.ptr())) {
    const py::object tensor = tensors[py::reinterpret_borrow<py::list>(form)[0].cast<size_t>()];
    Described described;
    if (!PyObject_TypeCheck(tensor.ptr(), tensor_type)) throw py::type_error("a kernel was given no tensor");
    if (!described.read(tensor)) throw py::error_already_set();
    return py::int_(reinterpret_cast<uintptr_t>(described.data));
  }
  if (!PyTuple_CheckExact(form.ptr())) return py::reinterpret_borrow<py::object>(form);
  const Py_ssize_t count = PyTuple_GET_SIZE(form.ptr());
  py::tuple filled(count);
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyTuple_SET_ITEM(filled.ptr(), i,
                     with_addresses(PyTuple_GET_ITEM(form.ptr(), i), tensors).release().ptr());
  }
  return filled;
}

}  // namespace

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

  module.def("digest_of_entries", digest_of_entries);
  module.def("digest_of_layouts", digest_of_layouts);
  module.def("digest_of_values", digest_of_values);
  module.def("with_addresses", with_addresses);
  static PyMethodDef functions[] = {
      {"signature", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(signature)), METH_FASTCALL}, {}};
  if (PyModule_AddFunctions(module.ptr(), functions)) throw py::error_already_set();
}

}  // namespace vitfast
