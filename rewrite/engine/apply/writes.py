"""The checks for a rule with statements, where those really write.

The rule vouches that its two blocks do the same. It is left to show that the graph does what the
match does, in that order, and that nothing else can tell when the writes happen, or which.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from rewrite.compat import functional
from rewrite.compat.fakes import storage_of
from rewrite.compiler import terms
from rewrite.engine.apply.building import Replacement
from rewrite.engine.graph.aliases import OUTSIDE, reads_metadata
from rewrite.engine.graph.eager_strides import blank
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.match.matches import Match
from rewrite.ops import effects, schemas, traits
from rewrite.values import FOLD, Declined, Value, mapped, tensors_in, title, values_in


def check(
    match: Match,
    replacement: Replacement,
    erased: Collection[Node],
    before: Node,
    facts: GraphFacts,
) -> None:
    old = [(call, target) for call in match.statements for target in effects.written_by(call)]
    new = [target for call in replacement.calls for target in effects.written_by(call)]
    for target in _targets(replacement, [target for _, target in old]):
        if not facts.sizes.has_own_places(facts.fakes.of(target)):
            raise Declined("write", "the replacement writes to a tensor whose elements may overlap")
    if not (old or new):
        return
    _check_variables(match, [*(target for _, target in old), *new], facts)
    kept: set[Value] = set()
    for call, target in old:
        _check_order(match, call, target, facts)
        if same := [other for other in new if _overlap(target, other, facts)]:
            kept.update(same)
            _check_moved(call, target, erased, before, facts)
        else:
            _check_unseen(match, target, call, erased, f"what `{title(call)}` writes", facts)
    for target in new:
        for base in () if target in kept else facts.aliases.bases(target):
            if isinstance(base, Node):
                what = f"`{base.name}`, which the replacement overwrites,"
                _check_unseen(match, base, before, erased, what, facts)
                if _has_gradients(match, facts):
                    _check_unsaved(base, before, erased, what, facts)
            elif base.op == FOLD:
                raise Declined("write", "the replacement writes to a folded constant")


def _targets(replacement: Replacement, old: Collection[Value]) -> Iterator[Value]:
    """What the replacement's statements write to, or to a copy of, and the match's do not."""
    for call in replacement.calls:
        targets: list[Any] = list(effects.written_by(call))
        if op := effects.functionalized(call):
            args = functional.unwrapped(op, call.kwargs) or {}
            targets += values_in([args.get(p.name) for p in schemas.parameters(op) if p.written])
        yield from (target for target in targets if target not in old)


def _has_gradients(match: Match, facts: GraphFacts) -> bool:
    """A custom operator that writes has none, so neither has a match with one."""
    is_custom = any(getattr(call.target, "namespace", "") != "aten" for call in match.statements)
    return facts.has_gradients and not (is_custom or "no_grad" in match.rule.assumptions)


def _check_unsaved(
    base: Node, place: Node, erased: Collection[Node], what: str, facts: GraphFacts
) -> None:
    """The backward pass also reads what earlier calls have kept of their arguments and results."""
    call = base.all_input_nodes[0] if base.target is operator.getitem else base
    pairs = [(call, call)]
    for view in facts.aliases.views(base):
        pairs += [(u, view) for u in facts.users(view) if u < place and not _is_view(u, facts)]
    for call, value in pairs:
        if call not in erased and _may_save(call, value, facts):
            hint = "freeze=True or `@assume(no_grad)` allows it"
            raise Declined("write", f"{what} is kept for the gradient of `{title(call)}`; {hint}")


def _may_save(call: Node, value: Node, facts: GraphFacts) -> bool:
    """Whether a call keeps `value`, which is its result or an argument. It is tried, to see."""
    saved: list[torch.Tensor] = []
    try:
        twins = {x: mapped(facts.fakes.of(x), partial(blank, "meta")) for x in call.all_input_nodes}
        for twin in tensors_in(twins):
            twin.requires_grad_(twin.is_floating_point() or twin.is_complex())
        args, kwargs = mapped((call.args, call.kwargs), lambda arg: twins.get(arg, arg))
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, id):  # type: ignore[arg-type]
            twins[call] = call.target(*args, **kwargs)  # type: ignore[operator]
    except Exception:
        return True
    return not set(map(storage_of, saved)).isdisjoint(map(storage_of, tensors_in(twins[value])))


def _overlap(a: Value, b: Value, facts: GraphFacts) -> bool:
    """Two inputs are taken not to. The parts of a split do not."""
    aliases = facts.aliases
    if (aliases.storages(a) - {OUTSIDE}).isdisjoint(aliases.storages(b)):
        return False
    ours, theirs = (
        {v.args[0]: v.args[1] for v in aliases.lineage(x) if v.target is operator.getitem}
        for x in (a, b)
    )
    apart = (call for call, at in ours.items() if theirs.get(call, at) != at)
    return not any(isinstance(c, Value) and facts.calls.name(c) in traits.SPLITS for c in apart)


def _check_variables(match: Match, targets: list[Value], facts: GraphFacts) -> None:
    """A rule takes its variables, and the results of its calls, for separate tensors."""
    named = [
        (getattr(var, "name", ""), value)
        for var, held in match.bindings.items()
        for value in values_in(held)
        if facts.fakes.tensor(value) is not None
    ]
    named += [
        (title(value), value)
        for term, value in match.steps.items()
        if isinstance(term, terms.Call | terms.Use) and facts.fakes.tensor(value) is not None
        if facts.aliases.bases(value) == [value]
    ]
    for (one, a), (other, b) in itertools.combinations(named, 2):
        if _overlap(a, b, facts) and any(_overlap(t, a, facts) for t in targets):
            raise Declined("write", f"`{one}` and `{other}` share a storage that is written")


def _check_order(match: Match, call: Node, target: Node, facts: GraphFacts) -> None:
    """Each matched call must read before the write, or after it, as it does in the rule."""
    statement = match.rule.old_writes.calls[match.statements.index(call)]
    steps: dict[Node, list[terms.Term]] = {}
    for term, value in match.steps.items():
        if isinstance(term, terms.Call | terms.Use | terms.Invoke) and isinstance(value, Node):
            steps.setdefault(value, []).append(term)

    def later(node: Node) -> list[Node]:
        return [] if node in steps else [user for user in node.users if user in match.covered]

    for reader in match.covered:
        reads = any(_overlap(arg, target, facts) for arg in reader.all_input_nodes)
        if reader is call or not reads or _is_view(reader, facts):
            continue
        for step in (t for node in terms.post_order([reader], later) for t in steps.get(node, ())):
            if (statement in terms.walk(step)) != (call < reader):
                when = "after" if call < reader else "before"
                raise Declined("write", f"`{title(reader)}` reads {when} `{title(call)}` writes")


def _is_view(node: Node, facts: GraphFacts) -> bool:
    """Whether a call surely reads no element. A `reshape` may copy, and then it does."""
    if reads_metadata(node):
        return True
    return not effects.written_by(node) and facts.aliases.surely_views(node)


def _check_moved(
    call: Node, target: Node, erased: Collection[Node], before: Node, facts: GraphFacts
) -> None:
    for node in between(call, before):
        touches = facts.aliases.may_share(target, *node.all_input_nodes)
        if touches and node not in erased and node not in facts.dead and not _is_view(node, facts):
            what = f"`{title(node)}` may read what `{title(call)}` writes"
            raise Declined("write", f"{what}, in the middle of the match")


def between(a: Node, b: Node) -> Iterator[Node]:
    """From the earlier of two nodes, up to but not including the later."""
    node, last = min(a, b), max(a, b)
    while node is not last:
        yield node
        node = node.next


def _check_unseen(
    match: Match, target: Node, place: Node, erased: Collection[Node], what: str, facts: GraphFacts
) -> None:
    """From `place` on, the two sides leave different contents in `target`.

    Only the users of a result may read it. They get the replacement's, so they must come later.
    """
    aliases = facts.aliases
    if OUTSIDE in aliases.storages(target):
        raise Declined("write", f"{what} can be seen by the caller")
    queue = [base for base in aliases.bases(target) if isinstance(base, Node)]
    for node in queue:
        for user in node.users:
            is_inside = user in erased or user in facts.dead
            if node in match.roots and not is_inside:
                if user < place and place in match.statements:
                    raise Declined("write", f"`{title(user)}` reads a result before it is written")
                continue
            if aliases.may_share(node, user) and user not in queue:
                queue.append(user)
            if not (is_inside or _is_view(user, facts) or user < place) or user.op == "output":
                raise Declined("write", f"{what} is also read by `{title(user)}`")
