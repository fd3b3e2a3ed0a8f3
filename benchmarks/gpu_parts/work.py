"""Count the launches that a computation would make on a GPU, and the bytes that they would move."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rewrite.replacements.operators import OPERATORS
from rewrite.replacements.selection import selector

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_FREE |= {"_assert_tensor_metadata", "device", "_fused_sdp_choice", "lift_fresh"}
_WAITING = {"equal", "_local_scalar_dense", "nonzero", "masked_select"}


class Work(TorchDispatchMode):
    """Each ATen call that computes is one launch, which moves each of its tensors once.

    `kernel_launches` tells how many Triton has made so far. They move their operator's tensors.
    """

    def __init__(self, kernel_launches: Callable[[], int] = int) -> None:
        super().__init__()
        self.launches = self.bytes = self.waits = 0
        self._kernel_launches = kernel_launches

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func.namespace == "rewrite" and name in OPERATORS:
            before = self._kernel_launches()
            with self:
                result = selector.kernel_of(OPERATORS[name])(*args)
            if made := self._kernel_launches() - before:
                self._count(made, (args, result))
            return result
        if func.namespace != "prim" and func.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        result = func(*args, **kwargs)
        if not (func.is_view or name in _FREE):
            self.waits += name in _WAITING
            self._count(1, (args[name == "copy_" :], kwargs, result))
        return result

    def _count(self, launches: int, tensors: Any) -> None:
        leaves = tree_leaves(tensors)
        moved = [x for x in leaves if isinstance(x, torch.Tensor) and x.device.type != "meta"]
        self.launches += launches * bool(moved)
        self.bytes += sum(x.numel() * x.itemsize for x in moved)
