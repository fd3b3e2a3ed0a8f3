"""`accelerate` loses only the part of a model that cannot be traced."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.nn.utils import rnn
from torch.testing import assert_close

import rewrite
from rewrite.frontends.compile import inference
from tests.frontends.support import gradients, total


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 8)
        self.lstm, self.gru, self.rnn = (
            nn.LSTM(8, 8),
            nn.GRU(8, 4, 2, bidirectional=True),
            nn.RNN(8, 8),
        )
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        return self.last(x).relu()


def model_of(forward):
    return type("Model", (Layers,), {"forward": forward})().eval()


def served(plain, fused, graphs=None):
    """After one call, other values and sizes run this many fused calls, and need no new graph."""
    fast = rewrite.accelerate(copy.deepcopy(plain), freeze=True)
    for length in (5, 6, 7, 9):
        with torch.no_grad(), rewrite.tracing("all" if length == 5 else "none"):
            with rewrite.record_kernels() as kernels:
                got = fast(x := randn(4, length, 8))
            assert_close(got, plain(x), atol=1e-4, rtol=1e-4)
        assert length == 5 or len(kernels) == fused
    assert graphs in (None, len(rewrite.compile_reports()))


def an_lstm(self, x):
    return self.last(self.lstm(self.first(x).relu())[0]).relu()


def a_gru_and_its_state(self, x):
    self.gru.flatten_parameters()
    y, state = self.gru(self.first(x).relu(), x.new_ones(4, x.shape[1], self.gru.hidden_size))
    return self.last(y).relu() + state.sum()


def packed_sequences(self, x):
    lengths = torch.arange(x.shape[1]) % 4 + 1
    packed = rnn.pack_padded_sequence(self.first(x).relu(), lengths, enforce_sorted=False)
    return self.last(rnn.pad_packed_sequence(self.rnn(packed)[0])[0]).relu()


def a_loop_over_recurrent_layers(self, x):
    x = self.first(x).relu()
    for layer in (self.lstm, self.rnn):
        x = layer(x)[0]
    return self.last(x).relu()


def an_item(self, x):
    x = self.first(x).relu()
    return self.last(x / x.max().item()).relu()


def a_list_of_floats(self, x):
    x = self.first(x).relu()
    scale, shift = torch.stack([x.max(), x.mean()]).tolist()
    return self.last(x * scale - shift).relu()


def a_loop_with_several_exits(self, x):
    x = self.first(x).relu()
    for turn in range(4):
        if x.sum() < 0:
            return x
        if x.sum() > 0 and turn == 2:
            found = 2 * x
            break
    else:
        return -x
    return self.last(found).relu() + turn


def a_loop_longer_than_the_stack(self, x):
    x, count = self.first(x).relu(), torch.zeros(())
    while count < 1200:
        count = count + 1
    return self.last(x).relu() + count


def a_loop_first(self, x):
    while x.norm() > 1:
        x = x / 2
    return self.last(self.first(x).relu()).relu()


def two_loops_and_a_closure(self, x):
    scale = 1

    def scaled(y):
        return y * scale

    for _ in range(2):
        if x.abs().sum() > 0:
            scale += 1
    x = self.first(scaled(x)).relu()
    for row in x:
        if row.sum() >= 0:
            scale += 1
    return self.last(scaled(x)).relu()


def a_try(self, x):
    x = self.first(x).relu()
    try:
        shift = {}[x.argmax().item()]
    except KeyError:
        shift = 1
    return self.last(x + shift).relu()


def a_try_first(self, x):
    try:
        shift = {}[x.argmax().item()]
    except KeyError:
        shift = 1
    return self.last(self.first(x + shift).relu()).relu()


def experts_that_may_be_skipped(self, x):
    x = self.first(x).relu().flatten(0, 1)
    summed = torch.zeros_like(x)
    for at, expert in enumerate(self.experts):
        (rows,) = torch.where(x.argmax(-1) == at)
        if len(rows):
            summed.index_add_(0, rows, expert(x[rows]))
    return self.last(summed).relu()


def a_squeezed_size_from_data(self, x):
    x, ranks = self.first(x).relu(), 0
    for most in (x.max(), x.mean()):
        ranks += (x.flatten() >= most).nonzero().squeeze().dim()
    return self.last(x).relu() + ranks


def a_broadcast_size_from_data(self, x):
    x = self.first(x).relu()
    for _ in range(2):
        x = x + (x[x == x.max()] + x[x > x.mean()]).mean()
    return self.last(x).relu()


AROUND = [
    *(an_lstm, a_gru_and_its_state, packed_sequences, a_loop_over_recurrent_layers, an_item),
    *(a_list_of_floats, a_loop_with_several_exits, a_loop_longer_than_the_stack, a_loop_first),
    *(two_loops_and_a_closure, a_try, experts_that_may_be_skipped, a_squeezed_size_from_data),
    *(a_broadcast_size_from_data, a_try_first),
]


@pytest.mark.parametrize("forward", AROUND)
def test_the_layers_around_a_break_are_rewritten(forward):
    served(model_of(forward), fused=2)


def outcomes(forward, *inputs):
    """For each input the result or the class of the error, accelerated and in eager mode."""

    def outcome(model, x):
        try:
            return model(x)
        except (IndexError, ZeroDivisionError) as error:
            return {type(error): 0}

    plain = model_of(forward)
    with torch.no_grad():
        models = rewrite.accelerate(copy.deepcopy(plain)), plain
        return [[outcome(model, x) for x in inputs] for model in models]


@pytest.mark.parametrize(
    "use",
    [
        lambda rows: rows[0],
        lambda rows: (rows.t().contiguous().add_(1), rows.sum(0))[1],
        lambda rows: (rows.t().reshape(-1).add_(1), rows.sum(0))[1],
    ],
)
def test_a_size_from_data_may_be_0_or_1(use):
    def forward(self, x):
        for least in (0, 1):
            x = x + use(x[x[:, 0] > least + 9])
        return self.last(x).relu()

    rows = (0, 0, 1), (0, 1, 1), (1, 1, 1)  # two, one and none are chosen
    assert_close(*outcomes(forward, *(99 * torch.eye(4, 8)[[*at]] for at in rows)))


def divided(self, x):
    return self.last(x).relu() * (1 / x.relu().sum().item())


def divided_with_care(self, x):
    count = (x > 0).sum().item()
    try:
        share = 7 / count
    except ZeroDivisionError:
        share = 0.0
    return self.last(x).relu() * share


def a_root_with_care(self, x):
    summed = x.sum().item()
    try:
        root = math.sqrt(summed)
    except ValueError:
        root = 0.0
    return self.last(x).relu() * root


@pytest.mark.filterwarnings("ignore:.*does not compile")
@pytest.mark.parametrize("forward", [divided, divided_with_care, a_root_with_care])
def test_arithmetic_on_an_item_raises_where_python_does(forward, monkeypatch):
    monkeypatch.delenv("REWRITE_STRICT")
    assert_close(*outcomes(forward, torch.rand(4, 8), torch.rand(4, 8), -torch.rand(4, 8)))
    graphs = total().counts["linear"]
    assert graphs == 1 or (graphs == 2 and forward is a_root_with_care)  # as in PyTorch 2.11


@pytest.mark.filterwarnings("ignore:.*does not compile")
def test_a_graph_for_the_root_of_zero_does_not_serve_a_negative_number(monkeypatch):
    monkeypatch.delenv("REWRITE_STRICT")
    inputs = torch.rand(4, 8), torch.rand(4, 8), torch.zeros(4, 8), -torch.rand(4, 8)
    with rewrite.tracing("all"):
        assert_close(*outcomes(a_root_with_care, *inputs))


def test_a_function_that_reads_its_variables_by_name_keeps_them():
    def forward(self, x):
        scale, x = 3, self.first(x).relu()
        while x.norm() > 1:
            x = x / 2
        return self.last(x).relu() * locals()["scale"]

    assert_close(*outcomes(forward, randn(4, 8)))


def test_super_works_after_a_loop_and_an_error_keeps_its_line():
    class Halving(Layers):
        def forward(self, x):
            while x.norm() > 1:
                x = x / 2
            if x.shape[0] == 2:
                raise KeyError("its own")
            return super().forward(x)

    served(Halving(), fused=1)
    with pytest.raises(KeyError, match="its own") as raised:
        rewrite.accelerate(Halving())(randn(2, 5, 8))
    assert "its own" in str(raised.traceback[-1].statement)


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_sequence_loses_only_the_layer_that_breaks(has_hook):
    def layers():
        return nn.Linear(8, 8), nn.ReLU()

    inner = nn.Sequential(*layers(), model_of(an_lstm), *layers())
    if has_hook:
        inner.register_forward_hook(lambda module, args, y: y + 1)
    served(nn.Sequential(*layers(), inner, *layers()), fused=4 if has_hook else 6)


def test_layers_in_a_loop_that_breaks_share_a_graph():
    class Exiting(nn.ModuleList):
        def forward(self, x):
            for layer in self:
                if (x := layer(x)).max() > 1e9:
                    break
            return x

    blocks = (nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(3))
    fast = rewrite.accelerate(copy.deepcopy(plain := Exiting(blocks)))
    with torch.no_grad(), rewrite.record_kernels() as kernels:
        fast(x := randn(4, 8))
        kernels.clear()
        assert_close(fast(x), plain(x))
    assert len(kernels) == 3 and len(rewrite.compile_reports()) == 1


def test_a_small_function_in_a_python_loop_gets_no_graph():
    def halved(x):
        return x / 2

    def forward(self, x):
        for _ in range(3):
            if x.norm() > 0:
                x = halved(x)
        return self.last(x).relu()

    served(model_of(forward), fused=1, graphs=1)


def routed(self, x):
    x = x.flatten(0, 1)
    shares, chosen = self.first(x).softmax(-1).topk(2)
    summed = torch.zeros_like(x)
    for at, expert in enumerate(self.experts):
        rows, slots = torch.where(chosen == at)
        summed.index_add_(0, rows, F.silu(expert(x[rows])) * shares[rows, slots, None])
    return self.last(summed).relu()


def test_a_loop_over_experts_is_one_graph_whichever_get_rows():
    plain = model_of(routed)
    fast = rewrite.accelerate(copy.deepcopy(plain), freeze=True)
    with torch.no_grad():
        for x in (randn(4, 5, 8), randn(2, 3, 8), randn(2, 7, 8), torch.ones(2, 3, 8)):
            assert_close(fast(x), plain(x))
    (report,) = rewrite.compile_reports()
    assert report.applied and report.checked


def test_a_graph_with_sizes_from_data_that_does_not_compile_is_broken_instead(monkeypatch):
    def compiled(module, *args, original=inference.compiled):
        assert not module.graph.find_nodes(op="call_function", target=torch.where)
        return original(module, *args)

    monkeypatch.setattr(inference, "compiled", compiled)
    served(model_of(routed), fused=2)


@pytest.mark.parametrize("forward", [routed, an_lstm, an_item, a_loop_with_several_exits])
def test_gradients_pass_through(forward):
    plain, x = model_of(forward).requires_grad_(), randn(4, 5, 8)
    found = []
    for model in (plain, rewrite.accelerate(copy.deepcopy(plain))):
        found.append(gradients(model, nn.ModuleList([model.first, model.last]), x))
    assert_close(*found)
    assert rewrite.compile_reports()


def test_a_flag_from_a_length_breaks_no_graph():
    def forward(self, x):
        q = self.first(x)[:, None]
        k = torch.cat([q, q], 2)
        return self.last(F.scaled_dot_product_attention(q, k, k, is_causal=x.shape[1] > 3))

    plain = model_of(forward)
    fast = rewrite.accelerate(copy.deepcopy(plain))
    with torch.no_grad():
        for length in (5, 6, 3):
            assert_close(fast(x := randn(4, length, 8)), plain(x))
    assert len(rewrite.compile_reports()) == total().counts["sdpa_call"] == 2


def test_an_accelerated_model_still_goes_to_a_back_end_of_ones_own():
    model, graphs = rewrite.accelerate(Layers()), []
    torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)(randn(4, 8))
    assert len(graphs) == 1 and not rewrite.compile_reports()
