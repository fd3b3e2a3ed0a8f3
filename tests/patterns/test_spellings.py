"""The built-in rules find a computation however it is spelled, and keep its result."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from tests.acceptance.cases import Net, trained
from tests.engine.support import calls, optimized

EPS = 1e-5


def attend(softmax):
    return lambda q, k, v: softmax(q @ k.mT / 3) @ v


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


def centred(x):
    return x - x.mean(-1, keepdim=True)


def length(x):
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True)


ATTENTION = {
    "logsumexp": attend(lambda s: (s - s.logsumexp(-1, keepdim=True)).exp()),
    "logsumexp, unsqueezed": attend(lambda s: (s - s.logsumexp(-1)[..., None]).exp()),
    "log_softmax": attend(lambda s: s.log_softmax(-1).exp()),
    "softmin": attend(lambda s: F.softmin(-s, -1)),
    "reciprocal": attend(
        lambda s: (e := (s - s.amax(-1, True)).exp()) * e.sum(-1, True).reciprocal()
    ),
    "expanded sum": attend(
        lambda s: (e := (s - s.amax(-1, True).expand_as(s)).exp()) / e.sum(-1, True).expand_as(e)
    ),
    "late axis": attend(
        lambda s: (e := (s - s.max(-1).values.unsqueeze(-1)).exp()) / e.sum(-1).unsqueeze(-1)
    ),
    "bias first": lambda q, k, v: (k[..., 0].unsqueeze(-2) + q @ k.mT).softmax(-1) @ v,
    "bias minus": lambda q, k, v: (k[..., 0].unsqueeze(-2) - q @ k.mT).softmax(-1) @ v,
    "expanded mask": lambda q, k, v: (
        (q @ k.mT).masked_fill((k[..., 0] > 1)[..., None, :].expand(2, 3, 5, 5), -1e4).softmax(-1)
        @ v
    ),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name):
    result = optimized(ATTENTION[name], *(randn(2, 3, 5, 8) for _ in "qkv"))
    assert result.report.counts["attention"] == 1


NORMS = {
    "rms by vector_norm": lambda x, w: x * (length(x) ** 2 / 8 + EPS).rsqrt() * w,
    "rms by norm": lambda x, w: x / (x.norm(2, -1, True).square() / 8 + EPS).sqrt() * w,
    "rms by a scaled norm": lambda x, w: x * ((length(x) * 8**-0.5) ** 2 + EPS).rsqrt() * w,
    "rms by vecdot": lambda x, w: x * (torch.linalg.vecdot(x, x)[..., None] / 8 + EPS).rsqrt() * w,
    "rms of abs": lambda x, w: x * (mean_square(x.abs()) + EPS).rsqrt() * w,
    "rms by a sum": lambda x, w: x * (x.square().sum(-1, True) + EPS).rsqrt() * 8**0.5 * w,
    "rms expanded": lambda x, w: x * (mean_square(x) + EPS).rsqrt().expand_as(x) * w.expand_as(x),
    "rms expanded early": lambda x, w: w * x / (mean_square(x).expand_as(x) + EPS).sqrt(),
    "layer by std": lambda x, w: (
        centred(x) / (x.std(-1, correction=0, keepdim=True) ** 2 + EPS).sqrt() * w
    ),
    "layer by vector_norm": lambda x, w: (d := centred(x)) * (length(d) ** 2 / 8 + EPS).rsqrt() * w,
    "layer by a sample's variance": lambda x, w: (
        centred(x) * (x.var(-1, keepdim=True) * (7 / 8) + EPS).rsqrt() * w
    ),
    "layer expanded": lambda x, w: (
        (d := x - x.mean(-1, True).expand_as(x)) / (mean_square(d) + EPS).sqrt().expand_as(x) * w
    ),
    "layer by addcmul": lambda x, w: torch.addcmul(
        w.cos(), (d := centred(x)) * (mean_square(d) + EPS).rsqrt(), w
    ),
    "layer with late axes": lambda x, w: (
        (x - x.mean(-1)[..., None]) / (x.var(-1, correction=0) + EPS).sqrt()[..., None] * w
    ),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(name):
    found = calls(optimized(NORMS[name], randn(2, 5, 8), randn(8)).module)
    assert f"{name.split()[0]}_norm" in found and not {"rsqrt", "sqrt", "addcmul"} & set(found)


CASTS = {
    "factor": lambda x, w: x * (mean_square(x.float()) + EPS).rsqrt().to(x.dtype) * w,
    "promotion": lambda x, w: (x * (mean_square(x.float()) + EPS).rsqrt()).type_as(x) * w,
    "squares": lambda x, w: (x * ((x * x).float().mean(-1, True) + EPS).rsqrt()).type_as(x) * w,
    "mean": lambda x, w: (
        x * (x.square().mean(-1, True, dtype=torch.float32) + EPS).rsqrt()
    ).type_as(x),
    "layer": lambda x, w: F.layer_norm(x.float(), (8,), w.float(), None, EPS).to(x.dtype),
}


@pytest.mark.parametrize("name", CASTS)
def test_a_norm_with_its_casts_in_other_places(name):
    x, w = randn(2, 5, 8).bfloat16(), randn(8).bfloat16()
    found = set(calls(optimized(CASTS[name], x, w).module)) - {
        "_assert_tensor_metadata",
        "autocast",
    }
    assert found in ({"rms_norm"}, {"layer_norm"})


LAYERS = {
    "gate second": (lambda m, x: (p := m.fc(x).chunk(2, -1))[0] * F.gelu(p[1]), "gelu"),
    "glu": (lambda m, x: F.glu(m.fc(x)), "glu"),
    "minus a layer": (lambda m, x: x - m.fc(x), "sub"),
    "a number minus a conv": (lambda m, x: 1 - m.conv(x.mT), "rsub"),
    "addcmul": (lambda m, x: torch.addcmul(x, m.fc(x), x.cos()), "addcmul"),
    "minus a conv": (lambda m, x: (x.mT - m.conv(x.mT)).relu(), "sub"),
    "norm of a view": (lambda m, x: m.two(m.fc(x[0]).view(5, 2, 4)), "batch_norm"),
    "norm of a sum": (lambda m, x: m.bn(m.conv(x.mT) + m.other(x.mT)), "batch_norm"),
    "norm of a residual": (lambda m, x: m.bn(m.conv(x.mT) + x.mT), "batch_norm"),
    "norm of a flattened conv": (
        lambda m, x: m.flat(m.conv(x.mT[..., :1]).flatten(1)),
        "batch_norm",
    ),
    "norm of an image": (lambda m, x: m.image(m.conv(x.mT)[..., None]), "batch_norm"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_takes_in_what_follows_it(name):
    program, gone = LAYERS[name]
    convs = {name: nn.Conv1d(8, 8, 3, padding=1) for name in ("conv", "other")}
    norms = dict(
        bn=nn.BatchNorm1d(8), two=nn.BatchNorm1d(2), flat=nn.BatchNorm1d(8), image=nn.BatchNorm2d(8)
    )
    model = Net(program, fc=nn.Linear(8, 8), **convs, **{n: trained(m) for n, m in norms.items()})
    assert gone not in calls(optimized(model.eval(), randn(2, 5, 8), freeze=True).module)


PAIRS = {
    "halves": lambda x: x.chunk(2, -1),
    "steps": lambda x: (x[..., ::2], x[..., 1::2]),
    "unbind": lambda x: x.unflatten(-1, (-1, 2)).unbind(-1),
}
JOINS = {
    "halves": lambda a, b: torch.cat([a, b], -1),
    "stacked halves": lambda a, b: torch.stack([a, b], -2).flatten(-2),
    "pairs": lambda a, b: torch.stack([a, b], -1).flatten(-2),
}
TURNS = {
    "forwards": lambda a, b, c, s: (a * c - b * s, b * c + a * s),
    "backwards": lambda a, b, c, s: (a * c + b * s, b * c - a * s),
    "negated": lambda a, b, c, s: (a * c + b * s, a * -s + b * c),
    "negated part": lambda a, b, c, s: (c * a + (-b) * s, s * a + c * b),
}
DTYPES = [(torch.float32,) * 2, (torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]


@pytest.mark.parametrize("turn", TURNS)
@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("pair", PAIRS)
def test_rotary_in_any_pairing_sign_and_dtype(pair, join, turn):
    def rotate(x, cos, sin):
        return JOINS[join](*TURNS[turn](*PAIRS[pair](x), cos, sin))

    own, tables = DTYPES[len(pair + join + turn) % 3]
    inputs = randn(2, 5, 8).to(own), randn(5, 4).to(tables), randn(5, 4).to(tables)
    assert dict(optimized(rotate, *inputs).report.counts) == {"rotary": 1}


@pytest.mark.parametrize(
    "rotate",
    [
        lambda x, c, s: x * c - torch.cat([x[..., 4:], -x[..., :4]], -1) * s,
        lambda x, c, s: x * c + torch.cat([x[..., 4:], -x[..., :4]], -1) * s,
        lambda x, c, s: x * c + torch.cat([x[..., 4:], x[..., :4]], -1) * s,
        lambda x, c, s: x * c + x.roll(4, -1) * s,
        lambda x, c, s: x * c + x.unflatten(-1, (4, 2)).flip(-1).flatten(-2) * s,
        lambda x, c, s: torch.addcmul(x * c, torch.cat([-x[..., 4:], x[..., :4]], -1), s),
    ],
)
def test_rotary_from_tables_of_the_full_width(rotate):
    assert optimized(rotate, randn(2, 5, 8), randn(5, 8), randn(5, 8)).report.counts["rotary"] == 1
