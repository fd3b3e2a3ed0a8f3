"""Check rule files, each alone and then as one set after the built-in rules."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from rewrite.compiler.axes import axis_variables
from rewrite.compiler.module import Module
from rewrite.compiler.ruleset import texts
from rewrite.compiler.terms import Rule
from rewrite.diagnostics import Diagnostic, RuleError, Source, Span, did_you_mean, short_place
from rewrite.dsl import parser, source
from rewrite.dsl.recovery import parse_leniently
from rewrite.patterns import loader
from rewrite.tools.generate.eager import quietly
from rewrite.tools.lint import behaviour, codes, conditions, structure, unused

_IGNORE = re.compile(r"#\s*lint:\s*ignore\[([^\]]*)\]")


def lint(paths: Sequence[Path]) -> list[Diagnostic]:
    """Every finding, in order. A file that cannot be opened is an `OSError`."""
    findings: list[Diagnostic] = []
    silenced: set[tuple[str, int, str]] = set()
    rules: list[Rule] = []
    files = loader.Loader()
    for path in paths:
        try:
            text = source.from_file(path)
        except RuleError as error:
            findings += error.diagnostics
            continue
        findings += _read_comments(text, silenced)
        tree, faults, lost = parse_leniently(text)
        module = files.tree(tree, path.parent)
        follow_ons = {f"no operator `{name}`" for name in lost}
        findings += [*faults, *(f for f in module.faults if f.message not in follow_ons)]
        findings += (f for f in unused.unused_names(tree) if not (faults or module.faults))
        findings += _in_module(module)
        rules += module.rules
    findings += _in_set(rules)
    unique = {
        (f.span.source.name, f.span.line, f.span.column, f.code, f.message): f for f in findings
    }
    return [
        finding
        for (name, line, _, code, _), finding in sorted(unique.items())
        if (name, line, code) not in silenced
    ]


def _read_comments(text: Source, silenced: set[tuple[str, int, str]]) -> Iterator[Diagnostic]:
    """A comment speaks for its own line or, if it stands alone, for the next line of code."""
    for number, comment in parser.comments(text).items():
        found = _IGNORE.search(comment)
        if not found:
            continue
        target = number
        while target < len(text.lines) and text.lines[target - 1].lstrip()[:1] in ("", "#", "@"):
            target += 1
        for code in (word.strip() for word in found[1].split(",")):
            if code in codes.CHECKS:
                silenced.add((text.name, target, code))
                continue
            span = Span(text, number, comment.column or 1, number, comment.end_column or 1)
            if code in codes.FAULTS:
                message, hint = f"`{code}` cannot be silenced", "with it the file does not load"
            else:
                message = f"no lint code `{code}`"
                hint = did_you_mean(code, codes.CHECKS, "a finding shows its code in brackets")
            yield Diagnostic("unknown-code", message, span, hint, "warning")


def _in_module(module: Module) -> Iterator[Diagnostic]:
    for pattern in module.patterns.values():
        yield from structure.left_recursion(pattern)
        yield from structure.possible_typos(pattern.variables)
        for case in pattern.cases:
            if case.condition:
                yield from conditions.never_true([case.condition], axis_variables(case.body))
    for rule in module.rules:
        yield from conditions.never_true(rule.requires, axis_variables(*rule.outputs))
        yield from structure.possible_typos(rule.variables)
        yield from structure.unfrozen_folds(rule)


def _in_set(rules: Sequence[Rule]) -> Iterator[Diagnostic]:
    # Where the built-in files are themselves being checked, their rules keep their own places.
    own = {_origin(rule): rule for rule in rules}
    ordered = [own.pop(_origin(rule), rule) for rule in loader.builtin()] + list(own.values())
    kept: dict[str, Rule] = {}
    for rule in ordered:
        head, text = texts(rule)
        first = kept.setdefault(head, rule)
        if first is rule:
            continue
        other = f"`{first.name}` ({short_place(first.span)})"
        if texts(first)[1] == text:
            message = f"`{rule.name}` says the same as {other}"
            yield Diagnostic("duplicate-rule", message, rule.span, "remove it", "warning")
        else:
            message = f"`{rule.name}` matches the same as {other}, but replaces it differently"
            yield Diagnostic("conflict", message, rule.span, "keep one, or add a condition")
    together, checked = list(kept.values()), set(rules)
    for rule in together:
        if rule in checked:
            yield from quietly(lambda: list(behaviour.misbehaviour(rule, together)))  # noqa: B023


def _origin(rule: Rule) -> tuple[str, str]:
    return os.path.realpath(rule.span.source.name), rule.name
