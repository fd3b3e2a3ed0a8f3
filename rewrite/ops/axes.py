"""How the axes of each operator's result correspond to those of its operands.

A map is written like an einsum, with a term for each tensor argument: `linear` has
`...K, nK, n -> ...n`. Along `...` and small letters the elements are independent, so a part of the
result needs only the same part of each operand. The operator mixes elements along the capitals.
As in broadcasting, a tensor is aligned with the end of its term, and a size of 1 fits any other.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from torch import Tensor

from rewrite.compat.operators import OpOverload
from rewrite.ops import schemas, traits, views

Arguments = Mapping[str, Any]
"""Of a call, by name, with real or fake tensors."""


class AxesMap(NamedTuple):
    """A label for each axis of a call's tensors. Those that `...` stands for are numbers."""

    operands: list[list[str]]
    result: list[str]

    def mixed(self, operand: int = 0) -> list[int]:
        """The axes of an operand along which elements depend on each other."""
        return [axis for axis, label in enumerate(self.operands[operand]) if label.isupper()]

    def carried(self, operand: int) -> dict[int, int]:
        """From each independent axis of the result to that of an operand, if it has one."""
        own = self.operands[operand]
        return _same_axes(self.result, own, lambda label: not label.isupper())

    def shared(self, first: int, second: int) -> dict[int, int]:
        """From the axes of one operand to the same ones of another."""
        return _same_axes(self.operands[first], self.operands[second], bool)


def _same_axes(a: list[str], b: list[str], counts: Callable[[str], bool]) -> dict[int, int]:
    """They are counted from the end. A diagonal is no axis."""
    both = (label for label in a if counts(label) and a.count(label) == b.count(label) == 1)
    return {a.index(label) - len(a): b.index(label) - len(b) for label in both}


def batch_rank(labels: Sequence[str]) -> int:
    """How many leading axes are from `...`. The call treats them alike, in any order and shape."""
    return next((axis for axis, label in enumerate(labels) if label.isalpha()), len(labels))


def _along(args: Arguments) -> str | None:
    rank, given = args["self"].dim(), args.get("dim")
    axes = {int(a) % max(rank, 1) for a in ([given] if isinstance(given, int) else given or ())}
    if not (axes and rank):
        return None
    own = [(ascii_uppercase if a in axes else ascii_lowercase)[a] for a in range(min(axes), rank)]
    kept = own if args.get("keepdim", True) else filter(str.islower, own)
    return f"...{''.join(own)} -> ...{''.join(kept)}"


def _permute(name: str, args: Arguments) -> str:
    own = ascii_lowercase[: args["self"].dim()]
    return f"{own} -> {''.join(own[axis] for axis in views.permutation(name, args, len(own)))}"


def _cat(args: Arguments) -> str | None:
    term, _, result = (_along({**args, "self": args["tensors"][0]}) or "").partition(" -> ")
    is_even = len({x.dim() for x in args["tensors"]}) == 1
    return f"{', '.join([term] * len(args['tensors']))} -> {result}" if term and is_even else None


def _einsum(args: Arguments) -> str:
    *operands, result = labels(args["equation"], [x.dim() for x in args["tensors"]])
    every = dict.fromkeys(label for term in operands for label in term)
    letters = dict(zip(every, ascii_lowercase, strict=False))
    letters |= {label: letters[label].upper() for label in letters.keys() - set(result)}
    texts = ["".join(map(letters.__getitem__, term)) for term in (*operands, result)]
    return f"{','.join(texts[:-1])} -> {texts[-1]}"


def _product(args: Arguments) -> str | None:
    return "...iK, ...Kj -> ...ij" if all(x.dim() > 1 for x in args.values()) else None


def _norm(args: Arguments) -> str:
    return "...{0}, {0}, {0} -> ...{0}".format(ascii_uppercase[: len(args["normalized_shape"])])


def _batch_norm(args: Arguments) -> str | None:
    own = ascii_lowercase[: args["input"].dim()]
    return None if args["training"] else f"{own}, b, b, b, b -> {own}"


def convolution(rank: int, weight_rank: int, is_dense: bool) -> str:
    """With a bias, a residual and a batch norm. `is_dense` is false with groups, or transposed."""
    image, window, result = (axes[: weight_rank - 2] for axes in ("DHW", "RST", "XYZ"))
    batch, out = "n" * (rank == weight_rank), "o" if is_dense else "O"
    result = batch + out + result
    return f"{batch}C{image}, {out}C{window}, {out}, {result}{f', {out}' * 4} -> {result}"


def _convolution(args: Arguments) -> str:
    is_dense = args["groups"] == 1 and not args.get("transposed")
    return convolution(args["input"].dim(), args["weight"].dim(), is_dense)


def attention(rank: int, is_causal: bool) -> str:
    """With a term for each of six masks. Heads may be shared in groups, so they count as mixed."""
    batch, rows = "...H" * (rank > 2), "L" if is_causal else "l"
    masks = f", {batch}{rows}S" * 6
    return f"{batch}{rows}E, {batch}SE, {batch}SF{masks} -> {batch}{rows}F"


def _attention(args: Arguments) -> str | None:
    return None if args["dropout_p"] else attention(args["query"].dim(), args["is_causal"])


MAPS: dict[str, Callable[[Arguments], str | None]] = {
    **dict.fromkeys(traits.ALONG_AXES, _along),
    **dict.fromkeys(traits.MATRIX_PRODUCTS, _product),
    **dict.fromkeys(traits.LAYERS, _convolution),
    "aten.einsum": _einsum,
    "aten.linear": lambda args: "...K, nK, n -> ...n" if args["weight"].dim() == 2 else None,
    "aten.layer_norm": _norm,
    "aten.rms_norm": _norm,
    "aten.batch_norm": _batch_norm,
    "aten.scaled_dot_product_attention": _attention,
}
"""By operator, besides the elementwise ones. A fused operator's record adds its own."""
_WITHOUT_EQUIVALENTS: dict[str, Callable[[Arguments], str | None]] = {
    **{name: partial(_permute, name) for name in traits.PERMUTES},
    **dict.fromkeys(traits.EXPANDS, lambda args: "... -> ..."),
    **dict.fromkeys((*traits.SLICES, *traits.SPLITS, "aten.narrow"), _along),
    **dict.fromkeys(("aten.select", "aten.unbind"), lambda args: _along({**args, "keepdim": 0})),
    "aten.cat": _cat,
    "aten.native_layer_norm": _norm,
    "aten.addmm": lambda args: "ij, iK, Kj -> ij",
}
"""The matcher moves no view across these."""


@cache
def has_map(op: OpOverload) -> bool:
    return traits.is_elementwise(op) or schemas.name_of(op) in MAPS


def map_of(op: OpOverload, args: Arguments) -> AxesMap | None:
    """With a list of labels for each tensor among the arguments, in their order."""
    given = [args[p.name] for p in schemas.parameters(op) if "Tensor" in p.type]
    given = [x for arg in given for x in (arg if isinstance(arg, list) else [arg])]
    if traits.is_elementwise(op):
        text: str | None = ", ".join(["..."] * len(given)) + " -> ..."
    else:
        read = MAPS.get(name := schemas.name_of(op)) or _WITHOUT_EQUIVALENTS.get(name)
        text = read(args) if read else None
    if text is None:
        return None
    terms, _, result = text.partition("->")
    pairs = [
        (t, x.dim()) for t, x in zip(terms.split(","), given, strict=False) if isinstance(x, Tensor)
    ]
    *operands, own = labels(f"{','.join(t for t, _ in pairs)}->{result}", [r for _, r in pairs])
    return AxesMap(operands, own)


def labels(equation: str, ranks: Sequence[int]) -> list[list[str]]:
    """The labels of an einsum's operands and then of its result, with `...` written out."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    pairs = list(zip(inputs.split(","), ranks, strict=True))
    hidden = [rank - len(text.replace("...", "")) for text, rank in pairs]

    def spelled(text: str, count: int) -> list[str]:
        before, dots, after = text.partition("...")
        found = [*before, *(str(at) for at in range(-count, 0) if dots), *after]
        return found[max(-count, 0) :]

    return list(map(spelled, [*inputs.split(","), output], [*hidden, max(0, *hidden)]))
