"""`verify` at the edges of values and sizes, under options, and when a kernel crashes."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, given, settings, strategies

import rewrite
from rewrite.tools.verify.verdicts import VerificationError

EDGES = rewrite.load(Path(__file__).parent / "edges.rules")
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="`verify` forks only on Linux")


def rule(params, match, replace, name="r"):
    text = f"rule {name}({params}):\n    match: return {match}\n    replace: return {replace}\n"
    return rewrite.parse(text)


def verdicts(rules, **options):
    try:
        return rewrite.verify(rules, **options).verdicts
    except VerificationError as error:
        return error.verification.verdicts


@pytest.mark.sampled(one_in=21)
@pytest.mark.parametrize("name", EDGES.names)
def test_a_rule_that_is_wrong_at_an_edge_fails_and_its_script_shows_it(name):
    (verdict,) = verdicts(EDGES.only(name))
    assert verdict.status == "failed" and "without end" not in verdict.reason
    named = (IndexError,) if "raises IndexError" in verdict.reason else ()
    with pytest.raises((AssertionError, *named)):
        exec(verdict.script, {})


@pytest.mark.parametrize(
    ("params", "match", "replace", "exhaustive"),
    [
        ("a: int8[N], b: int8[N]", "-(a - b)", "b - a", ("a: int8, b: int8",)),
        ("x: bfloat16[N]", "abs(abs(x))", "abs(x)", ("x: bfloat16",)),
        ("a: int16[N], b: int16[N]", "-(a - b)", "b - a", ()),
        ("x: int8[N]", "flip(-x, [0])", "-flip(x, [0])", ()),
        ("a: int8[N], b: int8[N]", "-(-(a // b))", "a // b", ()),
    ],
    ids=["two of 8 bits", "16 bits", "too wide", "not elementwise", "the match raises for some"],
)
def test_a_verdict_says_every_value_only_if_all_were_compared(params, match, replace, exhaustive):
    (verdict,) = verdicts(rule(params, match, replace), examples=4)
    assert (verdict.status, verdict.exhaustive) == ("tested", exhaustive)
    assert ("every value" in str(verdict)) == bool(exhaustive)


@pytest.mark.long
def test_a_verdict_gives_the_sizes_and_values_that_were_tried():
    (verdict,) = verdicts(rule("x: int8[M, 3]", "-(-x)", "x * 1"))
    assert "tried x: int8; shape [1 to 32769, 3]; values -128 to 127\n" in str(verdict)


@pytest.mark.long
def test_a_grouped_convolution_is_tested():
    rules = rewrite.parse("""
rule ungroup(x: T[N, C, H, W], w: T[O, I, _, _], g: Int):
    match: return conv2d(x, w, groups=g)
    require g > 1 and I > 1
    replace: return cat([conv2d(a, c) for a, c in zip(chunk(x, g, 1), chunk(w, g))], 1)
""")
    assert rewrite.verify(rules).verdicts[0].examples >= 20


def test_an_own_example_is_tried_and_one_that_does_not_fit_is_reported():
    rules = rule("x: float32[N], s: Scalar", "x - s", "x + -s if N != 7 * 111 else -x")
    (verdict,) = verdicts(rules, examples=1, inputs=[{"x": torch.full([777], 5.0), "s": 1.5}])
    assert "is -5.0 at [0], and should be 3.5" in verdict.reason
    (verdict,) = verdicts(rules, examples=1, inputs=[{"x": torch.ones(2, 2)}])
    assert (verdict.status, "your example 1" in verdict.reason) == ("untested", True)


def test_ranges_hold_tensors_numbers_and_sizes():
    rules = rule("x: float32[N], s: Scalar", "relu(x * s)", "x * s if N > 9 else x")
    ranges = {"x": (0, 3), "s": (7, 8), "N": (10, 12)}
    (verdict,) = verdicts(rules, examples=4, ranges=ranges)
    assert verdict.status == "tested"
    assert (verdict.tried["x"].low, verdict.tried["x"].high) == (0, 3)
    assert verdicts(rules, examples=4, ranges=ranges | {"x": (-1e-3, 3)})[0].status == "failed"


def test_a_stated_tolerance_is_the_bound_and_is_in_the_verdict():
    rules, options = rule("x: float32[N]", "sin(x)", "x * 1"), {"ranges": {"x": (-0.1, 0.1)}}
    assert "within rtol=0.002" in str(rewrite.verify(rules, 2, rtol=2e-3, **options))
    assert verdicts(rules, examples=2, rtol=1e-3, **options)[0].status == "failed"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranges": {"xs": (0, 1)}}, "no rule has a variable `xs`"),
        ({"ranges": {"x": (1, 0)}}, "a low and a high end"),
        ({"inputs": [torch.ones(2)]}, "a list of dicts"),
        ({"inputs": [{"y": 1}]}, "no rule has a variable `y`"),
        ({"atol": -1}, "0 or more"),
    ],
)
def test_a_bad_option_is_an_error(options, message):
    with pytest.raises(ValueError, match=message):
        rewrite.verify(rule("x: Float[N]", "x + x", "x * 2"), **options)


def test_the_command_takes_own_examples_and_refuses_a_bad_range(command, saved):
    saved("rule r(x: float32[N]):\n    match: return -(-x)\n    replace: return x * 1\n")
    saved("import torch\nEXAMPLES = [{'x': torch.ones(99)}]", "own_examples.py")
    result = command("verify", ".", "--examples", 1, "--inputs", "own_examples:EXAMPLES")
    assert (result.exit_code, " to 99]" in result.output) == (0, True)
    result = command("verify", ".", "--range", "x=1")
    assert (result.exit_code, "NAME=LOW,HIGH" in result.output) == (2, True)


@torch.library.custom_op("verified::fragile", mutates_args=())
def fragile(x: torch.Tensor, fatal_size: int) -> torch.Tensor:
    if fatal_size in (-1, len(x)):
        os.kill(os.getpid(), signal.SIGKILL)
    return x.abs()


fragile.register_fake(lambda x, fatal_size: x.abs())


@needs_fork
def test_a_replacement_that_kills_the_process_fails_and_the_next_rule_is_tested():
    rules = rule("x: float32[N]", "abs(x)", "verified.fragile(x, -1)")
    first, second = verdicts(rules + rule("x: Float[N]", "x + x", "x * 2", "next"), examples=1)
    assert first.reason == "the replacement kills the process with SIGKILL" and first.script
    assert second.status == "tested"


@needs_fork
def test_a_program_whose_match_kills_the_process_is_left_out():
    rules = rule("x: float32[N]", "verified.fragile(x, 77)", "abs(x)")
    (verdict,) = verdicts(rules, examples=1, inputs=[{"N": 77}])
    assert verdict.status == "untested" and "kills the process" in verdict.reason
    (verdict,) = verdicts(rule("x: float32[N]", "verified.fragile(x, -1)", "abs(x)"), examples=1)
    assert verdict.status == "failed" and "gave up after 5 crashes" in verdict.reason


def test_the_strategy_draws_rewritten_programs_and_shrinks_a_failure():
    @settings(max_examples=10, phases=[Phase.generate, Phase.shrink])
    @given(rewrite.programs(rule("x: float32[N]", "abs(x)", "relu(x)"), ranges={"x": (-9, -1)}))
    def agrees(program):
        (got,), (want,) = program.run()
        assert program.report.counts == {"r": 1}
        assert torch.equal(got, want), f"differs for {len(program.inputs['x'])} elements"

    with pytest.raises(AssertionError, match="differs for 2 elements"):
        agrees()


@settings(max_examples=2, suppress_health_check=[])
@given(strategies.integers(2, 5))
def test_verify_runs_inside_given(n):
    (verdict,) = verdicts(rule(f"x: Float[{n}]", "x + x", "x * 2"), examples=1)
    assert verdict.tried["x"].shapes == {(n,)}
