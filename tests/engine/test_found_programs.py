"""Programs that the random test once found to go wrong."""

import pytest

from tests.engine.differential import check
from tests.engine.programs import Program

FOUND = {
    "two_rewrites_to_an_input_keep_one_copy": Program("out.append(x1 * 1 * 1)", tracer="aten"),
    "two_double_negations_keep_one_copy": Program(
        "out.append(-(-(-x1).neg_()))", tracer="pre_dispatch"
    ),
}


@pytest.mark.parametrize("name", FOUND)
def test_found_program(name):
    assert check(FOUND[name]).applied
