// The dense product. Python checks its arguments.
#include "cpu/product/linear.h"

#include "bindings/tensor_caster.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace py = pybind11;

namespace vitfast {
namespace {

Vnni supported_vnni() {
#if defined(VITFAST_EMULATED)
  return {true, true};
#elif defined(__x86_64__)
  unsigned eax = 0, ebx, ecx, edx;
  __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
  return {(eax >> 4 & 1) != 0, __builtin_cpu_supports("avx512vnni") != 0};
#else
  return {};
#endif
}

}  // namespace

void bind_linear(py::module_& module) {
  active_vnni = supported_vnni();
  module.def("uses_vnni", [] { return uses_vnni(active_isa); });
  module.def("allow_vnni", [](bool allowed) { active_vnni = allowed ? supported_vnni() : Vnni{}; });

  module.def(
      "linear",
      [](View x, View weight, View scales, View offsets, View bias, View residual, int activation,
         bool in_bf16, View out, View slope, int threads) {
        const Linear problem{
            x,      {weight, scales, offsets}, bias, Activation{activation}, {}, residual, out, slope, {},
            in_bf16};
        dispatch([&]<Isa isa> { linear<isa>(problem, threads); });
      },
      WithoutGil());
}

}  // namespace vitfast
