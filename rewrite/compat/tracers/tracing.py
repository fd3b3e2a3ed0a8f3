"""Tracing a function on tensors whose sizes are symbols of our choosing."""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.exc import UncapturedHigherOrderOpError
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.fx import Node
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
)

DATA_DEPENDENT = (
    DataDependentOutputException,
    GuardOnDataDependentSymNode,
    UncapturedHigherOrderOpError,
)
SET_GRAD_ENABLED = torch._C._set_grad_enabled
READS_A_NUMBER = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)


class Symbols:
    """Makes symbolic sizes for the fake tensors of `mode`, and says what was assumed of them."""

    def __init__(self) -> None:
        self._sizes = ShapeEnv(duck_shape=False)
        self._count = 0
        self.mode = FakeTensorMode(shape_env=self._sizes, allow_non_fake_inputs=True)

    def size(self, example: int) -> Any:
        """Equal examples get different symbols. 0 and 1 stay numbers."""
        self._count += 1
        source = ConstantSource(f"size_{self._count}")
        symbol = self._sizes.create_symbol(example, source, DimDynamic.DYNAMIC)
        return self._sizes.create_symintnode(symbol, hint=example, source=source)

    def guards(self) -> list[Any]:
        """The conditions under which the traces so far hold, as sympy expressions."""
        return [guard.expr for guard in self._sizes.guards]

    def current(self, expr: Any) -> Any:
        """An expression without the symbols that have since been found equal to something else."""
        return self._sizes.replace(expr)


def example_of(size: Any) -> Any:
    """The value of a symbolic number in the example, with no guard. None if data decides it."""
    return (
        size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size
    )


def node_of(tensor: torch.Tensor) -> Node | None:
    """The node that the running `make_fx` has for a tensor."""
    mode = proxy_tensor.get_proxy_mode()
    slot = mode.tracer.tensor_tracker.get(tensor) if mode else None
    return slot.proxy.node if slot else None
