"""Variables while a program is generated: reading them, and holding values to their types."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from rewrite.compiler import terms
from rewrite.compiler.builtins.functions import About
from rewrite.compiler.builtins.operators import truth
from rewrite.compiler.builtins.types import DTYPE_FAMILIES, VALUE_TYPES
from rewrite.compiler.terms import Apply, Condition, Const, Seq, Star, TensorType, Term, Var
from rewrite.engine.graph.builder import Builder
from rewrite.engine.graph.evaluate import Evaluator, Unbound
from rewrite.engine.match.equality import same_plain
from rewrite.engine.match.frames import Frame
from rewrite.ops.schemas import Axis
from rewrite.tools.generate.cases import asks_about_graph
from rewrite.tools.generate.choices import Stuck
from rewrite.tools.generate.guesses import Open, Template
from rewrite.tools.generate.programs import inputs_of
from rewrite.values import Value


@dataclass(eq=False)
class CaseFrame(Frame):
    """A frame with the case that it is to make, and a `key` that is the same in every attempt."""

    caller: CaseFrame | None = None
    key: int = 0
    case: terms.Case | None = None
    borrowed: set[Var] = field(default_factory=set)  # parameters that the caller has made

    def count_from_the_end(self, term: Term | None, axis: Axis) -> None:
        """A pattern's conditions get an axis as the matcher gives it, however it was drawn."""
        if isinstance(term, Var) and self.caller:
            self.values[term] = axis
            self.caller.count_from_the_end(self.argument(term), axis)


class Bindings:
    def __init__(self, builder: Builder, position: list[int], seed: int) -> None:
        self.builder, self.position, self._seed = builder, position, seed
        self.waiting: list[Callable[[], None]] = []
        self.fragments: list[tuple[terms.Matches, Frame]] = []
        """The tests `matches(x, fragment)` that must hold."""

    def evaluate(self, term: Term, frame: Frame) -> Any:
        return self.evaluator(frame).value(term)

    def evaluator(self, frame: Frame) -> Evaluator:
        return Evaluator(self.builder, lambda var: self._read(var, frame))

    def _read(self, var: Term, frame: Frame) -> Any:
        source, home = frame.resolve(var)
        return home.values[source] if source in home.values else self.evaluate(source, home)

    def peek(self, term: Term, frame: Frame) -> Any:
        """The value of a term, or None if it has none yet."""
        try:
            return None if isinstance(term, terms.Anything) else self.evaluate(term, frame)
        except Unbound:
            return None

    def when_ready(self, check: Callable[[], None]) -> None:
        try:
            check()
        except Unbound:
            self.waiting.append(check)

    def settle(self) -> None:
        """Run the checks that were waiting for a variable."""
        waiting, self.waiting = self.waiting, []
        for check in waiting:
            self.when_ready(check)

    def template(self, shape: Term, frame: Frame) -> Template:
        if not isinstance(shape, Seq):
            known = self.peek(shape, frame)
            return [Open.MANY] if known is None else list(known)
        items: Template = []
        for part in shape.args:
            if isinstance(part, Star):
                items += self.template(part.args[0], frame)
            elif isinstance(size := self.peek(part, frame), int) and size >= 0:
                items.append(size)
            else:
                items.append(Open.NAMED if isinstance(part, Var) else Open.ANY)
        return items

    def give(self, term: Term, value: Any, frame: Frame) -> None:
        """Bind or check a term against a value that it did not make."""
        if isinstance(term, Var) and term not in frame.values:
            frame.values[term] = value
            self._check_declared(term, value, frame)
        elif isinstance(term, Seq):
            self._give_items(term, value, frame)
        elif isinstance(term, Var | Const | Apply | terms.Loop):
            self.when_ready(lambda: self.agree(self.evaluate(term, frame), value, term))

    def agree(self, wanted: Any, found: Any, term: Term) -> None:
        if isinstance(wanted, Value) and isinstance(found, Value):
            wanted, found = (list(value.meta["val"].shape) for value in (wanted, found))
        if not same_plain(self.builder.facts, wanted, found):
            raise Stuck(f"what is written at {term.span} cannot be met", found, concrete(wanted))

    def _give_items(self, term: Seq, items: Any, frame: Frame) -> None:
        stars = [part for part in term.args if isinstance(part, Star)]
        spare = len(items) - len(term.args) + len(stars) if isinstance(items, list) else -1
        lengths = {star: len(self.peek(star.args[0], frame) or ()) for star in stars[1:]}
        if stars:
            lengths[stars[0]] = spare - sum(lengths.values())
        if spare < 0 or (spare and not stars) or min(lengths.values(), default=0) < 0:
            missing = -spare if isinstance(items, list) else 0
            raise Stuck(f"{items} has the wrong length for {term.span}", missing_axes=missing)
        at = 0
        for part in term.args:
            if isinstance(part, Star):
                self.give(part.args[0], items[at : at + lengths[part]], frame)
                at += lengths[part]
            else:
                if not (isinstance(part, Const) and part.value == -1):
                    self.give(part, items[at], frame)
                at += 1

    def _check_declared(self, var: Var, value: Any, frame: Frame) -> None:
        declared = var.declared.type
        if declared is None or (value is None and var.declared.default):
            return
        if isinstance(declared, TensorType):
            for item in value if declared.many and isinstance(value, list) else [value]:
                if item is not None or not var.declared.default:
                    self.check_type(declared, item, frame)
        elif not VALUE_TYPES[declared].accepts(value):
            raise Stuck(f"`{var.name}` is not of type {declared}")

    def check_type(self, declared: TensorType, value: Any, frame: Frame) -> None:
        tensor = self.builder.facts.fakes.tensor(value)
        if tensor is None:
            raise Stuck(f"the type at {declared.span} needs a tensor")
        if not isinstance(declared.dtype, str):
            self.give(declared.dtype, tensor.dtype, frame)
        elif not DTYPE_FAMILIES[declared.dtype](tensor.dtype):
            raise Stuck(f"the type at {declared.span} does not take {tensor.dtype}")
        self.give(declared.shape, list(tensor.shape), frame)
        if declared.device:
            self.give(declared.device, tensor.device, frame)
        if declared.frozen:
            for leaf in inputs_of([value], by_value=True):
                leaf.frozen = True

    def require(self, condition: Condition, frame: Frame) -> None:
        for test in terms.conjuncts(condition.test):
            self.position[-1] += 1
            if isinstance(test, terms.Matches):
                self.fragments.append((test, frame))
            elif not asks_about_graph(test) and not truth(self.evaluate(test, frame)):
                raise self._unmet(condition, test, frame)

    def _culprit(self, test: Term, frame: Frame) -> Term:
        """The part of a false test that is best made true."""
        if not isinstance(test, Apply) or test.function not in ("and", "or", "if"):
            return test
        if test.function == "if":
            part = test.args[1 if truth(self.evaluate(test.args[0], frame)) else 2]
        elif test.function == "and":
            part = next(arg for arg in test.args if not truth(self.evaluate(arg, frame)))
        else:
            part = min(test.args, key=lambda arg: getattr(arg, "function", "") == "not")
        return self._culprit(part, frame)

    def _unmet(self, condition: Condition, test: Term, frame: Frame) -> Stuck:
        reason = f"`{condition.text}` is false"
        test = self._culprit(test, frame)
        if isinstance(test, Apply) and test.function == "fits":
            tensor, shape = (self.evaluate(arg, frame) for arg in test.args)
            return Stuck(reason, tensor.meta["val"].shape, torch.Size(shape))
        if not isinstance(test, Apply) or test.function not in ("==", "in", "<", "<=", ">", ">="):
            return Stuck(reason)
        sides = _nearly_equal(test)
        found, wanted = (self.evaluate(arg, frame) for arg in sides or test.args)
        if sides:
            return Stuck(reason, found, wanted)
        if test.function == "in" and wanted:
            nearby = [n for n in wanted if type(n) in (int, float)]
            return Stuck(reason, found, wanted[self._seed % len(wanted)], nearby)
        written = [t.value for t in terms.walk(test) if isinstance(t, Const)]
        nearby = [n + step for n in written if type(n) in (int, float) and n for step in (0, 1)]
        if test.function in ("<", ">") and isinstance(wanted, int | float):
            wanted += 1 if test.function == ">" else -1
        return Stuck(reason, found, wanted, nearby)


def _nearly_equal(test: Apply) -> tuple[Term, ...]:
    """`a` and `b`, for `abs(a - b) < c`."""
    size = test.args[0]
    if test.function not in ("<", "<=") or not (isinstance(size, Apply) and size.function == "abs"):
        return ()
    gap = size.args[0]
    return gap.args if isinstance(gap, Apply) and gap.function == "-" else ()


def concrete(value: Any) -> Any:
    """For `about(c)`, a number that is as far from `c` as float32 may have put it."""
    return value.value * (1 + 2**-22) if isinstance(value, About) else value


def is_input(term: Term, frame: CaseFrame) -> bool:
    while (argument := frame.argument(term) if isinstance(term, Var) else None) and frame.caller:
        term, frame = argument, frame.caller
    return isinstance(term, Var) and term.kind in (terms.Kind.TENSOR, terms.Kind.ANY)
