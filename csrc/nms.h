// Non-maximum suppression as the CPU and CUDA kernels receive it, and the arithmetic that both must share.
#pragma once

#include <cstring>

#include "isa.h"
#include "stream.h"
#include "view.h"

namespace vitfast {

// A box suppresses a later one if their float32 IoU is above `limit`. Sides are x2 - x1 + `margin`.
struct OverlapRule {
  float limit, margin;
};

// P independent problems of N boxes each. Inputs have any strides; boxes and scores are float32.
struct Nms {
  View boxes;    // (P,N,4). A first stride of zero means that all problems have the same overlaps.
  View scores;   // (P,N)
  View valid;    // bool (P,N), optional: a box that is not valid is left out
  View classes;  // int64 (P,N), optional: boxes of different classes never meet
  OverlapRule rule;

  // The result is one of these two.
  View indices, counts;  // contiguous int64 (P,quota), padded with -1, and (P)
  View survived;         // bool (P,N), dense in either order

  int64_t problems() const { return scores.size[0]; }
  int64_t length() const { return scores.size[1]; }
  int64_t quota() const { return indices ? indices.size[1] : length(); }
  bool shares_boxes() const { return problems() > 1 && boxes.stride[0] == 0 && survived && !classes; }
};

template <class T>
VITFAST_ANYWHERE T& at(const View& view, int64_t i, int64_t j, int64_t k = 0) {
  return reinterpret_cast<T*>(view.data)[i * view.stride[0] + j * view.stride[1] + k * view.stride[2]];
}

struct Box {
  float x1, y1, x2, y2, area;
};

VITFAST_ANYWHERE Box box_at(const View& boxes, int64_t problem, int64_t index, float margin) {
  const float x1 = at<float>(boxes, problem, index, 0), y1 = at<float>(boxes, problem, index, 1),
              x2 = at<float>(boxes, problem, index, 2), y2 = at<float>(boxes, problem, index, 3);
  return {x1, y1, x2, y2, (x2 - x1 + margin) * (y2 - y1 + margin)};
}

// A box's place in line: a key for its score above its index. NaN comes first, then falling scores.
using Rank = uint64_t;

VITFAST_ANYWHERE Rank rank_of(float score, uint32_t index) {
  uint32_t bits;
  memcpy(&bits, &score, sizeof bits);
  const uint32_t size = bits & 0x7FFFFFFF;  // -0 ties with 0
  const uint32_t key = size > 0x7F800000 ? 0 : bits >> 31 ? 0x80000000 + size : 0x80000000 - size;
  return Rank{key} << 32 | index;
}

VITFAST_ANYWHERE uint32_t index_of(Rank rank) { return static_cast<uint32_t>(rank); }

template <Isa>
void nms(const Nms& problem, int threads);

namespace cuda {
void nms(const Nms& problem, const Stream& stream);
}

}  // namespace vitfast
