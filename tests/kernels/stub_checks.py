"""The real dispatch, compiler and launcher, against a stub driver that executes no kernel.

`test_processes.py` runs this file in a process of its own.
"""

import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import triton
from torch import nn
from triton.compiler.compiler import CompiledKernel
from triton.tools.tensor_descriptor import TensorDescriptor

import rewrite
from benchmarks.gpu_parts import contest, host, rows, stub
from benchmarks.gpu_parts.work import Work
from rewrite.demo import Encoder
from rewrite.kernels.gpu import chip, layout
from rewrite.kernels.gpu.chip import Chip
from rewrite.kernels.options import Options
from rewrite.replacements.backends.aten import standard
from rewrite.replacements.operators import OPERATORS, scores
from rewrite.replacements.selection import selector, tuner
from rewrite.replacements.selection.records import KernelWarning, record_kernels
from tests.kernels import fallback, hard_cases

ops = torch.ops.rewrite


@pytest.fixture(autouse=True)
def gpu():
    with stub.as_on_a_gpu() as properties, torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", KernelWarning)
        yield properties


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


@contextmanager
def launched():
    """What Triton's launcher is given, with addresses for tensors."""
    seen, usual = [], CompiledKernel.run

    def plain(arg):
        if isinstance(arg, TensorDescriptor):
            return plain(arg.base), arg.shape, arg.strides, arg.block_shape
        return arg.data_ptr() if isinstance(arg, torch.Tensor) else arg

    def run(kernel):
        def spy(*args):
            seen.append((kernel.name, *args[:4], *map(plain, args[9:])))
            usual.fget(kernel)(*args)

        usual.fget(kernel)
        return spy

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CompiledKernel, "run", property(run))
        yield seen


def work_of(run, *args):
    run(*args)
    with Work(stub.launches) as work:
        run(*args)
    return work


@pytest.mark.parametrize("name", host.calls())
def test_a_program_launches_what_the_dispatcher_does(name):
    runs = [way(*host.calls()[name]) for way in (host.in_a_program, host.dispatched)]
    in_a_program, dispatched = (host.counted(run)["launches"] for run in runs)
    assert in_a_program == dispatched > 0


@pytest.mark.parametrize("name", host.calls())
def test_a_planned_call_launches_what_the_jit_would(name, monkeypatch):
    call, buffers, allocate = host.dispatched(*host.calls()[name]), {}, torch.empty_strided

    def same_buffer(shape, steps, **named):
        """So that both ways get the same addresses."""
        key = tuple(shape), steps, named["dtype"], str(named["device"]), len(made)
        made.append(key)
        return buffers.setdefault(key, allocate(shape, steps, **named))

    with record_kernels() as calls:
        call()
    assert [call.backend for call in calls] == ["triton"]
    monkeypatch.setattr(torch, "empty_strided", same_buffer)
    made, hooked, before = [], [], stub.launches()
    with launched() as through_jit, monkeypatch.context() as patch:
        patch.setattr(triton.knobs.runtime, "launch_enter_hook", hooked.append)
        call()
    made.clear()
    monkeypatch.setattr(Chip, "start", None)
    with launched() as planned:
        call()
    assert planned == through_jit
    assert 0 < len(planned) == len(hooked) == (stub.launches() - before) / 2


def test_a_plan_follows_operands_that_no_longer_share_memory_or_alignment():
    line, x = half(512), half(1, 1, 512)
    other, askew = half(1, 1, 512), half(513)[1:].view(1, 1, 512)
    for residual in (x, x, other, askew, askew, other):
        with launched() as seen:
            y, total = ops.add_layer_norm(x, residual, line, line)
        first, second, _, _, *results = seen[0][5:11]
        assert [first, *results] == [x.data_ptr(), y.data_ptr(), total.data_ptr()]
        assert second % 16 == 0 and (second == residual.data_ptr()) == (residual is not askew)


@pytest.mark.parametrize("per_row", [True, False])
def test_an_input_of_codes_takes_one_more_launch(per_row, monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", "triton")
    args = half(70, 64), half(32, 64).char(), half(32, 1)
    with launched() as seen:
        for _ in range(2):  # the second call skips the JIT
            ops.quantized_linear(*args, quantize="symmetric", per_row=per_row)
    assert [launch[0] for launch in seen] == ["quantize_rows", "multiply"] * 2


def test_a_launch_goes_to_the_tensor_s_device_and_its_current_stream(monkeypatch):
    call, active, entered = (
        host.dispatched(*host.calls()["rms_norm"]),
        triton.runtime.driver.active,
        [],
    )
    call()
    monkeypatch.setattr(active, "get_current_device", lambda: 1)
    monkeypatch.setattr(active, "get_current_stream", lambda device: 70 + device)
    monkeypatch.setattr(
        torch.cuda, "device", lambda index: entered.append(index) or torch.no_grad()
    )
    with launched() as seen:
        call()
    assert (entered, seen[0][4]) == ([0], 70)


@pytest.mark.parametrize("is_planned", [True, False])
def test_a_new_thread_s_first_kernel_may_have_descriptors(is_planned):
    call = host.dispatched(*host.calls()["linear, 128 rows"])
    call()
    if not is_planned:
        selector.forget()
    with record_kernels() as calls, launched() as seen, ThreadPoolExecutor(1) as pool:
        pool.submit(call).result()
        call()
    assert len(seen) == 2 and calls[-1].backend == "triton" and "descriptors" in calls[-1].detail


@pytest.mark.parametrize("version", [(3, 6, 0), (3, 7, 1), (3, 9, 0)], ids=str)
def test_blackwell_gets_nothing_that_its_triton_is_known_to_get_wrong(version, gpu, monkeypatch):
    monkeypatch.setattr(chip, "TRITON", version)
    gpu = SimpleNamespace(**vars(gpu) | dict(major=10, minor=0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    given = []
    monkeypatch.setattr(Chip, "start", lambda *args: given.append(args[4]))
    ops.linear(half(256, 256), half(256, 256))
    ops.attention(*[half(1, 2, 256, 64)] * 3)
    described = [any(isinstance(arg, TensorDescriptor) for arg in args) for args in given]
    assert described == [version >= (3, 7, 1)] * 2
    with record_kernels() as calls:
        ops.linear(torch.ones(256, 256), torch.ones(256, 256))
    assert calls[0].backend == ("triton" if version >= (3, 9) else "library")
    gpu.minor = 3
    assert isinstance(chip._examine.__wrapped__(torch.device("cpu")), Chip) == (version >= (3, 9))


def test_a_row_whose_scores_all_overflow_is_nan_without_a_kernel(monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", "library")
    monkeypatch.setattr(standard, "_MIN_SCORES", 0)
    q, k, v = torch.randn(3, 1, 2, 300, 16)
    q[0, 0, 5], k = 1e30, -(k.abs() + 1) * 1e10
    assert standard.suits(scores.Heads(q, k, v), Options(**hard_cases.PLAIN))
    want = (q @ k.mT / 4).softmax(-1) @ v
    assert want.isnan().sum() == 16
    torch.testing.assert_close(ops.attention(q, k, v, scale=0.25), want, equal_nan=True)


def test_the_driver_refuses_a_tensor_map_that_a_real_one_would(monkeypatch):
    def askew(planner, tensor, *tile):
        return describe(planner, tensor, *tile)._replace(strides=[2**40, 1])

    describe = layout.describe
    monkeypatch.setattr(layout, "describe", askew)
    monkeypatch.setenv("REWRITE_KERNELS", "triton")
    with pytest.raises(Exception, match="stub driver requires"):
        host.dispatched(*host.calls()["linear, 128 rows"])()


def test_an_old_gpu_gets_one_warning_and_the_library(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "major", 7)
    x = torch.full((2, 4), 3.0)
    with pytest.warns(KernelWarning, match="gets no kernel.*sm_80") as caught:
        for result in (ops.rms_norm(x), ops.rms_norm(x[0]), ops.linear(x, torch.eye(4) / 3)):
            torch.testing.assert_close(result, torch.ones_like(result))
    assert len(caught) == 1


def test_a_missing_c_compiler_is_named(monkeypatch):
    def fail():
        raise RuntimeError("no such program")

    monkeypatch.setattr(triton.runtime.driver.active, "get_current_target", fail)
    with pytest.warns(KernelWarning, match="no such program.*C compiler"):
        torch.testing.assert_close(ops.rms_norm(torch.ones(4)), torch.ones(4))


def test_a_module_falls_back_when_a_kernel_fails_to_build(monkeypatch):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.randn(2, 4)
    module = rewrite.optimize(model, (x,)).module
    monkeypatch.setattr(Chip, "start", None)
    with pytest.warns(KernelWarning, match="linear kernel failed"):
        for _ in range(3):
            torch.testing.assert_close(module(x), model(x))


def test_rules_that_gain_nothing_on_a_gpu_do_not_fire():
    layers = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1, groups=2), nn.Linear(3, 3)
    result = rewrite.optimize(nn.Sequential(*layers), (torch.randn(1, 4, 3, 3),), freeze=True)
    assert dict(result.report.counts) == {"conv": 1}


def test_a_frozen_convolution_s_weight_is_converted_once_and_follows_changes():
    x, weight = torch.randn(1, 5, 5, 4).permute(0, 3, 1, 2), torch.randn(4, 4, 3, 3)
    seen, usual = [], torch.convolution

    def spy(x, weight, *rest):
        seen.append(weight)
        return usual(x, weight, *rest)

    for scale in (1, 1, 2):
        weight = weight if scale == 1 else weight.mul_(scale)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "convolution", spy)
            got = ops.conv(x, weight, None, [1], [0], [1], 1)
        torch.testing.assert_close(got, F.conv2d(x, weight), atol=1e-4, rtol=1e-4)
    assert seen[0] is seen[1] is not seen[2]
    assert all(given.is_contiguous(memory_format=torch.channels_last) for given in seen)


class Heads(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(32, 32) for _ in range(3))
        self.register_buffer("mask", mask)

    def forward(self, x):
        q, k, v = (f(x).unflatten(2, (2, 16)).transpose(1, 2) for f in (self.q, self.k, self.v))
        return F.scaled_dot_product_attention(q, k, v, self.mask).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("mask", [None, torch.ones(5, 5, dtype=torch.bool), torch.zeros(1, 5)])
def test_sdpa_gets_no_copies_and_no_idle_mask(mask):
    model, x = Heads(mask), torch.randn(1, 5, 32)
    with stub.as_on_a_gpu(kernels=False):
        program = rewrite.optimize(model, (x,), freeze=True).program
        module = program.module()
        torch.testing.assert_close(module(x), model(x))
        assert work_of(module, x).launches == 2
    fused = program.graph.find_nodes(op="call_function", target=ops.attention.default)
    assert [node.args[3:5] for node in fused] == [(None, None)] * (mask is not None)


def test_sdpa_keeps_dense_rows_and_a_mask_that_may_hide_one():
    class Pixels(nn.Conv2d):
        def forward(self, x, mask):
            q = super().forward(x).relu().reshape(1, 2, 4, 16)
            return F.scaled_dot_product_attention(q, q, q, mask)

    inputs = torch.randn(1, 3, 4, 4), torch.ones(4, 4, dtype=torch.bool)
    result = rewrite.optimize(Pixels(3, 8, 1), inputs, freeze=True)
    sdpa = torch.ops.aten.scaled_dot_product_attention.default
    (call,) = result.program.graph.find_nodes(op="call_function", target=sdpa)
    assert result.report.counts["conv"] == 1 and call.args[0].meta["val"].stride(-1) == 1


def test_a_warning_that_is_an_error_is_raised(monkeypatch):
    monkeypatch.setattr(tuner, "TUNER", tuner.Tuner(lambda call, device: 1.0))
    monkeypatch.setattr(Chip, "start", None)
    with pytest.raises(KernelWarning, match="rms_norm kernel failed"):
        ops.rms_norm(torch.ones(4))


def test_the_benchmark_fails_a_row_whose_kernel_failed(monkeypatch):
    monkeypatch.setattr(Chip, "start", None)
    with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeError, match="no kernel"):
        contest.measure(rows.Maker(True).linear(torch.float16, 8, 8, 8), rehearses=True)


@pytest.mark.parametrize("kernels", [False, True])
def test_a_frozen_module_never_waits_for_the_device(kernels):
    model, x = Encoder(width=32, heads=2, layers=1, frames=8).half(), half(1, 80, 8)
    with stub.as_on_a_gpu(kernels):
        module = rewrite.optimize(model.eval(), (x,), freeze=True).module
        assert work_of(module, x).waits == 0


def test_experts_without_a_kernel_count_no_rows_while_a_cuda_graph_is_captured(monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", "library")
    call = OPERATORS["experts"].sample(torch.randn, 2, 3)
    want = ops.experts(*call)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    torch.testing.assert_close(ops.experts(*call), want)


@pytest.mark.parametrize("name", host.FALLBACKS)
def test_no_fallback_moves_more_than_the_original(name):
    found = host.fallback(*host.FALLBACKS[name])
    eager = found.pop("eager")
    assert all(0 < row["bytes"] <= eager["bytes"] and not row["waits"] for row in found.values())
    if "whisper" in name:
        assert found["library"]["bytes"] < eager["bytes"] / 10


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", fallback.CASES)
def test_the_library_path_gives_what_the_chain_gives(monkeypatch, name, dtype):
    def widened(*tensors, **named):
        """In half precision the CPU's kernel has an exponential that loses NaN. A GPU's has not."""
        return sdpa(*(x if x is None else x.float() for x in tensors), **named).to(tensors[0].dtype)

    sdpa = F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", widened)
    fallback.check(monkeypatch, name, dtype, "cpu")


@pytest.mark.parametrize(
    ("scale", "half_scores", "dtype"),
    [(0.125, True, torch.float16), (0.125, False, torch.float32), (8.0, True, torch.float32)],
)
def test_the_chain_has_half_precision_scores_only_where_it_may(
    monkeypatch, scale, half_scores, dtype
):
    seen, softmax, q = [], torch.Tensor.softmax, half(1, 2, 8, 16)
    monkeypatch.setattr(torch.Tensor, "softmax", lambda x, d: seen.append(x.dtype) or softmax(x, d))
    monkeypatch.setenv("REWRITE_KERNELS", "library")
    ops.attention(q, q, q, scale=scale, half_scores=half_scores)
    assert seen == [dtype]


def test_scores_that_the_model_widens_stay_wide():
    def attend(q, k, v):
        return (q.float() @ k.float().mT).softmax(-1).half() @ v

    args = tuple(torch.randn(3, 1, 2, 8, 16).half() * 200)  # their products overflow float16
    with stub.as_on_a_gpu(kernels=False):
        result = rewrite.optimize(attend, args)
        torch.testing.assert_close(result.module(*args), attend(*args))
    assert result.report.counts["attention"] == 1
