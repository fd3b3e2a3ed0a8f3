"""Programs for the passes in examples/passes: one that must be rewritten, and harder ones."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.ao.quantization.fx._decomposed  # noqa: F401
import torch.nn.functional as F
from torch import nn, randn
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

import rewrite
from examples.passes.ports import FP8, WORLD, dequantize, fp8, quantize, rms

EPS = 1e-6
aten, ops, qd = torch.ops.aten, torch.ops.ports, torch.ops.quantized_decomposed


c10d = torch.ops._c10d_functional


Builder = Callable[[], tuple[nn.Module, tuple]]


@dataclass
class Port:
    about: str
    build: Builder
    done: Callable[[GraphModule], bool]
    near_miss: Builder | None = None  # may be rewritten or not, but must keep its meaning
    harder: dict[str, Builder] = field(default_factory=dict)  # the real pass does these too
    freeze: bool = False
    gradients: bool = False  # also compare the gradients of the floating-point inputs
    functionalize: bool = False  # rewrite the auto_functionalized graph, as Inductor passes do
    dynamic_rows: bool = False  # axis 0 of the first input is dynamic


PORTS: dict[str, Port] = {}


class Program(nn.Module):
    """`function(*inputs, **weights)` as a module."""

    def __init__(self, function, weights):
        super().__init__()
        self.function = function
        for name, weight in weights.items():
            self.register_buffer(name, weight)

    def forward(self, *inputs):
        return self.function(*inputs, **dict(self.named_buffers()))


def program(function, *inputs, **weights):
    return Program(function, weights), inputs


def calls(module: GraphModule) -> Counter:
    """How often each operator is called, by bare name, looking inside auto_functionalized."""
    found = Counter()
    for node in module.graph.nodes:
        target = node.args[0] if "auto_functionalized" in str(node.target) else node.target
        if isinstance(target, torch._ops.OpOverload):
            found[target.overloadpacket.__name__] += 1
    return found


def has(**expected):
    """A `done` that wants exactly these numbers of calls."""
    return lambda module: all(calls(module)[name] == n for name, n in expected.items())


def total(names: str, expected: int):
    """A `done` that wants this many calls of the named operators together."""
    return lambda module: sum(calls(module)[name] for name in names.split()) == expected


# ---- vLLM: kernels that write into their arguments --------------------------------------------


def rms_then_quant(keep_norm=False):
    def forward(x, w, scale):
        normed, q = torch.empty_like(x), torch.empty_like(x, dtype=FP8)
        ops.rms_into(normed, x, w, EPS)
        ops.quant_into(q, normed, scale)
        return (q, normed) if keep_norm else q

    return program(forward, randn(4, 16), randn(16), torch.tensor([0.1]))


PORTS["rms_norm_quant"] = Port(
    "vLLM: an RMSNorm kernel and an fp8 quantization kernel, both with out-arguments, become one.",
    rms_then_quant,
    has(rms_quant_into=1, rms_into=0, quant_into=0),
    near_miss=partial(rms_then_quant, keep_norm=True),
)


PORTS["rms_norm_quant_functionalized"] = Port(
    "vLLM: the same fusion where vLLM runs it, on auto_functionalized calls.",
    rms_then_quant,
    has(rms_quant_into=1, rms_into=0, quant_into=0),
    near_miss=partial(rms_then_quant, keep_norm=True),
    functionalize=True,
)


def add_rms_then_quant(clobber_input=False):
    def forward(x, residual, w, scale):
        hidden, q = x if clobber_input else x.tanh(), torch.empty_like(x, dtype=FP8)
        ops.add_rms_inplace(hidden, residual, w, EPS)
        ops.quant_into(q, hidden, scale)
        return q

    return program(forward, randn(4, 16), randn(4, 16), randn(16), torch.tensor([0.1]))


PORTS["add_rms_norm_quant"] = Port(
    "vLLM: residual add + RMSNorm, which updates the caller's residual, fuses with quantization.",
    add_rms_then_quant,
    has(add_rms_quant_into=1, add_rms_inplace=0, quant_into=0),
    near_miss=partial(add_rms_then_quant, clobber_input=True),
)


def gate_then_quant(swapped=False):
    def forward(x, scale):
        low, high = x[..., :8], x[..., 8:]
        return fp8(F.silu(high) * low if swapped else F.silu(low) * high, scale)

    return program(forward, randn(4, 16), torch.tensor([0.1]))


PORTS["silu_mul_quant"] = Port(
    "vLLM: SiLU-and-multiply and quantization, in plain ATen, become an out-argument kernel.",
    gate_then_quant,
    has(gated_quant_into=1, silu=0),
    near_miss=partial(gate_then_quant, swapped=True),
)


def rms_then_token_quant(axis=-1):
    def forward(x, w):
        y = rms(x, w, EPS)
        scale = y.abs().amax(axis, keepdim=True).clamp(min=1e-10) / 448
        return fp8(y, scale), scale

    return program(forward, randn(16, 16), randn(16))


PORTS["rms_norm_token_quant"] = Port(
    "vLLM: plain-ATen RMSNorm and per-token fp8 quantization become a kernel with two results.",
    rms_then_token_quant,
    has(rms_token_quant=1, rsqrt=0),
    near_miss=partial(rms_then_token_quant, axis=0),
)


def qk_norm_then_rope():
    def forward(x, qw, kw, angles):
        q, k, v = x.tanh().split([32, 16, 16], -1)
        q = F.rms_norm(q.view(5, 4, 8), [8], qw, EPS).view(5, 32)
        k = F.rms_norm(k.view(5, 2, 8), [8], kw, EPS).view(5, 16)
        ops.rope_inplace(q, k, angles)
        return q + 1, k + 1, v + 1

    return program(forward, randn(5, 64), randn(8), randn(8), randn(5, 4))


PORTS["qk_norm_rope"] = Port(
    "vLLM: per-head norms of Q and K and an in-place rotary become one in-place kernel on QKV.",
    qk_norm_then_rope,
    has(qk_norm_rope_inplace=1, rope_inplace=0, rms_norm=0),
)


def idle_views(drop_last=False):
    def forward(x):
        rows = x.shape[0]
        y = x.exp().reshape(-1, 2, 8).reshape(-1, 16)
        y = aten.slice(y, 0, 0, -1 if drop_last else rows).sin()
        return torch.slice_scatter(x, y, 0, 0, y.shape[0]).cos()

    return program(forward, randn(6, 16))


PORTS["noop_elimination"] = Port(
    "vLLM: reshapes, slices and slice_scatters that change nothing go, with a dynamic row count.",
    idle_views,
    total("reshape view slice slice_scatter", 0),
    near_miss=partial(idle_views, drop_last=True),
    dynamic_rows=True,
)


# ---- vLLM and Inductor: collectives -----------------------------------------------------------


def tensor_parallel_layers(depth):
    """Both halves of the rows are equal, so a simulated gather restores a simulated scatter."""

    def forward(x, w, gain):
        residual = ops.all_reduce(x, "tp")
        hidden = F.rms_norm(residual, [8], gain, EPS)
        for _ in range(depth):
            residual = ops.all_reduce(hidden @ w, "tp") + residual
            hidden = F.rms_norm(residual, [8], gain, EPS)
        return hidden

    return program(forward, randn(3, 8).repeat(WORLD, 1), randn(8, 8), randn(8))


PORTS["all_reduce_rms_norm"] = Port(
    "vLLM: its own all-reduce operator, the residual add and RMSNorm become one kernel.",
    partial(tensor_parallel_layers, 2),
    has(all_reduce_add_rms=2, all_reduce=1),
)


def _is_sequence_parallel(module):
    found = calls(module)
    return not found["all_reduce"] and found["all_gather"] == found["rms_norm"]


PORTS["sequence_parallel"] = Port(
    "vLLM: all-reduce + norm becomes reduce-scatter, norm, all-gather; the residual stays sharded.",
    partial(tensor_parallel_layers, 0),
    _is_sequence_parallel,
    harder={"three layers": partial(tensor_parallel_layers, 3)},
)


def matmuls_beside_collectives():
    def forward(x, up, down):
        return ops.reduce_scatter((ops.all_gather(x, WORLD, "tp") @ up).relu() @ down, WORLD, "tp")

    return program(forward, randn(3, 8), randn(8, 16), randn(16, 8))


PORTS["async_tp"] = Port(
    "vLLM: its own all-gather before a matmul, and reduce-scatter after one, fuse with the matmul.",
    matmuls_beside_collectives,
    has(all_gather_matmuls=1, matmul_reduce_scatter=1, all_gather=0, reduce_scatter=0),
)


def _fake_group() -> str:
    """PyTorch's in-process stand-in for a process group. Its all-gather repeats the input."""
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if not dist.is_initialized():
        dist.init_process_group("fake", rank=0, world_size=WORLD, store=FakeStore())
    return dist.group.WORLD.group_name


def c10d_gather_then_matmuls(count):
    group = _fake_group()

    def forward(x, *ws):
        gathered = c10d.wait_tensor(c10d.all_gather_into_tensor(x, WORLD, group))
        return [gathered @ w for w in ws]

    return program(forward, randn(3, 8), *(randn(8, 4) for _ in range(count)))


PORTS["micro_pipeline_tp"] = Port(
    "Inductor: a functional all-gather, its wait, and every matmul that reads it become one call.",
    partial(c10d_gather_then_matmuls, 1),
    has(all_gather_matmuls=1, all_gather_into_tensor=0, matmul=0),
    harder={"three matmuls": partial(c10d_gather_then_matmuls, 3)},
)


# ---- Inductor: split_cat and group_batch_fusion -----------------------------------------------


def split_then_cat(parts, order=1):
    sizes = list(range(1, parts + 1))

    def forward(x):
        return torch.cat(x.exp().split(sizes, 1)[::order], 1).sin()

    return program(forward, randn(3, sum(sizes)))


PORTS["split_cat"] = Port(
    "Inductor split_cat: a split whose parts are all concatenated again, in order, goes.",
    partial(split_then_cat, 3),
    has(split_with_sizes=0, cat=0),
    near_miss=partial(split_then_cat, 3, order=-1),
    harder={"26 parts": partial(split_then_cat, 26)},
)


def cat_then_split(parts, order=1):
    sizes = list(range(1, parts + 1))

    def forward(*xs):
        return [part.sin() for part in torch.cat(xs, 1).split(sizes[::order], 1)]

    return program(forward, *(randn(3, size) for size in sizes))


PORTS["cat_split"] = Port(
    "Inductor post_grad: a concatenation that is split at its own seams goes.",
    partial(cat_then_split, 3),
    has(split_with_sizes=0, cat=0),
    near_miss=partial(cat_then_split, 3, order=-1),
    harder={"9 parts": partial(cat_then_split, 9)},
)


def unbind_then_stack(parts):
    return program(lambda x: torch.stack(x.unbind(0), 2).sin(), randn(parts, 4, 5))


PORTS["unbind_stack"] = Port(
    "Inductor split_cat: an unbind whose parts are stacked again is a permutation.",
    partial(unbind_then_stack, 3),
    has(unbind=0, stack=0),
    harder={"12 parts": partial(unbind_then_stack, 12)},
)


def split_of_split(outer, which, inner):
    def forward(x):
        parts = list(x.split(outer, 1))
        parts[which : which + 1] = parts[which].split(inner, 1)
        return [part.sin() for part in parts]

    return program(forward, randn(3, sum(outer)))


PORTS["merge_splits"] = Port(
    "Inductor split_cat: a split of one part of a split, on the same axis, joins the first split.",
    partial(split_of_split, [4, 6], 1, [2, 4]),
    has(split_with_sizes=1),
    harder={"4 parts, then 3": partial(split_of_split, [1, 2, 6, 3], 2, [1, 2, 3])},
)


def linears_of_one_input(count):
    weights = {f"w{i}": randn(4 + i, 8) for i in range(count)}

    def forward(x, **ws):
        return [F.linear(x, w).sin() for w in ws.values()]

    return program(forward, randn(3, 8), **weights)


PORTS["batch_linear_lhs"] = Port(
    "Inductor group_batch_fusion: all linear layers that read one input become one and a split.",
    partial(linears_of_one_input, 3),
    total("linear matmul mm addmm", 1),
    harder={"7 layers": partial(linears_of_one_input, 7)},
    freeze=True,
)


def independent_norms(count, chained=False):
    def forward(*xs):
        if chained:
            return F.layer_norm(F.layer_norm(xs[0], [8]) * xs[1], [8])
        return [F.layer_norm(x, [8]).sin() for x in xs]

    return program(forward, *(randn(3, 8) for _ in range(count)))


PORTS["batch_layer_norm"] = Port(
    "Inductor group_batch_fusion: independent layer norms of one shape become stack, norm, unbind.",
    partial(independent_norms, 2),
    has(layer_norm=1),
    near_miss=partial(independent_norms, 2, chained=True),
    harder={"6 norms": partial(independent_norms, 6)},
)


def activation_of_each_part(parts, activation):
    def forward(x):
        return [activation(part) * 2 for part in x.split([4] * parts, 1)]

    return program(forward, randn(3, 4 * parts))


PORTS["batch_pointwise"] = Port(
    "Inductor group_batch_fusion: one activation on every part of a split runs once, before it.",
    partial(activation_of_each_part, 2, torch.tanh),
    total("tanh sigmoid relu", 1),
    harder={"8 sigmoids": partial(activation_of_each_part, 8, torch.sigmoid)},
)


# ---- Inductor: post_grad, joint_graph, pad_mm, binary_folding, b2b_gemm, quantization ---------


def two_products(rows=4):
    def forward(a, b, c, d):
        return a @ b + c @ d

    return program(forward, randn(rows, 5), randn(5, 6), randn(4, 7), randn(7, 6))


PORTS["mm_plus_mm"] = Port(
    "Inductor post_grad: the sum of two matrix products of one shape is one kernel.",
    two_products,
    has(mm_plus_mm=1, matmul=0),
    near_miss=partial(two_products, rows=1),
)


def addmms_with_readers(activation):
    def forward(b, x, w, y):
        return activation(torch.addmm(b, x, w)), torch.addmm(b, y, w).cumsum(0)

    return program(forward, randn(6), randn(4, 5), randn(5, 6), randn(4, 5))


PORTS["unfuse_addmm"] = Port(
    "Inductor post_grad: addmm becomes mm + add, but only where all its readers are pointwise.",
    partial(addmms_with_readers, torch.relu),
    has(addmm=1),
    harder={"two readers": partial(addmms_with_readers, lambda y: y.erf() * y.cos())},
)


def cumsum_of_constant(axis, fill=2.0):
    return program(lambda x: x + torch.full(x.shape, fill).cumsum(axis), randn(3, 4, 5))


PORTS["cumsum_of_full"] = Port(
    "Inductor post_grad: the running sum of a constant tensor is a scaled arange.",
    partial(cumsum_of_constant, 2),
    has(cumsum=0),
    near_miss=partial(cumsum_of_constant, 2, fill=True),
    harder={"middle axis": partial(cumsum_of_constant, 1)},
)


def cat_slice_cat(parts, stop=2):
    def forward(*xs):
        joined = torch.cat(xs, 1)
        return torch.cat([joined, joined[:, :stop]], 1)

    return program(forward, *(randn(3, 4) for _ in range(parts)))


PORTS["cat_slice_cat"] = Port(
    "Inductor post_grad: a concatenation followed by its own first columns is one concatenation.",
    partial(cat_slice_cat, 2),
    has(cat=1),
    near_miss=partial(cat_slice_cat, 2, stop=6),
    harder={"7 parts": partial(cat_slice_cat, 7)},
)


def row_and_global_maximum():
    return program(lambda x: (x.amax([1], keepdim=True) * 2, x.max() * 2), randn(4, 6))


def _reduces_input_once(module):
    first_input = next(node for node in module.graph.nodes if node.op == "placeholder")
    return sum(user.op == "call_function" for user in first_input.users) == 1


PORTS["reuse_partial_reduction"] = Port(
    "Inductor post_grad: a global maximum is taken from a partial one that is computed anyway.",
    row_and_global_maximum,
    _reduces_input_once,
)


def two_casts(middle):
    return program(lambda x: x.to(middle).to(torch.float32).sin(), randn(4, 6).half())


PORTS["cast_chain"] = Port(
    "Inductor joint_graph, onnxscript: a cast through a dtype that loses nothing is one cast.",
    partial(two_casts, torch.float64),
    total("to _to_copy", 1),
    near_miss=partial(two_casts, torch.bfloat16),
)


def softmax_of_scaled(scale):
    return program(lambda x: (x * scale).softmax(-1), randn(4, 6))


PORTS["stable_scaled_softmax"] = Port(
    "Inductor joint_graph: softmax(x * s) subtracts the row maximum before it scales.",
    partial(softmax_of_scaled, 3.0),
    has(amax=1),
    near_miss=partial(softmax_of_scaled, -40.0),
)


def scatter_into_constant(picks=1):
    def forward(index):
        return torch.full((4, 9), 0.5).scatter(1, index, -1.0)

    return program(forward, torch.randint(9, (4, picks)))


PORTS["scatter_on_constant"] = Port(
    "Inductor joint_graph: one number scattered into each row of a constant is a `where`.",
    scatter_into_constant,
    has(scatter=0, where=1),
    near_miss=partial(scatter_into_constant, picks=2),
)


def _products_are_aligned(module):
    products = [n for n in module.graph.nodes if n.target in (aten.mm.default, aten.matmul.default)]
    shapes = [operand.meta["val"].shape for node in products for operand in node.args]
    return bool(shapes) and all(size % 8 == 0 for shape in shapes for size in shape)


PORTS["pad_mm"] = Port(
    "Inductor pad_mm: operands are padded to multiples of 8 (there, only if a benchmark agrees).",
    lambda: program(lambda a, b: (a @ b).sin(), randn(13, 21), randn(21, 30)),
    _products_are_aligned,
)


def conv_then_arithmetic(shape=(6, 1, 1), rank=2):
    conv = {1: F.conv1d, 2: F.conv2d}[rank]
    constants = {name: torch.rand(shape) + 1 for name in "pqrs"}

    def forward(x, w, p, q, r, s):
        return (conv(x, w, padding=1) * p + q - r) / s

    return program(forward, randn(2, 4, *[6] * rank), w=randn(6, 4, *[3] * rank), **constants)


PORTS["binary_folding"] = Port(
    "Inductor binary_folding: per-channel + - * / after a convolution fold into its weights.",
    conv_then_arithmetic,
    total("add sub mul div", 0),
    near_miss=partial(conv_then_arithmetic, shape=(6,)),
    harder={"conv1d": partial(conv_then_arithmetic, shape=(1, 6, 1), rank=1)},
    freeze=True,
)


def products_around(between):
    return program(lambda a, b, c: between(a @ b) @ c, randn(16, 4), randn(4, 16), randn(16, 4))


PORTS["b2b_gemm"] = Port(
    "Inductor b2b_gemm: two matrix products with any pointwise code between them are one kernel.",
    partial(products_around, torch.relu),
    has(b2b_gemm=1, matmul=0),
    near_miss=partial(products_around, lambda y: y.softmax(-1)),
    harder={"a chain": partial(products_around, lambda y: y.erf().neg().exp())},
)


def _int8(*shape):
    return torch.randint(-100, 100, shape, dtype=torch.int8)


def quantized_linears(readers):
    def forward(x, w, scales, bias):
        real, results = dequantize(x, 0.02, 3), []
        for i in range(readers):
            weight = qd.dequantize_per_channel(w[i], scales, None, 0, -128, 127, torch.int8)
            results.append(quantize(F.linear(real, weight, bias).relu(), 0.05, -7))
        return results

    return program(forward, _int8(4, 8), _int8(readers, 6, 8), torch.rand(6) / 99, randn(6))


PORTS["qdq_linear"] = Port(
    "Inductor quantization: dequantize, linear, ReLU, quantize is one integer kernel.",
    partial(quantized_linears, 1),
    has(linear=0, dequantize_per_tensor=0),
    harder={"one dequantize, three readers": partial(quantized_linears, 3)},
)


def int8_weight_linear():
    def forward(x, w, scales):
        return (x @ w.to(x.dtype).T) * scales

    return program(forward, randn(2, 3, 32), _int8(16, 32), torch.rand(16) / 99)


PORTS["weight_only_int8"] = Port(
    "Inductor quantization: a cast int8 weight, a product and scales are _weight_int8pack_mm.",
    int8_weight_linear,
    has(_weight_int8pack_mm=1, matmul=0),
)


# ---- onnxscript -------------------------------------------------------------------------------


def pad_then_conv(padding, rank=2, value=0.0):
    conv = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}[rank]

    def forward(x, w):
        return conv(F.pad(x, padding, value=value), w, padding=1)

    return program(forward, randn(2, 3, *[5] * rank), randn(4, 3, *[3] * rank))


PORTS["pad_into_conv"] = Port(
    "onnxscript: symmetric zero padding before a convolution of any rank joins its own padding.",
    partial(pad_then_conv, (1, 1, 2, 2)),
    total("pad constant_pad_nd", 0),
    near_miss=partial(pad_then_conv, (1, 1, 2, 2), value=1.0),
    harder={
        "conv1d": partial(pad_then_conv, (2, 2), rank=1),
        "conv3d, last axis only": partial(pad_then_conv, (1, 1), rank=3),
    },
)


PORTS["merge_clips"] = Port(
    "onnxscript, ExecuTorch: consecutive ReLUs and clamps are one clamp.",
    lambda: program(lambda x: F.hardtanh(x.relu().clamp(max=2.0), -1.0, 1.5), randn(9, 9) * 3),
    total("relu clamp hardtanh", 1),
    near_miss=lambda: program(lambda x: x.clamp(2.0, 3.0).clamp(-1.0, 1.0), randn(9, 9) * 3),
)


def two_permutes(first, second):
    def forward(x):
        return x.permute(first).permute(second).sin()

    return program(forward, randn(*range(2, 2 + len(first))))


PORTS["compose_permutes"] = Port(
    "onnxscript, XLA, ExecuTorch: two permutations of any rank are one.",
    partial(two_permutes, (1, 2, 0), (0, 2, 1)),
    has(permute=1),
    harder={"rank 6": partial(two_permutes, (5, 0, 3, 1, 2, 4), (1, 0, 2, 5, 4, 3))},
)


def expand_then(operator, other_rows=4):
    return program(lambda x, y: operator(x.expand(4, 5), y), randn(1, 5), randn(other_rows, 5))


PORTS["drop_expand"] = Port(
    "onnxscript: an expand goes if the binary operator after it broadcasts to that shape anyway.",
    partial(expand_then, torch.add),
    has(expand=0),
    near_miss=partial(expand_then, torch.add, other_rows=1),
    harder={op.__name__: partial(expand_then, op) for op in (torch.maximum, torch.lt, torch.atan2)},
)


def conv_with_bias(bias):
    return program(
        lambda x, w, b: F.conv2d(x, w, b), randn(1, 3, 5, 5), w=randn(4, 3, 3, 3), b=bias
    )


def _conv_has_no_bias(module):
    convs = [node for node in module.graph.nodes if "conv" in str(node.target)]
    return all(len(node.all_input_nodes) == 2 for node in convs)


PORTS["drop_zero_bias"] = Port(
    "onnxscript: a constant bias that is all zeros is dropped.",
    lambda: conv_with_bias(torch.zeros(4)),
    _conv_has_no_bias,
    near_miss=lambda: conv_with_bias(torch.tensor([0.0, 0.0, 1.0, 0.0])),
    freeze=True,
)


# ---- ExecuTorch -------------------------------------------------------------------------------


def repeated(step):
    return program(lambda x, y: step(x, y).sin() + step(x, y).cos(), randn(4, 4), randn(4, 4))


PORTS["merge_duplicates"] = Port(
    "ExecuTorch: two calls of any pure operator with the same arguments are one.",
    partial(repeated, torch.mul),
    total("mul cumsum", 1),
    harder={"cumsum": partial(repeated, lambda x, y: x.cumsum(1))},
)


def permutes_around(region):
    def forward(x, y):
        return region(x.permute(0, 2, 3, 1), y.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) + 1

    return program(forward, randn(2, 3, 4, 5), randn(2, 3, 4, 5))


PORTS["permutes_around_pointwise"] = Port(
    "ExecuTorch: permutations into and out of any region of pointwise operators cancel.",
    partial(permutes_around, lambda x, y: (x + y).relu()),
    has(permute=0),
    near_miss=partial(permutes_around, lambda x, y: (x + y).softmax(-1)),
    harder={"a diamond": partial(permutes_around, lambda x, y: (x * y).erf() - x.clamp(0, 6))},
)


PORTS["requantize"] = Port(
    "ExecuTorch: dequantize then quantize is one requantize.",
    lambda: program(lambda x: quantize(dequantize(x, 0.1, 2), 0.25, -3), _int8(4, 8)),
    has(requantize=1, dequantize_per_tensor=0),
)


PORTS["conv1d_as_conv2d"] = Port(
    "ExecuTorch: a 1-d convolution becomes a 2-d one of height 1.",
    lambda: program(lambda x, w: F.conv1d(x, w, None, 2, 1, 1, 2), randn(2, 4, 9), randn(6, 2, 3)),
    has(conv1d=0, conv2d=1),
)


# ---- TASO and XLA -----------------------------------------------------------------------------


def parallel_convs(second_stride=1):
    def forward(x, big, small):
        return F.conv2d(x, big, padding=1).relu(), F.conv2d(x, small, stride=second_stride).relu()

    return program(forward, randn(1, 4, 6, 6), big=randn(5, 4, 3, 3), small=randn(7, 4, 1, 1))


PORTS["enlarge_and_merge_convs"] = Port(
    "TASO: a 1x1 convolution is padded to 3x3 and merged with a 3x3 one of the same input.",
    parallel_convs,
    has(conv2d=1),
    near_miss=partial(parallel_convs, second_stride=2),
    freeze=True,
)


def slice_of_cat(parts, start, stop):
    def forward(*xs):
        return torch.cat(xs, 1)[:, start:stop].sin()

    return program(forward, *(randn(3, 4) for _ in range(parts)))


PORTS["slice_of_cat"] = Port(
    "XLA: a slice that lies within one operand of a concatenation is a slice of that operand.",
    partial(slice_of_cat, 2, 5, 7),
    has(cat=0),
    near_miss=partial(slice_of_cat, 2, 3, 6),
    harder={"6 parts": partial(slice_of_cat, 6, 13, 15)},
)


def sum_of_sum(first, second, rank):
    return program(lambda x: x.sum(first).sum(second), randn(*range(2, 2 + rank)))


PORTS["merge_reductions"] = Port(
    "XLA: a sum of a sum is one sum over both sets of axes.",
    partial(sum_of_sum, [1], [1], 3),
    has(sum=1),
    harder={"several axes each": partial(sum_of_sum, [0, 3], [0, 2], 5)},
)


# ---- Training: Liger and Megatron -------------------------------------------------------------


def language_model_loss(smoothing=0.0):
    def forward(x, w, target):
        logits = F.linear(x, w).float().view(-1, 11)
        return F.cross_entropy(logits, target.view(-1), label_smoothing=smoothing)

    return program(forward, randn(2, 3, 8), randn(11, 8), torch.tensor([[1, 5, -100], [0, 9, 3]]))


PORTS["linear_cross_entropy"] = Port(
    "Liger: the output projection and cross entropy are one operator with its own backward.",
    language_model_loss,
    has(linear_cross_entropy=1, linear=0),
    near_miss=partial(language_model_loss, smoothing=0.1),
    gradients=True,
)


def experts(counted=False):
    def run(x, router, up, down):
        weights, choices = F.linear(x, router).softmax(-1).topk(2)
        total, counts = torch.zeros_like(x), []
        for number in range(len(router)):
            rows, slots = torch.where(choices == number)
            y = F.linear(F.silu(F.linear(x[rows], up[number])), down[number])
            total.index_add_(0, rows, y * weights[rows, slots, None])
            counts += [rows.sum()] if counted else []
        return total, counts

    return program(run, randn(6, 8), router=randn(4, 8), up=randn(4, 5, 8), down=randn(4, 8, 5))


PORTS["expert_loop"] = Port(
    "Mixtral: each expert's `where`, gather, layers and `index_add_` are one kernel.",
    experts,
    has(add_expert=4, where=0, _assert_scalar=0),
    near_miss=partial(experts, counted=True),
)


def cached_attention(writes_first=True):
    def run(q, k, v, keys, values):
        def write():
            keys[:, :, 3:5], values[:, :, 3:5] = k, v

        if writes_first:
            write()
        y = (q @ keys[:, :, :5].mT).softmax(-1) @ values[:, :, :5]
        if not writes_first:
            write()
        return y.transpose(1, 2).flatten(2)

    return program(run, *(randn(1, 2, length, 4) for length in (2, 2, 2, 8, 8)))


PORTS["cache_attention"] = Port(
    "vLLM, flash-attn: the write to the cache and the attention over it are one kernel.",
    cached_attention,
    has(cache_attention=1, copy_=0, softmax=0),
    near_miss=partial(cached_attention, writes_first=False),
)


PORTS["bias_dropout_add"] = Port(
    "Megatron, flash-attn: bias, a live dropout and the residual add are one kernel.",
    lambda: program(lambda x, b, r: F.dropout(x + b, 0.25) + r, randn(4, 8), randn(8), randn(4, 8)),
    has(bias_dropout_add=1, dropout=0),
)


# ---- The runner -------------------------------------------------------------------------------


def observe(module, inputs, gradients):
    """Everything a caller can see: the outputs, the inputs afterwards, and maybe gradients."""
    inputs = [x.clone().requires_grad_(gradients and x.is_floating_point()) for x in inputs]
    torch.manual_seed(1)
    seen = tree_leaves(module(*inputs))
    if gradients:
        seen += torch.autograd.grad(
            sum(y.sum() for y in seen), [x for x in inputs if x.requires_grad]
        )
    return [(y.detach().float() if y.dtype == FP8 else y.detach()) for y in seen + inputs]


def attempt(port: Port, build: Builder, rules, must_fire: bool) -> str | None:
    """Why this program fails, or None."""
    torch.manual_seed(0)
    model, inputs = build()
    dynamic = torch.export.ShapesCollection()
    if port.dynamic_rows:
        dynamic[inputs[0]] = {0: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(model, inputs, dynamic_shapes=dynamic)
    if port.functionalize:
        exported = exported.run_decompositions({})
    if must_fire and port.done(exported.module()):
        return "the port is at fault: done() holds before any rewrite"
    try:
        result = rewrite.optimize(exported, rules=rules, freeze=port.freeze)
        expected, actual = (observe(m, inputs, port.gradients) for m in (model, result.module))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    if must_fire and not port.done(result.module):
        return f"not rewritten: {result.report}"
    return None
