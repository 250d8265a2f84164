// Rows of an operand lie kilobytes apart, where the processor's own prefetcher does not follow them.
#pragma once

#include <algorithm>

#include "cpu/vector/simd.h"
#include "view.h"

namespace vitfast::VITFAST_ISA {

// Rows of memory that will be read next. They are fetched `pace` cache lines at a time, in step with the
// arithmetic, which hides the wait for them.
class Lookahead {
 public:
  Lookahead() = default;
  // It ends after `turns` calls of `advance`. Sizes are in bytes.
  Lookahead(const void* first, int64_t rows, int64_t stride, int64_t row_bytes, int64_t turns)
      : row_(static_cast<const char*>(first)),
        stride_(stride),
        row_bytes_(row_bytes),
        lines_(rows * ceil_div(row_bytes, 64)),
        pace_(ceil_div(lines_, std::max<int64_t>(turns, 1))) {}

  VITFAST_INLINE void advance() {
    if (lines_ <= 0) return;
    lines_ -= pace_;
    to_l1_ ? fetch<3>() : fetch<2>();
  }

  // For a block that L1 has room for. Otherwise rows go to L2.
  void prefer_l1() { to_l1_ = prefetches_to_l1; }

 private:
  template <int kLocality>
  VITFAST_INLINE void fetch() {
    int64_t offset = offset_, left = pace_;
    do {
      __builtin_prefetch(row_ + offset, 0, kLocality);
      if ((offset += 64) >= row_bytes_) [[unlikely]] {
        offset = 0, row_ += stride_;
      }
    } while (--left);
    offset_ = offset;
  }

  bool to_l1_ = false;
  const char* row_ = nullptr;
  int64_t stride_ = 0, row_bytes_ = 0, lines_ = 0, pace_ = 0, offset_ = 0;
};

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
