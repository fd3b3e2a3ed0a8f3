"""Real builds, with no GPU. `test_processes.py` runs this file in a process of its own."""

import json
import re
from dataclasses import replace
from itertools import product

import pytest
import torch
import triton

from benchmarks.compile_kernels import (
    CALLS,
    OfflineChip,
    Resources,
    assembly,
    faults,
    quantized_call,
    resources,
)
from benchmarks.gpu_parts.chips import CHIPS, run_once
from rewrite.kernels.gpu import attention, linear, norm
from rewrite.kernels.gpu.configs import (
    HEAD_WIDTHS,
    LinearConfig,
    attention_configs,
    linear_configs,
    quantized_configs,
    rows_configs,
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


def codes_call(rows):
    call = quantized_call(torch.float16, rows, "uint4", 1024, "given gated")
    return call.launcher, call.args, call.options


def norm_call(rows):
    args = (empty(24, rows).T, empty(rows, 24), None, None)
    return norm.norm, args, dict(centred=False, eps=1e-6, offset=0.0)


@pytest.mark.parametrize(
    ("call", "lengths"),
    [
        (attention_call, [(17, 1), (32, 32), (100, 77), (1024, 4096)]),
        (attention_call, [(1, 1), (1, 16), (3, 255), (16, 257), (1, 100_000)]),
        (linear_call, [(1,), (16,), (33,), (64,)]),
        (linear_call, [(65,), (128,), (4001,)]),
        (codes_call, [(1,), (16,), (33,)]),
        (norm_call, [(1,), (16,), (33,)]),
    ],
    ids=["prefill", "decoding", "skinny", "tall", "codes", "norm"],
)
def test_a_new_length_builds_no_kernel_again(call, lengths):
    builds = set()
    for length in lengths:
        chip = OfflineChip.named("sm_90")
        launcher, args, options = call(*length)
        run_once(launcher, *args, **options, chip=chip)
        builds |= {(built.name, built.hash) for built in chip.built}
    assert len(builds) == len(dict(builds))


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
        run_once(launcher, *args, **options, chip=OfflineChip.named("sm_86"))
    assert seen and all("unit" in data["constant_vals"][-1] for data in seen)


@pytest.mark.parametrize(("precision", "operands"), [("ieee", "BF16"), ("tf32", "TF32")])
def test_float32_uses_tensor_cores_and_tf32_only_if_pytorch_may(precision, operands):
    chip, x = OfflineChip.named("sm_80"), torch.empty(16, 16)
    options = dict(activation="none", gated=False, config=LinearConfig(16, 16, 16, 1, 1))
    with fp32_precision(precision):
        run_once(linear.linear, x, x, None, None, None, **options, chip=chip)
    assert set(re.findall(r"HMMA\.\d+\.F32\.(\w+)", assembly(chip.built[0]))) == {operands}
    assert ("4096" in chip.built[0].asm["ttir"]) == (precision == "tf32")  # half of the last place


@pytest.mark.parametrize(("arch", "instruction"), [("sm_80", "IMMA"), ("sm_90", "IGMMA")])
def test_codes_are_rounded_exactly_and_multiplied_as_integers(arch, instruction):
    chip, call = (
        OfflineChip.named(arch),
        quantized_call(torch.float16, 99, "int8", 1024, "asymmetric"),
    )
    run_once(call.launcher, *call.args, **call.options, chip=chip)
    rounds, multiplies = chip.built
    assert set(re.findall(r"\b(?:div|rcp|fma)\.\w+", rounds.asm["ptx"])) <= {"div.rn", "rcp.rn"}
    assert resources(chip, multiplies).multiplies == instruction


def test_softmax_runs_while_a_product_is_in_flight_on_hopper():
    q, chip = empty(1, 1, 256, 64), OfflineChip.named("sm_90")
    args = q, q, q, None, None
    config = next(c for c in attention.configs(chip, *args, **PLAIN) if c.overlaps)
    run_once(attention.attention, *args, **PLAIN, config=config, chip=chip)
    steps = re.findall(r"HGMMA|WARPGROUP\.DEPBAR|MUFU\.EX2", assembly(chip.built[0]))
    # After a product starts, and before the next wait for one.
    in_flight = [part.partition("HGMMA")[2] for part in " ".join(steps).split("WARPGROUP.DEPBAR")]
    a_thread_s_scores = config.block_m * config.block_n // (32 * config.warps)
    assert max(part.count("EX2") for part in in_flight) >= a_thread_s_scores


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
    family, works = CHIPS[arch].family, ("plain", "general", "decoding")
    shipped = [
        *(attention_configs(family, *key) for key in product((2, 4), works, HEAD_WIDTHS)),
        *(linear_configs(family, *key) for key in product((2, 4), (False, True))),
        *(quantized_configs(family, *key) for key in product((False, True), repeat=2)),
        *(rows_configs(2**power) for power in range(20)),
    ]
    built = {config for call in CALLS for config in call.configs(CHIPS[arch])}
    assert {config for configs in shipped for config in configs} <= built


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    "call",
    [attention_call(100, 77), linear_call(200), codes_call(200), norm_call(9)],
    ids=["attention", "linear", "codes", "norm"],
)
def test_kernels_build_with_the_hint_live(call, arch):
    (launcher, args, options), chip = call, OfflineChip.named(arch)
    live = torch.empty(args[0].shape[:-1], dtype=torch.uint8)
    run_once(
        lambda steps, *given, **named: launcher(steps, *given[:-1], **named, live=given[-1]),
        *args,
        live,
        **options,
        chip=chip,
    )
    assert "*u8" in [built.src.signature.get("live") for built in chip.built]
