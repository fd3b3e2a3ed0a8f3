"""Noticing that a weight has changed."""

import gc
import io
import threading
import weakref

import pytest
import torch
from torch import nn, randn

from rewrite.compat import storage
from rewrite.weights.fingerprints import Fingerprint, Fingerprints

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


def in_a_file(tensor):
    """As a checkpoint's weights are: in memory that PyTorch cannot mark."""
    storage = torch.frombuffer(bytearray(tensor.untyped_storage().nbytes()), dtype=tensor.dtype)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(tensor)


@pytest.mark.parametrize("place", [lambda tensor: tensor, in_a_file], ids=["own", "foreign"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_weight_that_changed_is_named(layout, change, place):
    weights = {name: nn.Parameter(place(LAYOUTS[layout]())) for name in "abc"}
    weights["c"].data.fill_(torch.nan)
    watched = Fingerprints(weights)
    assert not watched.changed(weights.get)
    CHANGES[change](weights["b"])
    assert watched.changed(weights.get) == {"b"}


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.data[37, 5].add_(1),
        lambda w: w.data[100:102].copy_(w[100:102].flip(0)),
        lambda w: w.detach().numpy()[37].fill(0),
        lambda w: w.untyped_storage()[4000:4004].fill_(1),
    ],
)
def test_every_fingerprint_sees_a_write_to_any_element(write):
    weight = randn(768, 256)
    first, second = Fingerprint(weight), Fingerprint(weight)
    assert first.is_unchanged(weight) and second.is_unchanged(weight)
    write(weight)
    assert (
        not first.is_unchanged(weight)
        and Fingerprint(weight).is_unchanged(weight)
        and not second.is_unchanged(weight)
    )


def test_a_reader_is_not_taken_for_a_writer_and_nothing_moves():
    weight = randn(768, 256)
    address, fingerprint = weight.data_ptr(), Fingerprint(weight)
    for _ in range(3):
        torch.save(weight, io.BytesIO())
        assert (
            fingerprint.is_unchanged(weight)
            and weight.data_ptr() == address
            and fingerprint.is_unchanged(weight)
        )


def test_no_mark_is_set_while_another_thread_runs_a_model():
    model, x = nn.Linear(4, 4), randn(4)
    inside, done = threading.Event(), threading.Event()
    model.register_forward_hook(lambda *_: (inside.set(), done.wait()))
    (thread := threading.Thread(target=model, args=(x,))).start()
    try:
        inside.wait()
        fingerprint = Fingerprint(model.weight)
        assert not storage.is_marked(model.weight) and fingerprint.is_unchanged(model.weight)
    finally:
        done.set()
        thread.join()
    model.weight.data.neg_()
    assert not fingerprint.is_unchanged(model.weight)
    assert Fingerprint(model.weight).is_unchanged(model.weight) and storage.is_marked(model.weight)


def test_memory_that_is_moved_while_it_is_marked_outlives_its_readers(monkeypatch):
    weight, twins, clone = randn(64, 64), [], torch.Tensor._lazy_clone

    def interrupted(tensor):
        twins.append(weakref.ref(twin := clone(tensor)))
        tensor.data_ptr()  # as another thread might
        return twin

    monkeypatch.setattr(torch.Tensor, "_lazy_clone", interrupted)
    assert not storage.mark(weight) and twins[0]() is not None
    del weight
    assert twins[0]() is None


@pytest.mark.parametrize("alias", [torch.Tensor.numpy, torch.from_dlpack])
@pytest.mark.parametrize("is_early", [False, True])
def test_a_write_through_an_array_that_is_kept_is_seen_in_any_quarter(is_early, alias):
    for part in range(4):
        weight = randn(768, 256)
        fingerprint = None if is_early else Fingerprint(weight)
        array = alias(weight)
        fingerprint = (
            fingerprint if fingerprint and fingerprint.is_unchanged(weight) else Fingerprint(weight)
        )
        array[192 * part : 192 * part + 192] *= 2
        assert not fingerprint.is_unchanged(weight)


def test_a_write_in_inference_mode_is_seen():
    with torch.inference_mode():
        weight = randn(64, 64)
        fingerprint = Fingerprint(weight)
        assert fingerprint.is_unchanged(weight) and not fingerprint.is_unchanged(weight.neg_())


def test_fingerprints_keep_no_memory_alive():
    weights = {name: randn(64, 64) for name in "ab"}
    watched, memory = Fingerprints(weights), weakref.ref(weights["a"].untyped_storage())
    del weights["a"]
    gc.collect()
    assert memory() is None and not watched.changed(weights.get)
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
