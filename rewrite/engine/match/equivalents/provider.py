"""One other way to read a value, and the means to build it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from rewrite.compat.operators import OpOverload
from rewrite.compiler.terms import post_order
from rewrite.engine.graph.builder import Builder
from rewrite.ops import schemas
from rewrite.values import Built, Value, values_in

_VIRTUAL = "imagined"


@dataclass
class Reading:
    """`value` stands for the calls that it `covers`."""

    builder: Builder
    covers: list[Value] = field(default_factory=list)
    value: Any = None

    def call(self, op: OpOverload, args: dict[str, Any]) -> Built:
        positional, named = schemas.as_written(op, args)
        return virtual(self.builder.built(op, tuple(positional), dict(named), is_virtual=True))


def virtual(value: Any) -> Any:
    """Mark a computation as part of a reading. A pattern may match it, but no rule may keep it."""
    if isinstance(value, Built):
        value.meta[_VIRTUAL] = True
    return value


def needs_virtual(values: Any) -> bool:
    def built_parts(value: Value) -> list[Value]:
        return value.all_input_nodes if isinstance(value, Built) else []

    parts = post_order(values_in(values), built_parts)
    return any(isinstance(part, Built) and _VIRTUAL in part.meta for part in parts)
