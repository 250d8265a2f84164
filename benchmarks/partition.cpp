// partition RECORDING THREADS: the half of partition.py that walks the engine, one thread after another.
//
// The engine, the product and attention are their own code, and so share the work out as they always do. Only
// the unit is replaced, by one that counts multiply-adds. Each thread has a clock that runs by that count.
#include <deque>
#include <iostream>

#include "cpu/product/unit.h"
#define unit_for real_unit_for
#include "cpu/product/units.cpp"
#undef unit_for

#include "cpu/engine/token_ops.h"
#include "recording.h"

using namespace vitfast;
using namespace VITFAST_ISA;

namespace {

std::vector<double> tasks;  // the multiply-adds of each that a thread has taken in this instruction

void count(Block& block) { tasks.back() += block.rows * block.columns * block.steps; }

struct Clocks {
  std::vector<double> times;
  double work = 0;
  int64_t barriers = 0;

  void meet(int64_t size) {
    for (auto first = times.begin(); first < times.end(); first += size) {
      std::fill_n(first, size, *std::max_element(first, first + size));
    }
    barriers += size > 1;
  }

  // A task that is nobody's own goes to the first of these threads to be free.
  void take(Range threads, double task) {
    *std::min_element(times.begin() + threads.begin, times.begin() + threads.end) += task;
    work += task;
  }

  double longest() const { return std::ranges::max(times); }
};

Clocks walk(const Recording& call, Range pass, int64_t size) {
  const WorkBuffer work(call.program, call.batch, {&pass, 1});
  Team team(size);
  std::deque<Worker> workers;
  for (int64_t i = 0; i < size; ++i)
    workers.emplace_back(call.program, call.batch, work, team, Share{i, size});
  Clocks clocks{std::vector<double>(size)};
  std::vector<double> left;
  for (const Instruction& instruction : call.program.instructions) {
    for (Worker& worker : workers) worker.pass = pass, worker.join_crew(instruction.space);
    const int64_t members = workers[0].crew.member.count;
    if (instruction.wait != Wait::none) clocks.meet(instruction.wait == Wait::team ? size : members);
    for (int64_t i = size - 1; i >= 0; --i) {
      tasks = {0};
      if (const auto* op = std::get_if<op::Multiply>(&instruction.op)) run(workers[i], *op);
      if (const auto* op = std::get_if<op::Attend>(&instruction.op)) {
        run(workers[i], *op);
        tasks = {std::reduce(tasks.begin(), tasks.end())};
      }
      clocks.take({i, i + 1}, tasks[0]);
      // The crew's first to run has emptied its counter.
      for (size_t task = 1; task < tasks.size(); ++task) left.push_back(tasks[task]);
      if (i % members) continue;
      for (const double task : std::exchange(left, {})) clocks.take({i, i + members}, task);
    }
  }
  return clocks;
}

}  // namespace

const Unit& vitfast::VITFAST_ISA::unit_for(Dtype, bool) {
  static const Unit unit = [] {
    Unit counting = real_unit_for(Dtype::float32, false);
    counting.multiply_tile = count;
    counting.multiply_any = [](Block& block, Prefetcher*) { count(block); };
    counting.release = [] { tasks.push_back(0); };
    return counting;
  }();
  return unit;
}

int main(int, char** arguments) {
  const Recording call(arguments[1]);
  const int threads = std::stoi(arguments[2]);
  const Partition partition(call.program, call.batch, threads);
  std::vector<double> teams(partition.is_independent ? threads : 1);
  double work = 0;
  int64_t barriers = 0;
  for (const Range pass : partition.passes) {
    const Clocks clocks = walk(call, pass, partition.team);
    *std::ranges::min_element(teams) += clocks.longest();
    work += clocks.work, barriers += clocks.barriers;
  }
  std::cout << partition.team * teams.size() << ' ' << std::ranges::max(teams) / work << ' ' << barriers
            << '\n';
}
