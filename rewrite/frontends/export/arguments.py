"""Whether a call is one that a program was traced for. Export itself checks little but sizes."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from rewrite.compat.dispatch import AUTOCAST_KEYS
from rewrite.compat.fakes import SYMBOLIC
from rewrite.compat.graphs import pytree
from rewrite.compat.tracers.export import argument_specs
from rewrite.frontends.export.capture.tracing import Trace
from rewrite.frontends.export.programs import user_inputs

_AGAIN = "Rewrite the model with such an example, or use rewrite.accelerate"
_SETTINGS = {
    "grad mode": lambda: (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
    "autocast": lambda: list(map(_autocast_dtype, AUTOCAST_KEYS)),
}


class Arguments:
    """What a trace took for granted about the leaves of its arguments, and about its caller."""

    def __init__(self, trace: Trace, model: Any, has_casts: bool) -> None:
        """`has_casts` says whether the engine has added any to keep the dtypes under autocast."""
        program, reads = trace.program, trace.reads
        positional, named = argument_specs(program.call_spec.in_spec)
        signature: Any = program.module_call_graph[0].signature
        names = signature.forward_arg_names or [f"args[{at}]" for at in range(len(positional))]
        self._specs = dict(zip(names, positional, strict=False)) | named
        self._named, self._collected = list(named), _collected(model, named)
        inputs = user_inputs(program)
        self._forms = list(map(_form, inputs))
        self._constants = {at: x for at, x in enumerate(inputs) if type(x) in (int, float, bool)}
        self._names = list(_names(self._specs, program.example_inputs))
        self._lengths, self._compared = trace.lengths, sorted(reads.compared)
        self._settings = {name: _SETTINGS[name]() for name in reads.settings}
        self._typed, self._cut = reads.asked["dtype"], {at for at in reads.watcher.cut if at >= 0}
        # The casts suit these inputs if they are all lowered, or if none is.
        floats = (at for at, x in enumerate(inputs) if getattr(x, "dtype", None) is torch.float32)
        self._together = {at for at in floats if inputs[at].dim() > 1} if has_casts else None
        examples = pytree.tree_leaves(program.example_inputs)
        self._layouts = {at: _layout(examples[at]) for at in reads.asked["layout"]}
        self._gradients = {at: examples[at].requires_grad for at in reads.asked["gradient"]}

    def as_traced(self, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """The arguments of `forward`, by position or by name as the model got them."""
        count = len(values) - len(self._named)
        return values[:count], dict(zip(self._named, values[count:], strict=True))

    def leaves(self, values: Sequence[Any]) -> list[Any]:
        """Those of the arguments of `forward`. Raises if one has another structure."""
        found = []
        for (name, spec), value in zip(self._specs.items(), values, strict=True):
            try:
                found += spec.flatten_up_to(value)
            except ValueError as error:
                raise ValueError(f"`{name}` is not as traced: {error} {_AGAIN}") from None
        return found

    def reordered(self, keywords: Iterable[str], values: Sequence[Any] = ()) -> str:
        """Why not to run the graph, if the model would meet a dict's keys in another order."""
        if len(self._collected) > 1:
            given = [name for name in keywords if name in self._collected]
            if given != [name for name in self._collected if name in given]:
                return "the keywords for `**kwargs` are not in the traced order"
        for (name, spec), value in zip(self._specs.items(), values, strict=False):
            leaves, structure = pytree.tree_flatten(value)
            if structure != spec and any(map(operator.is_not, leaves, spec.flatten_up_to(value))):
                return f"the keys in `{name}` are not in the traced order"
        return ""

    def doubt(self, inputs: Sequence[Any]) -> str:
        """Why the graph may be wrong for this call. Raises if it is a call of another kind."""
        if list(map(_form, inputs)) != self._forms and (at := self._lowered(inputs)) is not None:
            return (
                f"the model depends on the dtype of `{self._names[at]}`, which autocast has lowered"
            )
        for name, traced in self._settings.items():
            if _SETTINGS[name]() != traced:
                return f"the model depends on {name}, and was traced under another setting"
        if (at := self._lengths.misfit(inputs)) is not None:
            return f"the model's trace does not hold for a size of 0 or 1 in `{self._names[at]}`"
        for at, traced in self._constants.items():
            is_other_zero = traced == 0 == inputs[at] and repr(inputs[at]) != repr(traced)
            if type(inputs[at]) is not type(traced) or is_other_zero:
                return f"`{self._names[at]}` was traced as {traced!r}, and is {inputs[at]!r}"
        for at, traced in self._layouts.items():
            if _layout(inputs[at]) != traced:
                return (
                    f"the model reads the strides of `{self._names[at]}`, which are not as traced"
                )
        for at, traced in self._gradients.items():
            if inputs[at].requires_grad != traced:
                return f"the model reads `{self._names[at]}.requires_grad`, which is not as traced"
        for at in self._cut if torch.is_grad_enabled() else ():
            if inputs[at].requires_grad:
                return f"`{self._names[at]}` requires grad, and the graph lacks a no_grad region"
        for at, other in self._compared:
            if inputs[at] is inputs[other]:
                return f"the model asks whether `{self._names[at]}` is `{self._names[other]}`"
        return ""

    def _lowered(self, inputs: Sequence[Any]) -> int | None:
        """Raises for any difference but a dtype from autocast. Gives one that matters."""
        found = set()
        for at, (now, traced) in enumerate(zip(map(_form, inputs), self._forms, strict=True)):
            if now == traced:
                continue
            if isinstance(now, tuple) and isinstance(traced, tuple) and now[1:] == traced[1:]:
                lowered = _autocast_dtype(now[2].type)
                if {now[0], traced[0]} == {torch.float32, lowered}:
                    found.add(at)
                    continue
            what = f"`{self._names[at]}` was traced as {_shown(traced)}, and is {_shown(now)}"
            raise ValueError(f"{what}. {_AGAIN}")
        return min(found & self._typed if self._together in (None, found) else found, default=None)

    def as_guards(self) -> Iterator[tuple[int, str]]:
        """The checks that a saved program can make too."""
        for at, form in enumerate(self._forms):
            if form is None:
                yield at, "{0} is None"
            elif isinstance(form, tuple):
                yield at, f"len({{0}}.size()) == {form[1]}"
        for at, axis, size in self._lengths.refused():
            yield at, ("{0}" if axis is None else f"{{0}}.size()[{axis}]") + f" != {size}"


def _collected(model: Any, keywords: Iterable[str]) -> list[str]:
    """Those that the model gets in one dict, and so can tell the order of."""
    if isinstance(model, ExportedProgram):
        return []
    function = model.forward if isinstance(model, torch.nn.Module) else model
    try:
        own = inspect.signature(function).parameters
    except ValueError:  # one of PyTorch's own functions
        return []
    return [name for name in keywords if name not in own]


def _form(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, value.dim(), value.device, value.layout
    if isinstance(value, (int, float, *SYMBOLIC)):
        return "a number"  # export checks which
    return None if value is None else repr(value) if isinstance(value, str) else "an object"


def _shown(form: Any) -> str:
    if not isinstance(form, tuple):
        return str(form)
    dtype, rank, device, layout = form
    kind = "" if layout is torch.strided else f"{layout} "
    return f"a {kind}{dtype} tensor of rank {rank} on {device}"


def _layout(tensor: Tensor) -> Any:
    return tensor.is_contiguous() or tensor.stride(), tensor.storage_offset()


def _autocast_dtype(device: str) -> torch.dtype | None:
    is_on = device in AUTOCAST_KEYS and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def _names(specs: Mapping[str, Any], examples: Any) -> Iterator[str]:
    """Of each leaf. Only an example can tell the way to one inside an argument."""
    args, kwargs = examples or ((), {})
    given = dict(zip(specs, args, strict=False)) | kwargs
    for name, spec in specs.items():
        paths = [pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(given.get(name))]
        is_known = len(paths) == spec.num_leaves
        yield from (name + path for path in (paths if is_known else [""] * spec.num_leaves))
