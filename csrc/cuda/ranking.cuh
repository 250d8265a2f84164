// Sorts each problem's boxes by score, a thread per box. No two ranks are equal, so a box's place is the
// number of smaller ranks: counted in shared memory within a tile, then by binary search across sorted runs.
#pragma once

#include <utility>

#include "cuda/launcher.cuh"
#include "nms.h"

namespace vitfast::cuda {

// Boxes that are not valid rank from here up, behind every score.
constexpr Rank kFirstInvalid = Rank{0xFFFFFFFF} << 32;

namespace ranking {

constexpr int kThreads = 256, kTile = 2048, kRunsPerMerge = 8;

static __global__ void __launch_bounds__(kThreads)
    sort_tiles(const __grid_constant__ Nms nms, int64_t length, int blocks_each, Rank* sorted) {
  __shared__ Rank tile[kTile];
  const int64_t problem = blockIdx.x / blocks_each, own = blockIdx.x % blocks_each * kThreads + threadIdx.x;
  const int64_t first = own - own % kTile;  // the same for the whole block
  const int size = lesser<int64_t>(length - first, kTile);
  for (int i = threadIdx.x; i < size; i += kThreads) {
    const uint32_t index = first + i;
    const bool valid = !nms.valid.data || at<uint8_t>(nms.valid, problem, index);
    tile[i] = valid ? rank_of(at<float>(nms.scores, problem, index), index) : kFirstInvalid | index;
  }
  __syncthreads();
  if (own >= length) return;

  const Rank rank = tile[own - first];
  int place = 0;
  for (int i = 0; i < size; ++i) place += tile[i] < rank;
  sorted[problem * length + first + place] = rank;
}

static __global__ void __launch_bounds__(kThreads)
    merge_runs(const Rank* runs, int64_t length, int blocks_each, int64_t run, Rank* merged) {
  const int64_t problem = blockIdx.x / blocks_each, own = blockIdx.x % blocks_each * kThreads + threadIdx.x;
  if (own >= length) return;
  runs += problem * length;
  const Rank rank = runs[own];
  const int64_t first = own - own % (run * kRunsPerMerge), end = lesser(first + run * kRunsPerMerge, length);
  int64_t place = first;
  for (int64_t start = first; start < end; start += run) {
    int64_t low = start, high = lesser(start + run, end);
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (runs[middle] < rank) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    place += low - start;
  }
  merged[problem * length + place] = rank;
}

}  // namespace ranking

// (P,N): each problem's ranks, rising.
inline const Rank* sorted_ranks(const Nms& nms, const Launcher& launcher) {
  using namespace ranking;
  const int64_t length = nms.length(), total = nms.problems() * length;
  const int blocks_each = ceil_div(length, kThreads);
  const int64_t blocks = nms.problems() * blocks_each;
  Rank* ranks = launcher.allocate<Rank>(total);
  Rank* spare = length > kTile ? launcher.allocate<Rank>(total) : nullptr;
  launcher.run(sort_tiles, blocks, kThreads, nms, length, blocks_each, ranks);
  for (int64_t run = kTile; run < length; run *= kRunsPerMerge) {
    launcher.run(merge_runs, blocks, kThreads, ranks, length, blocks_each, run, spare);
    std::swap(ranks, spare);
  }
  return ranks;
}

}  // namespace vitfast::cuda
