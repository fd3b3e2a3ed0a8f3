"""What a user can ask of the back end."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from rewrite.compiler.ruleset import RuleSet
from rewrite.diagnostics import did_you_mean
from rewrite.frontends.check.first_use import is_wanted
from rewrite.patterns.loader import rule_set


class Options(NamedTuple):
    rules: RuleSet | None
    """None for the built-in ones, which a graph from the cache need not load."""
    freeze: bool
    check: bool


def read_options(options: Mapping[str, Any], mode: str | None = None) -> Options:
    if mode is not None:
        raise ValueError(
            f"mode={mode!r} is Inductor's; to use both, see rewrite.install_inductor_pass"
        )
    for name in options:
        if name not in (known := Options._fields):
            hint = did_you_mean(str(name), known, f"there are: {', '.join(known)}")
            raise ValueError(f"the rewrite back end has no option `{name}`; {hint}")
    freeze = options.get("freeze", False)
    if not isinstance(freeze, bool):
        raise TypeError(f"`freeze` must be True or False, not {freeze!r}")
    rules = options.get("rules")
    rules = None if rules is None else rule_set(rules)
    return Options(rules, freeze, is_wanted(options.get("check"), rules))
