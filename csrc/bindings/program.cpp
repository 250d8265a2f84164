// The engine. A program borrows its tensors: vitfast/ops/_program/native.py keeps them alive and in place.
#include <omp.h>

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
  Flat flat() { return fields[next++].cast<Flat>(); }
};

template <class T>
T from_fields(const py::list& fields) {
  PythonList list{fields};
  T value = Fields<PythonList>{list};
  require(list.next == fields.size(), "the extension is older than vitfast's Python; reinstall it");
  return value;
}

void answer_signals() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals()) throw py::error_already_set();
}

void call(const Program& program, const py::list& fields, int threads) {
  Arguments arguments = from_fields<Arguments>(fields);
  const py::gil_scoped_release released;
  const Batch batch = checked_batch(program, std::move(arguments));
  dispatch([&]<Isa isa> { run<isa>(program, batch, threads, answer_signals); });
}

}  // namespace
}  // namespace vitfast::engine

namespace vitfast {

void bind_program(py::module_& module) {
  py::class_<engine::Program>(module, "Program").def(py::init(&engine::from_fields<engine::Program>));
  module.def("run_program", engine::call);
  module.def("rounded_words", [](int dtype, int64_t width) {
    return dispatch([&]<Isa isa> { return engine::rounded_words<isa>(Dtype{dtype}, width); });
  });
  module.def("release_threads", [] { omp_pause_resource_all(omp_pause_soft); });
}

}  // namespace vitfast
