# mypy: allow-untyped-defs
"""Patch embedding's Triton kernels: three matrix products whose patch matrix is never stored.

That matrix has a row for each patch and a column for each of its pixels, in the weight's order: channel, row,
column. Tiles of it are gathered from, or scattered to, the images. The patch's shape is compiled in, which
makes the index arithmetic cheap and shows Triton the runs of neighbouring pixels. The images' size is not.
Tiles that share rows are neighbours in the grid, so that the images come from memory once.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Shape(NamedTuple):
    """What is compiled into a kernel."""

    features: int
    pixels: int  # in a patch, over all channels
    patch_height: int
    patch_width: int
    precision: str


@triton.jit(do_not_specialize=["count", "tokens", "across"])
def patch_forward(
    images,  # (batch, channels, height, width), with its strides
    Weight,  # (features, pixels)
    Bias,  # (features), or None, as the next two may be
    Cls,  # (features)
    Positions,  # (tokens, features)
    Out,  # (count, features)
    count,
    tokens,  # in an image
    across,  # patches in a row of them
    SHAPE: tl.constexpr,
    TILES: tl.constexpr,
):
    """Rows are the tokens of the output. A class token gathers nothing."""
    rows, features = _tile(tl.program_id(0), SHAPE.features, TILES)
    valid, wanted = rows < count, features < SHAPE.features
    token = (rows % tokens).to(tl.int32)
    patch = token if Cls is None else token - 1
    Patches = _patch_pointers(images, rows // tokens, patch, across, SHAPE)

    total = _zeros(TILES.rows, TILES.columns)
    for start in range(0, SHAPE.pixels, TILES.depth):
        pixels = start + tl.arange(0, TILES.depth)
        inside = _below(pixels, SHAPE.pixels, TILES.depth)
        gathered = (valid & (patch >= 0))[:, None] & inside[None, :]
        patches = tl.load(Patches[:, None] + _pixel_offsets(images, pixels, SHAPE)[None, :], gathered, 0.0)
        Weights = Weight + features[None, :].to(tl.int64) * SHAPE.pixels + pixels[:, None]
        weights = tl.load(Weights, inside[:, None] & wanted[None, :], 0.0)
        total = tl.dot(patches, weights, total, input_precision=SHAPE.precision)

    # In two halves of the columns, which takes few enough registers for two programs to fit at once.
    HALF: tl.constexpr = TILES.columns // 2
    left, right = tl.split(tl.permute(tl.reshape(total, TILES.rows, 2, HALF), 0, 2, 1))
    half = tl.program_id(0) % triton.cdiv(SHAPE.features, TILES.columns) * TILES.columns + tl.arange(0, HALF)
    _finish(left, Bias, Cls, Positions, Out, rows, valid, token, half, SHAPE.features)
    _finish(right, Bias, Cls, Positions, Out, rows, valid, token, half + HALF, SHAPE.features)


@triton.jit
def _finish(total, Bias, Cls, Positions, Out, rows, valid, token, features, FEATURES: tl.constexpr):
    wanted = features < FEATURES
    stored = valid[:, None] & wanted[None, :]
    if Bias is not None:
        total += tl.load(Bias + features, wanted, 0.0).to(tl.float32)[None, :]
    if Cls is not None:
        cls_token = tl.load(Cls + features, wanted, 0.0).to(tl.float32)
        total = tl.where(token[:, None] == 0, cls_token[None, :], total)
    if Positions is not None:
        Positions += token[:, None].to(tl.int64) * FEATURES + features[None, :]
        total += tl.load(Positions, stored, 0.0).to(tl.float32)
    tl.store(Out + rows[:, None] * FEATURES + features[None, :], total.to(Out.dtype.element_ty), stored)


@triton.jit(do_not_specialize=["count", "patches", "across", "share"])
def patch_grad_weight(
    images,  # (batch, channels, height, width), with its strides
    grad,  # (batch, patches, features), with its strides
    Partials,  # (parts, features, pixels)
    share,
    count,  # batch x patches
    patches,
    across,
    SHAPE: tl.constexpr,
    TILES: tl.constexpr,
):
    """The weight has too few tiles to fill a GPU, so each is summed in parts of `share` patches."""
    tiles: tl.constexpr = triton.cdiv(SHAPE.features, TILES.rows) * triton.cdiv(SHAPE.pixels, TILES.columns)
    part = (tl.program_id(0) // tiles).to(tl.int64)
    features, pixels = _tile(tl.program_id(0) % tiles, SHAPE.pixels, TILES)
    wanted, inside = features < SHAPE.features, pixels < SHAPE.pixels
    pixel_offsets = _pixel_offsets(images, pixels, SHAPE)
    # Counted from the part's first image, so that the loop divides 32-bit numbers.
    first_image, begin = part * share // patches, (part * share % patches).to(tl.int32)
    end = begin + tl.minimum(count - part * share, share).to(tl.int32)

    total = _zeros(TILES.rows, TILES.columns)
    for start in range(begin, end, TILES.depth):
        rows = start + tl.arange(0, TILES.depth)
        image, patch, valid = first_image + rows // patches, rows % patches, rows < end
        upstream = _load_grad(grad, image, patch, features, valid[:, None] & wanted[None, :])
        Pixels = _patch_pointers(images, image, patch, across, SHAPE)[:, None] + pixel_offsets[None, :]
        gathered = tl.load(Pixels, valid[:, None] & inside[None, :], 0.0)
        total = tl.dot(tl.trans(upstream), gathered, total, input_precision=SHAPE.precision)

    Partials += (part * SHAPE.features + features[:, None]) * SHAPE.pixels + pixels[None, :]
    tl.store(Partials, total, wanted[:, None] & inside[None, :])


@triton.jit(do_not_specialize=["count", "patches", "across"])
def patch_grad_images(
    grad_images,  # (batch, channels, height, width), with its strides
    Weight,  # (features, pixels)
    grad,  # (batch, patches, features), with its strides
    count,  # batch x patches
    patches,
    across,
    SHAPE: tl.constexpr,
    TILES: tl.constexpr,
):
    """Patches do not overlap, so each pixel has one writer."""
    rows, pixels = _tile(tl.program_id(0), SHAPE.pixels, TILES)
    valid, inside = rows < count, pixels < SHAPE.pixels
    image, patch = rows // patches, (rows % patches).to(tl.int32)

    total = _zeros(TILES.rows, TILES.columns)
    for start in range(0, SHAPE.features, TILES.depth):
        features = start + tl.arange(0, TILES.depth)
        wanted = _below(features, SHAPE.features, TILES.depth)
        upstream = _load_grad(grad, image, patch, features, valid[:, None] & wanted[None, :])
        Weights = Weight + features[:, None].to(tl.int64) * SHAPE.pixels + pixels[None, :]
        weights = tl.load(Weights, wanted[:, None] & inside[None, :], 0.0)
        total = tl.dot(upstream, weights, total, input_precision=SHAPE.precision)

    Patches = _patch_pointers(grad_images, image, patch, across, SHAPE)
    Pixels = Patches[:, None] + _pixel_offsets(grad_images, pixels, SHAPE)[None, :]
    tl.store(Pixels, total.to(Pixels.dtype.element_ty), valid[:, None] & inside[None, :])


@triton.jit
def _tile(tile, COLUMNS: tl.constexpr, TILES: tl.constexpr):
    """A tile's rows, as int64, and its columns."""
    across: tl.constexpr = triton.cdiv(COLUMNS, TILES.columns)
    rows = (tile // across).to(tl.int64) * TILES.rows + tl.arange(0, TILES.rows)
    return rows, tile % across * TILES.columns + tl.arange(0, TILES.columns)


@triton.jit
def _zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.zeros([ROWS, COLUMNS], tl.float32)


@triton.jit
def _below(index, LIMIT: tl.constexpr, STEP: tl.constexpr):
    """`index < LIMIT`, for free where no step can cross the limit."""
    return (index < LIMIT) | (LIMIT % STEP == 0)


@triton.jit
def _patch_pointers(images, image, patch, across, SHAPE: tl.constexpr):
    Base, image_stride, _, row_stride, column_stride = images
    top, left = patch // across * SHAPE.patch_height, patch % across * SHAPE.patch_width
    return Base + image * image_stride + top.to(tl.int64) * row_stride + left.to(tl.int64) * column_stride


@triton.jit
def _pixel_offsets(images, pixels, SHAPE: tl.constexpr):
    _, _, channel_stride, row_stride, column_stride = images
    line, column = pixels // SHAPE.patch_width, pixels % SHAPE.patch_width
    channel, row = line // SHAPE.patch_height, line % SHAPE.patch_height
    return (
        channel.to(tl.int64) * channel_stride
        + row.to(tl.int64) * row_stride
        + column.to(tl.int64) * column_stride
    )


@triton.jit
def _load_grad(grad, image, patch, features, valid):
    Base, image_stride, patch_stride, feature_stride = grad
    Rows = Base + image * image_stride + patch.to(tl.int64) * patch_stride
    return tl.load(Rows[:, None] + features[None, :].to(tl.int64) * feature_stride, valid, 0.0)
