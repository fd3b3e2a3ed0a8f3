"""A quantised weight's integers: one in each int8, or two in each uint8, the low half first."""

import torch
from torch import Tensor


def unpacked(weight: Tensor) -> Tensor:
    """With one code in each element."""
    if weight.dtype != torch.uint8:
        return weight
    return torch.stack([weight & 15, weight >> 4], -1).flatten(-2)
