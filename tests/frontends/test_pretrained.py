"""Pretrained models, which these tests download."""

import re

import pytest

from tests.frontends.support import python

pytest.importorskip("transformers")
pytestmark = pytest.mark.pretrained


# Whisper has an encoder, and then attends twice in each decoder layer.
@pytest.mark.parametrize(
    ("model", "sites", "word"), [("whisper", {4, 8}, "market"), ("smollm2", {30}, "force")]
)
def test_generate_gives_eagers_tokens_with_every_step_fused(model, sites, word):
    printed = python("examples/generate.py", model)
    assert "the same as in eager" in printed and word in printed
    graphs = re.findall(r"^graph \d+: (.*)", printed, re.MULTILINE)
    found = [int(count) for graph in graphs for count in re.findall(r"attention (\d+)", graph)]
    assert len(found) == len(graphs) >= 2
    assert set(found) == sites
