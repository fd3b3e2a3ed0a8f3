import importlib.util

import pytest
import torch

import rewrite
from rewrite.kernels.cpu.jit.targets import host
from rewrite.replacements.operators import OPERATORS
from rewrite.replacements.selection import selector
from rewrite.replacements.selection.records import KernelCall, KernelError, record_kernels
from tests.kernels.processes import python

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs triton")
NO_DOUBLES = "the kernels take float16, bfloat16 and float32, not torch.float64"


def rms_norm(x):
    return torch.ops.rewrite.rms_norm(x)


@pytest.mark.parametrize(
    ("mode", "dtype", "backend", "detail"),
    [
        ("", torch.float32, "native", host().name),
        ("auto", torch.bfloat16, "native", host().name),
        ("native", torch.float16, "native", host().name),
        ("library", torch.float32, "library", "REWRITE_KERNELS=library"),
        ("auto", torch.float64, "library", NO_DOUBLES),
    ],
)
def test_the_record_says_what_ran_and_why(monkeypatch, mode, dtype, backend, detail):
    monkeypatch.setenv("REWRITE_KERNELS", mode)
    x = torch.full((4,), 3.0, dtype=dtype)
    with record_kernels() as calls:
        for _ in range(2):
            torch.testing.assert_close(rms_norm(x), x / 3, atol=1e-6, rtol=0)
    assert calls == [KernelCall("rms_norm", backend, detail)] * 2


def test_the_record_has_both_of_its_homes():
    assert rewrite.record_kernels is record_kernels


@pytest.mark.parametrize("name", OPERATORS)
def test_every_operator_goes_through_the_selector_and_is_planned_once(name, monkeypatch):
    operator, plans, choose = OPERATORS[name], [], selector._choose
    monkeypatch.setattr(selector, "_choose", lambda *args: plans.append(1) or choose(*args))
    selector.forget()
    with record_kernels() as calls:
        for length in (3, 3, 5, 3, 5):
            getattr(torch.ops.rewrite, name)(*operator.sample(torch.randn, 2, length))
    assert len(plans) == 2
    ran = (
        ("native", host().name) if "native" in operator.kernels else ("library", "no kernel on cpu")
    )
    assert calls == [KernelCall(name, *ran)] * 5


def test_plans_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(selector, "MAX_PLANS", 8)
    selector.forget()
    for width in range(1, 30):
        rms_norm(torch.ones(width))
        assert 0 < len(selector._plans) <= 8


def test_forcing_native_where_it_cannot_run_is_an_error(monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", "native")
    with pytest.raises(KernelError, match=r"native cannot run rms_norm: .*float64"):
        rms_norm(torch.ones(4, dtype=torch.float64))


@pytest.mark.parametrize(
    ("mode", "reason"), [("native", "one group, or one for each"), ("triton", "no triton kernel")]
)
def test_a_kind_of_call_without_a_kernel_takes_the_library_in_any_mode(monkeypatch, mode, reason):
    monkeypatch.setenv("REWRITE_KERNELS", mode)
    args = torch.randn(1, 4, 5), torch.randn(4, 2, 3), None, [1], [0], [1], 2
    with record_kernels() as calls:
        torch.testing.assert_close(torch.ops.rewrite.conv(*args), torch.conv1d(*args))
    assert calls[0].backend == "library" and reason in calls[0].detail


def test_records_nest_and_end(monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", "library")
    with record_kernels() as outer:
        with record_kernels() as inner:
            rms_norm(torch.ones(4))
        rms_norm(torch.ones(4))
    rms_norm(torch.ones(4))
    assert (len(outer), len(inner)) == (2, 1)


def test_a_bad_setting_names_the_good_ones(monkeypatch):
    monkeypatch.setenv("REWRITE_KERNELS", "fast")
    with pytest.raises(ValueError, match="'fast'; it must be one of auto, native, triton, library"):
        rms_norm(torch.ones(4))


@needs_triton
@pytest.mark.parametrize(
    ("dtype", "message"), [(torch.float32, "TRITON_INTERPRET=1"), (torch.float64, "float64")]
)
def test_forcing_triton_where_it_cannot_run_is_an_error(monkeypatch, dtype, message):
    monkeypatch.setenv("REWRITE_KERNELS", "triton")
    with pytest.raises(KernelError, match=message):
        rms_norm(torch.ones(4, dtype=dtype))


WITHOUT_TRITON = """
import dataclasses, os, sys, warnings
import pytest, torch
from rewrite.replacements.selection import records
from rewrite.replacements.operators import OPERATORS

warnings.simplefilter("error")
torch.ops.rewrite.rms_norm(torch.ones(4))
assert "triton" not in sys.modules

sys.modules["triton"] = None
ways = OPERATORS["rms_norm"].implementations
ways[:2] = [dataclasses.replace(ways[1], device="cpu")]  # as on a GPU
with records.record_kernels() as calls, pytest.warns(match="gets no kernel.*not installed"):
    torch.ops.rewrite.rms_norm(torch.ones(5))
assert calls == [records.KernelCall("rms_norm", "library", "triton is not installed")]
torch.ops.rewrite.rms_norm(torch.ones(6))  # it warns once

os.environ["REWRITE_KERNELS"] = "triton"
with pytest.raises(records.KernelError, match="triton is not installed"):
    torch.ops.rewrite.rms_norm(torch.ones(4))
"""


def test_triton_is_not_imported_for_a_cpu_and_is_not_needed_for_a_gpu():
    python("-c", WITHOUT_TRITON)


INTERPRETING_TOO_LATE = """
import os, pytest, torch, triton
import rewrite.replacements

os.environ["TRITON_INTERPRET"] = "1"
with pytest.raises(RuntimeError, match="after triton was imported"):
    torch.ops.rewrite.rms_norm(torch.ones(4))
"""


@needs_triton
def test_asking_for_the_interpreter_too_late_is_a_clear_error():
    python("-c", INTERPRETING_TOO_LATE, REWRITE_KERNELS="triton")
