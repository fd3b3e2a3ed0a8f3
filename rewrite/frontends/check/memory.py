"""Whether there is room to run a graph as it was traced, which may take far more than fused."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.fx import Graph, Node

from rewrite.compat.fakes import FakeTensor, storage_of
from rewrite.compat.operators import short_name
from rewrite.ops.shapes import expression
from rewrite.values import tensors_in

MAX_BYTES = 1 << 30
"""A check may take this much, or as much as the inputs and weights if that is more."""
MAX_SHARE = 0.25
"""Of the memory that is free."""
# The limit of a container, and what it uses, in the two versions of Linux's control groups.
_CGROUP = Path("/sys/fs/cgroup")
_LIMITS = {
    "memory.max": "memory.current",
    "memory/memory.limit_in_bytes": "memory/memory.usage_in_bytes",
}


def held_by(node: Node) -> Any:
    """The fake value of a node, in an ATen graph or in Dynamo's."""
    return node.meta.get("val", node.meta.get("example_value"))


class Footprint:
    """When a graph allocates and frees how much, in terms of its dynamic sizes."""

    def __init__(self, graph: Graph, inputs: Sequence[Any] | None = None) -> None:
        """`inputs` are the fake values of what will be given, if not those of the placeholders."""
        given = [held_by(node) for node in graph.find_nodes(op="placeholder")]
        self._symbols = {
            expression(size): (at, axis)
            for at, fake in enumerate(given if inputs is None else inputs)
            for axis, size in enumerate(fake.shape if type(fake) is FakeTensor else ())
            if isinstance(size, torch.SymInt)
        }
        outside = set(map(storage_of, tensors_in(given)))
        spans: dict[Any, tuple[int, int, Any]] = {}
        for now, node in enumerate(graph.nodes):
            for fake in tensors_in([held_by(used) for used in (node, *node.all_input_nodes)]):
                if (storage := storage_of(fake)) and storage not in outside:
                    first, _, size = spans.get(storage) or (now, now, _bytes(fake))
                    spans[storage] = first, now, size
            is_attention = short_name(node.target) == "scaled_dot_product_attention"
            if is_attention and not held_by(node).is_nested:
                spans[node] = now, now, _scores(node)
        self._spans, self._length = list(spans.values()), len(graph.nodes)

    def peak(self, inputs: Sequence[Any]) -> int:
        """In bytes. A size that depends on data counts as 1."""
        known = {symbol: inputs[at].shape[axis] for symbol, (at, axis) in self._symbols.items()}
        sizes = {size: size.xreplace(known) for size in {span[2] for span in self._spans}}
        for size, value in sizes.items():
            unknown = getattr(value, "free_symbols", ())
            sizes[size] = int(value.xreplace(dict.fromkeys(unknown, 1)) if unknown else value)
        changes = [0] * (self._length + 1)
        for first, last, size in self._spans:
            changes[first] += sizes[size]
            changes[last + 1] -= sizes[size]
        return max(itertools.accumulate(changes))


def _bytes(fake: Tensor) -> Any:
    return expression(torch.func.debug_unwrap(fake).untyped_storage().nbytes())


def _scores(call: Node) -> Any:
    """For arguments that PyTorch has no fused kernel for, it holds the scores twice, in fp32."""
    given: Any = dict(zip(("query", "key"), call.args, strict=False)) | call.kwargs
    query, key = held_by(given["query"]), held_by(given["key"])
    return math.prod(map(expression, (8, *query.shape[:-1], key.shape[-2])))


def allowance(inputs: Sequence[Any]) -> int:
    """How many bytes a check on these inputs may take."""
    tensors = tensors_in(inputs)
    devices = {t.device for t in tensors if t.is_cuda}
    free = min(map(_free_on_gpu, devices)) if devices else _free_on_host()
    own = sum(t.numel() * t.element_size() for t in tensors)
    return int(min(max(MAX_BYTES, own), free * MAX_SHARE))


def _free_on_gpu(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _free_on_host() -> int:
    free = [psutil.virtual_memory().available]
    for limit, used in _LIMITS.items():
        with contextlib.suppress(OSError, ValueError):  # no such group, or no limit
            free.append(int((_CGROUP / limit).read_text()) - int((_CGROUP / used).read_text()))
    return min(free)
