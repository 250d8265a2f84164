// Boxes laid out for comparing one with a vector of others: a plain list, lists by place that can grow, and a
// tree for when there are very many.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "cpu/engine/parallel.h"
#include "cpu/vector/simd.h"
#include "nms.h"

namespace vitfast::VITFAST_ISA {

// An unused lane has a NaN area, so it overlaps nothing.
struct BoxLanes {
  Floats x1{}, y1{}, x2{}, y2{}, area = splat(std::numeric_limits<float>::quiet_NaN());

  VITFAST_INLINE Floats intersection(const Box& box, float margin) const {
    const Floats width = min(x2, splat(box.x2)) - max(x1, splat(box.x1)) + margin,
                 height = min(y2, splat(box.y2)) - max(y1, splat(box.y1)) + margin;
    const Floats zero = in_register(Floats{});  // GCC makes a comparison and a blend of a maximum with 0
    return max(width, zero) * max(height, zero);
  }

  // The operations and their order are torchvision's, so that each IoU has the same bits.
  VITFAST_INLINE uint32_t overlapping(const Box& box, OverlapRule rule) const {
    const Floats shared = intersection(box, rule.margin);
    return lane_bits(shared / (area + box.area - shared) > rule.limit);
  }
};

class BoxList {
 public:
  void clear() {
    vectors_.clear();
    size_ = 0;
  }

  void push_back(const Box& box) {
    const int lane = size_++ % kLanes;
    BoxLanes& last = lane ? vectors_.back() : vectors_.emplace_back();
    last.x1[lane] = box.x1, last.y1[lane] = box.y1, last.x2[lane] = box.x2, last.y2[lane] = box.y2;
    last.area[lane] = box.area;
  }

  Box operator[](int64_t i) const {
    const BoxLanes& from = vectors_[i / kLanes];
    const int lane = i % kLanes;
    return {from.x1[lane], from.y1[lane], from.x2[lane], from.y2[lane], from.area[lane]};
  }

  bool overlaps(const Box box, const OverlapRule rule) const {
    for (const BoxLanes& lanes : vectors_) {
      if (lanes.overlapping(box, rule)) return true;
    }
    return false;
  }

  int64_t size() const { return size_; }
  std::span<const BoxLanes> vectors() const { return vectors_; }

 private:
  std::vector<BoxLanes> vectors_;
  int64_t size_ = 0;
};

// One list at first, and then a list for each upright strip of the picture, with the boxes whose centres lie
// in it. At an IoU above t, two centres are within (1 - t) / 2t of either box's width, so a search reads only
// the strips in that reach.
class BoxStrips {
 public:
  explicit BoxStrips(OverlapRule rule) : rule_(rule) {}

  void clear() {
    strips_.resize(1);
    strips_[0].clear();
    size_ = 0;
  }

  void push_back(const Box& box) {
    strips_[strips_.size() == 1 ? 0 : strip_at(centre_of(box))].push_back(box);
    if (++size_ == kLongestList && rule_.limit >= kLeastLimit) spread();
  }

  bool overlaps(const Box& box) const {
    if (strips_.size() == 1) return strips_[0].overlaps(box, rule_);
    // The reach allows for all rounding but that of an area near underflow.
    const float centre = centre_of(box);
    const float reach = (box.x2 - box.x1 + 2 * rule_.margin) * reach_per_width_ + 1e-6f * std::abs(centre);
    const bool bounded = box.area > 1e-30f;
    const int own = strip_at(centre), first = bounded ? strip_at(centre - reach) : 0,
              last = bounded ? strip_at(centre + reach) : kStrips - 1;
    if (strips_[own].overlaps(box, rule_)) return true;
    for (int i = first; i <= last; ++i) {
      if (i != own && strips_[i].overlaps(box, rule_)) return true;
    }
    return false;
  }

  int64_t size() const { return size_; }
  std::span<const BoxList> strips() const { return strips_; }

 private:
  static constexpr int kStrips = 32, kLongestList = 24 * kLanes;
  static constexpr float kLeastLimit = 0.1f;  // below it, the reach covers most strips

  static float centre_of(const Box& box) { return 0.5f * box.x1 + 0.5f * box.x2; }

  // It never falls as x rises, and the outer strips have no end. So a poor range only costs time.
  int strip_at(float x) const {
    return std::min(std::max(0.0f, (x - left_) * strips_per_unit_), kStrips - 1.0f);
  }

  void spread() {
    const BoxList all = std::exchange(strips_[0], {});
    float left = INFINITY, right = -INFINITY;
    for (int64_t i = 0; i < all.size(); ++i) {
      left = std::min(left, centre_of(all[i])), right = std::max(right, centre_of(all[i]));
    }
    left_ = left, strips_per_unit_ = right > left ? kStrips / (right - left) : 0;
    strips_.resize(kStrips);
    for (int64_t i = 0; i < all.size(); ++i) strips_[strip_at(centre_of(all[i]))].push_back(all[i]);
  }

  const OverlapRule rule_;
  const float reach_per_width_ = 0.5f / (0.99f * std::max(rule_.limit, kLeastLimit)) - 0.5f;
  std::vector<BoxList> strips_{1};
  float left_ = 0, strips_per_unit_ = 0;
  int64_t size_ = 0;
};

// The lowest level holds the boxes in k-d order over all four coordinates, which brings together those alike
// in both place and size. Each lane of a higher level holds the hull and the least area of one vector below.
// It finds only boxes that intersect, so the rule's limit must not be negative.
class BoxTree {
 public:
  struct Entry {
    Box box;
    uint32_t id;
  };

  BoxTree(std::vector<Entry> entries, OverlapRule rule, int threads) : rule_(rule), levels_(1) {
    std::erase_if(entries, [&](const Entry& entry) { return !can_overlap(entry.box); });
    std::vector<std::span<Entry>> cells;
    split(entries, std::max<size_t>(entries.size() / (4 * threads), kLanes),
          [&](auto cell) { cells.push_back(cell); });
    parallel_for(threads, cells.size(), [&](int64_t task) { split(cells[task], kLanes, [](auto) {}); });
    for (const auto& [box, id] : entries) {
      levels_[0].push_back(box);
      ids_.push_back(id);
    }
    while (levels_.back().size() > kLanes) levels_.push_back(hulls_of(levels_.back()));
  }

  // Calls `visit(id, box)` from several threads, each on a run of boxes that lie close together.
  template <class Visit>
  void for_each_box(int threads, Visit visit) const {
    constexpr int64_t kRun = 1024;
    const int64_t count = ids_.size();
    parallel_for(threads, ceil_div(count, kRun), [&](int64_t task) {
      for (int64_t i = task * kRun; i < std::min(count, (task + 1) * kRun); ++i)
        visit(ids_[i], levels_[0][i]);
    });
  }

  // Calls `visit(id)` until it returns false.
  template <class Visit>
  void for_each_overlap(const Box& box, Visit visit) const {
    if (!ids_.empty() && can_overlap(box)) descend(levels_.size() - 1, 0, box, visit);
  }

 private:
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();

  // The IoU of any other box is 0 or NaN. These have finite coordinates.
  bool can_overlap(const Box& box) const {
    return box.x2 - box.x1 + rule_.margin > 0 && box.area > 0 && box.area < kInfinity;
  }

  // Splits at powers of two, so that every node of every level is one cell.
  template <class OnCell>
  static void split(std::span<Entry> entries, size_t largest, const OnCell& on_cell) {
    if (entries.size() <= largest) return on_cell(entries);
    using Corners = float __attribute__((vector_size(16)));
    Corners low = load<Corners>(&entries[0].box), high = low;
    for (const Entry& entry : entries) {
      const Corners corners = load<Corners>(&entry.box);
      low = corners < low ? corners : low;
      high = corners > high ? corners : high;
    }
    int widest = 0;
    for (int i = 1; i < 4; ++i) widest = high[i] - low[i] > high[widest] - low[widest] ? i : widest;

    constexpr float Box::* kCoordinates[] = {&Box::x1, &Box::y1, &Box::x2, &Box::y2};
    const size_t half = std::bit_floor(entries.size() - 1);
    std::ranges::nth_element(entries, entries.begin() + half, {},
                             [by = kCoordinates[widest]](const Entry& entry) { return entry.box.*by; });
    split(entries.first(half), largest, on_cell);
    split(entries.subspan(half), largest, on_cell);
  }

  static BoxList hulls_of(const BoxList& boxes) {
    BoxList hulls;
    for (int64_t first = 0; first < boxes.size(); first += kLanes) {
      Box hull = boxes[first];
      for (int64_t i = first + 1; i < std::min(first + kLanes, boxes.size()); ++i) {
        const Box box = boxes[i];
        hull = {std::min(hull.x1, box.x1), std::min(hull.y1, box.y1), std::max(hull.x2, box.x2),
                std::max(hull.y2, box.y2), std::min(hull.area, box.area)};
      }
      hulls.push_back(hull);
    }
    return hulls;
  }

  template <class Visit>
  bool descend(int level, int64_t node, const Box& box, Visit& visit) const {
    const BoxLanes& lanes = levels_[level].vectors()[node];
    if (level == 0) {
      for (uint32_t hits = lanes.overlapping(box, rule_); hits; hits &= hits - 1) {
        if (!visit(ids_[node * kLanes + std::countr_zero(hits)])) return false;
      }
      return true;
    }
    // No box shares more than its hull does, and no union is less than either area. 0.999 covers rounding.
    const Floats most_shared = lanes.intersection(box, rule_.margin),
                 needed = max(splat(box.area), lanes.area) * (0.999f * rule_.limit);
    for (uint32_t hits = lane_bits((most_shared >= needed) & (most_shared > 0)); hits; hits &= hits - 1) {
      if (!descend(level - 1, node * kLanes + std::countr_zero(hits), box, visit)) return false;
    }
    return true;
  }

  const OverlapRule rule_;
  std::vector<BoxList> levels_;
  std::vector<uint32_t> ids_;
};

}  // namespace vitfast::VITFAST_ISA
