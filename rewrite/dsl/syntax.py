"""The syntax tree. Equality ignores spans, so two layouts of one text compare equal."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any

from rewrite.diagnostics import Source, Span


@dataclass(frozen=True)
class Syntax:
    span: Span = field(compare=False, repr=False)


@dataclass(frozen=True)
class Expression(Syntax):
    pass


@dataclass(frozen=True)
class Name(Expression):
    text: str


@dataclass(frozen=True)
class Number(Expression):
    text: str


@dataclass(frozen=True)
class String(Expression):
    value: str


@dataclass(frozen=True)
class Dots(Expression):
    """`...`: any number of items."""


@dataclass(frozen=True)
class Star(Expression):
    operand: Expression


@dataclass(frozen=True)
class List(Expression):
    items: tuple[Expression, ...]


@dataclass(frozen=True)
class Unary(Expression):
    operator: str
    operand: Expression


@dataclass(frozen=True)
class Binary(Expression):
    left: Expression
    operator: str
    right: Expression


@dataclass(frozen=True)
class Conditional(Expression):
    then: Expression
    test: Expression
    otherwise: Expression


@dataclass(frozen=True)
class Attribute(Expression):
    owner: Expression
    name: Name


@dataclass(frozen=True)
class Index(Expression):
    owner: Expression
    indices: tuple[Expression, ...]


@dataclass(frozen=True)
class Slice(Expression):
    start: Expression | None
    stop: Expression | None
    step: Expression | None = None


@dataclass(frozen=True)
class Loop(Expression):
    """A comprehension."""

    body: Expression
    names: tuple[Name, ...]
    source: Expression
    test: Expression | None


@dataclass(frozen=True)
class Binding(Syntax):
    """`name=value`, as a keyword argument or after `with`."""

    name: Name
    value: Expression


@dataclass(frozen=True)
class Call(Expression):
    callee: Expression
    args: tuple[Expression, ...]
    keywords: tuple[Binding, ...]


@dataclass(frozen=True)
class Type(Syntax):
    frozen: bool
    name: Name
    shape: List | None
    device: Expression | None
    many: bool = False
    """A list of such values."""


@dataclass(frozen=True)
class Param(Syntax):
    out: bool
    name: Name
    type: Type | None
    default: Expression | None


@dataclass(frozen=True)
class Given(Syntax):
    params: tuple[Param, ...]


@dataclass(frozen=True)
class Step(Syntax):
    """With no names, it is a statement."""

    maybe: bool
    names: tuple[Name, ...]
    type: Type | None
    value: Expression


@dataclass(frozen=True)
class Return(Syntax):
    values: tuple[Expression, ...]


@dataclass(frozen=True)
class Block(Syntax):
    steps: tuple[Step, ...]
    result: Return | None


@dataclass(frozen=True)
class Require(Syntax):
    test: Expression
    message: str | None


@dataclass(frozen=True)
class Case(Syntax):
    steps: tuple[Step, ...]
    result: Expression
    test: Expression | None
    bindings: tuple[Binding, ...]


@dataclass(frozen=True)
class Pattern(Syntax):
    name: Name
    params: tuple[Param, ...]
    result: Type | None
    doc: str | None
    givens: tuple[Given, ...]
    cases: tuple[Case, ...]


@dataclass(frozen=True)
class Rule(Syntax):
    decorators: tuple[Expression, ...]
    name: Name
    params: tuple[Param, ...]
    doc: str | None
    givens: tuple[Given, ...]
    match: Block
    requires: tuple[Require, ...]
    replace: Block


@dataclass(frozen=True)
class Import(Syntax):
    module: tuple[Name, ...]
    names: tuple[Name, ...]


@dataclass(frozen=True)
class Setting(Syntax):
    """`param name: type = default`, which the caller of `load` may set."""

    name: Name
    type: Type
    default: Expression | None


@dataclass(frozen=True)
class File:
    source: Source = field(compare=False, repr=False)
    items: tuple[Import | Setting | Pattern | Rule, ...]


def mentions(node: Any, methods: bool = False) -> Iterator[str]:
    """The names that a part of the tree reads or binds, but not those that it declares."""
    stack = [node]
    while stack:
        node = stack.pop()
        if isinstance(node, Name):
            yield node.text
        elif isinstance(node, tuple):
            stack += reversed(node)
        elif isinstance(node, Call):
            stack.append((node.callee, node.args, *(keyword.value for keyword in node.keywords)))
        elif isinstance(node, Syntax):
            kind: type = type(node)
            stack += [getattr(node, name) for name in _read_fields(kind, methods)]


@cache
def _read_fields(kind: Any, methods: bool) -> list[str]:
    """Last to first."""
    is_read = kind in (Type, Binding) or (methods and kind is Attribute)
    skipped = ("span",) if is_read else ("span", "name", "names")
    return [part.name for part in reversed(fields(kind)) if part.name not in skipped]
