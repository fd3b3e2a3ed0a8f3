"""Arithmetic that several kernels share."""

import triton
import triton.language as tl

from rewrite.kernels.gpu import chip

INTERPRETED = tl.constexpr(chip.INTERPRETED)
INF = tl.constexpr(float("inf"))
LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def zero_tile(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    # Triton 3.6 takes the fields of a spec as arguments, but not inside a list of sizes.
    return tl.zeros([ROWS, COLUMNS], tl.float32)


@triton.jit
def filled(LENGTH: tl.constexpr, value: tl.tensor) -> tl.tensor:
    return tl.full([LENGTH], value, tl.float32)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, accumulated in float32 or int32. `Chip.precision` says how to multiply."""
    if a.dtype == tl.int8:
        total = tl.dot(a, b, total, out_dtype=tl.int32)
    elif SPEC.precision == "split":
        total = _split_dot(a, b, total)
    elif SPEC.precision == "tf32":
        total = tl.dot(_to_tf32(a), _to_tf32(b), total, input_precision="tf32")
    else:
        total = _plain_dot(a, b, total)
    return total


@triton.jit
def _plain_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # it would multiply the bit patterns of bfloat16 as integers
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def _to_tf32(x: tl.tensor) -> tl.tensor:
    """Round to nearest, as cuBLAS does. A tensor core would drop the last 13 bits."""
    bits = (x.to(tl.uint32, bitcast=True) + 0x1000) >> 13 << 13
    return tl.where(tl.abs(x) < 3.4e38, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def _first_bits(x: tl.tensor) -> tl.tuple:
    """The first 8 bits of float32 as bfloat16, and what is left. Truncating cannot overflow."""
    bits = x.to(tl.uint32, bitcast=True) >> 16
    first = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return first, x - (bits << 16).to(tl.float32, bitcast=True)


@triton.jit
def _thirds(x: tl.tensor) -> tl.tuple:
    high, rest = _first_bits(x)
    middle, rest = _first_bits(rest)
    low, rest = _first_bits(rest)
    return high, middle, low


@triton.jit
def _split_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """A float32 product on tensor cores: three bfloat16 numbers sum to each operand exactly.

    Of the nine products of parts, the three smallest are below float32's rounding.
    """
    a_high, a_middle, a_low = _thirds(a)
    b_high, b_middle, b_low = _thirds(b)
    part = _plain_dot(a_low, b_high, None)
    part = _plain_dot(a_high, b_low, part)
    part = _plain_dot(a_middle, b_middle, part)
    part = _plain_dot(a_middle, b_high, part)
    part = _plain_dot(a_high, b_middle, part)
    # An infinity leaves NaN in its lower parts. The high parts alone then give the answer.
    part = _plain_dot(a_high, b_high, tl.where(tl.abs(part) < INF, part, 0.0))
    # A tensor core truncates its sums, so the long sum is kept outside it.
    return part if total is None else total + part


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest value of `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:  # it would truncate
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        rounded = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = x.to(dtype)
    return rounded


@triton.jit
def at_least(x: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.maximum(x, bound, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def at_most(x: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.minimum(x, bound, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def nan_to_inf(x: tl.tensor) -> tl.tensor:
    """Let a NaN survive `tl.max`, which would drop it."""
    return tl.where(x == x, x, INF)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The closed form cancels near zero, and a large cap would multiply that error.
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 1 / 36, series, 1 - 2 / (1 + tl.exp2(x * (2 * LOG2E))))


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    """Abramowitz and Stegun's formula 7.1.26: good to 1e-7, and shorter than `tl.erf`."""
    t = 1 + tl.abs(x) * (0.3275911 * 0.7071067811865476)
    t = tl.rsqrt(t * t)  # two instructions, where a division takes eight
    series = -1.453152027 / 2 + t * (1.061405429 / 2)
    series = 0.254829592 / 2 + t * (-0.284496736 / 2 + t * (1.421413741 / 2 + t * series))
    tail = t * series * tl.exp2(x * x * (-0.5 * LOG2E))
    return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def _ramp(x: tl.tensor) -> tl.tensor:
    return at_most(at_least(x + 3, 0.0), 6.0) * (1 / 6)


@triton.jit
def activate(x: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    if SPEC.activation == "relu":
        x = at_least(x, 0.0)
    elif SPEC.activation == "gelu":
        x = x * normal_cdf(x)
    elif SPEC.activation == "gelu_tanh":  # (1 + tanh(u)) / 2 is the sigmoid of 2u
        x = x / (1 + tl.exp2(x * (1 + 0.044715 * x * x) * (-2 * 0.7978845608028654 * LOG2E)))
    elif SPEC.activation == "silu":
        x = x / (1 + tl.exp2(x * -LOG2E))
    elif SPEC.activation == "hardswish":
        x = x * _ramp(x)
    elif SPEC.activation == "hardsigmoid":
        x = _ramp(x)
    elif SPEC.activation == "relu6":
        x = at_most(at_least(x, 0.0), 6.0)
    elif SPEC.activation == "leaky_relu":
        x = tl.where(x < 0, x * SPEC.slope, x)
    elif SPEC.activation == "quick_gelu":
        x = x / (1 + tl.exp2(x * (-1.702 * LOG2E)))
    elif SPEC.activation == "sigmoid":
        x = 1 / (1 + tl.exp2(x * -LOG2E))
    elif SPEC.activation == "tanh":
        x = tanh(x)
    else:
        tl.static_assert(SPEC.activation == "none", "the kernels lack this activation")
    return x
