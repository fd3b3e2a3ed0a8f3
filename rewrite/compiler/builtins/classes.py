"""The value of a variable that stands for operators, and what a rule can ask of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rewrite.compat.operators import OpOverload, short_name
from rewrite.compiler.builtins.record import Graph, Mode, define
from rewrite.compiler.terms import Kind
from rewrite.ops import schemas, traits
from rewrite.values import Value, leaves, mapped

FUNCTION = (Kind.FUNCTION,)


@dataclass(frozen=True)
class Operand:
    """A tensor inside a `Function`. The operands are numbered first, and then the calls."""

    at: int


Step = tuple[Any, Mapping[str, Any]]


@dataclass(frozen=True)
class Function:
    """Calls with all their arguments but the tensors. The last gives the result."""

    arity: int
    steps: tuple[Step, ...] = field(compare=False)
    text: str

    @staticmethod
    def of(arity: int, steps: Sequence[Step]) -> Function:
        return Function(arity, tuple(steps), repr(steps))

    @property
    def names(self) -> list[str]:
        return [short_name(op) for op, _ in self.steps]

    def __str__(self) -> str:
        return " ".join(self.names)


@define("call", needs_graph=True)
def call(graph: Graph, function: Function, operands: list[Any]) -> Any:
    if len(operands) != function.arity:
        raise ValueError(f"`{function}` takes {function.arity} tensors, not {len(operands)}")
    values = list(operands)
    for op, args in function.steps:
        given = mapped(args, lambda arg: values[arg.at] if isinstance(arg, Operand) else arg)
        positional, named = schemas.as_written(op, given)
        values.append(graph.call(op, *positional, **named))
    return values[-1]


@define("users/1", (Kind.TENSOR,), Kind.LIST, only_in=Mode.TEST, needs_graph=True, reads_graph=True)
def _users(graph: Graph, value: Value) -> list[Function]:
    """An operator for each call that reads a value. That of the graph's result is `output`."""
    targets = (user.target for user in graph.users(value))
    normal = (schemas.normal_operator(op) if isinstance(op, OpOverload) else op for op in targets)
    return [Function.of(0, [(op, {})]) for op in normal]


@define(".constants", FUNCTION, Kind.LIST)
def _constants(function: Function) -> list[Any]:
    """The arguments that are neither tensors nor defaults."""
    written = (schemas.as_written(op, args) for op, args in function.steps if args)
    return [leaf for leaf in leaves(list(written)) if not isinstance(leaf, Operand)]


@define(".is_pointwise", FUNCTION, Kind.FLAG)
def _is_pointwise(function: Function) -> bool:
    return all(isinstance(op, OpOverload) and traits.is_elementwise(op) for op, _ in function.steps)


define(".name", FUNCTION, Kind.STRING)(lambda function: function.names[-1])
define(".names", FUNCTION, Kind.LIST)(lambda function: function.names)
