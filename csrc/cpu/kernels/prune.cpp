// Mask pruning by radix select. Each pass counts one digit of the keys that share the digits found so far,
// so two passes over the gradients give the exact cut. A third clears what lies below it and counts each
// chunk's ties; only chunks that hold ties are read again. Counts are integers, so threads cannot change
// them.
#include <bit>
#include <numeric>
#include <optional>

#include "cpu/kernels/chunks.h"
#include "cpu/engine/parallel.h"
#include "cpu/vector/simd.h"
#include "gradient_mask.h"

namespace vitfast::VITFAST_ISA {
namespace {

using Chunks = std::vector<Chunk<PruneTensor>>;

// The keys of the elements under one mask word.
struct Keys {
  Words vectors[kWordBits / kLanes];

  VITFAST_INLINE Keys(const char* from, Dtype dtype) {
    for (int i = 0; i < kWordBits / kLanes; ++i) {
      const Floats value = dtype == Dtype::float32    ? load(from + i * sizeof(Floats))
                           : dtype == Dtype::bfloat16 ? from_bf16(load<Halves>(from + i * sizeof(Halves)))
                                                      : from_fp16(load<Halves>(from + i * sizeof(Halves)));
      vectors[i] = (Words)value << 1;
    }
  }

  VITFAST_INLINE uint32_t operator[](int bit) const {
    return reinterpret_cast<const uint32_t*>(vectors)[bit];
  }

  template <class Condition>
  VITFAST_INLINE uint32_t where(Condition condition) const {
    uint32_t bits = 0;
    for (int i = 0; i < kWordBits / kLanes; ++i) bits |= lane_bits(condition(vectors[i])) << i * kLanes;
    return bits;
  }
};

// Calls `visit(word, keys)` for each mask word of a chunk, in order.
template <class Visit>
VITFAST_INLINE void for_each_word(const Chunk<PruneTensor>& chunk, Visit visit) {
  const PruneTensor tensor = *chunk.tensor;
  const int64_t size = item_size(tensor.dtype);
  char padded[kWordBits * sizeof(float)] = {};
  for (int64_t i = chunk.begin, end = chunk.end; i < end; i += kWordBits) {
    const char* from = tensor.grad ? tensor.grad + i * size : padded;
    if (tensor.grad && end - i < kWordBits) {
      std::memcpy(padded, from, (end - i) * size);
      from = padded;
    }
    visit(tensor.mask[i / kWordBits], Keys(from, tensor.dtype));
  }
}

// Counts the set elements by the digit of `width` bits at `shift`, where the higher bits are `prefix`'s.
std::vector<int64_t> count_digits(const Chunks& chunks, uint32_t prefix, int shift, int width, int threads) {
  const uint32_t largest = (1u << width) - 1, higher = ~largest << shift;
  std::vector<std::vector<int64_t>> by_thread(threads);
  std::atomic<int> started = 0;
  parallel_workers(threads, chunks.size(), [&] {
    std::vector<int64_t>& own = by_thread[started++];
    own.resize(largest + 1);
    return [&, counts = own.data()](int64_t task) {
      for_each_word(chunks[task], [=](uint32_t word, const Keys& keys) {
        word &= keys.where([=](Words key) { return (key & higher) == prefix; });
        for (; word; word &= word - 1) ++counts[keys[std::countr_zero(word)] >> shift & largest];
      });
    };
  });
  std::vector<int64_t> total = std::move(by_thread[0]);
  total.resize(largest + 1);
  for (int thread = 1; thread < started; ++thread) {
    for (uint32_t digit = 0; digit <= largest; ++digit) total[digit] += by_thread[thread][digit];
  }
  return total;
}

// Clears `count` bits: those whose keys are below `key`, and the first `ties` of those equal to it.
struct Cut {
  uint32_t key;
  int64_t ties, count;
};

// Nothing if a set element is not finite.
std::optional<Cut> find_cut(const Chunks& chunks, int64_t quota, int threads) {
  int64_t elements = 0;
  for (const auto& chunk : chunks) elements += chunk.end - chunk.begin;
  const int width = elements < (1 << 18) ? 8 : 16;  // few elements do not repay a table of 65,536 counts

  Cut cut{};
  for (int shift = 32 - width; shift >= 0; shift -= width) {
    const auto counts = count_digits(chunks, cut.key, shift, width, threads);
    if (shift == 32 - width) {
      if (std::reduce(counts.begin() + (kFirstNonFiniteKey >> shift), counts.end())) return std::nullopt;
      cut.ties = cut.count = std::min(quota, std::reduce(counts.begin(), counts.end()));
    }
    uint32_t digit = 0;
    while (counts[digit] < cut.ties) cut.ties -= counts[digit++];
    cut.key |= digit << shift;
  }
  return cut;
}

void apply_cut(const Chunks& chunks, const Cut& cut, int threads) {
  const auto is_below = [key = cut.key](Words keys) { return keys < key; };
  const auto is_tied = [key = cut.key](Words keys) { return keys == key; };
  std::vector<int64_t> ties(chunks.size());
  parallel_for(threads, chunks.size(), [&](int64_t task) {
    int64_t found = 0;
    for_each_word(chunks[task], [=, &found](uint32_t& word, const Keys& keys) {
      word &= ~keys.where(is_below);
      found += std::popcount(word & keys.where(is_tied));
    });
    ties[task] = found;
  });

  int64_t left = cut.ties;
  for (int64_t& share : ties) left -= share = std::min(share, left);
  parallel_for(threads, chunks.size(), [&](int64_t task) {
    int64_t share = ties[task];
    if (share == 0) return;
    for_each_word(chunks[task], [=, &share](uint32_t& word, const Keys& keys) {
      for (uint32_t tied = word & keys.where(is_tied); tied && share; tied &= tied - 1, --share) {
        word ^= tied & -tied;
      }
    });
  });
}

}  // namespace
}  // namespace vitfast::VITFAST_ISA

namespace vitfast {

using namespace VITFAST_ISA;

template <>
void prune<kIsa>(const Prune& problem, int threads) {
  const std::span<const PruneTensor> all = problem.tensors;
  const size_t groups = problem.quotas.size();
  const auto chunks = [&](size_t group) { return chunks_of(groups == 1 ? all : all.subspan(group, 1)); };

  *problem.cleared = kNonFinite;
  std::vector<Cut> cuts;  // all are found before any is applied, so a refusal changes nothing
  for (size_t group = 0; group < groups; ++group) {
    const auto cut = find_cut(chunks(group), problem.quotas[group], threads);
    if (!cut) return;
    cuts.push_back(*cut);
  }
  *problem.cleared = 0;
  for (size_t group = 0; group < groups; ++group) {
    apply_cut(chunks(group), cuts[group], threads);
    *problem.cleared += cuts[group].count;
  }
}

}  // namespace vitfast
