"""What holds for every native kernel: threads, builds, offsets, other machines, and faults."""

import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import randn

import rewrite
from rewrite.kernels.cpu import few_rows, linear, norms, product, rotary
from rewrite.kernels.cpu.attention import decoding, scores, tiled
from rewrite.kernels.cpu.conv import depthwise, direct, pooling
from rewrite.kernels.cpu.jit import dots, machine, operands, targets, threads
from rewrite.kernels.cpu.jit import run as table
from rewrite.kernels.cpu.jit.functions import Activation
from rewrite.kernels.cpu.tile import fixed_tile
from rewrite.replacements.backends import cpu
from rewrite.replacements.selection import selector, tuner
from rewrite.replacements.selection.records import KernelWarning
from rewrite.weights import packing
from tests.kernels import oracle
from tests.kernels.native.conftest import having
from tests.kernels.processes import ROOT, python

ops = torch.ops.rewrite
WORKSPACE = threads.workspace
SAME = [1, 1], [1, 1], [1, 1]


def layers(batch=2, length=150):
    """A function that runs every kernel, on fixed inputs."""
    x, weight, taps = randn(batch, length, 800), randn(192, 800) / 30, randn(32, 32, 3, 3) / 17
    image, single = randn(batch, 32, length // 5, 9), randn(32, 1, 3, 3)

    def run():
        y = ops.linear(ops.layer_norm(x), weight, None, "gelu", frozen=True)
        q = y.view(batch, length, 6, 32).transpose(1, 2)
        q = ops.rotary(q, q[:1, :1], q[:1, :1])
        few, many = (ops.attention(q[:, :, :n], q, q, causal=n > 1) for n in (1, length))
        return few, many, ops.conv(ops.conv(image, taps, None, *SAME, 1), single, None, *SAME, 32)

    return run


@pytest.fixture
def team(monkeypatch):
    monkeypatch.setattr(threads, "workspace", WORKSPACE)
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_results_do_not_depend_on_the_threads(team, monkeypatch):
    run, teams, bound = layers(), [], machine.Kernel.numbers
    monkeypatch.setattr(
        machine.Kernel, "numbers", lambda *a, **n: teams.append(n["threads"]) or bound(*a, **n)
    )
    team(1)
    want = run()
    for count in (2, 3, 7):
        team(count)
        teams.clear()
        for _ in range(3):
            assert all(map(torch.equal, run(), want))
        assert count in teams and set(teams) <= {1, count}


def test_many_python_threads_at_once(team):
    team(2)
    runs = [layers(length=length) for length in (40, 75, 150, 151)]
    start = threading.Barrier(8)

    def work(at):
        start.wait()
        return [runs[at % 4]() for _ in range(10)]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, range(8)))
    for at, repeats in enumerate(results):
        want = runs[at % 4]()
        assert all(all(map(torch.equal, got, want)) for got in repeats)


def test_a_thread_with_a_small_stack_will_do():
    run, got = layers(), []
    want = run()
    before = threading.stack_size(1 << 17)
    thread = threading.Thread(target=lambda: got.extend(run()))
    thread.start()
    threading.stack_size(before)
    thread.join()
    assert len(got) == 3 and all(map(torch.equal, got, want))


def test_a_new_batch_or_length_builds_nothing():
    layers()()
    builds = machine.compiled.cache_info().misses
    for batch, length in ((1, 5), (3, 17), (1, 700), (5, 64)):
        layers(batch, length)()
    assert machine.compiled.cache_info().misses == builds


def test_the_first_length_builds_attention_for_all_others():
    machine.compiled.cache_clear()
    for length in (1, 100):
        ops.attention(*randn(3, length, 8))
        assert machine.compiled.cache_info().misses == 3


def test_offsets_past_32_bits():
    # The pages between the rows are never touched, so they take no memory.
    far = torch.empty(2**32 + 64, dtype=torch.bfloat16).as_strided((3, 64), (2**31, 1))
    near = randn(3, 64).bfloat16()
    far.copy_(near)
    for run in (
        lambda x: ops.linear(x, x),
        lambda x: ops.rms_norm(x),
        lambda x: ops.rotary(x, x, x),
        lambda x: ops.attention(x, x, x, scale=0.01),
        lambda x: ops.attention(x[:, None].expand(3, 20, 64), x, x, scale=0.01),
    ):
        assert torch.equal(run(far), run(near))


def test_a_large_result_on_huge_pages(monkeypatch):
    monkeypatch.undo()
    x, weight = randn(operands.LARGE // 4096, 2), randn(1024, 2)
    got = ops.linear(x, weight)
    torch.testing.assert_close(got, x @ weight.T)
    assert got.is_contiguous() and got.untyped_storage().resizable()


FORK = """
import os, signal, torch, rewrite
torch.set_num_threads(2)
x, weight = torch.randn(8, 128), torch.randn(128, 128)
torch.ones(1 << 20).exp()  # so far only PyTorch has used the threads
if not os.fork():
    signal.alarm(30)
    os._exit(not torch.allclose(torch.ops.rewrite.linear(x, weight), x @ weight.T, atol=1e-4))
assert os.wait()[1] == 0
want = torch.ops.rewrite.linear(x, weight).tolist()
if not os.fork():
    signal.alarm(30)
    os._exit(torch.ops.rewrite.linear(x, weight).tolist() != want)
print(os.wait()[1])
"""


def test_a_forked_child_does_not_wait_for_its_parent_s_threads():
    assert python("-c", FORK).strip() == "0"


@pytest.mark.parametrize("width", [7, 768, 1000])
def test_a_row_of_equal_elements_is_normalised_to_zeros(width):
    x = (randn(256, 1) * 100).expand(256, width).contiguous()
    assert not ops.layer_norm(x, eps=1e-12).any()


def test_the_unwritten_tail_of_a_cache_is_not_read_by_causal_sdpa():
    for queries in (1, 40):
        q, k, v = (randn(1, 2, length, 16) for length in (queries, 2048, 2048))
        k[..., 1024:, :] = v[..., 1024:, :] = torch.nan
        want = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        torch.testing.assert_close(ops.attention(q, k, v, scale=0.25, causal=True, sdpa=True), want)


@pytest.mark.parametrize("offset", [0, 1])
def test_a_tensor_whose_storage_was_freed_is_refused(offset):
    x = randn(4, 8)[offset:]
    ops.rms_norm(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no memory"):
        ops.rms_norm(x)


def test_a_weight_that_is_reshaped_in_secret_is_not_read_as_it_was_packed():
    weight = randn(64, 16)
    ops.linear(randn(3, 16), weight, frozen=True)
    weight.data, x = weight.data.view(4, 256), randn(3, 256)
    torch.testing.assert_close(ops.linear(x, weight, frozen=True), x @ weight.T)


def test_the_guard_pages_do_catch_a_stray_read():
    script = (
        "import torch; from tests.kernels.native.guards import guarded; import ctypes;"
        "x = guarded(torch.ones(5)); ctypes.string_at(x.data_ptr(), 20); print('in', flush=True);"
        "ctypes.string_at(x.data_ptr(), 21)"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "in\n" and -done.returncode in (signal.SIGSEGV, signal.SIGBUS)


FLOAT, BRAIN, HALF = torch.float32, torch.bfloat16, torch.float16
PACKED = product.Options(Activation("gelu", 0.01))
BY_ROWS, LAYER = PACKED._replace(weight="by rows"), "x weight bias residual out"
FUSED = {
    "AVX-512": r"vfmadd\d+ps.*%zmm",
    "AVX2": r"vfmadd\d+ps.*%ymm",
    "NEON": r"fmla\s+v\d+\.4s",
}


@pytest.mark.long
@pytest.mark.parametrize("kind", targets.TARGETS, ids=str)
def test_every_kernel_builds_for_each_kind_of_processor(kind):
    heads, room = (*typed("q k v out", BRAIN), ("bias", FLOAT), ("keep", torch.bool)), 64
    for write, *form in (
        (linear.write, typed(LAYER, HALF), BY_ROWS),
        (direct.write, typed(LAYER), PACKED),
        (tiled.write, heads, scores.Options(room)),
    ):
        # The register tile's loop has all its multiply-adds, and keeps nothing on the stack.
        blocks = re.split(r"\n\.LBB|\n\s+(?:j[a-z]+|b\.[a-z]+)\s", assembly(write, kind, *form))
        tile = max(
            blocks, key=lambda block: len(re.findall(FUSED[kind.name], block)) * is_tile(block)
        )
        assert len(re.findall(FUSED[kind.name], tile)) == 4 * 6 * kind.vectors
        assert not re.search(r"mm\d+, -?\d*\(%rsp|st[rp]\s+q.*\[sp", tile)
    for write, *form in (
        (decoding.write_spans, heads, scores.Options(room)),
        (decoding.write_merge, heads, scores.Options(room)),
        (depthwise.write, typed(LAYER), PACKED.activation, 3, 1, 1),
        (few_rows.write, typed(LAYER), PACKED),
        (few_rows.write, typed(LAYER, BRAIN), BY_ROWS),
        (pooling.write, typed("x out")),
        (table.write, ()),
        (norms.write, typed("x residual out total", HALF) + typed("weight bias"), True),
        (rotary.write, typed("x cos sin out", BRAIN), True, True),
    ):
        text = assembly(write, kind, *form)
        assert ("zmm" in text) == (kind is targets.AVX512 and write is not table.write)
        # Nothing is left to a library: the only calls are the two into OpenMP.
        assert set(re.findall(r"\b(__\w+|mem(?:set|cpy)|fmaf|sqrtf)\b", text)) == set()


def typed(names, dtype=FLOAT):
    return tuple((name, dtype) for name in names.split())


def assembly(write, target, dtypes, *options):
    _, compiler, module = machine._optimized(write, target, dtypes, *options)
    return str(compiler.emit_assembly(module))


def is_tile(block):
    return not re.search(r"vmulps|fmul", block)


WITHOUT = """
import sys, warnings, torch
sys.modules["llvmlite"] = None
import rewrite
model = torch.nn.Sequential(torch.nn.Linear(8, 5), torch.nn.GELU()).requires_grad_(False)
result = rewrite.optimize(model, (torch.randn(3, 8),), freeze=True)
warnings.simplefilter("error")
x, weight = torch.randn(3, 8), torch.randn(5, 8)
with rewrite.record_kernels() as calls:
    torch.testing.assert_close(torch.ops.rewrite.linear(x, weight), x @ weight.T)
    torch.testing.assert_close(result.module(x), model(x))
for call in calls:
    print(call.backend, call.detail)
"""


def test_without_llvmlite_the_library_runs_and_the_record_says_why():
    assert python("-c", WITHOUT) == "library llvmlite is not installed\n" * 2


@pytest.mark.parametrize("missing", ["vectors", "threads"])
def test_on_an_unsupported_machine_the_library_runs_and_the_record_says_why(missing, monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", "auto")
    if missing == "vectors":
        monkeypatch.setattr(targets, "host", targets.host.__wrapped__)
        monkeypatch.setattr(targets, "_host_features", lambda: "+sse2,-avx2")
        monkeypatch.setattr(targets.llvm, "get_process_triple", lambda: "x86_64-linux-gnu")
    else:
        monkeypatch.setattr(threads, "runtime", threads.runtime.__wrapped__)
        monkeypatch.setattr(threads, "_library", object)
    with rewrite.record_kernels() as calls:
        torch.testing.assert_close(ops.rms_norm(torch.ones(4)), torch.ones(4))
    assert calls[0].backend == "library"
    assert {"vectors": "none of AVX-512", "threads": "OpenMP"}[missing] in calls[0].detail


def test_a_failed_build_gives_one_warning_and_the_library(monkeypatch):
    def refuse(*args):
        raise OSError("no executable memory")

    monkeypatch.setenv("REWRITE_KERNELS", "auto")
    monkeypatch.setattr(tuner, "TUNER", tuner.Tuner())
    monkeypatch.setattr(machine, "compiled", refuse)
    with pytest.warns(KernelWarning) as caught, rewrite.record_kernels() as calls:
        for width in (4, 5):
            torch.testing.assert_close(ops.rms_norm(torch.ones(width)), torch.ones(width))
    assert len(caught) == 1 and all("no executable memory" in call.detail for call in calls)


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """The seconds that the tuner will measure: the library's, then ours, round by round."""
    seconds = []
    monkeypatch.setenv("REWRITE_KERNELS", "auto")
    monkeypatch.setenv("REWRITE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuner, "TUNER", tuner.Tuner(lambda call, device: seconds.pop(0)))
    yield seconds
    assert not seconds


@pytest.mark.parametrize(
    ("seconds", "backend"),
    [
        ([2, 1], "native"),
        ([1, 1.1], "native"),
        ([1, 2, 1, 1], "native"),
        ([1, 2, 1, 2, 1, 2], "library"),
    ],
)
def test_the_library_is_taken_where_it_is_clearly_and_always_faster(timings, seconds, backend):
    timings += seconds
    weight = randn(512, 512) / 20
    with rewrite.record_kernels() as calls:
        for rows in (300, 1, 200):
            x = randn(rows, 512)
            torch.testing.assert_close(ops.linear(x, weight, frozen=True), x @ weight.T)
    assert [call.backend for call in calls] == [backend, "native", backend]
    assert len(packing._entries) == 1


def test_some_rows_are_timed_if_a_large_weight_would_have_to_be_transposed(timings):
    timings += [1, 2] * 3
    with rewrite.record_kernels() as calls:
        for rows, width in ((1, 512), (32, 512), (40, 512), (50, 512), (40, 64)):
            x, weight = randn(rows, width), randn(width, width) / 20
            torch.testing.assert_close(ops.linear(x, weight), x @ weight.T)
    assert [call.backend == "native" for call in calls] == [True, True, False, False, True]


@pytest.mark.parametrize("name", ["linear", "attention"])
def test_half_precision_is_timed_only_against_a_processor_s_own_dot(timings, name, monkeypatch):
    x = randn(2, 512, 128).bfloat16() / 4
    args = (x, x[0]) if name == "linear" else (x, x, x)
    for features, seconds, backend in (
        ((), [], "native"),
        (("avx2", "neon"), [1, 2] * 3, "library"),
    ):
        monkeypatch.setitem(cpu._DOTS, torch.bfloat16, features)
        timings += seconds
        selector.forget()
        with rewrite.record_kernels() as calls:
            getattr(ops, name)(*args)
        assert calls[0].backend == backend


def test_integers_are_timed_only_against_a_matrix_unit(timings, monkeypatch):
    x, stored = randn(2, 256, 256), oracle.quantized(512, 256, 1, "int8", FLOAT, None)
    monkeypatch.setattr(cpu, "multiplies_integers", lambda call: True)
    for features, seconds, backend in (
        ((), [], "native"),
        (("avx2", "neon"), [1, 2] * 3, "library"),
    ):
        monkeypatch.setitem(cpu._DOTS, torch.int8, features)
        timings += seconds
        selector.forget()
        with rewrite.record_kernels() as calls:
            ops.quantized_linear(x, *stored, quantize="given", x_scales=torch.tensor(0.03))
        assert calls[0].backend == backend


@pytest.mark.parametrize(
    ("kind", "features", "dtype", "instruction"),
    [
        (targets.AVX512, "+avx512bf16", torch.bfloat16, "vdpbf16ps"),
        (targets.AVX512, "+avx512vnni", torch.int8, "vpdpbusd"),
        (targets.AVX2, "+avxvnni", torch.int8, "vpdpbusd"),
        (targets.AVX2, "+avx2", torch.int8, "vpmaddwd"),
        (targets.NEON, "+bf16", torch.bfloat16, "bfdot"),
        (targets.NEON, "+dotprod", torch.int8, "sdot"),
    ],
    ids=str,
)
def test_each_dot_instruction_is_used(kind, features, dtype, instruction):
    def write(k, dot):
        (left, panel), (depth,) = k.tensors("left panel"), k.integers("depth")
        sums = fixed_tile(k, 6, depth, lambda r, i: left.scalar(6 * i + r), panel, dot=dot)
        for r, c, total in sums:
            left.store(r * k.width + c, total)

    target = having(kind, "dots", f",{features}", pairs=True)
    code = assembly(write, target, typed("left panel"), dots.for_dtype(target, dtype))
    assert code.count(instruction) >= 6 * kind.vectors


def test_a_convolution_that_the_library_has_packed_gets_no_second_copy(timings):
    timings += [1, 2] * 3
    weight = randn(64, 64, 3, 3) / 24
    with rewrite.record_kernels() as calls:
        for size in (32, 4):
            x = randn(1, 64, size, size)
            want = torch.conv2d(x, weight, None, *SAME)
            torch.testing.assert_close(ops.conv(x, weight, None, *SAME, 1), want)
    assert [call.backend for call in calls] == ["library", "native"] and len(packing._entries) == 1
