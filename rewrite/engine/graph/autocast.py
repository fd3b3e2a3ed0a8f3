"""Keep the dtypes that a graph has when it is called under autocast.

Calls that agree without autocast may differ with it: `x @ w + b` gives float32 where `addmm` gives
bfloat16. So the dtypes under autocast are worked out before the first rewrite, and again after the
last. Where a replaced value's differ, they are put right in a way that does nothing otherwise.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from rewrite.compat.operators import OpOverload
from rewrite.engine.graph.eager_strides import example_of
from rewrite.engine.graph.fakes import Fakes
from rewrite.ops import schemas, traits
from rewrite.values import Declined, Value, leaves, mapped, tensors_in

# Whether the inputs come from code that autocast has lowered too, and autocast's dtype. Where no
# repair suits all of these cases, the earlier ones count for more.
_CASES = tuple(itertools.product((False, True), (torch.bfloat16, torch.float16)))

Dtypes = tuple[torch.dtype | None, ...]
"""A tensor's dtype in each case. None if the program fails there, or if the value is no tensor."""

_NO_TENSOR: Dtypes = (None,) * len(_CASES)
_CALLS: dict[Hashable, list[Dtypes]] = {}


class Autocast:
    """The dtypes of one graph under autocast. A node has a `Dtypes` for each of its results."""

    def __init__(self, graph: Graph, fakes: Fakes, weights: Container[Node], is_on: bool) -> None:
        self._graph, self._fakes, self._weights = graph, fakes, weights
        self._is_on = is_on
        self._dtypes: dict[Node, list[Dtypes]] = {}
        self._layouts: dict[Node, Hashable] = {}  # all else that a result's dtype can depend on
        # For each node that has replaced another, the dtypes that its users had.
        self._wanted: dict[Node, Dtypes] = {}
        self._wanted_by: dict[tuple[Node, Node], Dtypes] = {}

    def remember(self) -> None:
        """Before anything is replaced."""
        if self._is_on and not self._dtypes:
            for node in self._graph.nodes:
                self._dtypes[node] = self._follow(node)

    def lowered_operands(self, calls: Iterable[Value]) -> set[Value]:
        """Those arguments of new calls that a later autocast may cast down."""
        known = (call for call in calls if self._is_on and isinstance(call.target, OpOverload))
        lowering = (call for call in known if schemas.name_of(call.target) in traits.LOWERED)
        return {operand for call in lowering for operand in call.all_input_nodes}

    def may_change(self, node: Node) -> bool:
        """Whether autocast gives a remembered tensor another dtype, for inputs as traced."""
        cases = zip(_CASES, self._dtypes[node][0], strict=True)
        return any(d != self._fakes.of(node).dtype for (lowered, _), d in cases if not lowered)

    def replace(self, old: Node, new: Node) -> None:
        """Before `new` takes the place of `old`."""
        wanted = self._original(old)
        if wanted is None or self._fakes.tensor(new) is None:
            return
        self._wanted[new] = self._original(new) or wanted
        for user in old.users:
            self._wanted_by[new, user] = self._wanted_by.pop((old, user), wanted)

    def _original(self, node: Node) -> Dtypes | None:
        return self._wanted.get(node) or next(iter(self._dtypes.get(node, ())), None)

    def settle(self, add_call: Callable[..., Node]) -> None:
        """After the last change. `add_call` is that of `GraphFacts`."""
        for node in list(self._graph.nodes) if self._wanted else ():
            self._dtypes[node] = self._follow(node)
            if node not in self._wanted:
                continue
            groups: dict[Dtypes, list[Node]] = defaultdict(list)
            for user in node.users:
                groups[self._wanted_by.get((node, user), self._wanted[node])].append(user)
            if len(groups) == 1:
                self._promote(node, *groups)
            for wanted, users in groups.items():
                self._cast(node, wanted, users, add_call)

    def _promote(self, node: Node, wanted: Dtypes) -> None:
        """Set `promote` on the fused operator that computes `node`, if that helps."""
        so_far, source = _agreement(self._dtypes[node][0], wanted), node
        if all(so_far):
            return
        while self._keeps_dtype(source) and len(source.all_input_nodes[0].users) == 1:
            source = source.all_input_nodes[0]
        if source.target is operator.getitem and source.args[1] == 0:
            source = source.all_input_nodes[0]
        op: Any = source.target
        named = schemas.by_name(op, source.args, source.kwargs) if traits.is_fused(op) else {}
        if named.get("promote") is False:
            args, kwargs = schemas.as_written(op, {**named, "promote": True})
            promoted = self._call(source, tuple(args), kwargs)[0]
            if _agreement(promoted, wanted) > so_far:
                source.args, source.kwargs = tuple(args), kwargs
                self._dtypes[node] = [promoted]

    def _cast(
        self, node: Node, wanted: Dtypes, users: list[Node], add_call: Callable[..., Node]
    ) -> None:
        held, now = self._fakes.of(node), self._dtypes[node][0]
        if all(_agreement(now, wanted)):
            return
        casts = [(None, True), (torch.float32, False), (held.dtype, False), (held.dtype, True)]
        best = max(casts, key=lambda cast: _agreement(_after(*cast), wanted))
        if _agreement(_after(*best), wanted) > _agreement(now, wanted):
            with self._graph.inserting_after(node):
                cast = add_call(torch.ops.rewrite.autocast.default, (node, *best), {}, held, node)
            self._dtypes[cast] = [_after(*best)]
            for user in users:
                user.replace_input_with(node, cast)

    def _follow(self, node: Node) -> list[Dtypes]:
        """The dtypes of a node, from those of its arguments."""
        if node.target is operator.getitem and isinstance(node.args[1], int):
            parent = node.all_input_nodes[0]
            if isinstance(self._fakes.of(parent), list | tuple):
                return [self._dtypes[parent][node.args[1]]]
        results = self._results(node)
        has_floats = any(isinstance(x, Tensor) and x.dtype.is_floating_point for x in results)
        if not (isinstance(node.target, OpOverload) and has_floats):
            return self._from_outside(node)
        if self._keeps_dtype(node):
            return self._dtypes[node.all_input_nodes[0]] * len(results)
        if node.meta.get("unbacked_bindings"):  # to run it would add symbols to the program's
            source = self._fakes.tensor(node.args[0]) if node.args else None
            return [
                self._dtypes[node.all_input_nodes[0]][0]
                if source is not None and getattr(held, "dtype", None) == source.dtype
                else guess
                for held, guess in zip(results, self._from_outside(node), strict=True)
            ]
        return self._call(node, node.args, node.kwargs)

    def _results(self, node: Node) -> list[Any]:
        held = self._fakes.of(node)
        return list(held) if isinstance(held, list | tuple) else [held]

    def _keeps_dtype(self, node: Node) -> bool:
        op = node.target
        if not isinstance(op, OpOverload) or op is torch.ops.aten.view.dtype:
            return False
        name = schemas.name_of(op)
        is_view = name in traits.MAYBE_RESHAPES or (op.is_view and op.namespace == "aten")
        if not is_view or name in traits.CASTS:
            return False
        source = self._fakes.tensor(node.args[0])
        return source is not None and source.is_floating_point()

    def _from_outside(self, node: Node) -> list[Dtypes]:
        """An input, or another value that cannot be followed. A vector is taken for a weight."""

        def dtypes(held: Any) -> Dtypes:
            if not isinstance(held, Tensor):
                return _NO_TENSOR
            varies = held.dtype == torch.float32 and held.dim() > 1 and node not in self._weights
            return tuple(low if lowered and varies else held.dtype for lowered, low in _CASES)

        return list(map(dtypes, self._results(node)))

    def _call(self, node: Node, args: Any, kwargs: Any) -> list[Dtypes]:
        # Layers repeat, so most calls have been seen before, if with other sizes.
        count = len(self._results(node))
        key = node.target, count, *map(self._signature, leaves((args, kwargs))), *kwargs
        if key not in _CALLS:
            try:
                found = [self._run(node, args, kwargs, case) for case in range(len(_CASES))]
            except LookupError:
                return self._from_outside(node)
            _CALLS[key] = list(zip(*(row or [None] * count for row in found), strict=True))
        return _CALLS[key]

    def _signature(self, leaf: object) -> object:
        if not isinstance(leaf, Node):
            return type(leaf) if type(leaf) in (int, float) else repr(leaf)
        if (held := self._fakes.tensor(leaf)) is None:
            return type(self._fakes.of(leaf))
        if leaf not in self._layouts:
            units = [type(size) is int and size == 1 for size in self._fakes.shape(leaf)]
            self._layouts[leaf] = held.device, *units
        return self._dtypes[leaf][0], self._layouts[leaf]

    def _run(self, node: Node, args: Any, kwargs: Any, case: int) -> list[Any] | None:
        """The dtypes of a call in one case, or None if it fails. Raises for odd arguments."""

        def example(leaf: Any) -> Any:
            if not isinstance(leaf, Node):
                return leaf
            if (held := self._fakes.tensor(leaf)) is None:
                if tensors_in(self._fakes.of(leaf)):
                    raise LookupError("it is no dense tensor")
                return example_of(self._fakes.of(leaf))
            if (dtype := self._dtypes[leaf][0][case]) is None:
                raise Declined("build", "an earlier call fails")
            return self._fakes.empty(list(map(example_of, held.shape)), dtype, held.device)

        device = tensors_in(self._fakes.of(node))[0].device.type
        try:
            args, kwargs = mapped((args, kwargs), example)
            with _enabled(device, _CASES[case][1]):
                result = self._fakes.dispatch(node.target, args, kwargs, symbolic=False)
        except Declined:
            return None
        results = result if isinstance(result, list | tuple) else [result]
        return [getattr(held, "dtype", None) for held in results]


def _after(dtype: torch.dtype | None, lowered: bool) -> Dtypes:
    """What `rewrite.autocast` gives with these arguments."""
    return tuple(torch.promote_types(dtype or low, low) if lowered else dtype for _, low in _CASES)


def _agreement(found: Dtypes, wanted: Dtypes) -> list[bool]:
    return [a is None or b is None or a == b for a, b in zip(found, wanted, strict=True)]


@contextlib.contextmanager
def _enabled(device: str, dtype: torch.dtype) -> Iterator[None]:
    """`torch.autocast` would ask whether the device is there, and empty the caller's cache."""
    if not torch.amp.is_autocast_available(device):
        yield
        return
    before = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, True)
    torch.set_autocast_dtype(device, dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, before[0])
        torch.set_autocast_dtype(device, before[1])
