"""One call under PyTorch's profiler, with the module and the step that each operator belongs to."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from torch import nn
from torch.profiler import DeviceType, ProfilerActivity, profile

from rewrite.compat.process import holding, watching, without_warnings
from rewrite.compat.tracers import frames, records
from rewrite.runtime.executor import around_step
from rewrite.tools.profile.tables import Sample

_CALL, _LABEL = nn.Module.__call__.__code__, "rewrite.profile "


def samples(call: Callable[[], Any], modules: Mapping[str, nn.Module], gpu: bool) -> list[Sample]:
    """On a GPU they have the time of their kernels."""
    paths = {id(module): path for path, module in modules.items()}
    meanings, opened = list[Any](), list[Any]()

    def label(meaning: Any) -> Any:
        meanings.append(meaning)
        return records.label(f"{_LABEL}{len(meanings) - 1}")

    # A hook would have Dynamo trace again, and take some of PyTorch's layers off their fast path.
    def follow(frame: FrameType, event: str, _: Any) -> None:
        if frame.f_code is _CALL and event == "call":
            opened.append(label(paths.get(id(frame.f_locals["self"]))))
            opened[-1].__enter__()
        elif frame.f_code is _CALL and event == "return":
            opened.pop().__exit__(None, None, None)

    def within(event: Any, module: str, origin: Any) -> Iterator[Sample]:
        space, is_operator, name = event.name.partition("::")
        if event.name.startswith(_LABEL):
            meaning = meanings[int(event.name.removeprefix(_LABEL))]
            module = meaning if isinstance(meaning, str) else module
            origin = getattr(meaning, "origin", None) or origin
        elif is_operator and space.isidentifier():
            # A graph knows its modules only from the one in which its trace began.
            inner = f"{module}.{origin.place.module}".strip(".") if origin else module
            time = event.device_time_total if gpu else event.cpu_time_total
            name = f"{'fused' if space == 'rewrite' else space}.{name}"
            yield Sample(inner if inner in modules else module, name, time / 1e6, origin)
            return
        for child in event.cpu_children:
            yield from within(child, module, origin)

    frames.skip_code(follow.__code__)
    frames.skip_code(label.__code__)
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * gpu]
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints each start and stop
    with (
        without_warnings(),
        profile(activities=activities) as profiler,
        holding(around_step, label),
        watching(follow),
    ):
        call()
    tops = [e for e in profiler.events() if not e.cpu_parent and e.device_type == DeviceType.CPU]
    return [sample for event in tops for sample in within(event, "", None)]
