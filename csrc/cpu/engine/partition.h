// How the engine shares a batch among threads.
//
// The batch goes through in passes of whole sequences, small enough for a thread's rows to stay in its cache,
// so the work buffer does not grow with the batch. Within a pass, threads form crews. A crew owns a run of
// rows, and its members take the tiles of each product from a counter. With a few rows for each thread, or
// with thousands, all are one crew; in between, each thread is a crew of its own. With many sequences,
// threads never meet: each takes the next small pass when it is free.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/engine/program.h"
#include "cpu/engine/team.h"

namespace vitfast::engine {

constexpr int64_t kPassRows = 128;    // for each thread
constexpr int64_t kCrewRows = 48;     // with fewer, a crew would wait for the weights, all of which it reads
constexpr int64_t kCachedRows = 512;  // for each thread
constexpr int64_t kLongestAlone = 1 << 13;  // rows. Each thread would need a work buffer for so many

inline Range rows_of(const Space& space, Range sequences) {
  return {space.offsets[sequences.begin], space.offsets[sequences.end]};
}

// A pass has at least `rows` rows. If they `taper`, the last ones are smaller, for threads to end together.
inline std::vector<Range> passes_of(const Space& space, int64_t rows, bool taper) {
  const std::vector<int64_t>& offsets = space.offsets;
  const int64_t total = offsets.back();
  std::vector<Range> passes;
  for (int64_t first = 0, end = 0; offsets[first] < total; first = end) {
    const int64_t left = total - offsets[first], least = taper && 4 * left <= total ? rows / 2 : rows;
    const int64_t wanted = left / std::max<int64_t>(1, left / least);
    while (offsets[end] - offsets[first] < wanted) ++end;
    passes.push_back({first, end});
  }
  return passes;
}

inline int64_t longest_of(const Space& space) {
  int64_t longest = 0;
  for (size_t i = 1; i < space.offsets.size(); ++i) {
    longest = std::max(longest, space.offsets[i] - space.offsets[i - 1]);
  }
  return longest;
}

struct Partition {
  std::vector<Range> passes;  // of sequences
  int64_t team;               // the threads that share each pass
  bool is_independent;        // whether passes run side by side

  Partition(const Program& program, const Batch& batch, int threads) {
    const Space& space = batch.spaces[program.pass_space];
    const int64_t rows = space.offsets.back(), longest = std::max(kPassRows / 2, longest_of(space));
    // The last pass, during which some threads are idle, must be a small part of each one's work.
    is_independent = threads > 1 && rows >= 6 * threads * longest && longest <= kLongestAlone;
    // Reading a weight costs about as much as multiplying 16 more rows by it.
    const double worth = (rows + 16) * program.threads_per_row;
    // Each thread also makes every barrier longer, so a large team grows as the root of the work.
    team = is_independent ? 1 : std::clamp<double>(std::min(worth, std::sqrt(8 * worth)), 1, threads);
    passes = passes_of(space, kPassRows * team, is_independent);
  }
};

// One thread's crew, among as many of one size as `rows` can keep busy.
struct Crew {
  int64_t index = 0;
  Share member{};
  Range rows{};

  Crew() = default;
  Crew(const Program& program, int64_t all_rows, Share thread) {
    // Each crew would lay out all of a plain weight. And rows that no cache holds need not stay with one
    // thread.
    const bool is_one = !program.is_packed || all_rows > kCachedRows * thread.count;
    int64_t crews = is_one ? 1 : std::clamp<int64_t>(all_rows / kCrewRows, 1, thread.count);
    while (thread.count % crews) --crews;
    const int64_t members = thread.count / crews;
    index = thread.index / members;
    member = {thread.index % members, members};
    rows = Share{index, crews}.of(all_rows);
  }
};

}  // namespace vitfast::engine
