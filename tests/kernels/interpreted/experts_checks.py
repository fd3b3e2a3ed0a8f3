import pytest
import torch

from rewrite.kernels.gpu.chip import HOPPER
from rewrite.kernels.gpu.experts import BLOCK, configs, experts
from rewrite.replacements.backends import gpu
from rewrite.replacements.operators.experts import OPERATOR
from rewrite.replacements.selection.tuner import Tuner
from tests.kernels import oracle
from tests.kernels.interpreted.inputs import Inputs, for_random_inputs
from tests.kernels.interpreted.tuning_checks import call_as_on_a_gpu

CLAMPED = dict(activation="quick_gelu", gated=True, interleaved=True, limit=1.0, offset=1.0)
PLAIN = dict(interleaved=False, limit=None, offset=0.0)
GATES = (
    CLAMPED,
    PLAIN | dict(activation="silu", gated=True),
    PLAIN | dict(activation="relu", gated=False),
)


@pytest.mark.parametrize("codes", [None, None, "int8", "uint4", torch.float8_e4m3fn], ids=str)
@for_random_inputs(3)
def test_any_mixture_matches_the_oracle(memory, codes, seed):
    draw = Inputs(seed + bool(codes))
    gate, hidden = draw.choice(GATES), draw.size(40)

    def stack(shape):
        is_turned = draw.chance(0.4)
        return draw.randn(shape[0], *shape[:0:-1]).mT if is_turned else draw.randn(*shape)

    sizes = draw.size(4), draw.size(90), hidden, hidden * (1 + gate["gated"]), draw.size(70), 2
    given = oracle.mixture(stack, draw.dtype, codes, draw.chance(0.5), 2, draw.size(40), sizes)
    config = draw.choice(configs(draw.chip, *given))
    got = memory.run(experts, *given, **gate, config=config, chip=draw.chip)
    oracle.assert_matches(got, oracle.experts(*given, **gate), draw.dtype)


@pytest.mark.parametrize("is_turned", [False, True])
def test_a_tile_that_overhangs_reads_no_other_expert(memory, is_turned):
    def stack(shape):
        return (
            torch.randn(shape[0], *shape[:0:-1]).half().mT
            if is_turned
            else torch.randn(shape).half()
        )

    given = oracle.mixture(stack, torch.float16, None, True, 2, 40, (3, 72, 24, 48, 40, 1))
    given[3][given[3] == 1] = 0
    want = oracle.experts(*given, **CLAMPED)
    given[1][1], given[2][1] = torch.nan, torch.nan
    config = next(config for config in configs(HOPPER, *given) if config.descriptors)
    got = memory.run(experts, *given, **CLAMPED, config=config, chip=HOPPER)
    assert memory.launches[-2][2].descriptors
    oracle.assert_matches(got, want, torch.float16)


def test_more_slots_than_one_block(memory):
    given = oracle.mixture(torch.randn, torch.float32, None, False, 9, 120, (2, 4, 4, 8, 4, 1))
    assert given[3].numel() > BLOCK
    got = memory.run(experts, *given, **CLAMPED)
    oracle.assert_matches(got, oracle.experts(*given, **CLAMPED), torch.float32)


def test_the_tuner_accepts_a_call(memory, monkeypatch, tmp_path):
    monkeypatch.setenv("REWRITE_CACHE_DIR", str(tmp_path))
    call, times = OPERATOR.sample(torch.randn, 2, 3), [3, 2, 1]
    got, detail = call_as_on_a_gpu(Tuner(lambda *_: times.pop(0)), "experts", *call)
    assert detail == str(gpu.supports(call)[1])
    torch.testing.assert_close(got, OPERATOR.reference(call))
