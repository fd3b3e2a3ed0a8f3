"""The fake tensors of a graph: reading them, and running operators on them."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes

from rewrite.compat import process
from rewrite.engine.graph import eager_strides
from rewrite.shapes import NeedsGuard, Sizes
from rewrite.values import Declined, Value, first_line, leaves, mapped, tensors_in

# These log a traceback for every call that fails, and here a failure only declines a rule.
_NOISY = (
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.symbolic_shapes",
    "torch.fx.experimental.recording",
    "torch.fx.experimental.sym_node",
)
_UNSET = object()

_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]


class Fakes:
    def __init__(self, module: GraphModule, ranges: Mapping[Any, Any] | None = None) -> None:
        self._module = module
        self.mode = _mode_of(module)
        self.sizes = Sizes(self.mode.shape_env, ranges)
        self._adopted: dict[Value, Any] = {}
        self._layouts: dict[tuple[Any, str], _Layout] = {}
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

    def tensor(self, value: Any) -> torch.Tensor | None:
        """The fake tensor of a value that is an ordinary dense tensor."""
        held = self.of(value) if isinstance(value, Value) else None
        if type(held) is FakeTensor and held.layout is torch.strided and not held.is_nested:
            return held
        return None

    def update(self, node: Node, held: Any) -> None:
        node.meta["val"] = held
        node.meta.pop("tensor_meta", None)
        self._adopted.pop(node, None)

    def _adopt(self, leaf: Any) -> Any:
        if type(leaf) not in (torch.Tensor, torch.nn.Parameter, FakeTensor):
            return leaf
        if getattr(leaf, "fake_mode", None) is self.mode or leaf.layout is not torch.strided:
            return leaf
        return self.like(leaf)

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        """A fake tensor of the same layout, with storage of its own."""
        return self._new(_layout_of(tensor), is_symbolic(tensor))

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return FakeTensor(self.mode, torch.empty(shape, dtype=dtype, device="meta"), device)

    def _new(self, layout: _Layout, symbolic: bool = False) -> torch.Tensor:
        shape, strides, dtype, device = layout
        if symbolic:
            with self.mode:
                return torch.empty_strided(shape, strides, dtype=dtype, device=device)
        meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        return FakeTensor(self.mode, meta, device)

    def permuted(self, tensor: torch.Tensor, axes: list[int]) -> torch.Tensor:
        """Unlike `run`, this cannot fail."""
        try:
            return self.run(torch.ops.aten.permute.default, (tensor, axes), {})
        except Declined:
            shape, strides = ([sizes[a] for a in axes] for sizes in (tensor.shape, tensor.stride()))
            return self._new((torch.Size(shape), tuple(strides), tensor.dtype, tensor.device), True)

    def run(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The fake result of a call on values, or on fake tensors."""
        args, kwargs = mapped((args, kwargs), lambda a: self.of(a) if isinstance(a, Value) else a)
        if target is operator.getitem and isinstance(args[0], list | tuple):
            if not -len(args[0]) <= args[1] < len(args[0]):
                raise Declined("build", f"there is no result {args[1]} among {len(args[0])}")
            return args[0][args[1]]
        flat = list(leaves((args, kwargs)))
        if any(map(is_symbolic, flat)):
            result = self.dispatch(target, args, kwargs, symbolic=True)
            return self.as_in_eager_mode(target, args, kwargs, result)
        # Layers repeat, and a fake call costs ten times as much as a fake tensor.
        key = target, repr(mapped((args, kwargs), _signature))
        if key in self._layouts:
            return self._new(self._layouts[key])
        result = self.dispatch(target, args, kwargs, symbolic=False)
        result = self.as_in_eager_mode(target, args, kwargs, result)
        if _is_new(result, tensors_in(flat)):
            self._layouts[key] = _layout_of(result)
        return result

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
                    return _for_any_size(self.mode, lambda: target(*args, **kwargs))
                return target(*args, **kwargs)
        except Exception as error:
            name = getattr(target, "_opname", target)
            raise Declined("build", f"`{name}` fails here: {first_line(error)}") from error

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Keep the caller's modes out of a run, and the run's guards out of the program."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(process.exclusively())
            stack.enter_context(process.without_logs(_NOISY))
            stack.enter_context(_disable_current_modes())
            stack.enter_context(torch._C._DisableAutocast())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            stack.enter_context(self.sizes.no_new_guards())
            yield


def _for_any_size(mode: FakeTensorMode, call: Callable[[], Any]) -> Any:
    """Switch off what guards on sizes for ends of its own: the cache, and choosing a library."""
    with process.replaced(mode, "cache_enabled", False), enable_python_dispatcher():
        # Every thread sees the libraries' switches, so they are the last resort.
        with contextlib.suppress(NeedsGuard):
            return call()
        with _without_libraries():
            return call()


@contextlib.contextmanager
def _without_libraries() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for library in ("mkldnn", "nnpack", "cudnn"):
            switch = getattr(torch._C, f"_set_{library}_enabled")
            stack.callback(switch, getattr(torch._C, f"_get_{library}_enabled")())
            switch(False)
        yield


def _layout_of(tensor: torch.Tensor) -> _Layout:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _signature(leaf: Any) -> Any:
    return (leaf.layout, *_layout_of(leaf)) if isinstance(leaf, torch.Tensor) else leaf


def _is_new(result: Any, inputs: list[torch.Tensor]) -> bool:
    if type(result) is not FakeTensor or is_symbolic(result) or result.layout is not torch.strided:
        return False
    return not result.storage_offset() and storage_of(result) not in map(storage_of, inputs)


def is_symbolic(held: Any) -> bool:
    if isinstance(held, torch.Tensor):
        return held._has_symbolic_sizes_strides
    return isinstance(held, torch.SymInt | torch.SymFloat | torch.SymBool)


def storage_of(tensor: torch.Tensor) -> int | None:
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else None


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
