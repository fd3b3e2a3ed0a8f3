"""Operators and their schemas."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # noqa: F401  (rules name these operators)
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket"]

schema_of: Callable[[OpOverload], Any] = operator.attrgetter("_schema")
attention_choice = torch._fused_sdp_choice
has_kernel = torch._C._dispatch_has_kernel
all_operator_names = torch._C._dispatch_get_all_op_names

OWN_NAMESPACES = "aten", "prims", "quantized_decomposed", "rewrite"
"""Those of the operators that come with PyTorch or with this package."""


def short_name(target: Any) -> str:
    """`add` for `aten.add.Tensor`. For a Python function, its name."""
    return getattr(target, "_opname", None) or getattr(target, "__name__", str(target))


def full_name(op: OpOverload | OpOverloadPacket) -> str:
    """`aten.add` for `aten.add`, and for each of its overloads."""
    name = op._schema.name if isinstance(op, OpOverload) else op._qualified_op_name
    return name.replace("::", ".")
