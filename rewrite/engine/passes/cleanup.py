"""What follows the rules: constants are computed once, and so are repeated calls."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch.fx import Node

from rewrite.compat.graphs import is_erased
from rewrite.compat.operators import OpOverload
from rewrite.engine.graph.aliases import OUTSIDE, reads_metadata
from rewrite.engine.graph.constants import Origin, size_in_bytes
from rewrite.engine.graph.facts import GraphFacts, is_removable
from rewrite.engine.passes.strides import pinned_storages
from rewrite.ops import effects, traits
from rewrite.replacements.operators import composites
from rewrite.values import call_key, title

# A constant is stored if it is this small, or no larger than a weight that it is made from.
MAX_FOLDED_BYTES = 1 << 24


def remove_dead_code(facts: GraphFacts) -> None:
    facts.dead.clear()
    facts.sweep(list(facts.graph.nodes))


def remove_idle_copies(facts: GraphFacts) -> None:
    """Drop what copies a tensor to the same layout, as core ATen does for an idle dropout."""
    copies = facts.graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default)
    pinned = pinned_storages(facts) if copies else set()
    for copy in copies:
        source = copy.all_input_nodes[0]
        old, new = facts.fakes.tensor(source), facts.fakes.tensor(copy)
        if old is None or new is None or not facts.sizes.same_strides(old, new):
            continue
        # The caller may pass an input with other strides than the example's.
        is_input = OUTSIDE in facts.aliases.storages(source)
        is_seen = not pinned.isdisjoint(facts.aliases.storages(copy))
        if not (is_input or is_seen or facts.aliases.is_written(source, copy)):
            facts.merge(copy, source)


def remove_copies_for_fused(facts: GraphFacts) -> None:
    """Drop a copy that only one fused operator reads: those take rows with any strides."""
    aten, aliases = torch.ops.aten, facts.aliases
    for op in (aten.clone.default, aten.contiguous.default):
        for copy in facts.graph.find_nodes(op="call_function", target=op):
            source, readers = copy.all_input_nodes[0], [user.target for user in copy.users]
            if len(readers) != 1 or not traits.is_fused(readers[0]):
                continue
            held = facts.fakes.tensor(source)
            has_rows = held is not None and held.dim() and facts.sizes.equal(held.stride(-1), 1)
            # A constant is copied once, when it is folded. A backward pass may need the copy of
            # what the caller can overwrite.
            is_shared = OUTSIDE in aliases.storages(source) or aliases.escapes(source)
            is_needed = facts.constants.is_known(copy) or aliases.is_written(source, copy)
            if has_rows and not (is_shared or is_needed):
                facts.merge(copy, source)


def fold_constants(facts: GraphFacts) -> int:
    """Store each constant that the rest of the program reads. Returns how many."""
    constants, count = facts.constants, 0
    facts.autocast.remember()
    unpacking: set[Node] = set()  # the steps towards a quantised weight's floats
    for node in reversed(list(facts.graph.nodes)):
        if is_erased(node) or node.op != "call_function":
            continue
        if reads_metadata(node) and not node.users and constants.is_fixed(node.all_input_nodes[0]):
            facts.erase(node)  # it can only pass, and would keep a weight alive
        elif not node.users:
            facts.sweep([node])
        elif constants.is_known(node) and any(
            user in unpacking or constants.origin(user) is Origin.UNPACKED for user in node.users
        ):
            unpacking.add(node)
        elif (tensor := _folded(node, facts)) is not None:
            with facts.graph.inserting_before(node):
                facts.redirect(node, constants.store(tensor))
            facts.sweep([node])
            count += 1
    return count


def _folded(node: Node, facts: GraphFacts) -> torch.Tensor | None:
    constants, fake = facts.constants, facts.fakes.tensor(node)
    if fake is None or not constants.is_known(node) or facts.sizes.dense_order(fake) is None:
        return None
    size = size_in_bytes(fake)
    if size > MAX_FOLDED_BYTES and size > max(constants.source_sizes(node), default=0):
        return None
    if facts.aliases.escapes(node) or constants.is_written(node):  # callers may write, too
        return None
    if facts.aliases.is_addressed(node) and not facts.sizes.fills_storage(fake):
        return None
    if not facts.gate.admits(f"the folding of `{title(node)}`", node):
        return None
    tensor = constants.within(node, max(size, MAX_FOLDED_BYTES) * 16)
    if tensor is None or not facts.sizes.same_strides(fake, tensor):
        return None
    return constants.call(_alone, tensor)


def _alone(tensor: torch.Tensor) -> torch.Tensor:
    """A part must not keep a whole alive."""
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def merge_repeats(facts: GraphFacts) -> None:
    """Compute once what new calls, views and mask arithmetic compute several times."""
    seen: dict[Hashable, Node] = {}
    for node in facts.graph.nodes:
        if effects.is_opaque(node):
            seen.clear()
        elif _may_merge(node, facts):
            first = seen.setdefault((node.target, call_key(node.args), call_key(node.kwargs)), node)
            if first is not node and _are_unobserved(first, node, facts):
                facts.merge(node, first)


def keep_range_and_dtypes(facts: GraphFacts) -> None:
    """The last step, so that no rule has to know the operators that it brings in."""
    for node in () if facts.is_lowered else facts.made:
        if not is_erased(node) and (held := facts.fakes.tensor(node)) is not None:
            node.target = composites.stand_in(node.target, node.kwargs, held)
    facts.autocast.settle(facts.add_call)


def _may_merge(node: Node, facts: GraphFacts) -> bool:
    op = node.target
    if isinstance(op, OpOverload) and traits.is_repeatable(op):
        fake = facts.fakes.tensor(node)
        is_mask = fake is not None and not (fake.is_floating_point() or fake.is_complex())
        is_view = facts.made and traits.viewed_arguments(op)
        return bool(node in facts.made or is_mask or is_view) and is_removable(node)
    return node in facts.made and effects.is_size_arithmetic(node)


def _are_unobserved(first: Node, second: Node, facts: GraphFacts) -> bool:
    aliases = facts.aliases
    if aliases.is_written(first, second, *first.all_input_nodes):
        return False
    if aliases.escapes(first) or aliases.escapes(second):
        return False
    # `detach_` writes no element, but would take the gradient of both.
    views = (view for node in (first, second) for view in aliases.views(node))
    return not any(view.target is torch.ops.aten.detach_.default for view in views)
