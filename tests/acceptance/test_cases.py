import pytest
import torch

from tests.acceptance.cases import CASES
from tests.acceptance.check import check_case


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_case_behaves_as_in_eager_mode(name):
    assert check_case(name) == []
