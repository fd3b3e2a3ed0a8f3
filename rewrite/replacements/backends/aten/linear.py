"""`linear` on the matrix kernels that PyTorch ships. oneDNN packs a frozen weight."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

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
_MAX_LIVE = 0.85  # of the rows. With more, gathering them costs what it saves


def prepare(call: Linear) -> Plan:
    activation, gated, activate = call.activation, call.gated, chosen(call)
    product = _product(call._replace(activation="none") if gated else call)

    def run(x: Tensor, weight: Tensor, bias: Any, factor: Any, residual: Any, live: Any) -> Tensor:
        # Counting the rows would stall an accelerator.
        if live is not None and x.is_cpu and live.sum() <= _MAX_LIVE * live.numel():
            shape = *x.shape[:-1], len(weight) // (1 + gated)
            rows = live.expand(*shape[:-1], 1).flatten().nonzero()[:, 0]

            def some(whole: Any, sizes: Sequence[int]) -> Any:
                return None if whole is None else whole.expand(sizes).reshape(-1, sizes[-1])[rows]

            out, terms = x.new_zeros(shape), (some(factor, shape), some(residual, shape), None)
            out.view(-1, shape[-1])[rows] = run(some(x, x.shape), weight, bias, *terms)
            return out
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
