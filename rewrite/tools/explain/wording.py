"""Wanted against found, in the words of the rule and of the user's model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from rewrite.compat.operators import OpOverload, short_name
from rewrite.compiler import binding, terms
from rewrite.compiler.terms import Condition, TensorType, Term, Var
from rewrite.diagnostics import Span, short_place
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.report import Place
from rewrite.ops import schemas
from rewrite.tools.explain.forgiving import Fault, Mismatch
from rewrite.tools.explain.leftovers import Furthest
from rewrite.values import Value, title

_MAX_QUOTE = 70


def sentence(mismatch: Mismatch, facts: GraphFacts) -> str:
    wanted, found = mismatch.wanted, mismatch.found
    if mismatch.fault is Fault.ARGUMENT:
        call, name = wanted
        written = schemas.by_name(found.target, found.args, found.kwargs)
        op, args = schemas.respell(found.target, written)
        constant, called = call.forms[op][name].value, short_name(op)
        if name in ("dim", "axis") and constant == -1:
            wish = f"{called} over the last axis"
        else:
            wish = f"{called} with {name}={value_text(constant, facts)}"
        actual = value_text(args[name], facts)
        return f"{short_place(call.span)} wants {wish}; found {called}({name}={actual})"
    where, text = short_place(wanted.span), quote(wanted.span)
    match mismatch.fault:
        case Fault.NOT_A_NUMBER:
            wish = f"`{wanted.name}` to be a constant number"
            user = f" in {title(mismatch.node)}" if mismatch.node else ""
            actual = f"{value_text(found, facts)}{user}, a tensor that"
            return f"{where} wants {wish}; found {actual} {facts.constants.why_unknown(found)}"
        case Fault.EXTRA_CALL:
            return f"{where} wants `{text}`; found it, but with {call_text(found, facts)} after it"
        case Fault.OTHER_CALL:
            describe = call_text if found.op == "call_function" else value_text
            return f"{where} wants `{text}`; found {describe(found, facts)}"
    if isinstance(wanted, Condition):
        known = [var for var in binding.read_by(wanted.test) if var in mismatch.known]
        values = ", ".join(f"{v.name} = {value_text(mismatch.known[v], facts)}" for v in known)
        verdict = "it is false" if found is False else "it may not hold for every size"
        return f"{where} wants `{wanted.text}`; {verdict}" + (f" with {values}" if values else "")
    return f"{where} wants {_wish(wanted, mismatch, facts)}; found {value_text(found, facts)}"


def stuck_at(stuck: Furthest, facts: GraphFacts) -> str:
    if stuck.mismatch:
        return sentence(stuck.mismatch, facts)
    last = stuck.rule.outputs[0]
    while isinstance(last, terms.Either | terms.Typed):
        last = last.args[-1]
    after = ", ".join(call_text(user, facts) for user in stuck.anchor.users if user.op != "output")
    wish = f"`{quote(last.span)}` after the {title(stuck.anchor)}"
    return f"{short_place(last.span)} wants {wish}; found {after or 'nothing'}"


def _wish(wanted: Term | TensorType, mismatch: Mismatch, facts: GraphFacts) -> str:
    if isinstance(wanted, TensorType):
        return f"a tensor of type `{quote(wanted.span)}`"
    if isinstance(wanted, Term) and wanted in mismatch.known:
        name = wanted.name if isinstance(wanted, Var) else quote(wanted.span)
        return f"`{name}` to be {value_text(mismatch.known[wanted], facts)}, as it is elsewhere"
    if isinstance(wanted, terms.Const):
        return value_text(wanted.value, facts)
    return f"`{quote(wanted.span)}`"


def several(places: Sequence[Place]) -> str:
    return places[0].in_model + (f" and {len(places) - 1} more" if len(places) > 1 else "")


def quote(span: Span) -> str:
    text = " ".join(span.text.split())
    return text if len(text) <= _MAX_QUOTE else text[: _MAX_QUOTE - 3] + "..."


def call_text(call: Value, facts: GraphFacts) -> str:
    """A call with those of its arguments that are neither tensors nor defaults."""
    if not isinstance(call.target, OpOverload):
        return title(call)
    args = schemas.by_name(call.target, call.args, call.kwargs)
    shown = [
        f"{p.name}={value_text(args[p.name], facts)}"
        for p in schemas.parameters(call.target)
        if not p.type.startswith("List[Tensor") and not isinstance(args[p.name], Value)
        if args[p.name] is not None and (p.required or args[p.name] != p.default)
    ]
    return f"{title(call)}({', '.join(shown)})" if shown else title(call)


def value_text(value: Any, facts: GraphFacts) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(value_text(item, facts) for item in value)}]"
    if not isinstance(value, Value):
        return repr(value) if isinstance(value, str) else str(value).removeprefix("torch.")
    if not isinstance(facts.fakes.of(value), torch.Tensor):
        return str(facts.fakes.of(value))
    if isinstance(value, Node) and value.op in ("placeholder", "get_attr"):
        return f"`{value.name}` ({type_text(value, facts)})"
    return f"the result of {title(value)} ({type_text(value, facts)})"


def type_text(value: Value, facts: GraphFacts) -> str:
    tensor = facts.fakes.tensor(value)
    return "" if tensor is None else f"{value_text(tensor.dtype, facts)}{list(tensor.shape)}"
