import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import rewrite

SELECTIONS = {
    "first": lambda h, at: h[:, 0],
    "last": lambda h, at: h[:, -1],
    "slice": lambda h, at: h[:, -1:],
    "index": lambda h, at: h[torch.arange(h.shape[0]), at - 5],
    "gather": lambda h, at: h.gather(1, at[:, None, None].expand(-1, 1, 16)),
    "index_select": lambda h, at: h.index_select(1, at[:1]),
}


class Layer(nn.Module):
    def __init__(self, select, is_causal=False):
        super().__init__()
        self.q, self.k, self.v, self.out, self.up, self.head = (nn.Linear(16, 16) for _ in range(6))
        self.norm, self.select, self.is_causal = nn.LayerNorm(16), select, is_causal

    def forward(self, x, at):
        y = self.norm(x)
        q, k, v = (f(y).unflatten(2, (2, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return self.head(self.select(x + F.gelu(self.up(self.norm(x))), at))


def rows(done, *names):
    """Of the result of each such call."""
    nodes = [n for n in done.program.graph.nodes if getattr(n.target, "_opname", "") in names]
    return [node.meta["val"].shape[-2] for node in nodes]


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("name", SELECTIONS)
def test_only_keys_and_values_are_computed_for_every_token(name, is_dynamic):
    model, given = Layer(SELECTIONS[name]).eval(), (torch.randn(3, 12, 16), torch.tensor([2, 9, 4]))
    batch, length = torch.export.Dim("batch"), torch.export.Dim.AUTO
    done = rewrite.optimize(
        model, given, dynamic_shapes=({0: batch, 1: length}, {0: batch}) if is_dynamic else None
    )
    assert not any(vars(x) for x in given), "export's marks stay on the caller's tensors"
    assert rows(done, "attention") == [1] and [str(n) for n in rows(done, "linear")].count("1") >= 3
    for x, at in [given, *[(torch.randn(2, 7, 16), torch.tensor([6, 0]))] * is_dynamic]:
        got, want = done.module(x, at), model(x, at)
        assert_close(got, want)
        assert_close(*(torch.autograd.grad(y.sum(), model.parameters()) for y in (got, want)))


@pytest.mark.parametrize("name,queries", [("last", 1), ("first", 12), ("index", 12)])
def test_a_causal_flag_lets_only_the_last_query_stand_alone(name, queries):
    model, given = Layer(SELECTIONS[name], True), (torch.randn(3, 12, 16), torch.tensor([2, 9, 4]))
    done = rewrite.optimize(model.eval(), given, freeze=True)
    assert rows(done, "attention") == [queries]
    assert_close(done.module(*given), model(*given))


@pytest.mark.parametrize("name", ["index", "gather", "index_select"])
def test_an_index_out_of_range_still_raises(name):
    x, model = torch.randn(3, 12, 16), Layer(SELECTIONS[name]).eval()
    done = rewrite.optimize(model, (x, torch.tensor([2, 9, 4])), freeze=True)
    assert done.report.counts["select_first"]
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        done.module(x, torch.tensor([40, 9, 4]))


def test_a_selection_moves_through_more_layers_than_a_rule_may_repeat_itself():
    model = nn.Sequential(*(f for _ in range(120) for f in (nn.Linear(4, 4), nn.Tanh()))).eval()
    x = torch.randn(2, 6, 4)
    done = rewrite.optimize(lambda x: model(x)[:, 0] * 2, (x,))
    assert set(rows(done, "linear")) == {1}
    assert_close(done.module(x), model(x)[:, 0] * 2)


@pytest.mark.parametrize(
    "mix", [lambda h: h.softmax(1), lambda h: h.cumsum(1), lambda h: h.flip(1)]
)
def test_it_stops_at_a_call_that_mixes_the_rows(mix):
    x = torch.randn(2, 6, 4)
    done = rewrite.optimize(lambda x: mix(x.sin())[:, 0] * 2, (x,))
    assert not done.report.applied
