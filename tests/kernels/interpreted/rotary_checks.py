import pytest
import torch

from rewrite.kernels.gpu.rotary import rotary
from rewrite.replacements.selection.records import record_kernels
from tests.kernels import oracle
from tests.kernels.interpreted.inputs import Inputs, far_apart, for_random_inputs


@for_random_inputs(40)
def test_any_call_matches_the_oracle(memory, seed):
    draw = Inputs(seed)
    shape = (draw.size(3), draw.size(3), draw.size(20), 2 * draw.one_of(1, 3, 8, 20, 32, 64))
    x, interleaved = draw.randn(*shape), draw.chance(0.5)
    tables = [draw.randn(*(draw.one_of(size, size, 1) for size in shape)) for _ in range(2)]
    if draw.chance(0.2):
        draw.spoil(x, *tables)
    args = (x, *(table.expand(shape) for table in tables))
    got = memory.run(rotary, *args, interleaved=interleaved, chip=draw.chip)
    oracle.assert_matches(got, oracle.rotary(*args, interleaved=interleaved), x.dtype)


def test_offsets_past_two_to_the_31(memory):
    x = far_apart(torch.randn(1, 1, 600, 16).half(), 0, 0, 2**22, 1)
    got = memory.run(rotary, x, x, x, interleaved=False)
    oracle.assert_matches(got, oracle.rotary(x, x, x, interleaved=False), x.dtype)
    assert memory.passes_over(x) == 3


@pytest.mark.parametrize(("rank", "backend"), [(1, "triton"), (3, "triton"), (5, "library")])
def test_the_operator_takes_any_rank(monkeypatch, rank, backend):
    monkeypatch.setenv("REWRITE_KERNELS", "triton")
    x, cos, sin = torch.randn([2] * rank), torch.randn(2), torch.randn(())
    with record_kernels() as calls:
        got = torch.ops.rewrite.rotary(x, cos, sin)
    oracle.assert_matches(got, oracle.rotary(x, cos, sin, interleaved=False), x.dtype)
    assert calls[0].backend == backend
