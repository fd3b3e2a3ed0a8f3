"""``rewrite::conv``: a convolution with its batch norm, its residual and its activation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rewrite.ops import axes
from rewrite.replacements.operators import activations, checks
from rewrite.replacements.operators.checks import BadArgument, surely
from rewrite.replacements.operators.record import Operator, lowered, promoted, zeros_from

LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}
NORM = "norm_mean", "norm_var", "norm_weight", "norm_bias"


class Conv(NamedTuple):
    """`activation(batch_norm(conv(x, weight) + bias) + residual)`, channels last.

    There is a batch norm only if `norm_mean` and `norm_var` are given.
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    residual: Tensor | None = None
    activation: str = "none"
    promote: bool = False
    slope: float = 0.01
    transposed: bool = False
    output_padding: Sequence[int] | None = None
    frozen: bool = True
    norm_mean: Tensor | None = None
    norm_var: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    eps: float = 1e-5

    def per_axis(self, name: str) -> tuple[int, ...]:
        """The stride, a padding or the dilation, with a value for each axis."""
        values, axes, least = getattr(self, name), self.x.dim() - 2, int("padding" not in name)
        values = [0] if values is None else values
        if len(values) not in (1, axes) or min(values) < least:
            raise BadArgument(f"{name} needs 1 or {axes} values of {least} or more, not {values}")
        return tuple(values) * (axes // len(values))


def reference(call: Conv) -> Tensor:
    x, weight, bias, stride, padding, dilation, groups = call[:7]
    if surely(x.numel() == 0) or surely(weight.numel() == 0):  # PyTorch refuses some of these
        bare = Conv(*call[:7], transposed=call.transposed, output_padding=call.output_padding)
        y = _plus_bias(zeros_from(OPERATOR.check(bare), x, weight), bias)
    else:
        kind = call.transposed, call.per_axis("output_padding")
        y = torch.convolution(x, weight, bias, stride, padding, dilation, *kind, groups)
    return finish(y, call)


def _plus_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else (y.movedim(1, -1) + bias).movedim(-1, 1)


def finish(y: Tensor, call: Conv) -> Tensor:
    """All that follows the bias."""
    if call.norm_mean is not None:
        terms = call.norm_weight, call.norm_bias, call.norm_mean, call.norm_var
        y = torch.batch_norm(y, *terms, False, 0.0, call.eps, True)
    y = y if call.residual is None else y + call.residual
    return channels_last(activations.chosen(call)(y))


def channels_last(y: Tensor) -> Tensor:
    """The layout of every result. PyTorch has no name for it in one dimension."""
    if y.dim() == 3:
        return y.mT.contiguous().mT
    # With axes of size 1, `contiguous` accepts strides that later operators take for row-major.
    layout = LAYOUTS[y.dim()]
    return y.contiguous(memory_format=layout).to(memory_format=layout)


def shape(call: Conv) -> list[int]:
    x, weight, groups = call.x, call.weight, call.groups
    checks.floating("x", x)
    checks.alike(x, weight=weight)
    activations.check(call.activation)
    if not 3 <= x.dim() <= 5 or weight.dim() != x.dim():
        raise BadArgument(f"x and weight need one rank, 3 to 5, not {x.dim()} and {weight.dim()}")
    batch, channels, *sizes = x.shape
    features, per_group, *window = weight.shape
    if call.transposed and groups > 0:
        features, per_group = per_group * groups, features // groups
    is_grouped = groups > 0 and not surely(weight.shape[0] % groups != 0)
    if not is_grouped or surely(per_group * groups != channels):
        message = f"weight {list(weight.shape)} in {groups} groups does not fit {channels} channels"
        raise BadArgument(message)
    terms = {name: term for name in ("bias", *NORM) if (term := getattr(call, name)) is not None}
    if terms.keys() & NORM and not terms.keys() >= set(NORM[:2]):
        raise BadArgument("a batch norm needs both norm_mean and norm_var")
    checks.alike(x, **terms)
    checks.per_feature(features, **terms)
    if call.output_padding is not None and not call.transposed:
        raise BadArgument("only a transposed convolution has an output_padding")
    result = [batch, features]
    geometry = map(call.per_axis, ("stride", "padding", "dilation", "output_padding"))
    for size, taps, step, pad, gap, extra in zip(sizes, window, *geometry, strict=True):
        if call.transposed:
            result.append((size - 1) * step - 2 * pad + gap * (taps - 1) + extra + 1)
            if extra >= max(step, gap) or surely(result[-1] < 0):
                raise BadArgument(f"the paddings {pad} and {extra} are too large")
            continue
        room = size + 2 * pad - gap * (taps - 1) - 1
        if surely(room < 0):
            raise BadArgument(f"the window {window} is larger than the padded input {sizes}")
        result.append(room // step + 1)
    checks.elementwise(x, result, residual=call.residual)
    return result


def _autocast(device: str, call: Conv) -> Tensor:
    # The lowered weight lasts one call, so there is nothing to gain from packing it.
    x, weight, bias = lowered(device, *call[:3])
    if call.promote:
        bare = call._replace(x=x, weight=weight, bias=None, residual=None, activation="none")
        y = promoted(reference(bare._replace(norm_mean=None)), call.weight, call.bias)
        return finish(_plus_bias(y, call.bias), call)
    return reference(call._replace(x=x, weight=weight, bias=bias))


OPERATOR: Operator[Conv] = Operator(
    name="conv",
    call=Conv,
    reference=reference,
    shape=shape,
    axes=lambda c: axes.convolution(c.x.dim(), c.x.dim(), c.groups == 1 and not c.transposed),
    sample=lambda t, b, n: Conv(
        t(b, 2, n, 3), t(2, 2, 3, 3), t(2), [1, 1], [1, 1], [1, 1], 1, t(b, 2, n, 3), "silu"
    ),
    order=lambda call, rank: (0, *range(2, rank), 1),
    autocast=_autocast,
    kernels=("native",),
    left_to_inductor=True,
)
