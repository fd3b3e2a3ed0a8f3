"""``rewrite::group_norm``: GroupNorm and the activation after it."""

from __future__ import annotations

from collections.abc import Sequence
from string import ascii_uppercase
from typing import NamedTuple

import torch
from torch import Tensor

from rewrite.replacements.operators import activations, checks, norms
from rewrite.replacements.operators.checks import BadArgument, surely
from rewrite.replacements.operators.record import Operator


class GroupNorm(NamedTuple):
    """`activation(F.group_norm(x, groups, weight, bias, eps))`, row-major or channels last."""

    x: Tensor
    groups: int
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5
    activation: str = "none"
    slope: float = 0.01
    channels_last: bool = False


def reference(call: GroupNorm) -> Tensor:
    wide, weight, bias = norms.in_one_dtype(call.x, call.weight, call.bias)
    y = torch.group_norm(wide, call.groups, weight, bias, call.eps)
    return laid_out(activations.chosen(call)(y if wide is call.x else y.to(call.x.dtype)), call)


def laid_out(y: Tensor, call: GroupNorm) -> Tensor:
    return y.movedim(1, -1).contiguous().movedim(-1, 1) if call.channels_last else y.contiguous()


def shape(call: GroupNorm) -> Sequence[int]:
    x = call.x
    checks.floating("x", x, 2)
    activations.check(call.activation)
    if call.groups < 1 or surely(x.shape[1] % call.groups != 0):
        raise BadArgument(f"{x.shape[1]} channels do not make {call.groups} groups")
    checks.per_feature(x.shape[1], weight=call.weight, bias=call.bias)
    return x.shape


def _autocast(device: str, call: GroupNorm) -> Tensor:
    return torch.ops.rewrite.group_norm(norms.for_autocast(device, call.x), *call[1:])


OPERATOR = Operator(
    name="group_norm",
    call=GroupNorm,
    reference=reference,
    shape=shape,
    axes=lambda call: "n{0}, C, C -> n{0}".format(ascii_uppercase[2 : 1 + call.x.dim()]),
    sample=lambda t, b, n: GroupNorm(t(b, 4, n), 2, t(4), t(4), 1e-3, "silu", 0.01, True),
    order=lambda call, rank: (0, *range(2, rank), 1) if call.channels_last else range(rank),
    autocast=_autocast,
    kernels=("native",),
    left_to_inductor=True,
)
