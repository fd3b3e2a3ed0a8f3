"""What the author of a rule says about how to test it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rewrite.compiler.terms import Rule
from rewrite.diagnostics import did_you_mean
from rewrite.tools.generate.recipes import Ranges


@dataclass(frozen=True)
class Options:
    """Own examples, ranges of values and a tolerance. Variables are given by name."""

    inputs: Sequence[Mapping[str, Any]] = ()
    ranges: Ranges = field(default_factory=dict)
    rtol: float = 0.0
    atol: float = 0.0

    @property
    def is_lossy(self) -> bool:
        return bool(self.rtol or self.atol)

    def inputs_for(self, rule: Rule) -> list[Mapping[str, Any]]:
        return [example for example in self.inputs if _names(rule).issuperset(example)]

    def check(self, rules: Iterable[Rule]) -> None:
        """Raises `ValueError` for an option that is malformed, or that would do nothing."""
        if not all(_is_number(bound) and bound >= 0 for bound in (self.rtol, self.atol)):
            raise ValueError("rtol and atol must be numbers of 0 or more")
        is_list = isinstance(self.inputs, Sequence)
        if not (is_list and all(isinstance(example, Mapping) for example in self.inputs)):
            raise ValueError('inputs must be a list of dicts, as in [{"x": torch.ones(4)}]')
        if not isinstance(self.ranges, Mapping):
            raise ValueError('ranges must be a dict, as in {"x": (0, 1)}')
        for name, ends in self.ranges.items():
            is_pair = isinstance(ends, tuple | list) and len(ends) == 2
            if not (is_pair and all(map(_is_number, ends)) and ends[0] <= ends[1]):
                raise ValueError(f"the range of `{name}` must be a low and a high end, not {ends}")
        names = [_names(rule) for rule in rules]
        every = sorted(set().union(*names))
        for wanted in [*([name] for name in self.ranges), *map(list, self.inputs)]:
            for name in (name for name in wanted if name not in every):
                hint = did_you_mean(str(name), every, "there are: " + ", ".join(every))
                raise ValueError(f"no rule has a variable `{name}`; {hint}")
            if not any(own.issuperset(wanted) for own in names):
                raise ValueError(f"no one rule has all the variables {', '.join(wanted)}")


def _names(rule: Rule) -> set[str]:
    return {var.name for var in rule.variables}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)
