"""Calls with effects, which no rule may touch unless it has the waiver for their kind."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from torch.fx import Node

from rewrite.compat.operators import OpOverload
from rewrite.engine.apply.building import Replacement
from rewrite.engine.apply.writes import between
from rewrite.engine.match.matches import Match
from rewrite.ops import effects
from rewrite.values import Declined, title


def check_calls(calls: Iterable[Node], match: Match) -> None:
    for node in calls:
        if effects.effect_of(node) is effects.Effect.EFFECT and not _is_waived(node, match):
            reason = f"`{title(node)}` has an effect, or draws random numbers"
            raise Declined("effect", reason + _hint(node))


def check_replacement(match: Match, replacement: Replacement) -> None:
    for call in replacement.calls:
        if not isinstance(call.target, OpOverload) and not effects.functionalized(call):
            continue
        acts = effects.effect_of(call) is effects.Effect.EFFECT and not _is_waived(call, match)
        if acts or (effects.written_by(call) and not match.rule.new_writes.calls):
            reason = f"the replacement's `{title(call)}` has an effect"
            raise Declined("effect", reason + _hint(call))


def used(
    match: Match, replacement: Replacement, erased: Collection[Node], before: Node
) -> list[str]:
    """The waivers for effects that a rewrite needs. Effects of one kind still keep their order."""
    kinds = {kind: None for call in replacement.calls if (kind := effects.waiver_for(call))}
    for node in match.covered:
        if (kind := effects.waiver_for(node)) and kind in match.rule.waivers:
            kinds[kind] = None
            if node not in erased:
                raise Declined("shared", f"`{title(node)}` has an effect, and cannot run twice")
            for other in between(node, before):
                if other not in erased and effects.waiver_for(other) == kind != "asserts":
                    raise Declined("effect", f"`{title(node)}` cannot move past `{title(other)}`")
    return list(kinds)


def _is_waived(call: object, match: Match) -> bool:
    return effects.waiver_for(call) in match.rule.waivers


def _hint(call: object) -> str:
    kind = effects.waiver_for(call)
    return f"; a rule needs `@waive({kind}, ...)` for that" if kind else ""
