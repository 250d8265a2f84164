// x W^T with its epilogue, from one row to thousands, on any unit.
//
// W is cut into strips of the unit's columns, and a strip into blocks of its steps. A block stays in L1 while
// every row of x passes it, a tile at a time, and meanwhile the next block is fetched. A packed weight is
// read where it lies, and a plain one is laid out a block at a time (layout.h), as x is if need be. The sums
// of a panel (some rows x some strips) wait from one block to the next, and the last block finishes them
// (epilogue.h).
//
// Threads share out rows and strips, never the summed dimension, so a row's result depends neither on their
// number nor on the other rows.
#include "cpu/product/blocked.h"

#include <unistd.h>

#include <bit>

#include "cpu/engine/parallel.h"
#include "cpu/product/epilogue.h"
#include "cpu/product/layout.h"
#include "cpu/product/live_steps.h"
#include "cpu/product/quantize.h"

namespace vitfast::VITFAST_ISA {
namespace {

constexpr int64_t kMostPanelRows = 1024;
// Sums that stay in L2; and more, which are worth their trip to L3 where each panel lays x out again.
constexpr int64_t kNearSums = 96 * 1024, kFarSums = 384 * 1024;
constexpr int64_t kResidentInput = 256 * 1024;  // bytes of x that stay in L2 while the weight streams past
constexpr int64_t kRowsWorthWidening = 24;

// Each thread keeps one, whose size does not depend on the problems that it has served.
struct Workspace {
  Scratch sums{1, kFarSums}, x{kMostPanelRows, kMostBlockSteps},
      weights{1, kMostBlockSteps * kMostBlockColumns}, live{kMostPanelRows, kMostBlockSteps + 1};
};

// As many as keep a block of x in under half of L2.
int64_t panel_rows(const Unit& unit) {
  static const int64_t cache = std::max<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 * 1024);
  return std::min(kMostPanelRows, cache * 2 / 5 / (unit.steps * unit.per_word * item_size(unit.input)));
}

const Unit& unit_of(const Linear& problem) {
  const Weight& weight = problem.weight;
  if (!weight.is_packed())
    return unit_for(problem.in_bf16 && has_bf16_unit() ? Dtype::bfloat16 : Dtype::float32);
  const Unit& unit = unit_for(weight.values.dtype, weight.is_paired);
  // For many rows, bf16 is widened once for each block, not at each tile. The sums keep their bits.
  const bool widens = unit.input == Dtype::float32 && problem.out.size[0] >= kRowsWorthWidening;
  return widens ? unit_for(Dtype::float32) : unit;
}

// Blocks are of even depth, since a short last one would cost nearly as much as a whole one.
int64_t block_depth(const Unit& unit, int64_t depth) {
  const int64_t blocks = ceil_div(depth, unit.steps * unit.per_word), line = 64 / item_size(unit.input);
  return depth ? round_up(ceil_div(depth, blocks), line) : line;
}

// A row for each group, from a column and a depth on.
Matrix packed_block(const Weight& weight, int64_t column, int64_t depth) {
  const int64_t per_word = weight.values.size[3], stride = weight.values.stride[0] / per_word;
  return {weight.values.as<float>() + column / kGroup * stride + depth / per_word * kGroup, stride};
}

Lookahead packed_lookahead(const Weight& weight, Range columns, Range depth, int64_t turns) {
  const Matrix block = packed_block(weight, columns.begin, depth.begin);
  return {block.data, ceil_div(columns.size(), kGroup), 4 * block.stride,
          4 * kGroup * ceil_div(depth.size(), weight.values.size[3]), turns};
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
  Product(const Linear& problem, const Unit& unit, Workspace& workspace)
      : x_(problem.x),
        weight_(problem.weight),
        unit_(unit),
        workspace_(workspace),
        features_(problem.out.size[1]),
        depth_(x_.size[1]),
        block_depth_(block_depth(unit, depth_)),
        x_layout_(x_, unit.input == Dtype::bfloat16 ? 2 : 1),
        weight_layout_(weight_.values, unit.per_word),
        epilogue_(problem),
        skips_zeros_(problem.skips_zeros && unit.multiply_live) {}

  ~Product() {
    if (unit_.release) unit_.release();
  }

  // The first block of `after` that lies at `after_column` will be wanted when this is done.
  void run(Range rows, Range strips, const Weight* after, int64_t after_column) {
    rows_ = rows;
    if (weight_.is_int8()) read_scales();
    const bool is_resident = rows.size() * depth_ * item_size(x_.dtype) <= kResidentInput;
    copies_x_ = !lies_in_words(x_, unit_.input, unit_.per_word) || (!is_resident && crowds_the_cache(strips));
    const int64_t strip_sums = (rows.size() + coarse_count_) * unit_.columns;
    const int64_t widest = copies_x_                      ? kFarSums / strip_sums
                           : is_resident && !skips_zeros_ ? 1
                                                          : kNearSums / strip_sums;
    const int64_t panels = ceil_div(strips.size(), widest), tiles = ceil_div(rows.size(), unit_.rows);
    for (int64_t index = 0; index < panels; ++index) {
      const Range panel = Share{index, panels}.of(strips);
      for (int64_t first = 0; first == 0 || first < depth_; first += block_depth_) {
        const Range depth = depths(first), next = depths(depth.end < depth_ ? depth.end : 0);
        const bool is_final = next.begin == 0 && panel.end == strips.end;
        const Matrix x = input_block(depth);
        const int64_t turns = find_steps(x, depth) * unit_.columns / unit_.turn;
        x_ahead_ = is_final || (is_resident && index) ? Lookahead{}
                                                      : x_layout_.lookahead(rows, next, tiles * panel.size());
        for (int64_t strip = panel.begin; strip < panel.end; ++strip) {
          if (strip + 1 < panel.end) {
            tile_.ahead = weight_lookahead(strip + 1, depth, turns);
          } else if (!is_final) {
            tile_.ahead = weight_lookahead(next.begin ? panel.begin : panel.end, next, turns);
          } else {
            tile_.ahead = after ? first_lookahead(*after, after_column, turns) : Lookahead{};
          }
          tile_.ahead.prefer_l1();
          // With one block there is nothing to keep, and every strip has the same sums.
          float* sums = workspace_.sums[0] + (depth.size() < depth_ ? (strip - panel.begin) * strip_sums : 0);
          multiply_block(x, columns(strip), depth, sums);
        }
      }
    }
  }

 private:
  Range depths(int64_t first) const { return {first, std::min(first + block_depth_, depth_)}; }
  Range columns(int64_t strip) const {
    return {strip * unit_.columns, std::min((strip + 1) * unit_.columns, features_)};
  }

  // Rows that lie a multiple of 1 KB apart fall into a few sets of L2, and push each other out.
  bool crowds_the_cache(Range strips) const {
    return !weight_.is_int8() && strips.size() >= 4 && x_.stride[0] * item_size(x_.dtype) % 1024 == 0;
  }

  Int8Row int8_row(int64_t row) const {
    return {reinterpret_cast<float*>(x_.row(rows_.begin + row).data), depth_};
  }

  void read_scales() {
    coarse_count_ = 0;
    for (int64_t row = 0; row < rows_.size(); ++row) {
      x_scales_[row] = int8_row(row).scale();
      if (int8_row(row).is_coarse()) coarse_rows_[coarse_count_++] = row;
    }
  }

  // The remainders of coarse rows go to the workspace, which int8 rows themselves never need.
  Matrix input_block(Range depth) {
    for (int64_t i = 0; i < coarse_count_; ++i) {
      std::copy_n(int8_row(coarse_rows_[i]).remainders() + depth.begin / 4, depth.size() / 4,
                  workspace_.x[i]);
    }
    const int64_t item = item_size(unit_.input);
    if (!copies_x_)
      return {reinterpret_cast<float*>(x_.row(rows_.begin).from(depth.begin).data), x_.stride[0] * item / 4};
    const Matrix copy{workspace_.x.data, Scratch::padded(block_depth_ * item / 4)};
    x_layout_.as_rows(rows_, depth, copy);
    return copy;
  }

  // How many steps all the tiles take through one strip. Their lists follow one another.
  int64_t find_steps(Matrix x, Range depth) {
    const int64_t steps = ceil_div(depth.size(), unit_.per_word), tiles = ceil_div(rows_.size(), unit_.rows);
    if (!skips_zeros_) return tiles * steps;
    int32_t* end = live_lists();
    for_each_tile(x, rows_.size(),
                  [&](int64_t row) { end = list_live_steps(x.from(row), tile_.rows, steps, end); });
    return end - live_lists() - tiles;
  }

  int32_t* live_lists() const { return reinterpret_cast<int32_t*>(workspace_.live.data); }

  Matrix weight_block(Range columns, Range depth) {
    const Matrix copy{workspace_.weights.data, round_up(block_depth_ / unit_.per_word, 16) * kGroup};
    if (!weight_.is_packed()) return weight_layout_.as_groups(columns, depth, copy), copy;
    const Matrix packed = packed_block(weight_, columns.begin, depth.begin);
    if (weight_.values.size[3] == unit_.per_word) return packed;
    for (int64_t group = 0; group * kGroup < columns.size(); ++group) {
      for (int64_t i = 0; i < ceil_div(depth.size(), 2) * kGroup; i += kLanes) {
        const Words pairs = load<Words>(packed[group] + i);
        float* to = copy[group] + i + (i & -kGroup);
        store(to, pairs << 16), store(to + kGroup, pairs & 0xFFFF0000);
      }
    }
    return copy;
  }

  Lookahead weight_lookahead(int64_t strip, Range depth, int64_t turns) const {
    if (weight_.is_packed()) return packed_lookahead(weight_, columns(strip), depth, turns);
    return weight_layout_.lookahead(columns(strip), depth, turns);
  }

  Lookahead first_lookahead(const Weight& weight, int64_t column, int64_t turns) const {
    const int64_t depth = weight.values.size[1] * weight.values.size[3];
    const Range columns{column, std::min(column + unit_.columns, weight.values.size[0] * kGroup)};
    return packed_lookahead(weight, columns, {0, std::min(depth, block_depth(unit_, depth))}, turns);
  }

  // Tiles are as even as can be: 17 rows go faster as 6 + 6 + 5 than as 8 + 8 + 1.
  template <class Body>
  VITFAST_INLINE void for_each_tile(Matrix x, int64_t rows, Body&& body) {
    const int64_t tiles = ceil_div(rows, unit_.rows), least = rows / tiles, taller = rows % tiles;
    tile_.a_row_stride = x.stride;
    for (int64_t index = 0, row = 0; index < tiles; ++index, row += tile_.rows) {
      tile_.a = x[row], tile_.rows = least + (index < taller);
      body(row);
    }
  }

  void multiply_block(Matrix x, Range columns, Range depth, float* first_sum) {
    const bool is_last = depth.end == depth_, is_only = depth.size() == depth_;
    const Matrix weights = weight_block(columns, depth), sums{first_sum, round_up(columns.size(), kGroup)};
    const Matrix remainder_sums = sums.from(rows_.size());
    tile_.b = weights.data, tile_.b_group_stride = weights.stride, tile_.columns = sums.stride;
    tile_.steps = ceil_div(depth.size(), unit_.per_word), tile_.accumulates = depth.begin > 0;
    if (is_last) epilogue_.start_strip(columns.begin, columns.size());
    if (coarse_count_) {
      for_each_tile(workspace_.x, coarse_count_, [&](int64_t row) {
        tile_.c = remainder_sums.from(row);
        unit_.multiply_tile(tile_);
      });
    }
    int64_t coarse = 0;
    tile_.live = live_lists();
    for_each_tile(x, rows_.size(), [&](int64_t row) {
      tile_.c = is_only ? sums : sums.from(row);
      x_ahead_.advance();
      if (is_last) epilogue_.prefetch(rows_.begin + row, tile_.rows);
      (skips_zeros_ ? unit_.multiply_live : unit_.multiply_tile)(tile_);
      if (skips_zeros_) tile_.live += 1 + *tile_.live;
      if (!is_last) return;
      for (; coarse < coarse_count_ && coarse_rows_[coarse] < row + tile_.rows; ++coarse) {
        add_remainders(remainder_sums[coarse], tile_.c[coarse_rows_[coarse] - row]);
      }
      epilogue_.finish(tile_.c.data, rows_.begin + row, tile_.rows,
                       weight_.is_int8() ? x_scales_ + row : nullptr);
    });
  }

  void add_remainders(const float* from, float* to) const {
    for (int64_t i = 0; i < tile_.columns; i += kLanes) {
      const Ints fine = epilogue_.without_offset(load<Words>(from + i), i) + (1 << (kRemainderBits - 1));
      store(to + i, load<Words>(to + i) + (Words)(fine >> kRemainderBits));
    }
  }

  const Source& x_;
  const Weight& weight_;
  const Unit& unit_;
  Workspace& workspace_;
  const int64_t features_, depth_, block_depth_;
  Layout x_layout_, weight_layout_;
  Epilogue epilogue_;
  const bool skips_zeros_;
  Block tile_{.b_step_stride = kGroup};
  Lookahead x_ahead_;
  Range rows_{};  // of the panel
  bool copies_x_ = false;
  int64_t coarse_count_ = 0;
  int32_t coarse_rows_[kMostPanelRows];
  float x_scales_[kMostPanelRows];
};

}  // namespace

void multiply_share(const Linear& problem, Share share, const Weight* upcoming) {
  const Unit& unit = unit_of(problem);
  const auto part_among = [&](int64_t features) {
    return part_of(problem.out.size[0], ceil_div(features, unit.columns), share);
  };
  const Part part = part_among(problem.out.size[1]);
  if (part.rows.size() == 0 || part.strips.size() == 0) return;
  static thread_local Workspace workspace;
  Product product(problem, unit, workspace);
  if (upcoming && !upcoming->is_packed()) upcoming = nullptr;
  const int64_t column =
      upcoming ? part_among(upcoming->values.size[0] * kGroup).strips.begin * unit.columns : 0;
  const int64_t panels = ceil_div(part.rows.size(), panel_rows(unit));
  for (int64_t index = 0; index < panels; ++index) {
    product.run(Share{index, panels}.of(part.rows), part.strips, upcoming, column);
  }
}

int64_t share_count(const Linear& problem, int threads) {
  constexpr int64_t kWorkPerShare = 1 << 19;  // waking a thread is worth about this many multiply-adds
  const int64_t rows = problem.out.size[0], features = problem.out.size[1];
  const int64_t shares =
      std::clamp<int64_t>((rows + 16) * problem.x.size[1] * features / kWorkPerShare, 1, threads);
  // More shares let a fast core take over from a slow one. Each lays a plain weight out for itself,
  // and looks for zeros in its rows.
  const uint64_t parts = rows * features / (problem.weight.is_packed() ? kNearSums / 2 : kFarSums * 3 / 4);
  return shares == 1 ? 1 : shares * std::bit_floor(std::clamp<uint64_t>(parts / shares, 1, problem.skips_zeros ? 2 : 8));
}

PackedCopy::PackedCopy(const Source& plain, bool in_bf16, int threads)
    : storage_(1, round_up(plain.size[0], kGroup) * round_up(plain.size[1], 32)) {
  const Dtype dtype = in_bf16 && has_bf16_unit() ? Dtype::bfloat16 : Dtype::float32;
  const int64_t features = plain.size[0], depth = plain.size[1], per_word = 4 / item_size(dtype);
  weight.values = View{reinterpret_cast<char*>(storage_.data),
                       dtype,
                       4,
                       {ceil_div(features, kGroup), ceil_div(depth, per_word), kGroup, per_word},
                       {round_up(depth, 32) * kGroup, kGroup * per_word, per_word, 1}};
  parallel_for(threads, ceil_div(features, kLongestRun / 4), [&](int64_t task) {
    const Range rows{task * kLongestRun / 4, std::min((task + 1) * kLongestRun / 4, features)};
    Layout layout(plain, per_word);
    for (int64_t first = 0; first < depth; first += kLongestRun) {
      layout.as_groups(rows, {first, std::min(first + kLongestRun, depth)},
                       packed_block(weight, rows.begin, first));
    }
  });
}

}  // namespace vitfast::VITFAST_ISA
