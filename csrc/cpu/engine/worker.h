// One thread's place in a pass: whose rows are its own, and how it shares its crew's.
#pragma once

#include <numeric>

#include "cpu/engine/shares.h"
#include "cpu/engine/work_buffer.h"
#include "cpu/product/quantize.h"

namespace vitfast::VITFAST_ISA {

using namespace engine;

inline void add(const float* first, const float* second, int64_t count, float* sum) {
  for (int64_t i = 0; i < count; ++i) sum[i] = first[i] + second[i];
}

inline View rows_for_product(Matrix rows, int64_t count, int64_t width, Dtype dtype) {
  return view_of(rows, count, dtype == Dtype::uint8 ? round_up(width, kRotation) : width, dtype);
}

// A vector as float32, padded to whole vectors. One that is absent is all `otherwise`.
inline const float* floats_of(const View& vector, int64_t width, float otherwise, float* to) {
  vector ? read_padded(vector.row(), width, to) : fill({to, 0}, 1, width, otherwise);
  return to;
}

// Rows count from the start of the pass.
class Worker {
 public:
  const Program& program;
  const Batch& batch;
  const WorkBuffer& work;
  Team& team;
  const Share thread;
  Range pass{};     // of sequences
  size_t next = 0;  // instruction
  const Space* space = nullptr;
  int64_t first_row = 0;  // of the pass, in the batch
  Crew crew;
  std::vector<Head> heads;  // room for attention to list them

  Worker(const Program& program, const Batch& batch, const WorkBuffer& work, Team& team, Share thread)
      : program(program),
        batch(batch),
        work(work),
        team(team),
        thread(thread),
        spare_(1, kSpareRows * spare_width(program)) {}

  void wait_for(const Instruction& instruction) {
    if (instruction.wait == Wait::crew) team.meet(1 + crew.index, crew.member.count);
    if (instruction.wait == Wait::team) meet_team(), join_crew(instruction.space);
  }

  void join_crew(int64_t of_space) {
    space = &batch.spaces[of_space];
    first_row = space->offsets[pass.begin];
    crew = Crew(program, rows_of(*space, pass).size(), thread);
  }

  void meet_team() { team.meet(0, thread.count); }

  float* spare(int index) const { return spare_.data + index * (spare_.stride / (16 * kSpareRows) * 16); }

  Matrix matrix(Buffer buffer, int64_t row) const { return buffer ? work[buffer].from(row) : Matrix{}; }

  View view(Buffer buffer, Range rows, Dtype dtype = Dtype::float32) const {
    return buffer ? view_of(matrix(buffer, rows.begin), rows.size(), buffer.width, dtype) : View{};
  }

  const Space& space_of(Buffer buffer) const { return batch.spaces[program.slots[buffer.slot].space]; }

  template <class Body>
  void each_row(Body&& body) const {
    const Range own = crew.member.of(crew.rows);
    for (int64_t row = own.begin; row < own.end; ++row) body(row);
  }

  // A member of the crew starts with the task of its own number, and then takes any that is left.
  template <class Body>
  void each_task(int64_t count, Body&& body) {
    const auto [member, members] = crew.member;
    ++job_;
    for (int64_t task = member; task < count;) {
      body(task);
      const bool shares_rest = members > 1 && count > members;
      task = members + (shares_rest ? team.take_task(1 + crew.index, job_, count - members) : task);
    }
  }

  // Tasks are even runs of the crew's rows, and parts of their columns if there are too few of those.
  template <class Body>
  void each_tile(int64_t most_rows, Body&& body) {
    const int64_t runs = std::max<int64_t>(1, ceil_div(crew.rows.size(), most_rows));
    const int64_t members = crew.member.count, parts = runs < members ? members / std::gcd(members, runs) : 1;
    each_task(runs * parts, [&](int64_t task) {
      body(Share{task / parts, runs}.of(crew.rows), Share{task % parts, parts});
    });
  }

  void multiply(const Linear& problem) {
    const int64_t members = crew.member.count;
    const int64_t shares = members == 1 ? 1 : std::max(members, share_count(problem, members));
    const Weight* upcoming = shares == members ? upcoming_weight() : nullptr;
    each_task(shares, [&](int64_t index) { multiply_share(problem, {index, shares}, upcoming); });
  }

 private:
  static constexpr int kSpareRows = 4;

  // It is fetched while the product before it ends. After the last comes the next pass's first.
  const Weight* upcoming_weight() const {
    const size_t count = program.instructions.size();
    for (size_t i = next; i < next + count; ++i) {
      const auto* op = std::get_if<op::Multiply>(&program.instructions[i < count ? i : i - count].op);
      if (op) return &op->weight;
    }
    return nullptr;
  }

  static int64_t spare_width(const Program& program) {
    int64_t words = 0;
    for (const Slot& slot : program.slots) words = std::max(words, slot.words);
    return round_up(words, kRotation) + kRotation;
  }

  const Scratch spare_;
  int64_t job_ = 0;
};

}  // namespace vitfast::VITFAST_ISA
