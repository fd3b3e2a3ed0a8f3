"""Change a recipe's choices until they give a program."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import random
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from rewrite.compiler.terms import Rule
from rewrite.tools.generate.cases import Alternative, alternatives
from rewrite.tools.generate.choices import Choices, Stuck
from rewrite.tools.generate.eager import eager_builder
from rewrite.tools.generate.families import Families
from rewrite.tools.generate.programs import Example
from rewrite.tools.generate.recipes import Recipe

_PATIENCE = 60  # attempts without getting further
_MAX_ATTEMPTS, _NEAR_ATTEMPTS = 400, 6
# The odds of going on from an attempt that got less far, and from one with more quirks.
_STEP_BACK, _LESS_PLAIN = 0.15, 0.2
_SIMPLIFY = 0.2  # the odds that the next attempt drops quirks, and does not draw a choice again
_UNTHINNED_CASES = 15  # in a rule with more, fewer of them leave the plain path at once


def generate(rule: Rule, recipe: Recipe, aim: Alternative | None = None) -> Example:
    """A program that should match, by way of `aim`. Raises `Stuck` if none is found."""
    return _search(rule, aim, Choices(recipe, _density(rule)), {}, _MAX_ATTEMPTS)


def neighbours(rule: Rule, program: Example, aim: Alternative | None) -> Iterator[Example]:
    """This program on other data, and then with one other choice in the case that it aims at."""
    yield replace(program, recipe=replace(program.recipe, values="whole"))
    choices, keys = program.origin
    coarse = choices.copy()
    coarse.recipe = replace(program.recipe, dtype=torch.bfloat16, values="small")
    for other in (coarse, *choices.neighbours()):
        with contextlib.suppress(Stuck):
            yield _search(rule, aim, other, keys, _NEAR_ATTEMPTS)


def _search(
    rule: Rule, aim: Alternative | None, choices: Choices, keys: dict[Hashable, int], attempts: int
) -> Example:
    builder = eager_builder()
    stuck = furthest = None
    repairs: list[Choices] = []
    trial, deadline, rng = choices, _PATIENCE, choices.random
    for attempt in range(attempts):
        try:
            return Families(rule, aim, trial, builder, keys).program()
        except Stuck as error:
            found = error.with_traceback(None)
        if furthest is None or found.position > furthest.position:
            furthest, deadline = found, attempt + _PATIENCE
        if attempt > deadline:
            break
        further = stuck is None or found.position > stuck.position
        level = stuck is not None and found.position == stuck.position
        is_plain = len(trial.unusual()) <= len(choices.unusual())
        # A step back, now and then, leaves a path on which there is no way forward.
        wanders = rng.random() < (1.0 if level else _STEP_BACK) * (1.0 if is_plain else _LESS_PLAIN)
        if further or (wanders and not repairs):
            is_new = stuck is None or (found.found, found.wanted) != (stuck.found, stuck.wanted)
            choices, stuck = trial, found
            repairs = list(choices.repairs(found)) if further or is_new else []
        if repairs:
            trial = repairs.pop(0)
        else:
            trial = choices.simplified() if rng.random() < _SIMPLIFY else choices.changed()
    assert furthest is not None
    raise furthest


def variations(rule: Rule, program: Example, most: int) -> Iterator[Example]:
    """The program with each choice of axes, permutations and dtypes for the rule's variables.

    If there are more than `most` combinations, that many are drawn.
    """
    choices, keys = program.origin
    every = choices.discrete
    combinations: Iterable[Sequence[Any]] = itertools.product(*every.values()) if every else ()
    if math.prod(map(len, every.values())) > most:
        rng = random.Random(program.recipe.seed)
        combinations = ([rng.choice(options) for options in every.values()] for _ in range(most))
    for values in combinations:
        trial = choices.with_values(dict(zip(every, values, strict=True)))
        with contextlib.suppress(Stuck):
            yield Families(rule, None, trial, eager_builder(), keys).program()


@functools.lru_cache(maxsize=64)
def _density(rule: Rule) -> float:
    return min(1.0, _UNTHINNED_CASES / (1 + len(alternatives(rule))))
