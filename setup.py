"""Builds `vitfast._C` with ninja. The extension links no torch, so one binary serves every torch version."""

import importlib.util
import os
import platform
import shlex
import subprocess
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path(__file__).parent.resolve() / "csrc"

# Contraction is off so that results do not depend on the compiler: kernels ask for each FMA by name.
COMMON = (
    "-std=c++20 -fPIC -fopenmp -fvisibility=hidden -fno-strict-aliasing -ffp-contract=off -Wall -Wno-psabi"
)

AVX2 = "-mavx2 -mfma -mbmi2 -mpopcnt"
# GCC 12 takes the placeholder operands in its own AVX-512 headers for uninitialised variables.
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -Wno-maybe-uninitialized -Wno-uninitialized"
AVX512_BF16 = f"{AVX512} -mavx512bf16"

# The test suite's build: sanitizers on, and the AVX-512 kernels lowered to AVX2 so that they run anywhere.
CHECKED = os.environ.get("VITFAST_CHECKED_BUILD") == "1"


def instruction_sets() -> dict[str, str]:
    """Compiler flags by name, narrowest first.

    Objects are linked in this order. The linker keeps the first copy of a shared inline function, so no
    kernel can end up calling code built for a wider instruction set than its own.
    """
    sets = {"plain": "-DVITFAST_LANES=4"}
    if platform.machine() == "x86_64":
        sets["avx2"] = f"-DVITFAST_LANES=8 {AVX2}"
        sets["avx512"] = f"-DVITFAST_LANES=16 {AVX2 if CHECKED else AVX512}"
        sets["avx512_bf16"] = f"-DVITFAST_LANES=16 {AVX2 if CHECKED else AVX512_BF16}"
    return sets


def pybind11_headers() -> Path:
    """Offline and without build isolation pybind11 may be absent, but torch ships a copy of its headers."""
    spec = importlib.util.find_spec("pybind11") or importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise SystemExit("building vitfast needs pybind11: pip install pybind11")
    return Path(spec.origin).parent / "include"


def escaped(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def ninja_file(library: Path) -> str:
    compiler = os.environ.get("CXX", "c++")
    sanitize = "-fsanitize=address,undefined -fno-sanitize-recover=all" if CHECKED else ""
    kernel_flags = f"-O1 -g1 {sanitize}" if CHECKED else "-O3"
    binding_flags = "-O0 -DVITFAST_EMULATED" if CHECKED else "-O1"
    includes = shlex.join(f"-I{path}" for path in (CSRC, pybind11_headers(), sysconfig.get_path("include")))

    objects = {
        f"bindings/{source.stem}.o": (source, binding_flags) for source in sorted(CSRC.glob("bindings/*.cpp"))
    }
    for name, flags in instruction_sets().items():
        for source in sorted(CSRC.glob("cpu/*.cpp")):
            objects[f"{name}/{source.stem}.o"] = (source, f"{kernel_flags} {flags} -DVITFAST_ISA={name}")

    lines = [
        "rule compile",
        f"  command = {compiler} {COMMON} {includes} $flags -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "  description = $out",
        "rule link",
        f"  command = {compiler} -shared -fopenmp {sanitize} $in -o $out",
        "  description = $out",
        f"build {escaped(library)}: link {' '.join(objects)}",
    ]
    for target, (source, flags) in objects.items():
        lines += [f"build {target}: compile {escaped(source)}", f"  flags = {flags}"]
    return "\n".join(lines) + "\n"


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text(ninja_file(Path(self.get_ext_fullpath(ext.name)).resolve()))
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        subprocess.run(["ninja", "-C", folder, "-j", jobs], check=True)


setup(ext_modules=[Extension("vitfast._C", sources=[])], cmdclass={"build_ext": NinjaBuild})
