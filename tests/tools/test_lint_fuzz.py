"""Whatever the rule text, `lint` gives findings and no traceback.

REWRITE_FUZZ_SECONDS=600 makes this a long search, and REWRITE_FUZZ_SEED moves its start. Each
input that one finds becomes a case in `test_lint_found.py`.
"""

import itertools
import os
import random
import re
import time
import traceback
from pathlib import Path

from rewrite.compiler.builtins.constants import CONSTANTS
from rewrite.compiler.builtins.record import function_names
from rewrite.patterns import loader
from rewrite.tools.lint import output, run
from tests.dsl import fuzz

SECONDS = float(os.environ.get("REWRITE_FUZZ_SECONDS", 0))
FIRST = int(os.environ.get("REWRITE_FUZZ_SEED", 0))
QUICK = 120

PAGES = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
BLOCK = re.compile(r"^```rules.*?\n(.*?)^```$", re.MULTILINE | re.DOTALL)
DOCUMENTED = [text for page in PAGES for text in BLOCK.findall(page.read_text("utf-8"))]
ITEMS = [item for file in loader.library_files()[1:] for item in file.read_text().split("\n\n")]
PATTERNS = {found[1]: item for item in ITEMS if (found := re.search(r"^pattern (\w+)", item, re.M))}
SIGNS = ["+", "-", "*", "/", "//", "%", "**", "@", "<", "<=", "==", "!=", "=", ",", ".", ":"]
NUMBERS = ["0", "1", "2", "7", "-1", "-3", "0.5", "1e999", "100000", "9" * 30]


def with_its_patterns(rule):
    """A built-in rule as a file of its own, so that a typo may also fall in a pattern."""
    texts = [rule]
    for text in texts:
        used = (PATTERNS.get(name) for name in re.findall(r"(?<![\w.])(\w+)\(", text))
        texts += [item for item in dict.fromkeys(used) if item and item not in texts]
    return "\n\n".join(reversed(texts)) + "\n"


LIBRARY = [with_its_patterns(item) for item in ITEMS if re.search(r"^rule ", item, re.M)]


def misspelt(word, rng):
    at = rng.randrange(len(word))
    before, letter, after = word[:at], word[at], word[at + 1 :]
    spellings = (before + after, before + letter * 2 + after, before + letter.swapcase() + after)
    return rng.choice((*spellings, before + after[:1] + letter + after[1:]))


def with_a_typo(text, rng):
    tokens = fuzz.TOKEN.findall(re.sub(r' *""".*?"""\n', "", text))
    at = rng.choice([at for at, token in enumerate(tokens) if token.strip(" \n()[],:")])
    old, names = tokens[at], [token for token in tokens if token.isidentifier()]
    if rng.random() < 0.1:
        at = rng.randrange(len(tokens))
        tokens[at] = rng.choice(("", tokens[at] * 2, rng.choice(tokens)))
    elif not old.isidentifier():
        tokens[at] = rng.choice(NUMBERS + names[-9:] if old[0].isdigit() else SIGNS)
    else:
        is_called = tokens[at + 1 : at + 2] == ["("]
        others = (
            (fuzz.OPERATORS, function_names()) if is_called else ([*CONSTANTS], ["_", *NUMBERS])
        )
        nearby = [token for token in tokens[max(0, at - 40) : at + 40] if token.isidentifier()]
        tokens[at] = rng.choice(rng.choice(([misspelt(old, rng)], names, nearby, *others)))
    return "".join(tokens)


def text_for(seed):
    rng = random.Random(seed)
    if seed % 4 == 3:
        return fuzz.damaged(rng)
    return with_a_typo(rng.choice(LIBRARY if seed % 4 == 2 else DOCUMENTED), rng)


def test_damaged_rules_give_findings_and_no_traceback(tmp_path):
    path, end = tmp_path / "typo.rules", time.monotonic() + SECONDS
    codes, crashes = set(), {}
    for seed in itertools.count(FIRST):
        if seed >= FIRST + QUICK and time.monotonic() > end:
            break
        path.write_text(text := text_for(seed), "utf-8")
        try:
            findings = run.lint([path])
            for style in output.FORMATS.values():
                style(findings, 1)
            codes.update(finding.code for finding in findings)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1][:2]
            crashes.setdefault(place, f"seed {seed}:\n{text}\n{traceback.format_exc(-4)}")
    print(f"seeds {FIRST} to {seed - 1}")
    assert not crashes, "\n\n".join(crashes.values())
    assert len(codes) >= 8
