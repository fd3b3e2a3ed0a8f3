"""A traced pair of functions as the text of a rule."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node

from rewrite.dsl import syntax
from rewrite.dsl.printer import print_expression
from rewrite.dsl.syntax import Expression
from rewrite.tools.draft.functions import SIDES, DraftError
from rewrite.tools.draft.traces import Side, Trace
from rewrite.tools.printer import blocks, expressions, rule_text
from rewrite.tools.printer.blocks import Block, Writer
from rewrite.tools.printer.calls import Style
from rewrite.tools.printer.expressions import Names, Numbers, Unspellable, symbol_of

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class RuleDraft:
    """A trace, and how general a rule is made of it."""

    title: str
    trace: Trace
    batch: tuple[Any, ...] = ()
    """The leading sizes that become `*B`."""
    dtype: torch.dtype | None = None
    dtypes: tuple[torch.dtype, ...] = ()
    """The example's `dtype` becomes a variable, for these."""
    integers: tuple[str, ...] = ()
    """The whole numbers that are written where a node's `meta` says."""
    conditions: tuple[Expression, ...] = ()
    assumptions: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def dtype_name(trace: Trace) -> str:
    return Names(given.name for given in trace.inputs).first_free("TUV", "T")


class Text:
    """Names a sketch's variables, and writes its parts."""

    def __init__(self, sketch: RuleDraft) -> None:
        self._sketch, trace = sketch, sketch.trace
        self._inputs = trace.inputs
        read = {a for n in trace.before.nodes for a in blocks.operands(n, trace.before.facts)}
        matched = {at for node, at in trace.before.inputs.items() if node in read}
        self.tensors = {self._inputs[at].name: trace.values[at] for at in sorted(matched)}
        self._dtype = dtype_name(trace)
        spaces = blocks.namespaces([*trace.before.nodes, *trace.after.nodes])
        self._names = Names([*(given.name for given in self._inputs), self._dtype, *spaces])
        self.batch = self._names.first_free("BA", "B") if sketch.batch else ""
        self.symbols = self._symbols()
        self._floats = dict(trace.ledger.values)
        self.numbers = Numbers(self.symbols, sketch.batch, self.batch, self._floats)
        self._changes: dict[sympy.Expr, sympy.Expr] = {}
        self._notes: list[str] = []
        self.scalars = self._bind_scalars()

    def _symbols(self) -> dict[Any, str]:
        found: dict[Any, str] = {}
        for given, value in zip(self._inputs, self._sketch.trace.values, strict=True):
            if given.role == "size" and symbol_of(value):
                found.setdefault(symbol_of(value), given.name)
        sizes = (symbol_of(size) for tensor in self.tensors.values() for size in tensor.shape)
        others = [s for s in dict.fromkeys(sizes) if s and s not in (*found, *self._sketch.batch)]
        letters = {1: "N", 2: "MN", 3: "MKN"}.get(len(others), "") + "KLMNPQRSUVW"
        return found | {symbol: self._names.first_free(letters, "N") for symbol in others}

    def _bind_scalars(self) -> dict[str, str]:
        """For each scalar that the match binds, the variable that does.

        A match cannot bind `s` from `x * (1 / s)`. It binds the quotient, and `s` follows from it.
        """
        before = self._sketch.trace.before
        numbers = (value for _, value in before.arguments() if isinstance(value, float))
        found = [self._floats[value] for value in numbers if value in self._floats]
        given = {sympy.Symbol(x.name): x.name for x in self._inputs if x.role == "scalar"}
        self.symbols |= given
        bound = {symbol: name for symbol, name in given.items() if symbol in found}
        for symbol, formula in itertools.product(given, found):
            if formula.free_symbols - bound.keys() != {symbol}:
                continue
            new = sympy.Symbol(name := Names(self._names.taken).first_free("cdefgh", "c"))
            with contextlib.suppress(NotImplementedError, IndexError):  # sympy finds no solution
                value = sympy.solve(formula - new, symbol, rational=False)[-1]
                self._changes |= {formula: new, symbol: value.xreplace(self._changes)}
                bound[symbol] = self.symbols[new] = self._names.fresh(name)
                self._notes.append(
                    f"`{name}` is `{print_expression(self.numbers.formula(formula))}`."
                )
        self._floats.update({v: x.xreplace(self._changes) for v, x in self._floats.items()})
        return {given[symbol]: name for symbol, name in bound.items()}

    def blocks(self) -> tuple[Block, Block]:
        trace = self._sketch.trace
        return self._block(trace.before, SIDES[0]), self._block(trace.after, SIDES[1])

    def _block(self, side: Side, which: str) -> Block:
        def input_name(node: Node) -> str:
            if node not in side.inputs:
                raise Unspellable("a tensor that it makes from a list; pass that as an argument")
            name = self._inputs[side.inputs[node]].name
            if name not in self.tensors:
                raise DraftError(
                    f"the rule needs the tensor `{name}`, but `before` computes nothing from it, "
                    "so no match can find it"
                )
            return name

        device = expressions.attribute(expressions.name(next(iter(self.tensors), "")), "device")
        style = Style(self.numbers, which == SIDES[0], True, bool(self.batch), device)
        names = Names([*self._names.taken, *expressions.LINE_KEYWORDS])
        try:
            with side.facts.fakes.session():
                writer = Writer(side.facts, style, names, input_name)
                return writer.block(side.nodes, side.results)
        except Unspellable as error:
            raise DraftError(f"a rule cannot say what `{which}` does: it has {error}") from error

    def lines(self, comments: Sequence[str] = ()) -> list[str]:
        sketch = self._sketch
        if not self.tensors:
            raise DraftError("`before` computes nothing from its tensors, so there is no match")
        match, replacement = self.blocks()
        tests = list(dict.fromkeys(self._conditions()))
        used = set(syntax.mentions((match.expressions, replacement.expressions, *tests)))
        shapes = {name: self.numbers.shape(x.shape) for name, x in self.tensors.items()}
        used.update(syntax.mentions(tuple(shapes.values())))
        typed = [name for name, x in self.tensors.items() if x.dtype == sketch.dtype]
        dtype = self._dtype
        if len(typed) == 1 and sketch.dtypes == FLOATS and dtype not in used:
            dtype = "Float"
        elif typed:
            every = expressions.listed(map(expressions.constant, sketch.dtypes))
            tests.insert(0, expressions.binary(expressions.name(dtype), "in", every))
        params = []
        for given in self._inputs:
            if given.name in shapes:
                is_variable = given.name in typed
                own = expressions.name(dtype) if is_variable else expressions.constant(given.dtype)
                declared = expressions.indexed(own, *shapes[given.name].items)
                params.append(f"{given.name}: {print_expression(declared)}")
            elif (name := self.scalars.get(given.name, given.name)) in used:
                if given.role == "scalar":
                    params.append(f"{name}: Scalar")
                elif given.role == "size" or name in sketch.integers:
                    params.append(f"{name}: Int")
        remarks = (*comments, *sketch.notes, *self._notes)
        return [
            *(line for remark in remarks for line in rule_text.comment(remark)),
            *(f"@assume({assumption})" for assumption in sketch.assumptions),
            *rule_text.head(sketch.title, params),
            *rule_text.block("match", match),
            *(f"{rule_text.INDENT}require {print_expression(test)}" for test in tests),
            *rule_text.block("replace", replacement),
        ]

    def _conditions(self) -> Iterator[Expression]:
        trace = self._sketch.trace
        try:
            yield from map(self.numbers.formula, trace.asked)
        except Unspellable as error:
            raise DraftError(f"the functions branch on {error}") from error
        for condition in trace.ledger.conditions:
            yield self.numbers.formula(condition.xreplace(self._changes))
        yield from self._sketch.conditions


def text_of(sketch: RuleDraft, comments: Sequence[str] = ()) -> str:
    return "\n".join(Text(sketch).lines(comments)) + "\n"
