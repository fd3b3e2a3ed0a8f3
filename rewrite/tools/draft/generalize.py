"""Find out what may be a variable, by tracing again with something changed.

A size, a number or a dtype is a variable if the functions make the same calls for another.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from dataclasses import replace
from typing import Any

import torch

from rewrite.compat.operators import OpOverload
from rewrite.ops import schemas
from rewrite.tools.draft import samples, traces
from rewrite.tools.draft.functions import DraftError, Inputs, Pair, changed
from rewrite.tools.draft.rule_draft import FLOATS, RuleDraft, Text, dtype_name, text_of
from rewrite.tools.draft.traces import Place, Trace
from rewrite.tools.printer.calls import VARIABLES
from rewrite.tools.printer.expressions import Unspellable, symbol_of
from rewrite.values import leaves

_INTEGERS = (torch.int32, torch.int64)


def widest(pair: Pair, inputs: Inputs, title: str, any_rank: bool) -> RuleDraft:
    inputs = _with_numbers(pair, inputs)
    sketch = RuleDraft(traces.trace(pair, inputs), title)
    text_of(sketch)  # what cannot be written is reported before anything else is tried
    sketch = _with_batch(pair, sketch) if any_rank else sketch
    return _with_dtype(pair, _with_integers(pair, sketch))


def _tried(pair: Pair, inputs: Inputs, salt: int = 0, is_symbolic: bool = True) -> Trace | None:
    with contextlib.suppress(DraftError):
        return traces.trace(pair, inputs, salt, is_symbolic)
    return None


def _operators(trace: Trace) -> list[Any]:
    return [node.target for node in trace.nodes]


def _written(sketch: RuleDraft) -> str | None:
    with contextlib.suppress(DraftError, Unspellable):
        return text_of(sketch)
    return None


def with_larger_sizes(pair: Pair, inputs: Inputs) -> Inputs:
    """Sizes of 0 and 1 become larger, unless they are there to broadcast or to be squeezed."""
    small = [
        (i, at - len(x.shape))
        for i, x in enumerate(inputs)
        for at, n in enumerate(x.shape)
        if n < 2
    ]
    if not small:
        return inputs
    usual = traces.trace(pair, inputs, is_symbolic=False)
    # A size that another input has would hide that this one broadcasts.
    larger = next(n for n in itertools.count(3) if all(n not in x.shape for x in inputs))
    leading = [(i, at) for i, at in small if at == -len(inputs[i].shape)]
    columns = [
        [place for place in small if place[1] == at] for at in sorted({at for _, at in small})
    ]
    for group in (leading, *columns, *([place] for place in small)):
        other = inputs
        for i, at in (place for place in group if inputs[place[0]].shape[place[1]] < 2):
            shape = list(other[i].shape)
            shape[at] = larger
            other = changed(other, i, shape=tuple(shape))
        if other is not inputs and (found := _tried(pair, other, is_symbolic=False)):
            is_alike = _operators(found) == _operators(usual)
            is_alike &= _result_types(found) == _result_types(usual)
            inputs = other if is_alike and not samples.difference(pair, other) else inputs
    return inputs


def _with_numbers(pair: Pair, inputs: Inputs) -> Inputs:
    """A number is a scalar if the text is the same for two values, and else perhaps a size."""
    numbers = [at for at, given in enumerate(inputs) if given.is_number and not given.pinned]
    if not numbers or (usual := _tried(pair, inputs, is_symbolic=False)) is None:
        return inputs
    for at in numbers:
        for role in ("scalar", "size")[: 1 + (type(inputs[at].example) is int)]:
            if _is_variable(pair, other := changed(inputs, at, role=role), at, usual):
                inputs = other
                break
    return inputs


def _is_variable(pair: Pair, inputs: Inputs, at: int, usual: Trace) -> bool:
    given = inputs[at]
    first = _tried(pair, inputs) if given.role == "scalar" or given.example > 1 else None
    if first is None or _result_types(first) != _result_types(usual):
        return False
    sketch = RuleDraft(first)
    if (text := _written(sketch)) is None:
        return False
    if given.role == "size":  # a match binds it from a whole argument, and not from arithmetic
        return symbol_of(first.values[at]) in filter(None, map(symbol_of, _in_the_match(first)))
    second = _tried(pair, inputs, salt=1)
    is_bound = given.name in Text(sketch).scalars or given.name not in re.findall(r"\w+", text)
    return is_bound and second is not None and _written(RuleDraft(second)) == text


def _result_types(trace: Trace) -> list[tuple[torch.dtype, int]]:
    return [(x.dtype, x.dim()) for x in map(trace.before.facts.fakes.of, trace.before.results)]


def _in_the_match(trace: Trace) -> list[Any]:
    """The arguments of its calls, in their normal form."""
    calls = filter(None, map(trace.before.facts.calls.of, trace.before.nodes))
    return leaves([call.args for call in calls])


def _with_batch(pair: Pair, sketch: RuleDraft) -> RuleDraft:
    """The leading sizes become `*B` if the text is the same with one more of them."""
    trace = sketch.trace
    longest = _longest_shape(trace)
    if not (longest and longest[0]):
        return sketch
    inputs = trace.inputs
    batched = [
        at
        for at, given in enumerate(inputs)
        if given.shape and symbol_of(trace.values[at].shape[0]) == longest[0]
    ]
    for at in batched:
        pinned = frozenset(axis + 1 for axis in inputs[at].pinned)
        inputs = changed(inputs, at, shape=(2, *inputs[at].shape), pinned=pinned)
    if (deeper := _tried(pair, inputs)) is None or not _written(RuleDraft(deeper)):
        return sketch
    theirs = _longest_shape(deeper)
    named = max((-int(x) for x in _in_the_match(trace) if isinstance(x, schemas.Axis)), default=0)
    for count in range(max(1, len(longest) - named), 0, -1):
        run, other = tuple(longest[:count]), tuple(theirs[: count + 1])
        if all(run) and all(other) and len(set(run)) == count:
            wide = replace(sketch, batch=run)
            text = _written(wide)
            if text and text == _written(replace(sketch, trace=deeper, batch=other)):
                return wide
    return sketch


def _longest_shape(trace: Trace) -> list[Any]:
    """The symbols for the sizes of the matched tensor that has the most axes."""
    return max((list(map(symbol_of, x.shape)) for x in trace.tensors.values()), key=len)


def _following(pair: Pair, trace: Trace, inputs: Inputs, old: Any, new: Any) -> set[Place] | None:
    """The arguments that these inputs change from `old` to `new`. None if more changes."""
    if (plain := _tried(pair, inputs, is_symbolic=False)) is None:
        return None
    # A trace with plain sizes is much faster, but may leave out a call, such as an idle slice.
    other = plain if _operators(plain) == _operators(trace) else _tried(pair, inputs)
    ours, theirs = trace.arguments(), other.arguments() if other else []
    if len(ours) != len(theirs):
        return None
    pairs = [(place, repr(a), repr(b)) for (place, a), (_, b) in zip(ours, theirs, strict=True)]
    moved = [pair for pair in pairs if pair[1] != pair[2]]
    is_plain = all(pair[1:] == (repr(old), repr(new)) for pair in moved)
    return {place for place, _, _ in moved} if is_plain else None


def _mark(places: set[Place], name: str) -> None:
    for node, argument, at in places:
        node.meta.setdefault(VARIABLES, {})[argument, at] = name


def _with_integers(pair: Pair, sketch: RuleDraft) -> RuleDraft:
    """Axes, and other whole numbers that go to operators just as they are."""
    trace = sketch.trace
    for at, given in enumerate(trace.inputs):
        if type(old := given.example) is not int or given.role != "fixed" or given.pinned:
            continue
        for new in dict.fromkeys(n for n in (old + 1, old - 1, 0, old * 2) if n != old):
            other = changed(trace.inputs, at, example=new)
            places = _following(pair, trace, other, old, new) or set()
            if any(node in trace.before.nodes for node, _, _ in places):
                if all(isinstance(node.target, OpOverload) for node, _, _ in places):
                    _mark(places, given.name)
                    sketch = replace(sketch, integers=(*sketch.integers, given.name))
                break
    return sketch


def _with_dtype(pair: Pair, sketch: RuleDraft) -> RuleDraft:
    trace = sketch.trace
    present = [tensor.dtype for tensor in trace.tensors.values()]
    own = next((d for family in (FLOATS, _INTEGERS) for d in present if d in family), None)
    found: dict[torch.dtype, set[Place]] = {}
    for dtype in (d for d in (FLOATS if own in FLOATS else _INTEGERS) if own and d != own):
        inputs = tuple(replace(x, dtype=dtype) if x.dtype == own else x for x in trace.inputs)
        places = _following(pair, trace, inputs, own, dtype)
        if places is not None and places == next(iter(found.values()), places):
            found[dtype] = places
    if not found:
        return sketch
    _mark(next(iter(found.values())), dtype_name(trace))
    dtypes = tuple(d for d in (*FLOATS, *_INTEGERS) if d == own or d in found)
    return replace(sketch, dtype=own, dtypes=dtypes)
