// Greedy NMS, a task per problem or class. Boxes are radix-sorted by score, and each is compared with those
// kept so far in the strips near it, a vector at a time; so a quota ends the work, and the boxes after it are
// never read. Once many are kept, the rest go into a tree, and each kept box strikes out only its neighbours.
// Problems over the same boxes share one bit matrix of overlaps instead.
#include "cpu/kernels/boxes.h"
#include "cpu/engine/parallel.h"
#include "cpu/kernels/radix_sort.h"

namespace vitfast::VITFAST_ISA {
namespace {

// From about this many kept boxes, a scan of them costs more than a box's share of the tree.
constexpr int64_t kLongestScan = 256 * kLanes;

class Ranker {
 public:
  std::span<const Rank> operator()(const Nms& nms, int64_t problem) {
    const View scores = nms.scores, valid = nms.valid;
    ranks_.resize(nms.length());
    size_t count = 0;
    for (uint32_t i = 0; i < ranks_.size(); ++i) {
      ranks_[count] = rank_of(at<float>(scores, problem, i), i);
      count += !valid || at<uint8_t>(valid, problem, i);
    }
    ranks_.resize(count);
    sort_by_upper_half(ranks_, spare_);
    return ranks_;
  }

 private:
  std::vector<Rank> ranks_, spare_;
};

class Suppressor {
 public:
  Suppressor(const Nms& nms, int threads)
      : boxes_(nms.boxes), rule_(nms.rule), threads_(threads), kept_(nms.rule) {}

  // Calls `keep(index)` for the first `quota` survivors, in order.
  template <class Keep>
  void run(int64_t problem, std::span<const Rank> ranks, int64_t quota, Keep keep) {
    const auto box = [&](int64_t place) {
      return box_at(boxes_, problem, index_of(ranks[place]), rule_.margin);
    };
    const int64_t count = ranks.size();
    const bool tree_pays = rule_.limit >= 0 && quota > 2 * kLongestScan;
    int64_t place = 0;
    for (kept_.clear(); place < count && kept_.size() < quota; ++place) {
      if (tree_pays && kept_.size() == kLongestScan) break;
      if (const Box next = box(place); !kept_.overlaps(next)) {
        kept_.push_back(next);
        keep(index_of(ranks[place]));
      }
    }
    if (place < count && kept_.size() < quota) {
      finish_in_tree(place, count, quota - kept_.size(), box, [&](int64_t at) { keep(index_of(ranks[at])); });
    }
  }

 private:
  // The boxes that one box overlaps, if there are few.
  struct Neighbours {
    uint32_t count, places[3];

    bool complete() const { return count <= std::size(places); }
    bool add(uint32_t place) {
      if (++count; complete()) places[count - 1] = place;
      return complete();
    }
  };

  // Searches in the order of the scores would miss the cache at every level, and use one thread. So they are
  // made beforehand in the tree's own order, and only a survivor in a crowd searches again.
  template <class BoxAt, class Keep>
  void finish_in_tree(int64_t first, int64_t count, int64_t wanted, BoxAt box, Keep keep) const {
    std::vector<BoxTree::Entry> rest;
    rest.reserve(count - first);
    for (uint32_t place = first; place < count; ++place) rest.push_back({box(place), place});
    const BoxTree tree(std::move(rest), rule_, threads_);
    std::vector<bool> suppressed(count);
    const auto suppress = [&](uint32_t place) -> bool { return suppressed[place] = true; };
    for (const BoxList& strip : kept_.strips()) {
      for (int64_t i = 0; i < strip.size(); ++i) tree.for_each_overlap(strip[i], suppress);
    }

    std::vector<Neighbours> neighbours(count);
    tree.for_each_box(threads_, [&](uint32_t place, const Box& own) {
      if (suppressed[place]) return;
      Neighbours found{};
      tree.for_each_overlap(own, [&](uint32_t other) { return other == place || found.add(other); });
      if (found.count) neighbours[place] = found;
    });
    for (int64_t place = first; place < count && wanted > 0; ++place) {
      if (suppressed[place]) continue;
      if (const Neighbours& near = neighbours[place]; near.complete()) {
        std::for_each_n(near.places, near.count, suppress);
      } else {
        tree.for_each_overlap(box(place), suppress);
      }
      keep(place);
      --wanted;
    }
  }

  const View boxes_;
  const OverlapRule rule_;
  const int threads_;
  BoxStrips kept_;
};

// One problem's row of the result. It starts with nothing kept.
class Result {
 public:
  Result(const Nms& nms, int64_t problem) : nms_(nms), problem_(problem) {
    if (nms.indices) {
      std::fill_n(nms.indices.as<int64_t>() + problem * nms.quota(), nms.quota(), -1);
      count() = 0;
    } else {
      const View survived = nms.survived;
      for (int64_t i = 0; i < survived.size[1]; ++i) at<bool>(survived, problem, i) = false;
    }
  }

  void operator()(uint32_t index) const {
    if (!nms_.indices) {
      at<bool>(nms_.survived, problem_, index) = true;
    } else if (count() < nms_.quota()) {
      at<int64_t>(nms_.indices, problem_, count()++) = index;
    }
  }

 private:
  int64_t& count() const { return nms_.counts.as<int64_t>()[problem_]; }

  const Nms& nms_;
  const int64_t problem_;
};

// Calls `solve(problem, ranks)`, where each thread has its own `solve = make_solver()`. Neighbouring problems
// may be columns of one table, so a task takes a run of them and threads share few cache lines.
template <class MakeSolver>
void for_each_problem(const Nms& nms, int threads, MakeSolver make_solver) {
  const int64_t problems = nms.problems(), run = std::clamp<int64_t>(problems / (8 * threads), 1, 64);
  parallel_workers(threads, ceil_div(problems, run), [&] {
    return [&, ranker = Ranker(), solve = make_solver()](int64_t task) mutable {
      for (int64_t problem = task * run; problem < std::min(problems, (task + 1) * run); ++problem) {
        solve(problem, ranker(nms, problem));
      }
    };
  });
}

void solve_separately(const Nms& nms, int threads) {
  for_each_problem(nms, threads, [&] {
    return [&, suppressor = Suppressor(nms, nms.problems() == 1 ? threads : 1)](
               int64_t problem, std::span<const Rank> ranks) mutable {
      suppressor.run(problem, ranks, nms.quota(), Result(nms, problem));
    };
  });
}

void solve_by_class(const Nms& nms, int64_t problem, int threads) {
  Ranker ranker;
  const std::span<const Rank> ranks = ranker(nms, problem);
  const auto class_of = [&](Rank rank) { return at<uint64_t>(nms.classes, problem, index_of(rank)); };

  std::vector<Rank> grouped(ranks.begin(), ranks.end()), spare;
  for (const int half : {0, 32}) {  // stable, so each class stays in the order of its scores
    for (Rank& rank : grouped) rank = class_of(rank) >> half << 32 | index_of(rank);
    sort_by_upper_half(grouped, spare);
  }
  std::vector<std::span<const Rank>> classes;
  for (size_t first = 0, end = 0; first < grouped.size(); first = end) {
    while (end < grouped.size() && class_of(grouped[end]) == class_of(grouped[first])) ++end;
    classes.emplace_back(&grouped[first], end - first);
  }

  std::vector<uint8_t> survived(nms.length());
  parallel_workers(threads, classes.size(), [&] {
    return [&, suppressor = Suppressor(nms, classes.size() == 1 ? threads : 1)](int64_t task) mutable {
      suppressor.run(problem, classes[task], nms.quota(), [&](uint32_t index) { survived[index] = true; });
    };
  });
  const Result keep(nms, problem);
  for (const Rank rank : ranks) {
    if (survived[index_of(rank)]) keep(index_of(rank));
  }
}

void solve_with_shared_overlaps(const Nms& nms, int threads) {
  BoxList boxes;
  for (int64_t i = 0; i < nms.length(); ++i) boxes.push_back(box_at(nms.boxes, 0, i, nms.rule.margin));
  const int64_t words = ceil_div(nms.length(), 64);
  std::vector<uint64_t> overlaps(nms.length() * words);
  parallel_for(threads, nms.length(), [&](int64_t row) {
    const Box box = boxes[row];
    size_t column = 0;
    for (const BoxLanes& lanes : boxes.vectors()) {
      overlaps[row * words + column / 64] |= uint64_t{lanes.overlapping(box, nms.rule)} << column % 64;
      column += kLanes;
    }
  });

  for_each_problem(nms, threads, [&] {
    return [&, words, suppressed = std::vector<uint64_t>(words)](int64_t problem,
                                                                 std::span<const Rank> ranks) mutable {
      const Result keep(nms, problem);
      std::ranges::fill(suppressed, 0);
      for (const Rank rank : ranks) {
        const uint32_t index = index_of(rank);
        if (suppressed[index / 64] >> index % 64 & 1) continue;
        keep(index);
        for (int64_t word = 0; word < words; ++word) suppressed[word] |= overlaps[index * words + word];
      }
    };
  });
}

}  // namespace
}  // namespace vitfast::VITFAST_ISA

namespace vitfast {

using namespace VITFAST_ISA;

template <>
void nms<kIsa>(const Nms& nms, int threads) {
  if (nms.classes) {
    for (int64_t problem = 0; problem < nms.problems(); ++problem) solve_by_class(nms, problem, threads);
  } else if (nms.shares_boxes() && nms.length() <= 32 * nms.problems()) {  // no larger than the scores
    solve_with_shared_overlaps(nms, threads);
  } else {
    solve_separately(nms, threads);
  }
}

}  // namespace vitfast
