"""Names that are declared and never used. This needs only the syntax tree."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from rewrite.compiler.analysis import Analysis
from rewrite.diagnostics import Diagnostic, Span
from rewrite.dsl import syntax
from rewrite.tools.lint.codes import check


@check(Analysis, "unused-import", "unused-variable", "unused-step")
def unused_names(analysis: Analysis) -> Iterator[Diagnostic]:
    if analysis.faults:  # what uses a name may be what is broken
        return
    file = analysis.tree
    definitions = [item for item in file.items if not isinstance(item, syntax.Import)]
    called = {name for item in definitions for name in syntax.mentions(item, methods=True)}
    blocks = (side for rule in analysis.rules for side in (rule.old_writes, rule.new_writes))
    writers = {call.span for side in blocks for call in side.calls}
    for item in file.items:
        if isinstance(item, syntax.Import):
            for name in item.names:
                if name.text not in called:
                    yield _warning("unused-import", f"`{name.text}` is never used", name)
            continue
        if isinstance(item, syntax.Setting):
            if item.name.text not in called:
                yield _warning("unused-variable", f"`{item.name.text}` is never used", item.name)
            continue
        mentioned = set(syntax.mentions(item))
        for param in [*item.params, *(param for given in item.givens for param in given.params)]:
            if param.name.text not in mentioned:
                message = f"`{param.name.text}` is declared and never used"
                yield _warning("unused-variable", message, param.name)
        if isinstance(item, syntax.Rule):
            yield from _unused_steps(item.match.steps, item.match.result, writers)
            yield from _unused_steps(item.replace.steps, item.replace.result, writers)
        else:
            for case in item.cases:
                yield from _unused_steps(case.steps, case.result, writers)


def _unused_steps(
    steps: Sequence[syntax.Step], result: syntax.Syntax | None, writers: Container[Span]
) -> Iterator[Diagnostic]:
    needed = set(syntax.mentions(result))
    for step in reversed(steps):
        names = {name.text for name in step.names}
        if names.isdisjoint(needed) and step.value.span not in writers:
            message = f"the result does not depend on `{step.names[0].text}`"
            yield _warning("unused-step", message, step.names[0], "use it, or remove the step")
        if not step.maybe:
            needed -= names
        needed.update(syntax.mentions(step.value))


def _warning(code: str, message: str, name: syntax.Name, hint: str = "remove it") -> Diagnostic:
    return Diagnostic(code, message, name.span, hint, "warning")
