"""The constants of the rule language."""

from __future__ import annotations

import math
from typing import Any

import torch

from rewrite.compiler.terms import Kind

DTYPES: dict[str, torch.dtype] = {
    name: value for name, value in sorted(vars(torch).items()) if isinstance(value, torch.dtype)
}
DEVICES = ("cpu", "cuda", "meta", "mps", "xpu", "hpu", "ipu", "maia", "mtia", "npu", "xla")

CONSTANTS: dict[str, Any] = {
    "True": True,
    "False": False,
    "None": None,
    "inf": math.inf,
    "nan": math.nan,
    "pi": math.pi,
    **DTYPES,
    **{name: value for name, value in vars(torch).items() if type(value) is torch.memory_format},
    **{device: device for device in DEVICES},
}

# No variable or step may have one of these names. It may hide any other constant, such as `half`,
# so this list never grows: a new dtype must not break a rule that already uses its name.
RESERVED = frozenset(
    {
        *("True", "False", "None", "inf", "nan", "pi", "cpu", "cuda", "meta", "mps", "xpu"),
        *("float64", "float32", "float16", "bfloat16", "complex64", "complex128"),
        *("int64", "int32", "int16", "int8", "uint8", "bool"),
    }
)

CAST_METHODS = {
    name: DTYPES[name] for name in ("double", "float", "half", "bfloat16", "long", "int", "bool")
}


def kind_of(value: Any) -> Kind:
    kinds = (
        (bool, Kind.FLAG),
        (int | float, Kind.NUMBER),
        (str, Kind.STRING),
        (list, Kind.LIST),
        (torch.dtype, Kind.DTYPE),
        (type(None), Kind.NONE),
    )
    return next((kind for types, kind in kinds if isinstance(value, types)), Kind.ANY)
