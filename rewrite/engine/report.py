"""What a run did, and what it declined to do."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace

from torch.fx import Node

from rewrite.runtime.program import Program

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_IN_FRONT_END = f"{os.sep}rewrite{os.sep}frontends{os.sep}"
_IN_TORCH = f"{os.sep}torch{os.sep}"


def modules_of(node: Node) -> dict[str, str]:
    """The paths of the modules that a call was made in, outermost first. Each visit has a key."""
    stack = node.meta.get("nn_module_stack") or {}
    return {key: re.sub(r"^[LG]\['\w+'\]\.?", "", str(entry[0])) for key, entry in stack.items()}


def frames_of(node: Node, own: bool = False) -> list[tuple[str, int]]:
    """The files and lines that led to a call. With `own`, not PyTorch's, if there are others."""
    found = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [(file, int(n)) for file, n in found if _IN_FRONT_END not in file]
    return [frame for frame in frames if own and _IN_TORCH not in frame[0]] or frames


@dataclass(frozen=True)
class Place:
    """Where in the user's model a node comes from. Either part may be empty."""

    module: str
    source: str
    node: str = ""
    """For a rewrite, the call in the graph that it replaced. One line may make many calls."""

    @staticmethod
    def of(node: Node, is_exact: bool = False) -> Place:
        modules, frames = ["", *modules_of(node).values()], frames_of(node, own=True)
        source = f"{os.path.basename(frames[-1][0])}:{frames[-1][1]}" if frames else ""
        return Place(modules[-1], source, node.name if is_exact else "")

    def __str__(self) -> str:
        return f"{self.in_model}, node {self.node}" if self.node else self.in_model

    @property
    def in_model(self) -> str:
        if self.module and self.source:
            return f"{self.module} ({self.source})"
        return self.module or self.source or "the graph"


@dataclass(frozen=True)
class Rewrite:
    """A rule fired. `waivers` are those that it needed here, each with the rule's reason."""

    rule: str
    place: Place
    waivers: tuple[tuple[str, str], ...] = ()
    number: int = 0
    """It counts a graph's rewrites from 1, in the order in which they were made."""

    def __str__(self) -> str:
        return f"rewrite {self.number}: `{self.rule}` at {self.place}"


@dataclass(frozen=True)
class Refusal:
    """A rule matched, and a condition or a check declined it."""

    rule: str
    place: Place
    check: str
    reason: str
    condition: str = field(default="", repr=False, compare=False)


@dataclass(frozen=True)
class Check:
    """How one graph's first-use check went: why it was `skipped`, and what it has `left_out`."""

    skipped: str = ""
    left_out: tuple[str, ...] = ()

    def __str__(self) -> str:
        done = f"not checked: {self.skipped}" if self.skipped else "checked on its first input"
        return "; left out: ".join([done, *self.left_out])


@dataclass(frozen=True)
class Report:
    """Each rewrite that was made, each that was declined, and how many constants were folded.

    Print it for a table, or read `counts`. Reports add up with `+`.
    """

    applied: tuple[Rewrite, ...] = ()
    declined: tuple[Refusal, ...] = ()
    folded: int = 0
    checks: tuple[Check, ...] = field(default=(), compare=False)
    paths: tuple[str, ...] = field(default=(), compare=False)
    """How each graph runs."""
    programs: tuple[Program, ...] = field(default=(), compare=False)
    """What the graphs were lowered to. Print one to see its steps."""

    def of(self, program: Program, how: str = "") -> Report:
        """For a graph that runs as this program."""
        return replace(
            self, paths=(f"runs as {program!r}" + f", {how}" * bool(how),), programs=(program,)
        )

    def inside(self, part: str, earlier: int = 0) -> Report:
        """For a part of a graph, which has named its nodes and maybe counted for itself."""

        def moved(done: Rewrite) -> Rewrite:
            place = replace(done.place, node=f"{part}.{done.place.node}")
            return replace(done, place=place, number=done.number + earlier)

        return replace(self, applied=tuple(map(moved, self.applied)))

    @property
    def checked(self) -> bool:
        """Whether each graph was compared with the traced one on real inputs."""
        return bool(self.checks) and not any(check.skipped for check in self.checks)

    @property
    def counts(self) -> dict[str, int]:
        """How often each rule fired. A rule that never did counts as 0."""
        return _Counts(Counter(rewrite.rule for rewrite in self.applied))

    def __add__(self, other: Report) -> Report:
        return Report(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        counts = self.counts
        width = max(map(len, ["rule", *counts]))
        yield f"{'rule':<{width}}  rewrites  first at" if counts else "no rule fired"
        for rule, count in counts.items():
            first = next(rewrite.place for rewrite in self.applied if rewrite.rule == rule)
            yield f"{rule:<{width}}  {count:>8}  {first.in_model}"
        if self.folded:
            yield f"constants folded: {self.folded}"
        for check, count in Counter(self.checks).items():
            yield f"{count} of {len(self.checks)} graphs {check}" if self.checks[1:] else str(check)
        for path, count in Counter(self.paths).items():
            yield f"{count} x {path}" if count > 1 else path
        waived = Counter((r.rule, *waiver) for r in self.applied for waiver in r.waivers)
        if waived:
            yield "\nwaived"
        for (rule, kind, reason), count in waived.items():
            yield f"  {rule}, {count} of {counts[rule]} rewrites, {kind}: {reason}"
        groups: dict[tuple[str, str], list[Place]] = {}
        for refusal in self.declined:
            groups.setdefault((refusal.rule, refusal.reason), []).append(refusal.place)
        if groups:
            yield "\ndeclined"
        for (rule, reason), places in groups.items():
            more = f" and {len(places) - 1} more" if len(places) > 1 else ""
            yield f"  {rule} at {places[0]}{more}: {reason}"


class _Counts(dict[str, int]):
    def __missing__(self, rule: str) -> int:
        return 0
