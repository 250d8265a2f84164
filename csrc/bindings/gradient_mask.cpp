#include "gradient_mask.h"

#include <unordered_set>

#include "bindings/queue.h"
#include "bindings/tensor_caster.h"

namespace py = pybind11;

namespace vitfast {
namespace {

void require(bool condition) {
  if (!condition) throw py::value_error("the gradients do not fit their mask");
}

bool holds_floats(const Flat& tensor, int64_t count, Dtype dtype) {
  return !tensor || (tensor.count == count && tensor.dtype == dtype && dtype <= Dtype::float16);
}

uint32_t* words_at(const Flat& words, int64_t offset, int64_t count) {
  require(words.dtype == Dtype::int32 && offset >= 0 && offset <= words.count - ceil_div(count, kWordBits));
  return reinterpret_cast<uint32_t*>(words.data) + offset;
}

void run_merge(const std::vector<MergeTensor>& tensors, MaskFormat format, const Queue& queue) {
  run_on(
      queue, [&]<Isa isa>(int threads) { merge<isa>(tensors, format, threads); },
      [&](const cuda::Stream& stream) { cuda::merge(tensors, format, stream); });
}

void merge_by_bools(Flat text, Flat image, Flat mask, Flat out, const Queue& queue) {
  require(out && mask.count == out.count && mask.dtype == Dtype::boolean);
  for (const Flat& tensor : {text, image, out}) require(holds_floats(tensor, out.count, out.dtype));
  run_merge({{out.data, text.data, image.data, mask.data, out.count, out.dtype}}, MaskFormat::bytes, queue);
}

void merge_by_words(const std::vector<Flat>& texts, const std::vector<Flat>& images, Flat words,
                    const std::vector<int64_t>& offsets, const Queue& queue) {
  require(images.size() == texts.size() && offsets.size() == texts.size());
  std::vector<MergeTensor> tensors;
  for (size_t i = 0; i < texts.size(); ++i) {
    const auto [data, dtype, count] = texts[i];
    require(texts[i] && holds_floats(texts[i], count, dtype) && holds_floats(images[i], count, dtype));
    tensors.push_back({data, data, images[i].data, words_at(words, offsets[i], count), count, dtype});
  }
  run_merge(tensors, MaskFormat::packed, queue);
}

// The usual step of a model: every gradient is there, as `shapes` has it, and has memory of its own. Then it
// is merged with no look from Python at any of them. `shapes` holds each one's rank, followed by its sizes.
bool merge_if_plain(const py::list& texts, const py::list& images, py::handle mask, Flat shapes,
                    const Queue& queue) {
  require(texts.size() == images.size() && shapes.dtype == Dtype::int64);
  const Flat words = flat_of(mask);
  std::span rest(reinterpret_cast<const int64_t*>(shapes.data), shapes.count);
  std::vector<MergeTensor> tensors;
  std::unordered_set<const char*> taken;
  for (int64_t i = 0, offset = 0; i < std::ssize(texts); ++i) {
    require(!rest.empty() && rest[0] < std::ssize(rest));
    const auto shape = rest.subspan(1, rest[0]);
    const auto text = plain_floats(texts[i], shape, mask), image = plain_floats(images[i], shape, mask);
    if (!text || !image || text->dtype != image->dtype || !taken.insert(text->data).second) return false;
    const auto [data, dtype, count] = *text;
    tensors.push_back({data, data, image->data, words_at(words, offset, count), count, dtype});
    offset += ceil_div(count, kWordBits), rest = rest.subspan(1 + shape.size());
  }
  const py::gil_scoped_release released;
  run_merge(tensors, MaskFormat::packed, queue);
  return true;
}

void prune_words(Flat words, const std::vector<Flat>& grads, const std::vector<int64_t>& counts,
                 const std::vector<int64_t>& quotas, Flat cleared, const Queue& queue) {
  require(grads.size() == counts.size() && (quotas.size() == 1 || quotas.size() == counts.size()));
  require(cleared.count == 1 && cleared.dtype == Dtype::int64);
  Prune problem{{}, quotas, reinterpret_cast<int64_t*>(cleared.data)};
  for (int64_t i = 0, offset = 0; i < std::ssize(grads); offset += ceil_div(counts[i++], kWordBits)) {
    require(counts[i] >= 0 && holds_floats(grads[i], counts[i], grads[i].dtype));
    problem.tensors.push_back({grads[i].data, words_at(words, offset, counts[i]), counts[i], grads[i].dtype});
  }
  run_on(
      queue, [&]<Isa isa>(int threads) { prune<isa>(problem, threads); },
      [&](const cuda::Stream& stream) { cuda::prune(problem, stream); });
}

}  // namespace

void bind_gradient_mask(py::module_& module) {
  module.def("merge_by_bools", merge_by_bools, WithoutGil());
  module.def("merge_by_words", merge_by_words, WithoutGil());
  module.def("merge_if_plain", merge_if_plain);
  module.def("prune_words", prune_words, WithoutGil());
}

}  // namespace vitfast
