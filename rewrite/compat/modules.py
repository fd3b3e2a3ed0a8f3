"""The tables in which an `nn.Module` keeps its weights, layers and hooks."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch import nn

WEIGHT_TABLES = ("_parameters", "_buffers")
TABLES = (*WEIGHT_TABLES, "_modules")
STATE = (*TABLES, "_non_persistent_buffers_set")
"""The attributes of a module that together hold all that is registered with it."""
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

layers_of = operator.attrgetter("_modules")
weight_tables = operator.attrgetter(*WEIGHT_TABLES)
call_with_hooks = nn.Module._call_impl
_IN_SEQUENCE = nn.Sequential.forward
compiled_call = operator.attrgetter("_compiled_call_impl")
"""What `module.compile()` sets. A copy or a pickle of the module leaves it out."""


def own_call(module: nn.Module) -> Callable[..., Any]:
    """The call of a module with its hooks, whether or not it is compiled."""
    return module._call_impl


def set_compiled_call(module: nn.Module, call: Callable[..., Any] | None) -> None:
    module._compiled_call_impl = call


def replace_call(kind: type[nn.Module], call: Callable[..., Any]) -> None:
    """Put `call` in the place of `call_with_hooks`, for one class."""
    kind._call_impl = call  # type: ignore[method-assign]


def before_converting(kind: type[nn.Module], check: Callable[[Any, Any], None]) -> None:
    """`check` gets the module, and the function that `to` or the like will apply to its tensors."""

    def convert(module: nn.Module, change: Any, *args: Any, **kwargs: Any) -> Any:
        check(module, change)
        return nn.Module._apply(module, change, *args, **kwargs)

    kind._apply = convert  # type: ignore[assignment,method-assign]


def before_loading(kind: type[nn.Module], check: Callable[[Any, Any, str], None]) -> None:
    """`check` gets the module, the state that it is about to load, and the prefix of its keys."""

    def load(module: nn.Module, state: Any, prefix: str, *args: Any) -> None:
        check(module, state, prefix)
        nn.Module._load_from_state_dict(module, state, prefix, *args)

    kind._load_from_state_dict = load  # type: ignore[assignment,method-assign]


def hook_tables(module: nn.Module, backward: bool) -> list[dict[Any, Any]]:
    """Those of its backward hooks, or those of its forward hooks."""
    return [getattr(module, name) for name in HOOKS if backward == ("backward" in name)]


def global_hook_tables() -> list[dict[Any, Any]]:
    return [getattr(nn.modules.module, f"_global{name}") for name in HOOKS]


def interceptors(module: nn.Module) -> tuple[object, ...]:
    """All that may stand between a call of the module and its code."""
    return (
        *module._forward_pre_hooks,
        *module._forward_hooks,
        *module._backward_pre_hooks,
        *module._backward_hooks,
        module._compiled_call_impl,
        "forward" in module.__dict__,
    )


def is_plain_sequence(module: nn.Module) -> bool:
    """Whether its call does nothing but call each of its layers on the result of the last."""
    kind = type(module)
    if kind.forward is not _IN_SEQUENCE or kind._call_impl is not call_with_hooks:
        return False
    is_own = _IN_SEQUENCE.__code__.co_filename == nn.modules.container.__file__
    hooks = *(getattr(module, name) for name in HOOKS), *global_hook_tables()
    return is_own and "forward" not in vars(module) and not any(hooks)


def with_layers(module: nn.Module, layers: dict[str, Any]) -> nn.Module:
    """A shallow copy that has these layers."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _modules=layers)
    return copy


def packed_holder(layer: Any) -> Any:
    """The part of one of `torch.ao`'s quantised layers that has its weight."""
    return layer._packed_params


def packed_weight(layer: Any) -> Any:
    return layer._packed_params._packed_params
