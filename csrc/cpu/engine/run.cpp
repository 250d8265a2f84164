// The engine: every thread of one parallel region walks a program's instructions, and does its part of each.
//
// partition.h says which rows are a thread's and its crew's. An instruction on rows takes the thread's own, a
// product the crew's, and attention and windows read any. The program says where threads must wait for that.
#include <chrono>

#include "cpu/engine/grid_ops.h"
#include "cpu/engine/parallel.h"
#include "cpu/engine/token_ops.h"

namespace vitfast::VITFAST_ISA {
namespace {

// Lets the caller end a long call. It may have to wait for Python's lock, so it is asked seldom.
class Poller {
 public:
  explicit Poller(void (*poll)()) : poll_(poll) {}

  void operator()() {
    if (Clock::now() < due_) return;
    poll_();
    due_ = Clock::now() + kInterval;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{200};

  void (*const poll_)();
  Clock::time_point due_ = Clock::now() + kInterval;
};

void fetch(const void* from, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(static_cast<const char*>(from) + at, 0, 2);
}

// Biases and scales have left the caches since the last call, and no kernel can hide the wait for them.
void fetch_vectors(const Instruction& instruction) {
  const auto fetch_all = [](const auto&... vectors) {
    (fetch(vectors.data, vectors.size[0] * item_size(vectors.dtype)), ...);
  };
  if (const auto* op = std::get_if<op::Norm>(&instruction.op)) fetch_all(op->weight, op->bias, op->x_bias);
  if (const auto* op = std::get_if<op::Multiply>(&instruction.op)) {
    fetch_all(op->bias, op->weight.scales, op->weight.offsets);
  }
}

// Only the calling thread has a `poller`.
void walk(Worker& worker, Range pass, Poller* poller) {
  const std::vector<Instruction>& instructions = worker.program.instructions;
  worker.pass = pass;
  for (worker.next = 0; worker.next < instructions.size();) {
    const Instruction& instruction = instructions[worker.next++];
    if (worker.next < instructions.size()) fetch_vectors(instructions[worker.next]);
    if (worker.next + 2 < instructions.size()) fetch(&instructions[worker.next + 2], sizeof instruction);
    if (poller && instruction.wait == Wait::team) (*poller)();
    worker.wait_for(instruction);
    std::visit([&](const auto& op) { run(worker, op); }, instruction.op);
  }
}

}  // namespace
}  // namespace vitfast::VITFAST_ISA

namespace vitfast {

using namespace VITFAST_ISA;

template <>
void engine::run<kIsa>(const Program& program, const Batch& batch, int threads, void (*poll)()) {
  const Partition partition(program, batch, threads);
  Poller poller(poll);
  if (partition.is_independent) {
    return parallel_for(threads, partition.passes.size(), [&](int64_t index) {
      const WorkBuffer work(program, batch, {&partition.passes[index], 1});
      Team alone(1);
      Worker worker(program, batch, work, alone, {0, 1});
      walk(worker, partition.passes[index], omp_get_thread_num() ? nullptr : &poller);
    });
  }
  const WorkBuffer work(program, batch, partition.passes);
  Team::run(threads, partition.team, [&](Team& team, Share thread) {
    Worker worker(program, batch, work, team, thread);
    for (const Range pass : partition.passes) walk(worker, pass, thread.index ? nullptr : &poller);
  });
}

template <>
int64_t engine::rounded_words<kIsa>(Dtype weight, int64_t width) {
  const Dtype input = unit_for(weight).input;
  return input == Dtype::uint8      ? Int8Row::size(width)
         : input == Dtype::bfloat16 ? round_up(width, 32) / 2
                                    : 0;
}

}  // namespace vitfast
