"""What a run did with the weights: the constants that it computed, and the values that it saw.

With other weights that show it the same values, a run would decide the same. So its graph serves
them too, once the constants are computed again.
"""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from rewrite.runtime.program import Program, Slot, Step, filled, slots_in
from rewrite.values import Declined, bytes_of, leaves, mapped


class FoldLog:
    """Is told of every call on real tensors in a run. It keeps no result alive."""

    def __init__(self, weights: Mapping[int, Tensor], inputs: int) -> None:
        self._slots = WeakIdKeyDictionary({weight: Slot(at) for at, weight in weights.items()})
        self._inputs = inputs + 1
        self._steps: list[Step] = []
        self._seen: set[Slot] = set()
        self._stored: dict[str, Slot] = {}
        self._can_replay = True

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = mapped((args, kwargs), self._named)
        # If the call fails, it might not with other weights.
        could_replay, self._can_replay = self._can_replay, False
        result = function(*args, **kwargs)
        self._can_replay = could_replay and all(isinstance(leaf, Tensor) for leaf in leaves(result))
        slot = self._add(function, *given[0], **given[1])
        if isinstance(result, Tensor):
            self._slots[result] = slot
        elif self._can_replay:
            for at, part in enumerate(result):
                self._slots[part] = self._add(operator.getitem, slot, at)
        return result

    def saw(self, tensor: Tensor) -> None:
        """A decision rests on the elements of this tensor."""
        if (slot := self._named(tensor)) not in self._seen:
            self._seen.add(slot)
            self._add(_expect, slot, _digest(tensor))

    def stored(self, name: str, tensor: Tensor, kept: Tensor) -> None:
        """`kept`, which equals `tensor`, has become an attribute of the graph."""
        share, given = Slot(self._inputs - 1), self._named(tensor)
        self._slots[kept] = self._stored[name] = self._add(operator.call, share, given)

    def program(self, attributes: Mapping[str, Any]) -> Program | None:
        """It gives the attributes that the graph has in the end, or raises if a run might have gone
        another way. It takes the graph's inputs, and then the function that shares a constant."""
        constants = [self._stored.get(name) or self._named(t) for name, t in attributes.items()]
        needed, steps = set(slots_in(constants)), dict[int, Step]()
        for slot, step in reversed(list(enumerate(self._steps, self._inputs))):
            if step.target is _expect or slot in needed:
                needed.update(step.reads())
                steps[slot] = step
        slots = {old: Slot(new) for new, old in enumerate([*range(self._inputs), *sorted(steps)])}
        kept = [steps[slot].with_slots(slots) for slot in sorted(steps)]
        return Program(self._inputs, kept, filled(constants, slots)) if self._can_replay else None

    def _named(self, leaf: Any) -> Any:
        """A tensor that has no slot is a literal, which is part of the graph."""
        return self._slots.get(leaf, leaf) if isinstance(leaf, Tensor) else leaf

    def _add(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Slot:
        self._steps.append(Step(function, args, kwargs))
        return Slot(self._inputs + len(self._steps) - 1)


def _digest(tensor: Tensor) -> bytes:
    # A copy, since NumPy's view of a weight would outlast the call in PyTorch's eyes.
    return hashlib.sha256(bytes_of(tensor).to("cpu", copy=True).numpy().data).digest()


def _expect(tensor: Tensor, digest: bytes) -> None:
    if _digest(tensor) != digest:
        raise Declined("fold", "a constant has other elements")
