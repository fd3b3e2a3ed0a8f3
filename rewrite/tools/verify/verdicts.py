"""What verification found."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from rewrite.diagnostics import Span, printable


@dataclass(frozen=True)
class Verdict:
    """One rule's result. `examples` counts only those that gave numbers to compare."""

    rule: str
    span: Span
    numerics: str
    examples: int
    empty: int
    all_nan: int
    skipped: int
    covered: tuple[str, ...]
    uncovered: tuple[str, ...]
    reason: str = ""
    script: str = ""

    @property
    def status(self) -> str:
        return "failed" if self.script else "tested" if self.examples else "untested"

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
        text = f"{self.rule}: tested as {self.numerics} on {self.examples} examples"
        text += f" (besides {others})" if others else ""
        total = len(self.covered) + len(self.uncovered)
        yield text + (f", {len(self.covered)} of {total} cases" if total else "")
        yield from (f"  not covered: {case}" for case in self.uncovered)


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
