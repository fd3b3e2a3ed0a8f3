"""The steps and statements of a block.

After a statement, the name of what it has written stands for the new contents. So a block with
statements is a graph of values like any other, and can match a graph that has no writes.
"""

from __future__ import annotations

import copy
import itertools
from dataclasses import dataclass, field
from typing import Any

import torch

from rewrite.compat.operators import schema_of
from rewrite.compiler import terms
from rewrite.compiler.builtins import constants
from rewrite.compiler.builtins.record import Mode
from rewrite.compiler.elaboration import calls, variables
from rewrite.compiler.elaboration.calls import Site, expect
from rewrite.compiler.elaboration.lists import Lists
from rewrite.compiler.terms import After, Call, Kind, Term, Var, Writes
from rewrite.diagnostics import fault
from rewrite.dsl import syntax
from rewrite.ops import schemas, traits

_SCATTERS = {
    "aten.slice": torch.ops.aten.slice_scatter,
    "aten.select": torch.ops.aten.select_scatter,
}


@dataclass
class Block(Lists):
    """Compiles the lines of one block, in order."""

    may_write: bool = False
    order: list[Term] = field(default_factory=list)
    statements: list[Call] = field(default_factory=list)
    finals: dict[Var, Term] = field(default_factory=dict)
    line: syntax.Step | None = None
    writes_at_all: bool = False
    stale: dict[Term, str] = field(default_factory=dict)
    """Values that share their storage with one that has been written since, and its name."""
    slices: dict[Term, tuple[Term, Term]] = field(default_factory=dict)
    """For a slice after a write to it, the call that took it and what it is now a slice of."""

    @property
    def writes(self) -> Writes:
        return Writes(tuple(self.statements), dict(self.finals), tuple(self.order))

    def step(self, step: syntax.Step) -> list[Term]:
        """The values of a line's names."""
        for name in step.names:
            if name.text in constants.RESERVED:
                raise fault("duplicate-name", f"`{name.text}` is a built-in name", name.span)
            if self.mode is Mode.MATCH and name.text in self.scope.variables:
                message = (
                    f"`{name.text}` is a variable, so a step of the match cannot take its name"
                )
                raise fault("duplicate-name", message, name.span)
        if (step.maybe or step.type) and (self.mode is not Mode.MATCH or len(step.names) > 1):
            message = "only a step of a match, with one name, can be `maybe` or have a type"
            raise fault("misplaced", message, step.span)
        if self.may_write and not step.names and getattr(step.value, "text", "") == "pass":
            return []
        self.line = step
        value = self.compile(step.value)
        self.line = None
        if self.statements and value is self.statements[-1] and value not in self.order:
            return self._statement(self.statements[-1], step)
        if not step.names:
            hint = "give it a name" if self.may_write else "only a rule can have statements"
            message = "a line with no name must be a call that writes, or an assert"
            raise fault("misplaced", message, step.span, hint)
        values = self._values(value, step)
        self.order += values
        return values

    def _values(self, value: Term, step: syntax.Step) -> list[Term]:
        if len(step.names) > 1:
            return self.unpacked(value, step.names, step.span)
        is_again = value in self.steps.values() and not isinstance(step.value, syntax.Name)
        if self.may_write and is_again and isinstance(value, Call | terms.Use):
            value = copy.copy(value)  # one of the two may be written
        if step.type:
            expect(value, Kind.TENSOR, "a step with a type", step.span)
            typed = variables.tensor_type(self.scope, step.type)
            value = terms.Typed(step.span, Kind.TENSOR, (value,), typed)
        if step.maybe:
            name = step.names[0]
            if name.text not in self.steps:
                message = f"`maybe` updates an earlier step, and there is no step `{name.text}`"
                hint = f"write `{name.text} = ...` first"
                raise fault("undeclared-variable", message, name.span, hint)
            value = terms.Either(step.span, value.kind, (value, self.steps[name.text]))
        return [value]

    def lookup(self, node: syntax.Name) -> Term:
        term = super().lookup(node)
        if self.outer is None and self.mode is not Mode.TEST and term in self.stale:
            message = f"`{node.text}` may share its storage with `{self.stale[term]}`, now written"
            raise fault("writes", message, node.span, "take the view after the statement")
        return term

    def _checked(self, packet: Any, site: Site) -> Term:
        matching, line = self.mode is Mode.MATCH, self.line
        is_line = line is not None and site.span == line.value.span and self.outer is None
        is_statement = bool(is_line and line and self.may_write and _is_statement(packet, line))
        if not is_statement and (matching or not self.writes_at_all):
            return super()._checked(packet, site)
        # Where anything is written, two calls that read alike may still be two buffers.
        call = calls.check_call(packet, site, self.scope, matching, is_statement)
        self.statements += [call] * is_statement
        return call

    def _statement(self, call: Call, step: syntax.Step) -> list[Term]:
        self.order.append(call)
        op, form = next(iter(call.forms.items()))
        # In a match, `x.add_(y)` has become `add(x, y)`.
        for p in () if calls.is_assert(op) else calls.written(op) or schemas.parameters(op)[:1]:
            if form[p.name].kind is not Kind.NONE:
                self._write(form[p.name], After(call.span, Kind.TENSOR, (call,), p.name))
        count = len(schema_of(op).returns)
        if step.maybe or step.type or len(step.names) not in (0, count):
            message = f"this call writes, and gives {count} results; it takes no `maybe` or type"
            raise fault("wrong-arity", message, step.span)
        return [After(name.span, Kind.TENSOR, (call,), at) for at, name in enumerate(step.names)]

    def _write(self, target: Term, after: After) -> None:
        if isinstance(target, terms.Anything):
            return
        known: dict[str, Term] = {**self.scope.variables, **self.steps}
        *_, base = path = self._views(target)
        new = self._updates(path, after)
        names = [name for term in new for name in known if known[name] is term]
        if not names or target.kind not in (Kind.TENSOR, Kind.ANY):
            message = "a statement can write only to a variable, a named step, or a slice of one"
            raise fault("writes", message, self.scope.place(target))
        variable = next((v for v, now in self.finals.items() if now is base), base)
        if self.mode is Mode.BUILD and base not in new and isinstance(variable, Var):
            message = f"`{names[0]}` may be a view of `{variable.name}`"
            hint = f"write to `{variable.name}` itself, or to a slice of it"
            raise fault("writes", message, self.scope.place(target), hint)
        self.scope.stop_sharing(base)
        for term in known.values():
            if term not in new and _may_overlap(self._views(term), path):
                self.stale[term] = names[0]
        for name in names:
            old, var = known[name], self.scope.variables.get(name)
            self.steps[name] = new[old]
            if var is not None and old in (var, self.finals.get(var)):
                self.finals[var] = new[old]

    def _updates(self, path: list[Term], after: After) -> dict[Term, Term]:
        """The new contents of what is written, and of each tensor that it is a slice of."""
        new: dict[Term, Term] = {path[0]: after}
        for view, source in itertools.pairwise(path):
            taken = self.slices[view][0] if view in self.slices else view
            if isinstance(view, terms.Typed):
                new[source] = new[view]
            elif isinstance(taken, Call) and taken.op in _SCATTERS:
                _, *where = next(iter(taken.forms.values())).values()
                packet, matching = _SCATTERS[taken.op], self.mode is Mode.MATCH
                site = Site(packet.__name__, [source, new[view], *where], after.span)
                scatter = calls.check_call(packet, site, self.scope, matching)
                new[source] = terms.Updated(after.span, Kind.TENSOR, (scatter,))
                self.slices[new[view]] = taken, new[source]
            else:
                break
        return new

    def _views(self, term: Term) -> list[Term]:
        """A term, and each that it may be a view of."""
        path = [term]
        while (last := path[-1]) in self.slices or _is_view(last):
            path.append(self.slices[last][1] if last in self.slices else last.parts[0])
        return path


def _is_statement(packet: Any, line: syntax.Step) -> bool:
    """With a name, `y = x.add_(z)` is a step like any other."""
    writers = [op for op in schemas.overloads(packet) if calls.written(op) or calls.is_assert(op)]
    return bool(writers) and (not line.names or writers[0].namespace != "aten")


def _is_view(term: Term) -> bool:
    match term:
        case terms.Reshape() | terms.Expand() | terms.Cast() | terms.Typed() | terms.Item():
            return True
        case terms.Use():
            return term.pattern.name == "mT"
        case Call():
            return bool(term.args and traits.viewed_arguments(next(iter(term.forms))))
    return False


def _may_overlap(one: list[Term], other: list[Term]) -> bool:
    """Different results of one call, such as the parts of a split, lie apart."""
    if one[-1] is not other[-1]:
        return False
    forks = [[term for term in a if term not in b][-1:] for a, b in ((one, other), (other, one))]
    return not all(fork and isinstance(fork[0], terms.Item) for fork in forks)
