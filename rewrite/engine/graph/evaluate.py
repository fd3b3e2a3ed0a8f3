"""The values of the terms of conditions and replacements."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from rewrite.compat.symbols import NeedsGuard
from rewrite.compiler import axes, terms
from rewrite.compiler.builtins.operators import COMPARISONS, definite
from rewrite.compiler.builtins.record import BUILTINS, Builtin
from rewrite.compiler.terms import Term, Var
from rewrite.engine.graph.builder import Builder
from rewrite.ops.schemas import Axis
from rewrite.shapes import simplest
from rewrite.values import Absent, Declined, Value, first_line

_FAILURES = (ArithmeticError, TypeError, ValueError, LookupError, AttributeError, RuntimeError)


class Evaluator:
    """Evaluates each term once. `read` gives the value of a variable."""

    def __init__(self, builder: Builder, read: Callable[[Var], Any]) -> None:
        self.builder, self._read = builder, read
        self._known: dict[Term, Any] = {}

    def prepare(self, steps: Iterable[Term]) -> None:
        """Evaluate steps in their order, so that a long block needs no deep recursion."""
        for step in steps:
            try:
                self.value(step)
            except Declined as failure:  # it matters only if the result needs this step
                self._known[step] = failure

    def value(self, term: Term) -> Any:
        if isinstance(term, terms.Const):
            return term.value
        if isinstance(term, Var):
            return self._read(term)
        if term not in self._known:
            self._known[term] = self._compute(term)
        if isinstance(self._known[term], Declined):
            raise self._known[term]
        return self._known[term]

    def _compute(self, term: Term) -> Any:
        builder = self.builder
        match term:
            case terms.Apply():
                return self._apply(term)
            case terms.Seq():
                return [item for part in term.args for item in self._items(part)]
            case terms.Call():
                forms = [
                    (op, {name: self._definite(arg) for name, arg in form.items()})
                    for op, form in term.forms.items()
                ]
                return builder.simplified(builder.overloaded(forms))
            case terms.Item():
                results, index = map(self._definite, term.args)
                if index is None:
                    raise Absent("an index")
                return builder.item(results, index, term.count)
        makers: dict[type, Callable[[Any, Any], Any]] = {
            terms.Reshape: builder.reshape,
            terms.Expand: builder.expand,
            terms.Cast: builder.cast,
        }
        first, second = map(self._definite, term.parts)
        if second is None:
            raise Absent("a shape or a dtype")
        return makers[type(term)](first, second)

    def _definite(self, term: Term) -> Any:
        return definite(self.value, term)

    def _items(self, part: Term) -> list[Any]:
        if not isinstance(part, terms.Star):
            return [self.value(part)]
        items = self.value(part.args[0])
        if items is None:
            raise Absent("a list")
        if not isinstance(items, list):
            raise Declined("build", f"`*` at {part.span} needs a list")
        return items

    def _apply(self, term: terms.Apply) -> Any:
        name, builtin = term.function, BUILTINS[term.function]
        if builtin.is_lazy:
            return builtin.body(self.value, *term.args)
        args = [self.value(arg) for arg in term.args]
        if Axis in map(type, args) and self._counts_from_the_end(term):
            args = [int(arg) if isinstance(arg, Axis) else arg for arg in args]
        try:
            return self._run(name, builtin, args)
        except _FAILURES as error:
            raise Declined("build", f"`{name}` fails here: {first_line(error)}") from error
        except NeedsGuard as error:
            raise Declined("size", f"`{name}` needs a size that is not known") from error

    def _run(self, name: str, builtin: Builtin, args: list[Any]) -> Any:
        if not builtin.takes_none:
            if any(arg is None for arg in args):
                raise Absent(f"an argument of `{name}`")
            if builtin.on_tensors and any(isinstance(arg, Value) for arg in args):
                return self.builder.arithmetic(builtin.on_tensors, *args)
        result = builtin.body(self.builder, *args) if builtin.needs_graph else builtin.body(*args)
        if isinstance(result, torch.SymFloat | complex):
            raise ValueError("the result is not a plain real number")
        return simplest(result)

    def _counts_from_the_end(self, test: terms.Apply) -> bool:
        """In `j == i + 1` the sum may be 0, which is past the last axis and not the first."""

        def shifts_an_axis(term: Term) -> bool:
            if not (isinstance(term, terms.Apply) and term.function in ("+", "-")):
                return False
            # `j == i + len(S)` does count from the front.
            if test.function in ("==", "!=") and terms.Const not in map(type, term.args):
                return False
            return any(isinstance(self.value(a), Axis) or shifts_an_axis(a) for a in term.args)

        is_comparison = test.function in COMPARISONS
        return is_comparison and (axes.asks_for_sign(test) or any(map(shifts_an_axis, test.args)))
