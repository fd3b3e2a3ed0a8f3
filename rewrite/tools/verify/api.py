"""The function behind `rewrite.verify`."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from rewrite.compiler.ruleset import RuleSet
from rewrite.compiler.terms import Rule
from rewrite.patterns.loader import load, parse
from rewrite.tools.generate.recipes import Ranges
from rewrite.tools.verify.isolation import MAX_CRASHES, Crash, isolated
from rewrite.tools.verify.options import Options
from rewrite.tools.verify.runner import EXAMPLES, verify_rule
from rewrite.tools.verify.verdicts import Verdict, Verification, VerificationError


def verify(
    rules: RuleSet | str | os.PathLike[str],
    examples: int = EXAMPLES,
    seed: int = 0,
    *,
    inputs: Sequence[Mapping[str, Any]] = (),
    ranges: Ranges | None = None,
    rtol: float = 0.0,
    atol: float = 0.0,
) -> Verification:
    """Test each rule of a set, a file or a folder on generated programs.

    `inputs` are examples of your own, each a dict of values for a rule's variables. `ranges` gives
    a variable its lowest and highest value. `rtol` and `atol` allow for a rule that is lossy.

    Raises `AssertionError`, with a script that shows the fault, if a rule is wrong or untested.

    >>> import rewrite
    >>> rules = rewrite.parse('''
    ... rule twice(x: Float[...]):
    ...     match: return x + x
    ...     replace: return x * 2
    ... ''')
    >>> [verdict.status for verdict in rewrite.verify(rules, examples=5).verdicts]
    ['tested']
    """
    __tracebackhide__ = True  # pytest then shows the caller's line and the message
    chosen = rules if isinstance(rules, RuleSet) else load(rules)
    if examples < 1 or not chosen:
        raise ValueError("verifying takes at least one rule and one example")
    options = Options(inputs, {} if ranges is None else ranges, rtol, atol)
    options.check(chosen)
    verdicts = (verdict_on(rule, examples, seed, options=options) for rule in chosen)
    verification = Verification(tuple(verdicts))
    if verification.failures:
        raise VerificationError(verification)
    return verification


def verdict_on(rule: Rule, *args: Any, **kwargs: Any) -> Verdict:
    """As `verify_rule`, in a process that a kernel may kill."""
    warm_up()
    try:
        return isolated(lambda: verify_rule(rule, *args, **kwargs))
    except Crash as crash:
        reason = f"a kernel {crash}; `verify` gave up after {MAX_CRASHES} crashes"
        return Verdict(rule.name, rule.span, "failed", reason)


@functools.cache
def warm_up() -> None:
    """The first trace takes seconds, which every new process would pay again."""
    text = "@assume(no_grad)\nrule r(x: Float[N]):\n match: return x + x\n replace: return x * 2"
    (rule,) = parse(text)
    verify_rule(rule, examples=1)
