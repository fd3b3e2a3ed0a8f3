"""What an editor shows about a name: a signature or schemas, and a docstring."""

from __future__ import annotations

import inspect
import itertools
from typing import NamedTuple

from rewrite.compat.operators import OpOverloadPacket, full_name, schema_of
from rewrite.compiler.analysis import Analysis
from rewrite.compiler.builtins.record import BUILTINS
from rewrite.compiler.terms import Kind
from rewrite.diagnostics import Span
from rewrite.dsl.outline import Item, item_at
from rewrite.ops import schemas
from rewrite.replacements.operators import OPERATORS
from rewrite.tools.lsp.symbols import Symbol, link_of, meaning


class Description(NamedTuple):
    code: str
    doc: str = ""
    language: str = "rewrite"

    @property
    def plain(self) -> str:
        return f"{self.code}\n\n{self.doc}".rstrip()

    @property
    def markdown(self) -> str:
        return f"```{self.language}\n{self.code}\n```\n\n{self.doc}".rstrip()


def hover(symbol: Symbol) -> Description | None:
    found, name = meaning(symbol), symbol.word.text
    analysis = symbol.document.analysis()
    if isinstance(found, Span):
        return _of_definition(found, analysis)
    if symbol.after != "(":
        return of_function(f".{name}") if symbol.before[1] == "." else None
    # The compiler links a call that means an operator, and no call of its own functions.
    function = None if link_of(analysis, symbol.word) else of_function(name)
    return function or (of_operator(found) if found else None)


def of_item(item: Item) -> Description:
    return Description(item.heading, item.doc)


def of_operator(packet: OpOverloadPacket) -> Description:
    name = full_name(packet)
    record = OPERATORS.get(name.removeprefix("rewrite.")) if name.startswith("rewrite.") else None
    overloads = schemas.overloads(packet)
    if not overloads:
        return Description(name, "This operator never appears in a traced graph.", "text")
    doc = inspect.cleandoc(record.call.__doc__ or "") if record else ""
    return Description("\n".join(str(schema_of(op)) for op in overloads), doc, "text")


def of_function(name: str) -> Description | None:
    """A function of the language or, after a dot, an attribute."""
    lines, docs = [], []
    for key, function in BUILTINS.items():
        if key.partition("/")[0] != name or function.takes is None:
            continue
        takes = ", ".join(kind.value for kind in function.takes)
        call = f"({takes}){name}" if name.startswith(".") else f"{name}({takes})"
        lines.append(f"{call} -> {(function.gives or Kind.ANY).value}")
        if (getattr(function.body, "__module__", None) or "").startswith("rewrite."):
            docs.append(inspect.cleandoc(function.body.__doc__ or ""))
        if function.on_tensors:
            docs.append(f"On a tensor it is the operator `{function.on_tensors}`.")
    doc = "\n\n".join(filter(None, dict.fromkeys(docs)))
    return Description("\n".join(lines), doc, "text") if lines else None


def _of_definition(span: Span, analysis: Analysis) -> Description | None:
    if span.column == span.end_column:
        return Description(span.source.name, language="text")
    item = item_at(span.source, span.line)
    if span == item.span:
        return of_item(item)
    for var in analysis.variables:
        if var.implicit and var.span == span:
            return Description(f"{var.name}: {var.declared.type}", "It is named in a type.")
    return Description(declaration(item, span))


def declaration(item: Item, span: Span) -> str:
    """A parameter with its type and default, or the line of a step."""
    line = span.source.lines[span.line - 1]
    words = [w for w in item.words if w.span.line == span.line and w.span.column >= span.column]
    if not words or words[0].clause not in ("rule", "pattern", "given"):
        return line.strip()
    own = itertools.takewhile(
        lambda w: not (w.depth == words[0].depth and w.text[0] in ",)]#"), words[1:]
    )
    return line[span.column - 1 : [words[0], *own][-1].span.end_column - 1]
