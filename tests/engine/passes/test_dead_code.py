import subprocess
import sys

import pytest
import torch
from torch import randn

import rewrite
from tests.engine.support import calls, rule, traced

aten = torch.ops.aten
LIBRARY = torch.library.Library("dead_code_tests", "DEF")
for name in ("unknown", "pure", "logs"):
    LIBRARY.define(f"{name}(Tensor x) -> Tensor")
    LIBRARY.impl(name, torch.clone, "CompositeExplicitAutograd")
ours = torch.ops.dead_code_tests
rewrite.declare_effects(ours.pure, False)
rewrite.declare_effects(ours.logs.default)


def after_a_rewrite(op, *args):
    """The calls of a graph that has an unused call of `op`, once a rule has fired in it."""
    module = traced(lambda x: x.neg().neg().sin(), randn(3))
    (x,) = module.graph.find_nodes(op="placeholder")
    with module.graph.inserting_after(x):
        module.graph.call_function(op, (x, *args))
    assert rewrite.apply(module, rule("-(-x)", "x")).applied
    return calls(module)


@pytest.mark.parametrize(
    "op, args",
    [
        (torch.ops._c10d_functional.wait_tensor.default, ()),
        (torch.ops._c10d_functional.all_reduce.default, ("sum", "0")),
        (aten.rand_like.default, ()),
        (aten.dropout.default, (0.5, True)),
        (aten._assert_async.default, ()),
        (aten.zero_.default, ()),
        (ours.unknown.default, ()),
        (ours.logs.default, ()),
    ],
)
def test_an_unused_call_with_an_effect_stays(op, args):
    assert op._opname in after_a_rewrite(op, *args)


@pytest.mark.parametrize(
    "op, args",
    [(aten.cos.default, ()), (aten.dropout.default, (0.5, False)), (ours.pure.default, ())],
)
def test_an_unused_pure_call_goes(op, args):
    assert after_a_rewrite(op, *args) == ["sin"]


@pytest.mark.parametrize("name, fires", [("unknown", 1), ("logs", 0)])
def test_a_rule_may_replace_an_unknown_operator_but_not_one_with_effects(name, fires):
    module = traced(lambda x: getattr(ours, name)(x), randn(3))
    assert len(rewrite.apply(module, rule(f"dead_code_tests.{name}(x)", "x")).applied) == fires


def test_effects_do_not_depend_on_what_has_been_imported():
    script = """
import sys, torch
from rewrite.ops.effects import Effect, effect_of
graph = torch.fx.Graph()
x = graph.placeholder("x")
node = graph.call_function(torch.ops._c10d_functional.wait_tensor.default, (x,))
assert "torch.distributed._functional_collectives" not in sys.modules
assert effect_of(node) is Effect.EFFECT
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_declaring_effects_needs_an_operator():
    with pytest.raises(TypeError, match=r"torch\.ops\.mylib\.my_op"):
        rewrite.declare_effects("mylib.my_op")
