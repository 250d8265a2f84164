// What the programs that check the CUDA kernels on CPU threads share.
#pragma once

#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>

#include "stream.h"

inline std::mt19937 generator(0);

inline int below(int bound) { return generator() % bound; }

inline void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "wrong result: %s\n", what);
  std::exit(1);
}

// Each workspace is a heap block of the exact size, full of rubbish, which lasts as long as the stream.
inline vitfast::cuda::Stream new_stream() {
  return {0, 0, [blocks = std::make_shared<std::deque<std::vector<char>>>()](int64_t bytes) {
            return reinterpret_cast<uintptr_t>(blocks->emplace_back(bytes, 0xA5).data());
          }};
}

void check_merge();
void check_prune();
void check_nms();
void check_long_nms();
