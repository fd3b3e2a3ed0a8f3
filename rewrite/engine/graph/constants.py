"""Which values are known at rewrite time, and what they are."""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from rewrite.compat.fakes import is_symbolic, storage_of
from rewrite.compat.operators import OpOverload, short_name
from rewrite.compiler.terms import post_order
from rewrite.engine.graph import recovery
from rewrite.engine.graph.aliases import OUTSIDE, Aliases, ignores_values
from rewrite.engine.graph.fakes import Fakes
from rewrite.ops import effects, traits
from rewrite.runtime.program import Program, Slot, Step
from rewrite.values import (
    FOLD,
    Built,
    Declined,
    Value,
    first_line,
    leaves,
    mapped,
    tensors_in,
    title,
)

if TYPE_CHECKING:
    from rewrite.engine.graph.facts import Context

# Nothing larger is computed merely to look at it.
MAX_READ_BYTES = 1 << 28
_MAX_CACHED_BYTES = 1 << 20
# A weight of fewer integers is more likely a table of positions.
MIN_QUANTISED = 1 << 14
_BLANKS = torch.ops.aten.empty.memory_format, torch.ops.aten.new_empty.default


class Origin(enum.IntEnum):
    """What a value depends on. A value has the last of the origins of its arguments."""

    LITERAL = 0
    WEIGHT = 1
    UNPACKED = 2
    """A quantised weight as floats or as wider codes, which are never stored."""
    WRITTEN_WEIGHT = 3
    INPUT = 4


class Constants:
    """Says whether a value is a constant, computes it, and stores folded ones in the module."""

    def __init__(self, module: GraphModule, fakes: Fakes, aliases: Aliases, given: Context) -> None:
        self._module, self._fakes, self._aliases = module, fakes, aliases
        self.freeze, self._share = given.freeze, given.share
        self._read, self._log = given.read, given.log
        self._names = (f"folded_{number}" for number in itertools.count())
        self.stored: dict[Node, Tensor] = {**given.weights, **given.literals}
        self._cache: dict[Value, Any] = {}
        updated = (node for node in self.stored if node in given.written or self.is_written(node))
        written = {storage_of(self.stored[node]) for node in updated}
        self._origins: dict[Value, Origin] = {}
        for node, tensor in self.stored.items():
            if not _has_data(tensor):
                self._origins[node] = Origin.INPUT
            elif storage_of(tensor) in written:
                self._origins[node] = Origin.WRITTEN_WEIGHT
            else:
                self._origins[node] = Origin.LITERAL if node in given.literals else Origin.WEIGHT

    def is_known(self, value: Value) -> bool:
        return self.origin(value) <= (Origin.WEIGHT if self.freeze else Origin.LITERAL)

    def is_fixed(self, value: Value) -> bool:
        """Whether it is the same at each call, though it may never be stored."""
        return self.origin(value) <= (Origin.UNPACKED if self.freeze else Origin.LITERAL)

    def why_unknown(self, value: Value) -> str:
        for part in _built([value]):
            if _is_custom(part) and effects.effect_of(part) is effects.Effect.UNKNOWN:
                return f"calls `{title(part)}`, which is not declared pure; see `declare_effects`"
        return {
            Origin.LITERAL: "is computed on each call, and stored only with freeze=True",
            Origin.WEIGHT: "is a weight, and weights are constants only with freeze=True",
            Origin.UNPACKED: "is made of a quantised weight, and is never stored unpacked",
            Origin.WRITTEN_WEIGHT: "is not a constant, because the program writes it",
        }.get(self.origin(value), "is not a constant")

    def origin(self, value: Value) -> Origin:
        known = self._origins
        if value not in known:
            for part in post_order([value], lambda v: () if v in known else v.all_input_nodes):
                if part not in known:
                    known[part] = self._origin(part)
        return known[value]

    def _origin(self, value: Value) -> Origin:
        """From those of its arguments. The first test is a quick answer for most of a graph."""
        read = [self._origins[arg] for arg in value.all_input_nodes[ignores_values(value) :]]
        needs = None if Origin.INPUT in read else self._needs(value)
        origin = Origin.INPUT if needs is None else max(read, default=Origin.LITERAL)
        if needs and origin is Origin.WEIGHT:
            return Origin.UNPACKED if self._unpacks(value, needs) else origin
        return Origin.UNPACKED if self._is_blank(value) else origin

    def replace(self, old: Node, new: Node) -> None:
        """Before `new` takes the place of `old`. What follows may then be a constant no longer."""
        if old in self._origins and self.origin(new) > self._origins[old]:
            self.forget(*old.users)

    def forget(self, *nodes: Node) -> None:
        """These have new arguments, so what was known of them and of their users is stale."""
        stale = list(nodes)
        while stale:
            if self._origins.pop(node := stale.pop(), None) is not None:
                stale.extend(node.users)

    def _needs(self, value: Value) -> Sequence[Value] | None:
        """The values that it takes to compute this one now; None if that cannot be done."""
        if value in self.stored:
            return ()
        op, held = value.target, self._fakes.of(value)
        if held is None or any(map(is_symbolic, leaves(held))):
            return None
        if op is operator.getitem or value.op == FOLD:
            return value.all_input_nodes
        if not isinstance(op, OpOverload) or not (traits.is_repeatable(op) or _is_custom(value)):
            return None
        if effects.effect_of(value) is not effects.Effect.PURE or effects.written_by(value):
            return None
        if isinstance(value, Node) and self.is_written(value):
            return None
        if any(map(is_symbolic, leaves([value.args, value.kwargs]))):
            return None
        return value.all_input_nodes[ignores_values(value) :]

    def _is_blank(self, value: Value) -> bool:
        """Whether it is a large new tensor, into which codes may be unpacked."""
        if value.target not in _BLANKS:
            return False
        fake = self._fakes.of(value)
        return not is_symbolic(fake) and size_in_bytes(fake) >= MIN_QUANTISED

    def _unpacks(self, value: Value, needs: Sequence[Value]) -> bool:
        """Whether a value makes floats of a quantised weight, or spreads its codes out."""
        results = tensors_in(held := self._fakes.of(value))
        if (size := size_in_bytes(held)) < MIN_QUANTISED // 8:
            return False
        weights = [self._fakes.tensor(x) for x in needs if self.origin(x) is Origin.WEIGHT]
        counts = [x.numel() for x in weights if x is not None and _holds_codes(x)]
        if any(map(_holds_codes, results)):
            if not counts or recovery.BITWISE.search(short_name(value.target)):
                return bool(counts)
            stored = sum(self.source_sizes(value)) if size >= MIN_QUANTISED else 0
            return size > stored >= MIN_QUANTISED // 8
        is_float = any(tensor.is_floating_point() for tensor in results)
        return is_float and any(MIN_QUANTISED <= count <= size for count in counts)

    def is_written(self, node: Node) -> bool:
        return any(self._aliases.writers(self._aliases.storages(node) - {OUTSIDE}))

    def number(self, value: Any) -> Any:
        """The number in a constant tensor of rank 0, or else the value itself."""
        fake = self._fakes.tensor(value)
        if fake is None or fake.dim() or not self.is_known(value):
            return value
        tensor = self.read(value)
        return value if tensor is None else tensor.item()

    def read(self, value: Value) -> Tensor | None:
        """The tensor of a constant, to decide something by, unless it would cost too much."""
        tensor = self.within(value, MAX_READ_BYTES)
        if self._log and tensor is not None:
            self._log.saw(tensor)
        return tensor

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Every call on real tensors goes through this."""
        if self._log:
            return self._log.call(function, *args, **kwargs)
        return function(*args, **kwargs)

    def within(self, value: Value, limit: int) -> Tensor | None:
        """The tensor of a constant, if no step on the way takes more bytes than this."""
        if not self.is_known(value):
            return None
        if any(size_in_bytes(self._fakes.of(part)) > limit for part in self._steps(value)):
            return None
        try:
            return self.compute(value)
        except Declined:
            return None

    def source_sizes(self, value: Value) -> list[int]:
        """In bytes, of the stored tensors that a constant is made from."""
        parts = post_order([value], lambda part: self._needs(part) or ())
        return [size_in_bytes(self.stored[part]) for part in parts if part in self.stored]

    def codes_of(self, matrix: Value) -> list[Any] | None:
        """For a frozen weight's floats: its codes, scales, zeros, bits, group and order."""
        if not (self.freeze and self.origin(matrix) is Origin.UNPACKED):
            return None
        if self._fakes.of(matrix).numel() > recovery.MAX_CODES:
            return None
        parts = list(post_order([matrix], lambda v: () if v in self.stored else v.all_input_nodes))
        stored: list[Any] = [part for part in parts if part in self.stored]
        calls: list[Any] = [part for part in parts if part not in self.stored]
        if any(not self.is_fixed(part) or part.op == FOLD for part in parts):
            return None
        slots = {part: Slot(at) for at, part in enumerate([*stored, *calls])}

        def named(nested: Any) -> Any:
            return mapped(nested, lambda arg: slots[arg] if isinstance(arg, Value) else arg)

        steps = [Step(call.target, named(call.args), named(call.kwargs)) for call in calls]
        program = Program(len(stored), steps, [slots[matrix]])
        sizes, *tensors = self.call(recovery.recovered, program, *map(self.compute, stored))
        if self._log:
            self._log.saw(self.call(_described, sizes, *tensors))
        if not sizes.numel():
            return None
        *tables, order = (self._folded(tensor) if tensor.numel() else None for tensor in tensors)
        return [*tables, *sizes.tolist(), order]

    def _folded(self, tensor: Tensor) -> Built:
        """A `fold` that has been computed already."""
        value = Built(FOLD, (), {}, {"val": self._fakes.like(tensor)}, FOLD)
        self._cache[value], self._origins[value] = tensor, Origin.WEIGHT
        return value

    def compute(self, value: Value) -> Any:
        """A constant, exactly as the program would compute it."""
        return self._run(value, self._steps(value), Tensor.detach)

    def fold(self, value: Built, is_lowered: bool = False) -> Tensor:
        """A `fold`. Its arithmetic is done in float64, and rounded once.

        `is_lowered` says that autocast may round it again, to a dtype with less range.
        """
        if not value.args:
            return self._cache[value]
        steps = [v for v in _built(value.args) if self.is_known(v) and not _needs_own_dtypes(v)]
        operators = (step.target for step in steps if isinstance(step.target, OpOverload))
        if not any(map(traits.is_pointwise, operators)):
            return self.call(_row_major, self.compute(value.args[0]))
        wide = self._run(value.args[0], steps, _widened)
        return self.call(_rounded, wide, self._fakes.of(value).dtype, is_lowered)

    def _steps(self, value: Value) -> list[Value]:
        steps = post_order([value], lambda v: () if v in self._cache else self._needs(v) or ())
        return [step for step in steps if step not in self.stored and step not in self._cache]

    def _run(self, value: Value, steps: Sequence[Value], prepare: Callable[[Any], Any]) -> Any:
        done: dict[Value, Any] = {}
        last_use = {arg: step for step in steps for arg in step.all_input_nodes}

        def prepared(held: Any) -> Any:
            return self.call(prepare, held) if isinstance(held, Tensor) else held

        def get(arg: Any) -> Any:
            if not isinstance(arg, Value):
                return arg
            if isinstance(arg, Node) and arg in self.stored:
                self._read.add(arg)
            for table in (done, self.stored, self._cache):
                if arg in table:
                    return prepared(table[arg])
            if self.is_known(arg):
                return prepared(self.compute(arg))
            # The call ignores its values, as `ones_like` does. Its sizes may be dynamic, but those
            # of the result are not, and they are the only ones that matter.
            fake, result = self._fakes.of(arg), self._fakes.of(step)
            kind = {"dtype": fake.dtype, "device": fake.device}
            return prepared(self.call(torch.empty_strided, result.shape, result.stride(), **kind))

        for step in steps:
            try:
                if isinstance(step, Built) and step.op == FOLD:
                    done[step] = self.fold(step)
                else:
                    args, kwargs = mapped((step.args, step.kwargs), get)
                    done[step] = self.call(step.target, *args, **kwargs)  # type: ignore[arg-type]
            except (RuntimeError, AssertionError, IndexError, ValueError) as error:
                reason = f"a constant cannot be computed: {first_line(error)}"
                raise Declined("fold", reason) from error
            if isinstance(step, Node) or _is_custom(step):
                if _types(done[step]) != _types(self._fakes.of(step)):  # as under autocast
                    raise Declined("fold", "a constant's shape or dtype is not the traced one")
                if size_in_bytes(done[step]) <= _MAX_CACHED_BYTES:
                    self._cache[step] = done[step]
            for arg in step.all_input_nodes:
                if last_use[arg] is step:
                    done.pop(arg, None)
        return get(value)

    def store(self, tensor: Tensor) -> Node:
        """A new node, at the graph's insertion point, that holds a tensor."""
        name = next(name for name in self._names if not hasattr(self._module, name))
        self._module.register_buffer(name, kept := self._share(tensor))
        # Constants that are equal now need not be with other weights, so each is its own object.
        given, tensor = tensor, kept.detach()
        if self._log:
            self._log.stored(name, given, tensor)
        node = self._module.graph.create_node("get_attr", name)
        node.meta["val"] = self._fakes.like(tensor)
        node.meta["folded"] = True
        self.stored[node] = tensor
        self._origins[node] = Origin.WEIGHT if self.freeze else Origin.LITERAL
        return node

    def release(self, node: Node) -> None:
        """Free the tensor of an erased node, if it was made here."""
        self._cache.pop(node, None)
        if node.op == "get_attr" and node.meta.get("folded"):
            self.stored.pop(node, None)
            delattr(self._module, str(node.target))


def _is_custom(value: Value) -> bool:
    """A rule's call of a user's operator. The model's own calls of one are never folded."""
    op = value.target
    if isinstance(value, Node) or not isinstance(op, OpOverload):
        return False
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return op.namespace not in traits.DOCUMENTED_NAMESPACES and not is_random


def _needs_own_dtypes(value: Value) -> bool:
    """Whether a call must get the dtypes that the rule gives it, as if the program ran it."""
    return value.target is torch.ops.aten.view.dtype or _is_custom(value)


def _built(values: Sequence[Value]) -> list[Built]:
    """The new calls that lead to some values, as far back as one that needs its own dtypes."""

    def parts(value: Value) -> Sequence[Value]:
        return () if isinstance(value, Node) or _needs_own_dtypes(value) else value.all_input_nodes

    return [value for value in post_order(values, parts) if isinstance(value, Built)]


def size_in_bytes(held: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(held))


def _types(held: Any) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors_in(held)]


def _holds_codes(tensor: Tensor) -> bool:
    is_integer = not (tensor.is_floating_point() or tensor.is_complex())
    return tensor.dtype is not torch.bool and (is_integer or tensor.itemsize == 1)


def _has_data(tensor: Tensor) -> bool:
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return ordinary and not tensor.is_meta


def _described(sizes: Tensor, *tensors: Tensor) -> Tensor:
    """All that a graph's calls depend on, of some tensors."""
    text = repr((sizes.tolist(), _types(tensors)))
    return torch.tensor(list(text.encode()))


def _row_major(tensor: Tensor) -> Tensor:
    # With axes of size 1, a contiguous tensor may still pass for channels-last.
    return tensor.contiguous().to(memory_format=torch.contiguous_format)


def _underflows(wide: Tensor, rounded: Tensor) -> bool:
    """Whether rounding has cost even the largest element some of its usual digits."""
    if not (rounded.is_floating_point() and wide.is_floating_point() and wide.numel()):
        return False
    is_small = wide.abs().max() < torch.finfo(rounded.dtype).tiny
    return bool(is_small) and not torch.equal(wide, rounded.to(wide.dtype))


def _rounded(wide: Tensor, dtype: torch.dtype, is_lowered: bool) -> Tensor:
    result = _row_major(wide.to(dtype))
    if not result.isfinite().all():
        raise Declined("fold", f"the folded constant would not be finite in {dtype}")
    if _underflows(wide, result):
        raise Declined("fold", f"the folded constant would be too small for {dtype}")
    if is_lowered and dtype == torch.float32:
        half = result.half()  # beside a matrix of ordinary size, a small vector loses nothing
        if not half.isfinite().all() or (result.dim() > 1 and _underflows(result, half)):
            raise Declined("fold", "the folded constant would be out of range under fp16 autocast")
    return result


def _widened(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point():
        return tensor.detach().to(torch.float32 if tensor.is_mps else torch.float64)
    return tensor.detach()
