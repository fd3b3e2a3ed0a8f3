"""The function behind `rewrite.programs`: a Hypothesis strategy of programs that rules match."""

from __future__ import annotations

import functools
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import hypothesis
import torch
from hypothesis import strategies
from torch import Tensor
from torch.fx import GraphModule

from rewrite.compiler.ruleset import RuleSet
from rewrite.compiler.terms import Rule
from rewrite.engine.report import Report
from rewrite.patterns.loader import load
from rewrite.tools.generate import recipes, search, trace
from rewrite.tools.generate.eager import quietly
from rewrite.tools.generate.recipes import Ranges, Recipe
from rewrite.tools.verify.api import warm_up
from rewrite.tools.verify.closeness import are_finite, copied, rounds
from rewrite.tools.verify.options import Options
from rewrite.tools.verify.trial import original
from rewrite.tools.verify.values import Values

_ATTEMPTS = 5


@dataclass(frozen=True)
class Sample:
    """A program on which `rule` has fired. Both graphs take the `inputs` in order."""

    rule: str
    inputs: dict[str, Tensor]
    original: GraphModule
    rewritten: GraphModule
    report: Report
    text: str

    def run(self) -> tuple[list[Tensor], list[Tensor]]:
        """The results of the rewritten graph and of the original, each on a copy of the inputs."""
        got, want = (
            list(graph(*map(copied, self.inputs.values())))
            for graph in (self.rewritten, self.original)
        )
        return got, want

    def __repr__(self) -> str:
        inputs = (f"{name} = {tensor!r}" for name, tensor in self.inputs.items())
        return "\n".join([f"<a program for `{self.rule}`", *inputs, self.text + ">"])

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(repr(self))  # Hypothesis would print each field


def programs(
    rules: RuleSet | str | os.PathLike[str], ranges: Ranges | None = None
) -> strategies.SearchStrategy[Sample]:
    """A Hypothesis strategy of programs on which one of the rules fires, with their inputs.

    `ranges` is as for `verify`. Nothing is compared: that is left to your test.

    >>> import hypothesis, rewrite
    >>> strategy = rewrite.programs(rewrite.builtin().only("silu"))
    >>> hypothesis.find(strategy, lambda program: True, settings=hypothesis.settings(
    ...     phases=[hypothesis.Phase.generate], database=None)).rule
    'silu'
    """
    chosen = list(rules if isinstance(rules, RuleSet) else load(rules))
    if not chosen:
        raise ValueError("drawing programs takes at least one rule")
    options = Options(ranges={} if ranges is None else ranges)
    options.check(chosen)
    warm_up()  # or Hypothesis would find the first draw too slow
    return _samples(tuple(chosen), options)


@strategies.composite
def _samples(draw: strategies.DrawFn, rules: Sequence[Rule], options: Options) -> Sample:
    rule = draw(strategies.sampled_from(rules))
    for _ in range(_ATTEMPTS):
        theme = draw(strategies.sampled_from(recipes.THEMES))
        recipe = theme.recipe(lambda items, count: draw(_several(items, count)))
        extreme = draw(strategies.none() | strategies.integers(0, 255))
        recipe = replace(recipe, ranges=options.ranges)
        if sample := quietly(functools.partial(_sample, rule, recipe, extreme, options)):
            return sample
    hypothesis.reject()


@functools.cache
def _several(items: Sequence[Any], count: int) -> strategies.SearchStrategy[Sequence[Any]]:
    """One draw for all of them, since each step of shrinking has to trace a program."""
    if count == 1:
        return strategies.tuples(strategies.sampled_from(items))
    seeds = strategies.integers(1, 2**16)
    mixed = seeds.map(lambda seed: random.Random(seed).choices(items, k=count))
    return strategies.just([items[0]] * count) | mixed


@torch.no_grad()
def _sample(
    rule: Rule, recipe: Recipe, extreme: int | None, options: Options, reads: bool = False
) -> Sample | None:
    try:
        program = search.generate(rule, recipe)
        if reads:
            program = program.with_readers()
        tensors = original(rule, program, options).tensors
        if extreme is not None and recipe.values == "ordinary":
            probes = [tensors, *Values(rule, program, tensors, rounds(rule, options)).probes()]
            tensors = probes[extreme % len(probes)]
        results = program.run(list(map(copied, tensors)))
        before, after = (trace.traced(program, tensors) for _ in range(2))
    except Exception:  # no program was found, or PyTorch refuses it
        return None
    if "finite" in rule.assumptions and not are_finite([*tensors, *results]):
        return None
    if not (done := trace.Rewritten(after, program, tensors, [rule])).fired:
        is_hidden = trace.needs_readers(program, done.report)
        return _sample(rule, recipe, extreme, options, reads=True) if is_hidden else None
    inputs = {program.names[leaf]: x for leaf, x in zip(program.inputs, tensors, strict=True)}
    return Sample(rule.name, inputs, before, after, done.report, "\n".join(program.lines()))
