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
from rewrite.tools.generate.cases import Alternative, alternatives, has_grouped_product, numbers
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
LONG_SIZES = (256, 2048, 32768)
"""Where bfloat16 and float16 stop counting exactly, and int16 ends."""
MAX_LONG_ELEMENTS = 1 << 20
_UNTHINNED_CASES = 15  # in a rule with more, fewer of them leave the plain path at once


def generate(rule: Rule, recipe: Recipe, aim: Alternative | None = None) -> Example:
    """A program that should match, by way of `aim`. Raises `Stuck` if none is found."""
    if has_grouped_product(rule):  # PyTorch traces it only in bfloat16, in rows of 16 bytes
        sizes = tuple(8 * size for size in recipe.sizes)
        recipe = replace(recipe, dtype=torch.bfloat16, sizes=sizes)
    return _search(rule, aim, Choices(recipe, _density(rule)), {}, _MAX_ATTEMPTS)


def neighbours(rule: Rule, program: Example, aim: Alternative | None) -> Iterator[Example]:
    """This program on other data, and then with one other choice in the case that it aims at."""
    yield replace(program, recipe=replace(program.recipe, values="whole"))
    choices, keys = program.origin
    coarse = choices.copy()
    coarse.recipe = replace(program.recipe, dtype=torch.bfloat16, values="small")
    for other in (coarse, *choices.neighbours(aim.numbers if aim else ())):
        with contextlib.suppress(Stuck):
            yield _search(rule, aim, other, keys, _NEAR_ATTEMPTS)


def converted(rule: Rule, program: Example, **changes: Any) -> Iterator[Example]:
    """The program with another dtype, rank or other sizes, if there is one close to it."""
    choices, keys = program.origin
    other = choices.copy()
    other.recipe = replace(program.recipe, **changes)
    for key, stream in choices.asked.items():
        if stream in changes:
            del other.taken[key]
    with contextlib.suppress(Stuck):
        yield _search(rule, choices.aim, other, keys, 2 * _NEAR_ATTEMPTS)


def resized(rule: Rule, program: Example, limit: int, step: int = 1) -> Iterator[Example]:
    """The program with one size at a time set to `limit + step`, or else to a multiple past it."""
    choices, keys = program.origin
    for key in [key for key, stream in choices.asked.items() if stream == "sizes"]:
        old = choices.values[key] or 1
        for size in dict.fromkeys((limit + step, old * (limit // old + 1) if step > 0 else limit)):
            other = choices.with_values({key: size})
            other.recipe = replace(program.recipe, values="long")
            with contextlib.suppress(Stuck):
                found = _search(rule, choices.aim, other, keys, 1)
                if found.signature() == program.signature() and found.lines() == program.lines():
                    break
                if all(x.numel() <= MAX_LONG_ELEMENTS for x in found.held):
                    yield found
                break


def renumbered(rule: Rule, program: Example) -> Iterator[Example]:
    """The program with one of the rule's numbers at a time on each side of each of its literals."""
    choices, keys = program.origin
    marks = [n for n in numbers(rule) if n not in (0, 1, -1) and 1e-4 < abs(n) < 1e5]
    ends = [end for pair in program.recipe.ranges.values() for end in pair if math.isfinite(end)]
    for number in (*ends, *(n + step for n in marks for step in (1, 0, -1)), -1, 0, 300):
        for key, kind in choices.numbers.items():
            if kind == "Scalar" or (kind == "Int" and type(number) is int):
                with contextlib.suppress(Stuck):
                    yield _search(rule, choices.aim, choices.with_values({key: number}), keys, 1)


def _search(
    rule: Rule, aim: Alternative | None, choices: Choices, keys: dict[Hashable, int], attempts: int
) -> Example:
    builder, choices.aim = eager_builder(), aim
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
            is_new = stuck is None or found.hints != stuck.hints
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
