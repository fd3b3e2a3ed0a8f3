"""What the `@` lines above a rule say."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from rewrite.compiler import terms
from rewrite.diagnostics import Span, did_you_mean, fault
from rewrite.dsl import syntax
from rewrite.dsl.syntax import Call, Name, Number, String

_USAGE = (
    'rules take `@numerics(rounding)`, `@stage(1)`, `@waive(shared, "why")`, `@assume(finite)` '
    "and `@variant(name, condition)`"
)


@dataclass
class Decorators:
    numerics: str = "rounding"
    stage: int = 0
    waivers: dict[str, str] = field(default_factory=dict)
    assumptions: set[str] = field(default_factory=set)
    variants: list[tuple[Name, syntax.Expression]] = field(default_factory=list)

    def read(self, nodes: Sequence[syntax.Expression]) -> None:
        for node in nodes:
            match node:
                case Call(_, Name(_, "numerics"), (Name(_, word),), ()):
                    self.numerics = _one_of(terms.NUMERICS, word, "numerics", node.span)
                case Call(_, Name(_, "stage"), (Number(_, n),), ()) if n.isdigit():
                    self.stage = int(n)
                case Call(_, Name(_, "waive"), (Name(_, word), String(_, why)), ()) if why.strip():
                    self.waivers[_one_of(terms.WAIVERS, word, "waiver", node.span)] = why
                case Call(_, Name(_, "waive")):
                    hint = 'write it as in `@waive(shared, "it is cheap to compute twice")`'
                    raise fault("unknown-decorator", "a waiver needs a reason", node.span, hint)
                case Call(_, Name(_, "assume"), (Name(_, word),), ()):
                    self.assumptions.add(_one_of(terms.ASSUMPTIONS, word, "assumption", node.span))
                case Call(_, Name(_, "variant"), (Name() as name, test), ()):
                    self.variants.append((name, test))
                case _:
                    raise fault("unknown-decorator", "this is not a decorator", node.span, _USAGE)


def _one_of(words: Sequence[str], word: str, what: str, span: Span) -> str:
    if word not in words:
        hint = did_you_mean(word, words, f"use {', '.join(words)}")
        raise fault("unknown-decorator", f"no {what} `{word}`", span, hint)
    return word
