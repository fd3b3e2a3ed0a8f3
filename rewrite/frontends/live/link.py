"""Keep the module that `optimize` returns in step with the model that it came from.

Before each call it takes over the weights that the model has replaced, folds again those that have
changed, and warns of any other change, which only a new trace could follow.
"""

from __future__ import annotations

import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from rewrite.compat import export
from rewrite.compat.fakes import active_fake_mode
from rewrite.compat.modules import STATE, call_with_hooks, layers_of, replace_call, weight_tables
from rewrite.compat.process import exclusively
from rewrite.frontends.export import freezing
from rewrite.frontends.export.owners import Owners, listed
from rewrite.frontends.live import direct
from rewrite.replacements.runtime.stamps import Stamps

Freeze = Callable[[ExportedProgram], tuple[ExportedProgram, Collection[str]]]
"""Gives the frozen program, and the names of the weights whose values went into it."""

# A folded weight up to this size outlives its model, so that the others can be folded again.
KEPT_BYTES = 1 << 16
_AGAIN = 'Rewrite the model again, or use torch.compile(model, backend="rewrite")'


class Link:
    """For a module without `freeze`, which holds the model's own tensors."""

    has_gradients = True

    def __init__(self, source: ExportedProgram, modules: Mapping[str, nn.Module]) -> None:
        tensors = _stored(source)
        self._owners = Owners(modules, tensors, self.has_gradients)
        # Export detaches some tensors, so the model's own are known from a first look.
        owned = self._owners.look()[0]
        self._unowned = [t for name, t in source.constants.items() if name not in owned]
        tensors |= owned
        self._weights = {name: weakref.ref(tensor) for name, tensor in tensors.items()}
        self._layouts = {name: _layout(tensor) for name, tensor in tensors.items()}
        self._addresses = {name: _address(tensor) for name, tensor in tensors.items()}
        self._ties = _ties(tensors)
        self._untied: Stamps[str] = Stamps({})
        self._marks: list[Any] | None = self._marks_now()
        self._warning = ""
        self._lock = threading.Lock()

    def install(self, module: GraphModule) -> None:
        def call(own: GraphModule, *args: Any, **kwargs: Any) -> Any:
            if not (torch.compiler.is_dynamo_compiling() or active_fake_mode()):
                self.update(own)
            return call_with_hooks(own, *args, **kwargs)

        # Each GraphModule has a class of its own. Unlike `__call__`, this outlasts `recompile`.
        replace_call(type(module), call)
        direct.install(module, self.update)

    def update(self, module: GraphModule) -> None:
        """To be called before the module runs."""
        if not (self._owners.are_as_seen() and self._is_fresh()):
            with self._lock, torch.inference_mode(False):
                self._catch_up(module)
        if self._warning:
            warnings.warn(self._warning, stacklevel=3)

    def _is_fresh(self) -> bool:
        return self._marks == self._marks_now() and not self._untied.changed(self._weight_now)

    def _weight_now(self, name: str) -> Tensor | None:
        return self._weights[name]()

    def _marks_now(self) -> list[Any]:
        """`.to()` and `.data =` move a parameter, and keep its identity."""
        found = map(operator.call, self._weights.values())
        weights: list[Any] = [weight for weight in found if weight is not None]
        try:
            return [*map(Tensor.data_ptr, weights), *map(Tensor.stride, weights)]
        except (TypeError, RuntimeError):
            return list(map(_address, weights))

    def _catch_up(self, module: GraphModule) -> None:
        self._marks = None  # until it has worked, each call tries again
        owned, changed = self._owners.look()
        now = {name: t for name, ref in self._weights.items() if (t := ref()) is not None} | owned
        misfits = [name for name, tensor in now.items() if _layout(tensor) != self._layouts[name]]
        changed += [f"the dtype, device or shape of `{name}`" for name in misfits]
        # Tied weights that have become separate tensors are as good as tied while they are equal.
        ties = ([name for name in names if name in now] for names in self._ties)
        untied = [tie for tie in ties if not misfits and len({_address(now[n]) for n in tie}) > 1]
        self._untied = Stamps({name: now[name] for tie in untied for name in tie})
        for first, *others in untied:
            if not all(torch.equal(now[first], now[name]) for name in others):
                changed.append(f"the tie between `{first}` and `{others[0]}`")
        self._warning = ""
        if changed:
            self._warning = (
                f"the model has changed since it was traced: {listed(changed)}. "
                f"The rewritten module does not follow that. {_AGAIN}"
            )
        self._take(module, now, misfits)
        self._weights.update((n, weakref.ref(t)) for n, t in now.items() if isinstance(t, Tensor))
        self._marks = self._marks_now()

    def _take(self, module: GraphModule, now: dict[str, Any], misfits: list[str]) -> None:
        for name in misfits:
            if _layout(now[name])[0] != self._layouts[name][0]:
                raise RuntimeError(f"the model's `{name}` is gone, or has another shape. {_AGAIN}")
        self._bind_new(module, now)

    def _bind_new(self, module: GraphModule, now: dict[str, Tensor]) -> None:
        for name, tensor in now.items():
            if tensor is not self._weights[name]() or _address(tensor) != self._addresses[name]:
                _bind(module, name, tensor if self.has_gradients else freezing.detached(tensor))
                self._addresses[name] = _address(tensor)


class FrozenLink(Link):
    """For a module with `freeze`, which holds folded weights, and detached views of the others."""

    has_gradients = False

    def __init__(
        self,
        source: ExportedProgram,
        modules: Mapping[str, nn.Module],
        read: Collection[str],
        freeze: Freeze,
    ) -> None:
        super().__init__(source, modules)
        self._freeze, self._code, self._has_parted = freeze, "", False
        self._source = export.holding(source, dict.fromkeys(self._weights))
        self._parameters = set(source.graph_signature.parameters)
        tensors: dict[str, Any] = {name: ref() for name, ref in self._weights.items()}
        self._stamp({name: tensors[name] for name in read})

    def install(self, module: GraphModule) -> None:
        super().install(module)
        self._code = module.code

    def _stamp(self, read: dict[str, Tensor]) -> None:
        self._read, self._stamps = set(read), Stamps(read)
        self._kept = [tensor for tensor in read.values() if tensor.nbytes <= KEPT_BYTES]

    def _is_fresh(self) -> bool:
        return super()._is_fresh() and (
            self._has_parted or not self._stamps.changed(self._weight_now)
        )

    def _take(self, module: GraphModule, now: dict[str, Any], misfits: list[str]) -> None:
        # A model may be converted, or moved away to free its memory. The module stays as it was.
        self._has_parted = bool(misfits)
        if misfits:
            return
        self._bind_new(module, now)
        if changed := self._stamps.changed(now.get):
            self._refreeze(module, now, f"the model's `{min(changed)}` has changed")

    def _refreeze(self, module: GraphModule, now: dict[str, Tensor], what: str) -> None:
        if module.code != self._code:
            raise RuntimeError(f"{what}, and freezing again would undo your edits to the graph")
        if gone := self._read - now.keys():
            raise RuntimeError(
                f"{what}, and `{min(gone)}` is no longer there to be folded. {_AGAIN}"
            )
        tensors = {name: self._weight(module, name, now) for name in self._weights}
        with exclusively():
            program, read = self._freeze(export.holding(self._source, tensors))
            _become(module, program.module())
        self._stamp({name: now[name] for name in read if name in now})
        self.install(module)

    def _weight(self, module: GraphModule, name: str, now: dict[str, Tensor]) -> Tensor:
        table, key = _place_in(module, name)
        tensor = now.get(name) if table is None or name in self._read else table[key]
        if tensor is None:  # nothing reads its values
            shape, dtype, device = self._layouts[name]
            tensor = torch.empty(shape, dtype=dtype, device=device)
        if name in self._parameters:
            return nn.Parameter(tensor.detach(), requires_grad=False)
        return _plain(tensor)


def _stored(program: ExportedProgram) -> dict[str, Tensor]:
    held = {**program.constants, **program.state_dict}
    return {name: value for name, value in held.items() if isinstance(value, Tensor)}


def _become(module: GraphModule, other: GraphModule) -> None:
    vars(module).update({k: v for k, v in vars(other).items() if k in STATE or torch.is_tensor(v)})
    module.graph = other.graph


def _place_in(module: nn.Module, name: str) -> tuple[dict[str, Any] | None, str]:
    *path, key = name.split(".")
    owner: Any = module
    for step in path:
        owner = owner and layers_of(owner).get(step)
    tables = (*weight_tables(owner), vars(owner)) if owner else ()
    return next((table for table in tables if key in table), None), key


def _bind(module: nn.Module, name: str, tensor: Tensor) -> None:
    table, key = _place_in(module, name)
    if table is not None:
        table[key] = tensor if isinstance(table[key], nn.Parameter) else _plain(tensor)


def _plain(tensor: Tensor) -> Tensor:
    """As export stores a buffer or a constant."""
    return tensor.detach() if isinstance(tensor, nn.Parameter) or tensor.requires_grad else tensor


def _layout(tensor: Any) -> tuple[Any, Any, Any]:
    return (tensor.shape, tensor.dtype, tensor.device) if torch.is_tensor(tensor) else (None,) * 3


def _address(tensor: Any) -> object:
    try:
        return tensor.data_ptr(), tensor.stride()
    except (AttributeError, RuntimeError):  # it is gone, or has no storage of its own
        return id(tensor)


def _ties(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """The names that stand for one tensor. The graph reads only one of them."""
    names: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), []).append(name)
    return [tie for tie in names.values() if len(tie) > 1]
