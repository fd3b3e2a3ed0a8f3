"""A segment gives, to the bit, what the same steps give through PyTorch's dispatcher."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, randn
from torch.export import Dim
from torch.testing import assert_close

import rewrite
from rewrite.replacements.selection import selector, tuner
from rewrite.runtime import memory, segment, signatures
from rewrite.weights import packing
from tests.acceptance.cases import Net

ops = torch.ops.rewrite
EXACT = dict(rtol=0, atol=0, equal_nan=True, check_stride=True)


@pytest.fixture(autouse=True)
def native(monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", "native")
    with torch.no_grad():
        yield


def paths(module, *args):
    """What has made the fused calls. `forward` makes them through the dispatcher."""
    with rewrite.record_kernels() as calls:
        got = module(*args)
    assert_close(got, module.forward(*args), **EXACT)
    return {call.path for call in calls}


@pytest.fixture
def counted(monkeypatch):
    def count(owner, name):
        calls, function = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append(args[0]) or function(*args))
        return calls

    return count


def block(m, x):
    q, k, v = (f(x).unflatten(-1, (2, 8)).transpose(1, 2) for f in (m.q, m.k, m.v))
    y = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    return m.ln(m.out(F.dropout(y, 0.1, False)) + x), k


def network(program=block):
    layers = {name: nn.Linear(16, 16) for name in ("q", "k", "v", "out")}
    return Net(program, **layers, ln=nn.LayerNorm(16))


def optimized(model, *args, **options):
    return rewrite.optimize(model, args, **{"freeze": True, **options}).module


@pytest.mark.parametrize("freeze", [False, True])
def test_any_size_runs_in_segments_and_each_call_has_its_own_results(freeze):
    model, sizes = network(), {"args": ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)}
    module = optimized(model, randn(2, 5, 16), dynamic_shapes=sizes, freeze=freeze)
    # Some of these make layouts equal that are not so in general.
    shapes = [(2, 2), (2, 8), (8, 2), (1, 1), (3, 40), (2, 16), (1, 7), (2, 2)]
    inputs = [randn(*shape, 16) for shape in shapes]
    for x, got in zip(inputs, [module(x) for x in inputs], strict=True):
        assert_close(got, model(x))
        assert paths(module, x) == {"segment"}


def test_the_path_of_the_calling_script_makes_no_difference():
    x, names = randn(2, 5, 16), dict(rewrite=rewrite, model=network())
    call = compile("rewrite.optimize(model, (x,)).module", "torchao_demo.py", "eval")
    assert paths(eval(call, {**names, "x": x}), x) == {"segment"}


def test_other_strides_offsets_and_modes():
    model = network()
    module = optimized(model, randn(2, 5, 16))
    others = randn(2, 5, 32)[..., 7:23], randn(16, 5, 2).permute(2, 1, 0), randn(3, 5, 16)[1:]
    for x in others:
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert paths(module, x) == {"segment"}
                got = module(x)
            assert_close(got, model(x))
            assert got[0].is_inference() == (mode is torch.inference_mode)


def test_arguments_that_were_one_tensor_need_not_be():
    model = network(lambda m, x, y: m.out(m.q(x).relu()) + y)
    x, y = randn(5, 16), randn(5, 16)
    module = optimized(model, x, y)
    for args in [(x, x), (x, y), (y, y[:]), (y, y), (y, x.T.contiguous().T)]:
        assert_close(module(*args), model(*args))
        assert paths(module, *args) == {"segment"}


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight[3, 3].add_(1),
        lambda layer: layer.weight.data[7, 2].mul_(2),
        lambda layer: layer.bias.data[5].add_(1),
        lambda layer: setattr(layer, "weight", nn.Parameter(randn(16, 16))),
        lambda layer: packing.clear(),
        lambda layer: selector.forget(),
    ],
)
def test_a_segment_follows_its_weights(change):
    model, x = network(), randn(2, 5, 16)
    module = optimized(model, x)
    for layer in (model.out, model.k):
        module(x)
        change(layer)
        assert_close(module(x), model(x))
        assert paths(module, x) == {"segment"}


def test_a_view_of_the_whole_result_stays_another_tensor():
    def program(m, x):
        y = m.out(m.q(x).relu()).relu()
        view = y.view(-1, 16)
        return m.k(view), view.t_() + 1, y + 2

    model, x = network(program), randn(16, 16)
    assert_close(optimized(model, x)(x), model(x))


def test_a_segment_keeps_no_tensor_alive():
    model, x = network(), randn(2, 5, 16)
    module = optimized(model, x)
    held = [weakref.ref(t.untyped_storage()) for t in (x, *module(x))]
    del x
    gc.collect()
    assert [ref() for ref in held[1:]] == [None] * 2
    held.append(weakref.ref(model.out.weight.untyped_storage()))
    del model, module
    gc.collect()
    assert [ref() for ref in held] == [None] * 4


def laid_out(*shape, dtype):
    """Special values too, and axes in another order."""
    x = randn(shape[::-1]).permute(*reversed(range(len(shape)))).to(dtype)
    x[0, 0, 0, :4] = torch.tensor([torch.nan, -0.0, torch.inf, 1e-40])
    return x


SMALL = {
    "arithmetic": lambda y, z: (y * z - z) / -(y + z[:1, :, :1]).relu(),
    "a number": lambda y, z: y * 0.3,
    "cat": lambda y, z: torch.cat([y, z, z[:, :, 2:]], 2),
    "cat of columns": lambda y, z: torch.cat([y[..., :1], z], -1)[..., 1:],
    "copies": lambda y, z: y.transpose(1, 2).reshape(-1, 16)[3:].expand(2, -1, -1).contiguous(),
    "casts": lambda y, z: y.half().float().to(z.dtype),
    "pooling": lambda y, z: F.max_pool2d(y.movedim(-1, 1), 3, 2, 1, ceil_mode=True).movedim(1, -1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SMALL)
def test_small_steps_stay_in_the_segment(name, dtype, counted):
    def program(x, z):
        y = SMALL[name](ops.rms_norm(x), z)
        return ops.rms_norm(y), y

    args = laid_out(2, 5, 7, 16, dtype=dtype), laid_out(2, 5, 7, 16, dtype=dtype)
    module = optimized(program, *args, rules=rewrite.parse(""), freeze=False)
    launched = counted(segment.Segment, "_launch")
    assert paths(module, *args) == {"segment"} and len(launched) == 1
    got, want = module(*args)[1], program(*args)[1]
    assert torch.equal(got.nan_to_num().signbit(), want.nan_to_num().signbit())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_embedding_stays_in_the_segment_and_refuses_a_bad_index(dtype, counted):
    def program(x, table, at):
        return ops.rms_norm(ops.rms_norm(x) + F.embedding(at, table))

    x, table, at = randn(2, 3, 16), randn(16, 9).T, torch.tensor([[8, 0], [1, 1], [4, 2]]).T
    module = optimized(program, x, table, at.to(dtype), rules=rewrite.parse(""), freeze=False)
    launched = counted(segment.Segment, "_launch")
    assert paths(module, x, table, at.to(dtype)) == {"segment"} and len(launched) == 1
    for bad in (at + 1, at - 1):
        with pytest.raises(IndexError, match="out of range"):
            module(x, table, bad.to(dtype))


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 32)
        self.register_buffer("keys", torch.zeros(1, 2, 12, 8))

    def forward(self, x, at, mask):
        q, k = self.project(x).view(1, -1, 2, 2, 8).permute(2, 0, 3, 1, 4)
        if isinstance(at, int):
            self.keys[:, :, at : at + 2] = k
        else:
            self.keys.index_copy_(2, at, k)
        return F.scaled_dot_product_attention(q, self.keys, self.keys, mask)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("by_index", [False, True])
def test_a_cache_is_written_in_place_and_in_the_segment(by_index, freeze, counted):
    plain, mask = Cached(), randn(1, 1, 2, 12)
    fast = rewrite.accelerate(copy.deepcopy(plain), freeze=freeze)
    rewrite.compile_reports(clear=True)
    for at in (3, 5, 9):
        args = randn(1, 2, 16), torch.tensor([at, 5]) if by_index else at, mask
        snapshot, before = fast.keys._lazy_clone(), fast.keys.clone()
        version, launched = fast.keys._version, counted(segment.Segment, "_launch")
        assert_close((fast(*args), fast.keys), (plain(*args), plain.keys))
        assert fast.keys._version > version and torch.equal(snapshot, before)
    assert len(launched) == 1
    (program,) = rewrite.compile_reports()[-1].programs
    assert "scatter" not in str(program) and "copy_" in str(program)
    with pytest.raises(IndexError if by_index else RuntimeError):
        fast(args[0], torch.tensor([2, 12]) if by_index else 20, mask)


@pytest.mark.parametrize(
    "program",
    [
        lambda m, x: m.out(m.q(x).mT),
        lambda m, x: m.out(m.q(x).sin() + m.k(x).sum(0)),
        lambda m, x: ops.linear(x, m.q(x), frozen=True),
        lambda m, x: ops.rms_norm(m.q(x)[:0], m.k.bias),
        lambda m, x: m.out(m.q(x).double().add(1, alpha=3).float()),
        lambda m, x: m.out(m.q(x).view(torch.int32).view(torch.float32)),
    ],
    ids=["a copy", "PyTorch's own", "a computed weight", "no kernel", "float64", "bits"],
)
def test_what_no_launch_does_is_not_left_out(program):
    model = network(program)
    module = optimized(model, randn(16, 16))
    for x in randn(3, 16, 16):
        assert_close(module(x), model(x))
        assert "dispatcher" not in paths(module, x)


@pytest.mark.parametrize("mode", ["library", "auto"])
def test_the_library_runs_between_segments(mode, monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", mode)
    choose = tuner.TUNER.choose

    def library_wins(operator, kernel, call):
        is_timed = kernel.trial(call) is not None
        return tuner.Choice(None, "faster") if is_timed else choose(operator, kernel, call)

    monkeypatch.setattr(tuner.TUNER, "choose", library_wins)
    model = nn.Sequential(nn.Linear(4, 512), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 4))
    module = optimized(model, randn(128, 4), dynamic_shapes=({0: Dim.DYNAMIC},))
    for rows in (128, 3, 200, 5):
        assert_close(module(x := randn(rows, 4)), model(x))
        want = {"step"} if mode == "library" else {"segment", "step"} if rows > 64 else {"segment"}
        assert paths(module, x) == want


def test_a_gradient_and_a_freed_storage_go_through_the_dispatcher():
    model, x = network(lambda m, x: m.out(m.q(x).relu()).relu()), randn(5, 16)
    module = optimized(model, x, freeze=False)
    assert paths(module, x) == {"segment"}
    with torch.enable_grad():
        assert_close(*(torch.autograd.grad(f(x).sum(), model.q.weight) for f in (module, model)))
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage freed"):
        module(x)


@pytest.mark.parametrize("way", ["optimize", "accelerate"])
def test_eight_threads_share_one_model(way):
    model, inputs = network(), [randn(2, 3 + at % 11, 16) for at in range(96)]
    if way == "optimize":
        fast = optimized(model, inputs[0], dynamic_shapes={"args": ({1: Dim.DYNAMIC},)})
    else:
        fast = rewrite.accelerate(copy.deepcopy(model), freeze=True)
    with ThreadPoolExecutor(8) as pool, rewrite.record_kernels() as calls:
        found = list(pool.map(torch.no_grad()(fast.__call__), inputs))
    assert_close(found, [model(x) for x in inputs])
    assert {call.path for call in calls} == {"segment"}


@given(st.lists(st.tuples(*(st.integers(0, most) for most in (6, 3, 500))), min_size=1))
def test_buffers_that_are_in_use_together_never_share_a_region(wanted):
    buffers = [memory.Lifetime(at, at + more, size) for at, more, size in wanted]
    regions, most = memory.regions(buffers), 0
    for now in range(10):
        used = [r for r, b in zip(regions, buffers, strict=True) if b.first <= now <= b.last]
        assert len(used) == len(set(used))
        most = max(most, len(used))
    assert len(set(regions)) == most


def step(m, x, past):
    """Six layers of a decoding step. The last key also reaches the result by itself."""
    caches = []
    for _ in range(6):
        q, k = (f(m.ln(x)).unflatten(-1, (2, 8)).transpose(1, 2) for f in (m.q, m.k))
        caches.append(keys := torch.cat([past, k], 2))
        y = F.scaled_dot_product_attention(q, keys, keys).transpose(1, 2).flatten(2)
        x = m.out(y) + x
    return ops.rms_norm(keys[:, :, -1]), x, k, *caches


def decoder(batch):
    model, shapes = network(step), ((None, {2: Dim.DYNAMIC}),)
    return model, optimized(
        model, randn(batch, 1, 16), randn(batch, 2, 5, 8), dynamic_shapes=shapes
    )


@pytest.mark.parametrize("batch", [1, 3])
def test_a_longer_cache_declares_only_one_layer_s_steps_on_it_again(batch, counted):
    model, module = decoder(batch)
    module(randn(batch, 1, 16), randn(batch, 2, 20, 8))
    launched, declared = counted(segment.Segment, "_launch"), counted(signatures, "declare")
    calls = [(randn(batch, 1, 16), randn(batch, 2, length, 8)) for length in (9, 7, 300, 9)]
    assert_close([module(*call) for call in calls], [model(*call) for call in calls])
    assert len(launched) == 4 and len(set(launched)) == 1
    names = [step.target.__name__.partition(".")[0] for step in declared]
    assert names == ["cat", "attention", "select", "rms_norm"] * 3


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("way", ["optimize", "accelerate"])
def test_a_call_leaves_no_tensor_to_the_garbage_collector(way, freeze):
    model, x = network(), randn(2, 5, 16)
    if way == "optimize":
        module = optimized(model, x, freeze=freeze)
    else:
        module = rewrite.accelerate(model, freeze=freeze)
    module(x), module(x)
    gc.disable()
    try:
        x = x.clone()
        tensors = [weakref.ref(t) for t in (x, *module(x))]
        del x
        assert [tensor() for tensor in tensors] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.long
def test_thousands_of_shapes_leave_memory_flat():
    (_, module), sizes = decoder(1), []
    for length in range(8000, 0, -1):
        module(randn(1, 1, 16), randn(1, 2, 1 + length, 8))
        if length in (2000, 1):
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss)
    assert sizes[1] - sizes[0] < 8 << 20


def test_a_program_prints_and_pickles():
    model, x = network(), randn(2, 5, 16)
    result = rewrite.optimize(model, (x,), dynamic_shapes={"args": ({1: Dim("n")},)}, freeze=True)
    (program,) = result.report.programs
    lines = str(program).splitlines()
    assert lines[1] == "    segment:" and repr(program) in str(result.report)
    assert any("float32[2, s" in line and "rewrite.layer_norm(v" in line for line in lines)
    again = pickle.loads(pickle.dumps(program))
    assert str(again) == str(program)
    inputs = result.program._graph_module_flat_inputs((x,), {})
    assert_close(again(*inputs), list(model(x)))


@pytest.mark.parametrize("freeze", [False, True])
def test_a_module_pickles_as_it_is_now(freeze):
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 4), nn.GELU()).eval()
    module = optimized(model, x := randn(3, 16), freeze=freeze, dynamic_shapes=({0: Dim("n")},))
    model[0].weight = nn.Parameter(randn(16, 16))
    assert_close(copy.deepcopy(module)(x), model(x))
    model[1].weight.mul_(2)
    original = module
    for _ in range(2):
        module = copy.deepcopy(pickle.loads(pickle.dumps(module)))
        assert_close(module(x[:2]), model(x[:2]))
        assert paths(module, x) == {"segment"} and not module.training
        with pytest.raises(ValueError, match="was traced as"):
            module(x.double())
    model[3].approximate = "tanh"
    with pytest.raises(RuntimeError, match=r"has changed.*cannot be pickled"):
        pickle.dumps(original)
