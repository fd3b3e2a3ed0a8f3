"""The address check catches the faults that it is there for."""

import pytest
import torch
import triton
import triton.language as tl

from benchmarks.gpu_parts.chips import CHIPS, run_once
from rewrite.kernels.gpu.chip import Unsupported


@triton.jit
def copy(source, target, loads, stores, target_step):
    lanes = tl.arange(0, 16)
    tl.store(target + lanes * target_step, tl.load(source + lanes, lanes < loads), lanes < stores)


def launch_copy(planner, x, loads=8, stores=8, step=1, programs=1, in_place=False):
    out = planner.empty((8,), x.dtype)
    planner.launch(copy, programs, x, out, loads, stores, step, num_warps=4)
    if in_place:
        planner.launch(copy, programs, out, x, loads, stores, step, num_warps=4)
    return out


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (dict(loads=9), "load is out of bounds"),
        (dict(stores=9), "store is out of bounds"),
        (dict(stores=7), "never stored"),
        (dict(programs=2), "race"),
        (dict(in_place=True), "overwritten"),
    ],
)
def test_a_faulty_kernel_is_caught(memory, fault, message):
    x = torch.randn(16)[:8]
    assert torch.equal(memory.run(launch_copy, x), x)
    with pytest.raises(Exception, match=message):
        memory.run(launch_copy, x, **fault)


def test_a_lane_that_was_not_loaded_is_poisoned(memory):
    assert memory.run(launch_copy, torch.ones(8), loads=7).isnan().tolist() == [False] * 7 + [True]


@pytest.mark.parametrize(("arch", "programs"), [("sm_90", 2**31), ("gfx942", 2**24)])
def test_a_grid_beyond_the_limit_is_refused(arch, programs):
    with pytest.raises(Unsupported, match="grid limit"):
        run_once(launch_copy, torch.ones(8), programs=programs, chip=CHIPS[arch])
