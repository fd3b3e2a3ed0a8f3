"""Real builds, with no GPU. `test_processes.py` runs this file in a process of its own."""

import json
from dataclasses import replace
from itertools import product

import pytest
import torch
import triton

from benchmarks.compile_kernels import CALLS, OfflineChip, Resources, faults, resources
from rewrite.kernels.gpu import attention, linear, norm
from rewrite.kernels.gpu.chip import CHIPS
from rewrite.kernels.gpu.configs import (
    HEAD_WIDTHS,
    LinearConfig,
    attention_configs,
    linear_configs,
    norm_configs,
)
from tests.kernels.hard_cases import PLAIN
from tests.kernels.precision import fp32_precision


def empty(*shape):
    return torch.empty(shape, dtype=torch.float16)


def attention_call(queries, keys):
    q, kv = empty(2, queries, 4, 8).transpose(1, 2), empty(2, 2, keys, 8)
    masks = (empty(2, 1, queries, keys), empty(2, 1, 1, keys + 1).bool()[..., 1:])
    return attention.attention, (q, kv, kv, *masks), PLAIN | dict(causal=True)


def linear_call(rows):
    args = (empty(rows, 512), empty(64, 512), None, None, empty(64, rows).T)
    return linear.linear, args, dict(activation="none", gated=False)


def norm_call(rows):
    return norm.rms_norm, (empty(24, rows).T, empty(rows, 24), None), dict(eps=1e-6, offset=0.0)


@pytest.mark.parametrize(
    ("module", "call", "lengths"),
    [
        (attention, attention_call, [(17, 1), (32, 32), (100, 77), (1024, 4096)]),
        (attention, attention_call, [(1, 1), (1, 16), (3, 255), (16, 257), (1, 100_000)]),
        (linear, linear_call, [(1,), (16,), (33,), (64,)]),
        (linear, linear_call, [(65,), (128,), (4001,)]),
        (norm, norm_call, [(1,), (16,), (33,)]),
    ],
    ids=["prefill", "decoding", "skinny", "tall", "norm"],
)
def test_a_new_length_neither_recompiles_nor_retunes(module, call, lengths):
    builds, classes = set(), set()
    for length in lengths:
        chip = OfflineChip.named("sm_90")
        launcher, args, options = call(*length)
        launcher(*args, **options, chip=chip)
        builds.add(tuple(built.hash for built in chip.built))
        classes.add(module.shape_class(*args, **options))
    assert len(builds) == len(classes) == 1


@pytest.mark.parametrize(
    "call",
    [attention_call(17, 17), linear_call(65), norm_call(1)],
    ids=["attention", "linear", "norm"],
)
def test_kernels_build_while_a_profiler_has_a_compile_hook(call):
    launcher, args, options = call
    seen = []

    def hook(*, compile, **others):
        seen.append(json.loads(compile["specialization_data"]))
        return True  # the build itself is not needed

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = hook
        launcher(*args, **options, chip=OfflineChip.named("sm_86"))
    assert seen and all("unit" in data["constant_vals"][-1] for data in seen)


@pytest.mark.parametrize(("precision", "instruction"), [("ieee", ""), ("tf32", "HMMA")])
def test_float32_uses_tensor_cores_only_if_pytorch_may(precision, instruction):
    chip, x = OfflineChip.named("sm_80"), torch.empty(16, 16)
    options = dict(activation="none", gated=False, config=LinearConfig(16, 16, 16, 1, 1))
    with fp32_precision(precision):
        linear.linear(x, x, None, None, None, **options, chip=chip)
    assert resources(chip, chip.built[0]).multiplies == instruction


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (dict(shared=228 * 1024), "exceeds shared memory"),
        (dict(spilled=8), "spills"),
        (dict(multiplies=""), "no tensor cores"),
        (dict(loads=""), "no async loads"),
    ],
)
def test_the_build_report_finds_each_fault(change, fault):
    sound = Resources(128, 1024, 0, "HGMMA", "UTMALDG")
    assert faults(CHIPS["sm_90"], replace(sound, **change), 0, demanding=True) == [fault]


@pytest.mark.parametrize("arch", CHIPS)
def test_the_full_build_covers_every_shipped_configuration(arch):
    family, works = CHIPS[arch].family, ("plain", "masked", "decoding")
    shipped = [
        *(attention_configs(family, *key) for key in product((2, 4), works, HEAD_WIDTHS)),
        *(linear_configs(family, *key) for key in product((2, 4), (False, True))),
        *(norm_configs(2**power) for power in range(20)),
    ]
    assert set(shipped) <= {call.configs(CHIPS[arch]) for call in CALLS}
