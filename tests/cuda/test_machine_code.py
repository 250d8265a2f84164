"""Budgets for the CUDA kernels, read from the machine code in the built extension."""

import re
import subprocess

import pytest

from vitfast import _C

KERNELS = {
    *("merge_tensors", "count_digits", "narrow_cuts", "clear_below_cut", "clear_ties"),
    *("sort_tiles", "merge_runs", "compare_slab", "compare_all", "keep_survivors", "mark_survivors"),
}


@pytest.fixture(scope="module", params=[name for name in _C.cuda_architectures if name in ("sm_80", "sm_90")])
def dump(request):
    """Each kernel's name, with what cuobjdump prints about it. Triton ships that tool."""
    tool = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path

    def sections(option):
        listing = subprocess.check_output([tool, option, "-arch", request.param, _C.__file__], text=True)
        found = re.findall(r"Function[ :]+(\w+)(.*?)(?=Function|\Z)", listing, re.DOTALL)
        named = [(re.search("|".join(KERNELS), symbol)[0], text) for symbol, text in found]
        assert {name for name, _ in named} == KERNELS
        return named

    return sections


def test_nothing_spills_and_blocks_are_small(dump):
    for name, text in dump("-res-usage"):
        used = {resource: int(amount) for resource, amount in re.findall(r"(\w+):(\d+)", text)}
        assert used["STACK"] == used["LOCAL"] == 0, name
        assert used["SHARED"] <= 20 * 1024, name
        # 32 registers let a multiprocessor hold all its 2048 threads, and a lone warp may take more.
        assert used["REG"] <= {"merge_tensors": 32, "keep_survivors": 128, "narrow_cuts": 96}.get(name, 64), (
            name
        )


def test_gradients_move_16_bytes_at_a_time(dump):
    for name, code in dump("-sass"):
        if name in ("merge_tensors", "count_digits", "clear_below_cut"):
            assert re.search(r"\bLDG?\.E\S*\.128", code), name
        if name == "merge_tensors":
            assert re.search(r"\bSTG?\.E\S*\.128", code)
