"""What every operator owes PyTorch: tracing, saving, gradients, autocast and clear errors."""

import io

import pytest
import torch
from torch import nn, randn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from rewrite.replacements.operators import OPERATORS

from .support import INF, assert_close, ops

ONES = ([1, 1], [1, 1], [1, 1], 1)

every_operator = pytest.mark.parametrize("name", OPERATORS)


def sample(name, b=2, n=3, **options):
    return OPERATORS[name].sample(lambda *shape: randn(*shape, **options), b, n)


def unfused(name):
    """What an operator's sample means, written without any of the operator's own code."""

    def attention(q, k, v, bias, *scalars):
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        future = torch.ones(3, 3, dtype=torch.bool).triu(1)
        return ((q @ k.mT * 0.3).masked_fill(future, -INF) + bias).softmax(-1) @ v

    def conv(x, weight, bias, stride, padding, dilation, groups, residual, *options):
        return nn.functional.silu(torch.conv2d(x, weight, bias, padding=1) + residual)

    def linear(x, weight, bias, activation, factor, residual, *options):
        gate, up = nn.functional.linear(x, weight, bias).chunk(2, -1)
        return nn.functional.gelu(gate) * up * factor + residual

    def quantized_linear(x, codes, scales, zeros, bias, activation, factor, residual, *options):
        weight = (codes.to(scales.dtype) - zeros.repeat_interleave(2, 1)) * scales[:, [0, 0, 1, 1]]
        return nn.functional.gelu(nn.functional.linear(x, weight, bias)) * factor + residual

    def experts(x, up, down, chosen, shares, up_bias, down_bias, *options):
        with torch.autocast("cpu", enabled=False):
            y = torch.einsum("...k,ehk->...eh", x.to(up.dtype), up) + up_bias
            y = nn.functional.silu(y[..., ::2].clamp(max=2)) * (y[..., 1::2].clamp(-2, 2) + 1)
            y = torch.einsum("...eh,enh->...en", y, down) + down_bias
            weights = ((chosen[..., None] == torch.arange(3)) * shares[..., None]).sum(-2)
            return (y * weights[..., None]).sum(-2).to(x.dtype)

    def rotary(x, cos, sin, interleaved):
        return x * cos + x[..., [1, 0, 3, 2]] * x.new_tensor([-1, 1, -1, 1]) * sin

    def rms_norm(x, weight, eps, offset, *options):
        size = (x.double().square().mean(-1, keepdim=True) + eps).sqrt()
        return (x.double() / size * (weight + offset)).to(x.dtype)

    def layer_norm(x, weight, bias, eps, *options):
        centred = x.double() - x.double().mean(-1, keepdim=True)
        return (rms_norm(centred, weight, eps, 0.0) + bias).to(x.dtype)

    def group_norm(x, groups, weight, bias, eps, *options):
        rows = layer_norm(x.double().reshape(len(x), groups, -1), 1, 0, eps, False).view(x.shape)
        return nn.functional.silu((rows * weight[:, None] + bias[:, None]).to(x.dtype))

    def add_rms_norm(x, residual, *rest):
        return rms_norm(x + residual, *rest), x + residual

    def add_layer_norm(x, residual, *rest):
        return layer_norm(x + residual, *rest), x + residual

    return locals()[name]


def listed(result):
    return list(result) if isinstance(result, tuple | list) else [result]


class Call(nn.Module):
    """An operator with its other arguments fixed, as a function of its tensors."""

    def __init__(self, fn, args):
        super().__init__()
        self.fn = fn
        self.args = [... if isinstance(arg, torch.Tensor) else arg for arg in args]

    def forward(self, *tensors):
        rest = iter(tensors)
        return self.fn(*(next(rest) if arg is ... else arg for arg in self.args))


def tensors_of(args):
    return tuple(arg for arg in args if isinstance(arg, torch.Tensor))


def floats_of(args):
    return tuple(arg for arg in tensors_of(args) if arg.is_floating_point())


RELEASED = [
    "attention(Tensor q, Tensor k, Tensor v, Tensor? bias=None, Tensor? keep=None, "
    "float? fill=None, float scale=1.0, bool safe=False, bool causal=False, "
    "float causal_bias=0.0, float? cap=None, float? low=None, float? high=None, "
    "float? floor=None) -> Tensor",
    'linear(Tensor x, Tensor weight, Tensor? bias=None, str activation="none", '
    "Tensor? factor=None, Tensor? residual=None, bool gated=False, bool frozen=False) -> Tensor",
    "conv(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, "
    'int groups, Tensor? residual=None, str activation="none") -> Tensor',
    "rms_norm(Tensor x, Tensor? weight=None, float eps=1e-6, float offset=0.0) -> Tensor",
    "add_rms_norm(Tensor x, Tensor residual, Tensor? weight=None, float eps=1e-6, "
    "float offset=0.0) -> (Tensor, Tensor)",
    "layer_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1e-5) -> Tensor",
    "add_layer_norm(Tensor x, Tensor residual, Tensor? weight=None, Tensor? bias=None, "
    "float eps=1e-5) -> (Tensor, Tensor)",
    "rotary(Tensor x, Tensor cos, Tensor sin, bool interleaved=False) -> Tensor",
]


@pytest.mark.parametrize("text", RELEASED, ids=lambda text: text.split("(")[0])
def test_a_schema_only_gains_arguments_at_its_end(text):
    old = torch._C.parse_schema(f"rewrite::{text}")
    new = getattr(ops, text.split("(")[0]).default._schema
    count = len(old.arguments)

    def spelled(arguments):
        return [
            (a.name, str(a.real_type), a.has_default_value(), a.default_value) for a in arguments
        ]

    assert spelled([*new.arguments[:count], *new.returns]) == spelled(
        [*old.arguments, *old.returns]
    )
    assert all(argument.has_default_value() for argument in new.arguments[count:])


@pytest.mark.sampled(one_in=3)
@pytest.mark.usefixtures("either_backend")
@every_operator
def test_opcheck(name):
    torch.library.opcheck(getattr(ops, name).default, sample(name, requires_grad=True))


@pytest.mark.usefixtures("either_backend")
@every_operator
@pytest.mark.parametrize("batch", [2, 0])
def test_the_kernel_agrees_with_the_reference(name, batch):
    args = sample(name, b=batch)
    pairs = zip(
        listed(getattr(ops, name)(*args)), listed(OPERATORS[name].reference(args)), strict=True
    )
    for got, want in pairs:
        assert_close(got, want)


@pytest.mark.usefixtures("either_backend")
@every_operator
def test_results_and_gradients_agree_with_an_independent_formula(name):
    args = sample(name, requires_grad=True)
    got, want = listed(getattr(ops, name)(*args)), listed(unfused(name)(*args))
    upstream = [torch.randn_like(y) for y in want]
    got += torch.autograd.grad(got, floats_of(args), upstream)
    want += torch.autograd.grad(want, floats_of(args), upstream)
    for a, b in zip(got, want, strict=True):
        assert_close(a, b)


@every_operator
def test_first_second_and_forward_derivatives(name):
    args = sample(name, dtype=torch.float64, requires_grad=True)
    call, tensors = Call(getattr(ops, name), args), tensors_of(args)
    assert torch.autograd.gradcheck(call, tensors, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, tensors, fast_mode=True)


@every_operator
def test_each_gradient_alone_and_through_a_write_to_the_result(name):
    args = sample(name)
    for tensor in floats_of(args):
        tensor.requires_grad_()
        got = sum(y.mul_(2).sin().sum() for y in listed(getattr(ops, name)(*args)))
        want = sum((y * 2).sin().sum() for y in listed(OPERATORS[name].reference(args)))
        assert_close(*(torch.autograd.grad(loss, tensor)[0] for loss in (got, want)))
        tensor.requires_grad_(False)


def test_a_tensor_passed_three_times_gets_each_share_once():
    x = randn(2, 3, 4, dtype=torch.float64, requires_grad=True)
    (want,) = torch.autograd.grad(((x @ x.mT).softmax(-1) @ x).sum(), x)
    for again in (False, True):
        (got,) = torch.autograd.grad(ops.attention(x, x, x).sum(), x, create_graph=again)
        assert_close(got, want)
    assert_close(torch.func.grad(lambda x: ops.attention(x, x, x).sum())(x), want)


def test_a_safe_hidden_row_has_finite_gradients():
    x, bias = randn(3, 4, requires_grad=True), torch.zeros(3, 3)
    bias[1] = -INF
    ops.attention(x, x, x, bias, safe=True).sum().backward()
    assert x.grad.isfinite().all()


@every_operator
def test_export_save_and_load(name):
    args = sample(name)
    call, tensors = Call(getattr(ops, name), args), tensors_of(args)
    file = io.BytesIO()
    torch.export.save(torch.export.export(call, tensors), file)
    file.seek(0)
    program = torch.export.load(file)
    assert getattr(ops, name).default in [node.target for node in program.graph.nodes]
    for got, want in zip(listed(program.module()(*tensors)), listed(call(*tensors)), strict=True):
        assert torch.equal(got, want)


@every_operator
@pytest.mark.parametrize("sizes", ["symbolic", "data-dependent"])
def test_fake_kernels_add_no_guards(name, sizes):
    env = ShapeEnv(duck_shape=False)
    mode = FakeTensorMode(shape_env=env)
    # Every use of a size gets a symbol of its own, so that none is provably equal to another.
    real = sample(name, 5, 7)
    if sizes == "symbolic":
        frozen = real[1] if name == "conv" else None
        args = [
            mode.from_tensor(x, static_shapes=x is frozen) if isinstance(x, torch.Tensor) else x
            for x in real
        ]
    else:

        def unknown(*shape):
            return torch.empty([env.create_unbacked_symint() if n in (5, 7) else n for n in shape])

        with mode:
            args = OPERATORS[name].sample(unknown, 5, 7)
    asserts = dict(env.deferred_runtime_asserts), env.num_deferred_runtime_asserts
    with mode:
        result = listed(getattr(ops, name)(*args))
    assert isinstance(result[0].shape[0], torch.SymInt)
    assert not env.guards
    assert (dict(env.deferred_runtime_asserts), env.num_deferred_runtime_asserts) == asserts


@every_operator
@pytest.mark.parametrize("first", [torch.float32, torch.bfloat16])
def test_autocast_gives_what_the_chain_gives(name, first):
    x, *rest = sample(name)
    args = x.to(first).requires_grad_(), *rest
    with torch.autocast("cpu", torch.bfloat16):
        got, want = listed(getattr(ops, name)(*args)), listed(unfused(name)(*args))
    for a, b in zip(got, want, strict=True):
        assert a.dtype == b.dtype
        assert_close(a.bfloat16(), b.bfloat16())
    assert torch.autograd.grad(got[0].sum(), args[0])[0].dtype == first


def test_autocast_lowers_a_linear_with_nothing_wider_after_it():
    with torch.autocast("cpu", torch.bfloat16):
        assert ops.linear(randn(2, 4), randn(3, 4), randn(3), "relu").dtype == torch.bfloat16
        assert ops.linear(randn(2, 4).double(), randn(3, 4).double()).dtype == torch.float64


@pytest.mark.parametrize("floats", ["down", "down_bias"])
def test_experts_take_a_lowered_input_when_only_the_second_layer_has_floats(floats):
    codes, scales = torch.ones(2, 4, 4, dtype=torch.int8), randn(2, 4, 1)
    named = dict(up=codes, up_scales=scales, down=randn(2, 4, 4))
    if floats == "down_bias":
        named |= dict(down=codes, down_scales=scales, down_bias=randn(2, 4))
    named |= dict(chosen=torch.tensor([[0], [1]]), shares=randn(2, 1))
    x = randn(2, 4).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        got = ops.experts(x, **named)
    assert_close(got, ops.experts(x.float(), **named), torch.bfloat16)


FAULTS = {
    "needs rank 2": lambda t: ops.attention(t(4), t(4), t(4)),
    "k has width 5": lambda t: ops.attention(t(3, 4), t(3, 5), t(3, 4)),
    "3 keys, but 2 values": lambda t: ops.attention(t(3, 4), t(3, 4), t(2, 4)),
    "3 heads do not divide": lambda t: ops.attention(t(4, 2, 4), t(3, 2, 4), t(4, 2, 4)),
    "k's batch": lambda t: ops.attention(t(1, 1, 2, 4), t(2, 1, 2, 4), t(1, 1, 2, 4)),
    "v is torch.float64": lambda t: ops.attention(t(3, 4), t(3, 4), t(3, 4).double()),
    "bias of shape": lambda t: ops.attention(t(3, 4), t(3, 4), t(3, 4), t(2, 3, 3)),
    "bias must be a": lambda t: ops.attention(t(3, 4), t(3, 4), t(3, 4), t(3).long()),
    "keep must be boolean": lambda t: ops.attention(t(3, 4), t(3, 4), t(3, 4), None, t(3)),
    "there is no cap": lambda t: ops.attention(t(3, 4), t(3, 4), t(3, 4), cap=1.0, sdpa=True),
    "only one of": lambda t: ops.attention(t(3, 4), t(3, 4), t(3, 4), t(3), causal=True, sdpa=True),
    "weight has shape": lambda t: ops.linear(t(3, 4), t(4, 3)),
    "bias has shape": lambda t: ops.linear(t(3, 4), t(5, 4), t(4)),
    "no activation 'cos'": lambda t: ops.linear(t(3, 4), t(5, 4), None, "cos"),
    "even number of rows": lambda t: ops.linear(t(3, 4), t(5, 4), gated=True),
    "residual of shape": lambda t: ops.linear(t(3, 4), t(5, 4), residual=t(2, 3, 5)),
    "weight is on meta": lambda t: ops.linear(t(3, 4), t(5, 4).to("meta")),
    "linear: live must be boolean": lambda t: ops.linear(t(3, 4), t(5, 4), live=t(3, 1)),
    "live of shape": lambda t: ops.rms_norm(t(3, 4), live=t(3).bool()),
    "experts: in down, weight has shape": lambda t: ops.experts(
        t(3, 4), t(2, 5, 4), t(2, 4, 6), t(3, 1).long(), t(3, 1)
    ),
    "rms_norm: weight has shape": lambda t: ops.rms_norm(t(3, 4), t(3)),
    "residual is torch.float16": lambda t: ops.add_layer_norm(t(3, 4), t(3, 4).half()),
    "even width": lambda t: ops.rotary(t(3), t(3), t(3)),
    "sin of shape": lambda t: ops.rotary(t(4), t(4), t(2)),
    "does not fit 3 channels": lambda t: ops.conv(t(1, 3, 4, 4), t(2, 2, 1, 1), None, *ONES),
    "larger than the padded": lambda t: ops.conv(t(1, 1, 2, 2), t(1, 1, 5, 5), None, *ONES),
    "stride needs": lambda t: ops.conv(t(1, 1, 4), t(1, 1, 1), None, [0], [0], [1], 1),
}


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("message", FAULTS)
def test_bad_arguments_get_the_same_clear_error_real_or_fake(message):
    with pytest.raises(RuntimeError, match=message):
        FAULTS[message](torch.ones)
    with FakeTensorMode(), pytest.raises(RuntimeError, match=message):
        FAULTS[message](torch.ones)
