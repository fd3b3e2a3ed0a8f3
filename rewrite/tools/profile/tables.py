"""The time of a model's calls, added up by kind, by module and by operator."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from rewrite.compat.tracers.records import GraphBreak, Trace
from rewrite.engine.report import Place, Report
from rewrite.tools.profile import chart

LEAST_SHARE = 0.02
"""Of the time before or after. A row with less is not printed."""


class Sample(NamedTuple):
    """One call of an operator. It has an `origin` if it is a step of a rewritten graph."""

    module: str
    operator: str
    seconds: float
    origin: Any = None

    @property
    def is_fused(self) -> bool:
        return self.operator.startswith("fused.")


@dataclass
class Row:
    """Seconds, and the calls of operators. `fused` is a part of `after`."""

    before: float = 0.0
    after: float = 0.0
    fused: float = 0.0
    calls_before: int = 0
    calls_after: int = 0


def rows(
    before: Iterable[Sample], after: Iterable[Sample], names: Callable[[Sample], Iterable[str]]
) -> dict[str, Row]:
    """Each sample counts towards all the rows that `names` gives for it."""
    found = defaultdict[str, Row](Row)
    for sample in before:
        for row in map(found.__getitem__, names(sample)):
            row.before += sample.seconds
            row.calls_before += 1
    for sample in after:
        for row in map(found.__getitem__, names(sample)):
            row.after += sample.seconds
            row.fused += sample.seconds * sample.is_fused
            row.calls_after += 1
    return dict(found)


class Leftover(NamedTuple):
    """The calls of one operator at one place that are not fused, and the nearest rule, if any."""

    operator: str
    place: Place
    seconds: float
    rule: str
    reason: str


@dataclass(frozen=True, repr=False)
class Profile:
    """Where the time of one call goes, before and after `accelerate`. Print it."""

    model: str
    before: float
    after: float
    kinds: dict[str, Row]
    modules: dict[str, Row]
    operators: dict[str, Row]
    breaks: Sequence[GraphBreak]
    traces: Sequence[Trace]
    costliest: Leftover | None
    report: Report

    def svg(self) -> str:
        """The same as a bar chart."""
        return chart.svg(self._heading(), self._tables(), [*map(chart.plain, self._notes())])

    def __repr__(self) -> str:
        numbers = "before ms", "after ms", "fused ms", "calls before", "after"
        columns = [Column(title, justify="right", no_wrap=True) for title in numbers]
        table = Table(Column(overflow="fold"), *columns, box=None, pad_edge=False)
        for title, shown in self._tables().items():
            table.add_row(f"\n{title}" if table.rows else title)
            for name, row in shown.items():
                times = [
                    f"{1e3 * t:,.2f}" if t else "-" for t in (row.before, row.after, row.fused)
                ]
                calls = [f"{n:,}" if n else "-" for n in (row.calls_before, row.calls_after)]
                table.add_row(Text(f"  {chart.plain(name)}"), *times, *calls)
        text = io.StringIO()
        Console(file=text, width=120, color_system=None, force_jupyter=False).print(table)
        lines = self._heading(), "", *text.getvalue().splitlines(), *self._notes()
        return "\n".join(chart.plain(line).rstrip() for line in lines)

    def _heading(self) -> str:
        times = f"{1e3 * self.before:,.2f} ms before, {1e3 * self.after:,.2f} ms after"
        return f"{self.model}: {times}, {self.before / self.after:.2f}x"

    def _tables(self) -> dict[str, dict[str, Row]]:
        def large(table: dict[str, Row]) -> dict[str, Row]:
            return {
                name: row
                for name, row in table.items()
                if max(row.before / self.before, row.after / self.after) >= LEAST_SHARE
            }

        tables = self.kinds, large(self.modules), large(self.operators)
        titled = zip(("by kind", "by module", "by operator"), tables, strict=True)
        return {title: table for title, table in titled if table}

    def _notes(self) -> Iterator[str]:
        yield from ("", f"graph breaks: {len(self.breaks)}")
        yield from (f"  {source}: {reason}" for source, reason in self.breaks)
        yield f"traces: {len(self.traces)}"
        yield from (f"  {source}, {s:.1f} s: {reason}" for source, reason, s in self.traces)
        if left := self.costliest:
            time = (
                f"{1e3 * left.seconds:,.2f} ms, {left.seconds / self.after:.0%} of the time after"
            )
            yield f"costliest call that is not fused: {left.operator}, {time}"
            yield from [f"  in {left.place.in_model}"] * (left.place != Place("", ""))
            yield (
                f"  nearest rule `{left.rule}`: {left.reason}" if left.rule else f"  {left.reason}"
            )
