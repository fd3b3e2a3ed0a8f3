"""A call that was not traced for gets the model's result, or an error that names the argument."""

import copy

import pytest
import torch
from torch import nn, randn
from torch.export import Dim
from torch.nn import functional as F
from torch.testing import assert_close

import rewrite
from tests.acceptance.cases import Net
from tests.acceptance.check import sharing

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_another_kind_of_argument_is_named():
    def masked(x, more, mask=None):
        return (x if mask is None else x * mask).sum(-1) + sum(more)

    x, more = randn(3, 4), [randn(3), 2]
    result = rewrite.optimize(masked, (x, more), {"mask": None})
    calls = {
        "`mask` was traced as None": (x, more, x),
        "`x` .* and is None": (None, more, None),
        "`x` .* of rank 3": (randn(3, 4, 1), more, None),
        "`x` .*float64": (x.double(), more, None),
        "`x` .* on meta": (x.to("meta"), more, None),
        "`x` .*sparse": (x.to_sparse(), more, None),
        r"`more\[1\]` was traced as a number": (x, [more[0], torch.tensor(2)], None),
        "more": (x, [*more, 1], None),
    }
    twin = copy.deepcopy(result.module)
    twin.recompile()
    for call in (result.module, result.module.forward, twin):
        assert_close(call(x, more, mask=None), masked(x, more))
        for message, (*args, mask) in calls.items():
            with pytest.raises(ValueError, match=f"{message}|tree spec"):
                call(*args, mask=mask)
    for first, mask, message in ((x, x, "mask is None"), (randn(3, 4, 1), None, r"len\(x")):
        with pytest.raises(AssertionError, match=message):
            result.program.module()(first, more, mask=mask)


def written(x):
    y = x.contiguous()
    return y.mul_(2).relu() + x


LAYOUTS = {
    "written": written,
    "returned": lambda x: x.contiguous(),
    "computed": lambda x: written(x * 2),
    "viewed": lambda x: x.contiguous().view(-1) * 2,
    "reshaped": lambda x: x.reshape(-1).reshape(4, 6).mul_(2),
    "cast": lambda x: x.to(torch.float32, memory_format=torch.contiguous_format).mul_(2) + x,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_call_that_copies_only_other_layouts_still_does(name):
    function = LAYOUTS[name]
    fast = rewrite.optimize(function, (randn(4, 6),)).module
    for make in (lambda: randn(4, 6), lambda: randn(6, 4).T, lambda: randn(4, 12)[:, :6]):
        found = []
        for call in (fast, function):
            torch.manual_seed(0)
            found.append((x := make(), call(x)))
        assert_close(*found)
        assert sharing(found[0]) == sharing(found[1])


def test_an_idle_contiguous_is_in_no_rule_s_way():
    model = Net(
        lambda m, x: m.conv(x.contiguous()).contiguous().relu_() * 2, conv=nn.Conv2d(3, 4, 1)
    )
    x = randn(2, 3, 4, 4)
    fast = rewrite.optimize(model, (x,), freeze=True).module
    assert "contiguous.default" not in fast.code and "aten.relu" not in fast.code
    assert_close(fast(x.contiguous(memory_format=torch.channels_last)), model(x))


def assert_runs_the_model(fast, model, args, message):
    with pytest.warns(UserWarning, match=message):
        assert_close(fast(*args), model(*args))
    with pytest.raises(RuntimeError, match=message):
        copy.deepcopy(fast)(*args)


def identical(x, y):
    return x + 1 if y is x else x * y


ONE = randn(4, 4)
QUESTIONS = {
    "strides of `x`": (lambda x, y: y if (x * 2).is_contiguous() else -y, (ONE.T, ONE)),
    "`x` is `y`": (identical, (ONE, ONE)),
    "`y.requires_grad`": (lambda x, y: x * y.requires_grad, (ONE, randn(4, 4).requires_grad_())),
}


@pytest.mark.parametrize("message", QUESTIONS)
def test_the_model_runs_where_python_would_get_another_answer(message):
    function, args = QUESTIONS[message]
    example = randn(4, 4), randn(4, 4)
    fast = rewrite.optimize(function, example).module
    assert_close(fast(*example), function(*example))
    assert_runs_the_model(fast, function, args, message)


@pytest.mark.parametrize(
    ("function", "setting", "message"),
    [
        (lambda x: x * 2 if torch.is_grad_enabled() else x, torch.no_grad, "grad mode"),
        (lambda x: x * torch.is_autocast_enabled("cpu"), lambda: torch.autocast("cpu"), "autocast"),
        (lambda x: x.to((x @ x).dtype), lambda: torch.autocast("cpu"), "autocast"),
    ],
)
def test_the_model_runs_under_a_setting_that_it_depends_on(function, setting, message):
    fast = rewrite.optimize(function, (ONE,)).module
    assert_close(fast(ONE), function(ONE))
    with setting():
        assert_runs_the_model(fast, function, (ONE,), message)


def test_an_encoder_drops_padding_only_without_gradients():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    args = randn(2, 3, 8), None, torch.tensor([[False] * 3, [False, True, True]])
    fast = rewrite.optimize(encoder, args).module
    with torch.no_grad(), pytest.warns(UserWarning) as caught:
        assert_close(fast(*args), encoder(*args))
    assert "grad mode" in str(caught[0].message)


def test_a_dtype_that_autocast_leaves_alone_may_be_read():
    def function(x):
        y = x @ x + x
        return y.double().to(y.dtype)

    fast = rewrite.optimize(function, (ONE,)).module
    with torch.autocast("cpu"):
        assert_close(fast(ONE), function(ONE), atol=0.1, rtol=0.1)


def free(function):
    return rewrite.optimize(function, (randn(3, 5),), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))


BRANCHES = {
    "one": (lambda x: x.cumsum(0) if x.shape[0] > 1 else -x, (1, 5)),
    "zero": (lambda x: x.mean() if x.shape[0] else x.sum(), (0, 5)),
    "both": (lambda x: -x if x.shape[0] == 1 and x.shape[1] == 1 else x * 2, (1, 1)),
    "product": (lambda x: x * 2 if x.numel() > 1 else -x, (1, 1)),
    "squeeze": (lambda x: x.squeeze(0).sum(0), (1, 5)),
    "rank": (lambda x: x * x.squeeze().dim(), (3, 1)),
    "slice": (lambda x: x / x[-2:].shape[0], (1, 5)),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_the_model_runs_at_a_size_that_takes_another_branch(name):
    function, shape = BRANCHES[name]
    result = free(function)
    assert_close(result.module(x := randn(2, 7)), function(x))
    assert_runs_the_model(result.module, function, (randn(shape),), "size of 0 or 1 in `x`")
    if shape != (1, 1):
        with pytest.raises(AssertionError, match=r"x\.size"):
            result.program.module()(randn(shape))


def test_a_size_of_one_is_served_where_the_branch_makes_no_difference():
    def function(x, is_causal=False):
        x = x[None]
        return F.scaled_dot_product_attention(x, x, x, is_causal=x.shape[1] > 1 and is_causal)

    result = free(function)
    for call in (result.module, copy.deepcopy(result.module), result.program.module()):
        assert_close(call(x := randn(1, 5)), function(x))


def test_the_model_runs_for_keys_in_another_order():
    def joined(parts, scale=1, shift=0, **more):
        return torch.cat([*parts.values(), *more.values()]) * scale + shift

    a, b, c, d = randn(4, 2)
    parts, turned = dict(a=a, b=b), dict(b=b, a=a)
    fast = rewrite.optimize(joined, (parts,), dict(scale=2, shift=1, c=c, d=d)).module
    assert_close(fast(parts, shift=1, c=c, scale=2, d=d), joined(parts, 2, 1, c=c, d=d))
    for first, more in ((turned, dict(c=c, d=d)), (parts, dict(d=d, c=c))):
        with pytest.warns(UserWarning, match="not in the traced order"):
            assert_close(fast(first, scale=2, shift=1, **more), joined(first, 2, 1, **more))


def test_the_sign_of_a_zero_counts():
    def signed(x, zero):
        return 1 / (x * zero)

    x = randn(3)
    assert_runs_the_model(rewrite.optimize(signed, (x, 0.0)).module, signed, (x, -0.0), "zero")
