"""Say which calls skip the rows that nothing reads, and what keeps such rows alive."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from torch.fx import Graph

from rewrite.compat.operators import short_name
from rewrite.engine.report import Place
from rewrite.replacements.operators.attention import Attention
from rewrite.runtime import lower
from rewrite.runtime.liveness.hints import is_hinted, with_hints
from rewrite.runtime.liveness.needs import ATTENTION, Everything, Needs, name_of
from rewrite.runtime.program import Step
from rewrite.tools.explain.wording import several


def lines(graph: Graph) -> Iterator[str]:
    program, nodes = lower.lower(graph), {node.name: node for node in graph.nodes}
    needs, kept = Needs(program), defaultdict[str, list[Step]](list)

    def where(steps: list[Step]) -> str:
        return several([Place.of(nodes[step.node]) for step in steps])

    for slot, step in needs.steps.items():
        call = Attention(*step.args) if name_of(step) == ATTENTION else None
        need = needs.of.get(slot)
        if call and (call.bias, call.keep) != (None, None) and isinstance(need, Everything):
            reason = "the model returns every row"
            if reader := need.reader:
                reason = f"`{short_name(reader.target)}` at {where([reader])} reads every row"
            kept[reason].append(step)
    skipping = list(filter(is_hinted, with_hints(program).steps))
    if skipping or kept:
        yield f"dead rows: {len(skipping) or 'no'} calls can skip them"
    if skipping:
        yield f"  {where(skipping)}, in a large call whose masks hide rows"
    for reason, steps in kept.items():
        yield f"  {where(steps)}, computed for every query in spite of a mask"
        yield f"    {reason}"
