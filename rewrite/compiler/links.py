"""What each name in a file refers to, as the compiler has resolved it. An editor follows these."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from rewrite.compat.operators import OpOverloadPacket
from rewrite.diagnostics import Span

Target = Span | OpOverloadPacket
"""A span is where a variable, a step, a pattern, a `param` or a rule is first named."""


class Link(NamedTuple):
    span: Span
    target: Target
    is_written: bool
    """If not, the span is that of an expression such as `a + b`, which calls the target unnamed."""


@dataclass
class Links:
    """A definition links to itself. An expression with a fault has only some of its links."""

    found: list[Link] = field(default_factory=list)
    settings: dict[str, Span] = field(default_factory=dict)

    def add(self, span: Span, target: Target | None, is_written: bool = True) -> None:
        if target is not None:
            self.found.append(Link(span, target, is_written))
