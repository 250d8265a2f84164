# mypy: allow-untyped-defs
"""Add + LayerNorm's Triton kernels.

A tile is ROWS whole rows, padded to COLUMNS and held in registers as float32, so each element crosses memory
once. A thread holds the same columns of every row in it, and so loads their parameters and hashes them once.
Inputs arrive as (pointer, row stride, column stride); outputs and parameters are contiguous.
"""

import triton
import triton.language as tl

from vitfast.ops._triton.dropout import hash_columns, hash_rows, is_kept


@triton.jit(do_not_specialize=["count", "threshold"])
def norm_forward(
    x, XBias, residual, Weight, Bias, Seed, Out, Total, Stats, count, threshold, keep_scale, eps,
    SUM: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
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
    mean = _row_mean(total, WIDTH)
    if SUM.is_fp32():  # only float32 is fine enough to show the rounding of a large mean
        mean += _row_mean(tl.where(valid, total - mean, 0.0), WIDTH)
    centred = tl.where(valid, total - mean, 0.0)
    inverse_deviation = tl.rsqrt(_row_mean(centred * centred, WIDTH) + eps)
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
    total, Stats, Weight, Seed, grad_out, grad_total, GradX, GradResidual, Partials,
    count, threshold, keep_scale,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A program takes every n-th tile, and leaves its sums for weight, bias and x_bias in `Partials`."""
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)[None, :]
    weight = 1.0 if Weight is None else _load_parameter(Weight, columns, WIDTH)
    column_hashes = columns if Seed is None else hash_columns(Seed, columns)
    for_weight = tl.zeros([ROWS, COLUMNS], tl.float32)
    for_bias, for_x_bias = for_weight, for_weight

    for tile in tl.range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        valid = (rows < count) & (columns < WIDTH)
        mean = tl.load(Stats + 2 * rows, rows < count, 0.0)
        inverse_deviation = tl.load(Stats + 2 * rows + 1, rows < count, 0.0)
        normalised = (_load_rows(total, rows, columns, valid) - mean) * inverse_deviation
        upstream = _load_rows(grad_out, rows, columns, valid)
        for_weight += upstream * normalised
        for_bias += upstream

        grad = upstream * weight
        grad -= _row_mean(grad, WIDTH) + normalised * _row_mean(grad * normalised, WIDTH)
        grad *= inverse_deviation
        if grad_total is not None:
            grad += _load_rows(grad_total, rows, columns, valid)
        if GradResidual is not None:
            tl.store(GradResidual + rows * WIDTH + columns, grad.to(GradResidual.dtype.element_ty), valid)
        if Seed is not None:
            grad = tl.where(is_kept(hash_rows(Seed, rows), column_hashes, threshold), grad * keep_scale, 0.0)
        tl.store(GradX + rows * WIDTH + columns, grad.to(GradX.dtype.element_ty), valid)
        for_x_bias += grad

    Partials += program * (3 * WIDTH) + columns
    tl.store(Partials, tl.sum(for_weight, 0, keep_dims=True), columns < WIDTH)
    tl.store(Partials + WIDTH, tl.sum(for_bias, 0, keep_dims=True), columns < WIDTH)
    tl.store(Partials + 2 * WIDTH, tl.sum(for_x_bias, 0, keep_dims=True), columns < WIDTH)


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
