import os
from collections import Counter

from hypothesis import given, reject, settings

from tests.engine.differential import Invalid, check
from tests.engine.programs import programs

COUNT = int(os.environ.get("REWRITE_TEST_PROGRAMS", "400"))


def test_random_programs_keep_their_values_strides_aliasing_and_writes():
    tally = Counter()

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
    assert tally["rewritten"] > tally["all"] / 2
    assert min(tally[name] for name in ("attention", "linear", "write", "shared")) > COUNT / 100
