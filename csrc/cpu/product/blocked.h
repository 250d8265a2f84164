// The blocked product, as one thread of several takes part in it.
#pragma once

#include "cpu/engine/team.h"
#include "cpu/product/unit.h"

namespace vitfast::VITFAST_ISA {

// Shares of one count cover the same results in all problems of one shape and precision.
// `upcoming` is the weight of which this thread takes the same share next, if that is known.
void multiply_share(const Linear& problem, Share share, const Weight* upcoming = nullptr);

// Into how many shares a problem is best cut.
int64_t share_count(const Linear& problem, int threads);

// A plain weight that is laid out once, for several products.
class PackedCopy {
 public:
  PackedCopy(const Source& weight, bool in_bf16, int threads);

  Weight weight;

 private:
  Scratch storage_;
};

}  // namespace vitfast::VITFAST_ISA
