"""A sum and its norm that record gradients."""

from __future__ import annotations

import torch
from torch import Tensor

from rewrite.replacements.operators import OPERATORS
from rewrite.replacements.operators.norms import AddLayerNorm, AddRmsNorm


def after_sum(norm: str, call: AddRmsNorm | AddLayerNorm) -> tuple[Tensor, Tensor]:
    """In two steps, since a caller who asks for the sum's gradient wants the norm's share too."""
    OPERATORS[f"add_{norm}"].shape(call)
    total = (call.x + call.residual).contiguous()
    return getattr(torch.ops.rewrite, norm)(total, *call[2:]), total
