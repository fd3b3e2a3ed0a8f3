"""One call of a graph as an expression of the rule language."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from rewrite.compat import functional
from rewrite.compat.fakes import SYMBOLIC
from rewrite.compat.operators import OpOverload, short_name
from rewrite.compiler.builtins.record import BUILTINS
from rewrite.compiler.terms import post_order
from rewrite.dsl import syntax
from rewrite.dsl.syntax import Expression
from rewrite.engine.graph.facts import GraphFacts
from rewrite.ops import effects, schemas, traits
from rewrite.ops.schemas import Parameter
from rewrite.ops.views import permutation
from rewrite.tools.printer import expressions
from rewrite.tools.printer.expressions import NOWHERE, Numbers, Unspellable
from rewrite.values import title

VARIABLES = "rule_variables"
"""In a node's `meta`: the variable for an argument, by its name and its place in a list."""

_SIGNS = {
    f"aten.{builtin.on_tensors}": sign
    for sign, builtin in BUILTINS.items()
    if builtin.on_tensors and not sign.isalpha() and builtin.takes is None
}
_AS_OTHER = ("aten.view_as", "aten.reshape_as", "aten.expand_as")


def operator_and_arguments(node: Node) -> tuple[OpOverload, dict[str, Any]]:
    """A call as it is written, with every argument named."""
    op: Any = node.target
    if inner := effects.functionalized(node):
        if (given := functional.unwrapped(inner, node.kwargs)) is None:
            raise Unspellable(f"`{title(node)}`, which writes to a list or to a part of a tensor")
        return inner, schemas.by_name(inner, (), given)
    if not isinstance(op, OpOverload):
        raise Unspellable(f"`{title(node)}`, which is not an operator")
    if any(p.written and p.keyword_only for p in schemas.parameters(op)):
        raise Unspellable(f"`{title(node)}` with `out=`")
    return op, schemas.by_name(op, node.args, node.kwargs)


def namespace_of(op: OpOverload) -> str:
    return "fused" if op.namespace == "rewrite" else op.namespace


@dataclass(frozen=True)
class Style:
    """What differs between the texts that are written from one graph."""

    numbers: Numbers
    is_match: bool
    is_general: bool = False  # for other sizes, dtypes and devices too
    device: Expression | None = None  # what to write in the place of any device


class CallWriter:
    """Writes one call. `tensor` gives the expression for a node that is an argument."""

    def __init__(
        self, node: Node, facts: GraphFacts, style: Style, tensor: Callable[[Node], Expression]
    ) -> None:
        self._node, self._facts, self._style, self._tensor = node, facts, style, tensor
        self._op, self._args = operator_and_arguments(node)
        self._normal, self._result = facts.calls.of(node), facts.fakes.tensor(node)
        self._variables = node.meta.get(VARIABLES, {})

    def expression(self, is_statement: bool) -> Expression:
        if not is_statement:
            self._op, self._args = schemas.respell(self._op, self._args)
        params = schemas.parameters(self._op)
        if self._style.numbers.batch and self._normal:  # with any rank, axes count from the end
            self._args |= {p.name: self._normal.args[p.name] for p in params if p.is_axis}
        args = self._args = {key: self._resolved(x, key) for key, x in self._args.items()}
        shown = {p.name: args[p.name] for p in params if not _is_left_out(p, args[p.name])}
        if special := self._special(list(shown.values())):
            return special

        def is_positional(p: Parameter) -> bool:
            """As far as Python code would give it so."""
            return not p.keyword_only and (p.required or (p.name in shown and "Tensor" in p.type))

        keywords = {key: self._written(value) for key, value in shown.items()}
        positional = [keywords.pop(p.name) for p in itertools.takewhile(is_positional, params)]
        return expressions.call(_callee(self._op), *positional, **keywords)

    def _special(self, shown: list[Any]) -> Expression | None:
        """The calls that have a sign, a method or a subscript."""
        name, written, style = schemas.name_of(self._op), self._written, self._style
        if name in _SIGNS and len(shown) == 2:
            return expressions.binary(written(shown[0]), _SIGNS[name], written(shown[1]))
        if name == "aten.neg":
            return expressions.negative(written(shown[0]))
        # These signs match every spelling, so a draft fires on other forms of a graph too.
        if name in ("aten.mm", "aten.bmm") and style.is_general and style.is_match:
            return expressions.binary(written(shown[0]), "@", written(shown[1]))
        if name == "aten.mT" or (style.is_general and self._swaps_the_last_axes()):
            return expressions.attribute(written(shown[0]), "mT")
        if name in ("aten.slice", "aten.select") and isinstance(self._args["dim"], int):
            return self._subscript(name)
        if self._result is None:
            return None
        method = "expand" if name in traits.EXPANDS else "reshape"
        if name in _AS_OTHER:
            return self._method(method, self._result.shape)
        if name in (*traits.PLAIN_RESHAPES, "aten.expand") and isinstance(shown[1], list):
            return self._method(method, shown[1])
        if name in traits.CASTS and self._only_casts():
            return self._method("to", [self._args.get("dtype") or self._result.dtype])
        return None

    def _method(self, name: str, items: Sequence[Any]) -> Expression:
        callee = expressions.attribute(self._written(next(iter(self._args.values()))), name)
        return expressions.call(callee, *self._items(items) or [expressions.listed([])])

    def _subscript(self, name: str) -> Expression:
        args, written = self._args, self._written
        whole, axis = syntax.Slice(NOWHERE, None, None), int(args["dim"])
        if name == "aten.select":
            index = written(args["index"])
        else:
            open_ends = {"start": 0, "end": sys.maxsize, "step": 1}
            start, stop, step = (
                None if repr(args[key]) in ("None", repr(end)) else written(args[key])
                for key, end in open_ends.items()
            )
            index = syntax.Slice(NOWHERE, start, stop, step)
        before = [whole] * axis if axis >= 0 else [syntax.Dots(NOWHERE)]
        return expressions.indexed(written(args["self"]), *before, index, *[whole] * (-1 - axis))

    def _only_casts(self) -> bool:
        keeps_layout = self._args.get("memory_format") in (None, torch.preserve_format)
        is_plain = self._style.is_match or (keeps_layout and not self._args.get("copy"))
        return bool(self._normal and self._normal.view and is_plain)

    def _swaps_the_last_axes(self) -> bool:
        call = self._normal
        if call is None or self._result is None or call.name not in traits.PERMUTES:
            return False
        rank = self._result.dim()
        swapped = [*range(rank - 2), rank - 1, rank - 2]
        return not self._variables and permutation(call.name, call.args, rank) == swapped

    def _resolved(self, value: Any, key: str, at: int | None = None) -> Any:
        """An argument with the rule's variables in it, and with a size for a node that has one."""
        if isinstance(value, list | tuple):
            return [self._resolved(item, key, at) for at, item in enumerate(value)]
        if (key, at) in self._variables:
            return expressions.name(self._variables[key, at])
        held = self._facts.fakes.of(value) if isinstance(value, Node) else None
        return held if isinstance(held, (*SYMBOLIC, int, float)) else value

    def _items(self, items: Sequence[Any]) -> list[Expression]:
        return list(map(self._written, self._style.numbers.starred(items)))

    def _written(self, value: Any) -> Expression:
        if isinstance(value, list):
            return expressions.listed(self._items(value))
        if isinstance(value, torch.device) and self._style.device:
            return self._style.device
        return self._operand(value) if isinstance(value, Node) else self._style.numbers.one(value)

    def _operand(self, operand: Node) -> Expression:
        """A match reads a constant tensor of rank 0 as a number, however it was made."""
        value = literal(operand, self._facts) if self._style.is_general else None
        if value is None:
            return self._tensor(operand)
        is_read = self._style.is_match and traits.is_elementwise(self._op)
        if is_read or schemas.name_of(self._op) in traits.TAKES_NUMBERS:
            return self._written(value)
        dtype = expressions.constant(self._facts.fakes.of(operand).dtype)
        return expressions.call("scalar_tensor", self._written(value), dtype=dtype)


def literal(node: Node, facts: GraphFacts) -> Any:
    """The number in a tensor of rank 0 that is computed from `torch.tensor(...)`, or else None."""
    number = facts.constants.number(node)
    sources = post_order([node], lambda value: value.all_input_nodes)
    return number if number is not node and any(n.op == "get_attr" for n in sources) else None


def _is_left_out(p: Parameter, value: Any) -> bool:
    usual = schemas.plain_form(p, p.default)
    return not p.required and repr(schemas.plain_form(p, value)) == repr(usual)


def _callee(op: OpOverload) -> Expression:
    name = short_name(op)
    is_taken = name in BUILTINS and not BUILTINS[name].on_tensors
    if op.namespace == "aten" and not is_taken:
        return expressions.name(name)
    return expressions.attribute(expressions.name(namespace_of(op)), name)
