"""Check rule files, each alone and then as one set after the built-in rules."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from rewrite.compiler.terms import Rule
from rewrite.diagnostics import Diagnostic, RuleError
from rewrite.dsl import recovery, source
from rewrite.patterns import loader
from rewrite.tools.lint.checks.comments import silenced_places
from rewrite.tools.lint.codes import CHECKS, RuleOrder


def lint(paths: Sequence[Path], params: loader.Params = None) -> list[Diagnostic]:
    """Every finding, in order. A file that cannot be opened is an `OSError`."""
    findings: list[Diagnostic] = []
    silenced: set[tuple[str, int, str]] = set()
    rules: list[Rule] = []
    files = loader.Loader(params=params)
    for path in paths:
        try:
            text = source.from_file(path)
        except RuleError as error:
            findings += error.diagnostics
            continue
        analysis = files.analyse(text, path.parent, recovery.MAX_ERRORS)
        findings += analysis.faults
        findings += _checked(analysis, *analysis.patterns.values(), *analysis.rules)
        silenced.update(
            (text.name, line, code) for line, code, _ in silenced_places(text) if code in CHECKS
        )
        rules += analysis.rules
    if not findings:
        files.check_params()
    # Where the built-in files are themselves being checked, their rules keep their own places.
    own = {_origin(rule): rule for rule in rules}
    together = [own.pop(_origin(rule), rule) for rule in loader.builtin()] + list(own.values())
    findings += _checked(RuleOrder(set(rules), together))
    unique = {
        (f.span.source.name, f.span.line, f.span.column, f.code, f.message): f for f in findings
    }
    return [
        finding
        for (name, line, _, code, _), finding in sorted(unique.items())
        if (name, line, code) not in silenced
    ]


def _checked(*subjects: object) -> Iterator[Diagnostic]:
    for subject, check in itertools.product(subjects, dict.fromkeys(CHECKS.values())):
        if isinstance(subject, check.subject):
            yield from check.find(subject)


def _origin(rule: Rule) -> tuple[str, str]:
    return os.path.realpath(rule.span.source.name), rule.name
