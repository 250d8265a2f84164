// A call of the engine, as __init__.py writes it down: a number is a double, and a tensor is its layout and
// then its bytes.
#pragma once

#include <fstream>
#include <memory>

#include "cpu/engine/checks.h"
#include "cpu/engine/fields.h"

namespace vitfast::engine {

class Recording {
 public:
  explicit Recording(const char* path) : file_(path, std::ios::binary) {
    file_.exceptions(std::ios::failbit);
    active_features = number();
    program = Fields<Recording>{*this}.operator Program();
    batch = checked_batch(program, Fields<Recording>{*this});
  }

  Program program;
  Batch batch;

  double number() {
    double value;
    file_.read(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  View view() {
    View tensor;
    if ((tensor.dims = number()) < 0) return tensor;
    tensor.dtype = static_cast<Dtype>(static_cast<int>(number()));
    for (int i = 0; i < tensor.dims; ++i) tensor.size[i] = number(), tensor.stride[i] = number();
    const int64_t bytes = number();
    tensor.data = memory_.emplace_back(new char[bytes]).get();
    file_.read(tensor.data, bytes);
    return tensor;
  }

  Flat flat() {
    const View tensor = view();
    return tensor ? Flat{tensor.data, tensor.dtype, tensor.size[0]} : Flat{};
  }

 private:
  std::ifstream file_;
  std::vector<std::unique_ptr<char[]>> memory_;
};

}  // namespace vitfast::engine
