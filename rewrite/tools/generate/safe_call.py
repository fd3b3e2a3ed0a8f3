"""Call an operator on generated arguments, which some of PyTorch's kernels would not survive."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from rewrite.compat.fakes import FakeTensor
from rewrite.compat.operators import attention_choice, short_name
from rewrite.ops import effects, schemas
from rewrite.values import Built, mapped, tensors_in

MAX_ELEMENTS = 1 << 22
_FLASH = "_scaled_dot_product_flash_attention_for_cpu"
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
_LOWEST = (-(2**31), -(2**63))


def call(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`target(*args, **kwargs)`, or an exception where that would crash or read stray memory."""
    name = short_name(target)
    if args and isinstance(args[0], FakeTensor):
        return target(*args, **kwargs)
    # Private kernels trust their callers, and would read past a tensor of the wrong size. And a
    # search that doubles a size again and again would fill the memory with one outer product.
    is_large = sum(x.numel() > MAX_ELEMENTS**0.5 for x in tensors_in(args)) > 1
    if is_large or name.startswith(("_native", "native", "mkl", "_grouped")):
        on_meta = mapped((args, kwargs), _on_meta)
        with contextlib.suppress(NotImplementedError):  # it has no meta kernel
            results = tensors_in(target(*on_meta[0], **on_meta[1]))
            if any(result.numel() > MAX_ELEMENTS for result in results):
                raise RuntimeError(f"a result would have over {MAX_ELEMENTS:,} elements")
    if name in ("scaled_dot_product_attention", _FLASH):
        _check_attention(name, schemas.by_name(target, args, kwargs))
    if name == "convolution" and any(x.dim() > 5 for x in tensors_in(args)):
        raise RuntimeError("PyTorch has no kernel for over three spatial axes")
    if name == "_grouped_mm" and args[0].dim() == 2 and args[2][-1:].tolist() != [len(args[0])]:
        raise RuntimeError("PyTorch leaves the rows of no group unwritten")
    if name in _DIVISIONS and all(map(_holds, args, (_LOWEST, (-1,)))):
        raise RuntimeError("the processor traps on this quotient")
    if effects.effect_of(Built(target, tuple(args), dict(kwargs))) is effects.Effect.EFFECT:
        with torch.random.fork_rng([]):  # only here, since it takes back other threads' draws too
            return target(*args, **kwargs)
    return target(*args, **kwargs)


def _holds(value: Any, integers: Sequence[int]) -> bool:
    if not isinstance(value, torch.Tensor):
        return type(value) is int and value in integers
    is_signed = value.dtype in (torch.int8, torch.int16, torch.int32, torch.int64)
    return is_signed and any((value.long() == n).any() for n in integers)


def _on_meta(leaf: Any) -> Any:
    return leaf.to("meta") if isinstance(leaf, torch.Tensor) else leaf


def _check_attention(name: str, args: dict[str, Any]) -> None:
    q, k, v = args["query"], args["key"], args["value"]
    if any(x.dim() > 2 and not x.shape[-3] for x in (k, v)):
        raise RuntimeError("PyTorch divides by the number of heads")
    if (keys := list(k.shape[-2:-1])) != (values := list(v.shape[-2:-1])):
        raise RuntimeError(f"PyTorch would read past the keys {keys} or the values {values}")
    if name == _FLASH:  # even its meta kernel checks nothing, so ask its only caller
        if k.shape != v.shape:
            raise RuntimeError(
                f"this kernel takes keys {list(k.shape)} like values {list(v.shape)}"
            )
        choice = attention_choice(q, k, v, args["attn_mask"], enable_gqa=True)
        if choice != SDPBackend.FLASH_ATTENTION.value or not q.numel():
            raise RuntimeError("PyTorch never calls this kernel with such arguments")
