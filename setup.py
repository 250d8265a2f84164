"""Builds `vitfast._C` with ninja. The extension links no torch, so one binary serves every torch version."""

import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path(__file__).parent.resolve() / "csrc"

# Contraction is off so that results do not depend on the compiler: kernels ask for each FMA by name.
COMMON = (
    "-std=c++20 -fPIC -fopenmp -fvisibility=hidden -fno-strict-aliasing -ffp-contract=off -Wall -Wno-psabi"
)

AVX2 = "-mavx2 -mfma -mbmi2 -mpopcnt"
# GCC 12 takes the placeholder operands in its own AVX-512 headers for uninitialised variables.
# Clang knows only the second of these options, and GCC passes over the third.
QUIET = "-Wno-maybe-uninitialized -Wno-uninitialized -Wno-unknown-warning-option"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl {QUIET}"

# The test suite's build: sanitizers on, and the AVX-512 kernels lowered to AVX2 so that they run anywhere.
CHECKED = os.environ.get("VITFAST_CHECKED_BUILD") == "1"

COMPILER = os.environ.get("CXX", "c++")

# No fused multiply-add here either, so that an IoU has the same bits on every device.
NVCC = "-std=c++20 -O3 -fmad=false -Xcompiler -fPIC,-fvisibility=hidden,-Wall"

DEFAULT_ARCH_LIST = "8.0;9.0+PTX"
NAMED_ARCHITECTURES = {  # as torch reads them
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}


class Cuda(NamedTuple):
    command: list[str]
    architectures: list[str]  # sm_90 is machine code, and compute_90 is PTX
    libraries: str


class NoCuda(Exception):
    """Why the CUDA kernels cannot be built here."""


def cuda_architectures(arch_list: str) -> list[str]:
    for name, versions in NAMED_ARCHITECTURES.items():
        arch_list = arch_list.replace(name, versions)
    names = []
    for entry in re.findall(r"[^;,\s]+", arch_list):
        # A suffix, as in 9.0a, unlocks instructions that these kernels do not use.
        if not (match := re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry, re.IGNORECASE)):
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST must look like {DEFAULT_ARCH_LIST!r}, but has {entry!r}")
        names += [f"{kind}_{match[1]}{match[2]}" for kind in (("sm", "compute") if match[3] else ("sm",))]
    return list(dict.fromkeys(names))


def find_cuda() -> Cuda:
    homes = [Path(home, "bin", "nvcc") for home in map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")) if home]
    if not (
        nvcc := next(filter(None, map(shutil.which, [*homes, "nvcc", "/usr/local/cuda/bin/nvcc"])), None)
    ):
        raise NoCuda("nvcc is not in CUDA_HOME, on PATH or in /usr/local/cuda")
    command = [nvcc, "-ccbin", shlex.split(COMPILER)[-1], *NVCC.split(), f"-I{CSRC}"]

    def ask(*arguments: str) -> str:
        answer = subprocess.run([*command, *arguments], capture_output=True, text=True)
        if answer.returncode:
            raise NoCuda(f"{nvcc} failed: {answer.stderr.strip()}")
        return answer.stdout + answer.stderr

    probe = str(CSRC / "cuda" / "driver.cu")
    ask("-M", probe)  # the headers refuse a toolkit that is too old, or a host compiler that is too new

    known = {code for code in re.findall(r"sm_(\d+)", ask("--list-gpu-code")) if int(code) >= 70}
    wanted = cuda_architectures(os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() or DEFAULT_ARCH_LIST)
    architectures = [name for name in wanted if name.partition("_")[2] in known]
    if left_out := " ".join(name for name in wanted if name not in architectures):
        if not architectures or os.environ.get("VITFAST_REQUIRE_CUDA") == "1":
            raise NoCuda(f"{nvcc} cannot build these kernels for {left_out}")
        print(f"vitfast: leaving out {left_out}, for which {nvcc} cannot build these kernels")

    # nvcc may be a wrapper script, so only it knows where its toolkit lies.
    settings = dict(re.findall(r"^#\$ (\w+)=(.*)$", ask("--dryrun", "-c", probe), re.MULTILINE))
    folders = [*shlex.split(settings.get("LIBRARIES", "")), f"-L{settings.get('TOP', '/usr')}/lib"]
    # The runtime is linked in and hidden, so it cannot clash with torch's, and loading needs no driver.
    libraries = f"{shlex.join(folders)} -lcudart_static -lrt -ldl -lpthread -Wl,--exclude-libs,ALL"
    return Cuda(command, architectures, libraries)


def chosen_cuda() -> Cuda | None:
    if CHECKED:
        return None
    try:
        if os.environ.get("VITFAST_NO_CUDA") == "1":
            raise NoCuda("VITFAST_NO_CUDA is set")
        return find_cuda()
    except NoCuda as reason:
        if os.environ.get("VITFAST_REQUIRE_CUDA") == "1":
            raise SystemExit(f"VITFAST_REQUIRE_CUDA is set, but {reason}") from None
        print(f"vitfast: building the CPU kernels only: {reason}")
        return None


def instruction_sets() -> dict[str, str]:
    """Compiler flags by name, narrowest first.

    Objects are linked in this order. The linker keeps the first copy of a shared inline function, so no
    kernel can end up calling code built for a wider instruction set than its own.
    """
    sets = {"plain": "-DVITFAST_LANES=4"}
    if platform.machine() == "x86_64":
        sets["avx2"] = f"-DVITFAST_LANES=8 {AVX2}"
        sets["avx512"] = f"-DVITFAST_LANES=16 {AVX2 if CHECKED else AVX512}"
    elif platform.machine() == "aarch64":
        sets["neon"] = "-DVITFAST_LANES=4 -DVITFAST_NEON"
    return sets


def pybind11_headers() -> Path:
    """Offline and without build isolation pybind11 may be absent, but torch ships a copy of its headers."""
    spec = importlib.util.find_spec("pybind11") or importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise SystemExit("building vitfast needs pybind11: pip install pybind11")
    return Path(spec.origin).parent / "include"


def escaped(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def ninja_file(library: Path, cuda: Cuda | None) -> str:
    sanitize = "-fsanitize=address,undefined -fno-sanitize-recover=all" if CHECKED else ""
    kernel_flags = f"-Og -g1 -DVITFAST_EMULATED {sanitize}" if CHECKED else "-O3"
    binding_flags = "-O0 -DVITFAST_EMULATED" if CHECKED else "-O2"
    includes = shlex.join(f"-I{path}" for path in (CSRC, pybind11_headers(), sysconfig.get_path("include")))
    cxx = f"{COMPILER} {COMMON} {includes}"
    objects: dict[str, tuple[Path, str]] = {}

    def add(folder: str, sources: str, command: str) -> None:
        for path in sorted(CSRC.glob(sources)):
            objects[f"{folder}/{path.parent.name}_{path.stem}.o"] = path, command

    if cuda:
        targets = [
            f"-gencode=arch=compute_{name.partition('_')[2]},code={name}" for name in cuda.architectures
        ]
        add("cuda", "cuda/*.cu", shlex.join([*cuda.command, *targets]))
        binding_flags += f" '-DVITFAST_CUDA_ARCHITECTURES=\"{' '.join(cuda.architectures)}\"'"
    # One translation unit, because most of each file's time goes into pybind11's headers.
    *others, last = sorted(CSRC.glob("bindings/*.cpp"))
    objects["bindings.o"] = last, f"{cxx} {binding_flags} {shlex.join(f'-include{path}' for path in others)}"
    for name, flags in instruction_sets().items():
        add(name, "cpu/**/*.cpp", f"{cxx} {kernel_flags} {flags} -DVITFAST_ISA={name}")

    lines = [
        "rule compile",
        "  command = $compiler -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "  description = $out",
        "rule link",
        f"  command = {COMPILER} -shared -fopenmp {sanitize} $in {cuda.libraries if cuda else ''} -o $out",
        "  description = $out",
        f"build {escaped(library)}: link {' '.join(objects)}",
    ]
    for target, (source, command) in objects.items():
        lines += [f"build {target}: compile {escaped(source)}", f"  compiler = {command}"]
    return "\n".join(lines) + "\n"


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        library = Path(self.get_ext_fullpath(ext.name)).resolve()
        (folder / "build.ninja").write_text(ninja_file(library, chosen_cuda()))
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        subprocess.run(["ninja", "-C", folder, "-j", jobs], check=True)


setup(ext_modules=[Extension("vitfast._C", sources=[])], cmdclass={"build_ext": NinjaBuild})
