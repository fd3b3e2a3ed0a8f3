"""What a user does in an editor, and must then see. test_lsp.py plays each scene."""

import itertools

import pytest
from lsprotocol import types
from pygls.exceptions import JsonRpcException

from rewrite.patterns.loader import LIBRARY
from tests.tools.lsp.editor import Folder, applied, covered

PARTS = '''\
pattern shifted(x, out by: Scalar):
    """x plus a number."""
    case x + by
    case x with by = 0
'''
MINE = """\
from builtin import scaled
from parts import shifted

param widest: Int = 64

rule no_shift(x: Float[*B, N], by: Scalar, s: Scalar):
    match:
        y = shifted(scaled(x, s), by=by)
        return softmax(y, -1)
    require N <= widest and finite(by)
    replace:
        y = (x) * s
        return y.softmax(-1)
"""
SCENES = []


def scene(function):
    SCENES.append(function)
    return function


def rule(match="abs(abs(x))", replace="abs(x)", params="x: Float[M, N]", name="mine"):
    return f"rule {name}({params}):\n    match: return {match}\n    replace: return {replace}\n"


# Diagnostics


@scene
def findings_follow_the_unsaved_text(editor, folder):
    folder.save("mine.rules", "not this")
    uri = folder.open(rule("sofmax(x, -1)"))
    (found,) = editor.diagnostics(uri)
    assert (found.code, found.severity) == ("unknown-operator", types.DiagnosticSeverity.Error)
    assert found.message == "no operator `sofmax`\ndid you mean `softmax`?"
    assert covered(editor.text(uri), found.range) == "sofmax"
    (found,) = editor.diagnostics(folder.open(rule(params="x, spare")))
    assert (found.code, found.severity) == ("unused-variable", types.DiagnosticSeverity.Warning)
    assert editor.diagnostics(folder.open(rule())) == []
    editor.diagnostics(folder.open("rule"), ["syntax"])
    editor.close(uri)
    assert editor.diagnostics(uri) == []


@scene
def the_checks_that_run_examples_follow_the_others(editor, folder):
    folder.open("pattern doubled(x):\n    case scenes.twice(x)\n", "parts.rules")
    text = "from parts import doubled\nparam set_outside: Int\n"
    uri = folder.open(text + rule("doubled(x)", "sum(x, [1]) * set_outside"))
    (found,) = editor.diagnostics(uri, ["shape-mismatch"])
    assert covered(editor.text(uri), found.range) == "sum(x, [1]) * set_outside"
    (action,) = editor.actions(uri, found)
    assert "    # lint: ignore[shape-mismatch]\n    replace" in editor.after(action.edit)[uri]
    folder.open(f"{rule()}@stage(0)\n{rule(name='again')}# Kept.\n{PARTS}")
    remove, _ = editor.actions(uri, *editor.diagnostics(uri, ["duplicate-rule"]))
    assert editor.after(remove.edit) == {uri: f"{rule()}# Kept.\n{PARTS}"}


@scene
def an_operator_that_ends_its_process_leaves_the_server_running(editor, folder):
    editor.diagnostics(folder.open(rule("scenes.fatal(x)")), [])
    assert "did not finish on mine.rules: their process ended" in editor.message()
    editor.diagnostics(folder.open(rule(replace="sum(x)")), ["shape-mismatch"])


@scene
def a_library_that_a_rule_names_is_not_imported(editor, folder):
    uri = folder.open(rule("mylib.op(x)"))
    editor.diagnostics(uri, ["unknown-operator"])
    assert editor.hover(uri, "mylib.o|p") is None


@scene
def a_function_of_the_callers_need_not_be_given(editor, folder):
    text = "param wanted: Function\n\n" + rule().replace(
        "    replace", "    require wanted(x)\n    replace"
    )
    uri = folder.open(text)
    editor.diagnostics(uri, [])
    assert "param wanted: Function" in str(editor.hover(uri, "require wan|ted"))
    assert len(editor.references(uri, "require wan|ted")) == 2


@scene
def a_half_written_rule_hides_no_other(editor, folder):
    for half in ("rule a(x):\n", "rule a(x:\n", "rule a(x):\n    given b,\n", "pattern \n"):
        uri = folder.open(f"{half}\n@stage(1)\n{rule('rellu(x)')}")
        assert [found.code for found in editor.diagnostics(uri)] == ["syntax", "unknown-operator"]


@scene
def every_request_is_answered_while_a_file_is_typed(editor, folder):
    folder.save("parts.rules", PARTS)
    for end in range(0, len(MINE), 7):
        text = MINE[:end]
        uri = folder.open(text)
        for found in editor.diagnostics(uri):
            assert covered(text, found.range) in text
            for action in editor.actions(uri, found):
                assert editor.after(action.edit)[uri] != text
        for ask in (editor.complete, editor.hover, editor.definition, editor.references):
            ask(uri, f"{text}|")


@scene
def an_open_import_counts_until_it_is_closed(editor, folder):
    uri = folder.open(MINE)
    editor.diagnostics(uri, ["bad-import"])
    folder.save("parts.rules", PARTS)
    event = types.FileEvent((folder.path / "parts.rules").as_uri(), types.FileChangeType.Created)
    editor.tell(
        types.WORKSPACE_DID_CHANGE_WATCHED_FILES, types.DidChangeWatchedFilesParams([event])
    )
    editor.diagnostics(uri, [])
    parts = folder.open(PARTS.replace("x + by", "ad(x, by)"), "parts.rules")
    (found,) = editor.diagnostics(uri, ["unknown-operator"])
    assert covered(MINE, found.range).strip() == "from parts import shifted"
    there = found.related_information[0].location
    assert (there.uri, covered(editor.text(parts), there.range)) == (parts, "ad")
    assert editor.definition(uri, "= shif|ted").uri == parts
    editor.close(parts)
    editor.diagnostics(uri, [])


@scene
def a_buffer_needs_no_file(editor, folder):
    uri = editor.put("untitled:Untitled-1", "from builtin import scaled\n" + rule("scaled(x, 2)"))
    assert editor.diagnostics(uri) == []
    assert editor.definition(uri, "(|x, 2)").uri == uri
    assert editor.after(editor.rename(uri, "(|x, 2)", "y"))[uri].count("(y") == 3


@scene
def positions_hold_in_files_as_people_save_them(editor, folder):
    text = rule(params='s: Str = "é😀", x: Float[N], spare = 1') + "# \u2028 \f\n" + PARTS
    text = text.replace("    replace", '    require s == "😀" or N > 0\n    replace')
    for mark, end in itertools.product(("", "\ufeff"), ("\n", "\r\n", "\r")):
        saved = mark + text.replace("\n", end)
        uri = folder.open(saved)
        (found,) = editor.diagnostics(uri)
        assert covered(saved, found.range) == "spare"
        assert editor.after(editor.rename(uri, "or |N", "K"))[uri] == saved.replace(
            "[N]", "[K]"
        ).replace("or N", "or K")
        assert editor.after(editor.rename(uri, "x + |by", "c"))[uri] == saved.replace("by", "c")
        tidy = mark + rule().replace("\n", end)
        uri = folder.open(tidy.replace(", ", " ,"))
        assert applied(editor.text(uri), editor.format(uri)) == tidy


# Completion, hover and definitions


@scene
def completion_offers_what_can_stand_there(editor, folder):
    folder.save("parts.rules", PARTS)
    head = "from parts import shifted\nparam widest: Int = 1\n"
    head += "rule r(x: T[*Batch, N], weigher):\n    match:\n        wider = -x\n        "
    cases = [
        (head + "return softm|", ["softmax"], []),
        (head + "return relu(w|", ["weigher", "wider", "widest", "where"], []),
        (head + "return x.reshape(*Ba|", ["Batch"], []),
        (head + "return shi|", ["shifted"], []),
        (head + "return shifted(x, |", ["by=", "weigher"], []),
        (head + "return mean(x, [1], kee|", ["keepdim="], []),
        (head + "return fused.|", ["attention", "linear"], ["relu", "weigher"]),
        (head + "return scenes.|", ["twice"], ["linear"]),
        (head + "return x.s|", ["shape", "sigmoid"], ["shifted"]),
        (head + "ret|", ["return"], []),
        (head + "y: Fl|", ["Float"], ["flatten"]),
        (head + "return wider\n    replace: return wi|", ["widest"], ["wider"]),
        (head + "return wider\n    replace: return shi|", [], ["shifted"]),
        (head + "return wider\n    require f|", ["finite", "float32"], ["flatten"]),
        (head + "return x  # w|", [], ["weigher"]),
        (head + 'return gelu(x, approximate="w|', [], ["weigher"]),
        (head + "return x\nrule other(a):\n    match: return w|", ["widest"], ["weigher", "wider"]),
        ("rule r(x: Sc|", ["Scalar"], ["scatter"]),
        ("from |", ["builtin", "parts"], []),
        ("from parts import |", ["shifted"], ["scaled"]),
        ("from builtin import linear, sca|", ["scaled"], ["shifted"]),
        ("@|", ["numerics", "stage"], []),
        ("@numerics(|", ["exact"], ["relu"]),
        ("|", ["rule", "pattern"], ["relu"]),
    ]
    for place, wanted, unwanted in cases:
        found = editor.complete(folder.open(place.replace("|", "")), place)
        labels = {item.label for item in found.items}
        assert labels >= set(wanted) and labels.isdisjoint(unwanted), place


@scene
def completing_a_pattern_of_the_library_imports_it(editor, folder):
    uri = folder.open("# Mine.\n\n" + rule("upca(x, float32)"))
    (item,) = editor.complete(uri, "upca|").items
    assert item.detail.startswith("pattern upcast(") and item.documentation
    done = applied(editor.text(uri), [item.text_edit, *item.additional_text_edits])
    assert done == "# Mine.\n\nfrom builtin import upcast\n\n" + rule("upcast(x, float32)")
    assert editor.complete(uri, "return |upca").is_incomplete


@scene
def hover_shows_schemas_docstrings_and_types(editor, folder):
    folder.save("parts.rules", PARTS)
    other = rule("fused.rms_norm(x)", "x if fits(x, x.shape) else linear(x, x)", name="other")
    for text in (MINE + other, (MINE + other).replace("    match:", "    oops\n    match:")):
        uri = folder.open(text)
        for place, wanted in {
            "return soft|max": "aten::softmax.int(Tensor self, int dim",
            "y.soft|max": "aten::softmax.int(",
            "= shi|fted": "pattern shifted(x, out by: Scalar)\n```\n\nx plus a number.",
            "(sca|led": "pattern scaled(",
            "scaled(|x": "\nx: Float[*B, N]\n",
            "<= wid|est": "param widest: Int = 64",
            "softmax(|y": "y = shifted(",
            "fused.rms|_norm": "over its root mean square",
            "fi|ts": "fits(a tensor, a list) -> a flag",
            "x.sha|pe": "(a tensor).shape -> a list",
            "else lin|ear": "aten::linear(",
        }.items():
            assert wanted in editor.hover(uri, place), place
        assert editor.hover(uri, "req|uire") is None
    assert "N: Int" in editor.hover(folder.open(MINE), "require |N")


@scene
def definitions_are_found_across_imports_and_in_the_library(editor, folder):
    parts = folder.save("parts.rules", b"\xef\xbb\xbf" + PARTS.replace("\n", "\r\n").encode())
    library = (LIBRARY / "fragments.rules").as_uri()

    def found(uri, place):
        location = editor.definition(uri, place)
        return (
            location.uri,
            location.range.start.line,
            covered(editor.text(location.uri), location.range),
        )

    for text in (MINE, MINE.replace("-1)\n    require", "-1\n    require")):
        uri = folder.open(text)
        assert found(uri, "= shi|fted") == found(uri, "import shifted|") == (parts, 0, "shifted")
        assert found(uri, "from par|ts") == (parts, 0, "")
        assert found(uri, "(sca|led")[::2] == (library, "scaled")
        assert found(uri, "require |N") == (uri, 5, "N")
        assert found(uri, "softmax(|y") == (uri, 7, "y")
        assert found(uri, "return |y.") == (uri, 11, "y")
        assert found(uri, "<= wid|est") == (uri, 3, "widest")
        assert editor.definition(uri, "return soft|max") is None
    assert found(folder.open(MINE), "|by=by") == (parts, 0, "by")
    assert [place.uri for place in editor.references(uri, "= shi|fted")] == [parts, uri, uri]


# Rename


@scene
def a_rename_changes_one_name_and_none_that_only_reads_alike(editor, folder):
    folder.save("parts.rules", PARTS)
    uri = folder.open(MINE)
    assert covered(MINE, editor.prepare_rename(uri, "wid|est and")) == "widest"
    for place, new, changes in [
        ("by=|by", "c", {"by: ": "c: ", "=by": "=c", "(by)": "(c)"}),
        ("(|x) * s", "out", {"(x": "(out"}),
        ("softmax(|y", "z", {"y = shifted": "z = shifted", "(y,": "(z,"}),
        ("|N]", "Last", {" N": " Last"}),
        ("<= |widest", "most", {"widest": "most"}),
        ("no_|shift", "unshift", {"no_shift": "unshift"}),
    ]:
        wanted = MINE
        for old, changed in changes.items():
            wanted = wanted.replace(old, changed)
        assert editor.after(editor.rename(uri, place, new)) == {uri: wanted}, place
    text = rule("cat([relu(x) for x in xs]) + x", "cat([x for x in xs]) + x", "xs: [T[_]], x")
    after = editor.after(editor.rename(folder.open(text), "relu(|x", "item"))
    assert after == {uri: text.replace("relu(x) for x", "relu(item) for item")}


@scene
def a_rename_reaches_every_file_that_imports_the_pattern(editor, folder):
    parts = folder.save("parts.rules", PARTS)
    closed = folder.save("closed.rules", MINE.replace("\n", "\r\n"))
    above = Folder(editor, editor.root).save(
        "up.rules", MINE.replace("parts", f"{folder.path.name}.parts")
    )
    folder.save("alike.rules", PARTS)
    folder.save("latin.rules", b"# caf\xe9")
    uri, unsaved = folder.open(MINE), folder.open("\n\n" + MINE, "new.rules")
    users = (uri, unsaved, closed, above)
    after = editor.after(editor.rename(uri, "= shi|fted", "moved"))
    assert after == {u: editor.text(u).replace("shifted", "moved") for u in (parts, *users)}
    after = editor.after(editor.rename(uri, "|by=by", "c"))
    assert after.pop(parts) == PARTS.replace("by", "c")
    assert after == {u: editor.text(u).replace("by=by", "c=by") for u in users}
    folder.open(MINE.replace("by=by)", "by=by"), "new.rules")
    with pytest.raises(JsonRpcException, match=r"`shifted` means at new.rules:8"):
        editor.rename(uri, "= shi|fted", "moved")


@scene
def a_rename_that_would_break_something_is_refused(editor, folder):
    folder.save("parts.rules", PARTS)
    uri = folder.open(MINE)
    for place, new, why in [
        ("(|x) * s", "2x", "cannot be a name"),
        ("(|x) * s", "", "cannot be a name"),
        ("(|x) * s", "größe", "cannot be a name"),
        ("(|x) * s", "return", "expected"),
        ("(|x) * s", "float32", "is a built-in name"),
        ("(|x) * s", "s", "declared twice"),
        ("|N]", "widest", "would change"),
        ("|y = (x)", "s", "would change"),
        ("= shi|fted", "add", "would change what something in parts.rules"),
        ("= shi|fted", "scaled", "already a pattern"),
        ("(sca|led", "times", "built-in library"),
        ("return soft|max", "other", "is not a variable"),
        ("req|uire", "other", "no name here"),
    ]:
        with pytest.raises(JsonRpcException, match=why):
            editor.rename(uri, place, new)
    path = LIBRARY / "fragments.rules"
    with pytest.raises(JsonRpcException, match="built-in library"):
        editor.prepare_rename(editor.put(path.as_uri(), path.read_text("utf-8")), "scaled(|x")
    # An error stops a rename only where it may hide a use of the name.
    text = rule() + rule("nosuch(y) + x", params="x, y", name="broken")
    assert editor.after(editor.rename(folder.open(text), "abs(|x", "z"))[uri].count("(z") == 3
    with pytest.raises(JsonRpcException, match=r"`x` means at mine.rules:5"):
        editor.rename(uri, "broken(|x", "z")


# Quick fixes and formatting


@scene
def each_quick_fix_removes_its_finding(editor, folder):
    def given(line, **parts):
        return rule(**parts).replace("    match", f"    given {line}\n    match")

    steps = "rule r(x):\n    match:\n{}        return abs(-x)\n    replace: return abs(x)\n"
    folded = {"match": "x @ w.mT", "replace": "x @ fold(w.mT)"}
    why = rule().replace(
        "    replace", "    require x.ndim > 1 else {}  # \u201cso\u201d\n    replace"
    )
    deep = rule().replace("    ", " " * 8)
    scaled, gelu = rule("scaled(x, 2)"), rule('gelu(x, approximate="tanh")')
    for before, title, after in [
        (rule("sofmax(x, -1)"), "Change to `softmax`", rule("softmax(x, -1)")),
        (rule("fused.rms_nrom(x)"), "Change to `rms_norm`", rule("fused.rms_norm(x)")),
        (rule("softmax(x, dmi=1)"), "Change to `dim`", rule("softmax(x, dim=1)")),
        (rule().replace("match", "mtach"), "Change to `match`", rule()),
        ("@numerics(exat)\n" + rule(), "Change to `exact`", "@numerics(exact)\n" + rule()),
        (rule(params="x: flaot16[N]"), "Change to `float16`", rule(params="x: float16[N]")),
        (
            rule(params="x: flat[N]"),
            "Add `given flat: DType`",
            given("flat: DType", params="x: flat[N]"),
        ),
        (rule("x + other"), "Add `given other`", given("other", match="x + other")),
        (scaled, "Import `scaled` from `builtin`", "from builtin import scaled\n\n" + scaled),
        (
            "from builtin import upcast, scaled\n" + scaled,
            "Remove `upcast`",
            "from builtin import scaled\n" + scaled,
        ),
        ("from builtin import upcast\n\n" + rule(), "Remove `upcast`", "\n" + rule()),
        ("param n: Int = 1\n# Kept.\n" + rule(), "Remove `n`", "# Kept.\n" + rule()),
        (rule(params="x, spare: Int = 1"), "Remove `spare`", rule(params="x")),
        (rule(params="\n  x,  # in\n  y,  # spare\n"), "Remove `y`", rule(params="\n  x,  # in\n")),
        (rule(params="\n  y,\n  # in\n  x\n"), "Remove `y`", rule(params="\n  # in\n  x\n")),
        (rule(params="x,  # in\n  y"), "Remove `y`", rule(params="x,  # in\n  ")),
        (given("x", params="y,"), "Remove `y`", given("x", params="")),
        (given("spare"), "Remove `spare`", rule()),
        (steps.format("        y = -x\n"), "Remove `y`", steps.format("")),
        (
            rule(params="x, w: T[N, K]", **folded),
            "Declare `w` frozen",
            rule(params="x, w: frozen T[N, K]", **folded),
        ),
        (gelu.replace('"tanh"', "\u201ctanh\u201d"), "Use plain quotes", gelu),
        (why.format("\u2018isn\u2019t\u2019"), "Use plain quotes", why.format('"isn\u2019t"')),
        (rule().replace("    replace", "\treplace"), "Indent with spaces", rule()),
        (deep.replace(" " * 8, "\t", 1), "Indent with spaces", deep),
        (
            rule(params="x, y"),
            "Silence `unused-variable` on this line",
            "# lint: ignore[unused-variable]\n" + rule(params="x, y"),
        ),
    ]:
        uri = folder.open(before)
        found = editor.diagnostics(uri)[0]
        actions = {action.title: action for action in editor.actions(uri, found)}
        assert editor.after(actions[title].edit) == {uri: after}, title
        assert found.code not in [left.code for left in editor.diagnostics(folder.open(after))]
    uri = folder.open("pattern p(spare = 1, x):\n    case -x\n")
    titles = [action.title for action in editor.actions(uri, editor.diagnostics(uri)[0])]
    assert titles == ["Silence `unused-variable` on this line"]


@scene
def formatting_is_that_of_fmt_and_leaves_broken_text_alone(editor, folder):
    text = "rule  mine( x:Float[M,N] ):  # why\n\tmatch:return nosuch( x )\n\treplace:return abs(x)"
    wanted = rule("nosuch(x)").replace("):\n", "):  # why\n", 1)
    assert applied(text, editor.format(folder.open(text))) == wanted
    assert not editor.format(folder.open(wanted))
    assert editor.format(folder.open(text[:-1])) is None
