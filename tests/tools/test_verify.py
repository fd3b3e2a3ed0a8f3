import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import rewrite
from rewrite.tools.verify import run as trials
from rewrite.tools.verify.runner import verify_rule
from rewrite.tools.verify.verdicts import VerificationError

HERE = Path(__file__).parent
WRONG = {rule.name: rule for rule in rewrite.load(HERE / "wrong.rules")}
RIGHT = rewrite.load(HERE / "right.rules")
TWICE = "rule twice(x: T[*B]):\n    match: return abs(abs(x))\n    replace: return abs(x)\n"


def verdict_on(text, **options):
    (rule,) = rewrite.parse(textwrap.dedent(text))
    return verify_rule(rule, **options)


def run(script):
    exec(compile(script, "script", "exec"), {})


@pytest.mark.sampled(one_in=11)
@pytest.mark.parametrize("name", rewrite.builtin().names)
def test_built_in_rule(name):
    (verdict,) = rewrite.verify(rewrite.builtin().only(name), examples=40).verdicts
    assert verdict.examples >= 10
    assert len(verdict.covered) >= 4 * len(verdict.uncovered)


PICK = """
    pattern best(N: Int):
        given scores: Float[..., N]
        case topk(scores, _, -1, _, _)[1]

    @numerics(rounding)
    rule pick(values: T[M, S], at: Integer[M, S]):
        match:
            table: T[M, N] = scatter(zeros_like(_), -1, at, values)
            return sum(table, [-1])
        require matches(at, best(N))
        replace: return sum(values, [-1])
"""


def test_an_input_that_must_match_a_fragment_is_computed_by_it():
    assert verdict_on(PICK, examples=20).examples >= 10
    wrong = verdict_on(PICK.replace("return sum(values, [-1])", "return amax(values, [-1])"))
    assert wrong.status == "failed"
    assert "aten.topk" in wrong.script


@pytest.mark.long
def test_the_core_of_the_language():
    verification = rewrite.verify(HERE.parent / "dsl/small.rules")
    assert [verdict.status for verdict in verification.verdicts] == ["tested"] * 3
    assert "tested as exact" in str(verification)
    assert "prove" not in str(verification)


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("name", RIGHT.names)
def test_a_right_rule_raises_no_alarm(name):
    assert rewrite.verify(RIGHT.only(name), examples=60).verdicts[0].examples >= 10


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_rule_fails_and_its_script_shows_it(name):
    verdict = verify_rule(WRONG[name])
    assert verdict.status == "failed"
    # The fake tensors of torch 2.11 miss a bad index, so there the script raises the fault itself.
    named = (IndexError,) if "raises IndexError" in verdict.reason else ()
    with pytest.raises((AssertionError, *named)):
        run(verdict.script)


def test_the_script_passes_once_the_rule_is_mended(saved):
    path = saved(TWICE.replace("return abs(x)", "return relu(x)"))
    script = verify_rule(*rewrite.load(path)).script
    with pytest.raises(AssertionError, match=r"not equal|not close"):
        run(script)
    saved(TWICE)
    run(script)


def test_a_failure_is_shrunk():
    script = verify_rule(WRONG["squeeze_at_size_one"]).script
    namespace = {}
    exec(script.partition("rules =")[0], namespace)
    assert [list(tensor.shape) for tensor in namespace["inputs"]] == [[1, 1]]


def test_one_line_fails_a_test_with_the_reason_and_the_script():
    with pytest.raises(AssertionError, match=r"(?s)swapped_factors.*should be.*class Original"):
        rewrite.verify(rewrite.RuleSet([WRONG["swapped_factors"]]))


def test_examples_have_every_kind_of_size_value_dtype_and_layout(monkeypatch):
    seen, real = [], trials.try_program

    def spy(rule, program, options):
        seen.extend(program.tensors())
        return real(rule, program, options)

    monkeypatch.setattr(trials, "try_program", spy)
    verdict_on(TWICE.replace("*B", "M, N"))
    shapes = {tuple(tensor.shape) for tensor in seen}
    assert {m == n for m, n in shapes if min(m, n) > 1} == {True, False}
    assert {0, 1} <= {size for shape in shapes for size in shape}
    assert {torch.float16, torch.bfloat16, torch.float64, torch.int64} <= {t.dtype for t in seen}
    assert {tensor.is_contiguous() for tensor in seen} == {True, False}
    assert any(t.isnan().any() for t in seen) and any(t.isinf().any() for t in seen)


ONLY_EMPTY = """
    rule nothing(x: Float[M, N]):
        match: return tanh(x)
        require M == 0
        replace: return {}
"""


def test_empty_results_are_no_evidence():
    verdict = verdict_on(ONLY_EMPTY.format("cos(x)"), examples=20)
    assert (verdict.status, verdict.examples, verdict.empty > 0) == ("untested", 0, True)
    with pytest.raises(AssertionError, match="no values were compared"):
        rewrite.verify(rewrite.parse(textwrap.dedent(ONLY_EMPTY.format("cos(x)"))), examples=20)


def test_empty_results_still_fail_on_shape():
    verdict = verdict_on(ONLY_EMPTY.format("x.mT"), examples=20)
    assert (verdict.status, "shape" in verdict.reason) == ("failed", True)


def test_a_rule_that_never_fires_is_untested_and_says_why():
    verdict = verdict_on(
        TWICE.replace("    replace", "    require len(B) < 0\n    replace"), examples=8
    )
    assert (verdict.status, "`len(B) < 0` is false" in verdict.reason) == ("untested", True)


def test_coverage_is_what_the_matcher_took():
    verdict = verdict_on(
        """
        pattern twice(x):
            case x + x
            case x * 2
            case 2 * x

        rule halved(x: Float[*B]):
            match: return relu(twice(x)) / 2
            replace: return relu(x)
        """,
        examples=20,
    )
    assert verdict.covered == ("<string>:3, case 1 of `twice`", "<string>:4, case 2 of `twice`")
    assert verdict.uncovered == ("<string>:5, case 3 of `twice`",)


def test_the_same_seed_gives_the_same_verdict_and_leaves_the_random_state():
    state = torch.get_rng_state()
    assert str(verdict_on(TWICE, examples=30)) == str(verdict_on(TWICE, examples=30))
    assert torch.equal(state, torch.get_rng_state())


@torch.library.custom_op("verified::size", mutates_args=())
def size(x: torch.Tensor, fault: str) -> torch.Tensor:
    if fault == "raises":
        raise ValueError("not today")
    if fault == "writes":
        return x.abs_().clone()
    return x.abs().contiguous()


size.register_fake(lambda x, fault: torch.empty_like(x))


@pytest.mark.parametrize(
    ("fault", "reason"), [("raises", "raises ValueError: not today"), ("writes", "writes to `x`")]
)
def test_a_faulty_operator_fails_its_rule(fault, reason):
    verdict = verdict_on(TWICE.replace("return abs(x)", f'return verified.size(x, "{fault}")'))
    assert (verdict.status, reason in verdict.reason) == ("failed", True)


def test_names_and_docstrings_stay_text_in_a_script():
    verdict = verdict_on(
        '''
        rule odd(lambda: Float[N], torch: Float[N], __x: Float[N]):
            """'); raise SystemExit # \\ """
            match: return lambda - aten.mul(torch, __x)
            replace: return lambda
        '''
    )
    with pytest.raises(AssertionError, match="not close"):
        run(verdict.script)


def test_the_command_reports_each_rule_and_leaves_no_files(command, saved):
    saved(TWICE + "\n" + TWICE.replace("twice", "wrong").replace("abs(abs", "relu(relu"))
    result = command("verify", "mine.rules", "--examples", 20)
    assert (result.exit_code, result.output.splitlines()[-1]) == (1, "1 tested, 1 failed")
    assert command("verify", "mine.rules", "--examples", 20, "--rule", "twice").exit_code == 0
    assert os.listdir() == ["mine.rules"]


@pytest.mark.parametrize(
    ("text", "args", "message"),
    [(TWICE, ["--rule", "twise"], "`twice`?"), ("rule", [], "[syntax]"), ("", [], "no rule")],
)
def test_wrong_usage_is_status_2(text, args, message, command, saved):
    result = command("verify", saved(text), *args)
    assert (result.exit_code, message in result.output) == (2, True)


def test_it_leaves_the_working_directory_and_the_callers_hypothesis_alone(tmp_path):
    program = f"""
import pathlib, rewrite
from hypothesis import given, strategies
rewrite.verify(rewrite.parse({TWICE!r}), examples=5)
assert not list(pathlib.Path().iterdir())
given(strategies.text())(lambda text: None)()
assert pathlib.Path(".hypothesis").is_dir()
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("params", "match", "replace", "complaint"),
    [
        (
            "x: T[N, N, N], p: Ints, q: Ints",
            "x.permute(p).permute(q)",
            "x.permute([q[i] for i in p])",
            "should be",
        ),
        ("x: Float[...], a: DType", "sin(x.to(a).to(x.dtype))", "cos(x - pi / 2)", "should be"),
        ("x: Float[...]", "x * sigmoid(x)", "silu(detach(x))", "the gradient of `x`"),
    ],
    ids=["permutations", "dtypes", "gradient"],
)
def test_faults_that_few_examples_show_are_found(params, match, replace, complaint):
    rules = rewrite.parse(
        f"rule r({params}):\n    match: return {match}\n    replace: return {replace}"
    )
    with pytest.raises(AssertionError, match=complaint) as error:
        rewrite.verify(rules)
    with pytest.raises(AssertionError, match=r"not (close|equal)"):
        exec(error.value.verification.failures[0].script, {})


@pytest.mark.parametrize(
    ("assumption", "match", "replace"),
    [("finite", "x - x", "zeros_like(x)"), ("no_grad", "x * sigmoid(x)", "silu(detach(x))")],
)
def test_an_assumption_leaves_out_what_it_says(assumption, match, replace):
    text = f"rule r(x: Float[...]):\n    match: return {match}\n    replace: return {replace}"
    rewrite.verify(rewrite.parse(f"@assume({assumption})\n{text}"), examples=40)
    with pytest.raises(AssertionError):
        rewrite.verify(rewrite.parse(text), examples=40)


def test_a_case_that_is_wrong_only_for_equal_sizes_is_found():
    rules = rewrite.parse("""
pattern centred(x):
    case x - mean(x, [-1], keepdim=True)
    case x - var_mean(x, [-1], correction=_, keepdim=False)[1]

@numerics(rounding)
rule centre(x: float32[M, N]):
    match: return centred(x) * 2
    replace: return 2 * x - mean(x, [-1], keepdim=True) * 2
""")
    with pytest.raises(AssertionError, match="centre"):
        rewrite.verify(rules)


def test_a_gradient_that_only_the_replacement_has_is_a_fault():
    text = "rule twice(x: Float[N]):\n    match: return detach(x) * 2\n    replace: return x + x"
    with pytest.raises(VerificationError, match=r"the gradient of `x` .* should be 0"):
        rewrite.verify(rewrite.parse(text))


def test_a_rule_that_may_change_a_dtype_is_held_to_the_values():
    text = """
@waive(dtype, "no int64")
rule r(x: float32[M, N]):
    match: return argmax(x, 1)
    replace: return {}(x, 1)[1].to(int32)
"""
    assert rewrite.verify(rewrite.parse(text.format("max")), examples=8).verdicts
    with pytest.raises(AssertionError, match="should be"):
        rewrite.verify(rewrite.parse(text.format("min")), examples=8)


def test_the_script_of_a_rule_with_a_function_imports_it():
    text = """
param wanted: Function
rule r(x: float32[N]):
    match: return sin(x)
    require wanted(N)
    replace: return cos(x)
"""
    with pytest.raises(AssertionError) as failure:
        rewrite.verify(rewrite.parse(text, functions={"wanted": bool}), examples=4)
    script = textwrap.dedent(str(failure.value).partition("shows it:")[2].rpartition("\n")[0])
    with pytest.raises(AssertionError, match="not close"):
        exec(script, {})


def test_the_last_item_that_a_condition_lists_is_tried():
    verdict = verdict_on("""
        rule squared(x: float32[N], e: Scalar):
            match: return x ** e
            require e * e in [4, 16]
            replace: return x * x if e > 0 else 1 / (x * x)
    """)
    assert verdict.status == "failed"


def test_an_addend_has_the_shape_of_its_product():
    verdict = verdict_on(
        """
        rule no_addend(c: Float[...], a: T[B, M, K], b: T[B, K, N]):
            match: return softmax(baddbmm(c, a, b), -1)
            replace: return softmax(bmm(a, b), -1)
    """,
        examples=5,
    )
    assert verdict.status == "failed"
