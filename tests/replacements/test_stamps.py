"""Noticing that a weight has changed."""

import gc
import weakref

import pytest
import torch
from torch import nn, randn

from rewrite.replacements.runtime import stamps
from rewrite.replacements.runtime.stamps import Stamp, Stamps

LAYOUTS = {
    "matrix": lambda: randn(300, 70),
    "small": lambda: randn(5),
    "scalar": lambda: randn(()),
    "transposed": lambda: randn(300, 70).t(),
    "channels last": lambda: randn(16, 8, 3, 3).contiguous(memory_format=torch.channels_last),
    "columns": lambda: randn(300, 700)[:, 5:9],
    "half": lambda: randn(300, 71).bfloat16(),
}


def reload(weight):
    like = weight.detach().clone()
    weight.data = torch.empty(0)
    weight.data = like + 1


CHANGES = {
    "one element": lambda w: w.detach()[(0,) * w.dim()].add_(1),
    "through .data": lambda w: w.data.add_(1),
    "new data": reload,
}


@pytest.fixture(params=["host", "accelerator"])
def place(request, monkeypatch):
    if request.param == "accelerator":
        monkeypatch.setattr(stamps, "_is_remote", lambda weight: True)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_weight_that_changed_is_named(layout, change, place):
    weights = {name: nn.Parameter(LAYOUTS[layout]()) for name in "abc"}
    weights["c"].data.fill_(torch.nan)
    watched = Stamps(weights)
    assert not watched.changed(weights.get)
    CHANGES[change](weights["b"])
    assert watched.changed(weights.get) == {"b"}


def test_a_write_to_any_quarter_of_a_matrix_is_seen():
    for part in range(4):
        weight = randn(768, 256)
        stamp = Stamp(weight)
        weight.data.chunk(4)[part].mul_(2)
        assert not stamp.holds(weight)


def test_a_write_in_inference_mode_is_seen():
    with torch.inference_mode():
        weight = randn(64, 64)
        stamp = Stamp(weight)
        assert stamp.holds(weight) and not stamp.holds(weight.neg_())


def test_stamps_keep_no_memory_alive(place):
    weights = {name: randn(64, 64) for name in "ab"}
    watched, storage = Stamps(weights), weakref.ref(weights["a"].untyped_storage())
    del weights["a"]
    gc.collect()
    assert storage() is None and not watched.changed(weights.get)
    weights["b"].data.neg_()
    assert watched.changed(weights.get) == {"b"}


@pytest.mark.parametrize("mode", ["native", "library"])
@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_packed_copy_follows_its_weight(change, mode, monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", mode)
    x, weight = randn(4, 256), nn.Parameter(randn(256, 256))
    for _ in range(4):
        got = torch.ops.rewrite.linear(x, weight, frozen=True)
        torch.testing.assert_close(got, x @ weight.T, atol=1e-3, rtol=1e-4)
        CHANGES[change](weight)
