// Every file in cpu/ is compiled once per instruction set and specialises its entry points for that one.
#pragma once

namespace vitfast {

enum class Isa { plain, avx2, avx512, avx512_bf16 };

inline Isa active_isa = Isa::plain;

// The int8 dot product comes with neither AVX2 nor AVX-512, but as an extension of each.
struct Vnni {
  bool avx2, avx512;
};

inline Vnni active_vnni{};

inline bool uses_vnni(Isa isa) {
  return isa == Isa::avx2 ? active_vnni.avx2 : isa > Isa::avx2 && active_vnni.avx512;
}

// Calls `kernel.operator()<isa>()` for the instruction set in use.
template <class Kernel>
auto dispatch(Kernel&& kernel) {
  switch (active_isa) {
#ifdef __x86_64__
    case Isa::avx512_bf16:
      return kernel.template operator()<Isa::avx512_bf16>();
    case Isa::avx512:
      return kernel.template operator()<Isa::avx512>();
    case Isa::avx2:
      return kernel.template operator()<Isa::avx2>();
#endif
    default:
      return kernel.template operator()<Isa::plain>();
  }
}

}  // namespace vitfast
