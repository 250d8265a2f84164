// The instructions on grids, as one worker does its part of them.
#pragma once

#include "cpu/engine/worker.h"
#include "cpu/kernels/grouped_convolution.h"
#include "cpu/kernels/roi_align.h"
#if VITFAST_LANES == 16
#include "cpu/product/x86_units.h"
#endif

namespace vitfast::VITFAST_ISA {

// Of a convolution's windows: enough to pay for reading its weight again.
constexpr int64_t kRoundedRows = 192;

inline Windows windows_of(const Worker& worker, Buffer x, Window window) {
  return {worker.work[x], x.width, worker.space_of(x), *worker.space, window};
}

inline View out_of(const Worker& worker, const auto& op, Range rows) {
  return worker.view(op.out, rows, op.rounds_out ? Dtype::bfloat16 : Dtype::float32);
}

template <class Dot>
void convolve_groups(Worker& worker, const op::Convolve& op, const Windows& windows) {
  const Scratch bias(1, op.out.width + 2 * kLanes);
  GroupedConvolution<Dot> convolve({windows, op.weight.values, floats_of(op.bias, op.out.width, 0, bias[0]),
                                    worker.matrix(op.residual, 0), op.relu,
                                    out_of(worker, op, {0, worker.crew.rows.end})});
  worker.each_tile(convolve.kRunCells,
                   [&](Range rows, Share columns) { convolve(rows, columns.of(op.weight.values.size[0])); });
}

inline void run(Worker& worker, const op::Convolve& op) {
  const Windows windows = windows_of(worker, op.x, op.window);
  const int64_t depth = windows.taps() * op.x.width;
  const auto problem_of = [&](const Source& x, Range rows) {
    return Linear{.x = x,
                  .weight = op.weight,
                  .bias = op.bias,
                  .residual = worker.view(op.residual, rows),
                  .out = out_of(worker, op, rows),
                  .rectifies = op.relu,
                  .skips_zeros = true};
  };
  if (op.groups > 1) {
#if VITFAST_LANES == 16
    if (op.weight.values.dtype == Dtype::bfloat16) return convolve_groups<Bf16Dot>(worker, op, windows);
#endif
    convolve_groups<Float32Dot>(worker, op, windows);
  } else if (op.weight.is_int8()) {  // a row's scale needs all of the row
    const Scratch values(1, depth + kRotation), rounded(kRoundedRows, Int8Row::size(depth));
    worker.each_tile(kRoundedRows, [&](Range rows, Share columns) {
      for (int64_t i = 0; i < rows.size(); ++i) {
        GatheredWindows(windows, rows.begin).read(i, 0, depth, values[0]);
        quantize_row(values[0], depth, values[0], rounded[i]);
      }
      multiply_share(problem_of(rows_for_product(rounded, rows.size(), depth, Dtype::uint8), rows), columns);
    });
  } else {
    const GatheredWindows gathered(windows, worker.crew.rows.begin);
    worker.multiply(problem_of({gathered, worker.crew.rows.size(), depth}, worker.crew.rows));
  }
}

inline void run(Worker& worker, const op::MaxPool& op) {
  const Windows windows = windows_of(worker, op.x, op.window);
  worker.each_row([&](int64_t row) { max_pool(windows, row, worker.work[op.out][row]); });
}

inline void run(Worker& worker, const op::RoiAlign& op) {
  RoiAligner align(worker.batch.inputs[op.map_input], op.bins, op.samples);
  const Scratch bias(1, op.out.width);
  floats_of(op.bias, op.out.width, 0, bias[0]);
  const int64_t side = worker.space->width;
  const Range own = worker.crew.member.of(worker.crew.rows);
  for (int64_t row = own.begin, end; row < own.end; row = end) {
    const int64_t line = row / side;
    end = std::min(own.end, (line + 1) * side);
    float box[5];
    read(worker.batch.inputs[op.boxes_input].row(worker.pass.begin + line / side), 5, box);
    align(box, line % side, {row - line * side, end - line * side}, op.stride, bias[0], op.relu,
          out_of(worker, op, {row, end}));
  }
}

inline void run(Worker& worker, const op::Mean& op) {
  const Space& grid = worker.space_of(op.x);
  const int64_t cells = grid.height * grid.width;
  worker.each_row([&](int64_t row) {
    float* out = worker.work[op.out][row];
    std::fill_n(out, op.x.width, 0.0f);
    for (int64_t cell = 0; cell < cells; ++cell)
      add(out, worker.work[op.x][row * cells + cell], op.x.width, out);
    for (int64_t i = 0; i < op.x.width; ++i) out[i] /= cells;
  });
}

}  // namespace vitfast::VITFAST_ISA
