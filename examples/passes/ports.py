"""Stand-ins for the kernels that the rules in this folder call, as `torch.ops.ports.*`.

In this folder, `rewrite verify --import ports FILE` tests a rule. Collectives are simulated in one
process, as two ranks that hold equal data.
"""

import torch
import torch.ao.quantization.fx._decomposed  # noqa: F401  (registers the operators of `qd`)
import torch.nn.functional as F
from torch import Tensor

qd = torch.ops.quantized_decomposed
FP8, WORLD = torch.float8_e4m3fn, 2


def pure(function):
    """Registers `ports::NAME`. Its body is its fake kernel too."""
    op = torch.library.custom_op(f"ports::{function.__name__}", function, mutates_args=())
    op.register_fake(function)
    return op


def writes(*names):
    return lambda f: torch.library.custom_op(f"ports::{f.__name__}", f, mutates_args=names)


def rms(x, w, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * w


def fp8(x, scale):
    return (x / scale).clamp(-448, 448).to(FP8)


def _gated(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def _turn(x, angles):
    low, high = x.unflatten(-1, (-1, 2 * angles.shape[-1])).chunk(2, -1)
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).flatten(-2)


@writes("dest")
def rms_into(dest: Tensor, x: Tensor, w: Tensor, eps: float) -> None:
    dest.copy_(rms(x, w, eps))


@writes("dest")
def quant_into(dest: Tensor, x: Tensor, scale: Tensor) -> None:
    dest.copy_(fp8(x, scale))


@writes("dest")
def rms_quant_into(dest: Tensor, x: Tensor, w: Tensor, scale: Tensor, eps: float) -> None:
    dest.copy_(fp8(rms(x, w, eps), scale))


@writes("total")
def add_expert(
    total: Tensor,
    x: Tensor,
    choices: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    number: int,
) -> None:
    rows, slots = torch.where(choices == number)
    y = F.linear(F.silu(F.linear(x[rows], up)), down)
    total.index_add_(0, rows, y * weights[rows, slots, None])


@writes("keys", "values")
def cache_attention(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, start: int, end: int
) -> Tensor:
    keys[:, :, start:end], values[:, :, start:end] = k, v
    heads = (q @ keys[:, :, :end].mT).softmax(-1) @ values[:, :, :end]
    return heads.transpose(1, 2).flatten(2).contiguous()


cache_attention.register_fake(lambda q, *_: q.new_empty(q.transpose(1, 2).flatten(2).shape))


@writes("x", "residual")
def add_rms_inplace(x: Tensor, residual: Tensor, w: Tensor, eps: float) -> None:
    x.copy_(rms(residual.add_(x), w, eps))


@writes("dest", "residual")
def add_rms_quant_into(
    dest: Tensor, x: Tensor, residual: Tensor, w: Tensor, scale: Tensor, eps: float
) -> None:
    dest.copy_(fp8(rms(residual.add_(x), w, eps), scale))


@writes("dest")
def gated_quant_into(dest: Tensor, x: Tensor, scale: Tensor) -> None:
    dest.copy_(fp8(_gated(x), scale))


@pure
def rms_token_quant(x: Tensor, w: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    y = rms(x, w, eps)
    scale = y.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return fp8(y, scale), scale


@writes("q", "k")
def rope_inplace(q: Tensor, k: Tensor, angles: Tensor) -> None:
    q.copy_(_turn(q, angles))
    k.copy_(_turn(k, angles))


@writes("qkv")
def qk_norm_rope_inplace(
    qkv: Tensor, q_size: int, kv_size: int, qw: Tensor, kw: Tensor, angles: Tensor, eps: float
) -> None:
    for part, w in zip(qkv.split([q_size, kv_size, kv_size], -1), (qw, kw), strict=False):
        heads = part.unflatten(-1, (-1, len(w)))
        part.copy_(_turn(F.rms_norm(heads, w.shape, w, eps).flatten(-2), angles))


@pure
def all_reduce(x: Tensor, group: str) -> Tensor:
    return x * WORLD


@pure
def reduce_scatter(x: Tensor, world: int, group: str) -> Tensor:
    return x[: x.shape[0] // world] * world


@pure
def all_gather(x: Tensor, world: int, group: str) -> Tensor:
    return torch.cat([x] * world)


@pure
def all_reduce_add_rms(
    x: Tensor, residual: Tensor, w: Tensor, eps: float, group: str
) -> tuple[Tensor, Tensor]:
    summed = x * WORLD + residual
    return F.rms_norm(summed, w.shape, w, eps), summed


@pure
def matmul_reduce_scatter(x: Tensor, w: Tensor, world: int, group: str) -> Tensor:
    return (x @ w)[: x.shape[0] // world] * world


@pure
def all_gather_matmuls(x: Tensor, ws: list[Tensor], world: int, group: str) -> list[Tensor]:
    return [torch.cat([x] * world) @ w for w in ws]


@pure
def mm_plus_mm(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    return torch.addmm(a @ b, c, d)


@pure
def b2b_gemm(a: Tensor, b: Tensor, c: Tensor, steps: str) -> Tensor:
    """`steps` names unary pointwise ATen operators, separated by spaces."""
    hidden = a @ b
    for step in steps.split():
        hidden = getattr(torch.ops.aten, step)(hidden)
    return hidden @ c


def quantize(x, scale, zero=0):
    return qd.quantize_per_tensor(x, scale, zero, -128, 127, torch.int8)


def dequantize(x, scale, zero=0):
    return qd.dequantize_per_tensor(x, scale, zero, -128, 127, torch.int8)


@pure
def qlinear(
    x: Tensor, x_scale: float, x_zero: int, w: Tensor, w_scales: Tensor, bias: Tensor | None,
    relu: bool, y_scale: float, y_zero: int,
) -> Tensor:  # fmt: skip
    y = F.linear(dequantize(x, x_scale, x_zero), w * w_scales[:, None], bias)
    return quantize(y.relu() if relu else y, y_scale, y_zero)


@pure
def requantize(x: Tensor, scale: float, zero: int, new_scale: float, new_zero: int) -> Tensor:
    return quantize(dequantize(x, scale, zero), new_scale, new_zero)


@pure
def linear_cross_entropy(x: Tensor, w: Tensor, target: Tensor, ignored: int) -> Tensor:
    return F.cross_entropy(x @ w.T, target, ignore_index=ignored)


def _remember(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:3])
    ctx.ignored = inputs[3]


def _linear_cross_entropy_backward(ctx, grad):
    x, w, target = ctx.saved_tensors
    kept = (target != ctx.ignored)[:, None]
    hot = target[:, None] == torch.arange(w.shape[0])
    slope = ((x @ w.T).softmax(-1) - hot.to(x.dtype)) * kept * grad / kept.sum()
    return slope @ w, slope.T @ x, None, None


linear_cross_entropy.register_autograd(_linear_cross_entropy_backward, setup_context=_remember)


@torch.library.custom_op(
    "ports::bias_dropout_add", mutates_args=(), tags=torch.Tag.nondeterministic_seeded
)
def bias_dropout_add(x: Tensor, bias: Tensor, residual: Tensor, p: float) -> Tensor:
    return F.dropout(x + bias, p) + residual


bias_dropout_add.register_fake(lambda x, bias, residual, p: torch.empty_like(x))
