"""Names in a type that would declare a variable, but look like a misspelt dtype or device.

Such a variable takes every dtype or device, so the rule would match more than its author meant.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from rewrite.compiler.builtins import constants
from rewrite.compiler.terms import Kind
from rewrite.diagnostics import did_you_mean

# What other libraries, and people in a hurry, write: fp16, bf16, i64, float8, float8_e4m3.
_SHORT_DTYPE = re.compile(r"(bfp?|fp?|i|u)(8|16|32|64|128)(_?e\d\w*)?")
_DTYPE_LIKE = re.compile(r"(b?float|u?int|complex)_?\d\w*|fp4|e\dm\d\w*")
_LONG_PREFIXES = {"bf": "bfloat", "bfp": "bfloat", "f": "float", "fp": "float", "i": "int"}
_OTHER_WORDS = {
    Kind.DTYPE: {
        "boolean": "bool",
        "byte": "uint8",
        "char": "int8",
        "complex": "complex64",
        "floating": "Float",
        "single": "float32",
    },
    Kind.DEVICE: {"gpu": "cuda", "rocm": "cuda", "tpu": "xla"},
}


class Typo(NamedTuple):
    hint: str
    is_certain: bool  # if not, the name is also a word that a variable might have


def typo(name: str, kind: Kind) -> Typo | None:
    """What is suspect about the name of a dtype variable or a device variable."""
    if kind not in _OTHER_WORDS:
        return None
    word = name.lower()
    if kind is Kind.DTYPE:
        known = [*constants.DTYPES, "Float", "Integer"]
        word = word.removeprefix("torch_").removesuffix("tensor")
        if short := _SHORT_DTYPE.fullmatch(word):
            word = _LONG_PREFIXES.get(short[1], "uint") + word[len(short[1]) :]
    else:
        known, word = list(constants.DEVICES), word.rstrip("0123456789")
    # `Flaot` is nearer to the family than to the dtype, and `flaot` to the dtype.
    known.sort(key=lambda other: other[0].isupper() != name[0].isupper())
    for other in known:
        if other.lower() == word:
            return Typo(f"did you mean `{other}`?", True)
    is_odd = not name.islower() or any(letter.isdigit() for letter in name)
    if word in _OTHER_WORDS[kind]:
        return Typo(f"did you mean `{_OTHER_WORDS[kind][word]}`?", is_odd or kind is Kind.DEVICE)
    if near := [other for other in known if _is_near(word, other.lower(), kind)]:
        swapped = [other for other in near if sorted(other.lower()) == sorted(word)]
        return Typo(f"did you mean `{[*swapped, *near][0]}`?", is_odd or bool(swapped))
    if kind is Kind.DTYPE and _DTYPE_LIKE.fullmatch(word):
        return Typo(did_you_mean(word, known, "use PyTorch's name for it"), True)
    return None


def _is_near(word: str, other: str, kind: Kind) -> bool:
    if sorted(word) == sorted(other):
        return _distance(word, other) == 1
    # Too many short names are one letter from `int` or `int1`: `in`, `inp`, `in1`, `in_t`.
    if len(word) < 3 or (kind is Kind.DTYPE and min(len(word), len(other)) < 4):
        return False
    is_long = len(other) >= 7 and any(letter.isdigit() for letter in word)
    return abs(len(word) - len(other)) <= 2 and _distance(word, other) <= 1 + is_long


def _distance(a: str, b: str) -> int:
    """The letters to add, drop, change or swap with a neighbour, to turn one word into another."""
    rows = [list(range(len(b) + 1))]
    for i, x in enumerate(a, 1):
        row = [i]
        for j, y in enumerate(b, 1):
            cost = min(rows[-1][j] + 1, row[-1] + 1, rows[-1][j - 1] + (x != y))
            if i > 1 and j > 1 and (x, y) == (b[j - 2], a[i - 2]):
                cost = min(cost, rows[-2][j - 2] + 1)
            row.append(cost)
        rows.append(row)
    return rows[-1][-1]
