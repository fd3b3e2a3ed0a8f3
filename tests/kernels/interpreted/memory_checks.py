"""The address check catches the faults that it is there for."""

import pytest
import torch
import triton
import triton.language as tl

from rewrite.kernels.gpu.chip import CHIPS, Unsupported


@triton.jit
def copy(source, target, loads, stores, target_step):
    lanes = tl.arange(0, 16)
    tl.store(target + lanes * target_step, tl.load(source + lanes, lanes < loads), lanes < stores)


def launch_copy(x, loads=8, stores=8, step=1, programs=1, in_place=False, arch="sm_90"):
    out = x.new_empty(8)
    args = (x, x if in_place else out, loads, stores, step)
    CHIPS[arch].launch(copy, programs, x.device, *args, num_warps=4)
    return None if in_place else out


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
        launch_copy(torch.ones(8), programs=programs, arch=arch)
