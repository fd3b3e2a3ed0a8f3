"""A match may give a size that depends on the data, as `nonzero` does, if that size stays in it."""

from __future__ import annotations

import math
import operator
from dataclasses import replace

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from rewrite.compiler.terms import post_order
from rewrite.engine.apply import waivers
from rewrite.engine.graph import statements
from rewrite.engine.graph.aliases import reads_metadata
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.match.matches import Match
from rewrite.ops import effects, traits
from rewrite.ops.shapes import expression
from rewrite.values import Declined, tensors_in, title


def with_readers(match: Match, facts: GraphFacts) -> Match:
    """The match, together with the calls that compute with such a size or assert its range."""
    for source in [node for node in match.covered if node.meta.get("unbacked_bindings")]:
        match = replace(match, covered=(*match.covered, *_readers(source, match, facts)))
    return match


def _readers(source: Node, match: Match, facts: GraphFacts) -> list[Node]:
    def symbols(*nodes: Node) -> set[object]:
        return set(free_unbacked_symbols(list(map(facts.fakes.of, nodes))))

    def users(node: Node) -> list[Node]:
        if node in match.roots or not (node in match.covered or _is_about_sizes(node)):
            what = f"`{title(source)}` gives a size that depends on the data"
            raise Declined("effect", f"{what}, and that size is needed outside the match")
        return [user for user in facts.users(node) if user not in match.covered]

    own = symbols(source) - symbols(*source.all_input_nodes)
    sized = (node for node in match.covered if own & symbols(node))
    found = [node for node in post_order(sized, users) if node not in match.covered]
    waivers.check_calls([node for node in found if not _always_holds(node, source, facts)], match)
    return found


def _is_about_sizes(node: Node) -> bool:
    takes_numbers = not any(tensors_in(arg.meta.get("val")) for arg in node.all_input_nodes)
    is_check = takes_numbers and statements.is_assert(node)
    if node.target is operator.getitem:  # tracing picks a result once more, to ask for its size
        return True
    return is_check or reads_metadata(node) or effects.is_size_arithmetic(node)


def _always_holds(node: Node, source: Node, facts: GraphFacts) -> bool:
    """Tracing asserts that a count is not negative, and no more than there are elements."""
    if reads_metadata(node) or not statements.is_assert(node):
        return True
    test = node.all_input_nodes[0]
    if facts.calls.name(node) == "aten.sym_constrain_range_for_size":
        return reads_metadata(test) and not node.kwargs
    if test.target not in (operator.ge, operator.le):
        return False
    size, bound = test.args
    if not (isinstance(size, Node) and reads_metadata(size) and type(bound) is int):
        return False
    if test.target is operator.ge:
        return bound <= 0
    if facts.calls.name(source) not in traits.PICKS_ELEMENTS:
        return False
    # `index` counts the elements of its mask, and not those of its first argument.
    masks = source.all_input_nodes[facts.calls.name(source) == "aten.index" :]
    shape, *others = map(facts.fakes.shape, masks)
    if not all(facts.sizes.same_shape(shape, other) for other in others):
        return False
    count = math.prod(shape)
    return expression(facts.fakes.of(size)).is_Symbol and type(count) is int and bound >= count
