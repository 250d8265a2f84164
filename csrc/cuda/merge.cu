// Masked gradient merge. A block takes a chunk of one tensor, and a thread 16 bytes at a time, as integers.
// The list of tensors travels as the kernel's argument, so one launch serves a whole model with no copy
// before it, and a graph can capture it.
#include "cuda/launcher.cuh"
#include "gradient_mask.h"

namespace vitfast::cuda {
namespace {

constexpr int kThreads = 256, kChunk = 8192;

// A launch copies its whole argument, so few tensors go in a short table.
constexpr int kShortTable = 8, kLongTable = 512;

template <int kCapacity>
struct Table {
  int size;
  int64_t first_block[kCapacity];
  MergeTensor tensors[kCapacity];
};

template <class Item, int kCount>
struct alignas(sizeof(Item) * kCount) Pack {
  Item items[kCount];
};

// Merges the `kCount` elements from `i`, which is a multiple of `kCount`: they lie in one mask word.
template <class Item, int kCount>
__device__ void merge_pack(const MergeTensor& tensor, MaskFormat format, int64_t i) {
  using Items = Pack<Item, kCount>;
  Items text{}, image{};
  if (tensor.text) text = reinterpret_cast<const Items*>(tensor.text)[i / kCount];
  if (tensor.image) image = reinterpret_cast<const Items*>(tensor.image)[i / kCount];

  uint32_t bits = 0;
  if (format == MaskFormat::packed) {
    bits = static_cast<const uint32_t*>(tensor.mask)[i / kWordBits] >> i % kWordBits;
  } else {
    for (int k = 0; k < kCount; ++k) bits |= (static_cast<const uint8_t*>(tensor.mask)[i + k] != 0) << k;
  }
  for (int k = 0; k < kCount; ++k) text.items[k] = bits >> k & 1 ? text.items[k] : image.items[k];
  reinterpret_cast<Items*>(tensor.out)[i / kCount] = text;
}

template <class Item>
__device__ void merge_chunk(const MergeTensor& tensor, MaskFormat format, int64_t begin) {
  constexpr int kWide = 16 / sizeof(Item);
  const int size = lesser<int64_t>(tensor.count - begin, kChunk);
  const uintptr_t addresses = reinterpret_cast<uintptr_t>(tensor.out) |
                              reinterpret_cast<uintptr_t>(tensor.text) |
                              reinterpret_cast<uintptr_t>(tensor.image);
  const int wide = addresses % 16 == 0 ? size - size % kWide : 0;
  for (int i = threadIdx.x * kWide; i < wide; i += kThreads * kWide) {
    merge_pack<Item, kWide>(tensor, format, begin + i);
  }
  for (int i = wide + threadIdx.x; i < size; i += kThreads) merge_pack<Item, 1>(tensor, format, begin + i);
}

template <int kCapacity>
__global__ void __launch_bounds__(kThreads)
    merge_tensors(const __grid_constant__ Table<kCapacity> table, MaskFormat format) {
  int owner = 0;  // the last tensor that starts at or before this block
  for (int step = kCapacity / 2; step > 0; step /= 2) {
    if (owner + step < table.size && table.first_block[owner + step] <= blockIdx.x) owner += step;
  }
  const MergeTensor tensor = table.tensors[owner];
  const int64_t begin = (blockIdx.x - table.first_block[owner]) * kChunk;
  if (tensor.dtype == Dtype::float32) {
    merge_chunk<uint32_t>(tensor, format, begin);
  } else {
    merge_chunk<uint16_t>(tensor, format, begin);
  }
}

template <int kCapacity>
void merge_in_tables(const std::vector<MergeTensor>& tensors, MaskFormat format, const Launcher& launcher) {
  for (size_t next = 0; next < tensors.size();) {
    Table<kCapacity> table{};
    int64_t blocks = 0;
    for (; next < tensors.size() && table.size < kCapacity; ++next, ++table.size) {
      table.first_block[table.size] = blocks;
      table.tensors[table.size] = tensors[next];
      blocks += ceil_div(tensors[next].count, kChunk);
    }
    launcher.run(merge_tensors<kCapacity>, blocks, kThreads, table, format);
  }
}

}  // namespace

void merge(const std::vector<MergeTensor>& tensors, MaskFormat format, const Stream& stream) {
  if (tensors.size() <= kShortTable) {
    merge_in_tables<kShortTable>(tensors, format, Launcher(stream));
  } else {
    merge_in_tables<kLongTable>(tensors, format, Launcher(stream));
  }
}

}  // namespace vitfast::cuda
