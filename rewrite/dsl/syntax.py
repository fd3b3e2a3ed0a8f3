"""The syntax tree. Equality ignores spans, so two layouts of one text compare equal."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, dataclass_transform

from rewrite.diagnostics import Span


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class _Record:
    """Each subclass is a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)


class Syntax(_Record):
    span: Span = field(compare=False, repr=False)


class Expression(Syntax):
    pass


class Name(Expression):
    text: str


class Number(Expression):
    text: str


class String(Expression):
    value: str


class Dots(Expression):
    """`...`: any number of items."""


class Star(Expression):
    operand: Expression


class List(Expression):
    items: tuple[Expression, ...]


class Unary(Expression):
    operator: str
    operand: Expression


class Binary(Expression):
    left: Expression
    operator: str
    right: Expression


class Conditional(Expression):
    then: Expression
    test: Expression
    otherwise: Expression


class Attribute(Expression):
    owner: Expression
    name: Name


class Index(Expression):
    owner: Expression
    indices: tuple[Expression, ...]


class Slice(Expression):
    start: Expression | None
    stop: Expression | None
    step: Expression | None = None


class Loop(Expression):
    """A comprehension."""

    body: Expression
    names: tuple[Name, ...]
    source: Expression
    test: Expression | None


class Binding(Syntax):
    """`name=value`, as a keyword argument or after `with`."""

    name: Name
    value: Expression


class Call(Expression):
    callee: Expression
    args: tuple[Expression, ...]
    keywords: tuple[Binding, ...]


class Type(Syntax):
    frozen: bool
    name: Name
    shape: List | None
    device: Expression | None
    many: bool = False
    """A list of such values."""


class Param(Syntax):
    out: bool
    name: Name
    type: Type | None
    default: Expression | None


class Given(Syntax):
    params: tuple[Param, ...]


class Step(Syntax):
    """With no names, it is a statement."""

    maybe: bool
    names: tuple[Name, ...]
    type: Type | None
    value: Expression


class Return(Syntax):
    values: tuple[Expression, ...]


class Block(Syntax):
    steps: tuple[Step, ...]
    result: Return | None


class Require(Syntax):
    test: Expression
    message: str | None


class Case(Syntax):
    steps: tuple[Step, ...]
    result: Expression
    test: Expression | None
    bindings: tuple[Binding, ...]


class Pattern(Syntax):
    name: Name
    params: tuple[Param, ...]
    result: Type | None
    doc: str | None
    givens: tuple[Given, ...]
    cases: tuple[Case, ...]


class Rule(Syntax):
    decorators: tuple[Expression, ...]
    name: Name
    params: tuple[Param, ...]
    doc: str | None
    givens: tuple[Given, ...]
    match: Block
    requires: tuple[Require, ...]
    replace: Block


class Import(Syntax):
    module: tuple[Name, ...]
    names: tuple[Name, ...]


class Setting(Syntax):
    """`param name: type = default`, which the caller of `load` may set."""

    name: Name
    type: Type
    default: Expression | None


class File(_Record):
    items: tuple[Import | Setting | Pattern | Rule, ...]


def declared(item: Pattern | Rule) -> list[Param]:
    return [*item.params, *(param for given in item.givens for param in given.params)]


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
