"""PyTorch's tables of decompositions, and the trace of a call under one."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._python_dispatch import TorchDispatchMode

from rewrite.compat.operators import OpOverload

Table = Mapping[Any, Callable[..., Any]]


def tables() -> list[Table]:
    """That from which core ATen's are chosen; and Inductor's, if a graph may have met it."""
    inductor = sys.modules.get("torch._inductor.decomposition")
    return [decomposition_table, *([inductor.decompositions] if inductor else [])]


def is_composite(op: OpOverload) -> bool:
    """Whether a trace below autograd never holds `op` itself."""
    return bool(op._can_decompose())


def composites() -> dict[Any, Callable[..., Any]]:
    """A table with which export takes every composite operator apart, as AOTAutograd does."""
    from torch._export.utils import _collect_all_valid_cia_ops, _get_decomp_for_cia  # slow

    return {op: _get_decomp_for_cia(op) for op in _collect_all_valid_cia_ops()}


def may_decompose(op: OpOverload) -> bool:
    return is_composite(op) or any(op in table for table in tables())


def traced(
    call: Callable[[], Any],
    table: Table,
    keeps: Callable[[OpOverload], bool],
    record: Callable[[OpOverload, Any, Any, Any], None],
) -> Any:
    """Run `call`, decomposing all but what it `keeps`. `record` gets each call and its result."""

    class Tracer(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            if op.namespace == "prim":  # a query such as that for the device
                return op(*args, **kwargs)
            way = op.decompose if is_composite(op) else None if keeps(op) else table.get(op)
            if way:
                with self:
                    if (result := way(*args, **kwargs)) is not NotImplemented:
                        return result
            record(op, args, kwargs, result := op(*args, **kwargs))
            return result

    with enable_python_dispatcher(), Tracer():
        return call()


def has_autocast_kernel(op: OpOverload, device: torch.device) -> bool:
    key = f"Autocast{device.type.upper()}"
    is_known = hasattr(torch._C.DispatchKey, key)
    return is_known and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
