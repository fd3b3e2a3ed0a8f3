"""Findings as text for people, as JSON, and as annotations for GitHub Actions."""

from __future__ import annotations

import json
from collections.abc import Sequence

from rewrite.diagnostics import Diagnostic, printable


def as_text(findings: Sequence[Diagnostic], files: int) -> str:
    count = f"{len(findings) or 'no'} finding{'s' * (len(findings) != 1)}"
    return "\n\n".join([*map(str, findings), f"{count} in {files} file{'s' * (files != 1)}"])


def as_json(findings: Sequence[Diagnostic], files: int) -> str:
    records = [
        {
            "code": finding.code,
            "severity": finding.severity,
            "message": finding.message,
            "hint": finding.hint,
            "file": finding.span.source.name,
            "line": finding.span.line,
            "column": finding.span.column,
            "end_line": finding.span.end_line,
            "end_column": finding.span.end_column,
        }
        for finding in findings
    ]
    return json.dumps(records, indent=2)


def as_github(findings: Sequence[Diagnostic], files: int) -> str:
    lines = []
    for finding in findings:
        span = finding.span
        name = _escaped(span.source.name).replace(":", "%3A").replace(",", "%2C")
        where = f"file={name},line={span.line},col={span.column},endLine={span.end_line}"
        if span.line == span.end_line:
            where += f",endColumn={span.end_column}"
        text = _escaped(f"{finding.message}\n{finding.hint}".strip())
        lines.append(f"::{finding.severity} {where},title={finding.code}::{text}")
    return "\n".join(lines)


def _escaped(text: str) -> str:
    return printable(text).replace("%", "%25").replace("\n", "%0A")


FORMATS = {"text": as_text, "json": as_json, "github": as_github}
