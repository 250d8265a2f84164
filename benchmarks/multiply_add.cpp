// Prints the operations a second of this processor's multiply-add instructions, with no memory traffic.
// It is compiled with -march=native. Each thread keeps enough independent sums to fill every pipeline.
#include <omp.h>

#include <algorithm>
#include <cstdio>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#ifdef __x86_64__
#define IN_REGISTER "+v"
constexpr int kSums = 12;
#else
#define IN_REGISTER "+w"
constexpr int kSums = 24;
#endif

using Vector = float __attribute__((vector_size(4 * kLanes)));

template <class MultiplyAdd>
void print_rate(const char* name, int products_per_lane, MultiplyAdd multiply_add) {
  constexpr int kSteps = 2'000'000, kTries = 12;
  double shortest = 1e9;
  for (int attempt = 0; attempt < kTries; ++attempt) {
    const double start = omp_get_wtime();
#pragma omp parallel
    {
      Vector sums[kSums] = {}, a = Vector{} + 1.2345f, b = Vector{} - 0.54321f;
      for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 24
        for (Vector& sum : sums) {
          asm volatile("" : IN_REGISTER(a), IN_REGISTER(b), IN_REGISTER(sum));  // so that nothing is shared
          sum = multiply_add(a, b, sum);
        }
      }
    }
    shortest = std::min(shortest, omp_get_wtime() - start);
  }
  std::printf("%s %g\n", name,
              2.0 * products_per_lane * kLanes * kSums * kSteps * omp_get_max_threads() / shortest);
}

int main() {
  print_rate("float32", 1, [](Vector a, Vector b, Vector sum) { return a * b + sum; });
#ifdef __AVX512BF16__
  print_rate("bfloat16", 2,
             [](Vector a, Vector b, Vector sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); });
#endif
#if defined(__AVX512VNNI__)
  print_rate("int8", 4, [](Vector a, Vector b, Vector sum) {
    return (Vector)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
  });
#elif defined(__AVXVNNI__)
  print_rate("int8", 4, [](Vector a, Vector b, Vector sum) {
    return (Vector)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
  });
#endif
}
