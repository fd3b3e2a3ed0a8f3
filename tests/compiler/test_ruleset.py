"""Joining, numbering, loading and pickling rule sets, and the caller's functions."""

import copy
import operator
import pickle
import sys

import pytest
import torch
from torch import randn
from torch.testing import assert_close

import rewrite
from examples.passes import prepack
from tests.engine.support import calls, optimized, refusals, rule, traced

TO_COS, TO_SIN = rule("sin(x)", "cos(x)", name="a"), rule("cos(x)", "sin(x)", name="b")
ASKING = """
param wanted: Function
rule r(x: T[*B, N], d: Int):
    match: return softmax(x, d)
    require {}
    replace: return exp(log_softmax(x, d))
"""
PARTS = "pattern twice(x):\n    case x + x\n"
USES = """
from {} import twice
from builtin import scaled
param wanted: Function
param least: Int = 0
rule doubled(x: Float[N], s: Scalar):
    match: return twice(x)
    require wanted(N, least)
    replace: return x * 2
"""


def made(rules, function=lambda x: x.sin().sin().sin()):
    module = traced(function, randn(3))
    report = rewrite.apply(module, rules)
    return calls(module), {done.number: done.place for done in report.applied}


def test_an_earlier_phase_does_not_run_again():
    assert made(TO_COS.then(TO_SIN))[0] == ["sin"] * 3
    assert made(TO_COS.then(TO_SIN).then(TO_COS))[0] == ["cos"] * 3
    with pytest.raises(rewrite.RuleError, match="undo each other"):
        made(TO_COS + TO_SIN)


def test_a_phase_runs_all_its_stages_first():
    late = rewrite.parse("@stage(5)\nrule c(x):\n  match: return sin(x)\n  replace: return -x")
    assert made(late.then(TO_COS))[0] == ["neg"] * 3


def test_sums_and_selections_keep_the_phases():
    c = rule("-x", "x * -1", name="c")
    assert repr(c + TO_COS.then(TO_SIN) + c) == "RuleSet(c, a).then(RuleSet(b, c))"
    assert repr((c + TO_COS).then(TO_SIN).without("c")) == "RuleSet(a).then(RuleSet(b))"


def test_stopping_and_skipping_keep_the_other_numbers_and_places():
    places = made(TO_COS)[1]
    assert len(set(map(str, places.values()))) == 3
    assert made(TO_COS.stop_after(0)) == (["sin"] * 3, {})
    assert made(TO_COS.stop_after(1)) == (["sin", "sin", "cos"], {1: places[1]})
    assert made(TO_COS.skip(2)) == (["cos", "sin", "cos"], {1: places[1], 3: places[3]})
    assert made(TO_COS.then(TO_COS).skip(1).stop_after(2))[1] == {2: places[2]}
    assert made(TO_COS.then(TO_COS).skip(1))[0] == ["cos", "cos", "sin"]


def test_a_skipped_group_does_not_fire_from_another_member():
    rules = rule("[sin(x) for x in xs]", "unbind(sin(stack(xs)))", "xs: [T[N]]")

    def function(x):
        return x.sin() + (x * 2).sin() + (x * 3).sin()

    assert made(rules, function)[1] and not made(rules.skip(1), function)[1]


@pytest.mark.parametrize(
    "misuse, error",
    [
        (lambda: TO_COS.skip(0), ValueError),
        (lambda: TO_COS.stop_after("1"), TypeError),
        (lambda: TO_COS.skip(1) + TO_SIN, ValueError),
        (lambda: TO_COS.then("more.rules"), TypeError),
        (lambda: rewrite.parse("", functions=[len]), TypeError),
        (lambda: rewrite.parse("", functions={"f": len}), ValueError),
    ],
)
def test_misuse_is_refused(misuse, error):
    with pytest.raises(error, match=r"rewrite|RuleSet|function|param"):
        misuse()


def test_two_different_rules_cannot_share_a_name():
    for join in (operator.add, rewrite.RuleSet.then):
        with pytest.raises(rewrite.RuleError, match="already a different rule `a`"):
            join(TO_COS, rule("-x", "x * -1", name="a"))
    assert (TO_COS + rule("x.sin()", "x.cos()", name="a")).names == ["a"]


def test_a_built_in_name_and_one_file_with_other_params_are_no_clash():
    assert (rule("-x", "x * -1", name="silu") + rewrite.builtin()).names.count("silu") == 2
    text = "param n: Int\nrule r(x: T[n]):\n  match: return -x\n  replace: return x * -1"
    assert len(rewrite.parse(text, params={"n": 1}) + rewrite.parse(text, params={"n": 2})) == 2


def test_a_param_for_a_device_may_have_a_default():
    text = (
        "param d: Device = cpu\nrule r(x: T[N] on d):\n  match: return -x\n  replace: return x * -1"
    )
    for params, wanted in (({}, ["mul"]), ({"d": "cuda"}, ["neg"])):
        assert made(rewrite.parse(text, params=params), lambda x: -x)[0] == wanted


def test_a_later_change_to_the_list_of_a_param_changes_no_rule():
    text = "param ns: Ints\nrule r(x: T[N]):\n  match: return -x\n  require N in ns\n"
    rules = rewrite.parse(text + "  replace: return x * -1", params={"ns": (sizes := [1])})
    sizes.append(3)
    assert made(rules, lambda x: -x)[0] == ["neg"]


def test_an_assumption_that_the_engine_reads_is_part_of_the_key():
    text = "rule r(t, x):\n  match: return t + x\n  replace:\n    t.add_(x)\n    return t"
    assert rewrite.parse(text).key != rewrite.parse(f"@assume(no_grad)\n{text}").key


def asked(condition, function, **options):
    rules = rewrite.parse(ASKING.format(condition), functions={"wanted": function})
    return optimized(lambda x: x.softmax(1), randn(2, 3), rules=rules, **options).report


def test_a_function_gets_plain_values_once():
    seen = []
    report = asked("wanted(x, B, N, d, T, x.device) > 1", lambda *args: seen.append(args) or 1)
    ((x, *rest),) = seen
    assert x.is_meta and x.shape == (2, 3) and refusals(report) == {"condition"}
    assert rest == [[2], 3, -1, torch.float32, torch.device("cpu")] and type(rest[2]) is int
    assert asked("N in wanted()", lambda: (2, 3)).applied


def test_a_dynamic_size_is_not_passed():
    rules = rewrite.parse(ASKING.format("wanted(B)"), functions={"wanted": pytest.fail})
    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    result = rewrite.optimize(torch.nn.Softmax(1), (randn(2, 3),), None, rules, dynamic)
    assert refusals(result.report) == {"size"}


@pytest.mark.parametrize(
    "condition, function, message",
    [
        ("wanted(N)", None, "`wanted` is not given"),
        ("wanted(N)", 3, "`wanted` takes Function, not 3"),
        ("wanted(N)", lambda n: None, "`wanted` returned NoneType"),
        ("wanted(N)", lambda: True, "`wanted` raised TypeError"),
        ("wanted", len, "is a function, so call it"),
        ("wanted(n=N)", len, "by position"),
        ("1 in 'text'", len, "needs a string"),
    ],
)
def test_a_fault_of_a_function_is_an_error(condition, function, message):
    with pytest.raises(rewrite.RuleError, match=message):
        asked(condition, function)


def test_fold_gives_a_custom_operator_its_own_dtype_and_needs_it_pure():
    dtypes = []

    @torch.library.custom_op("folded::half", mutates_args=())
    def half(w: torch.Tensor) -> torch.Tensor:
        dtypes.append(w.dtype)
        return w / 2

    half.register_fake(torch.empty_like)
    model, x = prepack.build()
    rules = rule("linear(x, w)", "x @ fold(folded.half(w * 4).mT / 2)", "x, w: frozen T[N, K]")
    (refusal, _) = optimized(model, *x, rules=rules, freeze=True).report.declined
    assert "`half`, which is not declared pure" in refusal.reason
    rewrite.declare_effects(torch.ops.folded.half, False)
    assert len(optimized(model, *x, rules=rules, freeze=True).report.applied) == 2
    assert dtypes == [torch.float32] * 2


@pytest.fixture
def package(tmp_path, monkeypatch):
    (folder := tmp_path / "site" / "shipped" / "more").mkdir(parents=True)
    for place in (folder, folder.parent):
        (place / "__init__.py").write_text("raise SystemExit('this must not run')")
    (folder / "parts.rules").write_text(PARTS)
    (folder.parent / "uses.rules").write_text(USES.format("more.parts"))
    monkeypatch.syspath_prepend(tmp_path / "site")
    return folder.parent


def test_folders_and_packages_load_without_running_python(package):
    given = {"functions": {"wanted": operator.gt}}
    for path in (package, "pkg:shipped", "pkg:shipped.uses"):
        assert rewrite.load(path, **given).names == ["doubled"]
    rules = rewrite.parse(USES.format("shipped.more.parts"), **given)
    assert optimized(lambda x: x + x, randn(3), rules=rules).report.applied
    assert "shipped" not in sys.modules
    (package / "empty").mkdir()
    for path in ("pkg:shipped.none", "pkg:no_such_package", "pkg:", "pkg:os", package / "empty"):
        with pytest.raises(FileNotFoundError):
            rewrite.load(path)


def test_a_pickle_needs_no_file_and_keeps_everything(package):
    own = rewrite.load(package, params={"least": 2}, functions={"wanted": operator.gt})
    rules = (rewrite.builtin().only("silu") + TO_COS).then(own).skip(7).stop_after(9)
    data = pickle.dumps(rules)
    for file in package.rglob("*.rules"):
        file.unlink()
    again = pickle.loads(pickle.dumps(pickle.loads(data)))
    assert repr(again) == repr(rules) and again[0] is rules[0] and copy.deepcopy(rules) is rules
    for size, fires in ((3, True), (2, False)):
        module = traced(lambda x: x + x, x := randn(size))
        assert bool(rewrite.apply(module, again).applied) == fires
        assert_close(module(x), x + x)
