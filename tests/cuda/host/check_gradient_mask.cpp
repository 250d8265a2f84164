// The CUDA merge and prune, against their definitions.
#include <algorithm>

#include "check.h"
#include "gradient_mask.h"

using namespace vitfast;

namespace {

constexpr Dtype kDtypes[] = {Dtype::float32, Dtype::bfloat16, Dtype::float16};

// Random finite values that start `offset` elements into a heap block and end with it. A sparse `kept_bits`
// leaves few distinct values, so many ties.
struct Gradient {
  Dtype dtype;
  int64_t size, offset;
  std::vector<char> bytes;

  Gradient(int64_t count, Dtype dtype, int offset = 0, uint32_t kept_bits = ~0u)
      : dtype(dtype), size(item_size(dtype)), offset(offset), bytes((count + offset) * size) {
    for (int64_t i = 0; i < count; ++i) {
      do set(i, generator() & kept_bits);
      while (!std::isfinite(magnitude(i)));
    }
  }

  char* data() { return bytes.data() + offset * size; }
  void set(int64_t i, uint32_t bits) { std::memcpy(data() + i * size, &bits, size); }

  uint32_t bits(int64_t i) {
    uint32_t value = 0;
    std::memcpy(&value, data() + i * size, size);
    return value;
  }

  float magnitude(int64_t i) {
    if (dtype != Dtype::float16) return std::fabs(std::bit_cast<float>(bits(i) << (32 - 8 * size)));
    const int exponent = bits(i) >> 10 & 31, fraction = bits(i) & 1023;
    return exponent == 31 ? INFINITY : std::ldexp(exponent ? 1024 + fraction : 2 * fraction, exponent - 25);
  }
};

struct Mask {
  std::vector<uint32_t> words;
  std::vector<uint8_t> bools;

  explicit Mask(int64_t count) : words(ceil_div(count, kWordBits)), bools(count) {
    for (int64_t i = 0; i < count; ++i) set(i, below(4));
  }

  void set(int64_t i, bool value) {
    words[i / kWordBits] ^= uint32_t{bools[i] != value} << i % kWordBits;
    bools[i] = value;
  }
};

void check_merge(const std::vector<int64_t>& counts, MaskFormat format) {
  std::deque<Gradient> gradients, expected;
  std::deque<Mask> masks;
  std::vector<MergeTensor> tensors;
  for (size_t n = 0; n < counts.size(); ++n) {
    const int64_t count = counts[n];
    const Dtype dtype = kDtypes[n % 3];
    const bool packed = format == MaskFormat::packed, has_text = packed || n % 4 != 1, has_image = n % 4 != 3;
    Gradient &text = gradients.emplace_back(count, dtype, n % 5 == 2),
             &image = gradients.emplace_back(count, dtype, n % 5 == 4),
             &out = packed ? text : gradients.emplace_back(count, dtype),
             &wanted = expected.emplace_back(count, dtype);
    const Mask& mask = masks.emplace_back(count);
    for (int64_t i = 0; i < count; ++i) {
      wanted.set(i, mask.bools[i] ? has_text * text.bits(i) : has_image * image.bits(i));
    }
    tensors.push_back({out.data(), has_text ? text.data() : nullptr, has_image ? image.data() : nullptr,
                       packed ? static_cast<const void*>(mask.words.data()) : mask.bools.data(), count,
                       dtype});
  }
  host::launches = 0;
  cuda::merge(tensors, format, new_stream());
  expect(host::launches == ceil_div(counts.size(), 512), "a launch for each 512 tensors");
  for (size_t n = 0; n < counts.size(); ++n) {
    expect(std::equal(expected[n].bytes.begin(), expected[n].bytes.end(), tensors[n].out), "merged values");
  }
}

// The last tensor has no gradient. `poison` fills the one before it with NaN, as are all cleared places.
void check_prune(const std::vector<int64_t>& counts, const std::vector<int64_t>& quotas, uint32_t kept_bits,
                 bool poison = false) {
  std::deque<Gradient> gradients;
  std::deque<Mask> masks;
  int64_t cleared = 12345, wanted = 0;
  Prune problem{{}, quotas, &cleared};
  std::vector<std::vector<std::tuple<float, size_t, int64_t>>> lines(quotas.size());
  for (size_t n = 0; n < counts.size(); ++n) {
    Gradient& grad = gradients.emplace_back(counts[n], kDtypes[n % 3], n % 4 == 3, kept_bits);
    Mask& mask = masks.emplace_back(counts[n]);
    const bool absent = n + 1 == counts.size();
    for (int64_t i = 0; i < counts[n]; ++i) {
      if (mask.bools[i]) lines[n % quotas.size()].emplace_back(absent ? 0 : grad.magnitude(i), n, i);
      if (!mask.bools[i] || (poison && n + 2 == counts.size())) grad.set(i, ~0u);
    }
    problem.tensors.push_back({absent ? nullptr : grad.data(), mask.words.data(), counts[n], grad.dtype});
  }

  std::deque<Mask> expected = masks;
  for (size_t group = 0; group < quotas.size() && !poison; ++group) {
    std::sort(lines[group].begin(), lines[group].end());
    lines[group].resize(std::min<size_t>(lines[group].size(), quotas[group]));
    for (const auto& [magnitude, n, i] : lines[group]) expected[n].set(i, false), ++wanted;
  }
  cuda::prune(problem, new_stream());
  expect(cleared == (poison ? kNonFinite : wanted), "the number of bits cleared");
  for (size_t n = 0; n < counts.size(); ++n) expect(masks[n].words == expected[n].words, "the pruned mask");
}

}  // namespace

void check_merge() {
  for (const MaskFormat format : {MaskFormat::packed, MaskFormat::bytes}) {
    check_merge({8192, 8203, 9001, 1, 77, 0, 31, 16391}, format);
    check_merge({0, 5, 0, 0, 64, 33, 8, 7, 100, 0}, format);
  }
  std::vector<int64_t> many(520);
  for (const int n : {0, 255, 256, 510, 511, 512, 519}) many[n] = 40 + n;
  check_merge(many, MaskFormat::packed);
}

void check_prune() {
  check_prune({70'001, 333, 0, 64, 50}, {17'000}, 0x80018001);  // a handful of values, tied across chunks
  check_prune({5000, 3001, 2049, 70, 10}, {4000}, ~0u);
  check_prune({9000, 10}, {3000}, 0x800007FF);  // only the last digits differ
  check_prune({400, 300, 2000, 0, 90, 70}, {100, 0, 30, 5, 1000, 20}, ~0u);
  check_prune({100, 100, 100, 10}, {10, 10, 10, 1}, ~0u, true);
  check_prune({0, 0}, {3}, ~0u);
}
