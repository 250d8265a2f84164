// The memory that a pass works in: one allocation, in which slots that share no phase may overlap.
#pragma once

#include <sys/mman.h>

#include <optional>
#include <span>

#include "cpu/engine/partition.h"
#include "cpu/vector/matrix.h"

namespace vitfast::VITFAST_ISA {

class WorkBuffer {
 public:
  // The memory is taken from the thread, not borrowed: a signal handler may call a program in the midst of
  // one.
  WorkBuffer(const engine::Program& program, const engine::Batch& batch, std::span<const Range> passes)
      : memory_(std::exchange(kept(), std::nullopt)) {
    std::vector<Range> places;
    int64_t total = 1;
    for (const engine::Slot& slot : program.slots) {
      int64_t rows = 0;
      for (const Range pass : passes) rows = std::max(rows, rows_of(batch.spaces[slot.space], pass).size());
      places.push_back(first_fit(program.slots, places, round_up(rows * Scratch::padded(slot.words), 16)));
      total = std::max(total, places.back().end);
    }
    if (!memory_ || memory_->stride < total) {
      memory_.emplace(1, total);
      advise(MADV_HUGEPAGE);
    }
    is_large_ = total > kMostKept;
    is_kept_ = total <= (batch.spaces.size() > engine::kChosen + 1 ? kMostKeptForGrids : kMostKept);
    for (size_t i = 0; i < places.size(); ++i) {
      slots_.push_back({memory_->data + places[i].begin, Scratch::padded(program.slots[i].words)});
    }
  }

  ~WorkBuffer() {
    if (!is_kept_) return;
    if (is_large_) advise(MADV_FREE);
    kept() = std::move(memory_);
  }

  Matrix operator[](engine::Buffer buffer) const { return slots_[buffer.slot].from(0, buffer.column); }

 private:
  // New pages would cost a short call a fifth of its time. To a call that needs more than this, they are
  // nothing.
  static constexpr int64_t kMostKept = 4 << 20;  // words
  // But a picture's maps are used only a few times each. The system may take their pages back when it likes.
  static constexpr int64_t kMostKeptForGrids = 64 << 20;

  static std::optional<Scratch>& kept() {
    static thread_local std::optional<Scratch> memory;
    return memory;
  }

  // About the whole huge pages of the memory.
  void advise(int advice) const {
    constexpr uintptr_t kHugePage = 2 << 20;
    const auto begin = reinterpret_cast<uintptr_t>(memory_->data);
    const uintptr_t first = round_up(begin, kHugePage), end = (begin + 4 * memory_->stride) & -kHugePage;
    if (first < end) madvise(reinterpret_cast<void*>(first), end - first, advice);
  }

  // The lowest place for the slot that follows those already placed.
  static Range first_fit(std::span<const engine::Slot> slots, std::span<const Range> placed, int64_t size) {
    const engine::Slot& slot = slots[placed.size()];
    int64_t begin = 0;
    for (size_t i = 0; i < placed.size();) {
      const bool coexist = slots[i].first_phase <= slot.last_phase && slot.first_phase <= slots[i].last_phase;
      if (coexist && placed[i].begin < begin + size && begin < placed[i].end) {
        begin = placed[i].end, i = 0;
      } else {
        ++i;
      }
    }
    return {begin, begin + size};
  }

  std::optional<Scratch> memory_;
  std::vector<Matrix> slots_;
  bool is_large_, is_kept_;
};

}  // namespace vitfast::VITFAST_ISA
