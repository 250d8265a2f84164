"""The one choice of how a call runs. `explain` prints it."""

from typing import Literal, NamedTuple

import torch

from vitfast import ops
from vitfast.nn._adapter import Checkpoint
from vitfast.nn._cache import Cache, KeyValueCache
from vitfast.nn._encoder import Encoder
from vitfast.nn._layouts import Packed, Padded, Tokens, reads_first_rows
from vitfast.nn._lowering import HIDDEN, Form, Picks
from vitfast.nn._program import Program

# With more, Python's share of the time is slight, and an op lays a plain weight out once for all the rows.
MOST_UNFROZEN_TOKENS = 256
MOST_GRAPHED_TOKENS = 8192  # beyond which the GPU is the slower side, and padding costs more than launches


class Route(NamedTuple):
    layout: Padded | Packed
    program: Program
    interpreter: Literal["native", "graph", "layers", "ops"]
    precision: str | None = None  # of the products, if it is not left to the weights and autocast
    reason: str | None = None  # why it is no quicker one
    native: ops.NativeProgram | None = None


def choose_route(
    encoder: Encoder,
    tokens: Tokens,
    is_watched: bool = False,
    cache: Cache | None = None,
    checkpoint: Checkpoint | None = None,
) -> Route:
    """Neither the layout nor the program's steps depend on whether gradients are on, so no dropout mask does.

    Args:
        is_watched: whether the caller asks for what lies between the layers, or for attention's weights.
    """
    ops.give_up_failed_kernels()
    inputs, (count, length), like, mask, bias, _, _ = tokens
    frozen, interception = encoder.frozen, ops.interception()
    trains = not interception and (encoder.needs_grad() or ops.needs_grad(*inputs.values(), mask, bias))
    hindrance = interception or ("a gradient is needed" if trains else None)
    flat = encoder.is_tokenwise and not is_watched and count * length > 0
    is_free = flat and cache is None  # to take another layout
    graphed = is_free and not hindrance and _fits_graph(encoder, tokens)

    # Moving rows takes launches. Where torch runs the norms, no others are saved that would pay for them.
    fuses_norms = not ops.left_to_torch("add_layer_norm", like.device)
    packs = is_free and fuses_norms and not graphed and _packs(encoder, tokens)
    layout = Packed(tokens, encoder.has_window) if packs else Padded(tokens, flat, may_pick=fuses_norms)
    packed = None if hindrance else encoder.packed_weights(like)
    separate = is_watched or encoder.has_checkpoint or checkpoint is not None
    program = encoder.program(Form(HIDDEN not in inputs, _picks(layout.batch), separate, fuses_norms), packed)
    precision = packed.precision if packed else frozen.precision if frozen and not like.is_cpu else None
    if interception or count * length == 0:
        return Route(layout, program, "ops", precision, interception)
    if trains and not fuses_norms:
        return Route(layout, program, "ops", precision, "norms are left to torch")

    if like.is_cpu and not trains and (packed or (cache is None and _is_short(layout, like))):
        takes_cache = cache is None or (
            isinstance(cache, KeyValueCache) and not (cache.is_continued and torch.is_grad_enabled())
        )
        native = program.native() if ops.has_kernel("linear", like) else "the native back end is off"
        if flat and takes_cache and not isinstance(native, str):
            return Route(layout, program, "native", precision, native=native)
        if packed:
            obstacle = native if isinstance(native, str) else "the call asks for more than the result"
            return Route(layout, program, "ops", precision, obstacle)

    is_cast = precision == "bfloat16" or ops.autocast_to(like) is not None
    is_plain = ops.signature(*inputs.values(), mask, bias) is not None and not _learns_positions(tokens)
    if not (is_plain and program.once(Program.fits, like.device, like.dtype, is_cast)):
        return Route(layout, program, "ops", precision, "a tensor needs the checks or the gradient of an op")
    reason = hindrance or (None if frozen else "the model is not frozen")
    return Route(layout, program, "graph" if graphed else "layers", precision, reason)


def _packs(encoder: Encoder, tokens: Tokens) -> bool:
    """Whether some tokens may be left out."""
    _, _, like, mask, _, rows, _ = tokens
    if isinstance(rows, str) and rows == "all":
        return False
    if mask is None and isinstance(rows, str) and (rows == "visible" or reads_first_rows(tokens)):
        return False
    return ops.attends_packed(like, encoder.widest_head) and ops.may_read_values(like)


def _picks(batch: ops.Batch) -> Picks:
    if batch.chosen is None:
        return None
    is_placed = batch.bias is not None or (batch.mask is not None and batch.mask.shape[2] > 1)
    return "results" if is_placed else "queries"


def _fits_graph(encoder: Encoder, tokens: Tokens) -> bool:
    like, mask = tokens.like, tokens.mask
    if not (encoder.frozen and encoder.frozen.cuda_graphs and like.is_cuda):
        return False
    hides_keys = mask is None or (mask.dtype == torch.bool and mask.shape[1:3] == (1, 1))
    is_small = tokens.shape[0] * tokens.shape[1] <= MOST_GRAPHED_TOKENS
    return is_small and hides_keys and not encoder.leaves and ops.may_read_values(like)


def _is_short(layout: Padded | Packed, like: torch.Tensor) -> bool:
    rows = next(iter(layout.batch.inputs.values())).shape[0]
    return rows <= MOST_UNFROZEN_TOKENS and ops.autocast_to(like) is None


def _learns_positions(tokens: Tokens) -> bool:
    return ops.needs_grad(*[x for name, x in tokens.inputs.items() if name != HIDDEN])
