"""Check a whole file. Every fault is collected, so that one run reports them all."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rewrite.compiler import axes, binding, terms
from rewrite.compiler.builtins import constants
from rewrite.compiler.builtins.callbacks import Callback
from rewrite.compiler.builtins.record import Mode
from rewrite.compiler.builtins.types import VALUE_TYPES
from rewrite.compiler.elaboration import variables
from rewrite.compiler.elaboration.blocks import Block
from rewrite.compiler.elaboration.calls import expect
from rewrite.compiler.elaboration.decorators import Decorators
from rewrite.compiler.elaboration.expressions import COMPUTED, AlreadyReported
from rewrite.compiler.scope import Link, Scope
from rewrite.compiler.terms import Case, Condition, Const, Kind, Pattern, Rule, Term
from rewrite.diagnostics import Diagnostic, RuleError, Source, Span, did_you_mean, fault
from rewrite.dsl import syntax
from rewrite.dsl.recovery import Trees, parse_leniently

Importer = Callable[[syntax.Import], Mapping[str, Pattern]]

# `a @ b` and `x.mT` use the patterns of these names, which every file sees.
SPELLINGS = ("matmul", "mT")
_STAND_INS = {Kind.NUMBER: 1, Kind.FLAG: False, Kind.STRING: "", Kind.LIST: [1]}


@dataclass
class Analysis:
    """What is known of one file. Loading and `lint` both start from this.

    With `faults`, it holds only the rules that none of them affects.
    """

    source: Source
    tree: syntax.File
    faults: list[Diagnostic]
    origin: terms.Origin
    patterns: dict[str, Pattern] = field(default_factory=dict)
    rules: list[Rule] = field(default_factory=list)
    settings: dict[str, Const] = field(default_factory=dict)
    variables: list[terms.Var] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    """An expression with a fault has only some of its links."""
    imported: dict[Diagnostic, Span] = field(default_factory=dict)
    """The faults that an import has brought, each with that import."""


def analyse(
    source: Source,
    spellings: Mapping[str, Pattern],
    importer: Importer,
    most_errors: int,
    params: Mapping[str, Any],
    origin: terms.Origin,
    trees: Trees | None = None,
) -> Analysis:
    """Parse and check rule text. After `most_errors` syntax errors, the rest goes unchecked."""
    tree, faults, lost = parse_leniently(source, most_errors, trees)
    found = Analysis(source, tree, faults, origin)
    top = Scope(dict(spellings), frozenset(spellings.values()), lost, found.settings, found.links)
    return _Checker(found, top, importer, params).check()


@dataclass
class _Checker:
    analysis: Analysis
    top: Scope  # the names that the whole file sees
    importer: Importer
    params: Mapping[str, Any]
    defined: dict[tuple[str, str], Span] = field(default_factory=dict)
    faulty: set[Pattern] = field(default_factory=set)
    failures: int = 0

    def check(self) -> Analysis:
        file, declared = self.analysis.tree, []
        for item in file.items:
            if isinstance(item, syntax.Setting):
                with self._collecting():
                    self._setting(item)
        for item in file.items:
            with self._collecting():
                if isinstance(item, syntax.Import):
                    self.top.broken.update(name.text for name in item.names)
                    self._import(item)
                elif isinstance(item, syntax.Pattern):
                    self.top.broken.add(item.name.text)
                    declared.append((item, *self._signature(item)))
        self.top.broken -= self.top.patterns.keys()
        compiled = []
        for item, pattern, scope in declared:
            before = self.failures
            pattern.cases = tuple(self._cases(item, pattern, scope))
            if self.failures == before:
                compiled.append(pattern)
        binding.find_inputs(compiled)
        self.faulty = {pattern for _, pattern, _ in declared}
        for pattern in compiled:
            found = list(binding.check_pattern(pattern))
            for case in pattern.cases:
                if case.condition:
                    found += axes.check_conditions([case.condition], case.body)
            self.analysis.faults += found
            if not found:
                self.faulty.remove(pattern)
        for item in file.items:
            if isinstance(item, syntax.Rule):
                with self._collecting():
                    self._rule(item)
        self.analysis.faults.sort(key=lambda found: (found.span.line, found.span.column))
        return self.analysis

    @contextlib.contextmanager
    def _collecting(self) -> Iterator[None]:
        try:
            yield
        except AlreadyReported:
            self.failures += 1
        except RuleError as error:
            self.failures += 1
            self.analysis.faults += error.diagnostics

    def _define(self, sort: str, name: syntax.Name) -> None:
        first = self.defined.setdefault((sort, name.text), name.span)
        if first is not name.span:
            message = f"there is already a {sort} `{name.text}`, on line {first.line}"
            raise fault("duplicate-name", message, name.span)
        if sort != "pattern":
            self.top.link(name.span, name.span)

    def _import(self, node: syntax.Import) -> None:
        try:
            offered = self.importer(node)
        except RuleError as error:
            self.analysis.imported.update(dict.fromkeys(error.diagnostics, node.span))
            raise
        for name in node.names:
            with self._collecting():
                if name.text not in offered:
                    module = ".".join(part.text for part in node.module)
                    message = f"`{module}` has no pattern `{name.text}`"
                    hint = did_you_mean(name.text, offered)
                    raise fault("unknown-pattern", message, name.span, hint)
                self._define("pattern", name)
                self.top.patterns[name.text] = offered[name.text]
                self.top.link(name.span, offered[name.text].span)

    def _setting(self, node: syntax.Setting) -> None:
        name, settings = node.name.text, self.top.settings
        self._define("param", node.name)
        if node.type.span.text == "Function":
            return self._callback(node)
        kind = variables.kind_of(node.type)
        if node.type.many or kind in (Kind.TENSOR, Kind.FUNCTION) or name in constants.RESERVED:
            message = "a `param` has a name of its own, and a type such as `Int`, `Str` or `Ints`"
            raise fault("wrong-type", message, node.span)
        # If the value is at fault, a stand-in keeps each use from being reported too.
        settings[name] = Const(node.name.span, kind, _STAND_INS.get(kind))
        settings[name] = Const(node.name.span, kind, self._value(node, kind))

    def _value(self, node: syntax.Setting, kind: Kind) -> Any:
        name, declared = node.name.text, node.type.name.text
        written = node.default.span.text if node.default else None
        var = terms.Var(node.span, Kind.STRING if _names_a_device(kind, written) else kind, name)
        default = node.default and variables.default_of(self.top.fresh(), var, node.default)
        if name not in self.params:
            if default:
                return default.value
            hint = f'pass `params={{"{name}": ...}}` or `--param {name}=...`, or give it a default'
            raise fault("bad-param", f"`{name}` has no value", node.span, hint)
        value = self.params[name]
        value = list(value) if isinstance(value, tuple | list) else value
        if kind is Kind.DTYPE and isinstance(value, str):
            value = constants.DTYPES.get(value, value)
        if not (_names_a_device(kind, value) or VALUE_TYPES[declared].accepts(value)):
            raise fault("bad-param", f"`{name}` takes {declared}, not {value!r}", node.span)
        return value

    def _callback(self, node: syntax.Setting) -> None:
        name, span, body = node.name.text, node.name.span, self.params.get(node.name.text)
        body = None if type(body) is str else body  # `lint` and the editor import no function
        self.top.settings[name] = Const(span, Kind.ANY, Callback(name, span, body))
        if node.default or name in (*constants.RESERVED, "matches"):
            message = "a `Function` has a name of its own, and no default"
            raise fault("wrong-type", message, node.span)
        if not (body is None or callable(body)):
            raise fault("bad-param", f"`{name}` takes Function, not {body!r}", node.span)

    def _scope(self, node: syntax.Pattern | syntax.Rule, types: list[syntax.Type | None]) -> Scope:
        scope, params = self.top.fresh(), syntax.declared(node)
        for param in params[len(node.params) if isinstance(node, syntax.Pattern) else 0 :]:
            if param.out:
                raise fault("misplaced", "only a parameter of a pattern can be `out`", param.span)
        variables.declare(scope, params, types, Counter(syntax.mentions(node)))
        self.analysis.variables += scope.variables.values()
        return scope

    def _signature(self, node: syntax.Pattern) -> tuple[Pattern, Scope]:
        self._define("pattern", node.name)
        scope = self._scope(node, [node.result, *(s.type for c in node.cases for s in c.steps)])
        pattern = Pattern(
            span=node.name.span,
            name=node.name.text,
            doc=node.doc,
            params=tuple(scope.variables[param.name.text] for param in node.params),
            variables=tuple(scope.variables.values()),
            result=variables.tensor_type(scope, node.result) if node.result else None,
        )
        self.top.patterns[pattern.name] = self.analysis.patterns[pattern.name] = pattern
        self.top.link(pattern.span, pattern.span)
        return pattern, scope

    def _cases(self, node: syntax.Pattern, pattern: Pattern, scope: Scope) -> Iterator[Case]:
        for case in node.cases:
            with self._collecting():
                matching = Block(scope, Mode.MATCH)
                self._steps(matching, case.steps)
                body = matching.compile(case.result)
                building = Block(scope, Mode.BUILD, {}, frozenset(matching.steps))
                condition = matching.condition(case.test) if case.test else None
                bindings = tuple(_binding(building, pair) for pair in case.bindings)
                made = Case(case.span, body, condition, bindings, ())
                needed, assigned = binding.needed_in(pattern, made), dict(bindings)
                defaulted = (v for v in needed if v.declared.default and v not in assigned)
                yield replace(made, defaulted=tuple(dict.fromkeys(defaulted)))

    def _rule(self, node: syntax.Rule) -> None:
        before = self.failures
        self._define("rule", node.name)
        said = Decorators()
        with self._collecting():
            said.read(node.decorators)
        scope = self._scope(node, [step.type for step in node.match.steps])
        matching = Block(scope, Mode.MATCH, may_write=True)
        replaced = self._block(matching, node.match)
        requires, variants = [], []
        outputs: tuple[Term, ...] = ()
        if self.failures == before:
            with self._collecting():
                outputs = _outputs(node, replaced, matching.statements, scope)
        for require in node.requires:
            with self._collecting():
                requires.append(matching.condition(require.test, require.message))
        for name, test in said.variants:
            self._define("rule", name)
            variants.append((name, matching.condition(test)))
        building = Block(scope, Mode.BUILD, {}, frozenset(matching.steps), may_write=True)
        has_statements = any(not step.names for step in node.replace.steps)
        building.writes_at_all = has_statements or bool(said.waivers.keys() - {"shared", "dtype"})
        results = self._block(building, node.replace)
        if self.failures > before:
            return
        _check_counts(node, replaced, results)
        both = [var for var in matching.finals if var in building.finals]
        ends = (*replaced, *(matching.finals[var] for var in both))
        used = set(terms.walk(*results, *building.statements))
        returned = node.replace.result.values if node.replace.result else ()
        rule = Rule(
            span=node.name.span,
            name=node.name.text,
            doc=node.doc,
            numerics=said.numerics,
            stage=said.stage,
            params=tuple(scope.variables[param.name.text] for param in node.params),
            variables=tuple(scope.variables.values()),
            outputs=(*outputs, *(term for term in ends if isinstance(term, terms.Updated))),
            requires=tuple(requires),
            steps=tuple(step for step in building.order if step in used),
            results=(*results, *(building.finals[var] for var in both)),
            returned=returned[0].span if len(returned) == 1 else node.name.span,
            replaced=ends,
            old_writes=matching.writes,
            new_writes=building.writes,
            waivers=said.waivers,
            assumptions=frozenset(said.assumptions),
            selects=_none_of([test for _, test in variants]),
            settings=self.params,
            origin=self.analysis.origin,
        )
        if found := [*binding.check_rule(rule), *axes.check_conditions(requires, *rule.outputs)]:
            raise RuleError(*found)
        tests = [condition.test for condition in terms.conditions(rule)]
        if self.faulty.isdisjoint(terms.patterns_used(*rule.outputs, *tests, asked=True)):
            others = (replace(rule, name=n.text, span=n.span, selects=c) for n, c in variants)
            self.analysis.rules += [rule, *others]

    def _block(self, compiler: Block, block: syntax.Block) -> list[Term]:
        """The results. A list that is written out counts as its items."""
        self._steps(compiler, block.steps)
        results = []
        for value in block.result.values if block.result else ():
            with self._collecting():
                term = compiler.compile(value)
                for item in term.args if isinstance(term, terms.Seq) else [term]:
                    item = item.args[0] if isinstance(item, terms.Star) else item
                    if item.kind is not Kind.LIST:
                        expect(item, Kind.TENSOR, "`return`", value.span)
                    results.append(item)
        return results

    def _steps(self, compiler: Block, steps: Sequence[syntax.Step]) -> None:
        for step in steps:
            # If the step is at fault, later lines can still be checked.
            values: list[Term] = [terms.Var(n.span, Kind.ANY, n.text) for n in step.names]
            with self._collecting():
                values = compiler.step(step)
            compiler.steps.update(zip((name.text for name in step.names), values, strict=True))
            for name in step.names:
                var = compiler.scope.variables.get(name.text)
                first = compiler.named.setdefault(name.text, (var or name).span)
                compiler.scope.link(name.span, first)


def _names_a_device(kind: Kind, value: Any) -> bool:
    """A kind of device, such as `cuda`, is a string."""
    return kind is Kind.DEVICE and value in constants.DEVICES


def _check_counts(node: syntax.Rule, replaced: Sequence[Term], results: Sequence[Term]) -> None:
    """The length of a list is compared when the rule is applied."""

    def may_be_several(term: Term) -> bool:
        return term.kind is Kind.LIST or (term.kind is Kind.ANY and isinstance(term, terms.Call))

    if len(replaced) != len(results) and not any(map(may_be_several, (*replaced, *results))):
        message = f"the match has {len(replaced)} results and the replacement {len(results)}"
        raise fault("wrong-arity", message, (node.replace.result or node.replace).span)


def _outputs(
    node: syntax.Rule, replaced: Sequence[Term], statements: Sequence[Term], scope: Scope
) -> tuple[Term, ...]:
    """What is searched for, and in which order. The other results follow from these."""
    for term in replaced:
        if isinstance(term, (*COMPUTED, terms.Anything)):
            message = "a match must return the result of an operator"
            raise fault("empty-match", message, scope.place(term), "this would match every tensor")
    outputs = [t for t in replaced if not isinstance(t, terms.After | terms.Updated | terms.Some)]
    runs = [term.args[0] for term in replaced if isinstance(term, terms.Some)]
    # The search starts at the last call, as it does where nothing is written.
    late = [term for term in outputs if statements and statements[-1] in terms.walk(term)]
    others = [term for term in outputs if term not in late]
    outputs = [*late, *reversed(statements), *others, *dict.fromkeys(runs)]
    if not outputs:
        message = "a match must return a result, or have a call that writes"
        raise fault("empty-match", message, node.match.span)
    return tuple(outputs)


def _none_of(conditions: Sequence[Condition]) -> Condition | None:
    if not conditions:
        return None
    span, tests = conditions[0].span, tuple(condition.test for condition in conditions)
    some = terms.Apply(span, Kind.FLAG, (terms.Seq(span, Kind.LIST, tests),), "any/1")
    text = " and ".join(f"not {condition.text}" for condition in conditions)
    return Condition(span, terms.Apply(span, Kind.FLAG, (some,), "not"), text)


def _binding(compiler: Block, node: syntax.Binding) -> tuple[terms.Var, Term]:
    var, value = compiler.compile(node.name), compiler.compile(node.value)
    if not isinstance(var, terms.Var):
        raise fault("duplicate-name", f"`{node.name.text}` is a built-in name", node.name.span)
    if value.kind is not Kind.NONE:
        expect(value, var.kind, f"`{var.name}`", node.span)
    return var, value
