"""Faults that show when the engine runs a rule on a few programs made from its own match."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rewrite.compiler.ruleset import by_match
from rewrite.compiler.terms import Rule, patterns_used
from rewrite.diagnostics import Diagnostic, RuleError
from rewrite.tools.generate import recipes, trace
from rewrite.tools.generate.cases import asks_about_graph
from rewrite.tools.generate.choices import Stuck
from rewrite.tools.generate.eager import quietly
from rewrite.tools.generate.programs import Example
from rewrite.tools.generate.search import generate
from rewrite.tools.lint.codes import RuleOrder, check

_SAMPLES = 4
# Before a rule is called shadowed, it gets this many chances to fire.
_CHANCES = 32
_UNMATCHED = "it does not match them; is one call written as two results, or a result only a view?"


@check(RuleOrder, "dtype-mismatch", "shape-mismatch", "endless-rewrite", "shadowed", "never-fires")
def misbehaviour(order: RuleOrder) -> list[Diagnostic]:
    together = [group[0] for group in by_match(order.together)]
    own = [rule for rule in together if rule in order.checked]
    return quietly(lambda: [found for rule in own for found in _misbehaviour(rule, together)])


def _misbehaviour(rule: Rule, together: Sequence[Rule]) -> Iterator[Diagnostic]:
    rivals: dict[Rule, None] = {}
    is_shadowed = True
    obstacles: Counter[str] | None = Counter()  # None once it has fired
    for count, program in enumerate(_samples(rule)):
        if count >= _SAMPLES and not (is_shadowed and rivals) and not obstacles:
            break
        try:
            alone = _run(program, [rule])
            among = _run(program, together) if alone and alone.fired and is_shadowed else None
        except RuleError as error:
            yield from error.diagnostics
            return
        if alone and not alone.fired and (refusal := trace.disagreement(program, alone.report)):
            code = "dtype-mismatch" if refusal.check == "dtype" else "shape-mismatch"
            yield Diagnostic(code, refusal.reason, rule.returned, f"for {program.signature()}")
            return
        if alone and obstacles is not None:
            is_told = any(refusal.check in ("frozen", "fold") for refusal in alone.report.declined)
            why = next((refusal.reason for refusal in alone.report.declined), _UNMATCHED)
            obstacles = None if alone.fired or is_told else obstacles + Counter([why])
        if among:
            is_shadowed = rule not in among.fired
            rivals.update(dict.fromkeys(among.fired[:1]))
    if obstacles and not _depends_on_the_graph(rule):
        message = f"`{rule.name}` never fires on programs made from its own match"
        hint = obstacles.most_common(1)[0][0]
        yield Diagnostic("never-fires", message, rule.span, hint, "warning")
    if is_shadowed and rivals:
        named = " or ".join(f"`{rival.name}`" for rival in rivals)
        message = f"`{rule.name}` never fires in its examples, because {named} fires first"
        hint = "put it before that rule, or at an earlier `@stage`"
        yield Diagnostic("shadowed", message, rule.span, hint, "warning")


def _depends_on_the_graph(rule: Rule) -> bool:
    """Examples seldom have the constants or the neighbours that such a rule asks for."""
    cases = (case for pattern in patterns_used(*rule.outputs) for case in pattern.cases)
    conditions = (*rule.requires, *(case.condition for case in cases))
    return any(asks_about_graph(condition.test) for condition in conditions if condition)


def _samples(rule: Rule) -> Iterator[Example]:
    rng, stuck = random.Random(0), 0
    themes = (recipes.DISTINCT, recipes.QUIRKY, *recipes.THEMES)

    def drawn(items: Sequence[Any], count: int) -> list[Any]:
        return rng.choices(items, k=count)

    plain = recipes.DISTINCT.recipe(lambda items, count: [items[0]] * count)
    for at in range(_CHANCES):
        recipe = themes[(at - 1) % len(themes)].recipe(drawn) if at else plain
        try:
            yield generate(rule, recipe)
        except Stuck:
            stuck += 1
            if stuck >= _SAMPLES:
                return


def _run(program: Example, rules: Sequence[Rule]) -> trace.Rewritten | None:
    tensors = program.tensors(positive=True)
    try:
        module = trace.traced(program, tensors)
    except Exception:  # `verify` reports a rule that has no example which can be traced
        return None
    return trace.Rewritten(module, program, tensors, rules)
