"""The layers that `torch.ao`'s `quantize_dynamic` makes, as steps that a tracer can follow.

Such a layer keeps its weight in an object of FBGEMM's or QNNPACK's. Its tensors are taken out, and
kept beside it for as long as the layer has that very object.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.ao.nn.quantized import dynamic

from rewrite.compat import process
from rewrite.compat.fakes import undisturbed
from rewrite.compat.modules import packed_holder, packed_weight

LAYER, FORWARD = dynamic.Linear, dynamic.Linear.forward
_SMALLEST_SCALE = 6.1e-5

_layers: weakref.WeakSet[Any] = weakref.WeakSet()


class _Unpacked:
    """The tensors are parameters, so that tracers take them for weights."""

    def __init__(self, layer: Any) -> None:
        self.source, (weight, bias) = packed_weight(layer), (layer.weight(), layer.bias())
        if weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            pair = weight.q_scale(), weight.q_zero_point()
            scales, zeros = (torch.tensor(number).repeat(len(weight)) for number in pair)
        else:
            scales, zeros = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
        tensors = weight.int_repr(), scales.float(), zeros if zeros.any() else None, bias
        self.codes, self.scales, self.zeros, self.bias = (
            None if tensor is None else nn.Parameter(tensor, False) for tensor in tensors
        )
        is_reduced = (layer.version or 0) >= 4 and torch.backends.quantized.engine != "qnnpack"
        self.high = 127 if is_reduced else 255

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles of a model go without it."""
        return type(None), ()


def _unpack(layer: Any) -> bool:
    """Gives whether the layer has integer weights. A tracer runs this, and records nothing."""
    own = vars(packed_holder(layer))
    if own["dtype"] != torch.qint8:
        return False
    known, now = own.get("unpacked"), packed_weight(layer)
    if not known or (known.source is not now and known is not now):
        with undisturbed(), torch.inference_mode(False):
            own["unpacked"] = _Unpacked(layer)
        _layers.add(layer)
    return True


_unpack = torch.compiler.assume_constant_result(_unpack)


def refresh(_frame: Any = None) -> bool:
    """A guard that always holds. It follows the layers that have been given other weights."""
    for layer in list(_layers):
        _unpack(layer)
    return True


@contextlib.contextmanager
def exported(model: nn.Module) -> Iterator[None]:
    """Export refuses a model that holds a packed object, so each makes way for its tensors."""
    layers = [part for part in model.modules() if type(part).forward is FORWARD and _unpack(part)]
    with contextlib.ExitStack() as stack:
        for layer in layers:
            holder = packed_holder(layer)
            stack.enter_context(process.replaced(holder, "_packed_params", holder.unpacked))
        if layers:
            stack.enter_context(process.replaced(LAYER, "forward", forward))
        yield


def forward(self: Any, x: Tensor) -> Tensor:
    if x.dtype != torch.float32 or not x.is_cpu or x.dim() < 2 or not _unpack(self):
        return FORWARD(self, x)
    own, ops = packed_holder(self).unpacked, torch.ops.quantized_decomposed
    x, codes = x.detach() if x.requires_grad else x, (0, own.high, torch.uint8)
    given = ops.choose_qparams.tensor(x, 0, own.high, _SMALLEST_SCALE, torch.uint8)
    x = ops.dequantize_per_tensor.tensor(
        ops.quantize_per_tensor.tensor(x, *given, *codes), *given, *codes
    )
    weight = ops.dequantize_per_channel.default(
        own.codes, own.scales, own.zeros, 0, -128, 127, torch.int8
    )
    return F.linear(x, weight, own.bias)
