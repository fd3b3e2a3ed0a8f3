import json
import re
import textwrap
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rewrite
from rewrite.compiler.axes import axis_variables
from rewrite.compiler.builtins.constants import DTYPES
from rewrite.tools.lint import codes
from rewrite.tools.lint.checks.conditions import never_true
from rewrite.tools.lint.run import lint

FIXTURES = Path(__file__).with_name("lint")
SMALL = Path(__file__).parents[1] / "dsl" / "small.rules"
TWICE = "rule twice(x: T[*B]):\n    match: return abs(abs(x))\n    replace: return abs(x)\n"
SPARE = TWICE.replace("T[*B]", "T[*B], s: Scalar")


def found(*paths):
    return [finding.code for finding in lint(paths)]


@pytest.mark.parametrize("code", [*codes.FAULTS, *codes.CHECKS])
def test_each_code_has_its_expected_output(code, command, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    result = command("lint", f"{code}.rules")
    assert result.exit_code == 1
    assert f"[{code}]" in result.output
    assert result.output == (FIXTURES / f"{code}.txt").read_text("utf-8")


def test_every_code_in_the_source_is_listed():
    files = (path.read_text("utf-8") for path in Path(rewrite.__file__).parent.rglob("*.py"))
    text = "".join(file for file in files if "from rewrite.diagnostics import" in file)
    used = set(re.findall(r'\b(?:fault|Diagnostic|_warning)\(\s*"([a-z-]+)"', text))
    assert len(used) > 25
    assert used <= {*codes.FAULTS, *codes.CHECKS}


def test_the_built_in_rules_and_the_core_of_the_language_are_clean(command):
    result = command("lint", "builtin", SMALL)
    assert result.exit_code == 0, result.output
    assert result.output.startswith("no findings")


def test_duplicates_and_conflicts_are_found_across_files(saved):
    first = saved(TWICE, "a.rules")
    assert found(first, saved(TWICE.replace("x", "y"), "b.rules")) == ["duplicate-rule"]
    other = TWICE.replace("return abs(x)", "return abs(-x)")
    assert found(first, saved(other, "c.rules")) == ["conflict"]


def test_rules_are_compared_with_the_built_in_ones(saved):
    rule = """
        rule mine(a: T[..., M, K], b: T[..., K, N]):
            match: return a @ b
            require K == 1
            replace: return {}
    """
    (finding,) = lint([saved(rule.format("b * a"))])
    assert (finding.code, "outer_product" in finding.message) == ("duplicate-rule", True)
    assert found(saved(rule.format("a * b * 1"))) == ["conflict"]


def test_a_rule_is_shadowed_by_a_built_in_one_that_takes_part_of_its_match(saved):
    rule = """
        @stage({})
        @numerics(exact)
        rule mine(x: Float[*B]):
            match: return relu(x * sigmoid(x))
            replace: return silu(relu(x))
    """
    (finding,) = lint([saved(rule.format(1))])
    assert (finding.code, "`silu`" in finding.message) == ("shadowed", True)
    assert found(saved(rule.format(0))) == []


def test_a_general_rule_after_a_special_one_is_not_shadowed(saved):
    special = TWICE.replace("twice", "special").replace("*B", "N")
    assert found(saved(f"{special}\n{TWICE}")) == []


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (SPARE.replace("):", "):  # lint: ignore[unused-variable]"), []),
        ("# lint: ignore[shadowed, unused-variable]\n@numerics(exact)\n" + SPARE, []),
        ("# lint: ignore[shadowed]\n" + SPARE, ["unused-variable"]),
        (SPARE + "# lint: ignore[unused-variable]\n", ["unused-variable"]),
        (SPARE.replace("):", '):\n    """# lint: ignore[unused-variable]"""'), ["unused-variable"]),
    ],
)
def test_a_comment_silences_one_code_at_one_place(text, left, saved):
    assert found(saved(text)) == left


def test_a_comment_after_a_decorator_silences_a_finding_there(saved):
    special = TWICE.replace("    replace", "    require len(B) == 1\n    replace")
    text = f"{special}@variant(again, len(B) == 1){{}}\n{TWICE.replace('twice', 'general')}"
    assert found(saved(text.format(""))) == ["duplicate-rule"]
    assert found(saved(text.format("  # lint: ignore[duplicate-rule]"))) == []


def test_an_import_that_only_a_sign_calls_is_used(saved):
    saved("pattern neg(x):\n    case x * -1\n", "signs.rules")
    assert found(saved("from signs import neg\n" + TWICE)) == ["unused-import"]
    assert found(saved("from signs import neg\n" + TWICE.replace("abs(abs(x))", "abs(-x)"))) == []


def test_fold_may_use_the_shape_of_any_tensor(saved):
    rule = """
        rule mine(x: T[N], w: frozen T[N]):
            match: return x - w - 1
            replace: return x - fold(w + x.new_ones(x.shape))
    """
    assert found(saved(rule)) == []


def impossible(condition):
    rule = f"""
        rule mine(x: T[M, N], s: Scalar, d: Int, on_: Flag, w: T[N] = None):
            match: return mean(add(x, w, alpha=s), [d], keepdim=on_)
            require {condition}
            replace: return x
    """
    (checked,) = rewrite.parse(textwrap.dedent(rule))
    return bool(list(never_true(checked.requires, axis_variables(*checked.outputs))))


@pytest.mark.parametrize(
    "condition",
    [
        "M * N < 0",
        "2 * M == 7",
        "M > 3 and M < 4",
        "M % 4 == 4",
        "M % 2 == 1 and M == 2 * N",
        "M in [1, 2] and M > 2",
        "s > 1 and not s > 0",
        "T == float16 and T in [float32, float64]",
        "on_ and not on_",
        "only_value(w) and not only_value(w)",
        "x is None",
        "d == 1 and d < 1",
        "(M + N) * 2 != 2 * M + 2 * N",
    ],
)
def test_a_contradiction_is_found(condition):
    assert impossible(condition)


@pytest.mark.parametrize(
    "condition",
    [
        *("s > 3 and s < 4", "s != s", "w is None", "M < 0 or N > 5"),
        *("d < 0", "d == -1 and d == 1", "d > 0 and d < -1"),
        "only_value(w) and only_value(w) > 1",
    ],
)
def test_a_condition_that_can_hold_is_let_be(condition):
    assert not impossible(condition)


_SUMS = st.recursive(
    st.sampled_from(["M", "N", "0", "1", "2", "3"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner)
        | st.builds("({} {} 3)".format, inner, st.sampled_from(["%", "//"]))
    ),
    max_leaves=4,
)
_SIGNS = st.sampled_from(["<", "<=", "==", "!=", ">", ">="])


@settings(max_examples=60)
@given(st.lists(st.tuples(_SUMS, _SIGNS, _SUMS), min_size=1, max_size=3), *[st.integers(0, 6)] * 2)
def test_a_condition_with_a_witness_is_never_called_impossible(comparisons, m, n):
    texts = [" ".join(parts) for parts in comparisons]
    true = [text if eval(text, {"M": m, "N": n}) else f"not {text}" for text in texts]
    assert not impossible(" and ".join(true))


def test_json_keeps_names_as_text(command, saved):
    name = 'a "b", \x1b[31m.rules'
    saved(SPARE, name)
    (record,) = json.loads(command("lint", "--format", "json", name).output)
    place = [record[key] for key in ("file", "line", "column", "end_column")]
    assert (record["code"], place) == ("unused-variable", [name, 1, 22, 23])
    assert "\x1b" not in command("lint", name).output


def test_github_annotations_are_one_escaped_line_each(command, saved):
    saved(SPARE, "a,b.rules")
    assert command("lint", "--format", "github", "a,b.rules").output == (
        "::warning file=a%2Cb.rules,line=1,col=22,endLine=1,endColumn=23,title=unused-variable"
        "::`s` is declared and never used%0Aremove it\n"
    )


def test_import_registers_operators(command, saved):
    saved(TWICE.replace("return abs(x)", "return linted.size(x)"))
    library = """
        import torch

        @torch.library.custom_op("linted::size", mutates_args=())
        def size(x: torch.Tensor) -> torch.Tensor:
            return x.abs()

        size.register_fake(torch.empty_like)
    """
    saved(library, "linted_ops.py")
    assert "unknown-operator" in command("lint", "mine.rules").output
    assert command("lint", "mine.rules", "--import", "linted_ops").exit_code == 0


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["missing.rules"], "missing.rules: No such file"),
        (["."], "holds no .rules file"),
        ([SMALL, "--import", "absent_ops.py"], "as in --import absent_ops"),
    ],
)
def test_wrong_usage_is_status_2(args, message, command, saved):
    result = command("lint", *args)
    assert (result.exit_code, message in result.output) == (2, True)


@pytest.mark.parametrize("dtype", sorted({str(dtype)[6:] for dtype in DTYPES.values()}))
def test_a_rule_on_any_dtype_lints_clean(dtype, saved):
    rule = f"rule twice(x: {dtype}[N]):\n    match: return neg(neg(x))\n    replace: return x\n"
    assert found(saved(rule)) == []
