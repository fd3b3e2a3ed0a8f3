"""Calls that only rearrange a tensor: which do, and how."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

import torch

from rewrite.ops import traits
from rewrite.ops.shapes import Sizes


class View(enum.Enum):
    """What a call does to its first argument."""

    IDENTITY = "nothing"
    RESHAPE = "gives it another shape, in row-major order"
    EXPAND = "repeats its elements"
    CAST = "changes its dtype"


def view_kind(
    name: str, args: dict[str, Any], source: torch.Tensor, result: torch.Tensor, sizes: Sizes
) -> View | None:
    """What a call of one of `traits.MAYBE_RESHAPES` does; None if it does more than that."""
    if source.device != result.device:
        return None
    if source.dtype != result.dtype:
        return View.CAST if name in traits.CASTS else None
    if name in traits.DROPOUTS and not traits.is_idle_dropout(name, args):
        return None
    if name in traits.PERMUTES and not keeps_order(
        permutation(name, args, source.dim()), source, sizes
    ):
        return None
    if name == "aten.squeeze" and _rank_varies(args, source, sizes):
        return None
    if sizes.same_shape(source.shape, result.shape):
        return View.IDENTITY
    if name in traits.EXPANDS:
        padded = [*[1] * (result.dim() - source.dim()), *source.shape]
        return View.RESHAPE if sizes.same_shape(padded, result.shape) else View.EXPAND
    return None if name in traits.SLICES else View.RESHAPE


def _rank_varies(args: dict[str, Any], source: torch.Tensor, sizes: Sizes) -> bool:
    """Whether a squeeze meets a dynamic size. Tracing keeps the axis, and a size of 1 does not."""
    axes = args.get("dim", list(range(source.dim())))
    axes = axes if isinstance(axes, list) else [axes]
    return source.dim() > 0 and any(sizes.equal(source.shape[axis], 1) is None for axis in axes)


def keeps_order(axes: list[int], tensor: torch.Tensor, sizes: Sizes) -> bool:
    """Whether a permutation moves only axes of size 1."""
    others = [axis for axis in axes if not sizes.equal(tensor.shape[axis], 1)]
    return others == sorted(others)


def inverse(axes: list[int]) -> list[int]:
    """The permutation that undoes another."""
    return [axes.index(axis) for axis in range(len(axes))]


def permutation(name: str, args: Mapping[str, Any], rank: int) -> list[int]:
    """The axes of the source, in the order that one of `traits.PERMUTES` gives them."""
    axes = list(range(rank))
    if rank < 2:
        return axes
    if name == "aten.permute":
        return [axis % rank for axis in args["dims"]]
    if name == "aten.numpy_T":
        return axes[::-1]
    a, b = args.get("dim0", -2), args.get("dim1", -1)
    axes[a], axes[b] = axes[b], axes[a]
    return axes
