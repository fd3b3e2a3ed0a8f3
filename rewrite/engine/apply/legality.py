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
from rewrite.compat.operators import OpOverload
from rewrite.compiler.terms import post_order
from rewrite.engine.apply import data_sizes, retyping, waivers, writes
from rewrite.engine.apply.building import Replacement
from rewrite.engine.graph.aliases import reads_metadata
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.match.matches import Match
from rewrite.ops import effects, schemas, traits
from rewrite.ops.views import View
from rewrite.values import FOLD, Built, Declined, Value, tensors_in, title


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


def check_match(match: Match, facts: GraphFacts) -> tuple[Match, set[Node]]:
    """The checks that need no replacement. Gives the whole match, and its nodes that must stay."""
    waivers.check_calls(match.covered, match)
    match = data_sizes.with_readers(match, facts)
    kept = _kept(match, (), facts)
    check_shared(match, kept, facts)
    return match, kept


def plan(match: Match, kept: set[Node], replacement: Replacement, facts: GraphFacts) -> Plan:
    if not set(match.covered).isdisjoint(replacement.operands):
        kept = _kept(match, replacement.operands, facts)
        check_shared(match, kept, facts)
    erased = tuple(node for node in match.covered if node not in kept)
    inputs = {arg for node in erased for arg in node.all_input_nodes}.difference(erased)
    users = [
        u for root in match.roots for u in root.users if u not in erased and u not in facts.dead
    ]
    before = min([max((*match.roots, *match.statements)), *users])
    check_order(match, replacement, before)
    if facts.has_gradients and "shared" not in match.rule.waivers:
        check_gradient_paths(inputs, replacement, facts)
    waivers.check_replacement(match, replacement)
    needed = waivers.used(match, replacement, erased, before) if match.rule.waivers else []
    needed += ["shared"] * ("shared" in match.rule.waivers and bool(_costly(kept, facts)))
    check_devices(replacement, facts)
    check_results(match, replacement, facts)
    retyped = retyping.after(match, replacement, facts) if "dtype" in match.rule.waivers else {}
    needed += ["dtype"] * bool(retyped)
    check_separate_roots(match, inputs, facts)
    check_own_writes(match, erased, inputs, facts)
    if match.statements or match.rule.new_writes.calls:
        writes.check(match, replacement, erased, before, facts)
    check_moved_reads(match, erased, before, facts)
    check_barriers(erased, before, facts)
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
    if (
        isinstance(user.target, OpOverload)
        and schemas.name_of(user.target) in traits.IGNORES_VALUES
    ):
        return node not in user.args[1:]
    return reads_metadata(user)


def _answer(query: Node, node: Node, facts: GraphFacts) -> Value | float:
    """What a query gives, computed without the node that it asks about."""
    if reads_metadata(query):
        return facts.size_nodes.computing(facts.fakes.of(query))
    held, answer = facts.fakes.of(node), {"val": facts.fakes.of(query)}
    if (target := traits.READS_METADATA_OF_OTHER.get(query.target)) is None:
        layout = tuple(
            list(map(facts.size_nodes.computing, x)) for x in (held.shape, held.stride())
        )
        kind = {"dtype": held.dtype, "device": held.device}
        blank = Built(
            torch.ops.aten.empty_strided.default, layout, kind, {"val": facts.fakes.like(held)}
        )
        return Built(query.target, (blank, *query.args[1:]), dict(query.kwargs), answer)
    is_cast = target is torch.ops.aten.to.dtype
    if is_cast and held.device != facts.fakes.of(query.all_input_nodes[0]).device:
        raise Declined("device", "`type_as` takes its device from inside the match")
    borrowed = held.dtype if is_cast else list(map(facts.size_nodes.computing, held.shape))
    return Built(target, (query.args[0], borrowed), {}, answer)


def _kept(match: Match, operands: Collection[Node], facts: GraphFacts) -> set[Node]:
    inside = set(match.covered)
    interior = inside.difference(match.roots)

    def is_needed(node: Node) -> bool:
        outside = (user for user in node.users if user not in inside and user not in facts.dead)
        return node in operands or not all(_is_query(user, node) for user in outside)

    def sources(node: Node) -> list[Node]:
        return [arg for arg in node.all_input_nodes if arg in interior and not _is_query(node, arg)]

    return set(post_order(filter(is_needed, interior), sources))


def check_shared(match: Match, kept: set[Node], facts: GraphFacts) -> None:
    """What the rest of the program also uses has to stay, and only cheap calls may run twice."""
    is_waived = "shared" in match.rule.waivers
    for node in _costly(kept, facts):
        if not is_waived or effects.written_by(node) or node in match.statements:
            reason = f"the result of `{title(node)}` is also used outside the match"
            raise Declined("shared", reason)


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
        return any(
            u.op == "output" or (_gives_back(u, facts) and is_returned(u)) for u in node.users
        )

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
    return call.name in traits.DROPOUTS or (
        call.name in (*traits.CASTS, "aten.contiguous") and facts.aliases.surely_views(node)
    )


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
        for what, same, was, now in (
            ("shape", facts.sizes.same_shape(old.shape, new.shape), [*old.shape], [*new.shape]),
            (
                "dtype",
                old.dtype == new.dtype or "dtype" in match.rule.waivers,
                old.dtype,
                new.dtype,
            ),
            ("device", old.device == new.device, old.device, new.device),
        ):
            if not same:
                reason = f"the replacement has {what} {now}, and the original {was}"
                raise Declined(what, reason)  # type: ignore[arg-type]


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
    if not aliases.has_writes:
        return
    for node in match.covered:
        for arg in node.all_input_nodes:
            between = list(aliases.writers_between(arg, min(node, before), max(node, before)))
            writers = [writer for writer in between if writer not in gone]
            if arg in inside:
                earlier = aliases.writers_between(arg, arg, node)
                writers += [w for w in earlier if w is not arg and w not in match.statements]
            if writers:
                what = f"`{title(writers[0])}` may write to what `{title(node)}` reads"
                raise Declined("write", f"{what}, in the middle of the match")


def check_barriers(erased: Collection[Node], before: Node, facts: GraphFacts) -> None:
    for node in facts.aliases.barriers_between(min(before, *erased), max(before, *erased)):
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
    if not shares_storage(replacement, at, facts) and facts.sizes.same_strides(old, new):
        return False
    if facts.sizes.dense_order(old) is None and _gaps_can_be_seen(root, facts):
        raise Declined("strides", "the replacement cannot be given the strides of the original")
    return True


def _gaps_can_be_seen(root: Node, facts: GraphFacts) -> bool:
    """Whether the program could tell a result with gaps, such as a slice, from a dense one."""
    if facts.sizes.order_with_gaps(facts.fakes.of(root)) is None or facts.aliases.is_written(root):
        return True

    def views(node: Node) -> list[Node]:
        return [user for user in node.users if facts.aliases.may_share(user, root)]

    users = (user for node in post_order([root], views) for user in node.users)
    return not all(facts.ignores_layout(user) for user in users)


def _is_same_view(root: Node, result: Value, facts: GraphFacts) -> bool:
    old: torch.Tensor = facts.fakes.of(root)
    new: torch.Tensor = facts.fakes.of(result)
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
    if aliases.is_written(root) or (
        aliases.escapes(root) and all(map(aliases.surely_views, reshapes))
    ):
        raise Declined("alias", "the original is a view of its input, and the replacement is not")


def shares_storage(replacement: Replacement, at: int, facts: GraphFacts) -> bool:
    others = [*replacement.operands, *replacement.results[:at], *replacement.results[at + 1 :]]
    others += [call for call in replacement.calls if call.op == FOLD]
    return facts.aliases.may_share(replacement.results[at], *others)
