"""The tile sizes that ship. In each list, the first is the default and tuning times them all.

`benchmarks/compile_kernels.py` builds every entry, and fails if one spills or does not fit.
"""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class AttentionConfig:
    """A tile of `block_m` queries by `block_n` keys, and how it is launched."""

    block_m: int
    block_n: int
    warps: int
    stages: int
    descriptors: bool = False
    decoding: bool = False
    overlaps: bool = False
    """Whether a tile's softmax runs beside the product with the last tile's values."""
    surveys: bool = False
    """Whether a launch first finds the tiles that the masks hide, and those that they leave."""

    def __str__(self) -> str:
        flags = " descriptors" * self.descriptors + " split-kv" * self.decoding
        flags += " overlap" * self.overlaps + " survey" * self.surveys
        return f"{self.block_m}x{self.block_n} w{self.warps} s{self.stages}{flags}"


@dataclass(frozen=True)
class LinearConfig:
    """A tile of `block_m` rows by `block_n` features, `block_k` deep, and how it is launched."""

    block_m: int
    block_n: int
    """Shared between the two halves of a gated weight."""
    block_k: int
    warps: int
    stages: int
    descriptors: bool = False
    persistent: bool = False
    split: bool = False
    unpacks: bool = False
    """Whether a first launch turns a whole weight of codes into floats."""

    def __str__(self) -> str:
        flags = " descriptors" * self.descriptors + " persistent" * self.persistent
        flags += " split-k" * self.split + " unpack" * self.unpacks
        return f"{self.block_m}x{self.block_n}x{self.block_k} w{self.warps} s{self.stages}{flags}"


@dataclass(frozen=True)
class RowsConfig:
    """The share of the rows that one program takes."""

    elements: int
    """How many a program holds at once: several short rows, or part of a long one."""
    warps: int

    def __str__(self) -> str:
        return f"{self.elements} w{self.warps}"


HEAD_WIDTHS = (64, 128, 256)

# Queries, keys, warps and stages: one list for the heads up to each of HEAD_WIDTHS.
_HALF_ATTENTION = {
    ("ampere", "plain"): (
        [(128, 64, 8, 3), (128, 32, 4, 4)],
        [(128, 64, 8, 3), (64, 32, 4, 3)],
        [(64, 32, 8, 2)],
    ),
    ("ampere", "general"): ([(128, 64, 8, 2)], [(128, 32, 8, 2)], [(64, 16, 8, 2)]),
    ("compact", "plain"): ([(128, 64, 8, 3)], [(128, 32, 8, 3)], [(64, 16, 8, 2)]),
    ("compact", "general"): ([(128, 32, 8, 2)], [(128, 32, 8, 2)], [(64, 16, 8, 2)]),
    ("hopper", "plain"): (
        [(128, 64, 8, 3), (64, 128, 4, 2), (128, 128, 8, 3)],
        [(128, 128, 8, 3), (128, 64, 8, 3), (64, 64, 4, 3)],
        [(128, 32, 8, 3)],
    ),
    ("hopper", "general"): ([(128, 64, 8, 3)], [(128, 64, 8, 2)], [(64, 32, 8, 2)]),
    ("blackwell", "plain"): (
        [(128, 64, 4, 3), (128, 128, 8, 3)],
        [(128, 64, 8, 3), (128, 128, 8, 2)],
        [(128, 32, 8, 3)],
    ),
    ("blackwell", "general"): ([(128, 64, 8, 3)], [(128, 64, 8, 2)], [(64, 32, 8, 2)]),
    ("amd", "plain"): ([(128, 64, 4, 1)], [(128, 64, 4, 1)], [(64, 32, 4, 1)]),
    ("amd", "general"): ([(128, 32, 4, 1)], [(64, 32, 4, 1)], [(64, 32, 4, 1)]),
}
# Only Hopper's products run beside other work, without a warp set aside for them.
_OVERLAPPING: tuple[list[tuple[int, int, int, int]], ...] = (
    [(128, 64, 8, 3), (64, 128, 4, 2)],
    [(128, 64, 8, 3)],
    [],
)
_FLOAT_ATTENTION = ([(64, 32, 4, 2)], [(32, 32, 4, 2)], [(16, 16, 4, 2)])
_HALF_DECODING = ([(16, 64, 4, 3)], [(16, 32, 4, 4)], [(16, 32, 4, 2)])
_FLOAT_DECODING = ([(16, 32, 8, 2)], [(16, 16, 8, 2)], [(16, 16, 8, 2)])


def attention_configs(
    family: str, itemsize: int, work: str, width: int
) -> tuple[AttentionConfig, ...]:
    """`work` is `plain`, `general` (with masks or bounds) or `decoding`."""
    decoding = work == "decoding"
    if decoding:
        table = _HALF_DECODING if itemsize == 2 else _FLOAT_DECODING
    else:
        table = _HALF_ATTENTION[family, work] if itemsize == 2 else _FLOAT_ATTENTION
    descriptors = family in ("hopper", "blackwell") and itemsize == 2 and not decoding
    tier = sum(width > limit for limit in HEAD_WIDTHS)
    overlapping = _OVERLAPPING[tier] if (family, itemsize, work) == ("hopper", 2, "plain") else []
    return tuple(
        AttentionConfig(m, n, warps, 1 if family == "amd" else stages, descriptors, decoding, late)
        for tiles, late in ((table[tier], False), (overlapping, True))
        for m, n, warps, stages in tiles
    )


_HALF_LINEAR = {
    "ampere": (
        LinearConfig(128, 128, 32, 4, 4),
        LinearConfig(256, 128, 32, 8, 4),
        LinearConfig(64, 128, 64, 4, 3),
    ),
    "compact": (LinearConfig(128, 128, 32, 8, 3), LinearConfig(64, 128, 32, 4, 4)),
    "hopper": (
        LinearConfig(128, 128, 64, 4, 3, descriptors=True),
        LinearConfig(128, 256, 64, 8, 3, descriptors=True, persistent=True),
        LinearConfig(128, 128, 64, 8, 4, descriptors=True, persistent=True),
        LinearConfig(64, 128, 64, 4, 3),
    ),
    "blackwell": (
        LinearConfig(128, 128, 64, 8, 3, descriptors=True),
        LinearConfig(128, 256, 64, 8, 3, descriptors=True, persistent=True),
        LinearConfig(64, 128, 64, 4, 3),
    ),
    "amd": (LinearConfig(128, 128, 64, 8, 2), LinearConfig(64, 64, 64, 4, 2)),
}
_FLOAT_LINEAR = (LinearConfig(64, 64, 32, 4, 2), LinearConfig(128, 128, 32, 8, 2))


def linear_configs(family: str, itemsize: int, skinny: bool) -> tuple[LinearConfig, ...]:
    if not skinny:
        return _HALF_LINEAR[family] if itemsize == 2 else _FLOAT_LINEAR
    depth, stages = 128 // itemsize, 2 if family == "amd" else 4
    return (
        LinearConfig(16, 64, depth, 4, stages, split=True),
        LinearConfig(16, 64, 2 * depth, 4, stages),
        LinearConfig(64, 64, depth, 4, stages, split=True),
    )


def quantized_configs(family: str, skinny: bool, integer: bool) -> tuple[LinearConfig, ...]:
    """A tile of the weight passes through registers to be decoded, so tiles stay small."""
    stages, depth = 2 if family == "amd" else 3, 64 if integer else 32
    if skinny:
        split = LinearConfig(16, 64, 2 * depth, 4, stages, split=True)
        return split, LinearConfig(16, 64, depth, 4, stages)
    small = LinearConfig(64, 64, depth, 4, stages), LinearConfig(128, 64, depth, 8, stages)
    return *small, *[LinearConfig(128, 128, 128, 8, 3)] * (integer and family == "hopper")


def unpacking_configs(family: str, itemsize: int) -> tuple[LinearConfig, ...]:
    """With many rows, decoding the weight once costs less than decoding it for each tile."""
    return tuple(replace(c, unpacks=True) for c in linear_configs(family, itemsize, False)[:2])


def experts_configs(
    family: str, itemsize: int, skinny: bool, coded: bool
) -> tuple[LinearConfig, ...]:
    """Each expert's rows are filled up to whole tiles, so short tiles come first."""
    stages, depth = 2 if family == "amd" else 3, 32 if coded else 128 // itemsize
    if skinny:
        return LinearConfig(16, 64, depth, 4, stages), LinearConfig(16, 128, depth, 4, stages)
    wide = LinearConfig(64, 64 if coded or itemsize > 2 else 128, depth, 4, stages)
    tall = () if coded else linear_configs(family, itemsize, False)[:2]
    tall = tuple(replace(config, persistent=False) for config in tall if config.block_m > 64)
    return wide, LinearConfig(32, 64, depth, 4, stages), *tall


def rows_configs(width: int) -> tuple[RowsConfig, ...]:
    elements = min(max(1 << (width - 1).bit_length(), 2048), 8192)
    return RowsConfig(elements, elements // 512), RowsConfig(elements, elements // 1024)
