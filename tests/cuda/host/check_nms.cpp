// The CUDA NMS, against the definition.
#include <algorithm>

#include "check.h"
#include "nms.h"

using namespace vitfast;

namespace {

struct Case {
  int64_t problems, length;
  int64_t quota = -1;  // if negative, the result is a table of survivors
  int field = 30;      // boxes spread over this, so a larger one keeps more
  bool shared = false, masked = false, classes = false;
  OverlapRule rule = {0.25f, 0};
};

// Whole numbers give ties and IoUs right on the limit. A few values are not finite.
float draw(int low, int high) {
  constexpr float kOdd[] = {NAN, -NAN, INFINITY, -INFINITY, -0.0f};
  return below(100) ? low + below(high - low) : kOdd[below(5)];
}

bool suppresses(const float* a, const float* b, OverlapRule rule) {
  const auto side = [&](float low, float high) { return high - low + rule.margin; };
  const auto area = [&](const float* box) { return side(box[0], box[2]) * side(box[1], box[3]); };
  const auto common = [&](int k) {
    return std::max(0.0f, side(std::max(a[k], b[k]), std::min(a[k + 2], b[k + 2])));
  };
  const float shared = common(0) * common(1);
  return shared / (area(a) + area(b) - shared) > rule.limit;
}

void check(const Case& given) {
  const auto [problems, length, quota, field, shared, masked, by_class, rule] = given;
  std::vector<float> boxes((shared ? 1 : problems) * length * 4), scores(problems * length);
  std::vector<uint8_t> valid(scores.size()), survived(scores.size(), 0xA5);
  std::vector<int64_t> classes(scores.size()), indices(problems * std::max<int64_t>(quota, 0), 7),
      counts(problems, 7);
  for (size_t i = 0; i < boxes.size(); ++i)
    boxes[i] = i % 4 < 2 ? draw(-5, field) : boxes[i - 2] + draw(-1, 12);
  for (size_t i = 0; i < scores.size(); ++i) {
    scores[i] = draw(-200, 200), valid[i] = !masked || below(3),
    classes[i] = by_class ? int64_t{below(3)} << 32 : 0;
  }

  // Each problem is a column of these tables.
  const auto table = [&](auto& values, Dtype dtype) {
    return View{reinterpret_cast<char*>(values.data()), dtype, 2, {problems, length}, {1, problems}};
  };
  const int64_t step = shared ? 0 : length * 4;
  Nms nms{{reinterpret_cast<char*>(boxes.data()), Dtype::float32, 3, {problems, length, 4}, {step, 4, 1}},
          table(scores, Dtype::float32),
          masked ? table(valid, Dtype::boolean) : View{},
          by_class ? table(classes, Dtype::int64) : View{},
          rule};
  if (quota < 0) {
    nms.survived = table(survived, Dtype::boolean);
  } else {
    nms.indices = {reinterpret_cast<char*>(indices.data()), Dtype::int64, 2, {problems, quota}, {quota, 1}};
    nms.counts = {reinterpret_cast<char*>(counts.data()), Dtype::int64, 1, {problems}, {1}};
  }
  cuda::nms(nms, new_stream());

  for (int64_t problem = 0; problem < problems; ++problem) {
    const auto cell = [&, problems = problems](int64_t i) { return i * problems + problem; };
    const auto box = [&](int64_t i) { return &boxes[problem * step + i * 4]; };
    std::vector<int64_t> line, kept;
    for (int64_t i = 0; i < length; ++i) {
      if (valid[cell(i)]) line.push_back(i);
    }
    std::stable_sort(line.begin(), line.end(), [&](int64_t i, int64_t j) {
      const float a = scores[cell(i)], b = scores[cell(j)];
      return a > b || (std::isnan(a) && !std::isnan(b));
    });
    for (const int64_t i : line) {
      const auto beats = [&](int64_t j) {
        return classes[cell(i)] == classes[cell(j)] && suppresses(box(j), box(i), given.rule);
      };
      if (std::ssize(kept) != quota && std::none_of(kept.begin(), kept.end(), beats)) kept.push_back(i);
    }

    if (quota < 0) {
      for (int64_t i = 0; i < length; ++i) {
        expect(survived[cell(i)] == std::count(kept.begin(), kept.end(), i), "the table of survivors");
      }
    } else {
      expect(counts[problem] == std::ssize(kept), "the number kept");
      kept.resize(quota, -1);
      expect(std::equal(kept.begin(), kept.end(), indices.begin() + problem * quota), "the indices kept");
    }
  }
}

}  // namespace

void check_nms() {
  check({.problems = 2, .length = 161, .quota = 200, .masked = true});
  check({.problems = 1, .length = 1100, .quota = 1100, .field = 60, .classes = true});
  check({.problems = 3, .length = 70, .quota = 9, .rule = {0.5f, 1}});
  check({.problems = 1, .length = 40, .quota = 40, .field = 200, .rule = {-1e-45f, 1}});
  check({.problems = 3, .length = 150, .shared = true, .masked = true});
  check({.problems = 2, .length = 33});
  check({.problems = 1, .length = 1, .quota = 1});
  check({.problems = 2, .length = 0, .quota = 3});
  check({.problems = 2, .length = 5, .quota = 0});
  check({.problems = 0, .length = 5});
}

void check_long_nms() {
  check({.problems = 2, .length = 2100, .quota = 700, .field = 90, .masked = true});
  check({.problems = 2, .length = 1025, .shared = true});
  host::launches = 0;
  check({.problems = 1, .length = 6000, .quota = 300});
  expect(host::launches == 14, "two launches to sort, and two for each slab");
  check({.problems = 1, .length = 16'500, .quota = 50});  // two rounds of merging
}
