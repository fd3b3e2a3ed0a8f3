"""Generate for the terms that stand for many fragments: comprehensions and operator variables."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from rewrite.compiler import binding, terms
from rewrite.compiler.builtins import classes
from rewrite.compiler.builtins.classes import Function, Operand
from rewrite.compiler.terms import Var
from rewrite.engine.graph.evaluate import from_the_front
from rewrite.ops import schemas
from rewrite.tools.generate.choices import Stuck
from rewrite.tools.generate.frames import CaseFrame
from rewrite.tools.generate.generator import Expected, Generator

aten = torch.ops.aten

# Each is an operator, and its arguments after the tensors.
_UNARY = (
    *((op.default,) for op in (aten.tanh, aten.relu, aten.exp, aten.neg, aten.abs, aten.cos)),
    (aten.mul.Tensor, 3),
    (aten.clamp.default, -0.5, 0.25),
    (aten.gt.Scalar, 0),
)
_BINARY = (
    *((op.Tensor,) for op in (aten.sub, aten.mul, aten.add, aten.div, aten.lt)),
    (aten.maximum.default,),
    (aten.atan2.default,),
)
_OTHERS = {
    1: (
        (aten.cumsum.default, -1),
        (aten.softmax.int, 0),
        (aten.sum.default,),
        (aten.flip.default, [0]),
    ),
    2: ((aten.matmul.default,), (aten.kron.default,)),
}


class Families(Generator):
    def _after(self, term: terms.After, frame: CaseFrame, want: Expected) -> Any:
        return self.builder.after(self.make(term.args[0], frame, Expected()), term.slot)

    def _updated(self, term: terms.Updated, frame: CaseFrame, want: Expected) -> Any:
        call = self.make(term.statement, frame, Expected())
        return self.builder.written(self.make(term.before, frame, want), call)

    def _some(self, term: terms.Some, frame: CaseFrame, want: Expected) -> list[Any]:
        results = self.builder.listed(self.make(term.args[0], frame, Expected()))
        for var in binding.read_by(*term.args[1:]):
            self.make(var, frame, Expected(kind="Int"))
        start, stop = (from_the_front(self.bindings.evaluator(frame), end) for end in term.args[1:])
        return list(results[start:stop])

    def _each(self, term: terms.Each, frame: CaseFrame, want: Expected) -> list[Any]:
        known = {
            place: self.builder.listed(self.make(source, frame, Expected()))
            for place, source in enumerate(term.args)
            if not isinstance(source, Var) or source in frame.values
        }
        counts = [len(items) for items in known.values()]
        count = min(counts) if counts else self.choices.variant((frame.key, term), (2, 3, 2, 4))
        made, inner = [], Expected(like=want.like)
        for at in range(count):
            use, items = term.element(at)
            frame.values.update((items[place], values[at]) for place, values in known.items())
            made.append(self.make(use, frame, inner))
            inner = Expected(like=self.builder.facts.fakes.tensor(made[-1]))
        for place, source in enumerate(term.args):
            if place not in known:
                found = [frame.values.get(term.element(at)[1][place]) for at in range(count)]
                self.bindings.give(source, found, frame)
        return made

    def _expand(self, term: terms.Expand, frame: CaseFrame, want: Expected) -> Any:
        """Beside another operand, expand to its shape from one with an axis of size 1."""
        var, key = term.args[0], (frame.key, term, "beside")
        is_open = frame.use is None and isinstance(var, Var) and var not in frame.values
        if not is_open or want.like is None or not self.choices.variant(key, (want.like.dim(), 0)):
            return super()._expand(term, frame, want)
        shape = list(want.like.shape)
        axis = self.choices.variant((key, "axis"), range(len(shape)))
        small = terms.Const(term.span, terms.Kind.LIST, [*shape[:axis], 1, *shape[axis + 1 :]])
        inner = self.make(var, frame, Expected(shapes=((small, frame),)))
        self.bindings.give(term.args[1], shape, frame)
        return self.builder.expand(inner, shape)

    def _invoke(self, term: terms.Invoke, frame: CaseFrame, want: Expected) -> Any:
        operands = self.make(term.args[1], frame, Expected(like=want.like))
        var, home = term.args[0], frame
        while var not in home.values and home.caller and (argument := home.argument(var)):
            var, home = argument, home.caller
        if var not in home.values:
            kind = var.declared.type if isinstance(var, Var) else "Op"
            home.values[var] = self._function((home.key, var), str(kind), len(operands))
        frame.values[term.args[0]] = function = home.values[var]
        if function.arity != len(operands):
            raise Stuck(f"`{function}` does not take {len(operands)} tensors")
        return classes.call(self.builder, function, operands)

    def _function(self, key: Hashable, kind: str, arity: int) -> Function:
        if not arity or (kind != "Region" and arity > (1 if kind == "Chain" else 2)):
            raise Stuck(f"no {kind} is tried on {arity} tensors")
        steps: list[classes.Step] = []

        def add(*tensors: Operand) -> Operand:
            options = _UNARY if len(tensors) == 1 else _BINARY
            others = _OTHERS[len(tensors)] if kind == "Op" else ()
            every: tuple[Any, ...] = (*options, *others)
            turn = self.choices.recipe.seed + len(steps)
            first = self.choices.variant((key, len(steps)), range(len(every)))
            op, *rest = every[(first + turn) % len(every)]
            steps.append((op, schemas.by_name(op, (*tensors, *rest), {})))
            return Operand(arity + len(steps) - 1)

        last = add(*map(Operand, range(min(arity, 2))))
        for at in range(2, arity):
            last = add(last, Operand(at))
        for _ in range(self.choices.variant(key, (1, 0, 2)) if kind in ("Chain", "Region") else 0):
            last = add(last)
        return Function.of(arity, steps)
