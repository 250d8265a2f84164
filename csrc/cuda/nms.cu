// Greedy NMS for a whole batch, with no word from the device to the host. The sorted boxes go by in slabs of
// 1024, which is one bit each in a warp's 32 words. For each slab, the whole GPU strikes out what earlier
// slabs' survivors overlap and, in the same launch, writes the slab's own overlaps as a bit matrix; then
// one warp per problem walks that matrix. Once a problem has its quota, its blocks return at once.
#include <algorithm>

#include "cuda/ranking.cuh"

namespace vitfast::cuda {
namespace {

constexpr int kSlab = kWarp * 32, kTile = 128;
constexpr uint32_t kAllLanes = ~0u;

// The blocks that divide one tile's comparisons with earlier survivors.
#ifdef __CUDACC__
constexpr int kMostShares = 128;
#else
constexpr int kMostShares = 2;  // so that the small checks on CPU threads make a block loop too
#endif

struct Candidate {
  Box box;
  int64_t category;
};

// The places `first` to `first + size` of every problem's line.
struct Slab {
  int64_t first;
  int size, words, tiles;

  Slab(int64_t first, int64_t length)
      : first(first),
        size(std::min<int64_t>(length - first, kSlab)),
        words(ceil_div(size, 32)),
        tiles(ceil_div(size, kTile)) {}
};

struct State {
  Nms nms;
  int64_t length, quota;
  const Rank* ranks;   // (P,length)
  int64_t* kept;       // (P,quota): the survivors so far
  int64_t* counts;     // (P)
  uint32_t* struck;    // (P,32): the slab's boxes that are absent, or that earlier survivors overlap
  uint32_t* overlaps;  // (P,32 x slab words,slab words)

  __device__ bool is_full(int64_t problem) const { return counts[problem] >= quota; }
  __device__ Rank rank_at(int64_t problem, int64_t place) const { return ranks[problem * length + place]; }

  __device__ Candidate candidate(int64_t problem, int64_t index) const {
    return {box_at(nms.boxes, problem, index, nms.rule.margin),
            nms.classes.data ? at<int64_t>(nms.classes, problem, index) : 0};
  }
};

// The operations and their order are torchvision's on the CPU, and the build keeps nvcc from fusing them.
__device__ bool overlap(const Candidate& one, const Candidate& other, OverlapRule rule) {
  const Box &a = one.box, &b = other.box;
  const float width = fminf(a.x2, b.x2) - fmaxf(a.x1, b.x1) + rule.margin,
              height = fminf(a.y2, b.y2) - fmaxf(a.y1, b.y1) + rule.margin;
  const float shared = fmaxf(width, 0.0f) * fmaxf(height, 0.0f);
  if (one.category != other.category || (shared == 0 && rule.limit >= 0)) return false;
  return shared / (a.area + b.area - shared) > rule.limit;
}

// A block has one tile of the slab, and every `shares`-th tile of the survivors.
__device__ void strike_out(const State& state, Slab slab, int shares, int block, Candidate* survivors) {
  const int share = block % shares, row = block / shares % slab.tiles * kTile + threadIdx.x;
  const int64_t problem = block / shares / slab.tiles, count = state.counts[problem];
  if (state.is_full(problem)) return;

  const Rank rank = state.rank_at(problem, slab.first + lesser(row, slab.size - 1));
  const Candidate own = state.candidate(problem, index_of(rank));
  bool struck = row >= slab.size || rank >= kFirstInvalid;
  for (int64_t first = share * kTile; first < count; first += shares * kTile) {
    const int size = lesser<int64_t>(count - first, kTile);
    if (const int i = threadIdx.x; i < size) {
      survivors[i] = state.candidate(problem, state.kept[problem * state.quota + first + i]);
    }
    __syncthreads();
    for (int i = 0; i < size && !struck; ++i) struck = overlap(survivors[i], own, state.nms.rule);
    __syncthreads();
  }
  if (struck) atomicOr(&state.struck[problem * kWarp + row / 32], 1u << row % 32);
}

// A block has a tile's rows of the matrix, and a thread one word of a row. `kRanked` puts the boxes in the
// order of their line, where a row tells only of later boxes. Otherwise they stay as given, and rows are
// whole.
template <bool kRanked>
__device__ void write_overlaps(const State& state, Slab slab, int block, Candidate* columns) {
  const int word = block % slab.words, first_column = 32 * word;
  const int first_row = block / slab.words % slab.tiles * kTile, row = first_row + threadIdx.x;
  const int64_t problem = block / slab.words / slab.tiles;
  if (kRanked && (first_column < first_row || state.is_full(problem))) return;

  const auto candidate = [&](int i) {
    return state.candidate(problem, kRanked ? index_of(state.rank_at(problem, slab.first + i)) : i);
  };
  const int size = lesser(slab.size - first_column, 32);
  if (const int i = threadIdx.x; i < size) columns[i] = candidate(first_column + i);
  const Candidate own = candidate(lesser(row, slab.size - 1));
  __syncthreads();
  if (row >= slab.size) return;

  uint32_t bits = 0;
  for (int i = 0; i < size; ++i) {
    const bool wanted = !kRanked || first_column + i > row;
    bits |= uint32_t{wanted && overlap(own, columns[i], state.nms.rule)} << i;
  }
  state.overlaps[(problem * 32 * slab.words + row) * slab.words + word] = bits;
}

__global__ void __launch_bounds__(kTile)
    compare_slab(const __grid_constant__ State state, Slab slab, int shares, int strikers) {
  __shared__ Candidate others[kTile];
  if (const int block = blockIdx.x; block < strikers) {
    strike_out(state, slab, shares, block, others);
  } else {
    write_overlaps<true>(state, slab, block - strikers, others);
  }
}

__global__ void __launch_bounds__(kTile) compare_all(const __grid_constant__ State state, Slab slab) {
  __shared__ Candidate others[32];
  write_overlaps<false>(state, slab, blockIdx.x, others);
}

// One word of each of 32 rows of the matrix, and for this lane the rank of one of those rows.
struct Rows {
  uint32_t words[32];
  Rank rank;
};

// Words that were never written are read too: they tell of boxes that are settled already, or absent.
__device__ Rows load_rows(const State& state, Slab slab, int64_t problem, int word, int lane) {
  const uint32_t* column =
      state.overlaps + (problem * slab.words + word) * 32 * slab.words + lesser(lane, slab.words - 1);
  Rows rows;
#pragma unroll
  for (int bit = 0; bit < 32; ++bit) rows.words[bit] = column[bit * slab.words];
  rows.rank = state.rank_at(problem, slab.first + lesser(word * 32 + lane, slab.size - 1));
  return rows;
}

// A warp per problem. Lane w holds word w of what is suppressed, and word w of the 32 rows in hand. So the
// lane of those 32 boxes settles them alone, and tells the others which rows count.
__global__ void __launch_bounds__(kWarp) keep_survivors(const __grid_constant__ State state, Slab slab) {
  const int64_t problem = blockIdx.x;
  const int lane = threadIdx.x;
  int64_t count = state.counts[problem];
  if (count >= state.quota) return;

  uint32_t suppressed = state.struck[problem * kWarp + lane];
  state.struck[problem * kWarp + lane] = 0;  // for the next slab
  Rows next = load_rows(state, slab, problem, 0, lane);
  for (int word = 0; word < slab.words && count < state.quota; ++word) {
    const Rows rows = next;
    next = load_rows(state, slab, problem, lesser(word + 1, slab.words - 1), lane);
    uint32_t settled = suppressed;
#pragma unroll
    for (int bit = 0; bit < 32; ++bit) settled |= settled >> bit & 1 ? 0 : rows.words[bit];
    const uint32_t survivors = __shfl_sync(kAllLanes, ~settled, word);
#pragma unroll
    for (int bit = 0; bit < 32; ++bit) suppressed |= survivors >> bit & 1 ? rows.words[bit] : 0;

    const int64_t slot = count + __popc(survivors & ((1u << lane) - 1));
    if ((survivors >> lane & 1) && slot < state.quota) {
      state.kept[problem * state.quota + slot] = index_of(rows.rank);
      if (state.nms.survived.data) at<bool>(state.nms.survived, problem, index_of(rows.rank)) = true;
    }
    count += __popc(survivors);
  }
  __syncwarp();  // every lane has read the old count
  if (lane == 0) state.counts[problem] = lesser(count, state.quota);
}

// A warp per problem, all over one matrix. Lane w holds word w of what is suppressed, by index.
__global__ void __launch_bounds__(kWarp) mark_survivors(const __grid_constant__ State state, Slab slab) {
  const int64_t problem = blockIdx.x;
  const int lane = threadIdx.x;
  uint32_t suppressed = 0;
  for (int place = 0; place < slab.size; ++place) {
    const Rank rank = state.rank_at(problem, place);
    if (rank >= kFirstInvalid) return;
    const int index = index_of(rank);
    if (__shfl_sync(kAllLanes, suppressed, index / 32) >> index % 32 & 1) continue;
    if (lane < slab.words) suppressed |= state.overlaps[index * slab.words + lane];
    if (lane == 0) at<bool>(state.nms.survived, problem, index) = true;
  }
}

}  // namespace

void nms(const Nms& nms, const Stream& stream) {
  const Launcher launcher(stream);
  const int64_t problems = nms.problems(), length = nms.length(), quota = nms.quota();
  State state{nms, length, quota};
  if (nms.indices) {
    state.kept = launcher.fill(nms.indices.as<int64_t>(), problems * quota, 0xFF);
    state.counts = launcher.fill(nms.counts.as<int64_t>(), problems, 0);
  } else {
    launcher.fill(nms.survived.as<bool>(), problems * length, 0);
  }
  if (problems == 0 || length == 0 || quota == 0) return;
  state.ranks = sorted_ranks(nms, launcher);

  const Slab largest(0, length);
  if (nms.shares_boxes() && length <= kSlab) {
    state.overlaps = launcher.allocate<uint32_t>(largest.size * largest.words);
    launcher.run(compare_all, largest.tiles * largest.words, kTile, state, largest);
    launcher.run(mark_survivors, problems, kWarp, state, largest);
    return;
  }

  if (!nms.indices) {
    state.kept = launcher.allocate<int64_t>(problems * quota);
    state.counts = launcher.zeros<int64_t>(problems);
  }
  state.struck = launcher.zeros<uint32_t>(problems * kWarp);
  state.overlaps = launcher.allocate<uint32_t>(problems * 32 * largest.words * largest.words);
  for (int64_t first = 0; first < length; first += kSlab) {
    const Slab slab(first, length);
    const int shares = std::clamp<int64_t>(ceil_div(std::min(first, quota), kTile), 1, kMostShares);
    const int64_t strikers = problems * slab.tiles * shares, writers = problems * slab.tiles * slab.words;
    launcher.run(compare_slab, strikers + writers, kTile, state, slab, shares, static_cast<int>(strikers));
    launcher.run(keep_survivors, problems, kWarp, state, slab);
  }
}

}  // namespace vitfast::cuda
