"""An ordered set of rules, without duplicates."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator

from rewrite.compiler.canonical import canonical_head, canonical_text
from rewrite.compiler.terms import Rule
from rewrite.diagnostics import did_you_mean, fault

_TEXTS: weakref.WeakKeyDictionary[Rule, tuple[str, str]] = weakref.WeakKeyDictionary()


def texts(rule: Rule) -> tuple[str, str]:
    """The canonical text of a rule's match and conditions, and of the whole rule."""
    if rule not in _TEXTS:
        _TEXTS[rule] = canonical_head(rule), canonical_text(rule)
    return _TEXTS[rule]


def by_match(rules: Iterable[Rule]) -> list[list[Rule]]:
    """The rules in order, grouped with those that match and require the same."""
    groups: dict[str, list[Rule]] = {}
    for rule in rules:
        groups.setdefault(texts(rule)[0], []).append(rule)
    return list(groups.values())


class RuleSet:
    """Rules in the order in which they are tried. Join sets with `+`.

    Of two rules that say the same, the first is kept. Two that match the same and replace it
    differently are a `RuleError`.
    """

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        groups = by_match(rules)
        for first, *others in groups:
            for rule in (rule for rule in others if texts(rule) != texts(first)):
                message = (
                    f"`{rule.name}` at {rule.span} matches the same as `{first.name}` at "
                    f"{first.span}, but replaces it differently"
                )
                raise fault("conflict", message, rule.span, "keep one, or add a condition")
        self._rules = tuple(group[0] for group in groups)

    @property
    def names(self) -> list[str]:
        return [rule.name for rule in self._rules]

    def only(self, *names: str) -> RuleSet:
        """The rules with these names."""
        self._check(names)
        return RuleSet(rule for rule in self if rule.name in names)

    def without(self, *names: str) -> RuleSet:
        """The rules with other names."""
        self._check(names)
        return RuleSet(rule for rule in self if rule.name not in names)

    def _check(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.names:
                hint = did_you_mean(name, self.names, f"there are: {', '.join(self.names)}")
                raise ValueError(f"no rule `{name}`; {hint}")

    def __add__(self, other: RuleSet) -> RuleSet:
        if not isinstance(other, RuleSet):
            return NotImplemented
        return RuleSet((*self, *other))

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)

    def __repr__(self) -> str:
        return f"RuleSet({', '.join(self.names)})"
