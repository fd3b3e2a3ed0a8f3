"""With the waiver `dtype`, a result may have another dtype, which the calls after it then take."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node, map_arg

from rewrite.compat import process
from rewrite.compat.fakes import SYMBOLIC
from rewrite.compat.operators import OpOverload
from rewrite.engine.apply.building import Replacement
from rewrite.engine.graph.aliases import reads_metadata
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.graph.fakes import dtypes_in, float_dtypes_in
from rewrite.engine.match.matches import Match
from rewrite.ops import effects, traits
from rewrite.values import Declined, mapped, tensors_in, title


def after(match: Match, replacement: Replacement, facts: GraphFacts) -> dict[Node, Any]:
    """What the results will hold, and each call that then has an argument of another dtype."""
    fakes, new = facts.fakes, dict[Node, Any]()
    for root, result in zip(match.roots, replacement.results, strict=True):
        if (dtype := fakes.of(result).dtype) != fakes.of(root).dtype:
            new[root] = fakes.run(torch.ops.aten._to_copy.default, (root,), {"dtype": dtype})
    waiting = {user for root in new for user in root.users}
    while waiting := waiting.difference(match.covered, facts.dead, new):
        node = min(waiting)
        new[node] = _result(node, new, facts)
        if dtypes_in(new[node]) != dtypes_in(fakes.of(node)) and node.op != "output":
            waiting.update(node.users)
    # A cast may become a view, or stop being one.
    if facts.aliases.is_written(*(node for node in new if node.op != "output")):
        raise Declined("dtype", "a tensor that would get another dtype is written")
    return new


def _result(node: Node, new: dict[Node, Any], facts: GraphFacts) -> Any:
    fakes, op = facts.fakes, node.target
    if reads_metadata(node) or (node.op == "output" and not (facts.is_body or facts.is_lowered)):
        return fakes.of(node)
    args, kwargs = map_arg((node.args, node.kwargs), lambda x: new.get(x, x))
    is_known = op is operator.getitem or isinstance(op, OpOverload)
    if not is_known or node.meta.get("unbacked_bindings") or op is torch.ops.aten.view.dtype:
        what = "the graph's caller" if node.op == "output" else f"`{title(node)}`"
        raise Declined("dtype", f"{what} cannot take another dtype")
    # Not every fake kernel checks what the real one does.
    old, given = fakes.of_arguments(node.args, node.kwargs), fakes.of_arguments(args, kwargs)
    was, now = float_dtypes_in(old), float_dtypes_in(given)
    if isinstance(op, OpOverload) and len(now) > max(len(was), 1) and not traits.is_pointwise(op):
        raise Declined("dtype", f"`{title(node)}` would mix {' and '.join(sorted(map(str, now)))}")
    held = fakes.run(op, args, kwargs)
    acts = effects.effect_of(node) is effects.Effect.EFFECT
    may_try = getattr(op, "namespace", "") == "aten" and not acts
    if may_try and not _has_kernel(op, given) and _has_kernel(op, old):
        raise Declined("dtype", f"`{title(node)}` has no kernel for the new dtype")
    return held if dtypes_in(held) != dtypes_in(fakes.of(node)) else fakes.of(node)


def _has_kernel(op: Any, arguments: Any) -> bool:
    """Whether the CPU's kernel takes tensors of one element in the dtypes of these."""

    def small(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return torch.zeros([1] * leaf.dim(), dtype=leaf.dtype, device="cpu")
        return 1 if isinstance(leaf, SYMBOLIC) else leaf

    try:
        args, kwargs = mapped(arguments, small)
        with process.without_warnings():
            op(*args, **kwargs)
    except NotImplementedError:  # another device may have the kernel
        return any(tensor.device.type != "cpu" for tensor in tensors_in(arguments))
    except Exception:
        return False
    return True
