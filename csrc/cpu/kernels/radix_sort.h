// A stable sort of 64-bit items by their upper halves, least significant digit first.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace vitfast {

template <int kDigitBits>
void radix_sort(std::vector<uint64_t>& items, std::vector<uint64_t>& spare) {
  constexpr int kDigits = (32 + kDigitBits - 1) / kDigitBits, kValues = 1 << kDigitBits;
  const auto digit = [](uint64_t item, int place) {
    return item >> (32 + place * kDigitBits) & (kValues - 1);
  };
  uint32_t counts[kDigits][kValues] = {};
  for (const uint64_t item : items) {
    for (int place = 0; place < kDigits; ++place) ++counts[place][digit(item, place)];
  }
  spare.resize(items.size());
  for (int place = 0; place < kDigits; ++place) {
    uint32_t (&next)[kValues] = counts[place];
    if (next[digit(items[0], place)] == items.size()) continue;
    uint32_t total = 0;
    for (uint32_t& count : next) total += std::exchange(count, total);
    uint64_t* sorted = spare.data();
    for (const uint64_t item : items) sorted[next[digit(item, place)]++] = item;
    items.swap(spare);
  }
}

inline void sort_by_upper_half(std::vector<uint64_t>& items, std::vector<uint64_t>& spare) {
  if (items.size() < 2) return;
  items.size() < 2048 ? radix_sort<8>(items, spare) : radix_sort<11>(items, spare);
}

}  // namespace vitfast
