"""The operators of PyTorch's OpInfo database, and their sample arguments."""

import copy
import functools
import types
from unittest import mock

import torch
from hypothesis import settings

UNDEFINED = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_"),
}
"""These give a shape and no values, so a program fills the result before it reads it."""
MAX_ELEMENTS = 4096


@functools.cache
def database():
    """By name, all but the few operators that only a GPU runs."""
    # The import would freeze PyTorch's flags and change Hypothesis' settings for every other test.
    profile = settings.get_current_profile_name()
    with mock.patch("torch.backends.disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db
    settings.load_profile(profile)
    gpu_only = ("jiterator", "torch._scaled_mm")
    return {
        op.full_name: op
        for op in sorted(op_db, key=lambda op: op.full_name)
        if op.supported_dtypes("cpu") and not op.name.startswith(gpu_only)
    }


def function(name):
    """OpInfo seeds the generator around each random operator, which would hide a lost draw."""
    op = database()[name].op
    if "wrapper_set_seed" not in getattr(getattr(op, "__code__", None), "co_names", ()):
        return op
    scope = {"torch": torch, "wrapper_set_seed": _call, "__builtins__": __builtins__}
    return types.FunctionType(op.__code__, scope, closure=op.__closure__)


def _call(op, *args, **kwargs):
    return op(*args, **kwargs)


@functools.lru_cache(maxsize=8)
def samples(name, dtype):
    """The small ones, each as its positional and its keyword arguments."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        found = list(database()[name].sample_inputs("cpu", dtype, set_seed=False))
    calls = [((sample.input, *sample.args), sample.kwargs) for sample in found]
    return [
        call
        for call in calls
        if all(leaf.numel() <= MAX_ELEMENTS for leaf in leaves(call) if torch.is_tensor(leaf))
    ] or calls[:1]


def copied(leaf):
    """With its strides and its place in its storage."""
    is_sparse = torch.is_tensor(leaf) and leaf.layout is not torch.strided
    return leaf.clone() if is_sparse else copy.deepcopy(leaf)


def leaves(nested):
    if isinstance(nested, dict):
        return leaves(list(nested.values()))
    if isinstance(nested, list | tuple):
        return [leaf for item in nested for leaf in leaves(item)]
    return [nested]


def written(call, texts):
    """The source of a sample's arguments, given that of each of its leaves."""
    texts = iter(texts)

    def write(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key!r}: {write(item)}" for key, item in value.items()) + "}"
        if not isinstance(value, list | tuple):
            return next(texts)
        items = ", ".join(map(write, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"

    args, kwargs = call
    return ", ".join([*map(write, args), *(f"{key}={write(v)}" for key, v in kwargs.items())])
