"""Check a written call against the real schemas of an operator."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rewrite.compat.operators import OpOverload, OpOverloadPacket, schema_of, short_name
from rewrite.compiler.builtins.constants import kind_of
from rewrite.compiler.builtins.types import schema_type
from rewrite.compiler.scope import Scope
from rewrite.compiler.terms import Anything, Call, Const, Kind, Seq, Star, Term, same_literal
from rewrite.diagnostics import RuleError, Span, did_you_mean, fault
from rewrite.ops import schemas, traits
from rewrite.ops.schemas import Parameter
from rewrite.replacements.operators import OPERATORS

_Form = dict[str, Term]


class Site(NamedTuple):
    """A call as it is written, with its arguments compiled."""

    name: str
    args: Sequence[Term]
    span: Span
    name_span: Span | None = None
    """None where a sign such as `+` stands for the name."""
    keywords: Mapping[str, tuple[Span, Term]] = {}

    @property
    def at(self) -> Span:
        return self.name_span or self.span

    def by_name(self, names: Sequence[str], aliases: Mapping[str, str]) -> _Form:
        """The arguments of an operator or a pattern that has parameters of these names."""
        given = dict(zip(names, self.args, strict=False))
        for key, (span, term) in self.keywords.items():
            key = aliases.get(key, key)
            if key not in names:
                hint = did_you_mean(key, names, usage(names))
                message = f"`{self.name}` has no argument `{key}`"
                raise fault("unknown-argument", message, span, hint)
            if key in given:
                raise fault("wrong-arity", f"`{key}` is given twice", span)
            given[key] = term
        return given


def usage(names: Sequence[str]) -> str:
    return f"it takes ({', '.join(names)})"


def check_call(
    packet: OpOverloadPacket, site: Site, scope: Scope, matching: bool, is_statement: bool = False
) -> Call:
    """The call, in every overload that it could mean."""
    span, keywords = site.span, site.keywords
    binder = _Binder(span, matching, scope)
    candidates = schemas.overloads(packet)
    if is_statement:
        candidates = [op for op in candidates if written(op) or is_assert(op)]
    elif not matching:
        candidates = [op for op in candidates if not written(op)]
        if not candidates:
            hint = "give the call a line of its own, or use the operator that returns a new tensor"
            raise fault("writes", f"an expression cannot call `{packet}`, which writes", span, hint)
    if not candidates:
        raise fault("unknown-operator", f"`{packet}` never appears in a traced graph", span)

    # A keyword at its default is as good as omitted, also for overloads that do not have it.
    def matters(name: str, term: Term) -> bool:
        same = [p for op in candidates for p in schemas.parameters(op) if p.name == name]
        return not (same and all(_is_default(p, term) for p in same))

    needed = {name: pair for name, pair in keywords.items() if matters(name, pair[1])}
    forms: list[tuple[int, OpOverload, _Form]] = []
    # Without their tracebacks, which would tie this frame and the whole analysis into a cycle.
    faults: list[RuleError] = []
    for op in candidates:
        own = {p.name for p in schemas.parameters(op)}
        given = {name: pair for name, pair in keywords.items() if name in needed or name in own}
        try:
            form = binder.bind(op, site._replace(keywords=given))
        except RuleError as error:
            faults.append(error.with_traceback(None))
            continue
        try:
            forms.append((binder.looseness(op, form), op, form))
        except RuleError as error:
            at = len(faults) if schemas.takes_named_axes(op) else 0
            faults.insert(at, error.with_traceback(None))
            if matching:  # in a graph a number may be a constant tensor, or the reverse
                forms.append((2, op, form))
    if all(looseness == 2 for looseness, _, _ in forms):
        raise faults[0]
    forms.sort(key=lambda entry: entry[0])

    spelled: dict[OpOverload, _Form] = {}
    for _, op, form in forms:
        spelled.setdefault(*(binder.respell(op, form) if matching else (op, form)))
    first, form = next(iter(spelled.items()))
    shown = [p.name for p in schemas.parameters(first) if not _is_default(p, form[p.name])]
    returns = [str(result.type) for result in schema_of(first).returns]
    kind = Kind.TENSOR if returns == ["Tensor"] else Kind.ANY
    terms = tuple(form[name] for name in shown)
    return Call(span, kind, terms, schemas.name_of(first), tuple(shown), spelled)


def expect(term: Term, kind: Kind, what: str, span: Span) -> None:
    if isinstance(term, Star):
        raise fault("wrong-type", "`*` spreads sizes into a shape or a list", span)
    if Kind.ANY not in (kind, term.kind) and term.kind is not kind:
        raise fault("wrong-type", f"{what} needs {kind.value}, not {term.kind.value}", span)


def written(op: OpOverload) -> list[Parameter]:
    return [p for p in schemas.parameters(op) if p.written]


def is_assert(op: OpOverload) -> bool:
    return schemas.name_of(op) in traits.ASSERTS


def literal(term: Term) -> Any:
    """The Python value of a constant or a list of constants, or else the term itself."""
    if isinstance(term, Const):
        return term.value
    if isinstance(term, Seq) and all(isinstance(item, Const) for item in term.args):
        return [literal(item) for item in term.args]
    return term


def _is_default(p: Parameter, term: Term) -> bool:
    if p.required and not p.optional:
        return False
    return same_literal(schemas.plain_form(p, literal(term)), schemas.plain_form(p, p.default))


class _Binder:
    def __init__(self, span: Span, matching: bool, scope: Scope) -> None:
        self.span, self.matching = span, matching
        self.share, self.place = scope.share, scope.place

    def bind(self, op: OpOverload, site: Site) -> _Form:
        params, name = schemas.parameters(op), site.name
        names, positional = [p.name for p in params], [p for p in params if not p.keyword_only]
        if len(positional) == 2 and positional[1].type == "List[int]":
            site = site._replace(args=[*site.args[:1], *pack(site.args[1:], self.span, self.share)])
        for arg in (args := site.args):
            expect(arg, Kind.ANY, f"`{name}`", self.place(arg))
        if len(args) > len(positional):
            message = f"`{name}` takes at most {len(positional)} positional arguments"
            raise fault("wrong-arity", message, self.place(args[len(positional)]), usage(names))
        form = site.by_name(names, {"input": "self"} if "self" in names else {})
        for p in params:
            if p.name not in form and p.required and not p.optional:
                raise fault("wrong-arity", f"`{name}` needs `{p.name}`", self.span, usage(names))
        if self.matching and op.namespace == "rewrite" and name in OPERATORS:
            form = {hint: Anything(self.span, Kind.ANY) for hint in OPERATORS[name].hints} | form
        return {p.name: self._normal(p, form.get(p.name)) for p in params}

    def _normal(self, p: Parameter, term: Term | None) -> Term:
        if term is None or _is_default(p, term):
            return self._constant(schemas.plain_form(p, p.default))
        if p.type == "List[int]" and term.kind is Kind.NUMBER:
            term = self.share(Seq(self.place(term), Kind.LIST, (term,)))
        if p.length and isinstance(term, Seq) and [a.kind for a in term.args] == [Kind.NUMBER]:
            term = self.share(Seq(self.place(term), Kind.LIST, term.args * p.length))
        return term

    def _constant(self, value: Any) -> Term:
        if isinstance(value, list):
            return self.share(Seq(self.span, Kind.LIST, tuple(map(self._constant, value))))
        return self.share(Const(self.span, kind_of(value), value))

    def looseness(self, op: OpOverload, form: _Form) -> int:
        """0 if every argument has its parameter's type, 1 if a number stands for a tensor."""
        loose = 0
        has_tensor = any(term.kind in (Kind.TENSOR, Kind.ANY) for term in form.values())
        takes_numbers = has_tensor and (
            self.matching or schemas.name_of(op) in traits.TAKES_NUMBERS
        )
        for p in schemas.parameters(op):
            term = form[p.name]
            accepted = schema_type(p.type).kinds
            values = literal(term) if isinstance(literal(term), list) else [literal(term)]
            if p.type in ("int", "List[int]") and any(isinstance(v, float) for v in values):
                message = f"`{p.name}` of `{short_name(op)}` takes whole numbers"
                raise fault("wrong-type", message, self.place(term))
            if term.kind in (*accepted, Kind.ANY) or (term.kind is Kind.NONE and p.optional):
                continue
            if p.type == "Tensor" and term.kind in (Kind.NUMBER, Kind.FLAG) and takes_numbers:
                loose = 1
                continue
            wanted = accepted[0].value if accepted else f"a {p.type}"
            message = f"`{p.name}` of `{short_name(op)}` takes {wanted}, not {term.kind.value}"
            raise fault("wrong-type", message, self.place(term))
        return loose

    def respell(self, op: OpOverload, form: _Form) -> tuple[OpOverload, _Form]:
        values = {name: t.value if isinstance(t, Const) else t for name, t in form.items()}
        op, values = schemas.respell(op, values)
        return op, {n: v if isinstance(v, Term) else self._constant(v) for n, v in values.items()}


def pack(sizes: Sequence[Term], span: Span, share: Callable[[Term], Term]) -> Sequence[Term]:
    """`x.reshape(a, *B)` is `x.reshape([a, *B])`."""
    if len(sizes) > 1 or (sizes and (isinstance(sizes[0], Star) or sizes[0].kind is Kind.NUMBER)):
        return [share(Seq(span, Kind.LIST, tuple(sizes)))]
    return sizes
