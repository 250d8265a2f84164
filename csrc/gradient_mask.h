// The gradient mask's problems, as the CPU and CUDA kernels receive them. All tensors are contiguous, and a
// null gradient counts as zeros. A packed mask has element i in bit i % 32 of word i / 32, and its last word
// is padded with zeros.
#pragma once

#include <vector>

#include "isa.h"
#include "stream.h"
#include "view.h"

namespace vitfast {

constexpr int kWordBits = 32;

enum class MaskFormat { bytes, packed };

// out = mask ? text : image. `out` may be `text`.
struct MergeTensor {
  char* out;
  const char *text, *image;
  const void* mask;
  int64_t count;
  Dtype dtype;
};

struct PruneTensor {
  const char* grad;
  uint32_t* mask;
  int64_t count;
  Dtype dtype;
};

// Elements rank by a key: their float32 bits shifted left once, which drops the sign.
constexpr uint32_t kFirstNonFiniteKey = 0xFF000000;

// What a prune reports in place of the number of bits that it cleared.
constexpr int64_t kNonFinite = -1;

struct Prune {
  std::vector<PruneTensor> tensors;
  std::vector<int64_t> quotas;  // bits to clear: one for all tensors together, or one for each
  int64_t* cleared;
};

template <Isa>
void merge(const std::vector<MergeTensor>& tensors, MaskFormat format, int threads);
template <Isa>
void prune(const Prune& problem, int threads);

namespace cuda {
void merge(const std::vector<MergeTensor>& tensors, MaskFormat format, const Stream& stream);
void prune(const Prune& problem, const Stream& stream);
}  // namespace cuda

}  // namespace vitfast
