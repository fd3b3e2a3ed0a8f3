"""What each kernel must compute, in NumPy and float64."""

import math

import numpy as np
import torch

# Absolute for results up to 1, relative above: a few roundings of the dtype.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def wide(tensor):
    return None if tensor is None else tensor.detach().cpu().double().numpy()


def rounded(array, dtype):
    return wide(torch.from_numpy(np.ascontiguousarray(array)).to(dtype))


def assert_matches(got, want, dtype, tolerance=None):
    """NaNs stay NaNs, finite results stay finite and close, and infinities stay non-finite."""
    assert (got.dtype, got.shape) == (dtype, want.shape)
    assert got.is_contiguous()
    got, finite = wide(got), np.isfinite(want)
    assert np.isnan(got[np.isnan(want)]).all(), "a NaN became a number"
    assert np.array_equal(np.isfinite(got), finite), "other elements are finite"
    tolerance = tolerance or TOLERANCES[dtype]
    np.testing.assert_allclose(got[finite], want[finite], rtol=tolerance, atol=tolerance)


@np.errstate(all="ignore")
def attention(
    q, k, v, bias, keep, score_factor=None, weight_factor=None, sink=None,
    *, fill, scale, causal, causal_bias, cap, low, high, floor, safe,
):  # fmt: skip
    def swallowed(scores, dtype):
        """A huge mask leaves only as much of a score as the chain's dtype can hold beside it."""
        return np.where(scores < -1000, rounded(scores, dtype), scores)

    group = q.shape[1] // k.shape[1]
    keys, values = (np.repeat(wide(tensor), group, axis=1) for tensor in (k, v))
    scores = wide(q) @ keys.swapaxes(2, 3) * scale
    future = np.triu(np.ones(scores.shape[2:], bool), 1)
    if cap is not None:
        scores = cap * np.tanh(scores / cap)
    if low is not None:
        scores = np.maximum(scores, low)
    if high is not None:
        scores = np.minimum(scores, high)
    if score_factor is not None:
        scores = scores * wide(score_factor)
    if keep is not None:
        scores = np.where(keep.cpu().numpy(), scores, fill)
    if causal:
        scores = np.where(future, fill, scores)
    if causal_bias:
        scores = swallowed(np.where(future, scores + causal_bias, scores), torch.float32)
    if bias is not None:
        scores = swallowed(scores + wide(bias), torch.float32)
    if causal_bias if bias is None else bias.dtype == q.dtype:
        scores = swallowed(scores, q.dtype)
    if floor is not None:
        scores = np.maximum(scores, floor)
    if sink is not None:
        scores = np.concatenate([scores, np.broadcast_to(wide(sink), (*q.shape[:3], 1))], 3)
    weights = np.exp(scores - scores.max(3, keepdims=True))
    weights /= weights.sum(3, keepdims=True)
    if safe:
        weights = np.where((scores == -np.inf).all(3, keepdims=True), 0.0, weights)
    weights = weights[..., : k.shape[2]]
    return (weights if weight_factor is None else weights * wide(weight_factor)) @ values


ACTIVATIONS = {
    "none": lambda y: y,
    "relu": lambda y: np.maximum(y, 0),
    "gelu": lambda y: y * (1 + np.vectorize(math.erf)(y / math.sqrt(2))) / 2,
    "gelu_tanh": lambda y: y * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))) / 2,
    "silu": lambda y: y / (1 + np.exp(-y)),
    "hardswish": lambda y: y * np.clip(y / 6 + 0.5, 0, 1),
    "hardsigmoid": lambda y: np.clip(y / 6 + 0.5, 0, 1),
    "relu6": lambda y: np.clip(y, 0, 6),
    "leaky_relu": lambda y: np.maximum(y, y / 100),
    "quick_gelu": lambda y: y / (1 + np.exp(-1.702 * y)),
    "sigmoid": lambda y: 1 / (1 + np.exp(-y)),
    "tanh": np.tanh,
}


@np.errstate(all="ignore")
def linear(x, weight, bias, factor, residual, *, activation, gated):
    y = wide(x) @ wide(weight).T + (0 if bias is None else wide(bias))
    y, up = np.split(y, 2, axis=1) if gated else (y, 1)
    y = ACTIVATIONS[activation](y) * up * (1 if factor is None else wide(factor))
    return y + (0 if residual is None else wide(residual))


@np.errstate(all="ignore")
def norm(x, residual, weight, bias, *, eps, offset, centred):
    total = wide(x) if residual is None else rounded(wide(x) + wide(residual), x.dtype)
    spread = total - total.mean(1, keepdims=True) if centred else total
    y = spread / np.sqrt((spread**2).mean(1, keepdims=True) + eps)
    y = y * (1 if weight is None else wide(weight) + offset)
    return y + (0 if bias is None else wide(bias)), total


@np.errstate(all="ignore")
def rotary(x, cos, sin, *, interleaved):
    x, half = wide(x), x.shape[-1] // 2
    places = np.arange(2 * half)
    partners = places ^ 1 if interleaved else (places + half) % (2 * half)
    return x * wide(cos) + x[..., partners] * np.where(partners > places, -1, 1) * wide(sin)


def quantized(features, depth, groups, codes, dtype, zero):
    """Random codes, scales and zeros of a weight whose sums are about 1.

    `codes` is "int8", "int4", a float8 dtype, or "uint" and the bits of each.
    """
    top = {"int8": 128, "int4": 8}.get(codes)
    if top:
        weight = torch.randint(-top, top, (features, depth), dtype=torch.int8)
    elif isinstance(codes, str):
        top, width = 2 ** bits_of(codes), -(-depth * bits_of(codes) // 8)
        weight = torch.randint(256, (features, width), dtype=torch.uint8)
    else:
        top, weight = 8, (torch.randn(features, depth) * torch.rand(depth) ** 4 * 16).to(codes)
    scales = (torch.randn(features, groups) / top / depth**0.5).to(dtype)
    zeros = torch.randint(max(-top, -128), min(top, 128), (features, groups))
    return weight, scales, zero and zeros.to(zero)


def mixture(draw, dtype, codes, biased, choices, tokens, sizes):
    """The tensors of a call of `experts`. `draw(shape)` gives a stack of floats."""
    count, depth, hidden, wide_hidden, features, groups = sizes
    stacks, tables = [], []
    for rows, columns in ((wide_hidden, depth), (features, hidden)):
        if codes:
            zero = torch.int8 if "uint" in str(codes) else None
            flat = quantized(count * rows, columns, math.gcd(groups, columns), codes, dtype, zero)
            weight, *own = (t if t is None else t.unflatten(0, (count, rows)) for t in flat)
        else:
            weight, own = draw((count, rows, columns)).mul_(columns**-0.5), [None, None]
        stacks, tables = [*stacks, weight], tables + own
    biases = [torch.randn(w.shape[:2]).to(dtype) if biased else None for w in stacks]
    chosen = torch.randint(-1, count + 1, (tokens, choices))
    x, shares = torch.randn(tokens, depth).to(dtype), torch.rand(tokens, choices) / choices
    return x, *stacks, chosen, shares, *biases, *tables


def experts(x, up, down, chosen, shares, *rest, activation, gated, bits=4, **gate):
    def layer(rows, e, weight, bias, scales, zeros):
        weight, zeros = weight[e], zeros if zeros is None else zeros[e]
        if scales is not None:
            weight = dequantized(weight, scales[e], zeros, bits, depth=rows.shape[1])
        return rounded(rows @ wide(weight).T + (0 if bias is None else wide(bias[e])), x.dtype)

    total, limit = np.zeros((len(x), down.shape[1])), gate.get("limit") or np.inf
    for e in range(len(up)):
        y, partner = layer(wide(x), e, up, rest[0], *rest[2:4]), 1
        if gated:
            y, partner = (y[:, ::2], y[:, 1::2]) if gate.get("interleaved") else np.split(y, 2, 1)
            y, partner = y.clip(max=limit), partner.clip(-limit, limit) + gate.get("offset", 0)
        y = rounded(ACTIVATIONS[activation](y) * partner, x.dtype)
        share = wide((shares * (chosen == e)).sum(1, keepdim=True))
        total += share * layer(y, e, down, rest[1], *rest[4:])
    return total


def bits_of(codes):
    return int(codes[4:]) if str(codes).startswith("uint") else 4


def dequantized(weight, scales, zeros, bits=4, group=0, depth=None):
    codes = weight.double()
    if weight.dtype == torch.uint8:
        codes = codes.repeat_interleave(8 // bits, 1)
        codes = codes // 2 ** (torch.arange(codes.shape[1]) * bits % 8) % 2**bits
    codes = codes[:, :depth]
    of = torch.arange(codes.shape[1]) // (group or codes.shape[1] // scales.shape[1])
    return (codes - (0 if zeros is None else zeros.double()[:, of])) * scales.double()[:, of]


def fake_quantized(x, quantize="none", x_scales=None, x_zeros=None, low=-128, high=127, **how):
    """x in float64, after the steps that torchao and PyTorch's own quantisers take."""
    if quantize == "none":
        return x.double()
    if x_scales is None:
        least, most = x.aminmax(dim=-1, keepdim=True) if how.get("per_row", True) else x.aminmax()
        least, most = least.clamp(max=0), most.clamp(min=0)
        span = torch.max(-least, most) * 2 if quantize == "symmetric" else most - least
        x_scales = (span / (high - low)).clamp(min=how.get("eps", 0.0))
        if quantize == "asymmetric":
            x_zeros = (low - (least / x_scales).round()).clamp(low, high)
    codes, scales, zeros = x.float(), x_scales.float(), 0 if x_zeros is None else x_zeros.float()
    if quantize != "codes":
        codes = (codes / scales if how.get("divide") else codes * (1 / scales)).round() + zeros
    return (codes.clamp(low, high).nan_to_num(0).double() - zeros) * scales.double()
