import pytest
import torch

import rewrite


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()
    rewrite.compile_reports(clear=True)
