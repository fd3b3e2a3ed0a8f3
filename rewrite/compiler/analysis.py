"""Check a whole file. Every fault is collected, so that one run reports them all."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from rewrite.compiler import axes, binding, terms, variables
from rewrite.compiler.builtins import constants
from rewrite.compiler.builtins.record import Mode
from rewrite.compiler.expressions import AlreadyReported, Expressions, expect
from rewrite.compiler.scope import Scope
from rewrite.compiler.terms import Case, Condition, Kind, Pattern, Rule, Term
from rewrite.diagnostics import Diagnostic, RuleError, Source, Span, did_you_mean, fault
from rewrite.dsl import syntax
from rewrite.dsl.printer import print_expression
from rewrite.dsl.recovery import parse_leniently

Importer = Callable[[syntax.Import], Mapping[str, Pattern]]

# `a @ b` and `x.mT` use the patterns of these names, which every file sees.
SPELLINGS = ("matmul", "mT")


@dataclass
class Analysis:
    """What is known of one file. Loading and `lint` both start from this.

    With `faults`, it holds only the rules that none of them affects.
    """

    source: Source
    tree: syntax.File
    faults: list[Diagnostic]
    patterns: dict[str, Pattern] = field(default_factory=dict)
    rules: list[Rule] = field(default_factory=list)
    uses: list[tuple[Span, Term]] = field(default_factory=list)
    """Each expression that is written, with what it stands for. A name's term is its definition."""


def analyse(
    source: Source, spellings: Mapping[str, Pattern], importer: Importer, most_errors: int
) -> Analysis:
    """Parse and check rule text. After `most_errors` syntax errors, the rest goes unchecked."""
    tree, faults, lost = parse_leniently(source, most_errors)
    return _Checker(Analysis(source, tree, faults), spellings, importer, lost).check(tree)


class _Checker:
    def __init__(
        self, into: Analysis, spellings: Mapping[str, Pattern], importer: Importer, lost: set[str]
    ) -> None:
        self.analysis, self.importer, self.broken = into, importer, lost
        self.visible = dict(spellings)
        self.spellings = frozenset(spellings.values())
        self.defined: dict[tuple[str, str], Span] = {}
        self.faulty: set[Pattern] = set()
        self.failures = 0

    def check(self, file: syntax.File) -> Analysis:
        declared = []
        for item in file.items:
            with self._collecting():
                if isinstance(item, syntax.Import):
                    self.broken.update(name.text for name in item.names)
                    self._import(item)
                elif isinstance(item, syntax.Pattern):
                    self.broken.add(item.name.text)
                    declared.append((item, *self._signature(item)))
        self.broken -= self.visible.keys()
        whole = []
        for item, pattern, scope in declared:
            before = self.failures
            pattern.cases = tuple(self._cases(item, pattern, scope))
            if self.failures == before:
                whole.append(pattern)
        binding.find_inputs(whole)
        self.faulty = {pattern for _, pattern, _ in declared}
        for pattern in whole:
            found = list(binding.check_pattern(pattern))
            for case in pattern.cases:
                found += axes.check_conditions(
                    [case.condition] if case.condition else [], case.body
                )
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

    def _import(self, node: syntax.Import) -> None:
        offered = self.importer(node)
        for name in node.names:
            with self._collecting():
                if name.text not in offered:
                    module = ".".join(part.text for part in node.module)
                    message = f"`{module}` has no pattern `{name.text}`"
                    raise fault(
                        "unknown-pattern", message, name.span, did_you_mean(name.text, offered)
                    )
                self._define("pattern", name)
                self.visible[name.text] = offered[name.text]

    def _scope(self, node: syntax.Pattern | syntax.Rule, types: list[syntax.Type | None]) -> Scope:
        scope = Scope(self.visible, self.spellings, self.broken, self.analysis.uses)
        params = [*node.params, *(param for given in node.givens for param in given.params)]
        for param in params[len(node.params) if isinstance(node, syntax.Pattern) else 0 :]:
            if param.out:
                raise fault("misplaced", "only a parameter of a pattern can be `out`", param.span)
        variables.declare(
            scope, params, [node for node in types if node], Counter(syntax.mentions(node))
        )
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
        self.visible[pattern.name] = self.analysis.patterns[pattern.name] = pattern
        return pattern, scope

    def _cases(self, node: syntax.Pattern, pattern: Pattern, scope: Scope) -> Iterator[Case]:
        for case in node.cases:
            with self._collecting():
                matching = Expressions(scope, Mode.MATCH)
                self._steps(matching, case.steps)
                body = matching.compile(case.result)
                building = Expressions(scope, Mode.BUILD, {}, _hidden(matching))
                condition = _condition(building, case.test) if case.test else None
                bindings = tuple(_binding(building, pair) for pair in case.bindings)
                computed = [value for _, value in bindings] + (
                    [condition.test] if condition else []
                )
                wanted = [*pattern.params, *binding.read_while_matching(body)]
                wanted += binding.read_by(*computed)
                assigned = {var for var, _ in bindings}
                defaulted = (v for v in wanted if v.declared.default and v not in assigned)
                yield Case(case.span, body, condition, bindings, tuple(dict.fromkeys(defaulted)))

    def _rule(self, node: syntax.Rule) -> None:
        before = self.failures
        self._define("rule", node.name)
        numerics, stage = "rounding", 0
        with self._collecting():
            numerics, stage = _decorators(node.decorators)
        scope = self._scope(node, [step.type for step in node.match.steps])
        matching = Expressions(scope, Mode.MATCH)
        _, outputs = self._block(matching, node.match)
        building = Expressions(scope, Mode.BUILD, {}, _hidden(matching))
        requires = []
        for require in node.requires:
            with self._collecting():
                requires.append(_condition(building, require.test, require.message))
        steps, results = self._block(building, node.replace)
        wanted, given = len(node.match.result.values), len(node.replace.result.values)
        if wanted != given:
            message = f"the match has {wanted} results and the replacement {given}"
            raise fault("wrong-arity", message, node.replace.result.span)
        if self.failures > before:
            return
        for output, written in zip(outputs, node.match.result.values, strict=True):
            if isinstance(output, terms.Var | terms.Anything | terms.Apply):
                message = "a match must return the result of an operator"
                raise fault("empty-match", message, written.span, "this would match every tensor")
        rule = Rule(
            span=node.name.span,
            name=node.name.text,
            doc=node.doc,
            numerics=numerics,
            stage=stage,
            params=tuple(scope.variables[param.name.text] for param in node.params),
            variables=tuple(scope.variables.values()),
            outputs=outputs,
            requires=tuple(requires),
            steps=steps,
            results=results,
            returned=node.replace.result.values[0].span if given == 1 else node.name.span,
        )
        if found := [*binding.check_rule(rule), *axes.check_conditions(requires, *outputs)]:
            raise RuleError(*found)
        if self.faulty.isdisjoint(terms.patterns_used(*outputs)):
            self.analysis.rules.append(rule)

    def _block(
        self, compiler: Expressions, block: syntax.Block
    ) -> tuple[tuple[Term, ...], tuple[Term, ...]]:
        steps = self._steps(compiler, block.steps)
        results = []
        for value in block.result.values:
            with self._collecting():
                term = compiler.compile(value)
                expect(term, Kind.TENSOR, "`return`", value.span)
                results.append(term)
        used = set(terms.walk(*results))
        return tuple(step for step in steps if step in used), tuple(results)

    def _steps(self, compiler: Expressions, steps: Sequence[syntax.Step]) -> list[Term]:
        made = []
        for step in steps:
            # If the step is at fault, later lines can still be checked.
            values: list[Term] = [terms.Var(n.span, Kind.ANY, n.text) for n in step.names]
            with self._collecting():
                values = _step(compiler, step)
            compiler.steps.update(zip((name.text for name in step.names), values, strict=True))
            made += values
        return made


def _hidden(matching: Expressions) -> frozenset[str]:
    return frozenset(matching.steps)


def _step(compiler: Expressions, step: syntax.Step) -> list[Term]:
    for name in step.names:
        if name.text in constants.RESERVED:
            raise fault("duplicate-name", f"`{name.text}` is a built-in name", name.span)
        if compiler.mode is Mode.MATCH and name.text in compiler.scope.variables:
            message = f"`{name.text}` is a variable, so a step of the match cannot take its name"
            raise fault("duplicate-name", message, name.span)
    if (step.maybe or step.type) and (compiler.mode is not Mode.MATCH or len(step.names) > 1):
        message = "only a step of a match, with one name, can be `maybe` or have a type"
        raise fault("misplaced", message, step.span)
    value = compiler.compile(step.value)
    if len(step.names) > 1:
        return compiler.unpacked(value, step.names, step.span)
    if step.type:
        expect(value, Kind.TENSOR, "a step with a type", step.span)
        typed = variables.tensor_type(compiler.scope, step.type)
        value = terms.Typed(step.span, Kind.TENSOR, (value,), typed)
    if step.maybe:
        name = step.names[0]
        if name.text not in compiler.steps:
            message = f"`maybe` updates an earlier step, and there is no step `{name.text}`"
            raise fault(
                "undeclared-variable", message, name.span, f"write `{name.text} = ...` first"
            )
        value = terms.Either(step.span, value.kind, (value, compiler.steps[name.text]))
    return [value]


def _condition(compiler: Expressions, test: syntax.Expression, why: str | None = None) -> Condition:
    return Condition(test.span, compiler.condition(test), print_expression(test), why)


def _binding(compiler: Expressions, node: syntax.Binding) -> tuple[terms.Var, Term]:
    var, value = compiler.compile(node.name), compiler.compile(node.value)
    if not isinstance(var, terms.Var):
        raise fault("duplicate-name", f"`{node.name.text}` is a built-in name", node.name.span)
    if value.kind is not Kind.NONE:
        expect(value, var.kind, f"`{var.name}`", node.span)
    return var, value


def _decorators(nodes: Sequence[syntax.Expression]) -> tuple[str, int]:
    numerics, stage = "rounding", 0
    for node in nodes:
        match node:
            case syntax.Call(_, syntax.Name(_, "numerics"), (syntax.Name(_, word),), ()):
                if word not in terms.NUMERICS:
                    hint = did_you_mean(word, terms.NUMERICS, f"use {', '.join(terms.NUMERICS)}")
                    raise fault("unknown-decorator", f"no numerics `{word}`", node.span, hint)
                numerics = word
            case syntax.Call(_, syntax.Name(_, "stage"), (syntax.Number(_, n),), ()) if n.isdigit():
                stage = int(n)
            case _:
                hint = "rules take `@numerics(rounding)` and `@stage(1)`"
                raise fault("unknown-decorator", "this is not a decorator", node.span, hint)
    return numerics, stage
