"""``rewrite::experts``: a mixture of experts, each of which is two linear layers and a gate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rewrite.compat import dispatch
from rewrite.replacements.operators import activations, checks, linear, quantized_linear
from rewrite.replacements.operators.checks import BadArgument, surely
from rewrite.replacements.operators.linear import Linear
from rewrite.replacements.operators.quantized_linear import QuantizedLinear
from rewrite.replacements.operators.record import Operator

LAYERS = "up", "down"
GATE = "activation", "slope", "gated", "interleaved", "limit", "offset"


class Experts(NamedTuple):
    """The sum over s of `shares[..., s] * down[e](activation(up[e](x)))`, for e = `chosen[..., s]`.

    A number that is no expert's adds nothing. If `gated`, the result of `up` is a gate and its
    partner, in halves or `interleaved`. They give
    `activation(min(gate, limit)) * (clamp(partner, -limit, limit) + offset)`.
    A weight that has scales is codes, as `quantized_linear` takes them.
    """

    x: Tensor
    up: Tensor
    down: Tensor
    chosen: Tensor
    shares: Tensor
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    activation: str = "none"
    slope: float = 0.01
    gated: bool = False
    interleaved: bool = False
    limit: float | None = None
    offset: float = 0.0
    frozen: bool = False
    up_scales: Tensor | None = None
    up_zeros: Tensor | None = None
    down_scales: Tensor | None = None
    down_zeros: Tensor | None = None
    bits: int = 4

    def stacks(self, name: str) -> list[Any]:
        """The weight, scales, zeros and bias of one of the `LAYERS`."""
        return [getattr(self, name + part) for part in ("", "_scales", "_zeros", "_bias")]

    def layer(self, x: Tensor, weight: Tensor, scales: Any, zeros: Any, bias: Any) -> Any:
        """As a call of `linear` or `quantized_linear`."""
        if scales is None:
            return Linear(x, weight, bias, frozen=self.frozen)
        return QuantizedLinear(x, weight, scales, zeros, bias, frozen=self.frozen, bits=self.bits)

    def first_expert(self) -> list[Any]:
        """Its layers, for an input whose values mean nothing."""
        hidden = self.x.new_empty(1, self.up.shape[1] // (1 + self.gated))
        own: Any = ([t if t is None else t[0] for t in self.stacks(name)] for name in LAYERS)
        return [self.layer(x, *each) for x, each in zip((self.x, hidden), own, strict=True)]


def _gate(call: Experts, y: Tensor) -> Tensor:
    if not call.gated:
        return activations.chosen(call)(y)
    half = y.shape[1] // 2
    gate, partner = (y[:, ::2], y[:, 1::2]) if call.interleaved else (y[:, :half], y[:, half:])
    if call.limit is not None:
        gate, partner = gate.clamp(max=call.limit), partner.clamp(-call.limit, call.limit)
    return activations.chosen(call)(gate) * (partner + call.offset if call.offset else partner)


def _grouped(call: Experts, name: str, x: Tensor, owners: Tensor) -> Tensor:
    """Each row through its owner's layer. They are sorted, and those that have none are last."""
    count, features = getattr(call, name).shape[:2]
    stacks = ([None] * count if t is None else t.unbind() for t in call.stacks(name))
    experts = list(zip(*stacks, strict=True))

    def through(expert: int, rows: Tensor) -> Tensor:
        layer = call.layer(rows, *experts[expert])
        return F.linear(*(layer if type(layer) is Linear else quantized_linear.plain(layer))[:3])

    is_traced = type(owners) is not Tensor or dispatch.count_dispatch_modes()
    is_captured = not is_traced and x.is_cuda and torch.cuda.is_current_stream_capturing()
    if is_traced or dispatch.is_transformed() or is_captured:
        # A trace or a CUDA graph cannot count the rows, so every expert takes them all.
        masks = [(owners == expert)[:, None] for expert in range(count)]
        parts = [through(at, x.where(own, 0)).where(own, 0) for at, own in enumerate(masks)]
        return sum(parts[1:], parts[0])
    *groups, rest = x.split(owners.bincount(minlength=count + 1).tolist())
    parts = [through(at, rows) for at, rows in enumerate(groups) if len(rows) or not at]
    return torch.cat([*parts, rest.new_zeros(len(rest), features)])


def reference(call: Experts) -> Tensor:
    x, chosen, count = call.x, call.chosen, len(call.up)
    is_expert = (chosen >= 0) & (chosen < count)
    owners, order = chosen.long().where(is_expert, count).flatten().sort(stable=True)
    rows = x.unsqueeze(0).flatten(0, -2)[order // max(chosen.shape[-1], 1)]
    y = _grouped(call, "down", _gate(call, _grouped(call, "up", rows, owners)), owners)
    y = y[order.argsort()].view(*chosen.shape, y.shape[1])
    return (y * call.shares.where(is_expert, 0).unsqueeze(-1)).sum(-2).to(x.dtype)


def shape(call: Experts) -> tuple[int, ...]:
    x, chosen = call.x, call.chosen
    checks.floating("x", x, 1)
    checks.floating("shares", call.shares, 1)
    activations.check(call.activation)
    if chosen.dtype not in (torch.int32, torch.int64):
        raise BadArgument(f"chosen must be int32 or int64, not {chosen.dtype}")
    for name in ("shares", "chosen"):
        checks.sized(name, getattr(call, name).shape, (*x.shape[:-1], call.shares.shape[-1]))
    for name in LAYERS:
        weight, scales, zeros, _ = stacks = call.stacks(name)
        if weight.dim() != 3 or surely(weight.shape[0] == 0):
            raise BadArgument(f"{name} must be a stack of matrices, not {list(weight.shape)}")
        if scales is None and zeros is not None:
            raise BadArgument(f"{name} has zeros, but no scales")
        for stack in (t for t in stacks if t is not None):
            checks.sized(f"the stack of {name}", stack.shape[:1], call.up.shape[:1])
    if call.gated and surely(call.up.shape[1] % 2 != 0):
        raise BadArgument(f"a gated `up` needs an even number of rows, not {call.up.shape[1]}")
    if call.limit is not None and not call.limit >= 0:
        raise BadArgument(f"limit must be 0 or more, not {call.limit}")
    for name, layer in zip(LAYERS, call.first_expert(), strict=True):
        try:
            (linear if type(layer) is Linear else quantized_linear).shape(layer)
        except BadArgument as error:
            raise BadArgument(f"in {name}, {error}") from None
    return *x.shape[:-1], call.down.shape[1]


def _under_autocast(_: str, call: Experts) -> Tensor:
    """Autocast does not lower a grouped product, but it may have lowered x."""
    weights = (weight for weight, scales, _, _ in map(call.stacks, LAYERS) if scales is None)
    floats = [t for t in (*weights, call.up_bias, call.down_bias) if t is not None]
    x = call.x.to(floats[0].dtype) if floats else call.x
    return torch.ops.rewrite.experts(x, *call[1:]).to(call.x.dtype)


def _sample(t: Callable[..., Tensor], b: int, n: int) -> Experts:
    chosen = (t(b, n, 2) * 2).detach().abs().long()
    weights, biases = (t(3, 6, 4), t(3, 5, 3)), (t(3, 6), t(3, 5))
    return Experts(
        t(b, n, 4), *weights, chosen, t(b, n, 2), *biases, "silu", 0.01, True, True, 2.0, 1.0
    )


OPERATOR: Operator[Experts] = Operator(
    name="experts",
    call=Experts,
    reference=reference,
    shape=shape,
    axes=lambda _: "...K, EHC, END, ...S, ...S, EH, EN, EHG, EHG, ENF, ENF -> ...N",
    sample=_sample,
    autocast=_under_autocast,
    kernels=("native", "triton"),
)
