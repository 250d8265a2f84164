// Where a head lies, which keys its queries reach, and what is added to their scores.
#pragma once

#include "cpu/engine/shares.h"
#include "cpu/vector/matrix.h"

namespace vitfast::VITFAST_ISA {

// The head of k and v that serves `head`.
inline Head key_head(const Attention& problem, Head head) {
  head.index = head.index * problem.k.size[1] / problem.q.size[1];
  return head;
}

// Causality and the window together: query i reaches keys i - behind to i + ahead.
struct Band {
  static constexpr int32_t kEverything = 1 << 30;

  explicit Band(const Attention& problem)
      : behind(std::min<int64_t>(problem.window.value_or(kEverything), kEverything)),
        ahead(problem.causal ? 0 : behind) {}

  // Those of a head's `keys` that any of `queries` reaches.
  Range reach(Range queries, int64_t keys) const {
    const int64_t end = std::min(keys, queries.end + ahead);
    return {std::clamp<int64_t>(queries.begin - behind, 0, end), end};
  }

  const int32_t behind, ahead;
};

// The mask's row for a query, -inf where it hides a key.
inline void read_mask(const Attention& problem, const Head& head, int64_t query, Range keys, float* to) {
  if (!problem.mask) return fill({to, 0}, 1, keys.size());
  read_padded(problem.mask.row(head.sequence, head.index, query).from(keys.begin), keys.size(), to);
}

// Adds the bias's row for a query, through `spare`.
inline void add_bias(const Attention& problem, const Head& head, int64_t query, Range keys, float* spare,
                     float* to) {
  read_padded(problem.bias.row(0, head.index, query).from(keys.begin), keys.size(), spare);
  for (int64_t i = 0; i < keys.size(); i += kLanes) store(to + i, load(to + i) + load(spare + i));
}

}  // namespace vitfast::VITFAST_ISA
