// x W^T with its epilogue, from one row to thousands.
//
// W is cut into strips of kStripColumns outputs, and a strip into blocks of up to kBlockSteps steps. A block
// stays in L1 while every row of x passes it, a register tile at a time (linear_tile.h), and meanwhile the
// next block is fetched. A packed weight is already a run of such blocks; a plain one is copied a block at a
// time. The sums of a panel (some rows x a few strips) wait in L2 from one block to the next.
//
// Threads share out rows and strips, never the summed dimension, so a row's result depends neither on their
// number nor on the other rows.
#include <bit>

#include "cpu/product/linear_epilogue.h"
#include "cpu/engine/parallel.h"
#include "cpu/product/product.h"
#include "cpu/product/quantize.h"
#include "cpu/engine/shares.h"

namespace vitfast::VITFAST_ISA {
namespace {

constexpr int64_t kBlockSteps = 128;
constexpr int64_t kPanelRows = 400, kPanelSums = 96 * 1024;
constexpr int64_t kResidentInput = 256 * 1024;  // bytes of x that stay in L2 while the weight streams past

// Each thread keeps one, whose size does not depend on the problems that it has served.
struct Workspace {
  Scratch sums{1, kPanelSums}, x{kPanelRows, 2 * kBlockSteps}, weights{1, 2 * kBlockSteps * kStripColumns};

  Workspace() { fill(weights, 1, 2 * kBlockSteps * kStripColumns); }
};

View transposed(View matrix) {
  std::swap(matrix.size[0], matrix.size[1]);
  std::swap(matrix.stride[0], matrix.stride[1]);
  return matrix;
}

bool is_column_major(const View& matrix) { return matrix.stride[0] == 1 && matrix.stride[1] != 1; }

// Copies part of a matrix as float32, with zeros up to the end of each row's last vector.
void gather(const View& matrix, Range rows, Range columns, Matrix to) {
  if (!is_column_major(matrix)) {
    for (int64_t i = 0; i < rows.size(); ++i) {
      read_padded(matrix.row(rows.begin + i).from(columns.begin), columns.size(), to[i]);
    }
    return;
  }
  const View lines = transposed(matrix);
  for (int64_t column = columns.begin; column < columns.end; column += kLanes) {
    for (int64_t row = rows.begin; row < rows.end; row += kLanes) {
      const int64_t height = std::min<int64_t>(kLanes, rows.end - row),
                    width = std::min<int64_t>(kLanes, columns.end - column);
      alignas(64) float spare[kLanes * kLanes];
      Matrix square{spare, kLanes};
      if (matrix.dtype == Dtype::float32 && height == kLanes && width == kLanes) {
        square = {lines.as<float>() + column * lines.stride[0] + row, lines.stride[0]};
      } else {
        fill(square, kLanes, kLanes);
        for (int64_t i = 0; i < width; ++i) read(lines.row(column + i).from(row), height, square[i]);
      }
      transpose(square, kLanes, kLanes, to.from(row - rows.begin, column - columns.begin));
    }
  }
}

// Covers part of a matrix, in `turns` calls of `advance`.
Lookahead lookahead(const View& matrix, Range rows, Range columns, int64_t turns) {
  if (is_column_major(matrix)) return lookahead(transposed(matrix), columns, rows, turns);
  if (matrix.stride[1] != 1) return {};
  const int64_t item = item_size(matrix.dtype), row_bytes = columns.size() * item,
                lines = rows.size() * ceil_div(row_bytes, 64);
  return {matrix.row(rows.begin).from(columns.begin).data, matrix.stride[0] * item, row_bytes, lines,
          ceil_div(lines, turns)};
}

int64_t values_per_step(const Linear& problem) {
  if (problem.weight.is_packed()) return problem.weight.values.size[3];
  return kHasDotBf16 && problem.in_bf16 ? 2 : 1;
}

// Whether each row of a bf16 matrix can be read as words of two values.
bool lies_in_pairs(const View& matrix) {
  return matrix.dtype == Dtype::bfloat16 && matrix.stride[1] == 1 && matrix.size[1] % 2 == 0 &&
         matrix.stride[0] % 2 == 0 && reinterpret_cast<uintptr_t>(matrix.data) % 4 == 0;
}

View as_words(const View& pairs) {
  return {pairs.data, Dtype::float32, 2, {pairs.size[0], pairs.size[1] / 2}, {pairs.stride[0] / 2, 1}};
}

// Blocks are of even size, since a short last one would cost nearly as much as a whole one.
int64_t block_steps(int64_t steps) { return round_up(ceil_div(steps, ceil_div(steps, kBlockSteps)), 16); }

const float* packed_block(const Weight& weight, int64_t strip, int64_t step) {
  return weight.values.as<float>() + (strip * weight.values.size[1] + step) * kStripColumns;
}

Lookahead packed_lookahead(const Weight& weight, int64_t strip, int64_t step, int64_t turns) {
  const int64_t steps = weight.values.size[1], lines = 3 * std::min(block_steps(steps), steps - step);
  return {reinterpret_cast<const char*>(packed_block(weight, strip, step)), 0, 64 * lines, lines,
          ceil_div(lines, turns)};
}

const TileKernels& tile_kernels(int64_t values_per_step) {
  if (values_per_step == 1) return kTileKernels<Float32Dot>;
  if (values_per_step == 2) return kTileKernels<std::conditional_t<kHasDotBf16, Bf16Dot, WidenedBf16Dot>>;
  if constexpr (kIsa != Isa::plain) {
    if (uses_vnni(kIsa)) return kTileKernels<VnniDot>;
  }
  return kTileKernels<WidenedInt8Dot>;
}

struct Part {
  Range rows, strips;
};

// Tries each grid of threads. Reading a strip costs a thread about as much as multiplying 16 more rows by it,
// and reading a row about half of what one more strip does.
Part part_of(int64_t rows, int64_t strips, Share share) {
  int64_t across = 1, least = INT64_MAX;
  for (int64_t tried = 1; tried <= std::min(share.count, strips); ++tried) {
    const int64_t cost = (ceil_div(rows, share.count / tried) + 16) * (2 * ceil_div(strips, tried) + 1);
    if (cost < least) least = cost, across = tried;
  }
  const int64_t down = share.count / across;
  if (share.index >= down * across) return {};
  return {Share{share.index / across, down}.of(rows), Share{share.index % across, across}.of(strips)};
}

class Product {
 public:
  Product(const Linear& problem, Workspace& workspace)
      : x_(problem.x),
        weight_(problem.weight),
        workspace_(workspace),
        kernels_(tile_kernels(values_per_step(problem))),
        epilogue_(problem),
        per_step_(values_per_step(problem)),
        steps_(ceil_div(x_.size[1], per_step_)),
        block_steps_(block_steps(steps_)),
        rounds_x_(kHasDotBf16 && per_step_ == 2),
        copies_x_(rounds_x_ ? !lies_in_pairs(x_) : !weight_.is_int8() && !lies_in_floats()) {}

  // `after` is the block of another weight that will be wanted first when this is done.
  void run(Range rows, Range strips, const Weight* after, int64_t after_strip) {
    const bool resident = rows.size() * x_.size[1] * item_size(x_.dtype) <= kResidentInput;
    const int64_t widest = resident && !copies_x_ ? 1 : kPanelSums / (rows.size() * kStripColumns);
    const int64_t panels = ceil_div(strips.size(), widest), tiles = ceil_div(rows.size(), kTileRows);
    for (int64_t index = 0; index < panels; ++index) {
      const Range panel = Share{index, panels}.of(strips);
      for (int64_t step = 0; step < steps_; step += block_steps_) {
        const int64_t next_step = step + block_steps_ < steps_ ? step + block_steps_ : 0;
        const int64_t turns = tiles * (kStripColumns / kTileWidth) *
                              ceil_div(std::min(block_steps_, steps_ - step), kStepsPerLookahead);
        const Matrix x = input_block(rows, step);
        x_ahead_ =
            resident && index ? Lookahead{} : lookahead(x_, rows, depths(next_step), tiles * panel.size());
        for (int64_t strip = panel.begin; strip < panel.end; ++strip) {
          Lookahead ahead;
          if (strip + 1 < panel.end) {
            ahead = weight_lookahead(strip + 1, step, turns);
          } else if (next_step || panel.end < strips.end) {
            ahead = weight_lookahead(next_step ? panel.begin : panel.end, next_step, turns);
          } else if (after) {
            ahead = packed_lookahead(*after, after_strip, 0, turns);
          }
          float* sums = workspace_.sums[0] + (strip - panel.begin) * rows.size() * kStripColumns;
          multiply_block(x, rows, strip, step, sums, ahead);
        }
      }
    }
  }

 private:
  bool lies_in_floats() const {
    return x_.dtype == Dtype::float32 && x_.stride[1] == 1 && x_.size[1] % per_step_ == 0;
  }

  Range depths(int64_t step) const {
    return {step * per_step_, std::min((step + block_steps_) * per_step_, x_.size[1])};
  }
  Range columns(int64_t strip) const {
    return {strip * kStripColumns, std::min((strip + 1) * kStripColumns, weight_.values.size[0])};
  }

  void multiply_block(Matrix x, Range rows, int64_t strip, int64_t step, float* sums, Lookahead ahead) {
    const bool is_last = step + block_steps_ >= steps_, is_only = is_last && step == 0;
    Tile tile{nullptr,  x.stride, weight_block(strip, step), std::min(block_steps_, steps_ - step), nullptr,
              step > 0, ahead};
    if (is_last) epilogue_.start_strip(strip);
    // Tiles are as even as can be: 17 rows go faster as 6 + 6 + 5 than as 8 + 8 + 1.
    const int64_t tiles = ceil_div(rows.size(), kTileRows), least = rows.size() / tiles,
                  taller = rows.size() % tiles;
    for (int64_t index = 0, row = 0; index < tiles; ++index) {
      const int64_t height = least + (index < taller);
      tile.x = x[row];
      tile.sums = is_only ? workspace_.sums[0] : sums + row * kStripColumns;
      x_ahead_.advance();
      if (is_last) epilogue_.prefetch(rows.begin + row, height);
      kernels_[height - 1](tile);
      if (is_last) epilogue_.finish(tile.sums, rows.begin + row, height);
      row += height;
    }
  }

  Matrix input_block(Range rows, int64_t step) const {
    const Range depth = depths(step);
    const Matrix in_place{reinterpret_cast<float*>(x_.row(rows.begin).from(depth.begin).data),
                          x_.stride[0] * item_size(x_.dtype) / 4};
    if (!copies_x_) return in_place;
    const bool readable = rounds_x_ && lies_in_floats() && depth.size() % kLanes == 0;
    const Matrix copy = workspace_.x;
    if (!readable) gather(x_, rows, depth, copy);
    if (rounds_x_) Bf16Words::pair_columns(readable ? in_place : copy, rows.size(), depth.size(), copy);
    return copy;
  }

  const float* weight_block(int64_t strip, int64_t step) const {
    if (weight_.is_packed()) return packed_block(weight_, strip, step);
    const Matrix block{workspace_.weights[0], kStripColumns};
    const Range depth = depths(step);
    if (per_step_ == 2 && lies_in_pairs(weight_.values)) {
      gather(transposed(as_words(weight_.values)), {step, depth.end / 2}, columns(strip), block);
    } else {
      gather(transposed(weight_.values), depth, columns(strip), block);
      if (per_step_ == 2) Bf16Words::pair_rows(block, depth.size(), kStripColumns, block);
    }
    return block.data;
  }

  Lookahead weight_lookahead(int64_t strip, int64_t step, int64_t turns) const {
    if (weight_.is_packed()) return packed_lookahead(weight_, strip, step, turns);
    return lookahead(weight_.values, columns(strip), depths(step), turns);
  }

  const View& x_;
  const Weight& weight_;
  Workspace& workspace_;
  const TileKernels& kernels_;
  Epilogue epilogue_;
  const int64_t per_step_, steps_, block_steps_;
  const bool rounds_x_, copies_x_;
  Lookahead x_ahead_;
};

void multiply_together(const Linear& problem, int threads) {
  constexpr int64_t kWorkPerShare = 1 << 19;  // waking a thread is worth about this many multiply-adds
  const int64_t work = (problem.x.size[0] + 16) * problem.x.size[1] * problem.out.size[1];
  int64_t shares = std::clamp<int64_t>(work / kWorkPerShare, 1, threads);
  if (shares == 1) return multiply_share(problem, {0, 1});
  // Shares of half a panel cost no more, and let a fast core take over from a slow one.
  const uint64_t halves = problem.x.size[0] * problem.out.size[1] / (kPanelSums / 2);
  shares *= std::bit_floor(std::clamp<uint64_t>(halves / shares, 1, 8));
  parallel_for(threads, shares, [&](int64_t index) { multiply_share(problem, {index, shares}); });
}

void quantize_and_multiply(Linear problem, int threads) {
  const View x = problem.x;
  const int64_t rows = x.size[0], width = round_up(x.size[1], kRotation), run = ceil_div(1 << 15, width);
  const Scratch bytes(rows, width / 4), scales(1, rows);
  parallel_workers(threads, ceil_div(rows, run), [&] {
    return [&, values = Scratch(1, width)](int64_t task) {
      for (int64_t row = task * run; row < std::min(rows, (task + 1) * run); ++row) {
        read(x.row(row), x.size[1], values[0]);
        scales[0][row] = quantize_row(values[0], x.size[1], values[0], bytes[row]);
      }
    };
  });
  problem.x = view_of(bytes, rows, width, Dtype::uint8);
  problem.x_scales = view_of({scales.data, 1}, rows, 1);
  multiply_together(problem, threads);
}

}  // namespace

void multiply_share(const Linear& problem, Share share, const Weight* upcoming) {
  const int64_t rows = problem.out.size[0];
  const Part part = part_of(rows, ceil_div(problem.out.size[1], kStripColumns), share);
  if (part.rows.size() == 0 || part.strips.size() == 0) return;
  static thread_local Workspace workspace;
  Product product(problem, workspace);
  if (upcoming && !upcoming->is_packed()) upcoming = nullptr;
  const int64_t upcoming_strip = upcoming ? part_of(rows, upcoming->values.size[0], share).strips.begin : 0;
  const int64_t panels = ceil_div(part.rows.size(), kPanelRows);
  for (int64_t index = 0; index < panels; ++index) {
    product.run(Share{index, panels}.of(part.rows), part.strips, upcoming, upcoming_strip);
  }
}

}  // namespace vitfast::VITFAST_ISA

namespace vitfast {

using namespace VITFAST_ISA;

template <>
void linear<kIsa>(const Linear& problem, int threads) {
  if (problem.weight.is_int8()) return quantize_and_multiply(problem, threads);
  multiply_together(problem, threads);
}

}  // namespace vitfast
