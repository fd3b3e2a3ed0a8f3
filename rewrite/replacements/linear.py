"""``rewrite::linear``: a matrix product with its bias, activation, gate, factor and residual."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from rewrite.replacements import activations, checks, dispatch, linear_library, prepack, registry
from rewrite.replacements.activations import ACTIVATIONS
from rewrite.replacements.checks import fault, surely
from rewrite.replacements.prepack import outline

SCHEMA = (
    'linear(Tensor x, Tensor weight, Tensor? bias=None, str activation="none", '
    "Tensor? factor=None, Tensor? residual=None, bool gated=False, bool frozen=False) -> Tensor"
)

_LIBRARY = {frozen: partial(linear_library.run, frozen=frozen) for frozen in (False, True)}


def reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "none",
    factor: Tensor | None = None,
    residual: Tensor | None = None,
    gated: bool = False,
    frozen: bool = False,
) -> Tensor:
    y = F.linear(x, weight, bias)
    act = ACTIVATIONS[activation].apply
    if gated:
        half = weight.shape[0] // 2
        y = act(y[..., :half]) * y[..., half:]
    else:
        y = act(y)
    return _finish(y, factor, residual)


def _finish(y: Tensor, factor: Tensor | None, residual: Tensor | None) -> Tensor:
    if factor is not None:
        y = y * factor
    if residual is not None:
        y = y + residual
    return y.contiguous()


def _checked_shape(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    factor: Tensor | None,
    residual: Tensor | None,
    gated: bool,
) -> tuple[int, ...]:
    checks.floating("linear", "x", x, 1)
    checks.alike("linear", "weight", weight, x)
    activations.check("linear", activation)
    *batch, width = x.shape
    if weight.dim() != 2 or surely(weight.shape[1] != width):
        raise fault("linear", f"weight has shape {list(weight.shape)}, but must be [N, {width}]")
    features = weight.shape[0]
    if bias is not None:
        checks.alike("linear", "bias", bias, x)
        checks.sized("linear", "bias", bias.shape, (features,))
    if gated and surely(features % 2 != 0):
        raise fault("linear", f"a gated weight needs an even number of rows, not {features}")
    shape = (*batch, features // 2 if gated else features)
    for name, operand in (("factor", factor), ("residual", residual)):
        if operand is not None:
            checks.alike("linear", name, operand, x)
            checks.broadcasts("linear", name, operand.shape, shape)
    return shape


def _fake(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "none",
    factor: Tensor | None = None,
    residual: Tensor | None = None,
    gated: bool = False,
    frozen: bool = False,
) -> Tensor:
    return x.new_empty(_checked_shape(x, weight, bias, activation, factor, residual, gated))


def _kernel(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "none",
    factor: Tensor | None = None,
    residual: Tensor | None = None,
    gated: bool = False,
    frozen: bool = False,
) -> Tensor:
    args = x, weight, bias, activation, factor, residual, gated
    if registry.library_only(x) and x.numel() and weight.numel():
        if frozen:
            tensors = outline(x), outline(bias), outline(factor), outline(residual)
            plan = prepack.planned(weight, (tensors, activation, gated), _plan, *args, frozen)
        else:
            plan = _plan(*args, frozen)
        return dispatch.run("linear", plan, x, weight, bias, factor, residual)
    shape = _checked_shape(*args)
    if 0 in shape or not x.numel():
        return reference(*args)
    matrices = _as_matrix(factor, shape), _as_matrix(residual, shape)
    operands = x.reshape(-1, x.shape[-1]), weight, bias, *matrices
    y = dispatch.run("linear", _LIBRARY[frozen], *operands, activation=activation, gated=gated)
    return y.view(shape)


def _plan(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    factor: Tensor | None,
    residual: Tensor | None,
    gated: bool,
    frozen: bool,
) -> linear_library.Plan:
    _checked_shape(x, weight, bias, activation, factor, residual, gated)
    return linear_library.plan(x, weight, activation, gated, frozen)


def _as_matrix(operand: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    return None if operand is None else operand.expand(shape).reshape(-1, shape[-1])


def _autocast(
    device: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "none",
    factor: Tensor | None = None,
    residual: Tensor | None = None,
    gated: bool = False,
    frozen: bool = False,
) -> Tensor:
    x, low = registry.lowered(x, device), registry.lowered(weight, device)
    bias = None if bias is None else registry.lowered(bias, device)
    frozen = frozen and low is weight  # a copy that lasts one call is not worth packing
    if all(operand is None or operand.dtype == x.dtype for operand in (factor, residual)):
        return torch.ops.rewrite.linear(x, low, bias, activation, factor, residual, gated, frozen)
    # Autocast lowers only the product; a wider factor or residual then widens the result.
    y = torch.ops.rewrite.linear(x, low, bias, activation, None, None, gated, frozen)
    return _finish(y, factor, residual)


registry.define(
    SCHEMA, kernel=_kernel, reference=reference, fake=_fake, autocast=_autocast, addend="residual"
)
