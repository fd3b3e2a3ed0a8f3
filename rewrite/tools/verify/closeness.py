"""Whether a rewritten program's results are those of the original, under a rule's `@numerics`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rewrite.closeness import magnitude, near, same
from rewrite.tools.generate.programs import Example, type_text
from rewrite.values import tensors_in

_SLACK = 8
_NOISY_RUNS = 6
# A constant typed with ten digits is as good as exact.
_MIN_EPSILON = 2.0**-32


@dataclass(frozen=True)
class Difference:
    """How a result is wrong, and how much of an error rounding would have explained."""

    text: str
    tolerance: float = 0.0


class Reference:
    """The original's results, and how far rounding alone could move them."""

    def __init__(self, program: Example, tensors: Sequence[Tensor], results: list[Tensor]) -> None:
        self.program, self.tensors, self.results = program, tensors, results
        held = tensors_in([value.meta["val"] for value in (*program.inputs, *program.calls)])
        floats = [torch.finfo(t.dtype) for t in held if t.is_floating_point() or t.is_complex()]
        self.epsilon = max([_MIN_EPSILON, *(info.eps for info in floats)])
        self.tiny = max([0.0, *(info.tiny for info in floats)])

    def difference(self, at: int, got: Tensor, numerics: str) -> Difference | None:
        want = self.results[at]
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return Difference(f"is {type_text(got)}, and should be {type_text(want)}")
        got, want = comparable(got), comparable(want)
        agrees = same(got, want)
        tolerance = 0.0
        if numerics == "exact" and want.is_floating_point():
            agrees &= (got.signbit() == want.signbit()) | want.isnan()
        elif numerics == "rounding" and (want.is_floating_point() or want.is_complex()):
            # Summing in another order can turn an infinity into NaN, or the reverse.
            agrees |= (got.isnan() & want.isinf()) | (got.isinf() & want.isnan())
            tolerance = self.epsilon * _largest(want) + self.tiny
            agrees |= near(_wide(got), _wide(want), tolerance)
            if not agrees.all():
                tolerance = _SLACK * (tolerance + self._spread[at])
                agrees |= near(_wide(got), _wide(want), tolerance)
                agrees |= near(_wide(got), _wide(self._precise[at]), tolerance) & got.isfinite()
        if agrees.all():
            return None
        place = tuple((~agrees).nonzero()[0].tolist())
        text = f"is {got[place].item()} at {list(place)}, and should be {want[place].item()}"
        allowed = f"; rounding explains {tolerance:.2g}" if tolerance else ""
        count = f"{int((~agrees).sum())} of {agrees.numel()} elements differ"
        return Difference(f"{text} ({count}{allowed})", tolerance)

    @cached_property
    def _precise(self) -> list[Tensor]:
        return self._run(_wide)

    @cached_property
    def _spread(self) -> list[float]:
        """How far the results move when each operand of each call is off by one rounding."""
        generator = torch.Generator().manual_seed(0)

        def noisy(leaf: Any) -> Any:
            leaf = _wide(leaf)
            if not (isinstance(leaf, Tensor) and leaf.is_floating_point()):
                return leaf
            noise = torch.rand(leaf.shape, generator=generator, dtype=leaf.dtype) * 2 - 1
            return leaf * (1 + self.epsilon * noise)

        runs = [self.results, *(self._run(noisy) for _ in range(_NOISY_RUNS))]
        return [
            max(_largest(_wide(run[at]) - _wide(precise)) for run in runs)
            for at, precise in enumerate(self._precise)
        ]

    def _run(self, adjust: Callable[[Any], Any]) -> list[Tensor]:
        try:
            return self.program.run([tensor.clone() for tensor in self.tensors], adjust)
        except (RuntimeError, TypeError, ValueError, AssertionError):  # no float64 kernel
            return self.results


def comparable(tensor: Tensor) -> Tensor:
    """PyTorch has few operators for float8."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def are_finite(tensors: Iterable[Tensor]) -> bool:
    return all(comparable(tensor).isfinite().all() for tensor in tensors)


def _wide(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and leaf.is_floating_point():
        return leaf.double()
    return torch.float64 if isinstance(leaf, torch.dtype) and leaf.is_floating_point else leaf


def _largest(tensor: Tensor) -> float:
    return float(magnitude(tensor).max()) if tensor.numel() else 0.0
