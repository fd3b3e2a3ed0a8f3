"""`flex_attention` as plain attention, in which the rules can find its mask and its bias.

The steps are those of eager mode, which asks `mask_mod` about every score and reads no blocks.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from rewrite.compat.graphs import copy_graph
from rewrite.compiler.terms import Rule
from rewrite.engine.driver import rewrite_graph
from rewrite.engine.graph.facts import Context
from rewrite.engine.graph.fakes import Fakes
from rewrite.frontends import subgraphs
from rewrite.ops import effects
from rewrite.ops.shapes import Ranges

_SOFTMAX = torch.ops.aten._safe_softmax.default  # noqa: SLF001


def inline_flex_attention(module: GraphModule, rules: Sequence[Rule], ranges: Ranges) -> None:
    """Take apart each call that the rules then fuse. Any other may yet meet Inductor's kernel."""
    for call in [node for node in module.graph.nodes if node.op == "call_function"]:
        kind = effects.higher_order_name(call)
        if kind == "wrap_with_set_grad_enabled":
            inline_flex_attention(next(effects.subgraphs(call)), rules, ranges)
        if kind != "flex_attention" or not (body := _steps(call, Fakes(module, ranges))):
            continue
        rewrite_graph(trial := copy_graph(body), rules, Context(ranges=ranges))
        if not trial.graph.find_nodes(op="call_function", target=_SOFTMAX):
            functions = [node for node in call.all_input_nodes if node.op == "get_attr"]
            for unused in [item for item in call.users if not item.users]:
                module.graph.erase_node(unused)
            subgraphs.inline(module, call, body, call.all_input_nodes, "")
            for unused in [node for node in functions if not node.users]:
                module.graph.erase_node(unused)


def _steps(call: Node, fakes: Fakes) -> GraphModule | None:
    """None if the statistics of the rows are used, or if the steps depend on the sizes."""
    if any(u.target is not operator.getitem or (u.args[1] and u.users) for u in call.users):
        return None
    wanted = fakes.of(call)[0]
    order = fakes.sizes.dense_order(wanted)
    if order is None or wanted.dtype != fakes.of(call.all_input_nodes[0]).dtype:  # by autocast
        return None

    def laid_out(*args: Any) -> tuple[Tensor]:
        back = list(map(order.index, range(4)))
        return (_attention(*args).permute(order).contiguous().permute(back),)

    try:
        with fakes.session():
            body = subgraphs.traced(call, laid_out, fakes)
    except Exception:  # the user's two functions may do anything
        return None
    return None if body.graph.find_nodes(op="get_attr") else body


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: GraphModule,
    block_mask: tuple[Any, ...],
    scale: float,
    _kernel_options: Any,
    score_operands: Sequence[Any] = (),
    mask_operands: Sequence[Any] = (),
) -> Tensor:
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(wide) @ k.to(wide).mT * scale
    indices = [torch.arange(size, device=q.device) for size in scores.shape]
    scores = _for_each(score_mod, [scores], indices, score_operands)
    # The mask is broadcast along the axes that it does not ask about.
    asked = block_mask[-1].graph.find_nodes(op="placeholder")
    indices = [index if n.users else index[:1] for index, n in zip(indices, asked, strict=False)]
    keep = _for_each(block_mask[-1], [], indices, mask_operands)
    return _SOFTMAX(torch.where(keep, scores.to(wide), -math.inf), -1).to(q.dtype) @ v


def _for_each(
    function: Any, scores: list[Tensor], indices: list[Tensor], operands: Sequence[Any]
) -> Tensor:
    """A function of one score and its position, over the batch, heads, rows and keys."""
    for axis in reversed(range(4)):
        along = [0 if at == axis else None for at in range(4)]
        function = torch.vmap(function, (*[0] * len(scores), *along, *[None] * len(operands)))
    return function(*scores, *indices, *operands)
