"""Subscripts, comprehensions, operator variables and `matches`."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field, replace

from rewrite.compiler import binding, terms
from rewrite.compiler.builtins.record import Mode
from rewrite.compiler.elaboration.calls import Site, expect
from rewrite.compiler.elaboration.expressions import COMPUTED, Expressions, holds_tensors
from rewrite.compiler.terms import Case, Condition, Const, Declaration, Kind, Term, Use, Var
from rewrite.diagnostics import Span, fault
from rewrite.dsl import syntax
from rewrite.dsl.printer import print_expression

_NUMBERS = ("range", "range/2", ".shape", "stride/1", "broadcast", "elements/1")


@dataclass
class Lists(Expressions):
    """A fragment inside an expression is compiled as a pattern, with an `outer` compiler.

    What it takes from there is `captured` as a parameter.
    """

    outer: Lists | None = None
    captured: dict[Term, Var] = field(default_factory=dict)
    asked: dict[str, Term] = field(default_factory=dict)  # steps that a condition may ask about

    def condition(self, node: syntax.Expression, why: str | None = None) -> Condition:
        """This compiler is that of the match."""
        asking = replace(self, mode=Mode.TEST, steps={}, asked=dict(self.steps))
        test = asking.compile(node)
        expect(test, Kind.FLAG, "a condition", node.span)
        return Condition(node.span, test, print_expression(node), why)

    def _term(self, node: syntax.Expression) -> Term:
        match node:
            case syntax.Loop():
                return self._loop(node)
            case syntax.Index():
                return self._subscripted(self.compile(node.owner), node)
            case syntax.Call(callee=syntax.Name() as name) if self._is_operator(name.text):
                return self._invoke(self.compile(name), node)
            case syntax.Call(callee=syntax.Name(text="matches")) if self.mode is Mode.TEST:
                return self._matches(node)
        return super()._term(node)

    def lookup(self, node: syntax.Name) -> Term:
        name = node.text
        if name in self.asked and name not in (*self.steps, *self.scope.variables):
            step = self.asked[name]
            if isinstance(step, COMPUTED):
                return step
            return self.scope.share(terms.Matched(node.span, step.kind, (step,)))
        if self.outer is None or name in self.steps or name == "_":
            return super().lookup(node)
        term = self.outer.lookup(node)
        return term if isinstance(term, Const) else self._captured(term, name)

    def _captured(self, term: Term, name: str) -> Var:
        if term not in self.captured:
            declared = term.declared if isinstance(term, Var) else Declaration()
            # The type of a tensor is checked where its sizes have their names.
            if not isinstance(declared.type, str):
                declared = Declaration(None, declared.default)
            self.captured[term] = Var(term.span, term.kind, name, declared=declared)
        return self.captured[term]

    def is_namespace(self, name: str) -> bool:
        is_known = name in self.asked or (self.outer and not self.outer.is_namespace(name))
        return not is_known and super().is_namespace(name)

    # Operator variables

    def _is_operator(self, name: str) -> bool:
        found = self.steps.get(name) or self.scope.variables.get(name)
        return found is not None and found.kind is Kind.FUNCTION

    def _invoke(self, function: Term, node: syntax.Call) -> Term:
        if node.keywords or not node.args or self.mode is Mode.TEST:
            message = (
                "an operator variable is called on tensors, by position, and not in a condition"
            )
            raise fault("misplaced", message, node.span)
        operands = self.compile(syntax.List(node.span, node.args))
        for operand in operands.parts:
            if not isinstance(operand, terms.Star):
                expect(operand, Kind.TENSOR, "an operator variable", self.scope.place(operand))
        if self.mode is Mode.MATCH:
            return terms.Invoke(node.span, Kind.TENSOR, (function, operands))
        return self._apply("call", Kind.TENSOR, [function, operands], node.span)

    # Subscripts

    def _subscripted(self, owner: Term, node: syntax.Index) -> Term:
        first, span = node.indices[0], node.span
        is_open = self.mode is Mode.MATCH and isinstance(owner, Var | Use)
        is_tensor = owner.kind is Kind.TENSOR or len(node.indices) > 1
        if is_tensor or isinstance(first, syntax.Dots) or _is_none(first):
            return self._part_of_tensor(owner, node)
        if not isinstance(first, syntax.Slice):
            return self.item(owner, self.compile(first), span)
        if is_open and owner.kind is Kind.ANY:
            return self._part_of_tensor(owner, node)
        expect(owner, Kind.LIST, "a slice", span)
        bounds = [self._bound(part, span) for part in (first.start, first.stop, first.step)]
        if self.mode is Mode.MATCH and isinstance(owner, terms.Call):
            if first.step:
                raise fault("misplaced", "in a match, a slice of results takes no step", span)
            return self.scope.share(terms.Some(span, Kind.LIST, (owner, *bounds[:2])))
        kind = Kind.LIST if isinstance(owner, terms.Call) else owner.kind
        return self._apply("[:]", kind, [owner, *bounds], span)

    def _bound(
        self, node: syntax.Expression | None, span: Span, open_end: int | None = None
    ) -> Term:
        """A graph may write an open end of a slice as None or as a number."""
        if node is not None:
            bound = self.compile(node)
            if bound.kind is not Kind.NONE:
                expect(bound, Kind.NUMBER, "a slice", node.span)
            return bound
        if self.mode is not Mode.MATCH or open_end is None:
            return self.constant(None, span)
        options = self.constant(open_end, span), self.constant(None, span)
        return terms.Either(span, Kind.NUMBER, options, is_maybe=False)

    def _part_of_tensor(self, tensor: Term, node: syntax.Index) -> Term:
        """The calls that tracing records. Axes after `...` are counted from the end."""
        expect(tensor, Kind.TENSOR, "this subscript", node.span)
        dots = [at for at, index in enumerate(node.indices) if isinstance(index, syntax.Dots)]
        if len(dots) > 1:
            raise fault("misplaced", "a subscript may have one `...`", node.indices[dots[1]].span)
        axis, span = 0, node.span
        for at, index in enumerate(node.indices):
            if dots and at > dots[0]:
                later = sum(not _is_none(other) for other in node.indices[at + 1 :])
                axis = -1 - later
            args, name = [tensor, self.constant(axis, span)], "unsqueeze"
            if isinstance(index, syntax.Dots) or index == syntax.Slice(span, None, None):
                axis += 1
                continue
            if isinstance(index, syntax.Slice):
                args.append(self._bound(index.start, span, 0))
                args.append(self._bound(index.stop, span, sys.maxsize))
                args, name = [*args, self.compile(index.step)] if index.step else args, "slice"
            elif not _is_none(index):
                args, name = [*args, self.compile(index)], "select"
                expect(args[-1], Kind.NUMBER, "an index", index.span)
            tensor = self._operator("aten", Site(name, args, span))
            axis += name != "select"
        return tensor

    # Comprehensions and fragments

    def _loop(self, node: syntax.Loop) -> Term:
        source, written = node.source, [node.source]
        if isinstance(source, syntax.Call) and source.callee == syntax.Name(source.span, "zip"):
            written = [*source.args, *(keyword.value for keyword in source.keywords)]
        if len(written) != len(node.names):
            message = f"{len(node.names)} names cannot take the items of {len(written)} lists"
            raise fault("wrong-arity", message, source.span, "for several, write `in zip(a, b)`")
        sources = [self.compile(part) for part in written]
        for term, part in zip(sources, written, strict=True):
            expect(term, Kind.LIST, "`for`", part.span)
        items = tuple(map(_item_of, sources, node.names))
        names = {var.name: var for var in items if var.name != "_"}
        places = {name: var.span for name, var in names.items()}
        for place in places.values():
            self.scope.link(place, place)
        inside = replace(self, steps=self.steps | names, named=self.named | places)
        if self.mode is Mode.MATCH:
            use = inside.fragment(node.body, node.test, node.span)
            body = terms.post_order([use.pattern.cases[0].body], terms.operands)
            if not all(isinstance(term, COMPUTED) for term in (*body, *sources)):
                return terms.Each(node.span, Kind.LIST, tuple(sources), items, use)
        test = self.constant(True, node.span)
        if node.test:
            asking = inside if self.mode is Mode.TEST else replace(inside, mode=Mode.TEST)
            test = asking.compile(node.test)
            expect(test, Kind.FLAG, "a condition", node.test.span)
        return terms.Loop(node.span, Kind.LIST, (inside.compile(node.body), test, *sources), items)

    def fragment(self, body: syntax.Expression, test: syntax.Expression | None, span: Span) -> Use:
        inner = replace(self, mode=Mode.MATCH, steps={}, outer=self, captured={}, asked={})
        matched = inner.compile(body)
        condition = inner.condition(test) if test else None
        params = tuple(inner.captured.values())
        pattern = terms.Pattern(span, print_expression(body), None, params, params, None)
        pattern.cases = (Case(span, matched, condition, (), ()),)
        pattern.inputs = frozenset(params) - binding.bound_by(matched)
        return Use(span, Kind.TENSOR, tuple(inner.captured), pattern)

    def _matches(self, node: syntax.Call) -> Term:
        if len(node.args) != 2 or node.keywords:
            raise fault("wrong-arity", "`matches` takes a tensor and a fragment", node.span)
        value = self.compile(node.args[0])
        expect(value, Kind.TENSOR, "`matches`", node.args[0].span)
        use = self.fragment(node.args[1], None, node.args[1].span)
        return terms.Matches(node.span, Kind.FLAG, (value, use))


def _is_none(node: syntax.Expression) -> bool:
    return node == syntax.Name(node.span, "None")


def _item_of(items: Term, name: syntax.Name) -> Var:
    """The variable of a comprehension has the type of its list's items."""
    declared = items.declared if isinstance(items, Var) else Declaration()
    if isinstance(declared.type, terms.TensorType):
        declared = Declaration(replace(declared.type, many=False), declared.default)
    else:
        item = {"Ints": "Int", "Dims": "Int", "Scalars": "Scalar"}.get(declared.type or "")
        declared = Declaration(item)
    return Var(name.span, _item_kind(items), name.text, declared=declared, is_item=True)


def _item_kind(items: Term) -> Kind:
    match items:
        case Var() if not holds_tensors(items):
            return Kind.NUMBER if isinstance(items.declared.type, str) else Kind.ANY
        case Var() | terms.Call() | terms.Some() | terms.Each():
            return Kind.TENSOR
        case terms.Loop():
            return items.args[0].kind
        case terms.Apply(function="[:]" | "reversed/1" | "sorted/1"):
            return _item_kind(items.args[0])
        case terms.Apply(function="users/1"):
            return Kind.FUNCTION
    return Kind.NUMBER if getattr(items, "function", None) in _NUMBERS else Kind.ANY
