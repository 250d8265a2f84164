// Chooses the instruction set and the features that the kernels use.
#include "processor.h"

#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "cpu/product/linear.h"

namespace py = pybind11;

namespace vitfast {
namespace {

// A name that users can ask for. It is offered where the processor has all that it `needs`.
struct InstructionSet {
  std::string name;
  Isa isa;
  uint32_t needs, allows;
};

Processor processor;
std::vector<InstructionSet> offered_sets;
InstructionSet chosen_set;
const char* amx_problem = nullptr;

void use_features(uint32_t features) { active_features = processor.features & chosen_set.allows & features; }

void use_instruction_set(const std::string& name) {
  const auto found = std::ranges::find(offered_sets, name, &InstructionSet::name);
  if (found == offered_sets.end())
    throw py::value_error("this processor has no instruction set '" + name + "'");
  chosen_set = *found, active_isa = found->isa;
  use_features(~0u);
}

const char* why_amx_cannot_run(bool is_permitted) {
  if (!is_permitted && !request_amx()) return "the operating system refused permission";
  active_isa = processor.isa, active_features = processor.features;
  const bool agrees = dispatch([]<Isa isa> { return amx_agrees_with_vectors<isa>(); });
  return agrees ? nullptr : "its products differ from the vector kernel's";
}

// The arguments are for an emulator, which can change neither CPUID nor the system's answer.
void examine_processor(bool has_amx, bool is_permitted) {
  processor = this_processor();
  prefetches_to_l1 = processor.prefetches_to_l1;
  if (has_amx) processor.features |= kAmx;
  amx_problem = processor.features & kAmx ? why_amx_cannot_run(is_permitted) : nullptr;
  if (amx_problem) processor.features &= ~kAmx;

  const InstructionSet known[] = {{"plain", Isa::plain, 0, 0},
                                  {"avx2", Isa::avx2, 0, kAvxVnni},
                                  {"avx512", Isa::avx512, 0, kAvx512Vnni},
                                  {"avx512_bf16", Isa::avx512, kAvx512Bf16, ~kAmx},
                                  {"amx", processor.isa, kAmx, ~0u},
                                  {"neon", Isa::neon, 0, ~0u}};
  offered_sets.clear();
  for (const InstructionSet& set : known) {
    const bool runs = set.isa == Isa::plain || set.isa == processor.isa ||
                      (set.isa == Isa::avx2 && processor.isa == Isa::avx512);
    if (runs && !(set.needs & ~processor.features)) offered_sets.push_back(set);
  }
  use_instruction_set(offered_sets.back().name);
}

}  // namespace

void bind_processor(py::module_& module) {
  examine_processor(false, false);
  module.def("examine_processor", examine_processor, py::arg("has_amx") = false,
             py::arg("is_permitted") = false);
  module.def("amx_problem", [] { return amx_problem; });
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : offered_sets) names.push_back(set.name);
    return names;
  });
  module.def("instruction_set", [] { return chosen_set.name; });
  module.def("use_instruction_set", use_instruction_set);
  module.def("features", [] { return active_features; });
  module.def("use_features", use_features);
  module.def("units", [] {
    const auto name = [](Dtype dtype) { return dispatch([&]<Isa isa> { return unit_name<isa>(dtype); }); };
    return py::dict(py::arg("float32") = name(Dtype::float32), py::arg("bfloat16") = name(Dtype::bfloat16),
                    py::arg("int8") = name(Dtype::uint8));
  });
}

}  // namespace vitfast
