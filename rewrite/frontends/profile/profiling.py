"""`rewrite.profile`: run a model as it is and accelerated, and say where the time goes."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from rewrite.compat.modules import compiled_call, set_compiled_call
from rewrite.compat.process import exclusively, holding
from rewrite.compat.tracers import records
from rewrite.compiler.ruleset import RuleSet
from rewrite.engine.report import Place, Report
from rewrite.frontends import history, origins
from rewrite.frontends.compile import accelerate
from rewrite.frontends.compile.recurrence import own_mode
from rewrite.frontends.options import read_options
from rewrite.frontends.profile import timeline
from rewrite.frontends.profile.repeating import Repeated
from rewrite.patterns.loader import rule_set
from rewrite.tools.explain.nearest import nearest_rule
from rewrite.tools.profile.tables import Leftover, Profile, Row, Sample, rows

_PROFILED_CALLS = 3  # each operator gets its best time
_ONE_AT_A_TIME = threading.RLock()
_KINDS = "fused operators", "other operators in graphs", "operators outside graphs"
_OUTSIDE = "it runs outside the rewritten graphs, so no rule is tried on it"


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


@torch.no_grad()
def profile(
    model: Callable[..., Any],
    /,
    *args: Any,
    rules: RuleSet | None = None,
    freeze: bool = False,
    repeats: int = 10,
    **kwargs: Any,
) -> Profile:
    """Where the time of `model(*args, **kwargs)` goes, before and after `accelerate`. Print it.

    `model` is a module, a method of one such as `generate`, or a function. It is timed `repeats`
    times each way, with no gradients. It and its arguments are left as they were.

    >>> import rewrite, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).eval()
    >>> result = rewrite.profile(model, torch.randn(2, 8), freeze=True)
    >>> result.operators["fused.linear"].calls_after, len(result.breaks)
    (1, 0)
    """
    read_options(options := dict(rules=rules, freeze=freeze, check=None))
    if type(repeats) is not int or repeats < 1:
        raise ValueError(f"`repeats` must be a whole number above 0, not {repeats!r}")
    root, function = _root_of(model)
    modules, call = dict(root.named_modules()), functools.partial(function, *args, **kwargs)
    roots = root, args, kwargs
    with _ONE_AT_A_TIME, _as_written(root):
        before, old = _measured(call, roots, modules, repeats)
        with records.recording() as (breaks, traces), holding(history.destination, []) as reports:
            accelerate.install(root, options, owner=object())  # so that all is traced anew
            with holding(own_mode, "all"), holding(origins.are_kept, True):
                after, new = _measured(call, roots, modules, repeats)
    names = _row_names(modules)
    old, new = ([s._replace(module=names[s.module]) for s in side] for side in (old, new))
    kinds = rows(old, new, lambda s: [_KINDS[0 if s.is_fused else 1 if s.origin else 2]])
    rest = Row(max(0.0, before - _total(old)), max(0.0, after - _total(new)))
    by_module = rows(old, new, lambda s: _with_parents(s.module))
    operators = rows(old, new, lambda s: [s.operator]).items()
    return Profile(
        getattr(model, "__name__", type(root).__name__),
        before,
        after,
        {k: kinds[k] for k in _KINDS if k in kinds} | {"between operators": rest},
        {name: by_module[name] for name in names.values() if name in by_module},
        dict(sorted(operators, key=lambda item: (-item[1].after, -item[1].before))),
        breaks,
        traces,
        _costliest(new, rules),
        replace(sum(reports, Report()), programs=()),
    )


def _root_of(model: Any) -> tuple[nn.Module, Callable[..., Any]]:
    """The module to accelerate, and what to call."""
    if not callable(model) or isinstance(model, type):
        given = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(f"`profile` takes a module, a method of one or a function, not {given}")
    root = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    if not isinstance(root, nn.Module):
        root = model = _Function(model)
    if isinstance(root, torch.jit.ScriptModule) or hasattr(root, "_orig_mod"):
        raise TypeError("this module is compiled already; profile the one that it was made from")
    if any(map(nn.parameter.is_lazy, (*root.parameters(), *root.buffers()))):
        raise ValueError("the model has lazy layers; call it once before you profile it")
    return root, root if model == root.forward else model


@contextlib.contextmanager
def _as_written(root: nn.Module) -> Iterator[None]:
    """Set aside what `accelerate` or `compile` has done to a model, with its graphs."""
    calls = {module: compiled_call(module) for module in root.modules()}
    try:
        for module in filter(calls.get, calls):
            set_compiled_call(module, None)
        yield
    finally:
        accelerate.restore(root)
        for module in filter(calls.get, calls):
            set_compiled_call(module, calls[module])


def _measured(
    call: Callable[[], Any], roots: Any, modules: Mapping[str, nn.Module], repeats: int
) -> tuple[float, list[Sample]]:
    """A warm call's best time, and its parts. The profiler slows those, so they are scaled."""
    repeated = Repeated(call, roots)
    repeated.undoing(call)  # whatever is traced again and again shows here
    with holding(own_mode, "none"):
        total = min(repeated.undoing(repeated.seconds) for _ in range(repeats))
        sample = functools.partial(timeline.samples, call, modules, repeated.is_on_gpu)
        runs = [repeated.undoing(sample) for _ in range(_PROFILED_CALLS)]
    alike = [run for run in runs if [s[:2] for s in run] == [s[:2] for s in runs[-1]]]
    samples = [min(tries, key=lambda s: s.seconds) for tries in zip(*alike, strict=True)]
    scale = total / max(total, _total(samples))
    return total, [s._replace(seconds=s.seconds * scale) for s in samples]


def _total(samples: Sequence[Sample]) -> float:
    return sum(sample.seconds for sample in samples)


def _row_names(modules: Mapping[str, nn.Module]) -> dict[str, str]:
    """The numbered layers of one class share a row, as `layers.*`."""
    names = {"": ""}
    for path in filter(None, modules):
        parent, _, own = path.rpartition(".")
        classes = [type(m) for name, m in modules[parent].named_children() if name.isdecimal()]
        is_repeated = own.isdecimal() and len(classes) > 1 == len(set(classes))
        names[path] = f"{names[parent]}.{'*' if is_repeated else own}".lstrip(".")
    return names


def _with_parents(name: str) -> list[str]:
    """The model itself has no row, and neither has a list beside that of its layers."""
    parts = name.split(".") if name else []
    return [".".join(parts[:at]) for at in range(1, len(parts) + 1) if parts[at : at + 1] != ["*"]]


@exclusively()
def _costliest(samples: Sequence[Sample], rules: RuleSet | None) -> Leftover | None:
    groups = defaultdict(list)
    for sample in (sample for sample in samples if not sample.is_fused):
        source = sample.origin.place.source if sample.origin else ""
        groups[sample.operator, Place(sample.module, source)].append(sample)
    seconds = {key: _total(group) for key, group in groups.items()}
    if not seconds:
        return None
    key = max(seconds, key=seconds.__getitem__)
    origin = max(groups[key], key=lambda sample: sample.seconds).origin
    why = nearest_rule(origin.node, rule_set(rules), origin.context) if origin else ("", _OUTSIDE)
    return Leftover(*key, seconds[key], *why)
