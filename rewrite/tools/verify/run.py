"""The trials of one rule: making them, counting them, and shrinking the first that fails."""

from __future__ import annotations

import functools
import itertools
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rewrite.compiler.terms import Rule
from rewrite.tools.generate import search
from rewrite.tools.generate.cases import Alternative
from rewrite.tools.generate.choices import Stuck
from rewrite.tools.generate.eager import quietly
from rewrite.tools.generate.programs import Example
from rewrite.tools.generate.recipes import Recipe, Theme
from rewrite.tools.verify.closeness import rounds
from rewrite.tools.verify.isolation import Crash, risky_step
from rewrite.tools.verify.options import Options
from rewrite.tools.verify.trial import Outcome, Trial, skipped, try_data, try_program
from rewrite.tools.verify.values import Values
from rewrite.tools.verify.verdicts import Tried


class Wrong(Exception):
    """Ends a run at its first failure."""


class Run:
    """The trials of one rule so far, and the smallest that has failed."""

    def __init__(self, rule: Rule, examples: int, seed: int, options: Options) -> None:
        self.rule, self.examples, self.options = rule, examples, options
        self.random = random.Random(seed)
        self.counts: Counter[Outcome] = Counter()
        self.taken: Counter[Alternative] = Counter()
        self.obstacles: Counter[str] = Counter()
        self.tried: dict[str, Tried] = {}
        self.exhaustive: dict[str, None] = {}
        self.failure: Trial | None = None
        self.unused_example = ""
        self.crashes = self.empty_handed = 0
        self._trials: dict[Hashable, Trial] = {}
        self.agreed: list[tuple[Example, Trial]] = []
        """On ordinary data."""
        self.latest: dict[Alternative | None, Example] = {}
        """The last program that has agreed by way of each aim."""

    def draw(
        self,
        theme: Theme,
        count: int,
        aim: Alternative | None = None,
        is_done: Callable[[], bool] = bool,
    ) -> None:
        for at in itertools.takewhile(lambda _: not is_done(), range(count)):
            trial = self.generated(self.recipe(theme, not (at or theme.share)), aim)
            if trial.outcome is Outcome.FAILED:
                self.checked(self._shrunk(trial, aim))
            if trial.program and (aim is None or aim in trial.taken):
                self.latest[aim] = trial.program

    def values(self, trial: Trial) -> Values:
        assert trial.program
        return Values(self.rule, trial.program, trial.tensors, rounds(self.rule, self.options))

    def try_data(self, agreed: Trial, data: Iterable[Sequence[Tensor]]) -> list[Trial]:
        """The trials that agree."""

        def tried(tensors: Sequence[Tensor]) -> Trial:
            trial = try_data(self.rule, agreed, tensors, self.options)
            if (
                trial.outcome is Outcome.SKIPPED
                and agreed.program
                and agreed.program.is_elementwise
            ):
                trial = try_data(self.rule, agreed, list(map(_divisible, tensors)), self.options)
            self._note(trial)
            return self.checked(trial)

        trials = quietly(lambda: list(map(tried, data)))
        return [trial for trial in trials if trial.outcome is Outcome.AGREED]

    def recipe(self, theme: Theme, is_first: bool = False) -> Recipe:
        def choose(items: Sequence[Any], count: int) -> Sequence[Any]:
            return [items[0]] * count if is_first else self.random.choices(items, k=count)

        return replace(theme.recipe(choose), ranges=self.options.ranges)

    def try_all(self, programs: Iterable[Example], most: int | None = None) -> list[Trial]:
        """The trials that agree."""
        try:
            risky_step()
            found = quietly(lambda: list(itertools.islice(programs, most)))
        except Crash as crash:
            self._note(skipped("no program was found", crash))
            return []
        trials = [self.checked(self._tried(program)) for program in found]
        return [trial for trial in trials if trial.outcome is Outcome.AGREED]

    def generated(self, recipe: Recipe, aim: Alternative | None) -> Trial:
        try:
            risky_step()
            program = quietly(functools.partial(search.generate, self.rule, recipe, aim))
        except (Stuck, Crash) as error:
            self.empty_handed += 1
            return self._counted(skipped("no program was found", error))
        return self._tried(program)

    def _tried(self, program: Example) -> Trial:
        if (key := program.identity()) in self._trials:
            return self._trials[key]
        trial = self._counted(quietly(lambda: try_program(self.rule, program, self.options)))
        if program.recipe.values != "long":
            self._trials[key] = trial
        if trial.outcome is Outcome.AGREED and program.recipe.values == "ordinary":
            self.agreed.append((program, trial))
        return trial

    def _counted(self, trial: Trial) -> Trial:
        if not self.failure:
            self.counts[trial.outcome] += 1
            self.taken.update(trial.taken if trial.outcome is Outcome.AGREED else ())
            self.obstacles[trial.reason] += trial.outcome is Outcome.SKIPPED
            self._note(trial)
        return trial

    def _note(self, trial: Trial) -> None:
        self.crashes += trial.has_crashed
        if trial.outcome is Outcome.AGREED and trial.program:
            for leaf, tensor in zip(trial.program.inputs, trial.tensors, strict=True):
                self.tried.setdefault(leaf.target, Tried()).add(tensor)

    def checked(self, trial: Trial) -> Trial:
        if trial.outcome is Outcome.FAILED:
            self.failure = trial
            raise Wrong
        return trial

    def _shrunk(self, failure: Trial, aim: Alternative | None) -> Trial:
        """Keep each simpler recipe that still fails. Each crash would cost a new process."""
        self.failure = failure
        assert failure.program
        recipe = failure.program.recipe  # a trial from the cache has an earlier one
        for change in () if failure.has_crashed else _simplifications():
            if (simpler := replace(recipe, **change(recipe))) != recipe:
                trial = self.generated(simpler, aim)
                if trial.outcome is Outcome.FAILED:
                    failure, recipe = trial, simpler
        return failure

    def why_untested(self) -> str:
        if self.unused_example:
            return self.unused_example
        if self.counts[Outcome.EMPTY] or self.counts[Outcome.ALL_NAN]:
            return (
                "it fired only where the results are empty or all NaN, so no values were compared"
            )
        return f"it never fired; most often, {self.obstacles.most_common(1)[0][0]}"


def _simplifications() -> Iterator[Callable[[Recipe], dict[str, Any]]]:
    yield lambda _: {"path": (0,)}
    yield lambda _: {"quirks": (0,)}
    yield lambda _: {"layouts": ("contiguous",)}
    yield lambda _: {"dtype": torch.float32}
    yield lambda _: {"scalars": (2.0,)}
    yield lambda recipe: {"rank": min(recipe.rank, 1)}
    yield lambda _: {"rank": 0}
    yield lambda recipe: {"sizes": tuple(min(size, 3) for size in recipe.sizes)}
    yield lambda recipe: {"sizes": tuple(min(size, 2) for size in recipe.sizes)}
    yield lambda recipe: {"sizes": (min(recipe.sizes),)}
    yield lambda _: {"values": "whole"}


def _divisible(x: Tensor) -> Tensor:
    """Without the integers at which a division raises."""
    if x.is_floating_point() or x.is_complex() or x.dtype == torch.bool:
        return x
    return x + ((x == 0) | (x == torch.iinfo(x.dtype).min))
