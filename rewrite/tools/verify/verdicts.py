"""What verification found."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from rewrite.diagnostics import Span, printable


@dataclass
class Tried:
    """What one tensor variable has held, over all the examples that were compared."""

    dtypes: set[str] = field(default_factory=set)
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    low: float = math.inf
    high: float = -math.inf
    has_non_finite: bool = False

    def add(self, tensor: Tensor) -> None:
        self.dtypes.add(str(tensor.dtype).removeprefix("torch."))
        self.shapes.add(tuple(tensor.shape))
        values = (tensor.real if tensor.is_complex() else tensor).double()
        finite = values[values.isfinite()]
        self.has_non_finite |= len(finite) < values.numel()
        if len(finite):
            low, high = map(float, finite.aminmax())
            self.low, self.high = min(self.low, low), max(self.high, high)

    def __str__(self) -> str:
        ranks = sorted(set(map(len, self.shapes)))
        if len(ranks) == 1:
            shapes = f"shape [{', '.join(map(_extent, zip(*self.shapes, strict=True)))}]"
        else:
            shapes = f"ranks {_extent(ranks)}, sizes {_extent(sum(self.shapes, ()))}"
        values = [f"{self.low:.3g} to {self.high:.3g}"] * (self.low <= self.high)
        values += ["non-finite"] * self.has_non_finite
        return (
            f"{', '.join(sorted(self.dtypes))}; {shapes}; values {' and '.join(values) or 'none'}"
        )


def _extent(numbers: Sequence[int]) -> str:
    return " to ".join(map(str, dict.fromkeys([min(numbers), max(numbers)])))


@dataclass(frozen=True)
class Verdict:
    """One rule's result. `examples` counts only the programs that gave numbers to compare."""

    rule: str
    span: Span
    status: str
    reason: str = ""
    script: str = ""
    numerics: str = ""
    tolerance: tuple[float, float] | None = None
    examples: int = 0
    empty: int = 0
    all_nan: int = 0
    skipped: int = 0
    crashes: int = 0
    covered: tuple[str, ...] = ()
    uncovered: tuple[str, ...] = ()
    tried: Mapping[str, Tried] = field(default_factory=dict, hash=False)
    exhaustive: tuple[str, ...] = ()

    def __str__(self) -> str:
        return printable("\n".join(self._lines()))

    def _lines(self) -> Iterator[str]:
        if self.status != "tested":
            yield f"{self.rule} ({self.span}): {self.status}"
            yield f"  {self.reason}"
            if self.script:
                yield "  This script shows it:\n"
                yield textwrap.indent(self.script, "    ")
            return
        apart = {"empty": self.empty, "all NaN": self.all_nan, "skipped": self.skipped}
        others = ", ".join(f"{count} {what}" for what, count in apart.items() if count)
        how = f"as {self.numerics}"
        if self.tolerance:
            how = "within rtol={:g}, atol={:g}".format(*self.tolerance)
        text = f"{self.rule}: tested {how} on {self.examples} examples"
        text += f" (besides {others})" if others else ""
        total = len(self.covered) + len(self.uncovered)
        yield text + (f", {len(self.covered)} of {total} cases" if total else "")
        yield from (f"  tried {name}: {tried}" for name, tried in self.tried.items())
        yield from (f"  every value of {inputs}" for inputs in self.exhaustive)
        yield from (f"  not covered: {case}" for case in self.uncovered)
        if self.crashes:
            yield f"  left out: {self.crashes} on which the match itself kills the process"


@dataclass(frozen=True)
class Verification:
    """The verdict on each rule of a set. Print it."""

    verdicts: tuple[Verdict, ...]

    @property
    def failures(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.status != "tested"]

    def __str__(self) -> str:
        return "\n".join(map(str, self.verdicts))


class VerificationError(AssertionError):
    """A rule is wrong, or could not be tested. `verification` has every rule's verdict."""

    def __init__(self, verification: Verification) -> None:
        super().__init__(verification)
        self.verification = verification

    def __str__(self) -> str:
        return "\n".join(map(str, self.verification.failures))
