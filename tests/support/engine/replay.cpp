// replay RECORDING THREADS [INSTRUCTION]: runs a call, and prints its result's bytes. The instruction named
// waits for nobody.
//
// ThreadSanitizer cannot see how libgomp orders its threads, so the little that the engine asks of it is
// here.
#include <iostream>
#include <mutex>

#include "recording.h"

namespace {

thread_local vitfast::Share this_thread{0, 1};
std::mutex critical;

}  // namespace

extern "C" {

void GOMP_parallel(void (*body)(void*), void* data, unsigned count, unsigned) {
  std::vector<std::jthread> others;
  for (unsigned index = 1; index < count; ++index) {
    others.emplace_back([=] { this_thread = {index, count}, body(data); });
  }
  this_thread = {0, count}, body(data);
}

void GOMP_critical_start() { critical.lock(); }
void GOMP_critical_end() { critical.unlock(); }
int omp_get_thread_num() noexcept { return this_thread.index; }
int omp_get_num_threads() noexcept { return this_thread.count; }
}

int main(int count, char** arguments) {
  using namespace vitfast;
  engine::Recording call(arguments[1]);
  if (count > 3) call.program.instructions.at(std::stoi(arguments[3])).wait = engine::Wait::none;
  engine::run<Isa::VITFAST_ISA>(call.program, call.batch, std::stoi(arguments[2]), [] {});
  const View& out = call.batch.out;
  std::cout.write(out.data, out.size[0] * out.size[1] * item_size(out.dtype));
}
