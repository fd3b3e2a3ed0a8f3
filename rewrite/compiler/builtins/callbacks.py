"""The caller's own functions, which a condition reaches through a `param` of type `Function`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from rewrite.compat.fakes import is_symbolic
from rewrite.compiler.builtins.classes import Function
from rewrite.compiler.builtins.operators import UNKNOWN
from rewrite.compiler.builtins.record import Graph, define
from rewrite.diagnostics import RuleError, Span, fault
from rewrite.ops.schemas import Axis
from rewrite.values import Declined, Value, call_key, described, leaves, mapped

_RESULTS = (bool, int, float, str, torch.dtype)


@dataclass(frozen=True, eq=False)
class Callback:
    """`body` is None if the caller has given none, as under `lint`."""

    name: str
    span: Span
    body: Callable[..., Any] | None

    def __repr__(self) -> str:  # part of a rule's canonical text
        return f"<function {id(self.body) if self.body is not None else self.name}>"

    def fault(self, what: str, hint: str = "") -> RuleError:
        return fault("bad-param", f"the function `{self.name}` {what}", self.span, hint)


@define("ask", needs_graph=True, takes_none=True, reads_graph=True)
def _ask(graph: Graph, callback: Callback, *args: Any) -> Any:
    """Backtracking asks again and again, and a timing would not give the same answer twice."""
    if callback.body is None:
        raise Declined("condition", f"the function `{callback.name}` is not given")
    if (key := (callback, call_key(args))) not in graph.memo:
        given = mapped(args, lambda arg: _argument(graph, callback, arg))
        try:
            answer = callback.body(*given)
        except Exception as error:
            raise callback.fault(f"raised {described(error)}") from error
        graph.memo[key] = _result(callback, answer)
    return graph.memo[key]


def _argument(graph: Graph, callback: Callback, value: Any) -> Any:
    held = graph.tensor(value, f"`{callback.name}`") if isinstance(value, Value) else value
    if is_symbolic(held) or held is UNKNOWN:
        raise Declined("size", f"an argument of `{callback.name}` depends on a dynamic size")
    if not isinstance(value, Value):
        return {Axis: int, Function: str}.get(type(value), lambda same: same)(value)
    # Through `read`, so that a change to a frozen weight has the function asked again.
    if (constant := graph.read(value)) is not None:
        return constant
    return torch.empty_strided(held.shape, held.stride(), dtype=held.dtype, device="meta")


def _result(callback: Callback, answer: Any) -> Any:
    is_scalar = isinstance(answer, torch.Tensor) and not (answer.dim() or answer.is_meta)
    if is_scalar or isinstance(answer, numpy.generic):
        answer = answer.item()
    if isinstance(answer, dict) or not all(isinstance(leaf, _RESULTS) for leaf in leaves(answer)):
        hint = "return a flag, a number, a string, a dtype or a list of those"
        raise callback.fault(f"returned {type(answer).__name__}", hint)
    return list(answer) if isinstance(answer, tuple) else answer
