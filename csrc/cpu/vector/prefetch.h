// Rows of a head lie kilobytes apart, where the processor's own prefetcher does not follow them.
#pragma once

#include "cpu/vector/simd.h"
#include "view.h"

namespace vitfast::VITFAST_ISA {

// A list of rows that will soon be touched. Products call `advance` between register
// tiles, so the wait for memory hides behind their arithmetic.
class Prefetcher {
 public:
  void clear() { runs_ = 0; }

  // `count` rows along the tensor's second-to-last dimension. The run added last is fetched first.
  void add(const View& tensor, Span first, int64_t count) {
    if (first.stride != 1 || count == 0 || runs_ == kMostRuns) return;
    const int64_t item = item_size(tensor.dtype);
    pending_[runs_++] = {first.data, tensor.stride[tensor.dims - 2] * item,
                         tensor.size[tensor.dims - 1] * item, count};
  }

  VITFAST_INLINE void advance(int rows) {
    for (; rows > 0 && runs_ > 0; --rows) {
      Run& run = pending_[runs_ - 1];
      for (int64_t byte = 0; byte < run.bytes; byte += 64) __builtin_prefetch(run.row + byte, 0, 2);
      run.row += run.stride;
      runs_ -= --run.count == 0;
    }
  }

 private:
  struct Run {
    const char* row;
    int64_t stride, bytes, count;
  };
  static constexpr int kMostRuns = 8;
  Run pending_[kMostRuns];
  int runs_ = 0;
};

}  // namespace vitfast::VITFAST_ISA
