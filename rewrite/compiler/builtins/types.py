"""The types of the rule language, and how those of PyTorch's schemas map to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rewrite.compiler.builtins.classes import Function
from rewrite.compiler.terms import Kind
from rewrite.values import Value

NUMBERS = (int, float, complex, torch.SymInt, torch.SymFloat)


class ValueType(NamedTuple):
    """A type other than a tensor's. A list's `python` types are those of its items."""

    kind: Kind
    python: Any

    def accepts(self, value: Any) -> bool:
        if self.kind is Kind.LIST:
            return isinstance(value, list) and all(map(self._is_item, value))
        return self._is_item(value)

    def _is_item(self, value: Any) -> bool:
        return isinstance(value, self.python) and isinstance(value, bool) == (self.python is bool)


VALUE_TYPES = {
    "Scalar": ValueType(Kind.NUMBER, (int, float)),
    "Int": ValueType(Kind.NUMBER, (int, torch.SymInt)),
    "Flag": ValueType(Kind.FLAG, bool),
    "Str": ValueType(Kind.STRING, str),
    "Ints": ValueType(Kind.LIST, (int, torch.SymInt)),
    "Dims": ValueType(Kind.LIST, (int, torch.SymInt)),
    "DType": ValueType(Kind.DTYPE, torch.dtype),
    "Device": ValueType(Kind.DEVICE, torch.device),
    "Scalars": ValueType(Kind.LIST, (int, float)),
    **dict.fromkeys(("Op", "Pointwise", "Chain", "Region"), ValueType(Kind.FUNCTION, Function)),
}

DTYPE_FAMILIES: dict[str, Callable[[torch.dtype], bool]] = {
    "Tensor": lambda dtype: True,
    "Float": lambda dtype: dtype.is_floating_point,
    "Integer": lambda d: not (d.is_floating_point or d.is_complex or d == torch.bool),
    "Bool": lambda dtype: dtype == torch.bool,
}


class SchemaType(NamedTuple):
    """What an operator's argument takes: in rule text, in a built call, and as a declared type."""

    kinds: tuple[Kind, ...]
    python: Any
    declared: str | None


_SCHEMA_TYPES = {
    "Tensor": SchemaType((Kind.TENSOR,), Value, None),
    "number": SchemaType((Kind.NUMBER, Kind.FLAG), NUMBERS, "Scalar"),
    "float": SchemaType((Kind.NUMBER,), (int, float), "Scalar"),
    "int": SchemaType((Kind.NUMBER,), (int, torch.SymInt), "Int"),
    "bool": SchemaType((Kind.FLAG,), bool, "Flag"),
    "str": SchemaType((Kind.STRING,), str, "Str"),
    "ScalarType": SchemaType((Kind.DTYPE,), torch.dtype, "DType"),
    "Device": SchemaType((Kind.DEVICE, Kind.STRING), (torch.device, str), "Device"),
    "Any": SchemaType(tuple(Kind), object, "Str"),  # the name of a process group
    "List[int]": SchemaType((Kind.LIST,), (list, int), "Ints"),
}


def schema_type(name: str) -> SchemaType:
    if name.startswith("List[") and name not in _SCHEMA_TYPES:
        return _SCHEMA_TYPES["List[int]"]._replace(declared=name)
    return _SCHEMA_TYPES.get(name) or SchemaType((), object, name)
