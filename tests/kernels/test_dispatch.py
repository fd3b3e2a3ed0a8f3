import importlib.util

import pytest
import torch

from rewrite.replacements import dispatch
from rewrite.replacements.dispatch import KernelCall, KernelError, record_kernels
from tests.kernels.processes import python

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs triton")


def rms_norm(x):
    return torch.ops.rewrite.rms_norm(x)


@pytest.mark.parametrize(
    ("mode", "reason"),
    [("", "not on a GPU"), ("auto", "not on a GPU"), ("library", "REWRITE_KERNELS=library")],
)
def test_cpu_tensors_take_the_library_and_the_record_says_why(monkeypatch, mode, reason):
    monkeypatch.setenv("REWRITE_KERNELS", mode)
    with record_kernels() as calls:
        assert dispatch.run("linear", lambda x, *, by: x * by, torch.ones(1), by=3) == 3
    assert calls == [KernelCall("linear", "library", reason)]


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
    with pytest.raises(ValueError, match="'fast'; it must be one of auto, triton, library"):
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
import os, sys, types, warnings
import pytest, torch
from rewrite.replacements import dispatch

warnings.simplefilter("error")
torch.ops.rewrite.rms_norm(torch.ones(4))
assert "triton" not in sys.modules

sys.modules["triton"] = None
with dispatch.record_kernels() as calls:
    assert dispatch.run("linear", lambda x: 7, types.SimpleNamespace(is_cuda=True)) == 7
assert calls == [dispatch.KernelCall("linear", "library", "triton is not installed")]

os.environ["REWRITE_KERNELS"] = "triton"
with pytest.raises(dispatch.KernelError, match="triton is not installed"):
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
