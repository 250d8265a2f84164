// The engine. A program borrows its tensors, and vitfast/ops/_program/native.py sees that they have not
// moved.
#include <omp.h>
#include <pybind11/stl.h>

#include "bindings/tensor_caster.h"
#include "cpu/engine/checks.h"
#include "cpu/engine/fields.h"

namespace py = pybind11;

namespace vitfast::engine {
namespace {

struct PythonList {
  const py::list& fields;
  size_t next = 0;

  double number() { return fields[next++].cast<double>(); }
  View view() { return fields[next++].cast<View>(); }
};

Program program_of(const py::list& fields) {
  PythonList list{fields};
  Program program = Fields<PythonList>{list};
  require(list.next == fields.size(), "the extension is older than vitfast's Python; reinstall it");
  return program;
}

void answer_signals() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals()) throw py::error_already_set();
}

// `grids` has the height and width of each space, or nothing if no space is a grid.
void call(const Program& program, std::vector<View> inputs, int64_t sequences, int64_t tokens, View offsets,
          View mask, View bias, View chosen, View chosen_offsets, Flat keys, Flat values, int64_t capacity,
          int64_t length, const std::vector<std::pair<int64_t, int64_t>>& grids, View out, int threads) {
  Batch batch{
      std::move(inputs), {}, broadcast(mask), broadcast(bias), chosen, {keys, values, capacity, length}, out,
      answer_signals};
  batch.spaces.push_back(space_of(offsets, sequences, tokens));
  batch.spaces.push_back(space_of(chosen_offsets, sequences, chosen.size[0]));
  for (size_t i = 0; i < grids.size(); ++i) {
    const auto [height, width] = grids[i];
    if (i > kChosen) batch.spaces.push_back(space_of({}, sequences, sequences * height * width));
    batch.spaces[i].height = height, batch.spaces[i].width = width;
  }
  BatchCheck{program, batch};
  dispatch([&]<Isa isa> { run<isa>(program, batch, threads); });
}

}  // namespace
}  // namespace vitfast::engine

namespace vitfast {

void bind_encoder(py::module_& module);

void bind_program(py::module_& module) {
  bind_encoder(module);
  py::class_<engine::Program>(module, "Program").def(py::init(&engine::program_of));
  module.def("run_program", engine::call, WithoutGil());
  module.def("rounded_words", [](int dtype, int64_t width) {
    return dispatch([&]<Isa isa> { return engine::rounded_words<isa>(Dtype{dtype}, width); });
  });
  module.def("release_threads", [] { omp_pause_resource_all(omp_pause_soft); });
}

}  // namespace vitfast
