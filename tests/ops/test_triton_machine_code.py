"""The ops' real launches, compiled for GPUs that need not be there. Nothing runs, so values do not matter."""

from functools import partial

import pytest
import torch

from tests.support import wgmma
from tests.support.compiler import compile_launches
from vitfast import ops

pytestmark = pytest.mark.toolchain

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
TENSOR_CORES = {80: "HMMA", 90: "HGMMA", 100: "UTCHMMA"}  # each architecture's fastest
ANY_TENSOR_CORES = "|".join(TENSOR_CORES.values())
WIDE_LOAD, WIDE_STORE, NARROW_ACCESS = r"LDG\S*\.128", r"STG\S*\.128", r"(?:LDG|STG)\S*\.[US](?:8|16)"
CONSUMER_SHARED_MEMORY = 99 * 1024


def tensor(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def backward(*outputs):
    torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])


def attention(shape=(2, 197, 2, 64), dtype=BF16, mask=None, **options):
    q = tensor(*shape, dtype=dtype).transpose(1, 2)
    backward(ops.attention(q, q, q, mask, **options))


def packed(shape=(20, 2, 64), offsets=(0, 5, 20), mask=None, **options):
    q = tensor(*shape)
    backward(ops.attention_packed(q, q, q, torch.tensor(offsets), attn_mask=mask, **options))


def grouped(**options):
    q, k = (tensor(2, 197, heads, 64).transpose(1, 2) for heads in (4, 2))
    backward(ops.attention(q, k, k, **options))


def patch_embed(images=(2, 3, 224, 224), patch=16, features=768, dtype=BF16):
    tokens = 1 + (images[2] // patch) * (images[3] // patch)
    shapes = images, (features, images[1], patch, patch), (features,), (1, 1, features), (1, tokens, features)
    backward(ops.patch_embed(*(tensor(*shape, dtype=dtype) for shape in shapes)))


def add_layer_norm(rows=9, width=768, stream=BF16, rms=False):
    weight, bias, x_bias = (tensor(width, dtype=stream) for _ in range(3))
    x, residual = tensor(rows, width), tensor(rows, width, dtype=stream)
    options = {"x_bias": x_bias, "dropout_p": 0.1, "prenorm": True, "out_dtype": BF16}
    backward(*ops.add_layer_norm(x, residual, weight, bias, **options, rms=rms))


KEY_MASK, FULL_MASK = torch.ones(2, 1, 1, 197, dtype=torch.bool), torch.ones(2, 1, 15, 15, dtype=torch.bool)
BIAS = torch.zeros(1, 2, 197, 197, dtype=BF16)

# What the models launch, and where each is compiled. sm_90 gets all; the time of CI limits the others.
LAUNCHES = {
    "attention": (attention, [80, 90]),
    "key mask and dropout": (partial(attention, mask=KEY_MASK, dropout_p=0.1), [80, 90, 100]),
    "packed with dropout": (partial(packed, dropout_p=0.1), [90]),
    "packed with a full mask": (partial(packed, mask=FULL_MASK, dropout_p=0.1), [90]),
    "mask for each query": (partial(attention, mask=BIAS.bool(), dropout_p=0.1), [80, 90, 100]),
    "bias": (partial(attention, mask=BIAS), [90]),
    "window and groups": (partial(grouped, window=64), [90]),
    "packed with a learned bias": (
        partial(packed, bias=BIAS.clone().requires_grad_(), dropout_p=0.1),
        [80, 90],
    ),
    "wide heads": (partial(attention, (2, 197, 2, 128), F16, is_causal=True), [80, 90]),
    "patch_embed": (patch_embed, [80, 90, 100]),
    "add_layer_norm": (add_layer_norm, [80, 90, 100]),
    "RMSNorm": (partial(add_layer_norm, rms=True), [90]),
    "add_layer_norm under autocast": (partial(add_layer_norm, stream=F32), [90]),
    "add_layer_norm of the widest rows": (partial(add_layer_norm, width=16384), [90]),
}

PREFETCH = r"DEPBAR\.LE SB0, 0x[1-9a-f]"  # a wait for one step's copies, which leaves later ones in flight
DIFFERENCE = r"FADD R\d+, (?:-R\S+, R|R\S+, -R)"
REGISTERS = 2**16  # of a multiprocessor
ATTENTION_KERNELS = "attention_forward", "attention_grad_q", "attention_grad_kv"
BLOCKS_AT_ONCE = {("patch_embed", "patch_forward"): 2} | {
    (name, kernel): 3
    for name in ("attention", "key mask and dropout", "packed with dropout")
    for kernel in ATTENTION_KERNELS
}


def checked_kernels(architecture, launch, wide_loads=True):
    """The kernels that do an op's work, after the checks that all must pass."""
    kernels = compile_launches(architecture, launch)
    for kernel in kernels:
        assert kernel.spilled_bytes == 0, kernel
        assert kernel.shared_memory <= CONSUMER_SHARED_MEMORY, kernel  # on sm_90, two programs at once
        assert not kernel.count("ATOMG|REDG?\\."), kernel  # which is why runs repeat exactly
        assert architecture != 90 or not wgmma.faults(kernel.code), kernel
    working = [kernel for kernel in kernels if not kernel.name.endswith(("_keys", "_mask", "_partials"))]
    assert len(working) >= 2
    for kernel in working:
        assert kernel.count(WIDE_LOAD) or not wide_loads, kernel
        assert kernel.count(WIDE_STORE), kernel
        assert not kernel.count(NARROW_ACCESS), kernel
    return working


@pytest.mark.parametrize(
    ("name", "architecture"), [(name, each) for name, (_, where) in LAUNCHES.items() for each in where]
)
def test_half_precision(name, architecture):
    for kernel in checked_kernels(architecture, LAUNCHES[name][0]):
        assert kernel.name.startswith("norm") or kernel.count(TENSOR_CORES[architecture]), kernel
        if architecture == 90 and (blocks := BLOCKS_AT_ONCE.get((name, kernel.name))):
            assert blocks * kernel.warps * 32 * kernel.registers <= REGISTERS, kernel
            assert kernel.count("LDGSTS|UTMALDG"), kernel  # its loads are asynchronous
        if architecture == 90 and kernel.name in ATTENTION_KERNELS and name != "wide heads":
            assert kernel.count(PREFETCH), kernel


def test_no_score_is_scaled_and_shifted_in_one_rounding():
    """The top score is a rounded product. Against an unrounded one, a huge score's weight would not be 1."""
    forward, *backward = compile_launches(90, partial(attention, dtype=F32))
    assert "FMUL" in forward.makers("MUFU.EX2")
    assert "FFMA" not in forward.makers("MUFU.EX2")
    for kernel in backward:  # which fuses the scaling of a score that is shifted already
        assert kernel.count(DIFFERENCE) >= kernel.count("MUFU.EX2") > 0, kernel


def test_a_rows_mean_is_rounded_before_it_is_subtracted():
    """Or a constant row would keep the error of 1 / width, which a small eps then magnifies."""
    forward = compile_launches(90, add_layer_norm)[0]
    per_thread = 16
    assert forward.count(DIFFERENCE) >= per_thread
    assert forward.count(r"FFMA [^;]*0\.0013020833") < per_thread  # 1 / 768, which the one division uses


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
@pytest.mark.parametrize("op", [attention, patch_embed])
def test_float32_uses_tensor_cores(op, precision, default_precision):
    torch.backends.cuda.matmul.fp32_precision = precision
    # sm_90 cannot transpose a TF32 operand in shared memory, so Triton does that as it loads, word by word.
    for kernel in checked_kernels(90, partial(op, dtype=F32), wide_loads=False):
        assert kernel.count(ANY_TENSOR_CORES), kernel


@pytest.mark.parametrize(
    "launch",
    [
        partial(attention, (1, 1, 1, 1), mask=torch.zeros(1, 1, 1, 1), dropout_p=0.1, is_causal=True),
        partial(packed, (1, 1, 1), (0, 1), torch.ones(1, 1, 1, 1, dtype=torch.bool), scale=-1),
        partial(attention, (1, 1, 1, 1), mask=torch.zeros(1, 1, 1, 1), bias=tensor(1, 1, 1, 1), window=1),
        partial(patch_embed, (1, 1, 1, 1), 1, 1),
        partial(add_layer_norm, 1, 1),
    ],
    ids=["attention", "packed", "bias", "patch_embed", "add_layer_norm"],
)
def test_sizes_of_one_compile(launch):
    """Triton turns an argument of 1 into a constant, which the interpreter does not."""
    assert len(compile_launches(90, launch)) >= 2


def test_misaligned_rows_are_seen_as_narrow():
    with pytest.raises(AssertionError, match="norm_forward"):
        checked_kernels(90, partial(add_layer_norm, width=33))


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("UMOV.64 UR6, 0; HGMMA.64x8x16.F32 R8, R4, gdesc[UR4], gsb0; MOV R5, R1", "in flight"),
        ("UMOV UR6, 0; HGMMA.64x8x16.F32 R8, R4, gdesc[UR4], gsb0", "never written"),
        ("UMOV.64 UR6, 0; HGMMA.64x8x16.F32 R8, R4, gdesc[UR4], gsb0; "
 "WARPGROUP.DEPBAR.LE gsb0, 0x0; MOV R5, R1", None,),
    ],
)  # fmt: skip
def test_faults_of_ptxas_are_found(code, fault):
    listing = "".join(f"/*{16 * index:04x}*/ {line};" for index, line in enumerate(code.split("; ")))
    assert [found.endswith(fault) for found in wgmma.faults(listing)] == ([True] if fault else [])
