"""`vitfast info`: what was built, what this machine has, and where each op will run."""

import argparse
import platform
from importlib import metadata

import torch

from vitfast import __version__
from vitfast.ops import KERNELS, explain, extension


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    commands.add_parser("info", help="show the build, the hardware and each op's back end").set_defaults(
        run=run
    )


def run(args: argparse.Namespace) -> None:
    packages = [f"Python {platform.python_version()}"]
    for name in ("torch", "triton", "transformers"):
        installed = next(iter(metadata.distributions(name=name)), None)
        packages.append(f"{name} {installed.version if installed else 'not installed'}")
    gpus = [
        "{} (sm_{}{})".format(torch.cuda.get_device_name(index), *torch.cuda.get_device_capability(index))
        for index in range(torch.cuda.device_count())
    ]
    facts = {
        "vitfast": __version__,
        "runs on": ", ".join(packages),
        **_build(),
        "GPU": ", ".join(gpus) or "none",
    }
    for name, value in facts.items():
        print(f"{name:<17}{value}")

    width = max(map(len, KERNELS)) + 2
    print(f"\n{'op':<{width}}{'device':<8}{'back end':<11}why")
    for op in KERNELS:
        for device in ("cpu", "cuda") if gpus else ("cpu",):
            try:
                backend, reason = explain(op, device)
            except RuntimeError as error:  # a forced back end that cannot run
                backend, reason = "none", str(error)
            print(f"{op:<{width}}{device:<8}{backend:<11}{reason}")


def _build() -> dict[str, str]:
    if (native := extension()) is None:
        return {"CPU kernels": "not built"}
    available = ", ".join(native.instruction_sets())
    return {
        "CPU kernels": f"built by GCC {native.compiler}; {torch.get_num_threads()} threads",
        "instruction set": f"{native.instruction_set()} (this processor runs {available})",
        **{f"{precision} unit": unit for precision, unit in native.units().items()},
        **({"AMX": f"not used, because {problem}"} if (problem := native.amx_problem()) else {}),
        "CUDA kernels": ", ".join(native.cuda_architectures) or "not built: they need nvcc when installing",
    }
