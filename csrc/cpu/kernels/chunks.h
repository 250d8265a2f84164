// Cuts a list of flat tensors into tasks of even size, however uneven the tensors are.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace vitfast {

template <class Tensor>
struct Chunk {
  const Tensor* tensor;
  int64_t begin, end;
};

template <class Tensor>
std::vector<Chunk<Tensor>> chunks_of(std::span<const Tensor> tensors) {
  constexpr int64_t kElements = 1 << 16;
  std::vector<Chunk<Tensor>> chunks;
  for (const Tensor& tensor : tensors) {
    for (int64_t begin = 0; begin < tensor.count; begin += kElements) {
      chunks.push_back({&tensor, begin, std::min(begin + kElements, tensor.count)});
    }
  }
  return chunks;
}

}  // namespace vitfast
