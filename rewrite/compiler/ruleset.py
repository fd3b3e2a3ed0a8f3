"""An ordered set of rules, without duplicates."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

from rewrite.compiler.canonical import texts
from rewrite.compiler.terms import Rule, asks
from rewrite.diagnostics import Diagnostic, RuleError, did_you_mean, fault


def by_match(rules: Iterable[Rule]) -> list[list[Rule]]:
    """The rules in order, grouped with those that match and require the same."""
    groups: dict[str, list[Rule]] = {}
    for rule in rules:
        groups.setdefault(texts(rule)[0], []).append(rule)
    return list(groups.values())


def name_clashes(rules: Iterable[Rule]) -> Iterator[Diagnostic]:
    """Built-in rules do not count, since a new one must not break a file that has its name.

    Nor does one definition that is loaded twice, with other params.
    """
    named: dict[str, Rule] = {}
    for rule in (rule for rule in rules if not rule.origin.is_builtin):
        first = named.setdefault(rule.name, rule)
        if first.span != rule.span and texts(first) != texts(rule):
            message = f"there is already a different rule `{rule.name}`, at {first.span}"
            yield Diagnostic("duplicate-name", message, rule.span, "rename one of them")


class RuleSet(Sequence[Rule]):
    """Rules in the order in which they are tried. Join sets with `+`, or in phases with `then`.

    Of two rules in one phase that say the same, the first is kept. Two that match the same and
    replace it differently are a `RuleError`, and so are two different rules with one name.
    """

    def __init__(
        self,
        rules: Iterable[Rule] = (),
        *later: Iterable[Rule],
        last: int | None = None,
        skipped: Iterable[int] = (),
    ) -> None:
        self.phases = tuple(map(_distinct, (rules, *later)))
        self.last, self.skipped = last, tuple(sorted(set(skipped)))
        self._rules = tuple(dict.fromkeys(rule for phase in self.phases for rule in phase))
        for clash in name_clashes(self._rules):
            raise RuleError(clash)

    @property
    def names(self) -> list[str]:
        return [rule.name for rule in self._rules]

    @cached_property
    def key(self) -> str | None:
        """Equal for sets that rewrite alike. None if a caller's function has a say in that."""
        if self.asking("ask"):
            return None
        phases = [
            [(r.name, r.stage, r.numerics, sorted(r.assumptions), texts(r)) for r in phase]
            for phase in self.phases
        ]
        return repr((phases, self.last, self.skipped))

    def asking(self, function: str) -> list[str]:
        """The names of the caller's own rules that call this function of the language."""
        return [rule.name for rule in self if not rule.origin.is_builtin and asks(rule, function)]

    def only(self, *names: str) -> RuleSet:
        """The rules with these names."""
        return self._selected(names, True)

    def without(self, *names: str) -> RuleSet:
        """The rules with other names."""
        return self._selected(names, False)

    def _selected(self, names: Sequence[str], is_kept: bool) -> RuleSet:
        for name in names:
            if name not in self.names:
                hint = did_you_mean(name, self.names, f"there are: {', '.join(self.names)}")
                raise ValueError(f"no rule `{name}`; {hint}")
        phases = [[r for r in phase if (r.name in names) == is_kept] for phase in self.phases]
        return RuleSet(*phases, last=self.last, skipped=self.skipped)

    def then(self, later: RuleSet) -> RuleSet:
        """These rules until none fires, and after them only the `later` ones.

        >>> import rewrite
        >>> rewrite.builtin().only("gelu").then(rewrite.builtin().only("silu"))
        RuleSet(gelu).then(RuleSet(silu))
        """
        if not isinstance(later, RuleSet):
            raise TypeError(f"`then` takes a RuleSet, not {type(later).__name__}")
        return self._joined(later, [*self.phases, *later.phases])

    def __add__(self, other: RuleSet) -> RuleSet:
        if not isinstance(other, RuleSet):
            return NotImplemented
        (*earlier, left), (right, *later) = self.phases, other.phases
        return self._joined(other, [*earlier, left + right, *later])

    def _joined(self, other: RuleSet, phases: Iterable[Iterable[Rule]]) -> RuleSet:
        if any(part.last is not None or part.skipped for part in (self, other)):
            raise ValueError("joining sets renumbers rewrites: call `stop_after` and `skip` last")
        return RuleSet(*phases)

    def stop_after(self, number: int) -> RuleSet:
        """The same rules, which make no rewrite in a graph after the one with this number."""
        return RuleSet(*self.phases, last=_number(number, 0), skipped=self.skipped)

    def skip(self, *numbers: int) -> RuleSet:
        """The same rules, which leave out the rewrites of a graph that have these numbers."""
        skipped = *self.skipped, *(_number(number, 1) for number in numbers)
        return RuleSet(*self.phases, last=self.last, skipped=skipped)

    def __getitem__(self, at: Any) -> Any:
        return self._rules[at]

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)

    def __repr__(self) -> str:
        first, *later = (f"RuleSet({', '.join(r.name for r in phase)})" for phase in self.phases)
        calls = [f".then({phase})" for phase in later] + [f".skip({n})" for n in self.skipped]
        return first + "".join(calls) + f".stop_after({self.last})" * (self.last is not None)

    def __reduce__(self) -> tuple[Any, ...]:
        phases = [[(rule.origin, rule.name) for rule in phase] for phase in self.phases]
        return _unpickled, (phases, self.last, self.skipped)

    def __copy__(self, _: object = None) -> Self:
        return self  # nothing changes it

    __deepcopy__ = __copy__


def _unpickled(phases: list[list[tuple[Any, str]]], last: int | None, skipped: Any) -> RuleSet:
    """Each rule's origin has become the analysis of its file. Pickles name this function."""
    named = [[r for file, name in phase for r in file.rules if r.name == name] for phase in phases]
    return RuleSet(*named, last=last, skipped=skipped)


def _distinct(rules: Iterable[Rule]) -> tuple[Rule, ...]:
    groups = by_match(rules)
    for first, *others in groups:
        for rule in (rule for rule in others if texts(rule) != texts(first)):
            message = (
                f"`{rule.name}` at {rule.span} matches the same as `{first.name}` at "
                f"{first.span}, but replaces it differently"
            )
            raise fault("conflict", message, rule.span, "keep one, or add a condition")
    return tuple(group[0] for group in groups)


def _number(number: int, least: int) -> int:
    if type(number) is not int:
        raise TypeError(f"expected the number of a rewrite, not {type(number).__name__}")
    if number < least:
        raise ValueError(f"rewrites are numbered from 1, so there is no {number}")
    return number
