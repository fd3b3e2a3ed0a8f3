"""``rewrite::group_norm``: GroupNorm and the activation after it."""

from __future__ import annotations

from collections.abc import Sequence
from string import ascii_uppercase
from typing import NamedTuple

import torch
from torch import Tensor

from rewrite.replacements.operators import activations, checks
from rewrite.replacements.operators.checks import fault, surely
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


def normalized(call: GroupNorm) -> Tensor:
    x, groups, *terms = call[:4]
    if any(term is not None and term.dtype != x.dtype for term in terms):
        wide = torch.promote_types(x.dtype, torch.float32)
        weight, bias = (None if term is None else term.to(wide) for term in terms)
        return torch.group_norm(x.to(wide), groups, weight, bias, call.eps).to(x.dtype)
    return torch.group_norm(*call[:5])


def laid_out(y: Tensor, call: GroupNorm) -> Tensor:
    return y.movedim(1, -1).contiguous().movedim(-1, 1) if call.channels_last else y.contiguous()


def shape(call: GroupNorm) -> Sequence[int]:
    x = call.x
    checks.floating("group_norm", "x", x, 2)
    activations.check("group_norm", call.activation)
    if call.groups < 1 or surely(x.shape[1] % call.groups != 0):
        raise fault("group_norm", f"{x.shape[1]} channels do not make {call.groups} groups")
    for label, term in (("weight", call.weight), ("bias", call.bias)):
        if term is not None:
            checks.floating("group_norm", label, term)
            checks.beside("group_norm", label, term, x)
            checks.sized("group_norm", label, term.shape, (x.shape[1],))
    return x.shape


def _autocast(device: str, call: GroupNorm) -> Tensor:
    x = call.x
    # Autocast runs group_norm in fp32 on accelerators, and leaves it alone on a CPU.
    if device != "cpu" and x.device.type == device:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
    return torch.ops.rewrite.group_norm(x, *call[1:])


OPERATOR = Operator(
    name="group_norm",
    call=GroupNorm,
    reference=lambda call: laid_out(activations.chosen(call)(normalized(call)), call),
    shape=shape,
    axes=lambda call: "n{0}, C, C -> n{0}".format(ascii_uppercase[2 : 1 + call.x.dim()]),
    sample=lambda t, b, n: GroupNorm(t(b, 4, n), 2, t(4), t(4), 1e-3, "silu", 0.01, True),
    order=lambda call, rank: (0, *range(2, rank), 1) if call.channels_last else range(rank),
    autocast=_autocast,
    kernels=("native",),
    left_to_inductor=True,
)
