"""What `auto` does on a GPU, with the interpreter as the device and a scripted clock."""

import warnings
from dataclasses import replace
from itertools import count

import pytest
import torch
import torch.nn.functional as F

from benchmarks.gpu_parts.chips import CHIPS
from rewrite import cache
from rewrite.kernels.gpu import attention, norm
from rewrite.kernels.samples import Noise
from rewrite.kernels.unsupported import TooLarge
from rewrite.replacements.backends import gpu
from rewrite.replacements.operators import OPERATORS
from rewrite.replacements.selection import selector
from rewrite.replacements.selection import tuner as tuning
from rewrite.replacements.selection.records import KernelWarning, record_kernels
from rewrite.replacements.selection.tuner import Tuner
from tests.kernels.hard_cases import PLAIN
from tests.kernels.precision import fp32_precision


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("REWRITE_CACHE_DIR", str(tmp_path))
    with warnings.catch_warnings():
        warnings.simplefilter("error", KernelWarning)
        yield


def call_as_on_a_gpu(tuner, name, *args, kernel=gpu.prepare, library=None):
    """The result, and the configuration that ran or the reason for the library."""
    operator = OPERATORS[name]
    _, triton, usual = operator.implementations
    ways = [
        replace(triton, device="cpu", prepare=kernel),
        replace(usual, prepare=library or usual.prepare),
    ]
    with pytest.MonkeyPatch.context() as patch, record_kernels() as calls:
        patch.setattr(tuning, "TUNER", tuner)
        selector.forget()
        result = selector.kernel_of(replace(operator, implementations=ways))(*args)
    return result, calls[0].detail


def scripted(*seconds):
    """A tuner that measures these times: the library's, then each configuration's. No more."""
    times = list(seconds)
    return Tuner(lambda call, device: times.pop(0))


def run(tuner, kernel=gpu.prepare, rows=3, width=32, dtype=torch.float32):
    """The configuration that ran, or the reason for the library. The result is right anyhow."""
    x = torch.randn(rows, width, dtype=dtype)
    got, detail = call_as_on_a_gpu(tuner, "layer_norm", x, kernel=kernel)
    torch.testing.assert_close(got, F.layer_norm(x, (width,)))
    return detail


FIRST, SECOND = map(str, norm.configs(CHIPS["sm_90"], torch.empty(3, 32)))


@pytest.mark.parametrize(
    ("seconds", "chosen"), [((3, 1, 2), FIRST), ((3, 2, 1), SECOND), ((1, 2, 3), "faster")]
)
def test_the_fastest_is_kept_for_like_lengths_and_new_processes(seconds, chosen):
    tuner = scripted(*seconds)
    assert run(tuner) == run(tuner, rows=16) == run(scripted(), rows=5) == chosen


def test_another_amount_of_work_is_tuned_afresh():
    tuner = scripted(1, 2, 3, 3, 1, 2)
    assert [run(tuner, rows=rows) for rows in (3, 100, 128, 1)] == [
        "faster",
        FIRST,
        FIRST,
        "faster",
    ]


def test_another_width_or_precision_is_tuned_afresh():
    tuner = scripted(3, 1, 2, 1, 2, 3, 3, 2, 1)
    assert (run(tuner), run(tuner, width=64)) == (FIRST, "faster")
    with fp32_precision("tf32"):
        assert run(tuner) == SECOND


def test_timings_from_another_gpu_or_version_are_not_used(monkeypatch):
    assert run(scripted(3, 1, 2)) == FIRST
    monkeypatch.setattr(tuning, "source_hash", lambda *folders: "another")
    assert run(scripted(3, 2, 1)) == SECOND


@pytest.mark.parametrize(
    "text", ["", "[]", '{"seconds": 1}', '{"seconds": {"library": 2, "x": 1}}']
)
def test_a_damaged_cache_is_tuned_again(text):
    run(scripted(3, 1, 2))
    (path,) = cache.directory().rglob("*.rewrite-cache")
    path.write_text(text)
    assert run(scripted(3, 2, 1)) == SECOND


def test_a_cache_that_cannot_be_written_is_no_error(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("REWRITE_CACHE_DIR", str(tmp_path / "file"))
    assert run(scripted(3, 1, 2)) == FIRST


def raising(error, only=None):
    def fail(*tensors):
        raise error

    return lambda call, config: fail if only in (None, str(config)) else gpu.prepare(call, config)


def spoiling(value, from_run=0):
    def prepare(call, config):
        plan, runs = gpu.prepare(call, config), count()

        def spoilt(*tensors):
            y = plan(*tensors)
            y[-1, -1] += value if next(runs) >= from_run else 0
            return y

        return spoilt

    return prepare


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (raising(RuntimeError("no C compiler")), "no C compiler"),
        (raising(TooLarge("shared memory")), "shared memory"),
        (spoiling(0.02), "differs"),
        (spoiling(torch.nan), "differs"),
        (spoiling(0.02, from_run=1), "differs"),
    ],
)
def test_a_faulty_kernel_gives_one_warning_and_the_library(kernel, reason):
    tuner = scripted(9, 9)
    with pytest.warns(KernelWarning, match=reason) as caught:
        assert all(reason in run(tuner, kernel, width=width) for width in (32, 32, 64))
    assert len(caught) == 1
    assert run(scripted(3, 1, 2)) == FIRST  # a later process tries again


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_a_warm_up_without_real_data_does_not_let_a_wrong_kernel_pass(value):
    def doubling(call, config):
        return lambda *tensors: gpu.prepare(call, config)(*tensors) * 2

    x, kernel = torch.full((3, 32), value), doubling
    with pytest.warns(KernelWarning, match="differs"):
        assert "differs" in call_as_on_a_gpu(scripted(9), "layer_norm", x, kernel=kernel)[1]


def test_tuning_draws_none_of_the_program_s_random_numbers():
    before = torch.get_rng_state()
    assert call_as_on_a_gpu(scripted(3, 1, 2), "layer_norm", torch.ones(3, 32))[1] == FIRST
    assert torch.equal(torch.get_rng_state(), before)


def test_a_kernel_that_fails_after_tuning_falls_back():
    tuner = scripted(3, 1, 2)
    run(tuner)
    with pytest.warns(KernelWarning):
        assert "broken" in run(tuner, raising(RuntimeError("broken")))
    assert "broken" in run(tuner)


def test_a_configuration_that_does_not_fit_is_passed_over():
    assert run(scripted(3, 1), raising(TooLarge("shared memory"), FIRST)) == SECOND


def test_running_out_of_memory_while_tuning_is_not_the_kernel_s_fault():
    assert "memory" in run(scripted(3), raising(torch.OutOfMemoryError()))


def test_float64_takes_the_library_without_a_warning():
    assert "float64" in run(scripted(), dtype=torch.float64)


def test_a_capture_never_tunes_but_uses_what_was_tuned(monkeypatch):
    tuner = scripted(3, 1, 2)
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "_capturing", lambda device: True)
        assert "CUDA graph" in run(tuner)
    assert run(tuner) == FIRST
    monkeypatch.setattr(tuning, "_capturing", lambda device: True)
    assert run(tuner) == run(scripted()) == FIRST


def test_a_kernel_more_accurate_than_the_library_is_accepted():
    def sloppy(call, config):
        return lambda x, *terms: F.layer_norm(x, (32,)) + (x.dtype == torch.float16)

    x = torch.randn(3, 32).half()
    assert call_as_on_a_gpu(scripted(3, 1, 2), "layer_norm", x, library=sloppy)[1] == FIRST


def attention_args(batch, heads, queries, keys):
    with torch.device("meta"):
        q, kv = torch.empty(batch, heads, queries, 16), torch.empty(batch, heads // 2, keys, 16)
        keep = torch.ones(batch, 1, 1, keys, dtype=torch.bool).expand(batch, heads, queries, keys)
        return q, kv, kv, torch.empty(1, heads, queries, keys), keep


def test_attention_s_classes_go_by_the_amount_of_work():
    def class_of(*sizes):
        return attention.shape_class(*attention_args(*sizes), **PLAIN)

    sizes = [(1, 6, 1, 5), (64, 32, 1, 5), (1, 6, 1, 32768), (1, 6, 17, 17), (1, 6, 999, 17)]
    assert len({class_of(*size) for size in sizes}) == len(sizes)
    assert len({class_of(1, 6, 1, keys) for keys in range(1025, 2049, 31)}) == 1


@pytest.mark.parametrize(
    ("sizes", "timed"),
    [
        ((2, 4, 1, 1), (2, 4, 1, 1)),
        ((2, 4, 2100, 64), (2, 4, 2100, 64)),
        ((64, 32, 1, 32768), (8, 32, 1, 32768)),
        ((2, 32, 10**5, 10**5), (1, 2, 32768, 32768)),
    ],
)
def test_attention_is_timed_at_its_own_size_in_bounded_memory(monkeypatch, sizes, timed):
    monkeypatch.setattr(Noise, "__init__", lambda self, device: setattr(self, "_generator", None))
    q, k, v, bias, keep = attention.typical(*attention_args(*sizes), **PLAIN)
    assert (*q.shape[:3], k.shape[2]) == timed and k.shape == v.shape
    assert q.shape[1] == 2 * k.shape[1]
    assert torch.broadcast_shapes(timed, bias.shape, keep.shape) == timed


@pytest.mark.parametrize(
    ("rows", "features", "timed"),
    [(5, 64, 5), (65, 64, 65), (24000, 64, 24000), (8192, 2**17, 512)],
)
def test_a_product_is_timed_at_its_own_size_in_bounded_memory(rows, features, timed):
    call = OPERATORS["linear"].call(torch.empty(rows, 8), torch.empty(features, 8))
    assert gpu.trial(call).sample().x.shape == (timed, 8)


@pytest.mark.parametrize(
    ("name", "shapes", "scalars"),
    [
        ("attention", [(1, 2, 1, 16), (1, 1, 9, 16), (1, 1, 9, 16), (1, 1, 1, 9)], ()),
        ("linear", [(2, 3, 32), (16, 32), (16,)], ("gelu",)),
        ("add_rms_norm", [(2, 3, 32), (2, 3, 32), (32,)], ()),
        ("add_layer_norm", [(2, 3, 32), (2, 3, 32), (32,), (32,)], ()),
        ("rotary", [(2, 3, 32), (3, 32), (3, 32)], ()),
    ],
)
def test_each_kernel_passes_the_check_against_its_real_library_path(name, shapes, scalars):
    times = count(0, -1)  # each candidate is faster than the one before
    args = (*(torch.randn(shape).half() / 2 for shape in shapes), *scalars)
    call = OPERATORS[name].call(*args)
    got, detail = call_as_on_a_gpu(Tuner(lambda call, device: next(times)), name, *args)
    assert detail == str(gpu.supports(call)[-1])
    torch.testing.assert_close(got, OPERATORS[name].reference(call), atol=4e-3, rtol=4e-3)
    assert next(times) < -1


@pytest.mark.parametrize(("seconds", "wins"), [(1, False), (9, True)])
def test_a_call_of_pytorch_s_own_attention_keeps_that_function_unless_ours_is_faster(seconds, wins):
    q, k, v = torch.randn(3, 1, 2, 1, 16).half() / 2
    keep, times = torch.ones(1, 1, dtype=torch.bool), iter([seconds, *[5] * 9])
    call = OPERATORS["attention"].call(q, k, v, None, keep, sdpa=True, token_major=True)
    got, detail = call_as_on_a_gpu(Tuner(lambda call, device: next(times)), "attention", *call)
    assert (detail != "faster") == wins and "differs" not in detail
    torch.testing.assert_close(got, F.scaled_dot_product_attention(q, k, v, keep))


def test_tf32_follows_pytorch_where_the_chip_has_it():
    def precisions():
        return [CHIPS[arch].precision(torch.float32) for arch in ("sm_80", "gfx942", "gfx90a")]

    assert precisions() == ["split", "ieee", "ieee"]
    with fp32_precision("tf32"):
        assert precisions() == ["tf32", "tf32", "ieee"]
