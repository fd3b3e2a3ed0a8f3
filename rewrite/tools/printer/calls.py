"""One call of a graph as an expression of the rule language."""

from __future__ import annotations

import sys
from collections.abc import Callable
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
from rewrite.ops.schemas import Axis, Parameter
from rewrite.ops.views import permutation
from rewrite.tools.printer import expressions
from rewrite.tools.printer.expressions import NOWHERE, Numbers, Unspellable
from rewrite.values import mapped, title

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
    axes_from_the_end: bool = False
    device: Expression | None = None  # what a replacement writes for the device of the inputs


class CallWriter:
    """Writes one call. `tensor` gives the expression for a node that is an argument."""

    def __init__(
        self, node: Node, facts: GraphFacts, style: Style, tensor: Callable[[Node], Expression]
    ) -> None:
        self._node, self._facts, self._style, self._tensor = node, facts, style, tensor
        self._op, self._args = operator_and_arguments(node)
        self._variables = node.meta.get(VARIABLES, {})

    def expression(self, is_statement: bool) -> Expression:
        if not is_statement:
            self._op, self._args = schemas.respell(self._op, self._args)
        self._args = mapped(self._args, self._size_or_value)
        params = schemas.parameters(self._op)
        if self._style.axes_from_the_end and (normal := self._facts.calls.of(self._node)):
            self._args |= {p.name: normal.args[p.name] for p in params if p.is_axis}
        named = {key for key, _ in self._variables}
        shown = {
            p.name: p for p in params if p.name in named or not _is_left_out(p, self._args[p.name])
        }
        if special := self._special(shown):
            return special
        count = 0
        for p in params:  # by position as far as Python code would give them so
            is_operand = p.name in shown and "Tensor" in p.type
            count += count == params.index(p) and not p.keyword_only and (p.required or is_operand)
        keywords = {p.name: self._written(p) for p in params[count:] if p.name in shown}
        return expressions.call(_callee(self._op), *map(self._written, params[:count]), **keywords)

    def _special(self, shown: dict[str, Parameter]) -> Expression | None:
        """The calls that have a sign, a method or a subscript."""
        name, params, written = schemas.name_of(self._op), list(shown.values()), self._written
        if name in _SIGNS and len(params) == 2 and all(p.required for p in params):
            return expressions.binary(written(params[0]), _SIGNS[name], written(params[1]))
        if name == "aten.neg":
            return expressions.negative(written(params[0]))
        # These signs match every spelling, so a draft fires on other forms of a graph too.
        if name in ("aten.mm", "aten.bmm") and self._style.is_general and self._style.is_match:
            return expressions.binary(written(params[0]), "@", written(params[1]))
        if name == "aten.mT" or (self._style.is_general and self._swaps_the_last_axes()):
            return expressions.attribute(written(params[0]), "mT")
        if name in ("aten.slice", "aten.select") and ("dim", None) not in self._variables:
            return self._subscript(name, shown)
        result = self._facts.fakes.tensor(self._node)
        if result is None or not params:
            return None
        method = "expand" if name in traits.EXPANDS else "reshape"
        argument: Expression
        if name in _AS_OTHER:
            shape = result.shape
            argument = self._style.numbers.with_batch(shape, lambda at: self._plain(shape[at]))
        elif name in (*traits.PLAIN_RESHAPES, "aten.expand") and params[1].type == "List[int]":
            argument = written(params[1])
        elif name in traits.CASTS and self._only_casts():
            method = "to"
            dtype = shown.get("dtype")
            argument = written(dtype) if dtype else expressions.constant(result.dtype)
        else:
            return None
        items = argument.items if isinstance(argument, syntax.List) else ()
        callee = expressions.attribute(written(params[0]), method)
        return expressions.call(callee, *items or [argument])

    def _subscript(self, name: str, shown: dict[str, Parameter]) -> Expression:
        args, written = self._args, self._written
        whole, axis = syntax.Slice(NOWHERE, None, None), int(args["dim"])
        if name == "aten.select":
            index = written(shown["index"])
        else:
            open_ends = {"start": 0, "end": sys.maxsize, "step": 1}
            start, stop, step = (
                written(shown[key]) if key in shown and repr(args[key]) != repr(end) else None
                for key, end in open_ends.items()
            )
            index = syntax.Slice(NOWHERE, start, stop, step)
        before = [whole] * axis if axis >= 0 else [syntax.Dots(NOWHERE)]
        return expressions.indexed(written(shown["self"]), *before, index, *[whole] * (-1 - axis))

    def _only_casts(self) -> bool:
        normal = self._facts.calls.of(self._node)
        keeps_layout = self._args.get("memory_format") in (None, torch.preserve_format)
        is_plain = self._style.is_match or (keeps_layout and not self._args.get("copy"))
        return bool(normal and normal.view and is_plain)

    def _swaps_the_last_axes(self) -> bool:
        call, result = self._facts.calls.of(self._node), self._facts.fakes.tensor(self._node)
        if call is None or result is None or call.name not in traits.PERMUTES:
            return False
        rank = result.dim()
        swapped = [*range(rank - 2), rank - 1, rank - 2]
        return not self._variables and permutation(call.name, call.args, rank) == swapped

    def _size_or_value(self, leaf: Any) -> Any:
        held = self._facts.fakes.of(leaf) if isinstance(leaf, Node) else None
        return held if isinstance(held, (*SYMBOLIC, int, float)) else leaf

    def _written(self, p: Parameter) -> Expression:
        def leaf(item: Any, at: int | None) -> Expression:
            if (p.name, at) in self._variables:
                return expressions.name(self._variables[p.name, at])
            return self._operand(item) if isinstance(item, Node) else self._plain(item)

        if not isinstance(value := self._args[p.name], list | tuple):
            return leaf(value, None)
        return self._style.numbers.with_batch(value, lambda at: leaf(value[at], at))

    def _operand(self, operand: Node) -> Expression:
        """A match reads a constant tensor of rank 0 as a number, however it was made."""
        value = literal(operand, self._facts) if self._style.is_general else None
        if value is None:
            return self._tensor(operand)
        is_read = self._style.is_match and traits.is_elementwise(self._op)
        if is_read or schemas.name_of(self._op) in traits.TAKES_NUMBERS:
            return self._plain(value)
        dtype = expressions.constant(self._facts.fakes.of(operand).dtype)
        return expressions.call("scalar_tensor", self._plain(value), dtype=dtype)

    def _plain(self, value: Any) -> Expression:
        style = self._style
        if isinstance(value, torch.device) and style.is_general:
            if style.is_match:
                return expressions.name("_")
            return style.device or expressions.constant(value)
        is_open = style.is_match and not style.is_general
        try:
            if is_open and isinstance(value, torch.SymFloat | torch.SymBool):
                raise Unspellable("a number that depends on dynamic sizes")
            return style.numbers.one(int(value) if isinstance(value, Axis) else value)
        except Unspellable:
            if is_open:
                return expressions.name("_")
            raise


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
