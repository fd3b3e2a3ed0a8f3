"""Keep the module that `optimize` returns in step with the model that it came from.

Before each call it takes over the weights that the model has replaced, folds again those that have
changed, and names any other change, which only a new trace could follow.
"""

from __future__ import annotations

import contextlib
import copy
import operator
import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from rewrite.compat.graphs import pytree
from rewrite.compat.modules import STATE, global_hook_tables, layers_of, weight_tables
from rewrite.compat.process import exclusively
from rewrite.compat.storage import address_of
from rewrite.compat.tracers import export
from rewrite.diagnostics import listed
from rewrite.frontends.check.reference import Reference
from rewrite.frontends.check.trial import Trial
from rewrite.frontends.export import freezing, pickling
from rewrite.frontends.export.capture.module_guards import ModuleGuards, place_of
from rewrite.frontends.export.capture.tracing import Trace
from rewrite.frontends.export.checked import Rewritten
from rewrite.weights.fingerprints import Fingerprints

Freeze = Callable[[ExportedProgram], Rewritten]

# A folded weight up to this size outlives its model, so that the others can be folded again.
KEPT_BYTES = 1 << 16
# A weight that is cut short keeps its strides. Its `numel` is quicker to read than its shape.
_MARKS = address_of, Tensor.stride, Tensor.numel, operator.attrgetter("dtype")
_CHANGED = "the model has changed since it was traced"
AGAIN = 'Rewrite the model again, or use torch.compile(model, backend="rewrite")'


class WeightSync:
    """For a module without `freeze`, which holds the model's own tensors."""

    has_gradients = True

    def __init__(self, trace: Trace, roots: Mapping[str, Any], module: GraphModule) -> None:
        """`roots` are the model's modules, and a function that stands for it."""
        source, reads = trace.program, trace.reads
        self._guards = ModuleGuards(trace, roots, module, self.has_gradients)
        self._valued, self._values = reads.valued, Fingerprints(reads.valued)
        owned, cached, _ = self._guards.look()
        self._watch_caches(cached)
        self.has_new_caches = False
        """Whether the model's caches hold tensors that `try_caches` has not seen."""
        # Export detaches its constants. The model's own are known from the trace and a first look.
        captured = {place_of(tensor): tensor for tensor in reads.captured.values()}
        constants = {
            name: captured.get(place_of(tensor), tensor)
            for name, tensor in source.constants.items()
            if isinstance(tensor, Tensor)
        }
        self._unowned = [constants[name] for name in constants.keys() - owned.keys()]
        tensors = constants | source.state_dict | owned
        self._weights = {name: weakref.ref(tensor) for name, tensor in tensors.items()}
        self._bound = {name: (id(x), _address(x)) for name, x in source.state_dict.items()}
        self._source = export.holding(source, lambda _: None)
        self._layouts = {name: _layout(tensor) for name, tensor in tensors.items()}
        self._flags = self._flags_now() if reads.asks_for_gradients else None
        self._ties = _ties(tensors)
        self._untied: Fingerprints[str] = Fingerprints({})
        self._marks: list[Any] | None = self._marks_now()
        has_modules = reads.modules or any(isinstance(x, nn.Module) for x in roots.values())
        self._hooks = global_hook_tables()[: 4 if self.has_gradients else 2] if has_modules else []
        self._traced_hooks = any(self._hooks[:2])
        self._change = ""
        self._lock = threading.Lock()
        self._rebind(module, tensors)

    def update(self, module: GraphModule) -> str:
        """To be called before the module runs. Gives the change that it cannot follow, if any."""
        if self._traced_hooks or any(self._hooks):
            return "the model has a hook on every module, or had when it was traced"
        if self._values.changed(self._valued.get):
            return f"{_CHANGED}: a tensor that it reads as a number"
        if self._flags and not self._flags_now().items() <= self._flags.items():
            return "the model reads `requires_grad`, which has changed for a weight"
        if not (self._guards.are_as_seen() and self._is_fresh()):
            with self._lock, torch.inference_mode(False):
                self._catch_up(module)
        return self._change

    def try_caches(self, model: Callable[..., Any] | None, args: Any, kwargs: Any) -> str:
        """The graph computes a cache itself, so the model must agree with it. Gives any doubt."""
        self.has_new_caches = False  # first, since the model may call the module
        if model is None:
            return ""
        source = export.holding(self._source, self._weight_now)
        doubt = f"{_CHANGED}: what a cache of it holds"
        with exclusively(), contextlib.suppress(Exception):  # if it cannot be told, the model runs
            reference = Reference.of(source.graph_module)
            trial = Trial(reference, export.flat_inputs(source, (args, kwargs)))
            if not reference.effects.written:
                fault = trial.fault(lambda *_: pytree.tree_leaves(model(*args, **kwargs)))
                doubt = doubt if fault else ""
        self._change = doubt
        return doubt

    def _watch_caches(self, cached: dict[int, Tensor]) -> None:
        self._cached, self._contents = weakref.WeakValueDictionary(cached), Fingerprints(cached)

    def _is_fresh(self) -> bool:
        if self._contents.changed(self._cached.get):
            return False
        return self._marks == self._marks_now() and not self._untied.changed(self._weight_now)

    def _flags_now(self) -> dict[str, bool]:
        return {name: tensor.requires_grad for name, tensor in self._alive().items()}

    def _alive(self) -> dict[str, Tensor]:
        return {name: t for name, ref in self._weights.items() if (t := ref()) is not None}

    def _weight_now(self, name: str) -> Tensor | None:
        return self._weights[name]()

    def _marks_now(self) -> list[Any]:
        """`.to()` and `.data =` move a parameter, and keep its identity."""
        found = map(operator.call, self._weights.values())
        weights: list[Any] = [weight for weight in found if weight is not None]
        try:
            return [list(map(mark, weights)) for mark in _MARKS]
        except (TypeError, RuntimeError):
            return list(map(_address, weights))

    def _catch_up(self, module: GraphModule) -> None:
        self._marks = None  # until it has worked, each call tries again
        owned, cached, changed = self._guards.look()
        self._watch_caches(cached)
        self.has_new_caches = bool(cached)
        now = self._alive() | owned
        misfits = [name for name, tensor in now.items() if _layout(tensor) != self._layouts[name]]
        changed += [f"the dtype, device or shape of `{name}`" for name in misfits]
        # Tied weights that have become separate tensors are as good as tied while they are equal.
        ties = ([name for name in names if name in now] for names in self._ties)
        untied = [tie for tie in ties if not misfits and len({_address(now[n]) for n in tie}) > 1]
        self._untied = Fingerprints({name: now[name] for tie in untied for name in tie})
        for first, *others in untied:
            if not all(torch.equal(now[first], now[name]) for name in others):
                changed.append(f"the tie between `{first}` and `{others[0]}`")
        self._change = f"{_CHANGED}: {listed(changed)}" if changed else ""
        if not changed:
            self._rebind(module, now)
            self._refold(module, now)
        self._weights.update((n, weakref.ref(t)) for n, t in now.items() if isinstance(t, Tensor))
        self._marks = self._marks_now()

    def _rebind(self, module: GraphModule, now: dict[str, Tensor]) -> None:
        for name, tensor in now.items():
            if (place := (id(tensor), _address(tensor))) != self._bound.get(name):
                _bind(module, name, tensor, self.has_gradients)
                self._bound[name] = place

    def _refold(self, module: GraphModule, now: dict[str, Tensor]) -> None:
        """Without `freeze`, nothing is computed from a weight."""


class FrozenWeightSync(WeightSync):
    """For a module with `freeze`, which holds folded weights, and detached views of the others."""

    has_gradients = False

    def __init__(
        self,
        trace: Trace,
        roots: Mapping[str, Any],
        module: GraphModule,
        read: Collection[str],
        freeze: Freeze,
    ) -> None:
        super().__init__(trace, roots, module)
        self._freeze, self._parameters = freeze, set(self._source.graph_signature.parameters)
        self._fingerprint(self._alive(), read)

    def _fingerprint(self, now: dict[str, Tensor], names: Collection[str]) -> None:
        read = {name: now[name] for name in names if name in now}
        self._read, self._fingerprints = set(read), Fingerprints(read)
        self._kept = [tensor for tensor in read.values() if tensor.nbytes <= KEPT_BYTES]

    def _is_fresh(self) -> bool:
        return super()._is_fresh() and (
            bool(self._change) or not self._fingerprints.changed(self._weight_now)
        )

    def _refold(self, module: GraphModule, now: dict[str, Tensor]) -> None:
        if not (changed := self._fingerprints.changed(now.get)):
            return
        what = f"the model's `{min(changed)}` has changed"
        if pickling.is_edited(module):
            raise RuntimeError(f"{what}, and freezing again would undo your edits to the graph")
        if gone := self._read - now.keys():
            raise RuntimeError(
                f"{what}, and `{min(gone)}` is no longer there to be folded. {AGAIN}"
            )
        source = export.holding(self._source, lambda name: self._weight(module, name, now))
        with exclusively():
            program, _, read = self._freeze(source)
            _become(module, pickling.module_of(program))
        self._fingerprint(now, read)

    def _weight(self, module: GraphModule, name: str, now: dict[str, Tensor]) -> Tensor:
        table, key = _place_in(module, name)
        tensor = now.get(name) if table is None or name in self._read else table[key]
        if tensor is None:  # nothing reads its values
            shape, dtype, device = self._layouts[name]
            tensor = torch.empty(shape, dtype=dtype, device=device)
        return freezing.detached(tensor, name in self._parameters)


def _become(module: GraphModule, other: GraphModule) -> None:
    vars(module).update({k: v for k, v in vars(other).items() if k in STATE or torch.is_tensor(v)})
    module.graph, module.meta = other.graph, other.meta


def _place_in(module: nn.Module, name: str) -> tuple[dict[str, Any] | None, str]:
    *path, key = name.split(".")
    owner: Any = module
    for step in path:
        owner = owner and layers_of(owner).get(step)
    tables = (*weight_tables(owner), vars(owner)) if owner else ()
    return next((table for table in tables if key in table), None), key


def _bind(module: nn.Module, name: str, tensor: Tensor, has_gradients: bool) -> None:
    table, key = _place_in(module, name)
    if table is not None:
        is_parameter = isinstance(table[key], nn.Parameter)
        table[key] = tensor if has_gradients else freezing.detached(tensor, is_parameter)


def unshare(module: nn.Module) -> None:
    """Give a frozen module copies of the tensors in its state."""
    for name, tensor in module.state_dict(keep_vars=True).items():
        _bind(module, name, copy.deepcopy(tensor), has_gradients=False)


def _layout(tensor: Any) -> tuple[Any, Any, Any]:
    return (tensor.shape, tensor.dtype, tensor.device) if torch.is_tensor(tensor) else (None,) * 3


def _address(tensor: Any) -> object:
    try:
        return address_of(tensor), tensor.stride()
    except (AttributeError, TypeError, RuntimeError):  # it is gone, or has no storage of its own
        return id(tensor)


def _ties(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """The names that stand for one tensor. The graph reads only one of them."""
    names: dict[Any, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(place_of(tensor), []).append(name)
    return [tie for tie in names.values() if len(tie) > 1]
