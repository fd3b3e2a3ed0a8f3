"""With the hint `live`, each live row is what it is without, and a dead one is finite."""

import pytest
import torch

import rewrite.replacements  # noqa: F401  (registers the operators)

ops, randn = torch.ops.rewrite, torch.randn
CALLS = {
    "linear": lambda: (randn(2, 200, 40), randn(24, 40), randn(24), "gelu"),
    "quantized_linear": lambda: (
        randn(2, 200, 64),
        (randn(24, 64) * 9).to(torch.int8),
        randn(24, 1),
    ),
    "layer_norm": lambda: (randn(2, 200, 40), randn(40)),
    "attention": lambda: (randn(2, 200, 16), randn(2, 30, 16), randn(2, 30, 16)),
}


@pytest.mark.parametrize("name", CALLS)
def test_dead_rows_are_skipped(memory, monkeypatch, name):
    monkeypatch.setenv("REWRITE_KERNELS", "triton")
    live = (torch.arange(200) < torch.tensor([[70], [0]]))[..., None]
    op, args = getattr(ops, name), CALLS[name]()
    got, want = op(*args, live=live), op(*args)
    assert torch.equal(got.where(live, 0), want.where(live, 0)) and got.isfinite().all()
    assert not torch.isclose(got[1, -1], want[1, -1]).all()
