"""A name in a type is a dtype, a device, a variable or a reported typo."""

import pytest
import torch

import rewrite
from tests.engine.support import optimized, rule

DTYPES = sorted(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))


def negation(params):
    return rule("-(-x)", "x * 1", params)


def fires(rules, x):
    return bool(optimized(lambda x: torch.neg(-x), x, rules=rules).report.applied)


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_and_alias_of_torch_is_a_name(name):
    (checked,) = rule("-x", "x", f"x: {name}[N]", f"require x.dtype == {name}")
    assert checked.params[0].declared.type.dtype.value == getattr(torch, name)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "half", "double", "long", "float", "uint16"])
def test_a_dtype_takes_only_itself(name):
    assert fires(negation(f"x: {name}[N]"), torch.randn(3)) == (name == "float")


@pytest.mark.parametrize(
    ("wide", "narrow", "holds"),
    [
        *(("complex64", "int16", True), ("complex64", "int32", False)),
        *(("complex64", "float32", True), ("float32", "complex64", False)),
        *(("float32", "int16", True), ("float32", "int32", False), ("float16", "bool", True)),
    ],
)
def test_a_dtype_holds_another_only_if_it_has_all_its_values(wide, narrow, holds):
    rules = rule("-(-x)", "x * 1", more=f"require holds({wide}, {narrow}) == {holds}")
    assert fires(rules, torch.randn(3))


def test_a_dtype_that_is_left_at_its_default_is_matched():
    @torch.library.custom_op("defaults::cast", mutates_args=())
    def cast(x: torch.Tensor, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return x.to(dtype)

    cast.register_fake(lambda x, dtype=torch.bfloat16: x.to(dtype))
    for dtype, params in (("bfloat16", "x"), ("d", "x, d: DType")):
        rules = rule(f"defaults.cast(x, {dtype})", f"x.to({dtype})", params)
        assert optimized(lambda x: cast(x), torch.randn(3), rules=rules).report.applied


@pytest.mark.parametrize("step", [0, 1])
def test_a_slice_cannot_step_by_zero(step):
    assert fires(rule("-(-x)", f"x[::{step}] * 1", "x"), torch.randn(3)) == bool(step)


def test_a_float8_rule_fires_on_float8():
    rules = rule("-x.to(double)", "(-x.to(half)).to(double)", "x: float8_e4m3fn[N]")
    x = torch.randn(3).to(torch.float8_e4m3fn)
    result = rewrite.optimize(lambda x: -x.double(), (x,), rules=rules)
    assert result.report.counts == {"mine": 1} and torch.equal(result.module(x), -x.double())


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *(("flaot16", "float16"), ("float23", "float32"), ("bflaot16", "bfloat16")),
        *(("flot32", "float32"), ("int46", "int64"), ("Float16", "float16"), ("fp16", "float16")),
        *(("bf16", "bfloat16"), ("i64", "int64"), ("u8", "uint8"), ("flaot", "float")),
        *(("Flaot", "Float"), ("Interger", "Integer"), ("FloatTensor", "Float"), ("hlaf", "half")),
        *(("fp8_e5m2", "float8_e5m2"), ("float8_e4m3", "float8_e4m3fn"), ("Double", "double")),
    ],
)
@pytest.mark.parametrize("params", ["x: {0}[N]", "x: {0}[N], y: {0}[N] = None"])
def test_a_misspelt_dtype_is_an_error(written, meant, params):
    with pytest.raises(rewrite.RuleError, match=f"did you mean `{meant}`") as caught:
        negation(params.format(written))
    assert caught.value.code == "unknown-type"


@pytest.mark.parametrize("device", ["gpu", "cdua", "CUDA", "cuda0", "cpuu", "cud"])
def test_a_misspelt_device_is_an_error(device):
    with pytest.raises(rewrite.RuleError, match=f"no device `{device}`"):
        negation(f"x: T[N] on {device}")


@pytest.mark.parametrize(("device", "fired"), [("xla", False), ("dev", True), ("d", True)])
def test_a_device_is_a_kind_or_a_variable(device, fired):
    assert fires(negation(f"x: T[N] on {device}"), torch.randn(3)) == fired


@pytest.mark.parametrize(
    "name", ["t", "dt", "dtype", "f", "fp", "acc", "wide", "in_t", "float_t", "in1", "t2", "tensor"]
)
def test_a_lower_case_dtype_variable_stays_one(name):
    assert fires(negation(f"x: {name}[N]"), torch.randn(3))


def test_a_word_near_a_dtype_is_a_variable_if_it_is_used_as_one():
    with pytest.raises(rewrite.RuleError, match="did you mean `float`"):
        negation("x: flat[N]")
    assert fires(rule("-(-x)", "(x * 1).to(flat)", "x: flat[N]"), torch.randn(3))
    assert fires(negation("x: fp16[N], fp16: DType"), torch.randn(3))


def test_a_variable_a_size_or_a_step_may_hide_an_alias():
    rules = rewrite.parse("""
rule mine(long: T[short], float: Scalar):
    match:
        double = long + long
        return double * float
    require short > 1
    replace:
        half = long * float
        return half * 2
""")
    assert optimized(lambda x: (x + x) * 3, torch.randn(3), rules=rules).report.applied


@pytest.mark.parametrize(
    "params",
    ["x: T[N @ transposed(x), K], N: Int", "x: T[x.ndim]", "x: T[y.ndim], y: T[x.ndim]"],
)
def test_a_type_cannot_depend_on_its_own_variable(params):
    with pytest.raises(rewrite.RuleError, match="depends on `x` itself"):
        rewrite.parse(
            f"from builtin import transposed\n"
            f"rule r({params}):\n    match: return -x\n    replace: return x\n"
        )


@pytest.mark.parametrize(("number", "fired"), [(2, True), (3, False)])
def test_a_match_reads_an_attribute_of_a_variable_of_any_rank(number, fired):
    rules = rule("x + x.ndim", "x - -x.ndim")
    report = optimized(lambda x: x + number, torch.randn(3, 4), rules=rules).report
    assert bool(report.applied) == fired
