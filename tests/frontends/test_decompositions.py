"""PyTorch's own transformer layers give eager mode's values at padded positions too."""

import copy

import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import rewrite
from tests.frontends.support import total

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors")

PADDINGS = ["..... ...xx .xxxx", "..... xxxxx ..xxx", "..... xx... ...xx", ".x... xxxxx ...x."]


def encoder(**options):
    layer, norm = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), nn.LayerNorm(16)
    nn.init.normal_(norm.bias)
    return nn.TransformerEncoder(layer, 1, norm, **options).eval()


class Attention(nn.MultiheadAttention):
    def forward(self, x, src_key_padding_mask):
        return super().forward(x, x, x, src_key_padding_mask, need_weights=False)


class Translator(nn.Transformer):
    def forward(self, x, src_key_padding_mask):
        return super().forward(x, x, src_key_padding_mask=src_key_padding_mask)


MODELS = {
    "encoder": encoder,
    "unchecked": lambda: encoder(mask_check=False),
    "not nested": lambda: encoder(enable_nested_tensor=False),
    "attention": lambda: Attention(16, 2, batch_first=True).eval(),
    "whole": lambda: Translator(16, 2, 1, 1, 24, batch_first=True).eval(),
}
QUICK = [("encoder", "accelerate"), ("encoder", "backend"), ("encoder", "optimize")]
QUICK += [("attention", "optimize"), ("unchecked", "optimize")]


@pytest.mark.parametrize(
    ("name", "way"),
    [
        pytest.param(name, way, marks=() if (name, way) in QUICK else pytest.mark.long)
        for name in MODELS
        for way in ("accelerate", "backend", "optimize")
        if (name, way) != ("unchecked", "backend")  # Dynamo leaves that to Python
    ],
)
@torch.no_grad()
def test_every_position_has_eager_modes_value(name, way):
    plain, x = MODELS[name](), randn(3, 5, 16)
    masks = [torch.tensor([[c == "x" for c in row] for row in p.split()]) for p in PADDINGS]
    if way == "optimize":
        result = rewrite.optimize(plain, (x,), {"src_key_padding_mask": masks[0]}, freeze=True)
        fast = result.module
    elif way == "backend":
        fast = torch.compile(plain, backend="rewrite")
    else:
        fast = rewrite.accelerate(copy.deepcopy(plain), freeze=True)
    for mask in masks:
        got, want = (model(x, src_key_padding_mask=mask) for model in (fast, plain))
        assert_close(got, want, equal_nan=True)
    counts = (result.report if way == "optimize" else total()).counts
    assert counts["attention"] + counts["sdpa_call"] == (3 if name == "whole" else 1)


@torch.no_grad()
def test_a_graph_break_in_the_last_norm_and_nan_in_the_padding():
    plain, padding = encoder(), torch.arange(5) > torch.tensor([[4], [1]])
    plain.norm.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    x = randn(2, 5, 16).masked_fill(padding[..., None], torch.nan)
    want = plain(x, src_key_padding_mask=padding)
    assert_close(rewrite.accelerate(plain)(x, src_key_padding_mask=padding), want)


@pytest.mark.parametrize("padding", [None, torch.arange(5) > torch.tensor([[-1], [1]])])
@pytest.mark.filterwarnings("ignore:.*grad mode")
def test_a_trace_with_gradients_serves_inference_unless_a_mask_makes_them_differ(padding):
    plain, args = encoder(enable_nested_tensor=False), (randn(2, 5, 16), None, padding)
    fast = rewrite.optimize(plain, args, freeze=True).module
    with torch.no_grad(), rewrite.record_kernels() as calls:
        assert_close(fast(*args), plain(*args), equal_nan=True)
    assert bool(calls) == (padding is None)
