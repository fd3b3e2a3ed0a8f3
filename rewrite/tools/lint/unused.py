"""Names that are declared and never used. This needs only the syntax tree."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from rewrite.diagnostics import Diagnostic
from rewrite.dsl import syntax


def unused_names(file: syntax.File) -> Iterator[Diagnostic]:
    definitions = [item for item in file.items if not isinstance(item, syntax.Import)]
    called = {name for item in definitions for name in _mentions(item, methods=True)}
    for item in file.items:
        if isinstance(item, syntax.Import):
            for name in item.names:
                if name.text not in called:
                    yield _warning("unused-import", f"`{name.text}` is never used", name)
            continue
        mentioned = set(_mentions(item))
        for param in [*item.params, *(param for given in item.givens for param in given.params)]:
            if param.name.text not in mentioned:
                message = f"`{param.name.text}` is declared and never used"
                yield _warning("unused-variable", message, param.name)
        if isinstance(item, syntax.Rule):
            for block in (item.match, item.replace):
                yield from _unused_steps(block.steps, block.result)
        else:
            for case in item.cases:
                yield from _unused_steps(case.steps, case.result)


def _unused_steps(steps: Sequence[syntax.Step], result: syntax.Syntax) -> Iterator[Diagnostic]:
    needed = set(_mentions(result))
    for step in reversed(steps):
        names = {name.text for name in step.names}
        if names.isdisjoint(needed):
            message = f"the result does not depend on `{step.names[0].text}`"
            yield _warning("unused-step", message, step.names[0], "use it, or remove the step")
        if not step.maybe:
            needed -= names
        needed.update(_mentions(step.value))


def _mentions(node: Any, methods: bool = False) -> Iterator[str]:
    """The names that a part of the tree reads or binds, but not those that it declares."""
    if isinstance(node, syntax.Name):
        yield node.text
    elif isinstance(node, tuple):
        for part in node:
            yield from _mentions(part, methods)
    elif isinstance(node, syntax.Call):
        yield from _mentions((node.callee, node.args, *(k.value for k in node.keywords)), methods)
    elif isinstance(node, syntax.Syntax):
        is_read = isinstance(node, syntax.Type | syntax.Binding)
        is_read |= methods and isinstance(node, syntax.Attribute)
        for field in dataclasses.fields(node):
            if is_read or field.name not in ("name", "names"):
                yield from _mentions(getattr(node, field.name), methods)


def _warning(code: str, message: str, name: syntax.Name, hint: str = "remove it") -> Diagnostic:
    return Diagnostic(code, message, name.span, hint, "warning")
