# mypy: allow-untyped-defs
"""Add + LayerNorm's Triton kernels.

A tile is ROWS whole rows, padded to COLUMNS and held in registers as float32, so each element crosses memory
once. A thread holds the same columns of every row in it, and so loads their parameters and hashes them once.
Inputs arrive as (pointer, row stride, column stride); outputs and parameters are contiguous.
"""

import triton
import triton.language as tl

from vitfast.ops._triton.dropout import hash_columns, hash_rows, is_kept

_WIDEST_HELD = tl.constexpr(4096)  # beyond which backward's sums for each column would not fit in registers
SUMMED, _SUMMED_ROWS = tl.constexpr(32), tl.constexpr(128)  # a tile of partial sums: a cache line of each row


@triton.jit(do_not_specialize=["count", "threshold"])
def norm_forward(
    x,  # (count, WIDTH)
    XBias,  # (WIDTH), or None, as the next four may be
    residual,  # as x
    Weight,  # (WIDTH)
    Bias,  # (WIDTH)
    Seed,  # (2)
    Out,  # (count, WIDTH)
    Total,  # (count, WIDTH), or None
    Stats,  # (count, 2): the mean, and 1 / deviation; or None
    count,
    threshold,  # dropout's
    keep_scale,
    eps,
    SUM: tl.constexpr,  # the dtype of the sum
    RMS: tl.constexpr,  # the mean is taken to be zero
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    valid = (rows < count) & (columns < WIDTH)

    total = _load_rows(x, rows, columns, valid)
    if XBias is not None:
        total += _load_parameter(XBias, columns, WIDTH)
    if Seed is not None:
        kept = is_kept(hash_rows(Seed, rows), hash_columns(Seed, columns), threshold)
        total = tl.where(kept, total * keep_scale, 0.0)
    if residual is not None:
        total += _load_rows(residual, rows, columns, valid)
    rounded = total.to(SUM)  # what backward, and the next layer, will read
    if Total is not None:
        tl.store(Total + rows * WIDTH + columns, rounded, valid)

    total = rounded.to(tl.float32)
    if RMS:
        mean = tl.zeros([ROWS, 1], tl.float32)
    else:
        mean = tl.div_rn(tl.sum(total, 1, keep_dims=True), WIDTH * 1.0)  # exact for a constant row
        if SUM.is_fp32():  # only float32 is fine enough to show the rounding of a large mean
            mean += _row_mean(tl.where(valid, total - mean, 0.0), WIDTH)
    centred = tl.where(valid, total - mean, 0.0)
    inverse_deviation = tl.rsqrt(_row_mean(centred * centred, WIDTH) + eps)
    if Stats is not None:
        tl.store(Stats + 2 * rows, mean, rows < count)
        tl.store(Stats + 2 * rows + 1, inverse_deviation, rows < count)

    out = centred * inverse_deviation
    if Weight is not None:
        out *= _load_parameter(Weight, columns, WIDTH)
    if Bias is not None:
        out += _load_parameter(Bias, columns, WIDTH)
    tl.store(Out + rows * WIDTH + columns, out.to(Out.dtype.element_ty), valid)


@triton.jit(do_not_specialize=["count", "threshold"])
def norm_backward(
    total,  # (count, WIDTH)
    Stats,  # (count, 2), from forward
    Weight,  # (WIDTH), or None
    Seed,  # (2), or None
    grad_out,  # as total
    grad_total,  # as total, or None
    GradX,  # (count, WIDTH)
    GradResidual,  # (count, WIDTH), or None
    Partials,  # (programs, 3, WIDTH)
    count,
    threshold,  # dropout's
    keep_scale,
    RMS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """A program takes every n-th tile, and leaves its sums for weight, bias and x_bias in `Partials`."""
    columns = tl.arange(0, COLUMNS)[None, :]
    Partials += tl.program_id(0).to(tl.int64) * (3 * WIDTH)
    for_weight = tl.zeros([ROWS, COLUMNS], tl.float32)
    for_bias, for_x_bias = for_weight, for_weight
    if COLUMNS <= _WIDEST_HELD:
        weight, column_hashes = _column_terms(Weight, Seed, columns, WIDTH)

    for tile in tl.range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows, again = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tile > tl.program_id(0)
        valid = (rows < count) & (columns < WIDTH)
        mean = tl.load(Stats + 2 * rows, rows < count, 0.0)
        inverse_deviation = tl.load(Stats + 2 * rows + 1, rows < count, 0.0)
        normalised = (_load_rows(total, rows, columns, valid) - mean) * inverse_deviation
        upstream = _load_rows(grad_out, rows, columns, valid)
        for_weight = _add(for_weight, upstream * normalised, Partials, again, WIDTH)
        for_bias = _add(for_bias, upstream, Partials + WIDTH, again, WIDTH)
        if COLUMNS > _WIDEST_HELD:  # an offset of 0 that the compiler cannot move out of the loop
            weight, column_hashes = _column_terms(Weight, Seed, columns + (tile >> 31) * 16, WIDTH)

        grad = upstream * weight
        if RMS:
            grad -= normalised * _row_mean(grad * normalised, WIDTH)
        else:
            grad -= tl.fma(normalised, _row_mean(grad * normalised, WIDTH), _row_mean(grad, WIDTH))
        grad *= inverse_deviation
        if grad_total is not None:
            grad += _load_rows(grad_total, rows, columns, valid)
        if GradResidual is not None:
            tl.store(GradResidual + rows * WIDTH + columns, grad.to(GradResidual.dtype.element_ty), valid)
        if Seed is not None:
            grad = tl.where(is_kept(hash_rows(Seed, rows), column_hashes, threshold), grad * keep_scale, 0.0)
        tl.store(GradX + rows * WIDTH + columns, grad.to(GradX.dtype.element_ty), valid)
        for_x_bias = _add(for_x_bias, grad, Partials + 2 * WIDTH, again, WIDTH)

    if COLUMNS <= _WIDEST_HELD:
        tl.store(Partials + columns, tl.sum(for_weight, 0, keep_dims=True), columns < WIDTH)
        tl.store(Partials + WIDTH + columns, tl.sum(for_bias, 0, keep_dims=True), columns < WIDTH)
        tl.store(Partials + 2 * WIDTH + columns, tl.sum(for_x_bias, 0, keep_dims=True), columns < WIDTH)


@triton.jit(do_not_specialize=["count"])
def norm_sum_partials(
    Partials,  # (count, WIDTH)
    Sums,  # (WIDTH), in the parameters' dtype
    count,
    WIDTH: tl.constexpr,
):
    """A program adds up a strip of columns, always in one order."""
    columns = tl.program_id(0) * SUMMED + tl.arange(0, SUMMED)
    sums = tl.zeros([_SUMMED_ROWS, SUMMED], tl.float32)
    for first in range(0, count, _SUMMED_ROWS):
        rows = first + tl.arange(0, _SUMMED_ROWS)[:, None]
        valid = (rows < count) & (columns[None, :] < WIDTH)
        sums += tl.load(Partials + rows * WIDTH + columns[None, :], valid, 0.0)
    tl.store(Sums + columns, tl.sum(sums, 0).to(Sums.dtype.element_ty), columns < WIDTH)


@triton.jit
def _column_terms(Weight, Seed, columns, WIDTH: tl.constexpr):
    weight = 1.0 if Weight is None else _load_parameter(Weight, columns, WIDTH)
    return weight, columns if Seed is None else hash_columns(Seed, columns)


@triton.jit
def _add(held, values, Sums, again, WIDTH: tl.constexpr):
    """To the sums that are held in registers, or for a row too wide for that, to those in memory."""
    if values.shape[1] <= _WIDEST_HELD:
        held += values
    else:
        columns = tl.arange(0, values.shape[1])[None, :]
        tl.store(
            Sums + columns, values + tl.load(Sums + columns, again & (columns < WIDTH), 0.0), columns < WIDTH
        )
        tl.debug_barrier()
    return held


@triton.jit
def _load_rows(tensor, rows, columns, valid):
    Base, row_stride, column_stride = tensor
    return tl.load(Base + rows * row_stride + columns.to(tl.int64) * column_stride, valid, 0.0).to(tl.float32)


@triton.jit
def _load_parameter(Parameter, columns, WIDTH: tl.constexpr):
    return tl.load(Parameter + columns, columns < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _row_mean(values, WIDTH: tl.constexpr):
    return tl.sum(values, 1, keep_dims=True) * (1 / WIDTH)
