"""Declare the variables of a rule or pattern, with those that their types name."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from rewrite.compiler import terms, typos
from rewrite.compiler.builtins import constants
from rewrite.compiler.builtins.record import Mode
from rewrite.compiler.builtins.types import DTYPE_FAMILIES, VALUE_TYPES
from rewrite.compiler.elaboration.calls import expect
from rewrite.compiler.elaboration.expressions import Expressions
from rewrite.compiler.scope import Scope
from rewrite.compiler.terms import Const, Declaration, Kind, Seq, Star, TensorType, Term, Var
from rewrite.diagnostics import did_you_mean, fault
from rewrite.dsl import syntax

_IMPLICIT_TYPES = {
    Kind.DTYPE: "DType",
    Kind.NUMBER: "Int",
    Kind.LIST: "Dims",
    Kind.DEVICE: "Device",
}
_LISTS_OF = {"Int": "Ints", "Scalar": "Scalars"}
# A later type's name may still be that of a dtype or a size, as it could before the type was there.
_FIRST_TYPES = ("Scalar", "Int", "Flag", "Str", "Ints", "Dims", "DType", "Device")
_NAMED: dict[Kind, Collection[str]] = {Kind.DTYPE: constants.DTYPES, Kind.DEVICE: constants.DEVICES}


def declare(
    scope: Scope,
    params: Sequence[syntax.Param],
    types: Sequence[syntax.Type | None],
    mentions: Mapping[str, int],
) -> None:
    """Declare `params`, and the sizes, dtypes and devices that they and `types` name."""
    for param in params:
        name = param.name
        if name.text in scope.variables:
            raise fault("duplicate-name", f"`{name.text}` is declared twice", name.span)
        if name.text in constants.RESERVED or name.text == "_":
            raise fault("duplicate-name", f"`{name.text}` is a built-in name", name.span)
        scope.variables[name.text] = Var(name.span, kind_of(param.type), name.text, param.out)
        scope.link(name.span, name.span)
    for node in [*(param.type for param in params), *types]:
        if node and node.shape:
            _declare_implicit(scope, node, node.shape)
    for var in scope.variables.values():
        if var.implicit:
            _check_spelling(var, mentions[var.name])
    for param in params:
        var = scope.variables[param.name.text]
        if param.type:
            name = param.type.name
            if name.text in VALUE_TYPES and not param.type.shape:
                var.declared.type = _LISTS_OF[name.text] if param.type.many else name.text
            else:
                item = tensor_type(scope, replace(param.type, many=False))
                var.declared.type = replace(item, many=param.type.many)
        if param.default:
            var.declared.default = default_of(scope, var, param.default)
    for var in scope.variables.values():
        if var in terms.walk(*var.parts):
            message = f"the type of `{var.name}` depends on `{var.name}` itself"
            raise fault("misplaced", message, var.span, "name the size, as in `T[N, N]`")


def tensor_type(scope: Scope, node: syntax.Type) -> TensorType:
    if kind_of(node) is not Kind.TENSOR:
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


def kind_of(node: syntax.Type | None) -> Kind:
    if node is None:
        return Kind.ANY
    name = node.name.text
    if node.many:
        if kind_of(replace(node, many=False)) is not Kind.TENSOR and name not in _LISTS_OF:
            raise fault("wrong-type", "a list holds tensors, `Int`s or `Scalar`s", node.span)
        return Kind.LIST
    if name in VALUE_TYPES and (name in _FIRST_TYPES or not node.shape):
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
    reserved = ("_", *constants.RESERVED, *DTYPE_FAMILIES, *_FIRST_TYPES, *scope.settings)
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


def default_of(scope: Scope, var: Var, node: syntax.Expression) -> Const:
    value = Expressions(scope, Mode.TEST).compile(node)
    if isinstance(value, Seq) and all(isinstance(item, Const) for item in value.args):
        value = Const(node.span, Kind.LIST, [getattr(item, "value", None) for item in value.args])
    if not isinstance(value, Const):
        raise fault("wrong-type", "a default must be a constant", node.span)
    if value.kind is not Kind.NONE:
        expect(value, var.kind, f"the default of `{var.name}`", node.span)
    return value
