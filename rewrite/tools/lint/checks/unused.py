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
    by_sign = (link.target for link in analysis.links if not link.is_written)  # `+` may use `add`
    called |= {target.text for target in by_sign if isinstance(target, Span)}
    sides = (side for rule in analysis.rules for side in (rule.old_writes, rule.new_writes))
    writers = {call.span for side in sides for call in side.calls}
    for item in file.items:
        if isinstance(item, syntax.Import):
            yield from _unused("unused-import", item.names, called, "never used")
        elif isinstance(item, syntax.Setting):
            yield from _unused("unused-variable", [item.name], called, "never used")
        else:
            names, read = [param.name for param in syntax.declared(item)], {*syntax.mentions(item)}
            yield from _unused("unused-variable", names, read, "declared and never used")
            blocks = (item.match, item.replace) if isinstance(item, syntax.Rule) else item.cases
            for block in blocks:
                yield from _unused_steps(block, writers)


def _unused(
    code: str, names: Sequence[syntax.Name], used: Container[str], what: str
) -> Iterator[Diagnostic]:
    for name in names:
        if name.text not in used:
            yield Diagnostic(code, f"`{name.text}` is {what}", name.span, "remove it", "warning")


def _unused_steps(block: syntax.Block | syntax.Case, writers: set[Span]) -> Iterator[Diagnostic]:
    needed = set(syntax.mentions(block.result))
    for step in reversed(block.steps):
        names = {name.text for name in step.names}
        if names and names.isdisjoint(needed) and step.value.span not in writers:
            message = f"the result does not depend on `{step.names[0].text}`"
            hint = "use it, or remove the step"
            yield Diagnostic("unused-step", message, step.names[0].span, hint, "warning")
        if not step.maybe:
            needed -= names
        needed.update(syntax.mentions(step.value))
