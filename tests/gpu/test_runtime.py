"""Streams, graphs, devices, huge tensors and tuning, through `torch.ops.rewrite`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import rewrite
from rewrite.demo import Encoder
from rewrite.replacements.selection.records import record_kernels
from tests.kernels.precision import fp32_precision

ops = torch.ops.rewrite


def randn(device, *shape):
    return torch.randn(shape, device=device, dtype=torch.float16)


def inputs(device, length=300):
    return randn(device, 2, length, 64), randn(device, 64, 64) / 8


def fused(x, weight):
    h = ops.linear(ops.layer_norm(x), weight, None, "gelu")
    return ops.attention(h, h, x, scale=0.125, causal=True)


def assert_right(got, x, weight):
    x, weight = x.float(), weight.float()
    h = F.gelu(F.linear(F.layer_norm(x, (64,)), weight))
    want = F.scaled_dot_product_attention(h, h, x, is_causal=True)
    torch.testing.assert_close(got.float(), want, atol=1e-2, rtol=1e-2)


def test_forcing_triton_runs_our_kernels(device):
    args = inputs(device, 40)
    with record_kernels() as calls:
        assert_right(fused(*args), *args)
    assert [call.backend for call in calls] == ["triton"] * 3


@pytest.mark.filterwarnings("error::rewrite.replacements.selection.records.KernelWarning")
def test_auto_tunes_once_for_like_lengths(gpu, monkeypatch, tmp_path):
    from rewrite.replacements.selection import selector, tuner

    monkeypatch.setenv("REWRITE_KERNELS", "auto")
    monkeypatch.setattr(tuner, "TUNER", tuner.Tuner())
    selector.forget()
    for length in (300, 277, 512):
        args = inputs(gpu, length)
        with record_kernels() as calls:
            assert_right(fused(*args), *args)
        assert all(call.backend == "triton" or call.detail == "faster" for call in calls)
    assert len(list(tmp_path.rglob("*.json"))) == 3


@pytest.mark.parametrize("mode", ["triton", "auto"])
@pytest.mark.parametrize("length", [2, 300])
def test_a_cuda_graph_replays_on_new_data(gpu, monkeypatch, mode, length):
    monkeypatch.setenv("REWRITE_KERNELS", mode)
    x, weight = inputs(gpu, length)
    fused(x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fused(x, weight)
    x.normal_()
    graph.replay()
    assert_right(out, x, weight)


@pytest.mark.parametrize("mode", ["triton", "auto", "library"])
@torch.no_grad()
def test_a_rewritten_module_is_captured_in_one_line(gpu, monkeypatch, mode):
    monkeypatch.setenv("REWRITE_KERNELS", mode)
    model = Encoder(width=64, heads=2, layers=1, frames=80).to(gpu).half().eval()
    x, other = randn(gpu, 2, 1, 80, 80)
    result = rewrite.optimize(model, (x,), freeze=True)
    graphed = torch.cuda.make_graphed_callables(lambda *args: result.module(*args), (x,))
    torch.testing.assert_close(graphed(other), model(other), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16], ids=str)
def test_a_causal_mask_means_what_it_does_to_pytorch(device, dtype):
    q, k, v = randn(device, 3, 1, 2, 200, 64)
    keep = torch.ones(200, 200, dtype=torch.bool, device=device).tril()
    masks = (None, keep) if dtype == torch.bool else (keep.to(dtype).log(), None)
    got = ops.attention(q, k, v, *masks, scale=0.125, sdpa=True, token_major=True)
    want = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(got, want, atol=1e-2, rtol=1e-2)


def test_a_new_thread_s_first_work_may_be_a_kernel(gpu):
    x, weight = torch.randn(2, 256, 256, device=gpu).half()
    want = torch.ops.rewrite.linear(x, weight).cpu()  # its memory is free again for the thread
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(torch.ops.rewrite.linear, x, weight).result().cpu(), want)


def test_kernels_run_on_the_current_stream(gpu):
    source, weight = inputs(gpu)
    x, busy = torch.zeros_like(source), randn(gpu, 8192, 8192)
    fused(x, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):  # a kernel on another stream would overtake the copy
            busy @ busy
        out = fused(x.copy_(source), weight)
    torch.cuda.synchronize()
    assert_right(out, source, weight)


def test_kernels_run_on_the_tensor_s_device(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    args = inputs(torch.device("cuda", 1))
    assert_right(fused(*args), *args)
    assert torch.cuda.current_device() == 0


def test_more_heads_than_a_second_grid_axis_holds(gpu):
    x, weight = randn(gpu, 70_000, 20, 64), inputs(gpu)[1]
    assert_right(fused(x, weight)[-4:], x[-4:], weight)


def test_outputs_past_two_to_the_31_elements(gpu):
    if torch.cuda.mem_get_info(gpu)[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB")
    x, weight = randn(gpu, 2**18 + 8, 128, 64), inputs(gpu)[1]
    assert_right(fused(x, weight)[-4:], x[-4:], weight)


def test_float32_follows_the_tf32_setting(gpu):
    if torch.version.hip:
        pytest.skip("not every AMD chip has TF32")
    x = torch.full((128, 64), 1 + 2**-15, device=gpu)
    for precision, exact in (("ieee", True), ("tf32", False)):
        with fp32_precision(precision):
            assert torch.equal(ops.linear(x, torch.eye(64, device=gpu)), x) == exact
