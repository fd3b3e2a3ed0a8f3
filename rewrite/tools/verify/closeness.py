"""Whether a rewritten program's results are those of the original, under a rule's `@numerics`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rewrite.closeness import magnitude, near, same
from rewrite.compat.operators import OpOverload, short_name
from rewrite.compiler.terms import Rule
from rewrite.ops import schemas, traits
from rewrite.tools.generate.programs import Example, type_text
from rewrite.tools.verify.options import Options
from rewrite.values import Built, leaves, tensors_in

_SLACK = 8
_NOISY_RUNS = 6
# A constant typed with ten digits is as good as exact.
_MIN_EPSILON = 2.0**-32
_LONG_SUM = 64
_STEP_FUNCTIONS = ("round", "floor", "ceil", "trunc", "frac", "sign", "remainder", "floor_divide")


@dataclass(frozen=True)
class Difference:
    """How a result is wrong, where, and how much of an error would have been allowed."""

    text: str
    tolerance: float = 0.0
    place: tuple[int, ...] | None = None


class Reference:
    """The original's results, and how far rounding alone could move them.

    Data that `is_extreme` spans many magnitudes, so an elementwise program gets a tolerance for
    each element. And it may be more than the match itself can take; see `undefined`.
    """

    def __init__(
        self,
        rule: Rule,
        options: Options,
        program: Example,
        tensors: Sequence[Tensor],
        is_extreme: bool = False,
    ) -> None:
        self.rule, self.options, self.program, self.tensors = rule, options, program, tensors
        self.is_extreme, self.by_element = is_extreme, is_extreme and program.is_elementwise
        self.values = program.values(list(map(copied, tensors)))
        self.results = program.results(self.values)
        floats = [torch.finfo(x.dtype) for x in program.held if _is_inexact(x)]
        self.epsilon = max([_MIN_EPSILON, *(info.eps for info in floats)])
        self.tiny = max([0.0, *(info.tiny for info in floats)])

    def difference(self, at: int, got: Tensor) -> Difference | None:
        want, numerics = self.results[at], self.rule.numerics
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return Difference(f"is {type_text(got)}, and should be {type_text(want)}")
        got, want = comparable(got), comparable(want)
        agrees = same(got, want)
        if numerics == "exact" and want.is_floating_point() and not self.options.is_lossy:
            agrees &= (got.signbit() == want.signbit()) | want.isnan()
        if agrees.all():
            return None
        allowed = torch.zeros((), dtype=torch.float64)
        if self.options.is_lossy:
            wide = want if want.is_complex() else want.double()
            allowed = self.options.atol + self.options.rtol * magnitude(wide)
            agrees |= near(got.to(wide.dtype), wide, allowed)
        if self.is_extreme:
            agrees |= self.undefined(want.shape)
        if numerics == "rounding" and _is_inexact(want) and not agrees.all():
            agrees, rounding = self._rounded(at, _wide(got), _wide(want), agrees)
            allowed = allowed.maximum(rounding)
        if agrees.all():
            return None
        place = tuple((~agrees).nonzero()[0].tolist())
        tolerance = float(allowed.expand(want.shape)[place])
        text = f"is {got[place].item()} at {list(place)}, and should be {want[place].item()}"
        cause = "the tolerance is" if self.options.is_lossy else "rounding explains"
        count = f"{int((~agrees).sum())} of {agrees.numel()} elements differ"
        count += f"; {cause} {tolerance:.2g}" if tolerance else ""
        return Difference(f"{text} ({count})", tolerance, place)

    def _rounded(self, at: int, got: Tensor, want: Tensor, agrees: Tensor) -> tuple[Tensor, Tensor]:
        # Summing in another order can turn an infinity into NaN, or the reverse.
        agrees = agrees | (got.isnan() & want.isinf()) | (got.isinf() & want.isnan())
        scale, epsilon = magnitude(want).max(), self.epsilon
        longest = max(size for x in self.program.held for size in (1, *x.shape))
        if self.by_element:
            scale = magnitude(want).clamp(min=scale.clamp(max=1))
        elif longest > _LONG_SUM and not self.program.is_elementwise:  # kernels sum in float32
            epsilon += min(epsilon, torch.finfo(torch.float32).eps) * math.sqrt(longest)
        allowed = epsilon * scale + self.tiny
        if (agrees := agrees | near(got, want, allowed)).all():
            return agrees, allowed
        precise = _wide(self.program.results(self._precise)[at])
        if self.by_element and not want.is_complex():
            # One rounding may decide whether a result overflows, unless it was clamped there.
            top = torch.finfo(self.results[at].dtype).max
            is_close = (precise.abs() > top * (1 - 2 * epsilon)) & (precise.abs() != top)
            agrees |= is_close & (got == precise * math.inf)
        spread = magnitude(want - precise)
        # Most results agree long before the last run.
        for run in range(1 + _NOISY_RUNS * (1 + self.by_element)):
            if run:
                spread = spread.maximum(magnitude(_wide(self._noisy(run)[at]) - precise))
            wider = _SLACK * (allowed + (spread if self.by_element else spread.max()))
            agrees |= near(got, want, wider) | (near(got, precise, wider) & got.isfinite())
            if agrees.all():
                break
        return agrees, wider

    def undefined(self, shape: Sequence[int]) -> Tensor:
        """Where a result says nothing about the rule.

        There the match casts a number to an integer dtype that cannot hold it, or breaks the
        rule's assumption. Or the rule rounds, and the match overflows, or goes on with a matrix
        product of an infinite input: in another order that may be NaN, which a ReLU would show.
        """
        found = torch.zeros(shape if self.by_element else (), dtype=torch.bool)
        for mask in self._undefined:
            found |= mask if self.by_element and _fits(mask, found) else mask.any()
        return found

    @cached_property
    def _undefined(self) -> list[Tensor]:
        masks = []
        if "finite" in self.rule.assumptions:
            masks += [~comparable(x).isfinite() for x in (*self.tensors, *self.results)]
        is_rounded = rounds(self.rule, self.options)
        has_infinity = is_rounded and any(comparable(x).isinf().any() for x in self.tensors)
        summed: set[Any] = set()
        for call in self.program.calls:
            if reads := summed.intersection(call.all_input_nodes):
                masks += [
                    comparable(x).isinf() for x in tensors_in([self.values[v] for v in reads])
                ]
            if reads or (has_infinity and _is_product(call.target)):
                summed.add(call)
            operands = [self.values[x] if isinstance(x, Built) else x for x in _arguments(call)]
            floats = [comparable(x) for x in tensors_in(operands) if x.is_floating_point()]
            for y in tensors_in(self.values[call]):
                if (
                    is_cast(call.target)
                    and floats
                    and not (_is_inexact(y) or y.dtype == torch.bool)
                ):
                    masks.append(floats[0].double().trunc() != y.double())
                if is_rounded and y.is_floating_point() and (mask := comparable(y).isinf()).any():
                    for x in floats:
                        mask = mask & (x.isfinite() if self.by_element else x.isfinite().all())
                    if not any(type(x) is float and math.isinf(x) for x in operands):
                        masks.append(mask)
        return masks

    @cached_property
    def _precise(self) -> dict[Any, Any]:
        return self._run(lambda value, *_: _wide(value))

    def _noisy(self, run: int) -> list[Tensor]:
        """The results when each operand of each call is off by up to one rounding."""
        generator = torch.Generator().manual_seed(run)

        def noisy(value: Any, source: Any, call: Built) -> Any:
            value = _wide(value)
            if not (isinstance(value, Tensor) and value.is_floating_point()):
                return value
            noise = torch.rand(value.shape, generator=generator, dtype=value.dtype) * 2 - 1
            value = value * (1 + self.epsilon * noise)
            if _is_step(call) and not self.program.statements:
                # A tie that no rounding has touched must be decided the same way.
                precise = _wide(self._precise[source])
                return precise.where(precise == _wide(self.values[source]), value)
            return value

        return self.program.results(self._run(noisy))

    def _run(self, adjust: Callable[[Any, Any, Built], Any]) -> dict[Any, Any]:
        try:
            return self.program.values([tensor.clone() for tensor in self.tensors], adjust)
        except (RuntimeError, TypeError, ValueError, AssertionError):  # no float64 kernel
            return self.values


def rounds(rule: Rule, options: Options) -> bool:
    return rule.numerics == "rounding" or options.is_lossy


def comparable(tensor: Tensor) -> Tensor:
    """PyTorch has few operators for float8."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def are_finite(tensors: Iterable[Tensor]) -> bool:
    return all(comparable(tensor).isfinite().all() for tensor in tensors)


def copied(tensor: Tensor) -> Tensor:
    if 0 in tensor.stride():
        return tensor.clone()
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)


def _arguments(call: Built) -> list[Any]:
    return leaves([call.args, call.kwargs])


def is_cast(op: object) -> bool:
    return isinstance(op, OpOverload) and schemas.name_of(op) in traits.CASTS


def _is_product(op: object) -> bool:
    products = traits.LAYERS | traits.MATRIX_PRODUCTS | {"aten.addmm"}
    return isinstance(op, OpOverload) and schemas.name_of(op) in products


def _is_step(call: Built) -> bool:
    """Whether the call's result jumps as its operands change."""
    if not isinstance(call.target, OpOverload):
        return False
    is_rounded = short_name(call.target) in _STEP_FUNCTIONS or call.kwargs.get("rounding_mode")
    return bool(is_rounded) or not any(map(_is_inexact, tensors_in(call.meta["val"])))


def _fits(mask: Tensor, whole: Tensor) -> bool:
    sizes = zip(mask.shape[::-1], whole.shape[::-1], strict=False)
    return mask.dim() <= whole.dim() and all(own in (1, other) for own, other in sizes)


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _wide(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and leaf.is_floating_point():
        return leaf.double()
    return torch.float64 if isinstance(leaf, torch.dtype) and leaf.is_floating_point else leaf
