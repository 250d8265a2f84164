#include "nms.h"

#include <algorithm>
#include <limits>

#include "bindings/queue.h"
#include "bindings/tensor_caster.h"

namespace py = pybind11;

namespace vitfast {
namespace {

// Checks a tensor that may be absent, and gives a single problem the first dimension that it lacks.
void conform(View& view, Dtype dtype, std::initializer_list<int64_t> shape) {
  if (!view) return;
  if (view.dims + 1 == std::ssize(shape)) {
    std::shift_right(view.size, std::end(view.size), 1);
    std::shift_right(view.stride, std::end(view.stride), 1);
    view.size[0] = 1, view.stride[0] = 0, ++view.dims;
  }
  if (view.dtype != dtype || !std::equal(view.size, view.size + view.dims, shape.begin(), shape.end())) {
    throw py::value_error("the tensors of an NMS do not fit each other");
  }
}

void run_nms(View boxes, View scores, View valid, View classes, float limit, float margin, View indices,
             View counts, View survived, const Queue& queue) {
  if (!boxes || scores.dims < 1) throw py::value_error("an NMS needs boxes and scores");
  const int64_t problems = scores.dims == 1 ? 1 : scores.size[0], length = scores.size[scores.dims - 1];
  if (length > std::numeric_limits<int32_t>::max()) throw py::value_error("an NMS takes under 2^31 boxes");
  conform(boxes, Dtype::float32, {problems, length, 4});
  conform(scores, Dtype::float32, {problems, length});
  conform(valid, Dtype::boolean, {problems, length});
  conform(classes, Dtype::int64, {problems, length});
  if (indices) conform(indices, Dtype::int64, {problems, indices.size[indices.dims - 1]});
  const Nms problem{boxes, scores, valid, classes, {limit, margin}, indices, counts, survived};
  run_on(
      queue, [&]<Isa isa>(int threads) { nms<isa>(problem, threads); },
      [&](const cuda::Stream& stream) { cuda::nms(problem, stream); });
}

}  // namespace

void bind_nms(py::module_& module) { module.def("nms", run_nms, WithoutGil()); }

}  // namespace vitfast
