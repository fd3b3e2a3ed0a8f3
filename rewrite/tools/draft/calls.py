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
from rewrite.tools.draft import words
from rewrite.tools.draft.words import NOWHERE, Numbers, Unspellable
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


class Calls:
    """Writes calls. `tensor` gives the expression for a node that is an argument."""

    def __init__(
        self, facts: GraphFacts, style: Style, tensor: Callable[[Node], Expression]
    ) -> None:
        self._facts, self._style, self._tensor = facts, style, tensor

    def expression(self, node: Node, is_statement: bool) -> Expression:
        op, args = operator_and_arguments(node)
        if not is_statement:
            op, args = schemas.respell(op, args)
        args = mapped(args, self._size_or_value)
        name, params = schemas.name_of(op), schemas.parameters(op)
        if self._style.axes_from_the_end and (normal := self._facts.calls.of(node)):
            args |= {p.name: normal.args[p.name] for p in params if p.is_axis}

        def written(p: Parameter) -> Expression:
            return self._argument(node, op, p, args[p.name])

        variables = {key for key, _ in node.meta.get(VARIABLES, ())}
        shown = [p for p in params if p.name in variables or not _is_left_out(p, args[p.name])]
        if special := self._special(node, name, args, {p.name: p for p in shown}, written):
            return special
        count = 0
        for p in params:  # by position as far as Python code would give them so
            is_operand = p in shown and "Tensor" in p.type
            count += count == params.index(p) and not p.keyword_only and (p.required or is_operand)
        keywords = {p.name: written(p) for p in params[count:] if p in shown}
        return words.call(_callee(op), *map(written, params[:count]), **keywords)

    def _special(
        self,
        node: Node,
        name: str,
        args: dict[str, Any],
        shown: dict[str, Parameter],
        written: Callable[[Parameter], Expression],
    ) -> Expression | None:
        """The calls that have a sign, a method or a subscript."""
        params = list(shown.values())
        if name in _SIGNS and len(params) == 2 and all(p.required for p in params):
            return words.binary(written(params[0]), _SIGNS[name], written(params[1]))
        if name == "aten.neg":
            return words.negative(written(params[0]))
        # These signs match every spelling, so a draft fires on other forms of a graph too.
        if name in ("aten.mm", "aten.bmm") and self._style.is_general and self._style.is_match:
            return words.binary(written(params[0]), "@", written(params[1]))
        if name == "aten.mT" or (self._style.is_general and self._swaps_the_last_axes(node)):
            return words.attribute(written(params[0]), "mT")
        if name in ("aten.slice", "aten.select") and not self._is_variable(node, "dim"):
            return self._subscript(name, args, shown, written)
        result = self._facts.fakes.tensor(node)
        if result is None or not params:
            return None
        method, argument = "expand" if name in traits.EXPANDS else "reshape", None
        if name in _AS_OTHER:
            argument = self._shape(list(result.shape))
        elif name in (*traits.PLAIN_RESHAPES, "aten.expand") and params[1].type == "List[int]":
            argument = written(params[1])
        elif name in traits.CASTS and self._only_casts(node, args):
            method = "to"
            argument = written(shown["dtype"]) if "dtype" in shown else words.constant(result.dtype)
        if argument is None:
            return None
        items = argument.items if isinstance(argument, syntax.List) else ()
        return words.call(words.attribute(written(params[0]), method), *items or [argument])

    def _subscript(
        self,
        name: str,
        args: dict[str, Any],
        shown: dict[str, Parameter],
        written: Callable[[Parameter], Expression],
    ) -> Expression:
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
        return words.indexed(written(shown["self"]), *before, index, *[whole] * (-1 - axis))

    def _only_casts(self, node: Node, args: dict[str, Any]) -> bool:
        normal = self._facts.calls.of(node)
        keeps_layout = args.get("memory_format") in (None, torch.preserve_format)
        is_plain = self._style.is_match or (keeps_layout and not args.get("copy"))
        return bool(normal and normal.view and is_plain)

    def _swaps_the_last_axes(self, node: Node) -> bool:
        call, result = self._facts.calls.of(node), self._facts.fakes.tensor(node)
        if call is None or result is None or call.name not in traits.PERMUTES:
            return False
        rank = result.dim()
        swapped = [*range(rank - 2), rank - 1, rank - 2]
        return VARIABLES not in node.meta and permutation(call.name, call.args, rank) == swapped

    def _is_variable(self, node: Node, argument: str) -> bool:
        return (argument, None) in node.meta.get(VARIABLES, ())

    def _size_or_value(self, leaf: Any) -> Any:
        held = self._facts.fakes.of(leaf) if isinstance(leaf, Node) else None
        return held if isinstance(held, (*SYMBOLIC, int, float)) else leaf

    def _shape(self, sizes: list[Any]) -> Expression:
        numbers = self._style.numbers
        return words.listed(numbers.with_batch(sizes, lambda at: self._plain(sizes[at])))

    def _argument(self, node: Node, op: OpOverload, p: Parameter, value: Any) -> Expression:
        variables = node.meta.get(VARIABLES, {})

        def leaf(item: Any, at: int | None) -> Expression:
            if (p.name, at) in variables:
                return words.name(variables[p.name, at])
            return self._operand(item, op) if isinstance(item, Node) else self._plain(item)

        if not isinstance(value, list | tuple):
            return leaf(value, None)
        items = list(value)
        return words.listed(self._style.numbers.with_batch(items, lambda at: leaf(items[at], at)))

    def _operand(self, operand: Node, op: OpOverload) -> Expression:
        """A match reads a constant tensor of rank 0 as a number, however it was made."""
        value = literal(operand, self._facts) if self._style.is_general else None
        if value is None:
            return self._tensor(operand)
        is_read = self._style.is_match and traits.is_elementwise(op)
        if is_read or schemas.name_of(op) in traits.TAKES_NUMBERS:
            return self._plain(value)
        dtype = words.constant(self._facts.fakes.of(operand).dtype)
        return words.call("scalar_tensor", self._plain(value), dtype=dtype)

    def _plain(self, value: Any) -> Expression:
        style = self._style
        if isinstance(value, torch.device) and style.is_general:
            return words.name("_") if style.is_match else style.device or words.constant(value)
        is_open = style.is_match and not style.is_general
        try:
            if is_open and isinstance(value, torch.SymFloat | torch.SymBool):
                raise Unspellable("a number that depends on dynamic sizes")
            return style.numbers.one(int(value) if isinstance(value, Axis) else value)
        except Unspellable:
            if is_open:
                return words.name("_")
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
        return words.name(name)
    return words.attribute(words.name(namespace_of(op)), name)
