"""`linear` on the matrix kernels that PyTorch ships.

In fp32 the fastest product is MKL's packed one on Intel's processors, and oneDNN's 1x1
convolution on AMD's. Either beats an epilogue, even with the activation and the residual as passes
of their own; only the tanh GELU on Intel does not. oneDNN alone packs half precision.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rewrite.replacements import linear_pointwise, pages, prepack, private
from rewrite.replacements.activations import ACTIVATIONS, NO_EPILOGUE, Activation

# A smaller weight is multiplied in less time than it takes to find its packed copy.
_MIN_PACKED = 1 << 15
# With fewer results, setting up a oneDNN call costs more than its epilogue saves.
_MIN_EPILOGUE = 1 << 14
# MKL is a few percent faster with a weight packed for just the rows at hand. But one packed
# for fewer rows than this would be slow for a later, longer input.
_MIN_PACKED_ROWS = 256
# A convolution's packed copy serves one number of rows. Two cover a prompt and its decoding steps.
_MAX_COPIES = 2
# On AMD, oneDNN beats MKL even with no packed copy, from this many weights and multiplications on.
_MIN_UNPACKED, _MIN_UNPACKED_WORK = 1 << 19, 1 << 25

# Both take tensors with the sizes, dtypes and devices that they were made for.
Plan = Callable[[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None], Tensor]
_Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def run(
    x: Tensor, weight: Tensor, *rest: Any, activation: str, gated: bool, frozen: bool
) -> Tensor:
    """`x` has any rank. The rest are the bias, and a factor and residual that broadcast."""
    return plan(x, weight, activation, gated, frozen)(x, weight, *rest)


def plan(x: Tensor, weight: Tensor, activation: str, gated: bool, frozen: bool) -> Plan:
    pack = frozen and x.is_cpu and weight.numel() >= _MIN_PACKED
    if not gated:
        product = _product(x, weight, None, activation, pack)
    elif x.is_cpu and activation in ("gelu", "gelu_tanh"):
        # GELU is fast only on a contiguous tensor or as an epilogue, so each half gets a product.
        gate, up = _product(x, weight, 0, activation, pack), _product(x, weight, 1, "none", pack)
        product = partial(_gated_apart, gate, up)
    else:
        product = partial(_gated, _product(x, weight, None, "none", pack), activation)
    return partial(_finished, product)


def _finished(
    product: _Product,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    factor: Tensor | None,
    residual: Tensor | None,
) -> Tensor:
    y = product(x, weight, bias)
    if factor is not None:
        y.mul_(factor)
    if residual is not None:
        y.add_(residual)
    return y.contiguous()


def _gated(
    both: _Product, activation: str, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    gate, up = both(x, weight, bias).chunk(2, -1)
    return gate * up if activation == "none" else ACTIVATIONS[activation].apply(gate).mul_(up)


def _gated_apart(
    gate: _Product, up: _Product, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    weights, biases = weight.chunk(2), (None, None) if bias is None else bias.chunk(2)
    return gate(x, weights[0], biases[0]).mul_(up(x, weights[1], biases[1]))


def _product(x: Tensor, whole: Tensor, half: int | None, activation: str, pack: bool) -> _Product:
    """Chooses how to compute act(x @ weight.T + bias), for `whole` or for one half of it."""
    weight = whole if half is None else whole.chunk(2)[half]
    act, rows = ACTIVATIONS[activation], x.numel() // x.shape[-1]
    activate = act.in_place

    def plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return activate(_plain(x, weight, bias, rows))

    if x.is_cpu and x.dtype == torch.float32 and private.is_amd():
        copy = _pointwise_copy(whole, weight, half, rows) if pack else None
        if copy is None and _repays_onednn(weight, rows):
            inner = partial(_onednn, None, ACTIVATIONS["none"])
            return lambda x, weight, bias: activate(inner(x, weight, bias))
        if copy is None:
            return plain
        pointwise = linear_pointwise.plan(x, copy)
        return lambda x, _, bias: activate(pointwise(x, bias))

    epilogue = activation == "gelu_tanh" and x.is_cpu and rows * weight.shape[0] >= _MIN_EPILOGUE
    if pack and not epilogue and private.works("mkl_linear", x.dtype):
        packed = prepack.packed(whole, ("mkl", half), lambda: _for_mkl(weight, rows))
        mkl = torch.ops.mkl._mkl_linear.default
        return lambda x, weight, bias: activate(mkl(x, packed, weight, bias, rows))

    if (pack or (epilogue and weight.is_contiguous())) and private.works("onednn_linear", x.dtype):
        copy = (
            prepack.packed(whole, ("onednn", half), lambda: _for_onednn(weight)) if pack else None
        )
        return partial(_onednn, copy, act)
    return plain


def _repays_onednn(weight: Tensor, rows: int) -> bool:
    size = weight.numel()
    is_large = size >= _MIN_UNPACKED and rows * size >= _MIN_UNPACKED_WORK
    return is_large and weight.is_contiguous() and private.works("onednn_linear", weight.dtype)


def _onednn(
    packed: Tensor | None, act: Activation, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    y = torch.ops.mkldnn._linear_pointwise.default(
        x,
        weight if packed is None else packed,
        None if bias is None else bias.contiguous(),
        *(act.onednn or NO_EPILOGUE),
    )
    return y if act.onednn else act.in_place(y)


def _plain(x: Tensor, weight: Tensor, bias: Tensor | None, rows: int) -> Tensor:
    features, width = weight.shape
    if not pages.helps(x, rows * features):
        return F.linear(x, weight, bias)
    y = pages.empty(x, (*x.shape[:-1], features))
    left, out = x.reshape(rows, width), y.view(rows, features)
    if bias is None:
        torch.mm(left, weight.T, out=out)
    else:
        torch.addmm(bias, left, weight.T, out=out)
    return y


def _pointwise_copy(whole: Tensor, weight: Tensor, half: int | None, rows: int) -> Tensor | None:
    """The copy of `weight` for this many rows, unless other sizes have used up the allowance."""
    if not private.works("onednn_pointwise", weight.dtype):
        return None
    copies: dict[int, Tensor] = prepack.packed(whole, ("pointwise", half), dict)
    if rows not in copies and len(copies) < _MAX_COPIES and linear_pointwise.fits(rows, weight):
        copies[rows] = linear_pointwise.pack(weight, rows)
    return copies.get(rows)


def _for_mkl(weight: Tensor, rows: int) -> Tensor:
    rows = rows if rows >= _MIN_PACKED_ROWS else private.PACKED_ROWS
    return torch.ops.mkl._mkl_reorder_linear_weight(weight.detach().contiguous(), rows)


def _for_onednn(weight: Tensor) -> Tensor:
    dense = weight.detach().contiguous()
    return torch.ops.mkldnn._reorder_linear_weight(dense, private.PACKED_ROWS)
