"""Give the hint `live` to the fused steps of which some rows are dead."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any

import torch

from rewrite.compat.operators import OpOverload
from rewrite.ops import effects, traits
from rewrite.runtime import lower
from rewrite.runtime.liveness.flags import LiveRows
from rewrite.runtime.liveness.needs import Needs, Terms, name_of
from rewrite.runtime.program import Program, Slot, Step, filled
from rewrite.values import leaves

MIN_STEPS = 3
"""Fewer are not worth it. Those are mostly the keys and values of one layer."""


def with_hints(program: Program) -> Program:
    """One new step computes all the hints. The steps that it depends on move before it."""
    steps = program.steps
    if sum(map(_takes_hint, steps)) < MIN_STEPS or any(map(effects.is_opaque, steps)):
        return program
    needs = Needs(program)
    last = max((slot for slot, step in needs.steps.items() if _is_barrier(step)), default=0)
    rows = {s: needs.of_rows(s) for s in needs.passed if s > last and _takes_hint(needs.steps[s])}
    skipping = {slot: terms for slot, terms in sorted(rows.items()) if terms}
    while len(skipping) >= MIN_STEPS and (found := _live_rows(needs, skipping)):
        early = _with_ancestors(needs, found[0].slots) | set(range(last + 1))
        if early.isdisjoint(skipping):
            return _reordered(program, early, *found)
        skipping = {slot: terms for slot, terms in skipping.items() if slot not in early}
    return program


def _takes_hint(step: Step) -> bool:
    return (at := _place_of_hint(step)) > 0 and step.args[at] is None


def is_hinted(step: Step) -> bool:
    return (at := _place_of_hint(step)) > 0 and step.args[at] is not None


def _place_of_hint(step: Step) -> int:
    """Among its arguments; or 0 if it has none."""
    record = lower.fused(step.target)
    return list(record.types).index("live") if record and "live" in record.types else 0


def _is_barrier(step: Step) -> bool:
    """Whether no step may move across it, or it may read more than its operands' elements."""
    if name_of(step) in traits.ASSERTS:
        return False
    if isinstance(step.target, OpOverload) and traits.addresses_storage(step.target):
        return True
    return effects.effect_of(step) is not effects.Effect.PURE or bool(effects.written_by(step))


def _live_rows(needs: Needs, skipping: dict[int, Terms]) -> tuple[LiveRows, dict[int, int]] | None:
    """With the number of each skipping step's flags. None if a size is not known early enough."""
    flags: dict[Any, int] = {}

    def number(slot: int, terms: Terms | None) -> Any:
        return terms and flags.setdefault(((*needs.shape(slot)[:-1], 1), terms), len(flags))

    numbers = {slot: number(slot, terms) for slot, terms in skipping.items()}
    partial, entries, attentions = set(skipping), dict[Slot, None](), dict[Any, None]()
    if any(term.source.multiplies for terms in skipping.values() for term in terms):
        for slot, step in needs.steps.items():
            if slot in partial or not partial.isdisjoint(step.reads()):
                partial.update([slot] if slot in needs.passed else [])
                entries |= {x: None for x in needs.passed.get(slot, ()) if x not in partial}
                if slot in needs.keys:
                    attentions[needs.keys[slot], number(slot, needs.of_rows(slot))] = None
    floats = [slot for slot in entries if needs.types[slot][0].is_floating_point]
    sources = [*(t.source for _, terms in flags for t in terms), *(keys for keys, _ in attentions)]
    # The first tensor gives the device.
    first = needs.steps[min(skipping)].args[0]
    slots = list(
        dict.fromkeys([first, *floats, *(x for source in sources for x in source.reads())])
    )
    work = sum(_work(needs, slot) for slot in skipping)
    sizes = [work, *([shape, *(list(term.digits) for term in terms)] for shape, terms in flags)]
    sizes += (list(vars(source).values()) for source in sources)
    inputs = (Slot(slot) for slot in range(min(needs.steps)))
    known = {
        n: (x, at)
        for x in (*inputs, *slots)
        if needs.types[x]
        for at, n in enumerate(needs.shape(x))
    }
    wanted = {symbol for size in leaves(sizes) for symbol in getattr(size, "free_symbols", ())}
    if not wanted <= known.keys():
        return None
    symbols = {symbol: known[symbol] for symbol in wanted}
    slots = list(dict.fromkeys([*slots, *(slot for slot, _ in symbols.values())]))
    return LiveRows(slots, symbols, work, list(flags), floats, list(attentions)), numbers


def _work(needs: Needs, slot: int) -> Any:
    """About its multiply-adds."""
    step, results = needs.steps[slot], math.prod(needs.shape(slot))
    if name_of(step) in traits.ROW_NORMS:
        return results
    if name_of(step) in traits.WEIGHTED:
        return results * needs.shape(step.args[0])[-1]
    return results * needs.shape(step.args[1])[-2]


def _with_ancestors(needs: Needs, slots: Iterable[int]) -> set[int]:
    found = set(slots)
    for slot, step in reversed(needs.steps.items()):
        if slot in found:
            found.update(step.reads())
    return found


def _reordered(
    program: Program, early: set[int], live: LiveRows, numbers: dict[int, int]
) -> Program:
    old = dict(enumerate(program.steps, program.inputs))
    # The new steps take slots past the end, until all are numbered in their new order.
    found, *hints = (Slot(max(old) + 1 + at) for at in range(1 + len(live.flags)))
    for slot, number in numbers.items():
        args, at = old[slot].args, _place_of_hint(old[slot])
        old[slot] = old[slot]._replace(args=(*args[:at], hints[number], *args[at + 1 :]))
    order = {slot: step for slot, step in old.items() if slot in early}
    order[found] = Step(live, tuple(live.slots), {})
    for at, (shape, _) in enumerate(live.flags):
        order[hints[at]] = Step(operator.getitem, (found, at), {}, (torch.bool, shape))
    order |= old
    slots = {slot: Slot(at) for at, slot in enumerate((*range(program.inputs), *order))}
    steps = [step.with_slots(slots) for step in order.values()]
    outputs = filled(program.outputs, slots)
    return Program(program.inputs, steps, outputs, lower.segments(steps), program.types)
