// Masked gradient merge. A task is a chunk of one tensor, walked a mask word (32 elements) at a time.
// Elements move as integers of their width, so every bit pattern arrives as it was.
#include "cpu/engine/parallel.h"
#include "cpu/kernels/chunks.h"
#include "cpu/vector/simd.h"
#include "gradient_mask.h"

namespace vitfast::VITFAST_ISA {
namespace {

constexpr size_t kPage = 4096;

// Packs eight bools with one multiplication, which gathers the top bit of each byte.
VITFAST_INLINE uint32_t pack_bools(const uint8_t* bools) {
  constexpr uint64_t kLow = 0x7F7F7F7F7F7F7F7F;
  uint32_t word = 0;
  for (int i = 0; i < kWordBits; i += 8) {
    const uint64_t bytes = load<uint64_t>(bools + i), nonzero = (((bytes & kLow) + kLow) | bytes) & ~kLow;
    word |= static_cast<uint32_t>(nonzero * 0x0002040810204081 >> 56) << i;
  }
  return word;
}

template <class Item, class Vector>
void merge_chunk(const Chunk<MergeTensor>& chunk, MaskFormat format) {
  const MergeTensor tensor = *chunk.tensor;
  const auto *text = reinterpret_cast<const Item*>(tensor.text),
             *image = reinterpret_cast<const Item*>(tensor.image);
  const auto* words = static_cast<const uint32_t*>(tensor.mask);
  const auto* bools = static_cast<const uint8_t*>(tensor.mask);
  auto* out = reinterpret_cast<Item*>(tensor.out);
  const Vector lane_bit = __builtin_convertvector(1 << lane_indices(), Vector);
  const bool packed = format == MaskFormat::packed;

  int64_t i = chunk.begin;
  for (const int64_t last = chunk.end - kWordBits; i <= last; i += kWordBits) {
    const uint32_t word = packed ? words[i / kWordBits] : pack_bools(bools + i);
    if (word == ~0u && out == text) continue;
    // The processor's own prefetcher stops at the end of each page.
    for (const Item* source : {text, image}) {
      for (size_t byte = 0; source && byte < kWordBits * sizeof(Item); byte += 64)
        __builtin_prefetch(reinterpret_cast<const char*>(source + i) + kPage + byte);
    }
    for (int lane = 0; lane < kWordBits; lane += kLanes) {
      const Vector if_set = text ? load<Vector>(text + i + lane) : Vector{},
                   if_clear = image ? load<Vector>(image + i + lane) : Vector{};
      const Item bits = word >> lane;
      store(out + i + lane, (lane_bit & bits) == 0 ? if_clear : if_set);
    }
  }
  for (; i < chunk.end; ++i) {
    const Item* source = (packed ? words[i / kWordBits] >> i % kWordBits & 1 : bools[i]) ? text : image;
    out[i] = source ? source[i] : 0;
  }
}

}  // namespace
}  // namespace vitfast::VITFAST_ISA

namespace vitfast {

using namespace VITFAST_ISA;

template <>
void merge<kIsa>(const std::vector<MergeTensor>& tensors, MaskFormat format, int threads) {
  const auto chunks = chunks_of<MergeTensor>(tensors);
  parallel_for(threads, chunks.size(), [&](int64_t task) {
    if (chunks[task].tensor->dtype == Dtype::float32) {
      merge_chunk<uint32_t, Words>(chunks[task], format);
    } else {
      merge_chunk<uint16_t, Halves>(chunks[task], format);
    }
  });
}

}  // namespace vitfast
