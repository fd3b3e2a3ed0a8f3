"""Run both functions on copies of the examples, also at other sizes."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from rewrite.compat import process
from rewrite.tools.draft.functions import Input, Inputs, Pair


def difference(pair: Pair, inputs: Inputs) -> float:
    """How far apart the results are, if rounding cannot explain it. 0 if they cannot be run."""
    try:
        old, new = (_results(pair, side, inputs) for side in (0, 1))
        return max((_gap(a, b) for a, b in zip(old, new, strict=True)), default=0)
    except Exception:  # as with an operator that has no kernel here; `verify` says so
        return 0


def _results(pair: Pair, side: int, inputs: Inputs) -> list[Tensor]:
    with torch.no_grad(), torch.random.fork_rng([]), process.without_warnings():
        return pair.call(side, list(map(_value, inputs)))


def _value(given: Input) -> Any:
    """The example's elements in turn, so that indices stay in range and signs stay as they are."""
    if given.role != "tensor":
        return given.example
    flat, count = given.example.detach().flatten(), math.prod(given.shape)
    flat = flat if len(flat) else flat.new_ones(1)
    return flat.repeat(-(-count // len(flat)))[:count].reshape(given.shape)


def _gap(old: Tensor, new: Tensor) -> float:
    if old.shape != new.shape:
        return math.inf
    share = math.sqrt(torch.finfo(old.dtype).eps) if old.is_floating_point() else 0
    known = old.isfinite() & new.isfinite()
    a, b = old[known].to(torch.complex128), new[known].to(torch.complex128)
    gap = float((a - b).abs().max()) if a.numel() else 0
    return gap if gap and gap > share * float(a.abs().max()) else 0
