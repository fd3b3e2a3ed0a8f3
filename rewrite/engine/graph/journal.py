"""What a run did with the weights: the constants that it computed, and the values that it saw.

With other weights that show it the same values, a run would decide the same. So its graph serves
them too, once the constants are computed again.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from rewrite.values import Declined, bytes_of, leaves, mapped


@dataclass(frozen=True)
class Slot:
    """Stands for a value by its number."""

    number: int


class Step(NamedTuple):
    """A call whose tensors are slots."""

    function: Callable[..., Any]
    args: Any
    kwargs: Any
    results: Sequence[Slot]

    def needs(self) -> list[Slot]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if type(leaf) is Slot]


@dataclass(frozen=True)
class Recipe:
    """Computes a run's constants from weights. The first slots are the inputs of its graph."""

    steps: Sequence[Step]
    constants: Sequence[Slot]

    def follow(
        self, weights: Mapping[int, Tensor], keep: Callable[[Tensor], Tensor]
    ) -> list[Tensor] | None:
        """What `keep` makes of each constant; or None if the run might have gone another way."""
        values: dict[Slot, Any] = {Slot(at): weight for at, weight in weights.items()}
        last = {slot: step for step in self.steps for slot in step.needs()}
        for step in self.steps:
            given = mapped((step.args, step.kwargs), lambda a: values[a] if type(a) is Slot else a)
            try:
                made = leaves(step.function(*given[0], **given[1]))
            except (Declined, RuntimeError, IndexError):
                return None
            for slot, tensor in zip(step.results, made, strict=False):
                values[slot] = keep(tensor) if slot in self.constants else tensor
            for slot in {*step.needs()}.difference(self.constants):
                if last[slot] is step:
                    del values[slot]
        return [values[slot] for slot in self.constants]


class Journal:
    """Is told of every call on real tensors in a run. It keeps no result alive."""

    def __init__(self, weights: Mapping[int, Tensor], inputs: int) -> None:
        self._slots = WeakIdKeyDictionary({weight: Slot(at) for at, weight in weights.items()})
        self._count = inputs
        self._steps: list[Step] = []
        self._seen: set[Slot] = set()
        self._stored: dict[str, Slot] = {}
        self._is_whole = True

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = mapped((args, kwargs), self._named)
        was_whole, self._is_whole = self._is_whole, False  # other weights might not make it fail
        result = function(*args, **kwargs)
        made = leaves(result)
        self._is_whole = was_whole and all(isinstance(leaf, Tensor) for leaf in made)
        slots = [self._new(leaf) for leaf in made if isinstance(leaf, Tensor)]
        self._steps.append(Step(function, given[0], given[1], slots))
        return result

    def saw(self, tensor: Tensor) -> None:
        """A decision rests on the elements of this tensor."""
        if (slot := self._named(tensor)) not in self._seen:
            self._seen.add(slot)
            self._steps.append(Step(_expect, (slot, _digest(tensor)), {}, ()))

    def stored(self, name: str, tensor: Tensor, kept: Tensor) -> None:
        """`kept`, which equals `tensor`, has become an attribute of the graph."""
        self._slots[kept] = self._stored[name] = self._named(tensor)

    def recipe(self, attributes: Mapping[str, Tensor]) -> Recipe | None:
        """For the attributes that the graph has in the end."""
        constants = [self._stored.get(name) or self._named(t) for name, t in attributes.items()]
        needed, steps = set(constants), []
        for step in reversed(self._steps):
            if step.function is _expect or not needed.isdisjoint(step.results):
                needed.update(step.needs())
                steps.append(step)
        return Recipe(steps[::-1], constants) if self._is_whole else None

    def _named(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf not in self._slots:  # a literal, which is part of the graph
            self._steps.append(Step(_itself, (leaf,), {}, [self._new(leaf)]))
        return self._slots[leaf]

    def _new(self, tensor: Tensor) -> Slot:
        slot = self._slots[tensor] = Slot(self._count)
        self._count += 1
        return slot


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _digest(tensor: Tensor) -> bytes:
    return hashlib.sha256(bytes_of(tensor).cpu().numpy().data).digest()


def _expect(tensor: Tensor, digest: bytes) -> None:
    if _digest(tensor) != digest:
        raise Declined("fold", "a constant has other elements")
