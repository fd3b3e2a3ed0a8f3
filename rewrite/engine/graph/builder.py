"""Build calls on fake tensors, without touching the graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from rewrite.compat import functional
from rewrite.compat.operators import OpOverload, short_name
from rewrite.compiler.builtins.types import NUMBERS, schema_type
from rewrite.compiler.terms import post_order
from rewrite.engine.graph import statements
from rewrite.engine.graph.aliases import real_users
from rewrite.engine.graph.constants import MAX_READ_BYTES, Origin
from rewrite.engine.graph.facts import GraphFacts
from rewrite.engine.report import Place
from rewrite.ops import effects, schemas, traits
from rewrite.ops.schemas import Axis, Parameter
from rewrite.ops.shapes import simplest
from rewrite.ops.views import View, inverse, permutation
from rewrite.values import AFTER, FOLD, Absent, Built, Declined, Value, call_key, leaves, mapped

aten = torch.ops.aten

MAX_LOOPED = 100_000
_VIRTUAL = "virtual"


class Builder:
    """Makes `Built` calls with their fake results. Each method raises `Declined` if it cannot."""

    def __init__(self, facts: GraphFacts, is_virtual: bool = False) -> None:
        """A virtual call is only matched against, and never enters the graph."""
        self.facts, self.sizes, self.memo = facts, facts.sizes, facts.memo
        self._is_virtual = is_virtual
        # Why an answer may be incomplete. It is reported only if the rule then does not fire.
        self.limit: str | None = None
        self._items = 0
        self.shares = True  # whether two calls that read alike are one
        self.wrapper: Any = None  # the `auto_functionalized` that takes the place of each write

    def tensor(self, value: Any, what: str) -> torch.Tensor:
        if value is None:
            raise Absent(f"the argument of {what}")
        fake = self.facts.fakes.tensor(value)
        if fake is None:
            raise Declined("build", f"{what} needs a tensor")
        return fake

    def call(self, target: object, *args: object, **kwargs: object) -> Built:
        """Backtracking builds the same calls again and again, and so does each rule at a node."""
        args, kwargs = mapped((args, kwargs), plain)
        made = self.facts.scratch if self.shares else {}
        if (key := (target, call_key(args), call_key(kwargs), self._is_virtual)) not in made:
            held = self.facts.fakes.run(target, args, kwargs, self._is_virtual)
            made[key] = Built(target, args, kwargs, {"val": held, _VIRTUAL: self._is_virtual})
        return made[key]

    def overloaded(self, forms: Sequence[tuple[OpOverload, dict[str, Any]]]) -> Any:
        """A call of the first overload that takes these values."""
        for op, args in forms:
            args.update({name: self.listed(args[name]) for name in _lists_of_tensors(op)})
            if all(_accepts(p, args[p.name]) for p in schemas.parameters(op)):
                return self.named(op, args)
        for op, args in forms:
            if schemas.name_of(op) in traits.TAKES_NUMBERS and isinstance(args["self"], NUMBERS):
                if isinstance(args["other"], Value):
                    return self._reflected(op, args)
                if isinstance(args["other"], NUMBERS) and args.get("alpha", 1) == 1:
                    return _on_numbers(op, args)
        op, args = forms[0]
        wrong = next(p for p in schemas.parameters(op) if not _accepts(p, args[p.name]))
        needed = [args[p.name] for p in schemas.parameters(op) if not p.optional]
        if any(leaf is None for leaf in leaves(needed)):
            raise Absent(f"an argument of `{short_name(op)}`")
        is_dynamic = isinstance(args[wrong.name], torch.SymInt | torch.SymFloat)
        fault = "cannot depend on a dynamic size" if is_dynamic else "has the wrong type"
        raise Declined("build", f"`{wrong.name}` of `{short_name(op)}` {fault}")

    def arithmetic(self, name: str, *operands: Any) -> Any:
        """`a * b` and the like, where an operand has turned out to be a tensor."""
        forms = []
        for op in schemas.overloads(getattr(aten, name)):
            required = [p for p in schemas.parameters(op) if p.required]
            if len(required) == len(operands):
                forms.append((op, schemas.by_name(op, operands, {})))
        return self.overloaded(forms)

    def named(self, op: OpOverload, args: Mapping[str, Any]) -> Built:
        floats = {p.name for p in schemas.parameters(op) if p.type == "float"}
        typed = {n: float(v) if n in floats and v is not None else v for n, v in args.items()}
        if self.wrapper and statements.writes(op):
            if not schemas.computes_in_place(op):
                return self.call(self.wrapper, op, **functional.wrapped(self.wrapper, op, typed))
            return self._twin(op, typed)
        positional, keywords = schemas.as_written(op, typed)
        return self.call(op, *positional, **keywords)

    def _twin(self, op: OpOverload, args: dict[str, Any]) -> Built:
        """What an in-place operator would store."""
        result, target = self.named(*schemas.respell(op, args)), next(iter(args.values()))
        old, new = self.tensor(target, "a write"), self.tensor(result, "a write")
        if old.dtype != new.dtype or not self.sizes.same_shape(old.shape, new.shape):
            raise Declined("build", f"the result of `{short_name(op)}` does not fit its argument")
        return result

    def after(self, call: Built, slot: str | int) -> Any:
        """A result of a statement, or what it leaves in an argument."""
        if op := effects.functionalized(call):
            at = slot if isinstance(slot, int) else functional.place_of(op, call.kwargs, slot)
            return None if at is None else self.item(call, at)
        if isinstance(slot, int):
            return call if self.facts.fakes.tensor(call) is not None else self.item(call, slot)
        if call.target.namespace == "aten" and self.facts.fakes.tensor(call) is not None:
            return call
        buffer = schemas.by_name(call.target, call.args, call.kwargs)[slot]
        return buffer and self.written(buffer, call)

    def written(self, buffer: Value, call: Value) -> Built:
        """A tensor, for those who read it after a call has written to it."""
        return Built(AFTER, (buffer, call), {}, {"val": self.facts.fakes.of(buffer)}, AFTER)

    def spend(self, items: int) -> None:
        """Comprehensions nest, so their items are counted together."""
        self._items += items
        if self._items > MAX_LOOPED:
            raise Declined("limit", f"comprehensions have run over {MAX_LOOPED:,} items")

    def listed(self, value: Any) -> Any:
        """For a call with several results, the list of them. Any other value stays as it is."""
        held = self.facts.fakes.of(value) if isinstance(value, Value) else None
        is_several = isinstance(held, list | tuple)
        return [self.item(value, at) for at in range(len(held or ()))] if is_several else value

    def users(self, value: Any) -> list[Value]:
        self.tensor(value, "`users`")
        found = real_users(value) if isinstance(value, Node) else []
        return [user for user in found if user not in self.facts.dead]

    def module_path(self, value: Any) -> str:
        self.tensor(value, "`module_path`")
        call = self.facts.calls.chain(value, View.IDENTITY)[-1]
        if not (isinstance(call, Node) and call.op == "call_function"):
            raise Declined("condition", "the argument of `module_path` is no call of the model")
        return Place.of(call).module

    def _reflected(self, op: OpOverload, args: dict[str, Any]) -> Built:
        """`2 - x` and its kind, with the tensor first, as tracing would write them."""
        number, tensor, name = args["self"], args["other"], schemas.name_of(op)
        if args.get("rounding_mode") is not None:
            raise Declined("build", "a rounded division needs a tensor to divide")
        if name == "aten.sub":
            return self.call(aten.rsub.Scalar, tensor, number, args["alpha"])
        if name == "aten.div":
            tensor = self.call(aten.reciprocal.default, tensor)
        if args.get("alpha", 1) != 1:
            tensor = self.call(aten.mul.Tensor, tensor, args["alpha"])
        return self.call(aten.add.Tensor if name == "aten.add" else aten.mul.Tensor, tensor, number)

    def reshape(self, value: Any, shape: Sequence[Any]) -> Value:
        if self.sizes.same_shape(self.tensor(value, "`reshape`").shape, shape):
            return value
        # Going back to an earlier shape makes a copy on the way there needless.
        chain = self.facts.calls.chain(value, View.IDENTITY, View.RESHAPE)
        if not self.facts.aliases.is_written(*chain):
            for earlier in reversed(chain):
                if self.sizes.same_shape(self.facts.fakes.of(earlier).shape, shape):
                    return earlier
        return self.call(aten.reshape.default, value, list(shape))

    def expand(self, value: Any, shape: Sequence[Any]) -> Value:
        if self.sizes.same_shape(self.tensor(value, "`expand`").shape, shape):
            return value
        return self.call(aten.expand.default, value, list(shape))

    def cast(self, value: Any, dtype: torch.dtype) -> Value:
        if self.tensor(value, "`to`").dtype == dtype:
            return value
        return self.call(aten._to_copy.default, value, dtype=dtype)

    def permute(self, value: Value, axes: list[int]) -> Value:
        return value if axes == sorted(axes) else self.call(aten.permute.default, value, axes)

    def stacked(self, values: list[Any]) -> Value | None:
        """As `stack`, but no call copies them: they are constants, or the slices of one tensor."""
        if all(value is None for value in values):
            return None
        rank = max(self.tensor(value, "`stacked`").dim() for value in values)
        calls: list[Any] = list(map(self.facts.calls.of, values))
        if all(call and call.name == "aten.select" for call in calls):
            whole, count = calls[0].args["self"], len(values)
            slices = [dict(self=whole, dim=0, index=at) for at in range(count)]
            is_all = self.sizes.equal(self.facts.fakes.shape(whole)[0], count)
            if is_all and slices == [call.args for call in calls]:
                return whole
        are_permuted = all(call and call.name in traits.PERMUTES for call in calls)
        if are_permuted and all(permutation(c.name, c.args, rank) == [1, 0] for c in calls):
            turned: Any = self.stacked([call.args["self"] for call in calls])
            return self.permute(turned, [0, 2, 1])
        return self.fold(self.call(aten.stack.default, values))

    def is_frozen(self, value: Any) -> bool:
        constants = self.facts.constants
        return constants.freeze and (value is None or constants.is_known(value))

    def has_codes(self) -> bool:
        if "has codes" not in self.memo:
            constants = self.facts.constants
            origins = map(constants.origin, self.facts.graph.nodes if constants.freeze else ())
            self.memo["has codes"] = Origin.UNPACKED in origins
        return self.memo["has codes"]

    def codes_of(self, value: Any) -> list[Any] | None:
        if (key := ("codes", value)) not in self.memo:
            self.memo[key] = self.facts.constants.codes_of(value)
        return self.memo[key]

    def is_inference(self) -> bool:
        return self.facts.is_inference

    def read(self, value: Any) -> torch.Tensor | None:
        """The contents of a constant. If they would cost too much, `limit` says so."""
        tensor = self.facts.constants.read(value)
        if tensor is None and self.facts.constants.is_known(value):
            most = MAX_READ_BYTES >> 20
            self.limit = f"a constant is not read: computing it fails, or takes over {most} MB"
        return tensor

    def item(self, value: Any, index: Any, unpacked: int | None = None) -> Built:
        """One result of a call. `unpacked` is how many the rule says that it has."""
        results = self.facts.fakes.of(value) if isinstance(value, Value) else None
        if not (isinstance(results, list | tuple) and isinstance(index, int)):
            reason = "indexing needs a call with several results, and a whole number"
            raise Declined("build", reason)
        count = len(results)
        if unpacked not in (None, count):
            raise Declined("build", f"{unpacked} names cannot take {count} results")
        return self.call(operator.getitem, value, index + count if -count <= index < 0 else index)

    def fold(self, value: Any) -> Value:
        fake, constants = self.tensor(value, "`fold`"), self.facts.constants
        if not constants.is_known(value):
            raise Declined("frozen", f"the argument of `fold` {constants.why_unknown(value)}")
        if value in constants.stored or self.facts.is_body:
            return value
        held = self.facts.fakes.run(aten.new_empty.default, (fake, list(fake.shape)), {})
        return Built(FOLD, (value,), {}, {"val": held}, FOLD)

    def simplified(self, value: Any) -> Any:
        """`x` for `x.mT.mT`, which is what binding a transposed value and turning it back gives."""
        calls = self.facts.calls
        if not (isinstance(value, Built) and calls.name(value) in traits.PERMUTES):
            return value
        outer, inner = calls.of(value), calls.of(calls.source(value))
        if not (outer and inner and inner.name in traits.PERMUTES and inner.source):
            return value
        rank = self.facts.fakes.of(value).dim()
        first, second = (permutation(call.name, call.args, rank) for call in (inner, outer))
        return inner.source if first == inverse(second) else value


def needs_virtual(values: object) -> bool:
    """A pattern may match a virtual call, but no rule may keep one."""

    def parts(value: Value) -> list[Value]:
        return value.all_input_nodes if isinstance(value, Built) else []

    built: list[Value] = [leaf for leaf in leaves(values) if isinstance(leaf, Built)]
    return any(part.meta.get(_VIRTUAL) for part in post_order(built, parts))


def plain(leaf: object) -> object:
    return int(leaf) if isinstance(leaf, Axis) else simplest(leaf)


@functools.cache
def _lists_of_tensors(op: OpOverload) -> list[str]:
    return [p.name for p in schemas.parameters(op) if p.type == "List[Tensor]"]


def _accepts(p: Parameter, value: Any) -> bool:
    if value is None:
        return p.optional
    if p.type == "List[Tensor]":
        return isinstance(value, list) and all(isinstance(item, Value) for item in value)
    return isinstance(value, schema_type(p.type).python)


def _on_numbers(op: OpOverload, args: dict[str, Any]) -> Any:
    name = {"div": "truediv"}.get(short_name(op), short_name(op))
    try:
        return getattr(operator, name)(args["self"], args["other"])
    except ArithmeticError as error:
        raise Declined("build", str(error)) from error
