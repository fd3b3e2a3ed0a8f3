"""`linear` on the matrix kernels that PyTorch ships."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from rewrite.replacements.activations import ACTIVATIONS


def run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    factor: Tensor | None,
    residual: Tensor | None,
    *,
    activation: str,
    gated: bool,
    frozen: bool,
) -> Tensor:
    y = F.linear(x, weight, bias)
    if gated:
        gate, up = y.chunk(2, 1)
        y = ACTIVATIONS[activation].apply(gate) * up
    else:
        y = ACTIVATIONS[activation].in_place(y)
    if factor is not None:
        y.mul_(factor)
    if residual is not None:
        y.add_(residual)
    return y
