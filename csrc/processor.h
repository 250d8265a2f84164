// What this processor and its operating system can run. The compiler's own test knows only two vendors.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "isa.h"

namespace vitfast {

struct Processor {
  Isa isa = Isa::plain;  // the widest
  uint32_t features = 0;
  bool prefetches_to_l1 = false;
};

constexpr bool has_bits(uint64_t word, auto... bits) { return ((word >> bits & 1) && ...); }

#if defined(__x86_64__)

struct Cpuid {
  uint32_t a = 0, b = 0, c = 0, d = 0;

  explicit Cpuid(uint32_t leaf, uint32_t subleaf = 0) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }
};

inline Processor this_processor() {
  const Cpuid vendor(0), basic(1), extended(7), more(7, 1);
  if (!has_bits(basic.c, 12, 23, 27, 28)) return {};  // FMA, POPCNT, XGETBV, AVX
  uint32_t saved;                                     // the registers that the system saves
  asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  if (!has_bits(saved, 1, 2) || !has_bits(extended.b, 5, 8)) return {};  // AVX2, BMI2
#ifdef VITFAST_EMULATED
  return {Isa::avx512, kAvxVnni | kAvx512Vnni | kAvx512Bf16 | kQuickBf16Dot};
#endif
  Processor found{Isa::avx2};
  // On a Zen 5, weights then stream 5% faster. It is kept to family 26 on, whose L1 holds two blocks.
  found.prefetches_to_l1 =
      vendor.b == signature_AMD_ebx && (basic.a >> 8 & 0xF) + (basic.a >> 20 & 0xFF) >= 26;
  if (has_bits(more.a, 4)) found.features |= kAvxVnni;
  if (has_bits(saved, 17, 18) && has_bits(extended.d, 22, 24, 25))
    found.features |= kAmx;                                                              // bf16, tiles, int8
  if (!has_bits(saved, 5, 6, 7) || !has_bits(extended.b, 16, 17, 30, 31)) return found;  // F, DQ, BW, VL
  found.isa = Isa::avx512;
  if (has_bits(extended.c, 11)) found.features |= kAvx512Vnni;
  // On Intel's processors, BERT took twice as long with this bf16 product as in float32.
  if (has_bits(more.a, 5))
    found.features |= kAvx512Bf16 | (vendor.b == signature_INTEL_ebx ? 0 : +kQuickBf16Dot);
  return found;
}

// Linux keeps the tiles' registers only for a process that has asked.
inline bool request_amx() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

#else

inline Processor this_processor() {
  Processor found;
#ifdef __aarch64__
  found.isa = Isa::neon;
  if (has_bits(getauxval(AT_HWCAP), 20)) found.features |= kArmDot;
  if (has_bits(getauxval(AT_HWCAP2), 13)) found.features |= kArmI8mm;
  if (has_bits(getauxval(AT_HWCAP2), 14)) found.features |= kArmBf16;
#endif
  return found;
}

inline bool request_amx() { return false; }

#endif

}  // namespace vitfast
