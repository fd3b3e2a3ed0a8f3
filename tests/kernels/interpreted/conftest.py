"""Triton either interprets or compiles, for the life of a process.

So pytest does not collect the `*_checks.py` files here: `test_processes.py` runs each in a
process of its own. To run one directly, set TRITON_INTERPRET=1 and name it.
"""

import pytest
import torch


@pytest.fixture(scope="module")
def memory():
    from rewrite.kernels.gpu.chip import INTERPRETED
    from tests.kernels.interpreted.memory import Memory

    assert INTERPRETED, "set TRITON_INTERPRET=1"
    with pytest.MonkeyPatch.context() as monkeypatch:
        # This poisons every new output and workspace with NaN.
        torch.use_deterministic_algorithms(True)
        assert torch.zeros(1).new_empty(1).isnan()
        yield Memory(monkeypatch)
        torch.use_deterministic_algorithms(False)
