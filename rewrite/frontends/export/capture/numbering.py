"""Value numbering of a graph that is being traced, to tell whether two calls compute the same."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from rewrite.compat.fakes import SYMBOLIC, FakeTensor, storage_of, without_modes
from rewrite.compat.operators import OpOverload
from rewrite.compat.tracers.tracing import node_of
from rewrite.ops import effects
from rewrite.values import mapped, tensors_in


class Numbering:
    """Equal numbers stand for equal values, also across the traces that share `known`."""

    def __init__(
        self, tracer: Any, inputs: Sequence[Any], start: int, known: dict[Hashable, int]
    ) -> None:
        """The call has these `inputs`, and its nodes are those from `start` on."""
        self._root, self._known = tracer.root, known
        self._numbers: dict[Node, Hashable] = {}
        self._last_write: dict[int | None, Hashable] = {}
        self.effects: list[Hashable] = []
        """The call's random draws, and its writes to what it did not make."""
        given = {node_of(x): at for at, x in enumerate(inputs) if isinstance(x, Tensor)}
        stored: set[int | None] = set()
        older: set[int | None] = set()
        for at, node in enumerate(tracer.graph.nodes):
            if node.op != "call_function":
                stored |= _storages([node])
            if at < start:
                older |= _storages([node])
            is_call = isinstance(node.target, OpOverload)
            written = _storages(effects.written_by(node)) if is_call else set()
            if written & stored:  # the result of a write to a real tensor has a storage of its own
                stored |= _storages([node])
            if node in given:
                self._numbers[node] = "input", given[node]
            elif (at < start and written & stored) or (not written and _is_idle(node)):
                # The graph updates a buffer at each call too.
                self._numbers[node] = self._numbers[node.all_input_nodes[0]]
            else:
                key = self._key(node, at)
                if draws := effects.waiver_for(node) in ("random", "collectives"):
                    key = key, ("earlier", at) if at < start else len(self.effects)
                number = self._numbers[node] = known.setdefault(key, len(known))
                self._last_write.update(dict.fromkeys(written, number))
                if at >= start and (draws or written & (older | stored)):
                    self.effects.append(number)

    def _key(self, node: Node, at: int) -> Hashable:
        if isinstance(held := node.meta.get("val"), SYMBOLIC) and node.op != "placeholder":
            return str(held)
        if node.op == "get_attr":
            held = operator.attrgetter(str(node.target))(self._root)
            if isinstance(held, GraphModule):
                return held.code
            is_written = any(node in effects.written_by(user) for user in node.users)
            return ("object", id(held)) if is_written else _constant(held)
        if node.op == "placeholder":
            return at
        return str(node.target), repr(mapped((node.args, node.kwargs), self.of))

    def of(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            value = node_of(value) or _constant(value)
        if isinstance(value, Node):
            writes = map(self._last_write.get, _storages([value]))
            return self._numbers[value], *(write for write in writes if write is not None)
        is_plain = isinstance(value, (int, float, complex, str, bytes, tuple, *SYMBOLIC))
        return str(value) if is_plain or type(value).__module__ == "torch" else type(value)


def _storages(nodes: Sequence[Node]) -> set[int | None]:
    return set(map(storage_of, tensors_in([node.meta.get("val") for node in nodes]))) - {None}


def _is_idle(node: Node) -> bool:
    """Whether a call gives its argument back. The tracer then takes the one for the other."""
    if not (node.args and isinstance(source := node.args[0], Node)):
        return False
    held: Any = node.meta.get("val"), source.meta.get("val")
    if not all(isinstance(x, Tensor) and storage_of(x) for x in held):
        return False
    result, argument = (
        f"{storage_of(x)} {x.dtype} {x.shape} {x.stride()} {x.storage_offset()}" for x in held
    )
    return result == argument


def _constant(held: Any) -> Hashable:
    """Each call makes its literals anew, so small tensors are known by their values."""
    if isinstance(held, Tensor) and not isinstance(held, FakeTensor) and held.numel() <= 4096:
        with without_modes():
            return str(held.dtype), str(held.tolist())
    return "object", id(held)
