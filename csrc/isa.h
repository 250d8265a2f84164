// Every file in cpu/ is compiled once for each kind of vector, and specialises its entry points for that one.
// Whatever else a processor has is a feature, which the product asks for at run time.
#pragma once

#include <cstdint>

namespace vitfast {

enum class Isa { plain, avx2, avx512, neon };

enum Feature : uint32_t {
  kAvxVnni = 1 << 0,
  kAvx512Vnni = 1 << 1,
  kAvx512Bf16 = 1 << 2,
  kQuickBf16Dot = 1 << 3,  // AVX-512's bf16 product is quicker than its float32 one
  kAmx = 1 << 4,
  kArmDot = 1 << 5,
  kArmI8mm = 1 << 6,
  kArmBf16 = 1 << 7,
};

inline Isa active_isa = Isa::plain;
inline uint32_t active_features = 0;
inline bool prefetches_to_l1 = false;

inline bool uses(Feature feature) { return active_features & feature; }

// Calls `kernel.operator()<isa>()` for the instruction set in use.
template <class Kernel>
auto dispatch(Kernel&& kernel) {
  switch (active_isa) {
#if defined(__x86_64__)
    case Isa::avx512:
      return kernel.template operator()<Isa::avx512>();
    case Isa::avx2:
      return kernel.template operator()<Isa::avx2>();
#elif defined(__aarch64__)
    case Isa::neon:
      return kernel.template operator()<Isa::neon>();
#endif
    default:
      return kernel.template operator()<Isa::plain>();
  }
}

}  // namespace vitfast
