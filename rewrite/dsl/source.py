"""Rule files as people save them, turned into clean text."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from rewrite.diagnostics import RuleError, Source, Span, fault

MAX_CHARACTERS = 2_000_000

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def from_text(text: str, name: str) -> Source:
    if len(text) > MAX_CHARACTERS:
        raise _too_large(name)
    return Source(name, text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))


def from_file(path: Path) -> Source:
    """Read a rule file. A file that cannot be opened is an `OSError`."""
    most = 4 * MAX_CHARACTERS + 4
    with path.open("rb") as file:
        data = file.read(most + 1)
    if len(data) > most:
        raise _too_large(str(path))
    encoding = encoding_of(data)
    try:
        return from_text(data.decode(encoding), str(path))
    except UnicodeDecodeError as error:
        source = from_text(data.decode(encoding, "replace"), str(path))
        before = from_text(data[: error.start].decode(encoding, "replace"), "").lines
        line, column = len(before), len(before[-1]) + 1
        span = Span(source, line, column, line, column + 1)
        message = f"the file is not valid {encoding.upper()}"
        raise fault("encoding", message, span, "save it as UTF-8") from None


def encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Rule text starts with an ASCII character, so a zero beside it means UTF-16 with no mark.
    if len(data) >= 2 and (data[0] == 0) != (data[1] == 0):
        return "utf-16-le" if data[0] else "utf-16-be"
    return "utf-8"


def encoded_like(text: str, data: bytes) -> bytes:
    """`text` with the encoding, byte-order mark and line ends of an earlier version of its file."""
    encoding = encoding_of(data)
    old = data.decode(encoding)
    if encoding in ("utf-16", "utf-32"):
        encoding += "-le" if data.startswith(codecs.BOM_UTF16_LE) else "-be"
        old = "\ufeff" + old
    end = re.search(r"\r\n?|\n", old)
    mark = "\ufeff" if old.startswith("\ufeff") else ""
    return (mark + text.replace("\n", end[0] if end else "\n")).encode(encoding)


def _too_large(name: str) -> RuleError:
    message = f"rule text is limited to {MAX_CHARACTERS:,} characters"
    return fault("too-large", message, Span(Source(name, ""), 1, 1, 1, 1), "split the file")
