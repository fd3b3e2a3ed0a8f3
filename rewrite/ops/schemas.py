"""Operator schemas, and one normal form for the many ways to write a call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from rewrite.compat.operators import (
    OpOverload,
    OpOverloadPacket,
    all_operator_names,
    full_name,
    has_kernel,
    schema_of,
    short_name,
)

aten = torch.ops.aten

# By the number that a schema stores, which is also how an operator returns a dtype.
_DTYPES = {aten.promote_types(d, d): d for d in vars(torch).values() if isinstance(d, torch.dtype)}
_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last)
_AXIS_NAMES = {
    *("dim", "dims", "dim0", "dim1", "dim2", "axis", "axis0", "axis1"),
    *("start_dim", "end_dim", "dimension", "source", "destination"),
}
# These count their axes in a result that has one more than their argument.
_ADDS_AN_AXIS = {"unsqueeze", "unsqueeze_", "unsqueeze_copy", "stack", "_stack", "diag_embed"}
# The `dims` of `tile` are repeats, and to a weight norm -1 means the whole tensor.
_NO_AXES = {"tile", "_weight_norm", "norm_except_dim"}

# Tracing writes these out where the user wrote nothing.
_AS_GOOD_AS_NONE = {
    "pin_memory": False,
    "layout": torch.strided,
    "memory_format": torch.preserve_format,
}

# Other names for one function, with the same arguments in the same order.
_SYNONYMS = {
    "__and__": "bitwise_and",
    "__iand__": "bitwise_and",
    "__ior__": "bitwise_or",
    "__or__": "bitwise_or",
    "__xor__": "bitwise_xor",
    "absolute": "abs",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
    "divide": "div",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "linalg_matmul": "matmul",
    "max": "maximum",
    "min": "minimum",
    "moveaxis": "movedim",
    "multiply": "mul",
    "negative": "neg",
    "not_equal": "ne",
    "special_erf": "erf",
    "special_expit": "sigmoid",
    "special_log_softmax": "log_softmax",
    "special_softmax": "softmax",
    "subtract": "sub",
    "swapaxes": "transpose",
    "swapdims": "transpose",
    "true_divide": "div",
}
# Other libraries' operators for the dtypes and devices that PyTorch's own cannot be traced with.
_STAND_INS = {"transformers.grouped_mm_fallback": aten._grouped_mm.default}  # noqa: SLF001


@dataclass(frozen=True)
class Parameter:
    """One argument of a schema. `type` is as the schema prints it, without `Optional`."""

    name: str
    type: str
    optional: bool
    required: bool
    default: Any
    keyword_only: bool
    written: bool
    length: int | None
    is_axis: bool


@cache
def parameters(op: OpOverload) -> tuple[Parameter, ...]:
    return tuple(_parameter(op, argument) for argument in schema_of(op).arguments)


def _parameter(op: OpOverload, argument: Any) -> Parameter:
    text = str(argument.real_type).replace("SymInt", "int")
    optional = text.startswith("Optional[")
    text = text[len("Optional[") : -1] if optional else text
    default = argument.default_value
    # Schemas store these enumerations as numbers.
    if default is not None and text == "ScalarType":
        default = _DTYPES[default]
    elif default is not None and text == "MemoryFormat":
        default = _MEMORY_FORMATS[default]
    return Parameter(
        name=argument.name,
        type=text,
        optional=optional,
        required=not argument.has_default_value(),
        default=default,
        keyword_only=argument.kwarg_only,
        written=argument.alias_info is not None and argument.alias_info.is_write,
        length=argument.N,
        is_axis=op.namespace == "aten"
        and short_name(op) not in _NO_AXES
        and argument.name in _AXIS_NAMES
        and text in ("int", "List[int]"),
    )


name_of = cache(full_name)


def find(namespace: str, name: str) -> OpOverloadPacket | None:
    try:
        packet = getattr(getattr(torch.ops, namespace), name)
    except (AttributeError, RuntimeError):
        return None
    return packet if isinstance(packet, OpOverloadPacket) else None


def names_in(namespace: str) -> set[str]:
    prefix = f"{namespace}::"
    known = (name for name in all_operator_names() if name.startswith(prefix))
    return {name.removeprefix(prefix).split(".")[0] for name in known}


@cache
def overloads(packet: OpOverloadPacket) -> list[OpOverload]:
    """The overloads that can stand in a traced graph, without TorchScript's own or `out=`."""
    every = (getattr(packet, name) for name in packet.overloads())
    return [
        op
        for op in every
        if has_kernel(op.name()) and not any(p.written and p.keyword_only for p in parameters(op))
    ]


@cache
def takes_axes(op: OpOverload) -> bool:
    return any(p.is_axis for p in parameters(op))


def takes_named_axes(op: OpOverload) -> bool:
    """Whether this is an overload for named tensors, which older versions of PyTorch have."""
    return any(p.name in _AXIS_NAMES and "str" in p.type for p in parameters(op))


def by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of a call under its schema name, in schema order, defaults filled in."""
    named = {}
    for at, p in enumerate(parameters(op)):
        if at < len(args):
            named[p.name] = args[at]
        elif p.name == "self" and "input" in kwargs:
            named[p.name] = kwargs["input"]
        else:
            named[p.name] = kwargs.get(p.name, p.default)
    return named


def as_written(op: OpOverload, args: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Named arguments as tracing would record them: by position, without trailing defaults."""

    def is_default(p: Parameter) -> bool:
        value = args[p.name]
        return not p.required and type(value) is type(p.default) and repr(value) == repr(p.default)

    positional = [p for p in parameters(op) if not p.keyword_only]
    while positional and is_default(positional[-1]):
        positional.pop()
    keywords = [p for p in parameters(op) if p.keyword_only and not is_default(p)]
    return [args[p.name] for p in positional], {p.name: args[p.name] for p in keywords}


def respell(op: OpOverload, args: dict[str, Any]) -> tuple[OpOverload, dict[str, Any]]:
    """The one spelling of a call: `multiply` and `mul_` are `mul`, `rsub` is `sub`."""
    twin = _twin(op)
    if twin is not op:
        return twin, by_name(twin, list(args.values()), {})
    name = name_of(op)
    if name == "aten.rsub" and "out" not in args:
        return aten.sub.Tensor, {**args, "self": args["other"], "other": args["self"]}
    if name in ("aten._softmax", "aten._log_softmax") and "out" not in args:
        public = aten.softmax.int if op is aten._softmax.default else aten.log_softmax.int
        dtype = torch.float32 if args["half_to_float"] is True else None
        return public, {"self": args["self"], "dim": args["dim"], "dtype": dtype}
    return op, args


@cache
def normal_operator(op: OpOverload) -> OpOverload:
    return respell(op, {p.name: None for p in parameters(op)})[0]


@cache
def respelled_name(op: OpOverload) -> str:
    return name_of(normal_operator(op))


@cache
def computes_in_place(op: OpOverload) -> bool:
    """Whether `op` stores in its first argument what a functional twin would return."""
    first = parameters(op)[:1]
    return bool(first) and first[0].written and not parameters(_twin(op))[0].written


@cache
def _twin(op: OpOverload) -> OpOverload:
    if name_of(op) in _STAND_INS:
        return _STAND_INS[name_of(op)]
    if op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
        return op
    own = name = short_name(op)
    if name not in _SYNONYMS and parameters(op) and parameters(op)[0].written:
        name = name.removesuffix("_")
    name = _SYNONYMS.get(name, name)
    packet = find("aten", name) if name != own else None
    types = [p.type for p in parameters(op)]
    for other in overloads(packet) if packet else ():
        if [p.type for p in parameters(other)] == types:
            return other
    return op


class Axis(int):
    """An axis, counted from the end. It is compared with a number as PyTorch reads that number."""

    rank: int

    def __new__(cls, axis: int, rank: int) -> Axis:
        self = super().__new__(cls, axis - rank if axis >= 0 else axis)
        self.rank = rank
        return self

    def counted_like(self, other: object) -> int:
        """From the front beside a number that is not negative, or a size; else from the end."""
        is_negative = isinstance(other, int | float) and other < 0
        return int(self) if is_negative else int(self) + self.rank

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Axis):
            return int(self) == int(other)
        return other in (int(self), int(self) + self.rank)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


def normalise(op: OpOverload, args: dict[str, Any], rank: int | None) -> dict[str, Any]:
    """Spell out lists that a number stands for, and mark axes. `rank` is the highest given."""
    normal = dict(args)
    for p in _respellable(op):
        value = plain_form(p, args[p.name])
        if p.is_axis and rank is not None:
            count = max(1, rank + (short_name(op) in _ADDS_AN_AXIS))
            if isinstance(value, list):
                value = [Axis(a, count) if isinstance(a, int) else a for a in value]
            elif isinstance(value, int):
                value = Axis(value, count)
        normal[p.name] = value
    return normal


@cache
def _respellable(op: OpOverload) -> tuple[Parameter, ...]:
    return tuple(
        p
        for p in parameters(op)
        if p.is_axis or p.type.startswith("List[") or p.name in _AS_GOOD_AS_NONE
    )


def plain_form(p: Parameter, value: Any) -> Any:
    """One form for an argument. Where a schema says `int[2]`, `1` and `[1]` mean `[1, 1]`."""
    if p.optional and p.name in _AS_GOOD_AS_NONE and value is _AS_GOOD_AS_NONE[p.name]:
        return None
    if p.type == "List[int]" and isinstance(value, int):
        value = [value]
    if isinstance(value, list | tuple):
        return list(value) * (p.length if p.length and len(value) == 1 else 1)
    return value
