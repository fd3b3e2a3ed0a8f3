import os
from collections import Counter

from hypothesis import given, reject, seed, settings

from tests.engine.differential import Invalid, check
from tests.engine.programs import programs

COUNT = int(os.environ.get("REWRITE_TEST_PROGRAMS", "400"))
SEED = int(os.environ.get("REWRITE_TEST_SEED", "0"))


def test_random_programs_keep_their_values_strides_aliasing_and_writes():
    tally = Counter()

    @seed(SEED)
    @settings(max_examples=COUNT)
    @given(programs())
    def holds(program):
        try:
            report = check(program)
        except Invalid:
            reject()
        tally.update(["all", *["rewritten"] * bool(report.applied), *report.counts])
        tally.update({refusal.check for refusal in report.declined})

    holds()
    print(dict(tally))
    assert tally["rewritten"] > tally["all"] / 2
    assert min(tally[name] for name in ("attention", "linear", "write", "shared")) > COUNT / 100
    assert tally["drops_a_write"] + tally["keeps_both_writes"] > COUNT / 100
