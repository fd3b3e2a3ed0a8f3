"""Phases, the caller's functions, module paths and numbered rewrites, in every front end."""

import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import rewrite
from rewrite.frontends.inductor import InductorPass
from tests.engine.support import rule, traced
from tests.frontends.support import inductor_passes_only, total

WAYS = "optimize", "accelerate", "frozen", "explain", "training", "apply", "inductor"
BY_PATH = """
param chosen: Str
rule mark(x: T[...]):
    match:
        y = sin(x)
        return y
    require chosen in module_path(y)
    replace: return cos(x)
"""
BY_FUNCTION = """
param wanted: Function
rule mark(x: T[...], w: T[N]):
    match: return sin(x * w)
    require wanted({})
    replace: return cos(x * w)
"""


class Layer(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.w, self.breaks = nn.Parameter(torch.rand(4) + 1), breaks

    def forward(self, x):
        if self.breaks:
            torch._dynamo.graph_break()
        return (x * self.w).sin()


def layers(**options):
    return nn.Sequential(*(Layer(**options) for _ in range(3)))


def marked(model, x, *cosines):
    """What the model gives once these layers are rewritten."""
    for at, layer in enumerate(model):
        x = (x * layer.w).cos() if at in cosines else (x * layer.w).sin()
    return x


def run(way, model, x, rules):
    """The report, and the result if that front end gives one."""
    torch.compiler.reset()
    with torch.set_grad_enabled(way == "training"):
        if way == "optimize":
            result = rewrite.optimize(model, (x,), rules=rules)
            return result.report, result.module(x)
        if way == "explain":
            return rewrite.explain(model, (x,), rules=rules).report, None
        if way == "apply":
            module = torch.export.export(model, (x,)).module()
            return rewrite.apply(module, rules), module(x)
        if way == "inductor":
            with rewrite.install_inductor_pass(rules):
                y = torch.compile(model, backend=inductor_passes_only)(x)
        elif way == "training":
            y = torch.compile(model, backend="rewrite", options={"rules": rules})(x)
        else:
            y = rewrite.accelerate(model, rules, freeze=way == "frozen")(x)
            rewrite.restore(model)
    return total(), y


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("way", WAYS)
def test_each_front_end_keeps_phases_paths_and_numbers(way):
    """The second phase undoes the first in layer 2, and would in layer 1 but for the skip."""
    model, x = layers(), randn(2, 4)
    first = rewrite.parse(BY_PATH.replace("chosen in", "chosen not in"), params={"chosen": "0"})
    rules = first.then(rule("cos(x)", "sin(x)", name="undo")).skip(4)
    report, y = run(way, model, x, rules)
    made = sorted((done.number, done.rule, done.place.module) for done in report.applied)
    assert made == [(1, "mark", "2"), (2, "mark", "1"), (3, "undo", "2")]
    assert way == "explain" or torch.allclose(y, marked(model, x, 1))


def test_the_cache_tells_phases_stops_skips_and_paths_apart():
    model, x = layers(), randn(2, 4)
    mark, undo = rule("sin(x)", "cos(x)"), rule("cos(x)", "sin(x)", name="undo")
    for rules, cosines in [
        (mark, (0, 1, 2)),
        (mark.stop_after(1), (2,)),
        (mark.skip(1), (0, 1)),
        (mark.then(undo), ()),
        (undo.then(mark), (0, 1, 2)),
    ]:
        assert_close(run("accelerate", model, x, rules)[1], marked(model, x, *cosines))
    rules = rewrite.parse(BY_PATH, params={"chosen": "1"})
    assert_close(run("accelerate", model, x, rules)[1], marked(model, x, 1))
    renamed = nn.Sequential()
    for name, layer in zip("abc", model, strict=True):
        renamed.add_module(name, layer)
    assert_close(run("accelerate", renamed, x, rules)[1], model(x))


def test_a_function_is_asked_again_and_no_cache_answers_for_it():
    model, x, answer = layers(), randn(2, 4), [True]
    rules = rewrite.parse(BY_FUNCTION.format("N"), functions={"wanted": lambda n: answer[0]})
    assert_close(run("accelerate", model, x, rules)[1], marked(model, x, 0, 1, 2))
    answer[0] = False
    assert_close(run("accelerate", model, x, rules)[1], model(x))
    assert InductorPass(rules, None).uuid() is None
    assert InductorPass(rewrite.parse(BY_PATH, params={"chosen": "1"}), None).uuid() is None


@pytest.mark.parametrize("way", ["optimize", "accelerate"])
@torch.no_grad()
def test_a_function_sees_frozen_weights_and_their_changes(way):
    model, x, least = layers(), randn(2, 4), [0]
    functions = {"wanted": lambda w: w.min() > least[0]}
    rules = rewrite.parse(BY_FUNCTION.format("w"), functions=functions)
    twin = nn.Sequential(*model)
    if way == "optimize":
        fast = rewrite.optimize(twin, (x,), rules=rules, freeze=True).module
    else:
        fast = rewrite.accelerate(twin, rules, freeze=True)
    assert_close(fast(x), marked(model, x, 0, 1, 2))
    model[1].w.neg_()
    assert_close(fast(x), marked(model, x, 0, 2))


@torch.no_grad()
def test_another_model_does_not_replay_what_a_function_said():
    x, answer = randn(2, 4), [True]
    rules = rewrite.parse(BY_FUNCTION.format("N"), functions={"wanted": lambda n: answer[0]})
    options = {"rules": rules, "freeze": True}
    call = torch.compile(lambda model, x: model(x), backend="rewrite", options=options)
    assert_close(call(first := layers(), x), marked(first, x, 0, 1, 2))
    answer[0] = False
    assert_close(call(second := layers(), x), second(x))


@torch.no_grad()
def test_a_part_of_an_accelerated_model_keeps_its_path_when_called_directly():
    model, x = nn.Sequential(layers(), layers()), randn(2, 4)
    rewrite.accelerate(model, rewrite.parse(BY_PATH, params={"chosen": "1.2"}))
    assert_close([part(x) for part in model], [marked(model[0], x), marked(model[1], x, 2)])


def test_a_layer_that_is_traced_alone_has_no_path():
    model, x = layers(breaks=True), randn(2, 4)
    rules = rewrite.parse(BY_PATH.replace("chosen in", "chosen not in"), params={"chosen": "0"})
    with pytest.warns(UserWarning, match="`module_path` is not known.*mark"):
        assert_close(run("accelerate", model, x, rules)[1], model(x))


@pytest.mark.parametrize("way", ["optimize", "accelerate"])
def test_a_function_that_raises_is_named(way):
    rules = rewrite.parse(BY_FUNCTION.format("N"), functions={"wanted": lambda n: n / 0})
    with pytest.raises(rewrite.RuleError, match="`wanted` raised ZeroDivisionError") as caught:
        run(way, layers(), randn(2, 4), rules)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def is_numbered(report):
    numbers = sorted(done.number for done in report.applied)
    places = {str(done.place) for done in report.applied}
    return numbers == list(range(1, len(places) + 1)) and len(places) > 1


def test_the_stretches_of_a_training_graph_count_on():
    def function(x):
        y = x.sin()
        with torch.no_grad():
            z = x * 2
        return (y + z).sin()

    x, rules = randn(4, requires_grad=True), rule("sin(x)", "cos(x)")
    assert is_numbered(run("training", function, x, rules)[0])
    assert_close(run("training", function, x, rules.skip(2))[1], (x.cos() + x * 2).sin())


def test_the_bodies_of_control_flow_count_on():
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, lambda x: x.sin() + 1, (x.sin(),))

    assert is_numbered(rewrite.apply(traced(function, randn(3)), rule("sin(x)", "cos(x)")))
