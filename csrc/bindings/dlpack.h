// The part of DLPack's C exchange interface that describes a tensor in place. torch implements it, so a
// tensor can be read in nanoseconds by an extension that is not linked to torch.
#pragma once

#include <Python.h>

#include <cstdint>

namespace vitfast::dlpack {

constexpr int32_t kCpu = 1;

enum TypeCode : uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kBfloat = 4, kBool = 6 };

struct Tensor {
  char* data;
  int32_t device_type, device_index;
  int32_t dims;
  TypeCode code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t *size, *stride;
  uint64_t byte_offset;
};

struct Exchange {
  uint32_t major_version, minor_version;
  const Exchange* previous;
  void *allocate, *export_owned, *import_owned;
  int (*describe)(PyObject* tensor, Tensor* out);  // not zero, with a Python error set, if it cannot
};

}  // namespace vitfast::dlpack
