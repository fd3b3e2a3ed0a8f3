"""Draw examples for a rule: theme by theme, at the edges of sizes and values, and case by case."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from rewrite.compiler.analysis import SPELLINGS
from rewrite.compiler.terms import Pattern, Rule
from rewrite.diagnostics import short_place
from rewrite.tools.generate import cases, recipes, search
from rewrite.tools.generate.cases import Alternative
from rewrite.tools.generate.programs import Example
from rewrite.tools.verify.options import Options
from rewrite.tools.verify.run import Run, Wrong
from rewrite.tools.verify.script import script
from rewrite.tools.verify.trial import Outcome, Trial
from rewrite.tools.verify.verdicts import Verdict

EXAMPLES = 100
MAX_RANK = 6
_MAX_EMPTY_HANDED = 3
_HOPELESS = 30  # draws aimed at cases, after which a rule that has never fired is given up
_MAX_SWEEP_CALLS = 1024
_VARIED = 2
_EXPLORED_FROM = 50  # examples; fewer ask for a quick answer
_DEFAULTS = Options()
_COUNTS_TO = {torch.bfloat16: (256,), torch.float16: (2048, 32768), torch.int8: (256,)}


def verify_rule(
    rule: Rule,
    examples: int = EXAMPLES,
    seed: int = 0,
    imports: Sequence[str] = (),
    options: Options = _DEFAULTS,
    aims: Sequence[Alternative] | None = None,
    on_failure: Callable[[Trial], object] = bool,
) -> Verdict:
    """`aims` are the alternatives to cover, by default all that the rule has.

    `on_failure` gets the smallest trial that has failed, if one has.
    """
    run = Run(rule, examples, seed, options)
    every = cases.alternatives(rule) if aims is None else aims
    # What `@` and `.mT` match is tried too, but most of it is beside the point of any one rule.
    own = [a for a in every if not (isinstance(a.owner, Pattern) and a.owner.name in SPELLINGS)]
    with contextlib.suppress(Wrong):
        for given in options.inputs_for(rule):
            _follow(run, given)
        for aim in aims or ():
            _cover(run, aim, 1)
        for theme in recipes.THEMES:
            if not ("finite" in rule.assumptions and "non-finite" in theme.values):
                run.draw(theme, math.ceil(examples * theme.share))
        _vary(run)
        _explore(run, None, examples // _EXPLORED_FROM * 25 // 2)
        for aim in every:
            if (
                not run.counts[Outcome.AGREED]
                and run.counts[Outcome.SKIPPED] > examples + _HOPELESS
            ):
                break
            if aim in own:
                _cover(run, aim, max(2, examples // 25))
                _explore(run, aim, examples // _EXPLORED_FROM * 6 * isinstance(aim.owner, Pattern))
            elif not run.taken[aim]:
                run.draw(recipes.DISTINCT, 1, aim)
        # Where programs are hard to find, most draws are skipped. Make up for some of them.
        if 0 < run.counts[Outcome.AGREED] < (enough := examples // 3):
            run.draw(recipes.DISTINCT, examples, None, lambda: run.counts[Outcome.AGREED] >= enough)
        plain = _stretch(run)
        _probe(run)
        _lengthen(run, plain)
    counts, failure = run.counts, run.failure
    if failure:
        on_failure(failure)
    is_tested = counts[Outcome.AGREED] and not run.unused_example
    is_exact = rule.numerics == "exact" and not options.is_lossy
    return Verdict(
        rule=rule.name,
        span=rule.span,
        status="failed" if failure else "tested" if is_tested else "untested",
        reason=failure.reason if failure else "" if is_tested else run.why_untested(),
        script=script(rule, failure, imports, is_exact) if failure else "",
        numerics=rule.numerics,
        tolerance=(options.rtol, options.atol) if options.is_lossy else None,
        examples=counts[Outcome.AGREED],
        empty=counts[Outcome.EMPTY],
        all_nan=counts[Outcome.ALL_NAN],
        skipped=counts[Outcome.SKIPPED],
        crashes=run.crashes,
        covered=tuple(f"{short_place(a.span)}, {a}" for a in own if run.taken[a]),
        uncovered=tuple(f"{short_place(a.span)}, {a}" for a in own if not run.taken[a]),
        tried={var.name: run.tried[var.name] for var in rule.variables if var.name in run.tried},
        exhaustive=tuple(run.exhaustive),
    )


def _follow(run: Run, given: Mapping[str, Any]) -> None:
    """Try one of the author's examples, along a few paths."""
    themes = recipes.PLAIN, *[recipes.DISTINCT] * 3
    drawn = (replace(run.recipe(t, not at), given=given) for at, t in enumerate(themes))
    trials = [run.checked(run.generated(recipe, None)) for recipe in drawn]
    if all(trial.outcome is Outcome.SKIPPED for trial in trials):
        number = [example is given for example in run.options.inputs].index(True) + 1
        run.unused_example = f"it does not fire on your example {number}: {trials[0].reason}"


def _cover(run: Run, aim: Alternative, times: int) -> None:
    """Aim at an alternative until the matcher has taken it often enough, or it seems unable."""
    run.empty_handed = 0

    def is_done() -> bool:
        hopeless = run.empty_handed >= _MAX_EMPTY_HANDED and not run.taken[aim]
        return run.taken[aim] >= times or hopeless

    for theme in (recipes.DISTINCT, recipes.EQUAL, recipes.QUIRKY):
        run.empty_handed = min(run.empty_handed, _MAX_EMPTY_HANDED - 1)
        run.draw(theme, 2 * times, aim, is_done)


def _explore(run: Run, aim: Alternative | None, most: int) -> None:
    """Take a plain program by way of `aim`, and change that case's choices one at a time."""
    themes = [recipes.PLAIN, recipes.PLAIN_EQUAL]
    themes += [recipes.PLAIN_TWICE] * bool(aim and aim.is_recursive)
    for theme in themes if most and (aim is None or run.taken[aim]) else ():
        usual = run.latest.pop(aim, None)
        run.draw(theme, 3, aim, lambda: aim in run.latest)
        if program := run.latest.pop(aim, usual):
            run.try_all(search.neighbours(run.rule, program, aim), most)


def _vary(run: Run) -> None:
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

    agreed = sorted((p for p, _ in run.agreed if p.origin[0].discrete), key=size)
    for program in _distinct(agreed, _dtypes)[:_VARIED]:
        run.try_all(search.variations(run.rule, program, run.examples), run.examples)


def _stretch(run: Run) -> list[Example]:
    """Take a plain program to each number, dtype and rank. Gives it in each dtype."""
    drawn = [p for p, _ in run.agreed if p.origin[0].aim is None and not p.recipe.given]
    if not drawn or run.examples < _EXPLORED_FROM // 2:
        return []
    rule, plain = run.rule, min(drawn, key=_oddness)
    run.try_all(search.renumbered(rule, plain), run.examples // 4)
    for rank in range(MAX_RANK + 1) if "rank" in plain.origin[0].asked else ():
        run.try_all(search.converted(rule, plain, rank=rank, sizes=(2, 3, 2)))
    dtypes = (*recipes.FLOATS, *recipes.INTEGERS)
    trials = [
        t for dtype in dtypes for t in run.try_all(search.converted(rule, plain, dtype=dtype))
    ]
    return _distinct([plain, *(trial.program for trial in trials)], _dtypes)


def _lengthen(run: Run, programs: Sequence[Example]) -> None:
    """Try long sizes on the first program, and on the others where their dtype stops counting."""
    most = run.examples // 12
    ends = [end for pair in run.options.ranges.values() for end in pair]
    marks = {n for n in (*cases.numbers(run.rule), *ends) if type(n) is int and 3 < n <= 2**16}
    near = [(n, step) for n in sorted(marks)[-most:] for step in (-1, 0, 1, n + 1)]
    limits = search.LONG_SIZES[: 1 if run.examples < _EXPLORED_FROM else None]
    for limit, step in sorted({(0, 0), (1, 0), *near, *((limit, 1) for limit in limits)}):
        for at, program in enumerate(programs):
            if not at or (step == 1 and limit in _COUNTS_TO.get(program.recipe.dtype, ())):
                for trial in run.try_all(search.resized(run.rule, program, limit, step), most):
                    run.try_data(trial, run.values(trial).probes())


def _probe(run: Run) -> None:
    """Run extreme data through a program for each dtype, and for each case."""
    agreed = sorted(run.agreed, key=lambda pair: _oddness(pair[0]))
    trials, most = [trial for _, trial in agreed], math.ceil(run.examples / 10)
    chosen = _distinct(trials, lambda trial: _dtypes(trial.program))[:most]
    if run.examples >= _EXPLORED_FROM:
        numbers = _distinct(trials, lambda trial: trial.program.numbers)
        chosen += sorted(numbers, key=lambda trial: 0 not in trial.program.numbers)[: most // 2]
        chosen += [next((t for t in trials if a in t.taken), trials[0]) for a in run.taken]
    for trial in _distinct(chosen, id):
        run.try_data(trial, run.values(trial).probes())
    swept = [trial for trial in trials if run.values(trial).can_sweep]
    swept.sort(key=lambda trial: not run.values(trial).is_exhaustive)
    by_dtype = _distinct(swept, lambda trial: _dtypes(trial.program))
    by_case = _distinct(swept, lambda trial: (_dtypes(trial.program), trial.taken))
    by_call = _distinct(swept, lambda trial: (_dtypes(trial.program), *trial.program.lines()))
    for trial in _distinct(by_dtype + by_case + by_call, id)[: run.examples // 4]:
        _sweep(run, trial)


def _sweep(run: Run, small: Trial) -> None:
    assert small.program
    size = 2**14 // max(1, small.tensors[0].numel()) * max(small.tensors[0].shape, default=1)
    longer = run.try_all(search.resized(run.rule, small.program, size), 1)
    large = next((trial for trial in longer if run.values(trial).can_sweep), small)
    values = run.values(large)
    data = list(itertools.islice(values.sweep(), _MAX_SWEEP_CALLS + 1))
    try:
        trials = run.try_data(large, data[:_MAX_SWEEP_CALLS])
    except Wrong:
        failure = run.failure
        if failure and failure.place and len(failure.place) == failure.tensors[0].dim():
            pairs = zip(small.tensors, failure.tensors, strict=False)
            run.try_data(small, [[x[failure.place].expand_as(y).clone() for y, x in pairs]])
        raise
    is_whole = len(trials) == len(data) and all(
        trial.tensors is x for trial, x in zip(trials, data, strict=True)
    )
    if values.is_exhaustive and is_whole and large.program:
        named = ", ".join(map(_typed, large.program.inputs))
        limits = " in range" * any(x.target in run.options.ranges for x in large.program.inputs)
        limits += ", where the match is defined" * any(trial.left_out for trial in trials)
        run.exhaustive[named + limits] = None


def _distinct(items: Iterable[Any], key: Callable[[Any], Hashable]) -> list[Any]:
    """The first item for each key."""
    found: dict[Hashable, Any] = {}
    for item in items:
        found.setdefault(key(item), item)
    return list(found.values())


def _dtypes(program: Example) -> frozenset[torch.dtype]:
    return frozenset(tensor.dtype for tensor in program.held)


def _oddness(program: Example) -> tuple[int, ...]:
    """Least for a program in float32 with a few axes of distinct sizes, and no quirks."""
    shapes = [leaf.meta["val"].shape for leaf in program.inputs]
    return (
        any(not shape or 1 in shape for shape in shapes),
        len(_dtypes(program) - {torch.float32, torch.bool}),
        any(number in (0, 1) for number in program.recipe.scalars),
        len(program.origin[0].unusual()),
        abs(program.recipe.rank - 1),
        -len({size for shape in shapes for size in shape}),
    )


def _typed(leaf: Any) -> str:
    return f"{leaf.target}: {str(leaf.meta['val'].dtype).removeprefix('torch.')}"
