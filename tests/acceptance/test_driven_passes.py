"""The passes in examples/passes that need Python: a function, a phase or an operator."""

import pytest
import torch
from torch.testing import assert_close

import rewrite
from examples.passes import fuse_then_lower, measured_choice, precision_by_name, prepack
from rewrite.tools.lint.run import lint
from tests.engine.support import calls, optimized


@pytest.mark.parametrize("sign, count", [(1, 1), (-1, 0)])
def test_the_clock_chooses_the_order(sign, count):
    function, inputs = measured_choice.build()
    rules = measured_choice.rules(lambda m, k, n, dtype: sign * m * k * n)
    assert len(optimized(function, *inputs, rules=rules).report.applied) == count


def test_the_real_clock_times_each_set_of_sizes_once():
    function, inputs = measured_choice.build()
    measured_choice.seconds.cache_clear()
    report = optimized(function, *inputs, rules=measured_choice.rules()).report
    assert len(report.applied) + len(report.declined) == 1
    assert measured_choice.seconds.cache_info()[:2] == (0, 4)


@pytest.mark.parametrize("keep, low", [("head", ["body.0", "body.2"]), ("body", ["head"])])
def test_precision_follows_the_modules_name(keep, low):
    model, (x,) = precision_by_name.build()
    result = rewrite.optimize(model, (x,), rules=precision_by_name.rules(keep), freeze=True)
    assert [done.place.module for done in result.report.applied] == low
    got = result.module(x)
    for layer in map(model.get_submodule, low):
        layer.bfloat16().register_forward_pre_hook(lambda _, args: args[0].bfloat16())
        layer.register_forward_hook(lambda _, args, y: y.float())
    assert_close(got, model(x))


def test_lowering_follows_fusing():
    function, inputs = fuse_then_lower.build()
    result = optimized(function, *inputs, rules=fuse_then_lower.rules())
    assert result.report.counts == {"rms_norm": 2, "plain_rms_norm": 2}
    assert set(calls(result.module)) == {"mul", "mean", "add", "rsqrt"}
    with pytest.raises(rewrite.RuleError, match="undo each other"):
        rewrite.optimize(function, inputs, rules=rewrite.RuleSet(fuse_then_lower.rules()))


def test_weights_are_packed_once_and_again_after_a_change():
    model, (x,) = prepack.build()
    result = optimized(model, x, rules=prepack.rules(), freeze=True)
    assert result.report.counts == {"prepack": 2} and "pack" not in calls(result.module)
    options = {"rules": prepack.rules(), "freeze": True}
    compiled = torch.compile(model, backend="rewrite", options=options)
    with torch.no_grad():
        for _ in range(2):
            assert_close([result.module(x), compiled(x)], [model(x)] * 2)
            assert rewrite.compile_reports()[-1].counts == {"prepack": 2}
            model[0].weight.mul_(2)


@pytest.mark.long
def test_their_rules_lint_clean(tmp_path):
    texts = measured_choice.RULES, precision_by_name.RULES, prepack.RULES
    for text in texts:
        (path := tmp_path / "pass.rules").write_text(text)
        assert lint([path]) == []
