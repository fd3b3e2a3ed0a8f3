"""What a user can ask of the back end."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from rewrite.compat.tracers import dynamo
from rewrite.compiler.ruleset import RuleSet
from rewrite.diagnostics import did_you_mean, listed
from rewrite.frontends.check.first_use import is_wanted
from rewrite.patterns.loader import rule_set


class Options(NamedTuple):
    rules: RuleSet | None
    """None for the built-in ones, which a graph from the cache need not load."""
    freeze: bool
    check: bool


def for_this_frame(rules: RuleSet) -> RuleSet:
    """Dynamo gives a layer that it traces alone no path, and uses its graph for all like layers."""
    if not (names := rules.asking("module_path")) or not dynamo.traces_only_a_part():
        return rules
    warnings.warn(
        "a part of the model is traced on its own, as after a graph break, so `module_path` is not "
        f"known there, and these rules are left out: {listed(names)}. Remove the break, or use "
        "rewrite.optimize",
        stacklevel=1,
    )
    return rules.without(*names)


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
