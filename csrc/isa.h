// Every file in cpu/ is compiled once per instruction set and specialises its entry points for that one.
#pragma once

namespace vitfast {

enum class Isa { plain, avx2, avx512, avx512_bf16 };

inline Isa active_isa = Isa::plain;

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
