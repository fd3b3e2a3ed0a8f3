"""The function behind `rewrite.verify`."""

from __future__ import annotations

import os

from rewrite.compiler.ruleset import RuleSet
from rewrite.patterns.loader import load
from rewrite.tools.verify.runner import EXAMPLES, verify_rule
from rewrite.tools.verify.verdicts import Verification, VerificationError


def verify(
    rules: RuleSet | str | os.PathLike[str], examples: int = EXAMPLES, seed: int = 0
) -> Verification:
    """Test each rule of a set or of a file on generated programs.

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
    verification = Verification(tuple(verify_rule(rule, examples, seed) for rule in chosen))
    if verification.failures:
        raise VerificationError(verification)
    return verification
