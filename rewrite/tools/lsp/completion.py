"""The names that can stand at the cursor. The rule there seldom parses, so this reads words."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import NamedTuple

from lsprotocol import types

from rewrite.compiler import terms
from rewrite.compiler.builtins import constants
from rewrite.compiler.builtins.record import BUILTINS, function_names
from rewrite.compiler.builtins.types import DTYPE_FAMILIES, VALUE_TYPES
from rewrite.compiler.elaboration.expressions import NAMESPACES, operator_named
from rewrite.diagnostics import Span
from rewrite.dsl.outline import Item, Word, item_at
from rewrite.dsl.paths import imported_path
from rewrite.ops import schemas
from rewrite.tools.lsp import fixes, hover, symbols
from rewrite.tools.lsp.hover import Description
from rewrite.tools.lsp.project import Document
from rewrite.tools.lsp.text import Edit

MAX_ITEMS = 100
"""ATen has some 1,500 operators. With more than this, the editor asks again after the next key."""

_Kind = types.CompletionItemKind
_DECORATORS = {
    "numerics": terms.NUMERICS,
    "assume": terms.ASSUMPTIONS,
    "waive": terms.WAIVERS,
    "stage": (),
    "variant": (),
}
_LINE_STARTS = {
    "rule": ("given", "match", "maybe", "return", "require", "replace"),
    "pattern": ("given", "case", "maybe", "return"),
}
_DECLARING = ("rule", "pattern", "given", "param")


class _Choice(NamedTuple):
    name: str
    kind: types.CompletionItemKind
    describe: Callable[[], Description | None] = lambda: None
    also: Edit | None = None


def complete(document: Document, cursor: Span) -> types.CompletionList:
    line = cursor.source.lines[cursor.line - 1][: cursor.column - 1]
    typed = re.split(r"\W", line)[-1]
    place = _Place(document, cursor, len(line) - len(typed) + 1)
    choices: dict[str, _Choice] = {}
    for choice in () if typed[:1].isdigit() else place.choices():
        if typed.lower() in choice.name.lower():
            choices.setdefault(choice.name, choice)
    # Within each group the order is that of `choices`, which has the nearest names first.
    best = sorted(choices.values(), key=lambda c: (not c.name.startswith(typed), c.name[0] == "_"))
    span = Span(cursor.source, cursor.line, place.column, cursor.line, cursor.column)
    items = []
    for rank, choice in enumerate(best[:MAX_ITEMS]):
        item = types.CompletionItem(choice.name, kind=choice.kind, sort_text=f"{rank:03}")
        item.text_edit = document.text.edit(Edit(span, choice.name))
        if description := choice.describe():
            item.detail = description.code.partition("\n")[0]
            item.documentation = description.doc or None
        if choice.also:
            item.additional_text_edits = [document.text.edit(choice.also)]
        items.append(item)
    return types.CompletionList(is_incomplete=len(best) > MAX_ITEMS, items=items)


class _Place:
    """Where a name is being typed, from `column` on."""

    def __init__(self, document: Document, cursor: Span, column: int) -> None:
        self.document, self.column = document, column
        self.item = item_at(cursor.source, cursor.line)
        start = cursor.line, column
        self.earlier = [w for w in self.item.words if (w.span.line, w.span.column) < start]
        self.lead = cursor.source.lines[cursor.line - 1][: column - 1]
        last = self.earlier[-1] if self.earlier else None
        self.clause, self.last = (last.clause, last.text) if last else ("", "")
        self.is_prose = bool(last and last.is_prose and _is_inside(last, start))
        self.variables = {
            name: word
            for name, word in self.item.variables(cursor.line).items()
            if (word.span.line, word.span.column) != start and name not in constants.RESERVED
        }

    def choices(self) -> Iterable[_Choice]:
        if self.is_prose or re.fullmatch(r"(rule|pattern|param)\s+", self.lead):
            return ()
        if not self.lead:
            return _words(("rule", "pattern", "from", "param"), _Kind.Keyword)
        if self.lead == "@":
            return _words(_DECORATORS, _Kind.Function)
        if decorator := re.fullmatch(r"@(\w+)\(\s*", self.lead):
            return _words(_DECORATORS.get(decorator[1], ()), _Kind.EnumMember)
        if module := re.fullmatch(r"from\s+((?:\w+\.)*)", self.lead):
            return self._modules(module[1].split(".")[:-1])
        if self.item.keyword == "from":
            return self._imported()
        if self.last == "." and self.lead.endswith("."):
            return self._members()
        if not self.lead.strip() and not self._open_brackets() and self.last != ",":
            starts = _words(_LINE_STARTS.get(self.item.keyword, ()), _Kind.Keyword)
            return itertools.chain(starts, self._values())
        if self._is_at_type():
            return self._types()
        if self.clause in _DECLARING:
            return self._in_declaration()
        return itertools.chain(self._values(), self._arguments(), self._callables())

    def _open_brackets(self) -> list[int]:
        """Their places in `earlier`, the outermost first."""
        found: list[int] = []
        for at, word in enumerate(self.earlier):
            del found[max(0, word.depth - (word.text in (")", "]"))) :]
            found += [at] * (word.text in ("(", "["))
        return found

    def _is_at_type(self) -> bool:
        texts = [word.text for word in self.earlier[-3:]]
        if texts[-1:] in (["->"], ["frozen"]):
            return True
        if self.clause in _DECLARING:
            return self.last == ":" or texts[-2:] == [":", "["]
        return bool(re.fullmatch(r"\s+(maybe\s+)?(?!(match|replace|case)\b)\w+\s*:\s*", self.lead))

    def _types(self) -> Iterator[_Choice]:
        yield from _words([*DTYPE_FAMILIES, *VALUE_TYPES], _Kind.Class)
        yield from _words(["Function"] * (self.clause == "param"), _Kind.Class)
        pairs = itertools.pairwise(self.item.words)
        used = (word.text for word, after in pairs if after.text == "[")
        declared = (name for name in used if name in self.variables and name[0].isupper())
        yield from _words(declared, _Kind.TypeParameter)
        yield from _words(["frozen"], _Kind.Keyword)
        yield from _words(constants.DTYPES, _Kind.Constant)

    def _in_declaration(self) -> Iterable[_Choice]:
        if self.last == "on":
            return _words(constants.DEVICES, _Kind.Constant)
        if self.last == "=":
            return _words(constants.CONSTANTS, _Kind.Constant)
        in_shape = any(self.earlier[at].text == "[" for at in self._open_brackets())
        return self._variables() if in_shape else ()

    def _modules(self, parts: list[str]) -> Iterator[_Choice]:
        folder, names = self.document.folder.joinpath(*parts), ["builtin"] * (not parts)
        with contextlib.suppress(OSError):
            for path in sorted(folder.iterdir()):
                is_own = str(imported_path(folder, [path.stem])) == self.document.source.name
                if (path.suffix == ".rules" and not is_own) or any(path.glob("*.rules")):
                    names.append(path.stem)
        yield from _words(filter(str.isidentifier, names), _Kind.Module)

    def _imported(self) -> Iterable[_Choice]:
        if not any(word.text == "import" for word in self.earlier):
            return _words(["import"], _Kind.Keyword)
        module, names = self.item.imports
        taken = [word.text for word in names[:-1]]
        offered = symbols.offered_patterns(self.document, module)
        return [_pattern(item) for name, item in offered.items() if name not in taken]

    def _members(self) -> Iterator[_Choice]:
        owner = self.earlier[-2].text if len(self.earlier) > 1 else ""
        is_chained = len(self.earlier) > 2 and self.earlier[-3].text == "."
        if owner not in self.variables and not is_chained and _operator_names(owner):
            yield from _operators(owner)
            return
        for key in BUILTINS:
            if key.startswith("."):
                yield _Choice(key[1:], _Kind.Property, partial(hover.of_function, key))
        yield from _words(["mT"], _Kind.Property)
        yield from _words(constants.CAST_METHODS, _Kind.Method)
        yield from _functions()
        if self.clause != "require":
            yield from _operators("")

    def _variables(self) -> Iterator[_Choice]:
        def describe(word: Word) -> Description:
            return Description(hover.declaration(self.item, word.span))

        for name, word in self.variables.items():
            yield _Choice(name, _Kind.Variable, partial(describe, word))

    def _values(self) -> Iterator[_Choice]:
        yield from self._variables()
        for name, item in symbols.defined(self.document.source, "param").items():
            yield _Choice(name, _Kind.Constant, partial(hover.of_item, item))

    def _arguments(self) -> Iterable[_Choice]:
        """The names of the arguments of the call around the cursor."""
        at = (self._open_brackets() or [0])[-1]
        if not at or self.earlier[at].text != "(" or self.last not in ("(", ","):
            return ()
        owner, dot, name = ["", "", *(word.text for word in self.earlier[:at])][-3:]
        pattern = symbols.visible_patterns(self.document).get(name)
        if pattern and self.clause != "replace":
            pairs = itertools.pairwise(w for w in pattern.words if w.clause == "pattern")
            starts = (w for last, w in pairs if w.depth == 1 and last.text in ("(", ",", "out"))
            names = [word.text for word in starts if word.is_name]
        else:
            packet = (dot == "." and operator_named(owner, name)) or operator_named("", name)
            overloads = schemas.overloads(packet) if packet else []
            names = [p.name for op in overloads for p in schemas.parameters(op) if p.name != "self"]
        return _words((f"{name}=" for name in names), _Kind.Field)

    def _callables(self) -> Iterator[_Choice]:
        is_asking = any(self.earlier[at - 1].text == "matches" for at in self._open_brackets())
        is_match = self.clause in ("match", "case") or is_asking
        if is_match:
            yield from map(_pattern, symbols.visible_patterns(self.document).values())
        if self.clause in ("match", "replace") and self.last == ":":
            yield from _words(["return"], _Kind.Keyword)
        yield from _functions()
        yield from _words(["matches"] * (self.clause in ("require", "case")), _Kind.Function)
        yield from _words(constants.CONSTANTS, _Kind.Constant)
        if is_match or self.clause == "replace":
            yield from _words(("fused", "aten"), _Kind.Module)
            yield from _operators("")
        if is_match:
            for item in symbols.offered_patterns(self.document, ["builtin"]).values():
                yield _pattern(item)._replace(also=fixes.importing(self.document.source, item.name))


def _is_inside(word: Word, start: tuple[int, int]) -> bool:
    """Whether a place after the start of a comment or a string is still in it."""
    end = word.span.end_line, word.span.end_column
    is_open = word.text[0] == "#" or len(word.text) < 2 or word.text[-1] != word.text[0]
    return start < end or (start == end and is_open)


def _words(names: Iterable[str], kind: types.CompletionItemKind) -> Iterator[_Choice]:
    return (_Choice(name, kind) for name in names)


def _pattern(item: Item) -> _Choice:
    return _Choice(item.name, _Kind.Interface, partial(hover.of_item, item))


def _functions() -> Iterator[_Choice]:
    for name in function_names():
        yield _Choice(name, _Kind.Function, partial(hover.of_function, name))


@cache  # no library can be loaded after start-up
def _operator_names(space: str) -> list[str]:
    return sorted(schemas.names_in(NAMESPACES.get(space, space)))


def _operators(space: str) -> Iterator[_Choice]:
    def describe(name: str) -> Description | None:
        packet = operator_named(space, name)
        return hover.of_operator(packet) if packet else None

    for name in _operator_names(space):
        yield _Choice(name, _Kind.Function, partial(describe, name))
