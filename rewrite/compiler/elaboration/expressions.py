"""Expressions to terms: names are resolved and calls are checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rewrite.compat.operators import OpOverloadPacket, schema_of
from rewrite.compiler import terms
from rewrite.compiler.builtins import constants
from rewrite.compiler.builtins.callbacks import Callback
from rewrite.compiler.builtins.record import BUILTINS, Builtin, Mode, function_names
from rewrite.compiler.elaboration import calls
from rewrite.compiler.elaboration.calls import Site, expect
from rewrite.compiler.scope import Scope
from rewrite.compiler.terms import Apply, Const, Kind, Pattern, Term
from rewrite.diagnostics import Span, did_you_mean, fault
from rewrite.dsl import syntax
from rewrite.ops import schemas, traits

COMPUTED = (terms.Var, Const, Apply, terms.Seq, terms.Star, terms.Loop)
_MIRRORED = {"==": "eq", "!=": "ne", "<": "gt", ">": "lt", "<=": "ge", ">=": "le"}
_ARITHMETIC = ("+", "-", "*", "/", "//", "%", "**")
_OPERAND_KINDS = {"and": Kind.FLAG, "or": Kind.FLAG}
_OPERAND_KINDS |= dict.fromkeys(("<", "<=", ">", ">="), Kind.NUMBER)
NAMESPACES = {"": "aten", "torch": "aten", "fused": "rewrite"}


class AlreadyReported(Exception):
    """An expression uses a pattern whose own fault is among the findings."""


@dataclass
class Expressions:
    """Compiles the expressions of one block. `steps` are the names that it has assigned."""

    scope: Scope
    mode: Mode
    steps: dict[str, Term] = field(default_factory=dict)
    matched: frozenset[str] = frozenset()  # steps of the match, which are out of reach here
    named: dict[str, Span] = field(default_factory=dict)  # where each step is first assigned

    def compile(self, node: syntax.Expression) -> Term:
        if isinstance(node, syntax.Name) and (definition := self.definition(node.text)):
            self.scope.link(node.span, definition)
        term = self._term(node)
        self.scope.places[term] = node.span
        return term

    def definition(self, name: str) -> Span | None:
        declared = self.scope.variables.get(name) or self.scope.settings.get(name)
        return self.named.get(name) or (declared.span if declared else None)

    def _operands(self, nodes: Sequence[syntax.Expression]) -> list[Term]:
        """A fault in an operand is shown at the operand, and not where another one repeats it."""
        found = list(map(self.compile, nodes))
        self.scope.places.update(zip(found, (node.span for node in nodes), strict=True))
        return found

    def _term(self, node: syntax.Expression) -> Term:
        match node:
            case syntax.Name():
                return self.lookup(node)
            case syntax.Number():
                number = int(node.text) if node.text.isdigit() else float(node.text)
                return self.constant(number, node.span)
            case syntax.String():
                return self.constant(node.value, node.span)
            case syntax.Dots():
                return terms.Star(node.span, Kind.LIST, (self._anything(node.span),))
            case syntax.Star():
                return self.star(self.compile(node.operand), node.span)
            case syntax.List():
                items = tuple(map(self.compile, node.items))
                return self.scope.share(terms.Seq(node.span, Kind.LIST, items))
            case syntax.Unary():
                return self._unary(node)
            case syntax.Binary():
                return self._binary(node)
            case syntax.Conditional():
                return self._conditional(node)
            case syntax.Attribute():
                return self._attribute(node)
            case syntax.Index(indices=(index,)):
                return self.item(self.compile(node.owner), self.compile(index), node.span)
            case syntax.Call():
                return self._call(node)
        raise fault("misplaced", "a type or a default cannot slice or loop", node.span)

    def constant(self, value: Any, span: Span) -> Term:
        return self.scope.share(Const(span, constants.kind_of(value), value))

    def star(self, items: Term, span: Span) -> Term:
        expect(items, Kind.LIST, "`*`", span)
        return self.scope.share(terms.Star(span, Kind.LIST, (items,)))

    def item(self, owner: Term, index: Term, span: Span) -> Term:
        expect(index, Kind.NUMBER, "an index", span)
        if owner.kind is Kind.TENSOR:
            raise fault("wrong-type", "a tensor cannot be unpacked", span, "use `unbind`")
        expect(owner, Kind.LIST, "indexing", span)
        if isinstance(owner, terms.Call):
            return self.scope.share(terms.Item(span, Kind.TENSOR, (owner, index)))
        kind = Kind.TENSOR if holds_tensors(owner) else Kind.ANY
        return self._apply("[]", kind, [owner, index], span)

    def unpacked(self, owner: Term, names: Sequence[syntax.Name], span: Span) -> list[Term]:
        """The values of `a, b = owner`. As in Python, there must be just as many as names."""
        count = len(names)
        numbered = [(self.constant(at, name.span), name.span) for at, name in enumerate(names)]
        items = [self.item(owner, *pair) for pair in numbered]
        known = _length(owner)
        if known is not None and known != count:
            message = f"{count} names cannot take {known} values"
            raise fault("wrong-arity", message, span, "name each, or pick one as in `op(x)[0]`")
        if known is not None:
            return items
        if isinstance(owner, terms.Call):
            counted = (terms.Item(at, Kind.TENSOR, (owner, index), count) for index, at in numbered)
            return list(map(self.scope.share, counted))
        whole = self._apply("unpack", Kind.LIST, [owner, self.constant(count, span)], span)
        return [self.item(whole, *pair) for pair in numbered]

    def _anything(self, span: Span) -> Term:
        if self.mode is not Mode.MATCH:
            raise fault("misplaced", f"{self.mode.value} cannot leave a value open", span)
        return terms.Anything(span, Kind.ANY)

    def lookup(self, node: syntax.Name) -> Term:
        name = node.text
        if found := self.steps.get(name) or self.scope.variables.get(name):
            return found
        if name in self.scope.settings and name not in self.matched:
            if isinstance(value := self.scope.settings[name].value, Callback):
                raise fault("wrong-type", f"`{name}` is a function, so call it", node.span)
            return self.constant(value, node.span)
        if name in constants.CONSTANTS and name not in self.matched:
            return self.constant(constants.CONSTANTS[name], node.span)
        if name == "_":
            return self._anything(node.span)
        if name in self.matched:
            message = f"`{name}` is a step of the match, which {self.mode.value} cannot use"
            hint = "compute it again, or give the step a type and use that"
            raise fault("undeclared-variable", message, node.span, hint)
        known = [*self.steps, *self.scope.variables, *constants.RESERVED]
        hint = did_you_mean(name, known, "declare it as a parameter or with `given`")
        raise fault("undeclared-variable", f"`{name}` is not declared", node.span, hint)

    def _is_tensor(self, term: Term) -> bool:
        # An untyped variable in a match is taken for a tensor. Elsewhere its value decides.
        return term.kind is Kind.TENSOR or (self.mode is Mode.MATCH and term.kind is Kind.ANY)

    def _unary(self, node: syntax.Unary) -> Term:
        operand = self.compile(node.operand)
        if node.operator == "not":
            expect(operand, Kind.FLAG, "`not`", node.span)
            return self._apply("not", Kind.FLAG, [operand], node.span)
        if self._is_tensor(operand):
            return self._named(Site("neg", [operand], node.span))
        expect(operand, Kind.NUMBER, "`-`", node.span)
        if isinstance(operand, Const):
            return self.constant(-operand.value, node.span)
        return self._apply("neg", operand.kind, [operand], node.span)

    def _binary(self, node: syntax.Binary) -> Term:
        sign, span = node.operator, node.span
        args, on_tensors = self._operands([node.left, node.right]), BUILTINS[sign].on_tensors
        kinds = {arg.kind for arg in args}
        if on_tensors and (sign == "@" or any(map(self._is_tensor, args))):
            if sign in _MIRRORED and args[0].kind is Kind.NUMBER:
                # Python runs `c < x` as `x > c`. A graph may also have `c` as a constant tensor.
                term = self._named(Site(_MIRRORED[sign], args[::-1], span))
                if self.mode is not Mode.MATCH or _MIRRORED[sign] == on_tensors:
                    return term
                written = self._named(Site(on_tensors, args, span))
                return terms.Either(span, Kind.TENSOR, (written, term), is_maybe=False)
            term = self._named(Site(on_tensors, args, span))
            if sign == "/" and self.mode is Mode.MATCH and args[0].kind is Kind.NUMBER:
                # Python traces `c / x` as `x.reciprocal() * c`.
                inverse = self._named(Site("reciprocal", args[1:], span))
                traced = self._named(Site("mul", [inverse, args[0]], span))
                return terms.Either(span, Kind.TENSOR, (term, traced), is_maybe=False)
            return term
        if sign in _ARITHMETIC:
            if not (Kind.LIST in kinds and sign in ("+", "*")):
                for arg in args:
                    expect(arg, Kind.NUMBER, f"`{sign}`", span)
            kind = next(k for k in (Kind.LIST, Kind.ANY, Kind.NUMBER) if k in kinds)
            return self._apply(sign, kind, args, span)
        if sign in ("is", "is not") and args[1].kind is not Kind.NONE:
            raise fault("wrong-type", f"`{sign}` compares with None only", span, "use `==`")
        if sign in ("in", "not in"):
            is_text = args[1].kind is Kind.STRING
            expect(args[not is_text], Kind.STRING if is_text else Kind.LIST, f"`{sign}`", span)
        for arg in args:
            expect(arg, _OPERAND_KINDS.get(sign, Kind.ANY), f"`{sign}`", span)
        return self._apply(sign, Kind.FLAG, args, span)

    def _conditional(self, node: syntax.Conditional) -> Term:
        args = [self.compile(part) for part in (node.test, node.then, node.otherwise)]
        expect(args[0], Kind.FLAG, "a condition", node.test.span)
        return self._apply("if", _common(args[1:]), args, node.span)

    def _attribute(self, node: syntax.Attribute) -> Term:
        name, owner = node.name.text, self.compile(node.owner)
        if name == "mT":
            return self._named(Site("mT", [owner], node.span, node.name.span))
        if f".{name}" not in BUILTINS:
            hint = did_you_mean(name, [*(key[1:] for key in BUILTINS if key[0] == "."), "mT"])
            raise fault("unknown-attribute", f"no attribute `{name}`", node.name.span, hint)
        return self._function(f".{name}", Site(name, [owner], node.span))

    def _call(self, node: syntax.Call) -> Term:
        callee = node.callee
        given = self._operands([*node.args, *(keyword.value for keyword in node.keywords)])
        args, keywords = given[: len(node.args)], {}
        for keyword, term in zip(node.keywords, given[len(args) :], strict=True):
            if keyword.name.text in keywords:
                raise fault("wrong-arity", f"`{keyword.name.text}` is given twice", keyword.span)
            keywords[keyword.name.text] = (keyword.name.span, term)
        if isinstance(callee, syntax.Name):
            site = Site(callee.text, args, node.span, callee.span, keywords)
            setting = self.scope.settings.get(callee.text)
            if setting and isinstance(setting.value, Callback):
                return self._ask(setting.value, site)
            return self._named(site)
        if not isinstance(callee, syntax.Attribute):
            raise fault("wrong-type", "only operators and patterns can be called", callee.span)
        name, owner = callee.name.text, callee.owner
        if isinstance(owner, syntax.Name) and self.is_namespace(owner.text):
            return self._operator(owner.text, Site(name, args, node.span, callee.span, keywords))
        places = {term: self.scope.place(term) for term in given}
        args.insert(0, self.compile(owner))
        self.scope.places |= places
        if name in constants.CAST_METHODS and not given:
            name, args = (
                "to",
                [*args, self.constant(constants.CAST_METHODS[name], callee.name.span)],
            )
        return self._named(Site(name, args, node.span, callee.name.span, keywords))

    def _ask(self, callback: Callback, site: Site) -> Term:
        self.scope.link(site.at, callback.span)
        if self.mode is not Mode.TEST or site.keywords:
            message = f"`{site.name}` is called only in a condition, with arguments by position"
            raise fault("misplaced", message, site.span)
        for arg in site.args:
            expect(arg, Kind.ANY, f"`{site.name}`", site.span)
        args = [self.constant(callback, site.span), *site.args]
        return self._apply("ask", Kind.ANY, args, site.span)

    def is_namespace(self, name: str) -> bool:
        if name in self.steps or name in self.scope.variables or name in self.matched:
            return False
        # A near miss of a variable is a typo, not a library that nobody has loaded.
        variables = [*self.steps, *self.scope.variables]
        return name in ("aten", "fused", "torch") or bool(
            not did_you_mean(name, variables) or schemas.names_in(name)
        )

    def _named(self, site: Site) -> Term:
        """A call by a bare name: a pattern, a function of the language, or an ATen operator."""
        name, args = site.name, site.args
        pattern = self.scope.patterns.get(name)
        if pattern and self.mode is Mode.MATCH:
            return self._use(pattern, site)
        if not site.keywords and _fits(BUILTINS.get(f"{name}/{len(args)}"), args):
            return self._function(f"{name}/{len(args)}", site)
        if name in BUILTINS and _is_meant(BUILTINS[name], args):
            return self._function(name, site)
        if pattern and not schemas.find("aten", name):
            message = f"`{name}` is a pattern, which {self.mode.value} cannot use"
            raise fault("misplaced", message, site.at, "call the operators that you want")
        return self._operator("", site)

    def _operator(self, space: str, site: Site) -> Term:
        name, namespace = site.name, NAMESPACES.get(space, space)
        if (packet := schemas.find(namespace, name)) is None:
            if not space and name in self.scope.broken:
                raise AlreadyReported
            known = schemas.names_in(namespace)
            if not space:
                known |= {*self.scope.patterns, *function_names()}
            unloaded = f"`{space}` is not declared, and no library of that name is loaded"
            hint = did_you_mean(name, known) if known else unloaded
            full = f"{space}.{name}" if space else name
            raise fault("unknown-operator", f"no operator `{full}`", site.at, hint)
        self.scope.link(site.at, packet, site.name_span is not None)
        if self.mode is Mode.TEST:
            hint = "conditions are about sizes, scalars, dtypes and devices"
            raise fault("misplaced", "a condition cannot compute with tensors", site.span, hint)
        if namespace == "aten" and (term := self._structural(site)):
            return self.scope.share(term)
        return self._checked(packet, site)

    def _checked(self, packet: OpOverloadPacket, site: Site) -> Term:
        return self.scope.share(calls.check_call(packet, site, self.scope, self.mode is Mode.MATCH))

    def _structural(self, site: Site) -> Term | None:
        """Reshapes, expands and casts stand for their effect, not for one operator."""
        name, args, keywords, span = site.name, site.args, site.keywords, site.span
        if not (args and (name in ("expand", "to") or f"aten.{name}" in traits.PLAIN_RESHAPES)):
            return None
        named = [t for key, (_, t) in keywords.items() if key in ("shape", "size", "dtype")]
        rest = [*calls.pack(args[1:], span, self.scope.share), *named]
        if len(rest) != 1 or len(named) != len(keywords):
            return None
        if rest[0].kind not in (Kind.DTYPE if name == "to" else Kind.LIST, Kind.ANY):
            return None
        expect(args[0], Kind.TENSOR, f"`{name}`", span)
        made = {"to": terms.Cast, "expand": terms.Expand}.get(name, terms.Reshape)
        return made(span, Kind.TENSOR, (args[0], rest[0]))

    def _function(self, name: str, site: Site) -> Term:
        function, args, span = BUILTINS[name], site.args, site.span
        takes = function.takes or ()
        if site.keywords or len(args) != len(takes):
            usage = ", ".join(kind.value for kind in takes)
            raise fault("wrong-arity", f"`{name}` takes {usage}, by position", span)
        for arg, kind in zip(args, takes, strict=True):
            expect(arg, kind, f"`{name}`", span)
        if function.only_in and self.mode is not function.only_in:
            raise fault("misplaced", f"`{name}` belongs in {function.only_in.value}", span)
        return self._apply(name, function.gives or _common(args), args, span)

    def _apply(self, function: str, kind: Kind, args: Sequence[Term], span: Span) -> Term:
        if self.mode is Mode.MATCH:
            for part in terms.post_order(args, terms.operands):
                if not isinstance(part, COMPUTED):
                    message = f"in a match, `{function}` works on variables and constants only"
                    raise fault("misplaced", message, self.scope.place(part))
        return self.scope.share(Apply(span, kind, tuple(args), function))

    def _use(self, pattern: Pattern, site: Site) -> Term:
        self.scope.link(site.at, pattern.span, site.name_span is not None)
        params, span = {param.name: param for param in pattern.params}, site.span
        names, usage = list(params), calls.usage(list(params))
        if len(site.args) > len(names):
            message = f"`{pattern.name}` takes at most {len(names)} arguments"
            raise fault("wrong-arity", message, span, usage)
        aliases = {}
        if pattern in self.scope.spellings:  # these also go by the operator's own names
            aliases = {"input": names[0], "self": names[0], "other": names[-1]}
        given = site.by_name(names, aliases)
        for key, (at, _) in site.keywords.items():
            self.scope.link(at, params[aliases.get(key, key)].span)
        full = []
        for param in pattern.params:
            default = param.declared.default
            if param.name not in given and default is None:
                raise fault("wrong-arity", f"`{pattern.name}` needs `{param.name}`", span, usage)
            arg = given.get(param.name) or self.constant(default and default.value, span)
            if arg.kind is not Kind.NONE or default is None:
                expect(arg, param.kind, f"`{param.name}` of `{pattern.name}`", span)
            full.append(arg)
        # A pattern may also name a family of constants, but an untyped one stands for tensors.
        kind = Kind.TENSOR if pattern.result else Kind.ANY
        return self.scope.share(terms.Use(span, kind, tuple(full), pattern))


def operator_named(space: str, name: str) -> OpOverloadPacket | None:
    return schemas.find(NAMESPACES.get(space, space), name)


def _length(term: Term) -> int | None:
    """How many items or results a term has, if the text settles that."""
    if isinstance(term, terms.Seq) and not any(type(arg) is terms.Star for arg in term.args):
        return len(term.args)
    counts = {len(schema_of(op).returns) for op in term.forms} if type(term) is terms.Call else {1}
    return counts.pop() if len(counts) == 1 and counts != {1} else None


def _common(args: Sequence[Term]) -> Kind:
    kinds = {arg.kind for arg in args} - {Kind.NONE}
    return kinds.pop() if len(kinds) == 1 else Kind.ANY


def holds_tensors(items: Term) -> bool:
    return isinstance(items, terms.Var) and getattr(items.declared.type, "many", False)


def _fits(builtin: Builtin | None, args: Sequence[Term]) -> bool:
    """Whether the text shows that a function is meant. A list must be known to be one."""
    return builtin is not None and all(
        kind in (arg.kind, Kind.ANY) or (arg.kind is Kind.ANY and not builtin.on_tensors)
        for kind, arg in zip(builtin.takes or (), args, strict=True)
    )


def _is_meant(builtin: Builtin, args: Sequence[Term]) -> bool:
    """Whether a call means a function of the language, and not the ATen operator of its name."""
    if builtin.takes is None:
        return False
    tensors = (Kind.TENSOR, Kind.ANY) if Kind.NUMBER in builtin.takes else (Kind.TENSOR,)
    return not (builtin.on_tensors and any(arg.kind in tensors for arg in args))
