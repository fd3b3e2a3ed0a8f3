"""The function behind `rewrite.draft`: the widest rule that `verify` passes, or why none does."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from rewrite.compat.process import exclusively
from rewrite.compiler.terms import Rule
from rewrite.diagnostics import RuleError, Source
from rewrite.engine.driver import rewrite_graph
from rewrite.patterns.loader import Loader, builtin, parse
from rewrite.tools.draft import generalize, narrowing, samples, traces
from rewrite.tools.draft.functions import DraftError, Inputs, Pair
from rewrite.tools.draft.rule_draft import RuleDraft, text_of
from rewrite.tools.lint.run import lint_analysis
from rewrite.tools.printer import blocks, rule_text
from rewrite.tools.printer.expressions import Names
from rewrite.tools.verify import runner
from rewrite.tools.verify.trial import Trial
from rewrite.values import title

MAX_LIMITS = 8
_RIVALRIES = ("shadowed", "conflict", "duplicate-rule")


@dataclass(frozen=True)
class Draft:
    """The text of a rule. `fault` says why it is not fit for use, and is also a comment in it."""

    text: str
    fault: str = ""


@dataclass(frozen=True)
class _Checked:
    sketch: RuleDraft
    fault: str
    failure: Trial | None = None


def draft(
    before: Callable[..., Any],
    after: Callable[..., Any],
    example_inputs: Sequence[Any] | Mapping[str, Any] | Tensor,
    kwargs: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> str:
    """The text of a rule that replaces what `before` computes with what `after` does.

    Both are traced on `example_inputs` and `kwargs`. Sizes, the dtype and numbers become variables
    where the functions allow it. If the rule does not pass `verify`, a comment in it and a warning
    say why. Functions that no rule can express, such as one that branches on data, are a
    `ValueError`.

    >>> import rewrite, torch
    >>> def twice(x):
    ...     return x + x
    >>> print(rewrite.draft(twice, lambda x: x * 2, (torch.randn(4, 8),)), end="")
    rule twice(x: Float[*B]):
        match: return x + x
        replace: return x * 2
    """
    found = drafted(Pair(before, after, example_inputs, kwargs), name)
    if found.fault:
        warnings.warn(found.fault, stacklevel=2)
    return found.text


@exclusively()
def drafted(pair: Pair, name: str | None) -> Draft:
    if name is not None and not (isinstance(name, str) and Names().fresh(name) == name):
        raise DraftError(f"{name!r} cannot be the name of a rule")
    traces.discover(pair)
    plain = traces.trace(pair, pair.inputs, is_symbolic=False)
    names = Names({"Float", *blocks.needed_names(plain.nodes)})
    inputs = tuple(replace(given, name=names.fresh(given.name)) for given in pair.inputs)
    best = _best(pair, generalize.with_larger_sizes(pair, inputs), name or _title(pair, plain))
    fault, note = (best.fault, "") if best.fault else _tried_on_before(_rule(best.sketch), plain)
    comments = [f"{remark}." for remark in (fault, note) if remark] + _fixed_numbers(best.sketch)
    if note:  # `lint` tries a rule on programs that end with its match
        comments.append("lint: ignore[never-fires]")
    text = text_of(best.sketch, comments)
    return Draft(text, fault) if fault else _linted(text)


def _title(pair: Pair, plain: traces.Trace) -> str:
    calls = [n for n in plain.after.nodes or plain.before.nodes if n.target is not operator.getitem]
    wish = pair.title or (f"to_{title(calls[-1])}".rstrip("_") if calls else "drafted")
    return Names().fresh(f"my_{wish}" if wish in builtin().names else wish)


def _linted(text: str) -> Draft:
    """To rival a built-in rule is no fault in a draft, but its reader has to know."""
    findings = lint_analysis(Loader().analyse(Source("<draft>", text), Path()), True)
    for finding in (finding for finding in findings if finding.code not in _RIVALRIES):
        fault = f"This rule does not pass `lint`: {finding.message}"
        return Draft("\n".join([*rule_text.comment(f"{fault}."), text]), fault)
    if not findings:
        return Draft(text)
    advice = "To use both, take that rule out of the built-in set with `without`"
    notes = rule_text.comment(f"Beside the built-in rules, {findings[0].message}. {advice}.")
    codes = ", ".join(dict.fromkeys(finding.code for finding in findings))
    return Draft("\n".join([*notes, f"# lint: ignore[{codes}]", text]))


def _best(pair: Pair, inputs: Inputs, name: str) -> _Checked:
    widest = generalize.widest(pair, inputs, name, any_rank=True)
    if gap := samples.difference(pair, pair.inputs):
        _rule(widest)
        return _Checked(
            widest, f"This rule is wrong: on the example inputs, the results differ by {gap:.3g}"
        )
    first = _verified(widest)
    if first.failure and (pinned := narrowing.with_pins(pair, widest)):
        inputs = pinned
        first = _verified(generalize.widest(pair, inputs, name, any_rank=True))
    found = _narrowed(first)
    if found.fault and first.sketch.batch:
        found = _narrowed(_verified(generalize.widest(pair, inputs, name, any_rank=False)))
    return first if found.fault else found


def _narrowed(found: _Checked) -> _Checked:
    """Add a limit for each failure until there is none, and then drop those that do nothing."""
    while found.failure and len(chosen := found.sketch.limits) < MAX_LIMITS:
        fresh = (x for x in narrowing.limits(found.sketch, found.failure) if x not in chosen)
        if (limit := next(fresh, None)) is None:
            break
        found = _verified(replace(found.sketch, limits=(*chosen, limit)))
    for limit in () if found.fault else found.sketch.limits[:-1]:
        fewer = tuple(other for other in found.sketch.limits if other != limit)
        if not (tried := _verified(replace(found.sketch, limits=fewer))).fault:
            found = tried
    return found


def _rule(sketch: RuleDraft) -> Rule:
    try:
        (rule,) = parse(text_of(sketch), "<draft>")
    except RuleError as error:
        raise DraftError(f"these functions give a rule that does not load:\n{error}") from error
    return rule


def _verified(sketch: RuleDraft) -> _Checked:
    failures: list[Trial] = []
    verdict = runner.verify_rule(_rule(sketch), runner.EXAMPLES, on_failure=failures.append)
    if verdict.status == "tested":
        return _Checked(sketch, "")
    if not failures:
        return _Checked(sketch, f"`verify` cannot test this rule: {verdict.reason}")
    assert failures[0].program
    where = f"for {failures[0].program.signature()}"
    return _Checked(sketch, f"This rule fails `verify` {where}: {verdict.reason}", failures[0])


def _tried_on_before(rule: Rule, plain: traces.Trace) -> tuple[str, str]:
    """A fault, or a note. A caller can tell a view from a copy, where a next call cannot."""
    try:
        if not (why := _why_idle(rule, plain.before)):
            return "", ""
        _read_results(plain.before)
        if _why_idle(rule, plain.before):
            return f"This rule does not fire on `before` itself: {why}", ""
    except RuleError as error:
        return f"This rule cannot be applied: {error.message}", ""
    return "", f"This rule is declined where its result is an output of the graph: {why}"


def _why_idle(rule: Rule, side: traces.Side) -> str:
    report = rewrite_graph(side.module, [rule])
    reasons = [*(refusal.reason for refusal in report.declined), "it does not match there"]
    return "" if report.applied else reasons[0]


def _read_results(side: traces.Side) -> None:
    """Have the graph go on with its results, as a model would, and not return them."""
    graph, compare = side.module.graph, torch.ops.aten.eq.Scalar

    def reader(result: Node) -> Node:
        node = graph.call_function(compare, (result, 0))
        node.meta["val"] = compare(side.facts.fakes.of(result), 0)
        return node

    output = graph.output_node()
    with side.facts.fakes.session(), graph.inserting_before(output):
        output.args = map_arg(output.args, reader)


def _fixed_numbers(sketch: RuleDraft) -> list[str]:
    fixed = [
        f"`{given.name}` is {given.example!r}"
        for given in sketch.trace.inputs
        if given.is_number and given.role == "fixed" and given.name not in sketch.integers
    ]
    return [f"Drafted only for where {' and '.join(fixed)}."] * bool(fixed)
