"""The record of a fused operator, and of a way to compute it."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, Generic, Literal, TypeVar, get_type_hints

import torch
from torch import Tensor

from rewrite import values
from rewrite.kernels.strides import dense
from rewrite.replacements.operators import checks
from rewrite.replacements.operators.checks import BadArgument

Call = TypeVar("Call", bound=tuple[Any, ...])
"""A named tuple of an operator's arguments. The first is a tensor with the result's dtype."""

Plan = Callable[..., Any]
"""Computes calls of one signature: the same scalars, shapes, strides, dtypes and devices.

It takes the call's tensor arguments in order, and refers to no tensor of the first call.
"""

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float: "float",
    float | None: "float?",
    bool: "bool",
    int: "int",
    str: "str",
    Sequence[int]: "int[]",
    Sequence[int] | None: "int[]?",
}


@dataclass(frozen=True)
class Trial(Generic[Call]):
    """How to find out whether a kernel beats the library, for a whole class of calls."""

    kind: tuple[object, ...]
    """What the calls of the class have in common, besides operator, device and dtype."""
    environment: str
    """All that makes a timing stale when it changes."""
    sample: Callable[[], Call]
    """A call of the class, on noise."""
    margin: float = 1.0
    """How many times as fast the library must be, to be taken."""
    rounds: int = 1
    """How many measurements in a row it must win."""


@dataclass(frozen=True)
class Implementation(Generic[Call]):
    """One back end's way to compute an operator. Each function may raise `Unsupported`."""

    backend: Literal["native", "triton", "library"]
    device: str | None
    """The type of device on which the selector considers it, or None for all."""
    supports: Callable[[Call], Sequence[Any]]
    """The configurations that can compute this call, the default first."""
    prepare: Callable[[Call, Any], Plan]
    trial: Callable[[Call], Trial[Call] | None] = lambda call: None
    """None if the default configuration is to be taken untimed."""
    builds_at_launch: bool = False
    """Whether a plan may still fail to compile when it runs."""


@dataclass(frozen=True, kw_only=True)
class Operator(Generic[Call]):
    """All that is known of ``torch.ops.rewrite.<name>``."""

    name: str
    call: type[Call]
    """The signature, from which the schema is written."""
    reference: Callable[[Call], Any]
    """The plain definition. Gradients are taken through it."""
    shape: Callable[[Call], Sequence[int]]
    """The shape of each result, for real or fake arguments. It may raise `BadArgument`."""
    sample: Callable[[Callable[..., Tensor], Any, Any], Call]
    """A call with most options, from a maker of tensors and two sizes that may be symbolic."""
    order: Callable[[Call, int], Sequence[int]] = lambda call, rank: range(rank)
    """The axes of a result of a given rank as they lie in memory, the outermost first."""
    axes: Callable[[Call], str | None] = lambda call: None
    """Its map of axes, as `ops/axes.py` describes."""
    results: int = 1
    autocast: Callable[[str, Call], Any] | None = None
    """Takes the device type, and runs with autocast off. Without it, autocast is ignored."""
    split: Callable[[Call], Callable[[Call], Any] | None] = lambda call: None
    """For a call that no implementation need know, a function that makes simpler calls."""
    hints: Sequence[str] = ()
    """Arguments that change no value. A pattern that leaves one out takes any value."""
    kernels: Sequence[Literal["native", "triton"]] = ()
    """The back ends that have a kernel of our own for it."""
    left_to_inductor: bool = False
    """Whether the Inductor pass omits the built-in rule of this name by default.

    Inductor fuses some computations with their neighbours, which a call would prevent.
    """
    implementations: list[Implementation[Call]] = field(default_factory=list)
    """Filled by the back ends, with the library last."""

    @cached_property
    def types(self) -> dict[str, str]:
        """Each argument's type, as the schema spells it."""
        return {name: _SCHEMA_TYPES[kind] for name, kind in get_type_hints(self.call).items()}

    @property
    def defaults(self) -> dict[str, Any]:
        return self.call._field_defaults  # type: ignore[attr-defined]

    @property
    def schema(self) -> str:
        spelled = {
            name: f"={json.dumps(value) if isinstance(value, str) else value}"
            for name, value in self.defaults.items()
        }
        arguments = (f"{kind} {name}{spelled.get(name, '')}" for name, kind in self.types.items())
        results = "Tensor" if self.results == 1 else f"({', '.join(['Tensor'] * self.results)})"
        return f"{self.name}({', '.join(arguments)}) -> {results}"

    @cached_property
    def tensors(self) -> Callable[[Sequence[Any]], Sequence[Any]]:
        """Of all the arguments of a call, those that a plan takes."""
        return values.picker([at for at, test in enumerate(self._is_tensor) if test])

    @cached_property
    def scalars(self) -> Callable[[Sequence[Any]], Sequence[Any]]:
        return values.picker([at for at, test in enumerate(self._is_tensor) if not test])

    @cached_property
    def _is_tensor(self) -> list[bool]:
        return ["Tensor" in kind for kind in self.types.values()]

    def check(self, call: Any) -> Sequence[int]:
        """`shape`, with the checks that every operator needs, and with its name in any error."""
        device = call[0].device
        try:
            for name, tensor in zip(self.tensors(call._fields), self.tensors(call), strict=True):
                if tensor is not None and tensor.device != device:
                    raise BadArgument(f"{name} is on {tensor.device}, but must be on {device}")
            shape = self.shape(call)
            if (live := getattr(call, "live", None)) is not None:
                checks.boolean("live", live)
                checks.broadcasts("live", live.shape, (*shape[:-1], 1))
        except BadArgument as error:
            raise RuntimeError(f"rewrite.{self.name}: {error}") from None
        return shape

    def plan_of(self, call: Call, compute: Callable[[Call], Any]) -> Plan:
        """The plan that puts its tensors into `call`, and hands that to `compute`."""
        is_tensor = self._is_tensor
        scalars = [None if test else arg for arg, test in zip(call, is_tensor, strict=True)]

        def plan(*tensors: Any) -> Any:
            rest, pairs = iter(tensors), zip(scalars, is_tensor, strict=True)
            args: list[Any] = [next(rest) if test else arg for arg, test in pairs]
            return compute(self.call(*args))

        return plan


def empty(like: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """A new tensor whose axes lie in this order. The sizes may be symbolic."""
    if list(order) == sorted(order):
        return like.new_empty(shape)
    return like.new_empty_strided(shape, dense(shape, order))


def zeros_from(shape: Sequence[int], *sources: Tensor) -> Tensor:
    """A result of zeros, through which the sources get gradients of zero."""
    return sum((source[:0].sum() for source in sources), sources[0].new_zeros(shape))


def promoted(tensor: Tensor, *others: Tensor | None) -> Tensor:
    """A tensor in the dtype that arithmetic with the others would give it."""
    dtypes = (other.dtype for other in others if other is not None)
    return tensor.to(reduce(torch.promote_types, dtypes, tensor.dtype))


def lowered(device: str, *operands: Tensor | None) -> list[Any]:
    """Cast the operands of a matrix product as autocast does."""

    def is_eligible(x: Tensor) -> bool:
        return x.is_floating_point() and x.dtype != torch.float64 and x.device.type == device

    dtype = torch.get_autocast_dtype(device)
    return [x.to(dtype) if x is not None and is_eligible(x) else x for x in operands]
