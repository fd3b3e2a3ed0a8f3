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
from rewrite.tools.draft.functions import DraftError
from rewrite.tools.draft.traces import Side, Trace
from rewrite.tools.printer import blocks, expressions, rule_text
from rewrite.tools.printer.blocks import Writer
from rewrite.tools.printer.calls import Style
from rewrite.tools.printer.expressions import Names, Numbers, Unspellable, symbol_of

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ASSUMED = {
    "finite": "The two sides differ where a value is NaN or infinite.",
    "no_grad": "The two sides differ in their gradients.",
}

Limit = Expression | str | torch.dtype
"""What makes a rule narrower: a condition, the name of an assumption, or a dtype to leave out."""


@dataclass(frozen=True)
class RuleDraft:
    """A trace, and how general a rule is made of it."""

    trace: Trace
    title: str = ""
    batch: tuple[Any, ...] = ()
    """The leading sizes that become `*B`."""
    dtype: torch.dtype | None = None
    dtypes: tuple[torch.dtype, ...] = ()
    """The example's `dtype` becomes a variable, for these."""
    integers: tuple[str, ...] = ()
    """The whole numbers that are written where a node's `meta` says."""
    limits: tuple[Limit, ...] = ()


def dtype_name(trace: Trace) -> str:
    return Names(given.name for given in trace.inputs).first_free("TUV", "T")


class Text:
    """Names a sketch's variables, and writes its parts."""

    def __init__(self, sketch: RuleDraft) -> None:
        self._sketch, trace = sketch, sketch.trace
        self._inputs, self._tensors, self._dtype = trace.inputs, trace.tensors, dtype_name(trace)
        names = [given.name for given in self._inputs]
        self._names = Names([*names, self._dtype, *blocks.needed_names(trace.nodes)])
        batch = self._names.first_free("BA", "B") if sketch.batch else ""
        self.numbers = Numbers(self._sizes(), sketch.batch, batch, dict(trace.ledger.values))
        self._changes: dict[sympy.Expr, sympy.Expr] = {}
        self.meanings: dict[str, sympy.Expr] = {}  # of the match's scalars, in the functions' own
        self.scalars = self._bind_scalars()

    def _sizes(self) -> dict[Any, str]:
        found: dict[Any, str] = {}
        for given, value in zip(self._inputs, self._sketch.trace.values, strict=True):
            if given.role == "size" and symbol_of(value):
                found.setdefault(symbol_of(value), given.name)
        sizes = (symbol_of(size) for tensor in self._tensors.values() for size in tensor.shape)
        others = [s for s in dict.fromkeys(sizes) if s and s not in (*found, *self._sketch.batch)]
        letters = {1: "N", 2: "MN", 3: "MKN"}.get(len(others), "") + "KLMNPQRSUVW"
        return found | {symbol: self._names.first_free(letters, "N") for symbol in others}

    def _bind_scalars(self) -> dict[str, str]:
        """For each scalar that the match binds, the variable that does.

        A match cannot bind `s` from `x * (1 / s)`. It binds the quotient, and `s` follows from it.
        """
        symbols, floats = self.numbers.symbols, self.numbers.floats
        arguments = self._sketch.trace.before.arguments()
        found = [floats[x] for _, x in arguments if isinstance(x, float) and x in floats]
        given = {sympy.Symbol(x.name): x.name for x in self._inputs if x.role == "scalar"}
        symbols |= given
        bound = {symbol: name for symbol, name in given.items() if symbol in found}
        self.meanings |= {name: symbol for symbol, name in bound.items()}
        for symbol, formula in itertools.product(given, found):
            if formula.free_symbols - bound.keys() != {symbol}:
                continue
            new = sympy.Symbol(name := Names(self._names.taken).first_free("cdefgh", "c"))
            with contextlib.suppress(NotImplementedError, IndexError):  # sympy finds no solution
                value = sympy.solve(formula - new, symbol, rational=False)[-1]
                self._changes |= {formula: new, symbol: value.xreplace(self._changes)}
                bound[symbol] = symbols[new] = self._names.fresh(name)
                self.meanings[name] = formula
        floats.update({v: x.xreplace(self._changes) for v, x in floats.items()})
        return {given[symbol]: name for symbol, name in bound.items()}

    def _block(self, side: Side, which: str) -> Writer:
        def input_name(node: Node) -> str:
            if node not in side.inputs:
                raise Unspellable("a tensor that it makes from a list; pass that as an argument")
            name = self._inputs[side.inputs[node]].name
            if name not in self._tensors:
                raise DraftError(
                    f"the rule needs the tensor `{name}`, but `before` computes nothing from it, "
                    "so no match can find it"
                )
            return name

        is_match, first = which == "before", expressions.name(next(iter(self._tensors)))
        device = expressions.name("_") if is_match else expressions.attribute(first, "device")
        style = Style(self.numbers, is_match, is_general=True, device=device)
        names = Names([*self._names.taken, *expressions.LINE_KEYWORDS])
        writer = Writer(side.facts, style, names, input_name)
        try:
            with side.facts.fakes.session():
                writer.write(side.nodes, side.results)
        except Unspellable as error:
            raise DraftError(f"a rule cannot say what `{which}` does: it has {error}") from error
        return writer

    def lines(self, comments: Sequence[str] = ()) -> list[str]:
        sketch = self._sketch
        if not self._tensors:
            raise DraftError("`before` computes nothing from its tensors, so there is no match")
        match = self._block(sketch.trace.before, "before")
        replacement = self._block(sketch.trace.after, "after")
        tests = list(dict.fromkeys(self._conditions()))
        shapes = {name: self.numbers.shape(x.shape) for name, x in self._tensors.items()}
        used = set(syntax.mentions((*match.values, *replacement.values, *tests, *shapes.values())))
        typed = [name for name, x in self._tensors.items() if x.dtype == sketch.dtype]
        dtype, dtypes = self._dtype, tuple(d for d in sketch.dtypes if d not in sketch.limits)
        if len(typed) == 1 and dtypes == FLOATS and dtype not in used:
            dtype = "Float"
        elif typed:
            every = expressions.listed(map(expressions.constant, dtypes))
            tests.insert(0, expressions.binary(expressions.name(dtype), "in", every))
        params = []
        for given in self._inputs:
            if given.name in shapes:
                is_variable = given.name in typed
                own = expressions.name(dtype) if is_variable else expressions.constant(given.dtype)
                declared = expressions.indexed(own, *shapes[given.name])
                params.append(f"{given.name}: {print_expression(declared)}")
            elif (name := self.scalars.get(given.name, given.name)) in used:
                if given.role == "scalar":
                    params.append(f"{name}: Scalar")
                elif given.role == "size" or name in sketch.integers:
                    params.append(f"{name}: Int")
        assumptions = [limit for limit in sketch.limits if isinstance(limit, str)]
        remarks = [*comments, *(_ASSUMED[name] for name in assumptions)]
        meanings = {n: print_expression(self.numbers.formula(x)) for n, x in self.meanings.items()}
        remarks += (f"`{name}` is `{text}`." for name, text in meanings.items() if name != text)
        return [
            *(line for remark in remarks for line in rule_text.comment(remark)),
            *(f"@assume({assumption})" for assumption in assumptions),
            *rule_text.head(sketch.title, params),
            *rule_text.block("match", match.lines),
            *(f"{rule_text.INDENT}require {print_expression(test)}" for test in tests),
            *rule_text.block("replace", replacement.lines or ["pass"]),
        ]

    def _conditions(self) -> Iterator[Expression]:
        trace = self._sketch.trace
        try:
            yield from map(self.numbers.formula, trace.asked)
        except Unspellable as error:
            raise DraftError(f"the functions branch on {error}") from error
        for condition in trace.ledger.conditions:
            yield self.numbers.formula(condition.xreplace(self._changes))
        yield from (limit for limit in self._sketch.limits if isinstance(limit, Expression))


def text_of(sketch: RuleDraft, comments: Sequence[str] = ()) -> str:
    return "\n".join(Text(sketch).lines(comments)) + "\n"
