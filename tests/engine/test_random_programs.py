import os

import pytest

from tests.engine.search import Tally, search, trial

COUNT = int(os.environ.get("REWRITE_TEST_PROGRAMS", "2000"))
SEED = int(os.environ.get("REWRITE_TEST_SEED", "0"))


def sample(seeds, accelerated):
    tally = Tally()
    for seed in seeds:
        tally.add(trial(seed, accelerated))
    assert not tally.failures, "\n".join(tally.failures)
    assert tally.counts["reached"] > len(seeds) * 0.7
    assert tally.counts["rewritten"] > len(seeds) / 3
    return tally


def test_traced_programs_keep_their_values_strides_aliasing_and_writes():
    rules = sample(range(1000, 1060), accelerated=False).rules
    assert all(rules[name] for name in ("attention", "linear", "write", "shared"))
    assert rules["drops_a_write"] + rules["keeps_both_writes"]


def test_accelerated_programs_give_the_results_of_eager_mode():
    assert sample(range(0, 3000, 200), accelerated=True).counts["folded"]


@pytest.mark.long
@pytest.mark.parametrize("way", ["accelerated", "traced"])
def test_a_long_search_finds_nothing(way):
    tally = search(SEED, COUNT, accelerated=way == "accelerated")
    assert not tally.failures
    assert tally.counts["reached"] > COUNT * 0.8


@pytest.mark.long
def test_most_programs_are_rewritten_and_each_kind_of_hazard_is_met():
    tally = search(0, 400, accelerated=False)
    rules = tally.rules
    assert not tally.failures and tally.counts["rewritten"] > 200
    assert min(rules[name] for name in ("attention", "linear", "write", "shared")) > 4
    assert rules["drops_a_write"] + rules["keeps_both_writes"] > 4
