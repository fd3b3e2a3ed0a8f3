"""The fake tensors of a graph: reading them, and running operators on them."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from rewrite.compat import process
from rewrite.compat.fakes import (
    FakeTensor,
    FakeTensorMode,
    for_any_size,
    is_symbolic,
    laid_out,
    storage_of,
    undisturbed,
)
from rewrite.compat.operators import short_name
from rewrite.compat.symbols import NeedsGuard
from rewrite.engine.graph import eager_strides
from rewrite.ops.shapes import Ranges, Size, Sizes, simplest
from rewrite.values import Declined, Value, first_line, leaves, mapped, tensors_in

_UNSET = object()

_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]


class Fakes:
    """Gives the fake tensor of a value, and the fake result of a call that is not in the graph."""

    def __init__(self, module: GraphModule, ranges: Ranges = None) -> None:
        self._module = module
        self.mode = _mode_of(module)
        self.sizes = Sizes(self.mode.shape_env, ranges)
        self._adopted: dict[Value, Any] = {}
        self._dense: dict[Value, torch.Tensor | None] = {}
        self._shapes: dict[Value, list[Size]] = {}
        self._results: dict[Hashable, torch.Tensor] = {}
        self._numbers: dict[Any, int] = {}
        self._eager = eager_strides.EagerStrides()

    def of(self, value: Value) -> Any:
        """What a value holds, with fake tensors for real ones; None if the graph does not say."""
        held = value.meta.get("val")
        if type(held) is FakeTensor and held.fake_mode is self.mode:
            return held
        if (adopted := self._adopted.get(value, _UNSET)) is _UNSET:
            if held is None and value.op == "get_attr":
                held = operator.attrgetter(str(value.target))(self._module)
            adopted = self._adopted[value] = mapped(held, self._adopt)
        return adopted

    def of_arguments(self, args: Any, kwargs: Any) -> Any:
        """The arguments of a call, with what each value holds in its place."""
        return mapped((args, kwargs), lambda a: self.of(a) if isinstance(a, Value) else a)

    def tensor(self, value: object) -> torch.Tensor | None:
        """The fake tensor of a value that is an ordinary dense tensor."""
        if not isinstance(value, Value):
            return None
        if value not in self._dense:
            held = self.of(value)
            is_dense = type(held) is FakeTensor and held.layout is torch.strided
            self._dense[value] = held if is_dense and not held.is_nested else None
        return self._dense[value]

    def shape(self, value: Value) -> list[Size]:
        """Of a tensor, with plain numbers where they are known. The list must not be changed."""
        if value not in self._shapes:
            self._shapes[value] = list(map(simplest, self.of(value).shape))
        return self._shapes[value]

    def update(self, node: Node, held: Any) -> None:
        node.meta["val"] = held
        node.meta.pop("tensor_meta", None)
        self._adopted.pop(node, None)
        self._dense.pop(node, None)
        self._shapes.pop(node, None)

    def _adopt(self, leaf: Any) -> Any:
        if type(leaf) not in (torch.Tensor, torch.nn.Parameter, FakeTensor):
            return leaf
        if getattr(leaf, "fake_mode", None) is self.mode or leaf.layout is not torch.strided:
            return leaf
        # Under `vmap` a fused operator would run once for each sample, so no rule is to match.
        return self.like(leaf) if torch.func.debug_unwrap(leaf) is leaf else leaf

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        """A fake tensor of the same layout, with storage of its own."""
        return self._new(_layout_of(tensor), is_symbolic(tensor))

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return FakeTensor(self.mode, torch.empty(shape, dtype=dtype, device="meta"), device)

    def _new(self, layout: _Layout, symbolic: bool = False) -> torch.Tensor:
        if symbolic:
            return laid_out(self.mode, layout)
        shape, strides, dtype, device = layout
        meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        return FakeTensor(self.mode, meta, device)

    def permuted(self, tensor: torch.Tensor, axes: list[int]) -> torch.Tensor:
        """Unlike `run`, this cannot fail."""
        try:
            return self.run(torch.ops.aten.permute.default, (tensor, axes), {})
        except Declined:
            shape, strides = ([sizes[a] for a in axes] for sizes in (tensor.shape, tensor.stride()))
            return self._new((torch.Size(shape), tuple(strides), tensor.dtype, tensor.device), True)

    def run(
        self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_virtual: bool = False
    ) -> Any:
        """The fake result of a call on values, or on fake tensors. Virtual calls may share one."""
        args, kwargs = self.of_arguments(args, kwargs)
        if target is operator.getitem and isinstance(args[0], list | tuple):
            if not -len(args[0]) <= args[1] < len(args[0]):
                raise Declined("build", f"there is no result {args[1]} among {len(args[0])}")
            return args[0][args[1]]
        flat = leaves((args, kwargs))
        symbolic = any(map(is_symbolic, flat))
        # Layers repeat, and a fake call costs ten times as much as a fake tensor.
        key = target, repr(mapped((args, kwargs), self._described))
        if (known := self._results.get(key)) is not None:
            with contextlib.suppress(NeedsGuard):
                return known if is_virtual else self._new(_layout_of(known), symbolic)
        result = self.dispatch(target, args, kwargs, symbolic)
        result = self.as_in_eager_mode(target, args, kwargs, result)
        if _is_new(result, tensors_in(flat)):
            self._results[key] = result
        return result

    def have_one_type(self, a: Value, b: Value) -> bool:
        ours, theirs = tensors_in(self.of(a)), tensors_in(self.of(b))
        return len(ours) == len(theirs) and all(
            (x.dtype, x.device) == (y.dtype, y.device) and self.sizes.same_shape(x.shape, y.shape)
            for x, y in zip(ours, theirs, strict=True)
        )

    def _described(self, leaf: Any) -> Any:
        """A signature with a short name for each symbolic size, since printing one is slow."""
        if isinstance(leaf, torch.Tensor):
            sizes = [*leaf.shape, *leaf.stride()]
            sizes = [*map(self._described, sizes)] if is_symbolic(leaf) else sizes
            return leaf.layout, sizes, leaf.dtype, leaf.device
        if is_symbolic(leaf):
            return type(leaf), self._numbers.setdefault(leaf.node.expr, len(self._numbers))
        return leaf

    def as_in_eager_mode(self, target: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """The fake `result` of a call on fake tensors; or another, with eager mode's strides."""
        measured, fakes = self._eager.of(target, args, kwargs, result), tensors_in(result)
        if measured is None or len(measured) != len(fakes):
            return result
        given, better = set(map(storage_of, tensors_in((args, kwargs)))), {}
        for fake, wanted in zip(fakes, measured, strict=True):
            is_view, symbolic = storage_of(fake) in given, is_symbolic(fake)
            with contextlib.suppress(Declined, LookupError, NeedsGuard):
                if (strides := eager_strides.in_terms_of(fake, wanted, is_view)) is None:
                    continue
                if is_view:
                    view, given_to = torch.ops.aten.as_strided.default, (fake, fake.shape, strides)
                    better[id(fake)] = self.dispatch(view, given_to, {}, symbolic)
                else:
                    layout = fake.shape, tuple(strides), fake.dtype, fake.device
                    better[id(fake)] = self._new(layout, symbolic)
        return mapped(result, lambda leaf: better.get(id(leaf), leaf)) if better else result

    def dispatch(self, target: Any, args: Any, kwargs: Any, symbolic: bool) -> Any:
        """A call on fake tensors, just as PyTorch answers it."""
        try:
            with self.mode:
                if symbolic:
                    return for_any_size(self.mode, lambda: target(*args, **kwargs))
                return target(*args, **kwargs)
        except Exception as error:
            reason = f"`{short_name(target)}` fails here: {first_line(error)}"
            raise Declined("build", reason) from error

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Keep the caller's modes out of a run, and the run's guards out of the program."""
        with process.exclusively(), undisturbed(), self.sizes.no_new_guards():
            yield


def dtypes_in(held: Any) -> list[torch.dtype]:
    return [tensor.dtype for tensor in tensors_in(held)]


def float_dtypes_in(held: Any) -> set[torch.dtype]:
    return {dtype for dtype in dtypes_in(held) if dtype.is_floating_point}


def _layout_of(tensor: torch.Tensor) -> _Layout:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _is_new(result: Any, inputs: list[torch.Tensor]) -> bool:
    if type(result) is not FakeTensor or result.layout is not torch.strided:
        return False
    if is_symbolic(result) and has_free_unbacked_symbols(result):  # another call has other sizes
        return False
    starts = type(offset := result.storage_offset()) is int and not offset
    return starts and storage_of(result) not in map(storage_of, inputs)


def _mode_of(module: GraphModule) -> FakeTensorMode:
    """The mode that knows the graph's symbols, or else that of its last tensor."""
    for node in module.graph.find_nodes(op="placeholder"):
        for held in tensors_in(node.meta.get("val")):
            if isinstance(held, FakeTensor) and is_symbolic(held):
                return held.fake_mode
    for node in reversed(module.graph.nodes):
        for held in tensors_in(node.meta.get("val")):
            if isinstance(held, FakeTensor):
                return held.fake_mode
    return FakeTensorMode()
