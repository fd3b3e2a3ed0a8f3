"""Draw examples for a rule with Hypothesis, theme by theme and then case by case."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import hypothesis
import torch
from hypothesis import configuration, strategies

from rewrite.compiler.analysis import SPELLINGS
from rewrite.compiler.terms import Pattern, Rule
from rewrite.diagnostics import short_place
from rewrite.tools.generate import cases, recipes
from rewrite.tools.generate.cases import Alternative
from rewrite.tools.generate.choices import Stuck
from rewrite.tools.generate.eager import quietly
from rewrite.tools.generate.programs import Example
from rewrite.tools.generate.recipes import Recipe, Theme
from rewrite.tools.generate.search import generate, neighbours, variations
from rewrite.tools.verify.script import script
from rewrite.tools.verify.trial import Outcome, Trial, try_program
from rewrite.tools.verify.verdicts import Verdict

EXAMPLES = 100
_MAX_SHRINKS = 120
_MAX_EMPTY_HANDED = 3
_VARIED = 2
_EXPLORED_FROM = 50  # examples; fewer ask for a quick answer


class _Wrong(Exception):
    """Tells Hypothesis that an example fails."""


@contextlib.contextmanager
def _scratch_home() -> Iterator[None]:
    """Hypothesis would leave a .hypothesis folder in the caller's working directory."""
    before = vars(configuration).get("__hypothesis_home_directory")  # it has no getter
    with tempfile.TemporaryDirectory() as scratch:
        configuration.set_hypothesis_home_dir(scratch)
        try:
            yield
        finally:
            configuration.set_hypothesis_home_dir(before)


@_scratch_home()
def verify_rule(
    rule: Rule,
    examples: int = EXAMPLES,
    seed: int = 0,
    imports: Sequence[str] = (),
    aims: Sequence[Alternative] | None = None,
    on_failure: Callable[[Trial], object] = bool,
) -> Verdict:
    """`aims` are the alternatives to cover, by default all that the rule has.

    `on_failure` gets the smallest trial that has failed, if one has.
    """
    run = _Run(rule, seed)
    every = cases.alternatives(rule) if aims is None else aims
    # What `@` and `.mT` match is tried too, but most of it is beside the point of any one rule.
    own = [a for a in every if not (isinstance(a.owner, Pattern) and a.owner.name in SPELLINGS)]
    with contextlib.suppress(_Wrong):
        for theme in recipes.THEMES:
            if not ("finite" in rule.assumptions and "non-finite" in theme.values):
                run.draw(theme, math.ceil(examples * theme.share))
        run.vary(examples)
        run.explore(None, examples // _EXPLORED_FROM * 25 // 2)
        for aim in every:
            if aim in own:
                run.cover(aim, max(2, examples // 25))
                run.explore(aim, examples // _EXPLORED_FROM * 6 * isinstance(aim.owner, Pattern))
            elif not run.taken[aim]:
                run.draw(recipes.DISTINCT, 1, aim)
        # Where programs are hard to find, most draws are skipped. Make up for some of them.
        if 0 < run.counts[Outcome.AGREED] < (enough := examples // 3):
            run.draw(recipes.DISTINCT, examples, None, lambda: run.counts[Outcome.AGREED] >= enough)
    counts, failure = run.counts, run.failure
    if failure:
        on_failure(failure)
    return Verdict(
        rule=rule.name,
        span=rule.span,
        numerics=rule.numerics,
        examples=counts[Outcome.AGREED],
        empty=counts[Outcome.EMPTY],
        all_nan=counts[Outcome.ALL_NAN],
        skipped=counts[Outcome.SKIPPED],
        covered=tuple(f"{short_place(a.span)}, {a}" for a in own if run.taken[a]),
        uncovered=tuple(f"{short_place(a.span)}, {a}" for a in own if not run.taken[a]),
        reason=failure.reason if failure else run.why_untested(),
        script=script(rule, failure, imports) if failure else "",
    )


class _Run:
    """The trials of one rule so far, and the smallest that has failed."""

    def __init__(self, rule: Rule, seed: int) -> None:
        self.rule, self.seed = rule, seed
        self.counts: Counter[Outcome] = Counter()
        self.taken: Counter[Alternative] = Counter()
        self.obstacles: Counter[str] = Counter()
        self.failure: Trial | None = None
        self._trials: dict[Hashable, Trial] = {}
        self._agreed: list[Example] = []
        self._examples: dict[Alternative | None, Example] = {}
        self._shrinks = self._rounds = self._empty_handed = 0

    def cover(self, aim: Alternative, times: int) -> None:
        """Aim at an alternative until the matcher has taken it often enough, or it seems unable."""
        self._empty_handed = 0

        def is_done() -> bool:
            hopeless = self._empty_handed >= _MAX_EMPTY_HANDED and not self.taken[aim]
            return self.taken[aim] >= times or hopeless

        for theme in (recipes.DISTINCT, recipes.EQUAL, recipes.QUIRKY):
            self._empty_handed = min(self._empty_handed, _MAX_EMPTY_HANDED - 1)
            if not is_done():
                self.draw(theme, 2 * times, aim, is_done)

    def explore(self, aim: Alternative | None, most: int) -> None:
        """Take a plain program by way of `aim`, and change that case's choices one at a time."""
        for theme in recipes.PLAIN if most else ():
            usual = self._examples.pop(aim, None)
            self.draw(theme, 3, aim, lambda: aim in self._examples)
            if program := self._examples.pop(aim, usual):
                self._try_all(itertools.islice(neighbours(self.rule, program, aim), most))

    def _try_all(self, programs: Iterable[Example]) -> None:
        for program in quietly(lambda: list(programs)):
            self._stop_if_failed(quietly(functools.partial(self._tried, program)))

    def _stop_if_failed(self, trial: Trial) -> None:
        if trial.outcome is Outcome.FAILED:
            self.failure = trial  # Hypothesis runs the smallest failure last
            raise _Wrong

    def vary(self, most: int) -> None:
        """Try the small discrete choices in full, on a few programs that have agreed."""

        def size(program: Example) -> tuple[bool, bool, int, bool]:
            """Three axes are the fewest on which two permutations differ in their order."""
            first = program.inputs[0].meta["val"] if program.inputs else torch.empty(0)
            return (
                min(first.shape, default=0) < 2,
                first.dim() != 3,
                -len(program.origin[0].discrete),
                first.dtype != torch.float32,
            )

        agreed = [p for p in self._agreed if p.origin[0].discrete and p.recipe.values == "ordinary"]
        by_dtype = {
            str([x.meta["val"].dtype for x in p.inputs]): p
            for p in sorted(agreed, key=size, reverse=True)
        }
        for program in sorted(by_dtype.values(), key=size)[:_VARIED]:
            self._try_all(variations(self.rule, program, most))

    def draw(
        self,
        theme: Theme,
        count: int,
        aim: Alternative | None = None,
        is_done: Callable[[], bool] = bool,
    ) -> None:
        self._rounds += 1

        @hypothesis.seed(self.seed * 100_003 + self._rounds)
        @hypothesis.settings(
            max_examples=count,
            database=None,
            deadline=None,
            phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(_recipes(theme))
        def agrees(recipe: Recipe) -> None:
            if self.failure or not is_done():
                self._check(recipe, aim)

        try:
            agrees()
        except _Wrong:
            self._simplify(aim)
            raise

    def _simplify(self, aim: Alternative | None) -> None:
        """Hypothesis shrinks within a theme. Small sizes and whole numbers read better still."""
        self._shrinks = 0
        changes: list[dict[str, Any]] = [{"sizes": (2,)}, {"rank": 0}, {"values": "whole"}]
        for change in changes:
            assert self.failure and self.failure.program
            recipe = self.failure.program.recipe
            if "sizes" not in change or min(recipe.sizes) > 1:
                with contextlib.suppress(_Wrong):
                    self._check(dataclasses.replace(recipe, **change), aim)

    def _check(self, recipe: Recipe, aim: Alternative | None) -> None:
        if (recipe, aim) not in self._trials:
            if self._shrinks >= _MAX_SHRINKS:
                return
            self._trials[recipe, aim] = quietly(lambda: self._try(recipe, aim))
        self._stop_if_failed(self._trials[recipe, aim])

    def _try(self, recipe: Recipe, aim: Alternative | None) -> Trial:
        try:
            program = generate(self.rule, recipe, aim)
        except Stuck as stuck:
            self._empty_handed += 1
            self._shrinks += bool(self.failure)
            return self._counted(Trial(Outcome.SKIPPED, f"no program was found: {stuck.reason}"))
        trial = self._tried(program)
        self._agreed += [program] * (trial.outcome is Outcome.AGREED and aim is None)
        if trial.outcome is Outcome.AGREED and (aim is None or aim in trial.taken):
            self._examples[aim] = program
        return trial

    def _tried(self, program: Example) -> Trial:
        if (key := program.identity()) not in self._trials:
            self._shrinks += bool(self.failure)
            self._trials[key] = self._counted(try_program(self.rule, program))
        return self._trials[key]

    def _counted(self, trial: Trial) -> Trial:
        if not self.failure:
            self.counts[trial.outcome] += 1
            self.taken.update(trial.taken)
            if trial.outcome is Outcome.SKIPPED:
                self.obstacles[trial.reason] += 1
        return trial

    def why_untested(self) -> str:
        if self.counts[Outcome.AGREED]:
            return ""
        if self.counts[Outcome.EMPTY] or self.counts[Outcome.ALL_NAN]:
            return (
                "it fired only where the results are empty or all NaN, so no values were compared"
            )
        return f"it never fired; most often, {self.obstacles.most_common(1)[0][0]}"


@strategies.composite
def _recipes(draw: strategies.DrawFn, theme: Theme) -> Recipe:
    return theme.recipe(lambda options, count: draw(_several(options, count)))


@functools.cache
def _several(options: Sequence[Any], count: int) -> strategies.SearchStrategy[Sequence[Any]]:
    return strategies.tuples(*[strategies.sampled_from(options)] * count)
