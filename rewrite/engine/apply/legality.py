"""The checks that keep a rewrite from changing what a program does.

They hold for every rule, whoever wrote it. Each raises `Declined`, and none touches the graph.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch.fx import Node

from rewrite.compat.fakes import storage_of
from rewrite.compiler.terms import post_order
from rewrite.engine.apply import building, data_sizes, retyping, waivers, writes
from rewrite.engine.apply.building import Replacement
from rewrite.engine.graph.aliases import ignores_values, reads_metadata
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.match.matches import Match
from rewrite.ops import effects, traits
from rewrite.ops.views import View
from rewrite.values import FOLD, Built, Check, Declined, Value, tensors_in, title

aten = torch.ops.aten


@dataclass(frozen=True)
class Plan:
    """A rewrite that has passed every check."""

    match: Match
    replacement: Replacement
    erased: tuple[Node, ...]
    before: Node  # where the replacement goes
    copied: frozenset[Node]  # roots whose result needs storage or strides of its own
    queries: Mapping[Node, Value | float]  # what now answers each size query on an erased node
    waivers: tuple[str, ...]  # that it needs
    retyped: Mapping[Node, object]  # with the waiver `dtype`, what each node after it will hold


def plan_rewrite(match: Match, facts: GraphFacts) -> Plan:
    """Build a match's replacement, and check it. The checks that need none come first."""
    rule, evaluator = match.rule, building.evaluator_for(match, facts)
    building.check_conditions(match, evaluator)
    waivers.check_calls(match.covered, match)
    match = data_sizes.with_readers(match, facts)
    kept = _kept(match, (), facts)
    building.check_frozen(match, facts)
    replacement = building.build(match, evaluator, facts)
    if not set(match.covered).isdisjoint(replacement.operands):
        kept = _kept(match, replacement.operands, facts)

    erased = tuple(node for node in match.covered if node not in kept)
    inputs = {arg for node in erased for arg in node.all_input_nodes}.difference(erased)
    users = [user for root in match.roots for user in facts.users(root) if user not in erased]
    before = min([max((*match.roots, *match.statements)), *users])
    check_order(match, replacement, before)
    if facts.has_gradients and "shared" not in rule.waivers:
        check_gradient_paths(inputs, replacement, facts)
    waivers.check_replacement(match, replacement)
    needed = waivers.used(match, replacement, erased, before) if rule.waivers else []
    needed += ["shared"] * ("shared" in rule.waivers and bool(_costly(kept, facts)))
    check_devices(replacement, facts)
    check_results(match, replacement, facts)
    retyped = retyping.after(match, replacement, facts) if "dtype" in rule.waivers else {}
    needed += ["dtype"] * bool(retyped)
    check_separate_roots(match, inputs, facts)
    check_own_writes(match, erased, inputs, facts)
    if match.statements or rule.new_writes.calls:
        writes.check(match, replacement, erased, before, facts)
    check_moved_reads(match, erased, before, facts)
    copied = frozenset(
        root
        for at, root in enumerate(match.roots)
        if _needs_copy(root, replacement, at, inputs, facts)
    )
    queries = {
        user: _answer(user, node, facts)
        for node in erased
        for user in node.users
        if node not in match.roots and user not in erased and _is_query(user, node)
        if user.users or effects.waiver_for(user) == "random"
    }
    return Plan(match, replacement, erased, before, copied, queries, tuple(needed), retyped)


def _is_query(user: Node, node: Node) -> bool:
    """Whether a user reads only the shape or dtype of a node."""
    if user.target in traits.READS_METADATA_OF_OTHER:
        return len(user.args) == 2 and user.args[0] is not node
    if ignores_values(user):
        return node not in user.args[1:]
    return reads_metadata(user)


def _answer(query: Node, node: Node, facts: GraphFacts) -> Value | float:
    """What a query gives, computed without the node that it asks about."""
    computing = facts.size_nodes.computing
    held, answer = facts.fakes.of(node), facts.fakes.of(query)
    if reads_metadata(query):
        return computing(answer)
    if ignores_values(query):
        layout = list(map(computing, held.shape)), list(map(computing, held.stride()))
        kind = {"dtype": held.dtype, "device": held.device}
        blank = Built(aten.empty_strided.default, layout, kind, {"val": facts.fakes.like(held)})
        return Built(query.target, (blank, *query.args[1:]), dict(query.kwargs), {"val": answer})
    target = traits.READS_METADATA_OF_OTHER[query.target]
    if target is aten.to.dtype and held.device != facts.fakes.of(query.all_input_nodes[0]).device:
        raise Declined("device", "`type_as` takes its device from inside the match")
    borrowed = held.dtype if target is aten.to.dtype else list(map(computing, held.shape))
    return Built(target, (query.args[0], borrowed), {}, {"val": answer})


def _kept(match: Match, operands: Collection[Node], facts: GraphFacts) -> set[Node]:
    """What the rest of the program also uses has to stay, and only cheap calls may run twice."""
    inside = set(match.covered)
    interior = inside.difference(match.roots)

    def is_needed(node: Node) -> bool:
        outside = (user for user in facts.users(node) if user not in inside)
        return node in operands or not all(_is_query(user, node) for user in outside)

    def sources(node: Node) -> list[Node]:
        return [arg for arg in node.all_input_nodes if arg in interior and not _is_query(node, arg)]

    kept = set(post_order(filter(is_needed, interior), sources))
    for node in _costly(kept, facts):
        is_write = effects.written_by(node) or node in match.statements
        if is_write or "shared" not in match.rule.waivers:
            reason = f"the result of `{title(node)}` is also used outside the match"
            raise Declined("shared", reason)
    return kept


def _costly(kept: set[Node], facts: GraphFacts) -> list[Node]:
    def is_cheap(node: Node) -> bool:
        call = facts.calls.of(node)
        views = call and (call.view or traits.viewed_arguments(call.op)) and call.op is node.target
        is_part = node.target is operator.getitem and node.args[0] in kept
        is_free = views or is_part or facts.constants.is_known(node)
        return bool(is_free) and not effects.written_by(node)

    return [node for node in sorted(kept, reverse=True) if not is_cheap(node)]


def check_gradient_paths(inputs: set[Node], replacement: Replacement, facts: GraphFacts) -> None:
    """The caller may ask for the gradient of a view or a cast that the graph returns. That would
    lack the match's share, if the replacement read the tensor underneath."""

    def sources(node: Node) -> list[Node]:
        first = node.all_input_nodes[:1]
        return first if facts.calls.view(node) or facts.aliases.may_share(node, *first) else []

    def is_returned(node: Node) -> bool:
        same = (user for user in node.users if _gives_back(user, facts))
        return any(user.op == "output" for user in node.users) or any(map(is_returned, same))

    if inputs.issubset(replacement.operands):
        return
    read = set(post_order(replacement.operands, sources))
    for node in post_order(sorted(inputs), sources):
        held = facts.fakes.tensor(node)
        is_skipped = node not in read and sources(node) and not _gives_back(node, facts)
        if is_skipped and held is not None and held.is_floating_point() and is_returned(node):
            reason = f"the result of `{title(node)}` is returned, and would lose its gradient"
            raise Declined("shared", reason)


def _gives_back(node: Node, facts: GraphFacts) -> bool:
    """Whether in eager mode a call's result is its very argument, and not a view or a copy."""
    call = facts.calls.of(node)
    if call is None or call.view is not View.IDENTITY:
        return False
    may_copy = call.name in (*traits.CASTS, "aten.contiguous")
    return facts.aliases.surely_views(node) if may_copy else call.name in traits.DROPOUTS


def check_order(match: Match, replacement: Replacement, before: Node) -> None:
    """With several outputs, an input of one may come after the first use of another."""
    for operand in replacement.operands:
        if operand in match.roots or not operand < before:
            raise Declined("order", f"`{title(operand)}` is computed after a result is first used")


def check_devices(replacement: Replacement, facts: GraphFacts) -> None:
    for call in replacement.calls:
        tensors = tensors_in([facts.fakes.of(arg) for arg in call.all_input_nodes])
        devices = {t.device for t in tensors if t.dim() or t.device.type != "cpu"}
        if len(devices) > 1:
            named = " and ".join(sorted(map(str, devices)))
            raise Declined("device", f"the replacement's `{title(call)}` would mix {named}")


def check_results(match: Match, replacement: Replacement, facts: GraphFacts) -> None:
    for root, result in zip(match.roots, replacement.results, strict=True):
        old, new = facts.fakes.tensor(root), facts.fakes.tensor(result)
        if old is None or new is None:
            raise Declined("result", "only dense tensors can be replaced")
        if not facts.sizes.same_shape(old.shape, new.shape):
            raise _differs("shape", [*old.shape], [*new.shape])
        if old.dtype != new.dtype and "dtype" not in match.rule.waivers:
            raise _differs("dtype", old.dtype, new.dtype)
        if old.device != new.device:
            raise _differs("device", old.device, new.device)


def _differs(what: Check, old: object, new: object) -> Declined:
    return Declined(what, f"the replacement has {what} {new}, and the original {old}")


def check_separate_roots(match: Match, inputs: set[Node], facts: GraphFacts) -> None:
    """Each result gets storage of its own, which matters if two outputs share theirs."""
    aliases = facts.aliases
    for a, b in itertools.combinations(match.roots, 2):
        shared = (aliases.storages(a) & aliases.storages(b)) - aliases.storages(*inputs)
        if shared and (aliases.is_written(a, b) or aliases.escapes(a) or aliases.escapes(b)):
            raise Declined("alias", "two results of the match are views of each other")


def check_own_writes(
    match: Match, erased: Collection[Node], inputs: set[Node], facts: GraphFacts
) -> None:
    """A matched in-place call disappears, so nothing outside may be able to see its write."""
    aliases = facts.aliases
    for node in erased:
        for target in () if node in match.statements else effects.written_by(node):
            earlier = (root for root in match.roots if root < node)
            if aliases.may_share(target, *inputs, *earlier) and not aliases.updates_privately(node):
                raise Declined("write", f"`{title(node)}` writes to a tensor outside the match")


def check_moved_reads(
    match: Match, erased: Collection[Node], before: Node, facts: GraphFacts
) -> None:
    """The replacement reads everything at one place, and as if no write came in between."""
    aliases, inside, gone = facts.aliases, set(match.covered), set(erased)
    for node in match.covered if aliases.has_writes else ():
        for arg in node.all_input_nodes:
            between = list(aliases.writers_between(arg, min(node, before), max(node, before)))
            writers = [writer for writer in between if writer not in gone]
            if arg in inside:
                earlier = aliases.writers_between(arg, arg, node)
                writers += [w for w in earlier if w is not arg and w not in match.statements]
            if writers:
                what = f"`{title(writers[0])}` may write to what `{title(node)}` reads"
                raise Declined("write", f"{what}, in the middle of the match")
    for node in aliases.barriers_between(min(before, *erased), max(before, *erased)):
        raise Declined("write", f"`{title(node)}` runs Python in the middle of the match")


def _needs_copy(
    root: Node, replacement: Replacement, at: int, inputs: set[Node], facts: GraphFacts
) -> bool:
    result = replacement.results[at]
    old, new = facts.fakes.of(root), facts.fakes.of(result)
    if _is_same_view(root, result, facts):
        return False
    check_lost_view(root, inputs, facts)
    if facts.aliases.is_addressed(root) and not facts.sizes.fills_storage(old):
        raise Declined("alias", "the original is part of a storage that `as_strided` reads")
    others = [*replacement.operands, *replacement.results[:at], *replacement.results[at + 1 :]]
    others += [call for call in replacement.calls if call.op == FOLD]
    if not facts.aliases.may_share(result, *others) and facts.sizes.same_strides(old, new):
        return False
    if facts.sizes.dense_order(old) is None and _gaps_can_be_seen(root, facts):
        raise Declined("strides", "the replacement cannot be given the strides of the original")
    return True


def _gaps_can_be_seen(root: Node, facts: GraphFacts) -> bool:
    """Whether the program could tell a result with gaps, such as a slice, from a dense one."""
    if facts.sizes.order_with_gaps(facts.fakes.of(root)) is None or facts.aliases.is_written(root):
        return True
    users = (user for view in facts.aliases.views(root) for user in view.users)
    return not all(map(facts.ignores_layout, users))


def _is_same_view(root: Node, result: Value, facts: GraphFacts) -> bool:
    old, new = facts.fakes.of(root), facts.fakes.of(result)
    if storage_of(old) != storage_of(new) or not facts.aliases.may_share(root, result):
        return False
    same_start = facts.sizes.equal(old.storage_offset(), new.storage_offset())
    return bool(same_start) and facts.sizes.same_strides(old, new)


def check_lost_view(root: Node, inputs: set[Node], facts: GraphFacts) -> None:
    """A view of an input may become a copy only if nothing could tell."""
    aliases = facts.aliases
    if not aliases.may_share(root, *inputs) or aliases.is_only_view(root):
        return
    inside = itertools.takewhile(lambda view: view not in inputs, reversed(aliases.lineage(root)))
    reshapes = (x for x in inside if type(x) is Node and facts.calls.name(x) in traits.MAY_COPY)
    is_returned = aliases.escapes(root) and all(map(aliases.surely_views, reshapes))
    if is_returned or aliases.is_written(root):
        raise Declined("alias", "the original is a view of its input, and the replacement is not")
