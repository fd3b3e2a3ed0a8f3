"""Freezing for a graph that takes its weights as inputs.

Dynamo reuses one graph for every instance of a module, and does not notice a write to a weight.
So the graph is frozen when it is called, once for each set of weights.
"""

from __future__ import annotations

import gc
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from rewrite.frontends.check.first_use import Candidate
from rewrite.values import picker
from rewrite.weights.fingerprints import Fingerprints

# A tensor that has changed this often is state, such as a counter or a cache, and not a weight.
MAX_CHANGES = 8
# Weights that are all new at each call look like so many models, each dropped after one call.
MAX_SINGLE_USES, MAX_STATES = 64, 4
_WORTH_COLLECTING = 16 << 20  # bytes

Freeze = Callable[[Mapping[int, Tensor], Sequence[Any]], Candidate]
"""The candidate's `rest` holds the positions of the weights whose elements have gone into it."""


class _Model:
    """One set of weights through its changes, and the graph as it is frozen for them now."""

    def __init__(self, positions: Sequence[int]) -> None:
        self.positions = list(positions)
        self.changes: Counter[int] = Counter()
        self.weights: dict[int, weakref.ref[Tensor]] = {}
        self.frozen: tuple[Callable[..., Any], Fingerprints[int]] | None = None
        self.calls = 0
        self._chosen = picker(self.positions)
        self.identities: list[int] | None = None
        """Those of the weights, for as long as all of them live."""

    def replaced(self, args: Sequence[Any]) -> set[int]:
        return {at for at, weight in self.weights.items() if weight() is not args[at]}

    def is_given(self, args: Sequence[Any]) -> bool:
        return list(map(id, self._chosen(args))) == self.identities

    def is_gone(self) -> bool:
        return self.frozen is None and all(weight() is None for weight in self.weights.values())

    def watch(self, args: Sequence[Any]) -> None:
        """Free the folded weights as soon as one of the model's own is freed."""
        myself = weakref.ref(self)

        def forget(_: Any) -> None:
            if model := myself():
                model.frozen = model.identities = None

        self._chosen = picker(self.positions)
        self.identities = list(map(id, self._chosen(args)))
        self.weights = {at: weakref.ref(args[at], forget) for at in self.positions}


class FrozenGraph:
    """Keeps what `freeze` makes of the weights, at positions `weights`, and all the arguments."""

    def __init__(self, freeze: Freeze, weights: Sequence[int]) -> None:
        self._freeze, self._positions = freeze, list(weights)
        self._models: list[_Model] = []
        self._single_uses = 0
        self._lock = threading.Lock()

    def function_for(self, args: Sequence[Any]) -> Callable[..., Any]:
        with self._lock:
            known = next((model for model in self._models if model.is_given(args)), None)
            model = known or self._changed_or_new(args)
            model.calls += 1
            if frozen := model.frozen:
                if not (changed := frozen[1].changed(args.__getitem__)):
                    return frozen[0]
                model.frozen = None
                model.changes.update(changed)
            _thaw(model)
            model.watch(args)
            model.frozen = frozen = self._frozen({at: args[at] for at in model.positions}, args)
            return frozen[0]

    def _changed_or_new(self, args: Sequence[Any]) -> _Model:
        """A model that has lost some weights and kept others is the same model, changed."""
        if any(m.frozen and len(m.replaced(args)) < len(m.weights) for m in self._models):
            gc.collect()  # a replaced weight may linger in a cycle, such as a traceback's
        for model in self._models:
            if model.frozen is None and len(replaced := model.replaced(args)) < len(model.weights):
                model.changes.update(replaced)
                return model
        for model in [model for model in self._models if model.is_gone()]:
            self._models.remove(model)
            self._single_uses = self._single_uses + 1 if model.calls == 1 else 0
        # Buffers alone are more likely one model's state, as a table that grows with its input.
        is_state = not any(isinstance(args[at], Parameter) for at in self._positions)
        if self._positions and self._single_uses >= (MAX_STATES if is_state else MAX_SINGLE_USES):
            warnings.warn(
                f"{self._single_uses} sets of weights in a row were dropped after one call, "
                "so new ones are no longer frozen",
                stacklevel=1,
            )
            self._positions = []
        self._models.append(_Model(self._positions))
        return self._models[-1]

    def _frozen(
        self, given: dict[int, Tensor], args: Sequence[Any]
    ) -> tuple[Callable[..., Any], Fingerprints[int]]:
        # An inference tensor has no version, so a write to a part of it could not be seen.
        weights = {at: _alias(w) for at, w in given.items() if not w.is_inference()}
        if len(weights) < len(given):
            warnings.warn("weights made in inference mode are not frozen", stacklevel=1)
        frozen = self._freeze(weights, args)
        if sum(w.numel() * w.itemsize for w in weights.values()) >= _WORTH_COLLECTING:
            gc.collect()  # what a rewrite leaves in cycles may hold copies of weights
        # The graph reads the others at each call, and a packed copy has a fingerprint of its own.
        return frozen.call, Fingerprints({at: given[at] for at in frozen.rest or ()})


def _alias(weight: Tensor) -> Tensor:
    """What a search leaves for the garbage collector must not keep the weight itself alive."""
    return weight.detach() if type(weight) in (Tensor, Parameter) else weight


def _thaw(model: _Model) -> None:
    """Stop freezing the tensors that keep changing."""
    kept = [at for at in model.positions if model.changes[at] < MAX_CHANGES]
    if thawed := len(model.positions) - len(kept):
        warnings.warn(
            f"{thawed} of the model's tensors changed {MAX_CHANGES} times, "
            "and are no longer frozen",
            stacklevel=1,
        )
        model.positions = kept
