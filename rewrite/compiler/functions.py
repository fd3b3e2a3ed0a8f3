"""The names that the language itself defines."""

from __future__ import annotations

import math
from dataclasses import dataclass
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
    "double": torch.float64,
    "float": torch.float32,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "long": torch.int64,
    "int": torch.int32,
    "bool": torch.bool,
}

# What an operator means when an operand is a tensor.
TENSOR_OPERATORS = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "/": "div",
    "//": "floor_divide",
    "%": "remainder",
    "**": "pow",
    "@": "matmul",
    "==": "eq",
    "!=": "ne",
    "<": "lt",
    "<=": "le",
    ">": "gt",
    ">=": "ge",
}


@dataclass(frozen=True)
class Function:
    takes: tuple[Kind, ...]
    gives: Kind


_T, _N, _L, _D, _A = Kind.TENSOR, Kind.NUMBER, Kind.LIST, Kind.DTYPE, Kind.ANY

FUNCTIONS = {
    "about": Function((_N,), _N),
    "above_diagonal": Function((_T, _N, _N), _A),
    "as_matmul": Function((Kind.STRING, _T, _T), _L),
    "below_diagonal": Function((_T, _N, _N), _A),
    "broadcast": Function((_L, _L), _L),
    "default": Function((_A, _A), _A),
    "epsilon": Function((_D,), _N),
    "finite": Function((_N,), Kind.FLAG),
    "fits": Function((_T, _L), Kind.FLAG),
    "fold": Function((_T,), _T),
    "holds": Function((_D, _D), Kind.FLAG),
    "is_frozen": Function((_T,), Kind.FLAG),
    "len": Function((_L,), _N),
    "prod": Function((_L,), _N),
    "promote": Function((_D, _D), _D),
    "range": Function((_N,), _L),
    "same_padding": Function((_L, _L), _L),
}

# On numbers these are arithmetic; on tensors, the PyTorch operators of the same name.
NUMBER_FUNCTIONS = {
    **dict.fromkeys(("abs", "exp", "log", "sqrt"), Function((_N,), _N)),
    **dict.fromkeys(("max", "min"), Function((_N, _N), _N)),
}

ATTRIBUTES = {
    "shape": Function((_T,), _L),
    "ndim": Function((_T,), _N),
    "dtype": Function((_T,), _D),
    "device": Function((_T,), Kind.DEVICE),
    "type": Function((Kind.DEVICE,), Kind.STRING),
    "index": Function((Kind.DEVICE,), _A),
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
