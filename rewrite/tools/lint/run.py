"""Check rule files, each alone and then as one set after the built-in rules."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from rewrite.compiler.analysis import Analysis
from rewrite.compiler.terms import Rule
from rewrite.diagnostics import Diagnostic, RuleError
from rewrite.dsl import recovery, source
from rewrite.patterns import loader
from rewrite.tools.lint.checks.comments import silenced_places
from rewrite.tools.lint.codes import CHECKS, RuleOrder


def lint(paths: Sequence[Path], params: loader.Params = None) -> list[Diagnostic]:
    """Every finding, in order. A file that cannot be opened is an `OSError`."""
    findings: list[Diagnostic] = []
    analyses: list[Analysis] = []
    files = loader.Loader(params=params)
    for path in paths:
        try:
            text = source.from_file(path)
        except RuleError as error:
            findings += error.diagnostics
            continue
        analyses.append(files.analyse(text, path.parent, recovery.MAX_ERRORS))
        findings += _alone(analyses[-1])
    if not findings:
        files.check_params()
    return _reported([*findings, *_together(analyses)], analyses)


def lint_analysis(analysis: Analysis, as_set: bool) -> list[Diagnostic]:
    """What `lint` finds in one file, which need not be saved.

    The checks of its rules `as_set`, after the built-in ones, run examples and take seconds.
    """
    findings = [*_alone(analysis), *(_together([analysis]) if as_set else ())]
    return _reported(findings, [analysis])


def _alone(analysis: Analysis) -> list[Diagnostic]:
    subjects = (analysis, *analysis.patterns.values(), *analysis.rules)
    return [*analysis.faults, *_checked(subjects)]


def _together(analyses: Sequence[Analysis]) -> Iterator[Diagnostic]:
    rules = [rule for analysis in analyses for rule in analysis.rules]
    # Where the built-in files are themselves being checked, their rules keep their own places.
    own = {_origin(rule): rule for rule in rules}
    together = [own.pop(_origin(rule), rule) for rule in loader.builtin()] + list(own.values())
    return _checked([RuleOrder(set(rules), together)])


def _reported(findings: Sequence[Diagnostic], analyses: Sequence[Analysis]) -> list[Diagnostic]:
    """In order, each once, and without those that a comment silences."""
    silenced = {
        (analysis.source.name, line, code)
        for analysis in analyses
        for line, code, _ in silenced_places(analysis.source)
        if code in CHECKS
    }
    unique = {
        (f.span.source.name, f.span.line, f.span.column, f.code, f.message): f for f in findings
    }
    return [
        finding
        for (name, line, _, code, _), finding in sorted(unique.items())
        if (name, line, code) not in silenced
    ]


def _checked(subjects: Sequence[object]) -> Iterator[Diagnostic]:
    for subject, check in itertools.product(subjects, dict.fromkeys(CHECKS.values())):
        if isinstance(subject, check.subject):
            yield from check.find(subject)


def _origin(rule: Rule) -> tuple[str, str]:
    return os.path.realpath(rule.span.source.name), rule.name
