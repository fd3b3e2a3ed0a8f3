"""The values of the terms of conditions and replacements."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Callable, Container, Iterable, MutableMapping, Sequence
from typing import Any

from rewrite.compat.symbols import NeedsGuard
from rewrite.compiler import axes, terms
from rewrite.compiler.builtins import operators
from rewrite.compiler.builtins.operators import COMPARISONS, UNKNOWN
from rewrite.compiler.builtins.record import BUILTINS, Builtin
from rewrite.compiler.terms import Term, Var
from rewrite.engine.graph.builder import Builder
from rewrite.ops.schemas import Axis
from rewrite.ops.shapes import simplest
from rewrite.values import Absent, Declined, Value, first_line, values_in

_FAILURES = (ArithmeticError, TypeError, ValueError, LookupError, AttributeError, RuntimeError)


class Unbound(Exception):
    """A variable is read before anything has given it a value."""


Ask = Callable[[terms.Use, Any, list[Any]], bool]


class Evaluator:
    """Evaluates each term once. `read` gives a variable's value, and `ask` answers `matches`."""

    def __init__(
        self, builder: Builder, read: Callable[[Any], Any], ask: Ask | None = None
    ) -> None:
        self.builder, self._read, self._ask = builder, read, ask
        self._known: MutableMapping[Term, Any] = {}

    def _within(self, items: Sequence[Var], row: Sequence[Any]) -> Evaluator:
        """For the body of a comprehension, in which its variables have these values."""
        own = dict(zip(items, row, strict=True))
        inner = Evaluator(self.builder, lambda v: own[v] if v in own else self._read(v), self._ask)
        inner._known = ChainMap({}, self._known)
        return inner

    def reading(self, change: Callable[[Any], Any]) -> Evaluator:
        return Evaluator(self.builder, lambda var: change(self._read(var)), self._ask)

    def prepare(self, steps: Iterable[Term]) -> None:
        """Evaluate steps in their order, so that a long block needs no deep recursion."""
        for step in steps:
            try:
                self.value(step)
            except Declined as failure:  # it matters only if the result needs this step
                self._known[step] = failure

    def known(self, steps: Iterable[Term], among: Container[Value]) -> list[Value]:
        """The values of prepared steps, in order."""
        return [v for v in values_in([self._known.get(step) for step in steps]) if v in among]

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
                    (op, {name: self.definite(arg) for name, arg in form.items()})
                    for op, form in term.forms.items()
                ]
                return builder.simplified(builder.overloaded(forms))
            case terms.Item():
                results, index = map(self.definite, term.args)
                if index is None:
                    raise Absent("an index")
                return builder.item(results, index, term.count)
            case terms.After():
                return builder.after(self.value(term.args[0]), term.slot)
            case terms.Updated():
                if builder.wrapper:
                    return self.value(term.args[0])
                return builder.written(self.value(term.before), self.value(term.statement))
            case terms.Loop():
                return self._loop(term)
            case terms.Matched():
                return self._read(term.args[0])
            case terms.Matches():
                return self._matches(*term.args)
        source, wanted = map(self.definite, term.parts)
        if wanted is None:
            raise Absent("a shape or a dtype")
        if isinstance(term, terms.Cast):
            return builder.cast(source, wanted)
        view = builder.expand if isinstance(term, terms.Expand) else builder.reshape
        return view(source, wanted)

    def _loop(self, term: terms.Loop) -> list[Any]:
        body, test, *sources = term.args
        lists = [self._list(source, "`for`") for source in sources]
        if len(set(map(len, lists))) > 1:
            raise Declined("build", f"the lists of `zip` at {term.span} differ in length")
        self.builder.spend(len(lists[0]))
        rows = (self._within(term.items, row) for row in zip(*lists, strict=True))
        return [row.value(body) for row in rows if row.definite(test)]

    def _matches(self, value: Term, use: Any) -> Any:
        given: list[Any] = [None] * len(use.args)
        for at, arg in enumerate(use.args):
            with contextlib.suppress(Unbound):  # the fragment may bind it for itself
                given[at] = self.value(arg)
        return self._ask(use, self.value(value), given) if self._ask else UNKNOWN

    def definite(self, term: Term) -> Any:
        return operators.definite(self.value, term)

    def _items(self, part: Term) -> list[Any]:
        return self._list(part.args[0], "`*`") if type(part) is terms.Star else [self.value(part)]

    def _list(self, term: Term, what: str) -> list[Any]:
        items = self.builder.listed(self.value(term))
        if items is None:
            raise Absent("a list")
        if not isinstance(items, list):
            raise Declined("build", f"{what} at {term.span} needs a list")
        return items

    def _apply(self, term: terms.Apply) -> Any:
        name, builtin = term.function, BUILTINS[term.function]
        if builtin.is_lazy:
            return builtin.body(self.value, *term.args)
        if name == "[:]":
            args = [self.value(term.args[0]), *(from_the_front(self, a) for a in term.args[1:])]
        else:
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
        if isinstance(result, complex):
            raise ValueError("the result is not a real number")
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


def from_the_front(evaluator: Evaluator, bound: Term) -> Any:
    """A bound of a slice. There an axis counts from the front, so that `S[d + 1:]` works."""

    def counted(value: Any) -> Any:
        return value.counted_like(0) if isinstance(value, Axis) else value

    return counted(evaluator.reading(counted).value(bound))
