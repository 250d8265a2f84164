// Runs AMX instructions on a processor that lacks them: each one raises SIGILL, and the handler does its
// work. So tests run the compiler's own output. It knows only the instructions that vitfast uses, and it ends
// the process wherever the processor would fault. It is for answers and counts, never for time.
#include <signal.h>
#include <ucontext.h>
#include <xmmintrin.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

// Python reads and writes these.
struct {
  std::atomic<int64_t> configurations, releases, loads, stores, products;
  int64_t is_broken;  // products then leave out their last step
} counts;

namespace {

void check(bool condition, const char* fault) {
  if (condition) return;
  std::fprintf(stderr, "AMX faults: %s\n", fault);
  std::abort();
}

struct Tile {
  int rows, words;
  uint32_t data[16][16];
};

thread_local Tile tiles[8];

Tile& tile(int index) {
  check(index < 8 && tiles[index].rows, "a tile is not configured on this thread");
  return tiles[index];
}

void configure(const uint8_t* config) {
  const auto is_zero = [&](int first, int end) {
    return std::count(config + first, config + end, 0) == end - first;
  };
  check(config[0] == 1 && is_zero(1, 16) && is_zero(32, 48) && is_zero(56, 64),
        "a configuration is malformed");
  for (int i = 0; i < 8; ++i) {
    const int bytes = config[16 + 2 * i] | config[17 + 2 * i] << 8, rows = config[48 + i];
    check(rows <= 16 && bytes <= 64 && bytes % 4 == 0 && !rows == !bytes, "a tile has an impossible shape");
    tiles[i] = {rows, bytes / 4};
  }
}

// The unit sums a row's even and odd terms apart, and takes every subnormal for zero.
void add_bf16(uint32_t* sums, const uint32_t* row, const Tile& b, int steps) {
  _mm_setcsr(_mm_getcsr() | 0x8040);  // until the handler returns
  const auto even = [](uint32_t word) { return std::bit_cast<float>(word << 16); };
  const auto odd = [](uint32_t word) { return std::bit_cast<float>(word & 0xFFFF0000); };
  float evens[16] = {}, odds[16] = {};
  for (int step = 0; step < steps; ++step) {
    for (int n = 0; n < 16; ++n) {
      evens[n] = std::fma(even(row[step]), even(b.data[step][n]), evens[n]);
      odds[n] = std::fma(odd(row[step]), odd(b.data[step][n]), odds[n]);
    }
  }
  for (int n = 0; n < 16; ++n)
    sums[n] = std::bit_cast<uint32_t>(std::bit_cast<float>(sums[n]) + (evens[n] + odds[n]));
}

void add_unsigned_by_signed(uint32_t* sums, const uint32_t* row, const Tile& b, int steps) {
  for (int step = 0; step < steps; ++step) {
    for (int shift = 0; shift < 32; shift += 8) {
      for (int n = 0; n < 16; ++n) sums[n] += uint8_t(row[step] >> shift) * int8_t(b.data[step][n] >> shift);
    }
  }
}

void multiply(Tile& c, const Tile& a, const Tile& b, auto add) {
  check(&a != &b && &a != &c && &b != &c, "a product names a tile twice");
  check(a.rows == c.rows && a.words == b.rows && b.words == c.words, "a product's tiles do not fit");
  for (int row = 0; row < c.rows; ++row) add(c.data[row], a.data[row], b, a.words - counts.is_broken);
  ++counts.products;
}

// A three-byte VEX prefix, an opcode, ModRM, and for memory perhaps SIB and a displacement.
struct Instruction {
  int code, reg, rm, third;  // `code` is the opcode, and then the implied prefix: none, 66, F3 or F2
  uint8_t* base = nullptr;
  int64_t stride = 0;

  explicit Instruction(greg_t* registers) {
    const auto* at = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
    check(at[0] == 0xC4 && (at[1] & 0x1F) == 2, "an illegal instruction is not AMX");
    const auto value = [&](int number) {
      constexpr int kFirst[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI};
      return registers[number < 8 ? kFirst[number] : REG_R8 + number - 8];
    };
    const int high_index = at[1] & 0x40 ? 0 : 8, high_base = at[1] & 0x20 ? 0 : 8, mode = at[4] >> 6;
    code = at[3] << 4 | (at[2] & 3), reg = at[4] >> 3 & 7, rm = at[4] & 7, third = 15 - (at[2] >> 3 & 15);
    at += 5;
    if (mode != 3) {
      if (rm == 4) {
        if (const int index = high_index + (*at >> 3 & 7); index != 4) stride = value(index) << (*at >> 6);
        rm = *at++ & 7;
      }
      check(mode || rm != 5, "an address has no base register, which is not emulated");
      int32_t displacement = 0;
      if (mode == 1) displacement = int8_t(*at++);
      if (mode == 2) std::memcpy(&displacement, at, 4), at += 4;
      base = reinterpret_cast<uint8_t*>(value(high_base + rm) + displacement);
    }
    registers[REG_RIP] = reinterpret_cast<greg_t>(at);
  }
};

void execute(int, siginfo_t*, void* context) {
  const Instruction it(static_cast<ucontext_t*>(context)->uc_mcontext.gregs);
  const auto each_row = [&](auto copy) {
    Tile& own = tile(it.reg);
    for (int row = 0; row < own.rows; ++row) copy(own.data[row], it.base + row * it.stride, 4 * own.words);
  };
  switch (it.code) {
    case 0x490:  // ldtilecfg, or tilerelease
      std::ranges::fill(tiles, Tile{});
      if (it.base) configure(it.base);
      ++(it.base ? counts.configurations : counts.releases);
      return;
    case 0x493:  // tilezero
      std::memset(tile(it.reg).data, 0, sizeof(Tile::data));
      return;
    case 0x4B1:  // tileloaddt1
    case 0x4B3:  // tileloadd
      ++counts.loads;
      return each_row([](void* row, void* memory, int bytes) { std::memmove(row, memory, bytes); });
    case 0x4B2:  // tilestored
      ++counts.stores;
      return each_row([](void* row, void* memory, int bytes) { std::memmove(memory, row, bytes); });
    case 0x5C2:  // tdpbf16ps
      return multiply(tile(it.reg), tile(it.rm), tile(it.third), add_bf16);
    case 0x5E1:  // tdpbusd
      return multiply(tile(it.reg), tile(it.rm), tile(it.third), add_unsigned_by_signed);
  }
  check(false, "an instruction is not emulated");
}

struct sigaction previous;

}  // namespace

extern "C" void* start() {
  struct sigaction action {};
  action.sa_sigaction = execute, action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, &previous);
  return &counts;
}

extern "C" void stop() { sigaction(SIGILL, &previous, nullptr); }
