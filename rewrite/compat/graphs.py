"""fx graphs, and the nested containers that hold their inputs and outputs."""

from __future__ import annotations

from torch.fx import Node
from torch.utils import _pytree as pytree

__all__ = ["pytree"]


def is_erased(node: Node) -> bool:
    return node._erased
