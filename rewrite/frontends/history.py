"""The reports of the graphs that `torch.compile` has sent, which has no way to return them."""

from __future__ import annotations

from contextvars import ContextVar

from rewrite.engine.report import Report

_reports: list[Report] = []
destination = ContextVar("reports", default=_reports)
"""A profile keeps its reports apart."""


def record(report: Report) -> None:
    destination.get().append(report)


def compile_reports(clear: bool = False) -> list[Report]:
    """One report for each graph that the back end or the Inductor pass has seen, oldest first.

    With `clear`, they are forgotten afterwards. Add them up with `sum(reports, Report())`.

    >>> import rewrite, torch
    >>> y = torch.compile(lambda x: x * x.sigmoid(), backend="rewrite")(torch.randn(4))
    >>> rewrite.compile_reports(clear=True)[-1].counts["silu"]
    1
    """
    reports = list(_reports)
    if clear:
        del _reports[: len(reports)]
    return reports
