// The dense product and its backward pass as ops: all the shares of a call are tasks of one parallel region.
#include <vector>

#include "cpu/engine/parallel.h"
#include "cpu/product/blocked.h"
#include "cpu/product/quantize.h"

namespace vitfast::VITFAST_ISA {
namespace {

constexpr int64_t kSummedColumns = 256, kSummedRows = 64;

// A share of some problems of one shape, which are taken in order.
struct Task {
  std::span<const Linear> chain;
  Share share;

  void operator()() const {
    for (const Linear& problem : chain) multiply_share(problem, share);
  }
};

// Returns whether the work is worth waking a thread for.
bool add_tasks(std::vector<Task>& tasks, std::span<const Linear> chain, int threads) {
  const int64_t count = share_count(chain[0], threads);
  for (int64_t index = 0; index < count; ++index) tasks.push_back({chain, {index, count}});
  return count > 1;
}

void multiply_together(std::span<const Linear> problems, int threads) {
  std::vector<Task> tasks;
  bool is_large = false;
  for (const Linear& problem : problems) is_large |= add_tasks(tasks, {&problem, 1}, threads);
  parallel_for(is_large ? threads : 1, tasks.size(), [&](int64_t index) { tasks[index](); });
}

void quantize_and_multiply(Linear problem, int threads) {
  const View x = problem.x;
  const int64_t rows = x.size[0], width = round_up(x.size[1], kRotation), run = ceil_div(1 << 15, width);
  const Scratch rounded(rows, Int8Row::size(width));
  parallel_workers(threads, ceil_div(rows, run), [&] {
    return [&, values = Scratch(1, width)](int64_t task) {
      for (int64_t row = task * run; row < std::min(rows, (task + 1) * run); ++row) {
        read(x.row(row), x.size[1], values[0]);
        quantize_row(values[0], x.size[1], values[0], rounded[row]);
      }
    };
  });
  problem.x = view_of(rounded, rows, width, Dtype::uint8);
  multiply_together({&problem, 1}, threads);
}

// Up to kSummedColumns of a gradient: taken back through the activation into `before`, if there is a slope,
// and summed down the rows into `sums`, if they are wanted. Summing in two stages keeps the error small.
void sum_columns(const View& grad, const View& slope, const View& before, const View& sums, int64_t first) {
  const int64_t rows = grad.size[0], count = std::min(kSummedColumns, grad.size[1] - first);
  alignas(64) float values[kSummedColumns], slopes[kSummedColumns], part[kSummedColumns] = {},
                                                                    total[kSummedColumns] = {};
  for (int64_t row = 0; row < rows; ++row) {
    for (const View* tensor : {&grad, &slope}) {
      if (!*tensor || row + 4 >= rows) continue;
      Lookahead(tensor->row(row + 4).from(first).data, 1, 0, count * item_size(tensor->dtype), 1).advance();
    }
    read_padded(grad.row(row).from(first), count, values);
    if (slope) {
      read_padded(slope.row(row).from(first), count, slopes);
      for (int64_t i = 0; i < count; i += kLanes) store(values + i, load(values + i) * load(slopes + i));
      write(values, count, before.row(row).from(first));
    }
    for (int64_t i = 0; i < count; i += kLanes) store(part + i, load(part + i) + load(values + i));
    if ((row + 1) % kSummedRows && row + 1 < rows) continue;
    for (int64_t i = 0; i < count; i += kLanes)
      store(total + i, load(total + i) + load(part + i)), store(part + i, Floats{});
  }
  if (sums) write(total, count, sums.row().from(first));
}

}  // namespace
}  // namespace vitfast::VITFAST_ISA

namespace vitfast {

using namespace VITFAST_ISA;

template <>
void linear<kIsa>(std::span<const Linear> problems, int threads) {
  if (!problems[0].weight.is_int8()) return multiply_together(problems, threads);
  for (const Linear& problem : problems) quantize_and_multiply(problem, threads);
}

template <>
void linear_backward<kIsa>(const LinearGrads& problem, int threads) {
  std::span<const View> grads = problem.grad_outs;
  const size_t count = grads.size();
  std::vector<std::pair<size_t, int64_t>> sums;  // a gradient, and its first column
  for (size_t i = 0; i < count; ++i) {
    if (!problem.slope && !problem.grad_biases[i]) continue;
    for (int64_t first = 0; first < grads[i].size[1]; first += kSummedColumns) sums.emplace_back(i, first);
  }
  const auto sum = [&](int64_t task) {
    const auto [i, first] = sums[task];
    sum_columns(problem.grad_outs[i], problem.slope, problem.grad_sums, problem.grad_biases[i], first);
  };
  bool is_large = grads[0].size[0] * grads[0].size[1] > 1 << 16;
  if (problem.slope) {
    parallel_for(is_large ? threads : 1, sums.size(), sum);
    sums.clear();
    grads = {&problem.grad_sums, 1};
  }

  std::vector<Linear> products;
  std::vector<Task> tasks;
  products.reserve(2 * count);  // tasks point into it
  for (size_t i = 0; problem.grad_x && i < count; ++i) {
    products.push_back({.x = grads[i],
                        .weight = {Source(problem.weights[i]).transposed()},
                        .residual = i ? problem.grad_x : problem.grad_x_so_far,
                        .out = problem.grad_x,
                        .in_bf16 = problem.in_bf16});
  }
  if (problem.grad_x) is_large |= add_tasks(tasks, products, threads);
  for (size_t i = 0; i < count; ++i) {
    if (!problem.grad_weights[i]) continue;
    products.push_back({.x = Source(grads[i]).transposed(),
                        .weight = {Source(problem.x).transposed()},
                        .out = problem.grad_weights[i],
                        .in_bf16 = problem.in_bf16});
    is_large |= add_tasks(tasks, {&products.back(), 1}, threads);
  }
  parallel_for(is_large ? threads : 1, tasks.size() + sums.size(),
               [&](size_t index) { index < tasks.size() ? tasks[index]() : sum(index - tasks.size()); });
}

}  // namespace vitfast
