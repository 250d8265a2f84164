// The kernels as one thread of a team calls them. The ops and the native encoder are both built on these.
#pragma once

#include <span>

#include "cpu/kernels/attention.h"
#include "cpu/product/blocked.h"
#include "cpu/engine/team.h"

namespace vitfast::VITFAST_ISA {

// Where one head of one sequence lies in q and k.
struct Head {
  int64_t sequence, batch, index, first_query, queries, first_key, keys;

  Span query_row(const View& tensor, int64_t query) const {
    return tensor.row(batch, index, first_query + query);
  }
  Span key_row(const View& tensor, int64_t key) const { return tensor.row(batch, index, first_key + key); }
};

// Attention on float32 tensors, whose heads lie where `heads` says. Its products may round to `operands`.
// If `by_length`, a head with few queries takes a kernel of its own, which rounds differently.
void attend_share(const Attention& problem, std::span<const Head> heads, Dtype operands, bool by_length,
                  Share share);

}  // namespace vitfast::VITFAST_ISA
