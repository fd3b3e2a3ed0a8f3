"""When two tensors agree, element by element. Each caller brings its own tolerance."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def same(got: Tensor, want: Tensor) -> Tensor:
    """Where they are equal, or both NaN."""
    return (got == want) | (got.isnan() & want.isnan())


def near(got: Tensor, want: Tensor, allowed: Tensor | float) -> Tensor:
    """Where they are the same, or no further apart than `allowed`."""
    return same(got, want) | ((got - want).abs() <= allowed)


def magnitude(tensor: Tensor) -> Tensor:
    """What a relative tolerance is a share of: the absolute value, or 0 if that is not finite."""
    return tensor.abs().nan_to_num(0.0, 0.0)
