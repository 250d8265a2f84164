// Numbers that change when tables or tensors do. vitfast/ops/_digests.py defines them.
#include <algorithm>
#include <bit>
#include <cstring>

#include "bindings/tensor_reader.h"

namespace vitfast {
namespace {

struct Digest {
  uint64_t value = 0;

  template <class... Words>
  void add(Words... words) {
    ((value = std::rotl((value ^ (uint64_t)words) * 0x9E3779B97F4A7C15, 31)), ...);
  }
};

// Once a model's weights have streamed through the caches, each object is a miss, and so is what it points
// to. Fetching both early lets the misses overlap. A wrong `pointer` into an object costs only time.
void fetch_ahead(const py::list& objects, Py_ssize_t index, size_t pointer) {
  constexpr Py_ssize_t kAhead = 8;
  const auto at = [&](Py_ssize_t i) {
    return PyList_GET_ITEM(objects.ptr(), std::min(i, PyList_GET_SIZE(objects.ptr()) - 1));
  };
  const char* far = reinterpret_cast<char*>(at(index + 2 * kAhead));
  __builtin_prefetch(far), __builtin_prefetch(far + pointer);
  PyObject* near = at(index + kAhead);
  if (Py_TYPE(near)->tp_basicsize < static_cast<Py_ssize_t>(pointer + sizeof(char*))) return;
  const char* inside;
  std::memcpy(&inside, reinterpret_cast<char*>(near) + pointer, sizeof inside);
  for (int line = 0; line < 3; ++line) __builtin_prefetch(inside + 64 * line);
}

// These three read no key, value or element.
uint64_t digest_of_entries(const py::list& tables) {
  Digest digest;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(tables.ptr()); ++i) {
    fetch_ahead(tables, i, offsetof(PyDictObject, ma_keys));
    PyObject *table = PyList_GET_ITEM(tables.ptr(), i), *key, *value;
    if (!PyDict_Check(table)) throw py::type_error("a table must be a dict");
    if (PyDict_GET_SIZE(table) == 0) continue;
    digest.add(i + 1);
    for (Py_ssize_t at = 0; PyDict_Next(table, &at, &key, &value);) digest.add(key, value);
  }
  return digest.value;
}

// Until Python 3.13, each write gives a dict a version above all others.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
uint64_t digest_of_versions(const py::list& tables) {
#if PY_VERSION_HEX < 0x030D0000
  uint64_t sum = 0;
  for (const py::handle table : tables) {
    if (!PyDict_Check(table.ptr())) throw py::type_error("a table must be a dict");
    sum += reinterpret_cast<PyDictObject*>(table.ptr())->ma_version_tag;
  }
  return sum;
#else
  return digest_of_entries(tables);
#endif
}
#pragma GCC diagnostic pop

uint64_t digest_of_layouts(const py::list& tensors) {
  Digest digest;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(tensors.ptr()); ++i) {
    fetch_ahead(tensors, i, sizeof(PyObject));
    const py::handle tensor = PyList_GET_ITEM(tensors.ptr(), i);
    if (!PyObject_TypeCheck(tensor.ptr(), tensor_type)) throw py::type_error("a weight is no tensor");
    Described it;
    if (it.read(tensor)) {
      digest.add(it.data, it.code, it.bits);
      for (int dim = 0; dim < it.dims; ++dim) digest.add(it.size[dim], it.stride[dim]);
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

}  // namespace

void bind_digests(py::module_& module) {
  module.def("digest_of_entries", digest_of_entries);
  module.def("digest_of_versions", digest_of_versions);
  module.def("digest_of_layouts", digest_of_layouts);
  module.def("digest_of_values", digest_of_values);
}

}  // namespace vitfast
