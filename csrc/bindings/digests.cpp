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

// These two read no key, value or element, which after a model's weights have streamed through the caches
// would each be a miss.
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

}  // namespace

void bind_digests(py::module_& module) {
  module.def("digest_of_entries", digest_of_entries);
  module.def("digest_of_layouts", digest_of_layouts);
  module.def("digest_of_values", digest_of_values);
}

}  // namespace vitfast
