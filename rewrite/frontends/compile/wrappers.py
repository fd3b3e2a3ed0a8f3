"""Frozen weights inside a wrapper tensor, such as a DTensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.weak import WeakIdKeyDictionary

# Each wrapper, with the version that it had when it was last looked at.
_versions = WeakIdKeyDictionary()


def passing_on_writes(compiled: Callable[..., Any], inputs: Sequence[Any]) -> Callable[..., Any]:
    """A write to a wrapper leaves the versions of the tensors inside it as they were. Those are
    what the graph takes, so pass the change on before each call."""
    positions = [at for at, value in enumerate(inputs) if is_traceable_wrapper_subclass(value)]
    if not positions:
        return compiled

    def call(*args: Any) -> Any:
        for wrapper in (args[at] for at in positions if not args[at].is_inference()):
            if _versions.setdefault(wrapper, wrapper._version) != wrapper._version:
                _versions[wrapper] = wrapper._version
                increment_version(_inside(wrapper))
        return compiled(*args)

    return call


def _inside(value: Any) -> list[Tensor]:
    if not is_traceable_wrapper_subclass(value):
        return [value] if isinstance(value, Tensor) else []
    return [t for name in value.__tensor_flatten__()[0] for t in _inside(getattr(value, name))]
