"""Declare the variables of a rule or pattern, with those that their types name."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from rewrite.compiler import typos
from rewrite.compiler.builtins import constants
from rewrite.compiler.builtins.record import Mode
from rewrite.compiler.builtins.types import DTYPE_FAMILIES, VALUE_TYPES
from rewrite.compiler.expressions import Expressions, expect
from rewrite.compiler.scope import Scope
from rewrite.compiler.terms import (
    Const,
    Declaration,
    Kind,
    Seq,
    Star,
    TensorType,
    Term,
    Var,
    walk,
)
from rewrite.diagnostics import did_you_mean, fault
from rewrite.dsl import syntax

_IMPLICIT_TYPES = {
    Kind.DTYPE: "DType",
    Kind.NUMBER: "Int",
    Kind.LIST: "Dims",
    Kind.DEVICE: "Device",
}
_NAMED: dict[Kind, Collection[str]] = {Kind.DTYPE: constants.DTYPES, Kind.DEVICE: constants.DEVICES}


def declare(
    scope: Scope,
    params: Sequence[syntax.Param],
    types: Sequence[syntax.Type],
    mentions: Mapping[str, int],
) -> None:
    """Declare `params`, and the sizes, dtypes and devices that they and `types` name."""
    for param in params:
        name = param.name
        if name.text in scope.variables:
            raise fault("duplicate-name", f"`{name.text}` is declared twice", name.span)
        if name.text in constants.RESERVED or name.text == "_":
            raise fault("duplicate-name", f"`{name.text}` is a built-in name", name.span)
        scope.variables[name.text] = Var(name.span, _kind(param.type), name.text, param.out)
    for node in [*(param.type for param in params), *types]:
        if node and node.shape:
            _declare_implicit(scope, node, node.shape)
    for var in scope.variables.values():
        if var.implicit:
            _check_spelling(var, mentions[var.name])
    for param in params:
        var = scope.variables[param.name.text]
        if param.type:
            is_tensor = var.kind is Kind.TENSOR
            var.declared.type = (
                tensor_type(scope, param.type) if is_tensor else param.type.name.text
            )
        if param.default:
            var.declared.default = _default(scope, var, param.default)
    for var in scope.variables.values():
        if var in walk(*var.parts):
            message = f"the type of `{var.name}` depends on `{var.name}` itself"
            raise fault("misplaced", message, var.span, "name the size, as in `T[N, N]`")


def tensor_type(scope: Scope, node: syntax.Type) -> TensorType:
    if _kind(node) is not Kind.TENSOR:
        raise fault("wrong-type", "this must be a tensor type, such as `T[*B, D]`", node.span)
    compiler = Expressions(scope, Mode.MATCH)
    dtype: Term | str = node.name.text
    if dtype not in DTYPE_FAMILIES:
        dtype = compiler.compile(node.name)
        expect(dtype, Kind.DTYPE, "a tensor type", node.name.span)
    shape = compiler.compile(node.shape or syntax.List(node.span, (syntax.Dots(node.span),)))
    assert isinstance(shape, Seq)
    for size in shape.args:
        if not isinstance(size, Star):
            expect(size, Kind.NUMBER, "a shape", node.span)
    device = compiler.compile(node.device) if node.device else None
    if device and device.kind is not Kind.STRING:
        expect(device, Kind.DEVICE, "`on`", node.span)
    return TensorType(node.span, node.frozen, dtype, shape, device)


def _kind(node: syntax.Type | None) -> Kind:
    if node is None:
        return Kind.ANY
    name = node.name.text
    if name in VALUE_TYPES:
        if node.shape or node.frozen:
            hint = f"tensor types are {', '.join(DTYPE_FAMILIES)}, a dtype or a variable such as T"
            raise fault("wrong-type", f"`{name}` is not a tensor type", node.span, hint)
        return VALUE_TYPES[name].kind
    if node.shape or name in DTYPE_FAMILIES:
        return Kind.TENSOR
    hint = did_you_mean(name, VALUE_TYPES, f"a tensor type has a shape, as in `{name}[...]`")
    raise fault("unknown-type", f"no type `{name}`", node.name.span, hint)


def _declare_implicit(scope: Scope, node: syntax.Type, shape: syntax.List) -> None:
    named: list[tuple[syntax.Expression | None, Kind]] = [(node.name, Kind.DTYPE)]
    for item in shape.items:
        pair = (item.operand, Kind.LIST) if isinstance(item, syntax.Star) else (item, Kind.NUMBER)
        named.append(pair)
    named.append((node.device, Kind.DEVICE))
    reserved = ("_", *constants.RESERVED, *DTYPE_FAMILIES, *VALUE_TYPES)
    for name, kind in named:
        if isinstance(name, syntax.Name) and name.text not in (*reserved, *_NAMED.get(kind, ())):
            declared = Declaration(_IMPLICIT_TYPES[kind])
            var = Var(name.span, kind, name.text, implicit=True, declared=declared)
            expect(scope.variables.setdefault(name.text, var), kind, "this place", name.span)


def _check_spelling(var: Var, mentions: int) -> None:
    """A variable that is named only once ties nothing together, so it is the likelier a typo."""
    typo = typos.typo(var.name, var.kind)
    if typo and (typo.is_certain or mentions == 1):
        declared = _IMPLICIT_TYPES[var.kind]
        hint = f"{typo.hint} For a variable, write `given {var.name}: {declared}`"
        raise fault("unknown-type", f"no {declared.lower()} `{var.name}`", var.span, hint)


def _default(scope: Scope, var: Var, node: syntax.Expression) -> Const:
    value = Expressions(scope, Mode.TEST).compile(node)
    if isinstance(value, Seq) and all(isinstance(item, Const) for item in value.args):
        value = Const(node.span, Kind.LIST, [getattr(item, "value", None) for item in value.args])
    if not isinstance(value, Const):
        raise fault("wrong-type", "a default must be a constant", node.span)
    if value.kind is not Kind.NONE:
        expect(value, var.kind, f"the default of `{var.name}`", node.span)
    return value
