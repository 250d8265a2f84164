// Every unit of this instruction set, and the choice among them.
#ifdef VITFAST_NEON
#include "cpu/product/arm_units.h"
#else
#include "cpu/product/x86_units.h"
#endif
#ifdef __AVX2__
#include "cpu/product/amx_unit.h"
#endif

namespace vitfast::VITFAST_ISA {
namespace {

using enum Dtype;

template <class Tile, Dtype kInput, int kPerWord>
const Unit& named(const char* name) {
  static const Unit unit = vector_unit<Tile, kInput, kPerWord>(name);
  return unit;
}

const Unit& bf16_vectors() {
#if defined(VITFAST_NEON)
  if (uses(kArmBf16)) return named<SquareTile<Bf16Square>, bfloat16, 2>("bfmmla");
#elif VITFAST_LANES == 16
  if (uses(kQuickBf16Dot)) return named<VectorTile<Bf16Dot>, bfloat16, 2>("vdpbf16ps");
#endif
  return named<VectorTile<WidenedBf16Dot>, float32, 2>("widened to float32");
}

const Unit& int8_vectors([[maybe_unused]] bool is_paired) {
#if defined(VITFAST_NEON)
  if (uses(kArmI8mm)) return named<SquareTile<Int8Square>, uint8, 4>("smmla");
  if (uses(kArmDot)) return named<VectorTile<Int8Dot>, uint8, 4>("sdot");
#elif defined(__AVX2__)
  if (uses(kLanes == 16 ? kAvx512Vnni : kAvxVnni)) return named<VectorTile<VnniDot>, uint8, 4>("vpdpbusd");
  if (is_paired) return named<VectorTile<PairedInt8Dot>, uint8, 4>("vpmaddubsw");
#endif
  return named<VectorTile<WidenedInt8Dot>, uint8, 4>("widened to int16");
}

// Whether two units give the same sums of small whole numbers, on which no rounding can differ.
[[maybe_unused]] bool agree(const Unit& tested, const Unit& trusted) {
  constexpr int64_t kRows = 19, kColumns = 2 * kGroup, kDepth = 72;
  const auto product = [](const Unit& unit, Dtype weights) {
    const auto put = [](Dtype dtype, float* words, int64_t index, float value) {
      if (dtype == uint8) reinterpret_cast<int8_t*>(words)[index] = static_cast<int>(value);
      if (dtype != uint8) write(&value, 1, Span{reinterpret_cast<char*>(words), dtype, 1}.from(index));
    };
    const int64_t per_word = unit.per_word, steps = kDepth / per_word;
    float a[kRows][kDepth], b[2][kDepth * kGroup];
    for (int64_t k = 0; k < kDepth; ++k) {
      for (int64_t row = 0; row < kRows; ++row) put(unit.input, a[row], k, (row * 31 + k * k) % 251);
      for (int64_t n = 0; n < kColumns; ++n) {
        const int64_t word = k / per_word * kGroup + n % kGroup;
        put(weights, b[n / kGroup], word * per_word + k % per_word, (n * n + k * 17) % 253 - 126);
      }
    }
    std::array<float, kRows * kColumns> sums;
    for (int64_t row = 0; row < kRows; row += unit.rows) {
      Block tile{a[row],
                 kDepth,
                 b[0],
                 kGroup,
                 kDepth * kGroup,
                 {&sums[row * kColumns], kColumns},
                 std::min(unit.rows, kRows - row),
                 kColumns,
                 steps,
                 false};
      unit.multiply_tile(tile);
    }
    if (unit.release) unit.release();
    return __builtin_bit_cast(std::array<uint32_t, sums.size()>, sums);
  };
  return product(tested, tested.input) == product(trusted, tested.input);
}

}  // namespace

const Unit& unit_for(Dtype dtype, bool is_paired) {
  if (dtype == float32) return named<VectorTile<Float32Dot>, float32, 1>("float32 multiply-add");
#ifdef __AVX2__
  if (uses(kAmx)) return dtype == uint8 ? amx::kInt8 : amx::kBf16;
#endif
  return dtype == uint8 ? int8_vectors(is_paired) : bf16_vectors();
}

}  // namespace vitfast::VITFAST_ISA

namespace vitfast {

using namespace VITFAST_ISA;

template <>
const char* unit_name<kIsa>(Dtype dtype) {
  return unit_for(dtype, true).name;
}

template <>
bool amx_agrees_with_vectors<kIsa>() {
#ifdef __AVX2__
  return agree(amx::kBf16, bf16_vectors()) && agree(amx::kInt8, int8_vectors(false));
#else
  return false;
#endif
}

}  // namespace vitfast
