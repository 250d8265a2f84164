// Mask pruning by radix select. A block takes a chunk of one tensor, and a thread one mask word with its 32
// gradients. Three passes each count one digit of the keys, and so narrow every group's cut. A fourth clears
// what lies below the cut and counts each chunk's ties; only chunks with ties to clear are read again.
// Blocks meet only in integer sums, so their order cannot change the result.
#include <algorithm>

#include "cuda/launcher.cuh"
#include "gradient_mask.h"

namespace vitfast::cuda {
namespace {

constexpr int kThreads = 256, kChunkWords = 1024, kBins = 2048;

using Count = unsigned long long;  // what atomicAdd takes

// The tensors that share a quota form a group.
struct Chunk {
  PruneTensor part;
  int group, first_of_group;  // the latter is a chunk's index

  __device__ int words() const { return (part.count + kWordBits - 1) / kWordBits; }
};

// Clears the bits whose keys are below `key`, and the first `ties` of those equal to it.
struct Cut {
  uint32_t key;
  Count ties;
};

struct Totals {
  Count cleared, non_finite;
};

struct Digit {
  int shift, width;

  __device__ bool leads() const { return shift + width == 32; }
  __device__ uint32_t of(uint32_t key) const { return key >> shift & ((1u << width) - 1); }
  __device__ uint32_t above(uint32_t key) const { return leads() ? 0 : key >> (shift + width); }
};

__device__ uint32_t key_of(uint32_t item, Dtype dtype) {
  if (dtype == Dtype::float32) return item << 1;
  if (dtype == Dtype::bfloat16) return item << 17;
  // With its bits moved up, a float16 is a float32 that is 2^112 times too small, subnormal or not.
  const uint32_t size = item & 0x7FFF;
  return size >= 0x7C00 ? kFirstNonFiniteKey : __float_as_uint(__uint_as_float(size << 13) * 0x1p112f) << 1;
}

template <class Item, class Visit>
__device__ void visit_items(const PruneTensor& part, int word, Visit& visit) {
  struct alignas(16) Items {
    Item items[kWordBits];
  };
  const int first = word * kWordBits;
  const Item* grad = reinterpret_cast<const Item*>(part.grad);
  const uint32_t set = part.mask[word];
  if (grad && first + kWordBits <= part.count && reinterpret_cast<uintptr_t>(grad) % 16 == 0) {
    const Items all = *reinterpret_cast<const Items*>(grad + first);
#pragma unroll
    for (int bit = 0; bit < kWordBits; ++bit) {
      if (set >> bit & 1) visit(bit, key_of(all.items[bit], part.dtype));
    }
  } else {
    for (int bit = 0; bit < kWordBits && first + bit < part.count; ++bit) {
      if (set >> bit & 1) visit(bit, grad ? key_of(grad[first + bit], part.dtype) : 0);
    }
  }
}

// Calls `visit(bit, key)` for each set bit of a mask word.
template <class Visit>
__device__ void for_each_set(const PruneTensor& part, int word, Visit visit) {
  if (part.dtype == Dtype::float32) {
    visit_items<uint32_t>(part, word, visit);
  } else {
    visit_items<uint16_t>(part, word, visit);
  }
}

// Counts, by `digit`, the set elements whose higher digits are those of their group's cut.
__global__ void __launch_bounds__(kThreads)
    count_digits(const Chunk* chunks, const Cut* cuts, Digit digit, Count* histograms) {
  __shared__ uint32_t counts[kBins];
  const Chunk chunk = chunks[blockIdx.x];
  const uint32_t prefix = digit.above(cuts[chunk.group].key);
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) counts[bin] = 0;
  __syncthreads();
  for (int word = threadIdx.x; word < chunk.words(); word += kThreads) {
    for_each_set(chunk.part, word, [&](int, uint32_t key) {
      if (digit.above(key) == prefix) atomicAdd(&counts[digit.of(key)], 1u);
    });
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) {
    if (counts[bin]) atomicAdd(&histograms[int64_t{chunk.group} * kBins + bin], Count{counts[bin]});
  }
}

// A warp per group finds the digit in which its quota runs out. Each lane sums a run of bins for lane 0.
__global__ void __launch_bounds__(kWarp)
    narrow_cuts(const Count* histograms, Digit digit, Cut* cuts, Totals* totals) {
  constexpr int kRun = kBins / kWarp;
  __shared__ Count sums[kWarp];
  const Count* counts = histograms + int64_t{blockIdx.x} * kBins;
  Count sum = 0;
  for (int i = 0; i < kRun; ++i) sum += counts[threadIdx.x * kRun + i];
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;

  Cut cut = cuts[blockIdx.x];
  if (digit.leads()) {
    Count set = 0, non_finite = 0;
    for (int run = 0; run < kWarp; ++run) set += sums[run];
    for (int bin = digit.of(kFirstNonFiniteKey); bin < kBins; ++bin) non_finite += counts[bin];
    cut.ties = lesser(cut.ties, set);
    atomicAdd(&totals->cleared, cut.ties);
    atomicAdd(&totals->non_finite, non_finite);
  }
  uint32_t bin = 0;
  for (; bin + kRun < kBins && sums[bin / kRun] < cut.ties; bin += kRun) cut.ties -= sums[bin / kRun];
  for (; bin + 1 < kBins && counts[bin] < cut.ties; ++bin) cut.ties -= counts[bin];
  cut.key |= bin << digit.shift;
  cuts[blockIdx.x] = cut;
}

// `ties` starts as zeros, and stays so if the prune is refused.
__global__ void __launch_bounds__(kThreads)
    clear_below_cut(const Chunk* chunks, const Cut* cuts, const Totals* totals, uint32_t* ties,
                    int64_t* cleared) {
  const bool refused = totals->non_finite > 0;
  if (blockIdx.x == 0 && threadIdx.x == 0) *cleared = refused ? kNonFinite : int64_t(totals->cleared);
  if (refused) return;

  const Chunk chunk = chunks[blockIdx.x];
  const uint32_t cut = cuts[chunk.group].key;
  uint32_t tied = 0;
  for (int word = threadIdx.x; word < chunk.words(); word += kThreads) {
    uint32_t below = 0;
    for_each_set(chunk.part, word, [&](int bit, uint32_t key) {
      below |= uint32_t{key < cut} << bit;
      tied += key == cut;
    });
    chunk.part.mask[word] &= ~below;
  }
  if (tied) atomicAdd(&ties[blockIdx.x], tied);
}

// A chunk's share of the ties is what the chunks before it in its group leave. Few blocks have work, so
// four to a multiprocessor are enough; aiming for more makes ptxas spill.
__global__ void __launch_bounds__(kThreads, 4)
    clear_ties(const Chunk* chunks, const Cut* cuts, const uint32_t* ties) {
  __shared__ Count before;
  __shared__ uint32_t tied[kChunkWords];
  if (ties[blockIdx.x] == 0) return;
  const Chunk chunk = chunks[blockIdx.x];
  const Cut cut = cuts[chunk.group];

  if (threadIdx.x == 0) before = 0;
  __syncthreads();
  Count sum = 0;
  for (uint32_t other = chunk.first_of_group + threadIdx.x; other < blockIdx.x; other += kThreads) {
    sum += ties[other];
  }
  if (sum) atomicAdd(&before, sum);
  __syncthreads();
  if (before >= cut.ties) return;

  for (int word = threadIdx.x; word < chunk.words(); word += kThreads) {
    uint32_t bits = 0;
    for_each_set(chunk.part, word, [&](int bit, uint32_t key) { bits |= uint32_t{key == cut.key} << bit; });
    tied[word] = bits;
  }
  __syncthreads();
  Count share = cut.ties - before;
  if (share >= ties[blockIdx.x]) {
    for (int word = threadIdx.x; word < chunk.words(); word += kThreads) chunk.part.mask[word] &= ~tied[word];
  } else if (threadIdx.x == 0) {  // the one chunk of its group in which order matters
    for (int word = 0; word < chunk.words(); ++word) {
      uint32_t spared = tied[word];
      for (; spared && share; --share) spared &= spared - 1;
      if (spared != tied[word]) atomicAnd(&chunk.part.mask[word], ~(tied[word] ^ spared));
    }
  }
}

std::vector<Chunk> chunks_of(const Prune& problem) {
  constexpr int64_t kElements = kChunkWords * kWordBits;
  const bool one_group = problem.quotas.size() == 1;
  std::vector<Chunk> chunks;
  for (size_t i = 0; i < problem.tensors.size(); ++i) {
    const auto [grad, mask, count, dtype] = problem.tensors[i];
    const int group = one_group ? 0 : i, first = one_group ? 0 : chunks.size();
    for (int64_t begin = 0; begin < count; begin += kElements) {
      const PruneTensor part{grad ? grad + begin * item_size(dtype) : nullptr, mask + begin / kWordBits,
                             std::min(count - begin, kElements), dtype};
      chunks.push_back({part, group, first});
    }
  }
  return chunks;
}

}  // namespace

void prune(const Prune& problem, const Stream& stream) {
  const Launcher launcher(stream);
  const std::vector<Chunk> host_chunks = chunks_of(problem);
  const int64_t blocks = host_chunks.size(), groups = problem.quotas.size();
  if (blocks == 0) {
    launcher.fill(problem.cleared, 1, 0);
    return;
  }
  std::vector<Cut> host_cuts;
  for (const int64_t quota : problem.quotas) host_cuts.push_back({0, static_cast<Count>(quota)});

  const Chunk* chunks = launcher.upload(host_chunks);
  Cut* cuts = launcher.upload(host_cuts);
  Count* histograms = launcher.allocate<Count>(groups * kBins);
  Totals* totals = launcher.zeros<Totals>(1);
  uint32_t* ties = launcher.zeros<uint32_t>(blocks);
  for (const Digit digit : {Digit{21, 11}, Digit{10, 11}, Digit{0, 10}}) {
    launcher.fill(histograms, groups * kBins, 0);
    launcher.run(count_digits, blocks, kThreads, chunks, cuts, digit, histograms);
    launcher.run(narrow_cuts, groups, kWarp, histograms, digit, cuts, totals);
  }
  launcher.run(clear_below_cut, blocks, kThreads, chunks, cuts, totals, ties, problem.cleared);
  launcher.run(clear_ties, blocks, kThreads, chunks, cuts, ties);
}

}  // namespace vitfast::cuda
