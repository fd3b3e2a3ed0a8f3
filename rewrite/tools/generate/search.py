"""Change a recipe's choices until they give a program."""

from __future__ import annotations

import functools
from collections.abc import Hashable

import torch

from rewrite.compiler.terms import Rule
from rewrite.tools.generate.cases import Alternative, alternatives
from rewrite.tools.generate.choices import Choices, Stuck
from rewrite.tools.generate.eager import eager_builder
from rewrite.tools.generate.generator import Generator
from rewrite.tools.generate.programs import Program
from rewrite.tools.generate.recipes import Recipe

_PATIENCE = 60  # attempts without getting further
_MAX_ATTEMPTS = 400


def generate(rule: Rule, recipe: Recipe, aim: Alternative | None = None) -> Program:
    """A program that should match, by way of `aim`. Raises `Stuck` if none is found."""
    builder, choices = eager_builder(), Choices(recipe, _density(rule))
    keys: dict[Hashable, int] = {}
    stuck = furthest = None
    repairs: list[Choices] = []
    trial, deadline, rng = choices, _PATIENCE, choices.random
    for attempt in range(_MAX_ATTEMPTS):
        try:
            with torch.no_grad():
                return Generator(rule, aim, trial, builder, keys).program()
        except Stuck as error:
            found = error.with_traceback(None)
        if furthest is None or found.position > furthest.position:
            furthest, deadline = found, attempt + _PATIENCE
        if attempt > deadline:
            break
        further = stuck is None or found.position > stuck.position
        level = stuck is not None and found.position == stuck.position
        is_plain = trial.unusual_count <= choices.unusual_count
        # A step back, now and then, leaves a path on which there is no way forward.
        wanders = rng.random() < (1.0 if level else 0.15) * (1.0 if is_plain else 0.2)
        if further or (wanders and not repairs):
            is_new = stuck is None or (found.found, found.wanted) != (stuck.found, stuck.wanted)
            choices, stuck = trial, found
            repairs = list(choices.repairs(found)) if further or is_new else []
        if repairs:
            trial = repairs.pop(0)
        else:
            trial = choices.simplified() if rng.random() < 0.2 else choices.changed()
    assert furthest is not None
    raise furthest


@functools.lru_cache(maxsize=64)
def _density(rule: Rule) -> float:
    return min(1.0, 15 / (1 + len(alternatives(rule))))
