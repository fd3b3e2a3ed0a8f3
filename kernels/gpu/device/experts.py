"""Device code: the steps around the grouped products of a mixture of experts.

A *slot* is one choice of one token. Its *place* is its row in the products, or -1 if it has no
expert. Each expert's places start a tile, so that a tile needs one weight.
"""

import triton
import triton.language as tl

from rewrite.kernels.gpu.device.numerics import activate, at_least, at_most, narrow


@triton.jit(do_not_specialize=["slots", "tiles"])
def route(
    chosen: tl.tensor,
    places: tl.tensor,
    owners: tl.tensor,
    slots: tl.int32,
    tiles: tl.int32,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program for each expert, and one for the slots and the tiles that have none."""
    expert, lanes, bins = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, BINS)
    counts = tl.zeros([BINS], tl.int32)
    for start in range(0, slots, BLOCK):
        given = tl.load(chosen + start + lanes, lanes < slots - start, other=-1)
        given = tl.where((given >= 0) & (given < EXPERTS), given, EXPERTS).to(tl.int32)
        counts += tl.histogram(given, BINS)
    sizes = tl.cdiv(counts, TILE)
    first = tl.sum(tl.where(bins < expert, sizes, 0))
    is_rest = expert == EXPERTS
    stop = tl.where(is_rest, tiles, first + tl.sum(tl.where(bins == expert, sizes, 0)))
    for start in range(first, stop, BLOCK):
        tl.store(owners + start + lanes, tl.where(is_rest, -1, expert), lanes < stop - start)
    done = first * TILE
    for start in range(0, slots, BLOCK):
        given = tl.load(chosen + start + lanes, lanes < slots - start, other=-1)
        is_own = tl.where((given >= 0) & (given < EXPERTS), given, EXPERTS) == expert
        place = tl.where(is_rest, -1, done + tl.cumsum(is_own.to(tl.int32), 0) - 1)
        tl.store(places + start + lanes, place, is_own & (lanes < slots - start))
        done += tl.sum(is_own.to(tl.int32))


@triton.jit
def _part(width: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The row and the columns that this program takes."""
    row, part = tl.program_id(0) // tl.cdiv(width, BLOCK), tl.program_id(0) % tl.cdiv(width, BLOCK)
    return row.to(tl.int64), part * BLOCK + tl.arange(0, BLOCK)


@triton.jit(do_not_specialize=["choices"])
def gather(
    x: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    choices: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    slot, columns = _part(width, BLOCK)
    place = tl.load(places + slot).to(tl.int64)
    row = tl.load(x + slot // choices * width + columns, columns < width)
    tl.store(out + place * width + columns, row, columns < tl.where(place < 0, 0, width))


@triton.jit
def gate(
    hidden: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    slot, columns = _part(width, BLOCK)
    place = tl.load(places + slot).to(tl.int64)
    inside = columns < tl.where(place < 0, 0, width)
    row = hidden + place * width * (1 + SPEC.gated) + columns * (1 + SPEC.interleaved)
    y = tl.load(row, inside, other=0.0).to(tl.float32)
    if SPEC.gated:
        row += 1 if SPEC.interleaved else width
        partner = tl.load(row, inside, other=0.0).to(tl.float32)
        if SPEC.limit is not None:
            y, partner = at_most(y, SPEC.limit), at_least(at_most(partner, SPEC.limit), -SPEC.limit)
        y = activate(y, SPEC) * (partner + SPEC.offset)
    else:
        y = activate(y, SPEC)
    tl.store(out + place * width + columns, narrow(y, out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["choices"])
def add_up(
    y: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    choices: tl.int32,
    shares: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """In a fixed order, which atomics would not keep."""
    token, columns = _part(width, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in range(choices):
        place = tl.load(places + token * choices + choice).to(tl.int64)
        share = tl.load(shares + token * choices + choice).to(tl.float32)
        pointers = y + place * width + columns
        row = tl.load(pointers, columns < tl.where(place < 0, 0, width), other=0.0)
        total = tl.where(place < 0, total, total + row.to(tl.float32) * share)
    tl.store(out + token * width + columns, narrow(total, out.dtype.element_ty), columns < width)
