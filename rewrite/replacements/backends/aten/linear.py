"""`linear` on the matrix kernels that PyTorch ships. oneDNN packs a frozen weight."""

from __future__ import annotations

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from rewrite.compat import kernels
from rewrite.replacements.backends.aten import probes
from rewrite.replacements.backends.aten.activations import IN_PLACE, ONEDNN, in_range
from rewrite.replacements.operators.activations import chosen
from rewrite.replacements.operators.linear import OPERATOR, Linear
from rewrite.replacements.operators.record import Plan
from rewrite.weights import packing

# A smaller weight is multiplied in less time than it takes to find its packed copy.
_MIN_PACKED = 1 << 15


def prepare(call: Linear) -> Plan:
    activation, gated, activate = call.activation, call.gated, chosen(call)
    product = _product(call._replace(activation="none") if gated else call)

    def run(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        factor: Tensor | None,
        residual: Tensor | None,
    ) -> Tensor:
        y = product(x, weight, bias)
        if gated:
            gate, up = y.chunk(2, -1)
            y = gate * up if activation == "none" else activate(gate).mul_(up)
        if factor is not None:
            y.mul_(factor)
        if residual is not None:
            y.add_(residual)
        return y.contiguous()

    return in_range(OPERATOR, call, run)


def _product(call: Linear) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """Chooses how to compute `activation(x @ weight.T + bias)`."""
    activate, epilogue = chosen(call, IN_PLACE), ONEDNN.get(call.activation)
    layout = call.weight.shape, call.weight.stride(), call.weight.dtype

    def plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return activate(F.linear(x, weight, bias))

    def on_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        packed = packing.packed(weight, ("onednn", layout), kernels.pack_for_onednn)
        if packed is None:
            return plain(x, weight, bias)
        bias = None if bias is None else bias.contiguous()
        y = kernels.onednn_linear().default(x, packed, bias, *epilogue or ONEDNN["none"])
        return y if epilogue else activate(y)

    is_worth_it = call.frozen and call.x.is_cpu and call.weight.numel() >= _MIN_PACKED
    return on_onednn if is_worth_it and probes.works("onednn_linear", call.x.dtype) else plain
