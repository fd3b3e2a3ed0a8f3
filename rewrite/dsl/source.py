"""Rule files as people save them, turned into clean text."""

from __future__ import annotations

import codecs
import json
import re
from pathlib import Path

from rewrite.diagnostics import RuleError, Source, Span, fault

MAX_CHARACTERS = 2_000_000


def from_text(text: str, name: str) -> Source:
    if len(text) > MAX_CHARACTERS:
        raise too_large(name)
    return Source(name, text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))


def from_file(path: Path) -> Source:
    """Read a rule file. A file that cannot be opened is an `OSError`."""
    most = 4 * MAX_CHARACTERS + 4
    with path.open("rb") as file:
        data = file.read(most + 1)
    if len(data) > most:
        raise too_large(str(path))
    encoding = json.detect_encoding(data)  # like JSON, rule text starts with an ASCII character
    try:
        return from_text(data.decode(encoding), str(path))
    except UnicodeDecodeError as error:
        source = from_text(data.decode(encoding, "replace"), str(path))
        before = from_text(error.object[: error.start].decode(encoding, "replace"), "").lines
        line, column = len(before), len(before[-1]) + 1
        span = Span(source, line, column, line, column + 1)
        message = f"the file is not valid {encoding.removesuffix('-sig').upper()}"
        raise fault("encoding", message, span, "save it as UTF-8") from None


def encoded_like(text: str, data: bytes) -> bytes:
    """`text` with the encoding, byte-order mark and line ends of an earlier version of its file."""
    encoding = json.detect_encoding(data)
    if end := re.search(r"\r\n?|\n", data.decode(encoding)):
        text = text.replace("\n", end[0])
    if encoding in ("utf-16", "utf-32"):  # these would write the machine's own byte order
        order = "le" if data.startswith(codecs.BOM_UTF16_LE) else "be"
        return f"\ufeff{text}".encode(f"{encoding}-{order}")
    return text.encode(encoding)


def too_large(name: str) -> RuleError:
    message = f"rule text is limited to {MAX_CHARACTERS:,} characters"
    return fault("too-large", message, Span(Source(name, ""), 1, 1, 1, 1), "split the file")
