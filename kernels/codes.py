"""The codes of a quantised weight, and how a layer's input is made into codes.

A weight has one code in each int8 or float8, or several in each uint8, the low bits first.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FLOAT8 = torch.float8_e4m3fn, torch.float8_e5m2
DTYPES = torch.int8, torch.uint8, *FLOAT8
BITS = 1, 2, 4, 8
DYNAMIC = "symmetric", "asymmetric"
SCHEMES = "none", "given", "codes", *DYNAMIC


class Quantizer(NamedTuple):
    """The operator's arguments of these names."""

    quantize: str
    low: int
    high: int
    per_row: bool
    divide: bool
    eps: float

    @property
    def shift(self) -> int:
        """What to subtract from a code, so that it fits an int8."""
        return 128 if self.high > 127 else 0


def unpacked(weight: Tensor, bits: int, depth: int) -> Tensor:
    """With one code in each element. `bits` is for a weight of uint8."""
    if weight.dtype != torch.uint8 or bits == 8:
        return weight
    parts = [(weight >> at) & (2**bits - 1) for at in range(0, 8, bits)]
    return torch.stack(parts, -1).flatten(-2)[..., :depth]


def packed(codes: Tensor, bits: int) -> Tensor:
    """The other way, from uint8."""
    parts = F.pad(codes, [0, -codes.shape[-1] % (8 // bits)]).unflatten(-1, (-1, 8 // bits))
    first, *others = parts.unbind(-1)
    for at, part in enumerate(others, 1):
        first = torch.add(first, part, alpha=1 << at * bits)
    return first.contiguous()
