"""Checks that need a process of their own: Triton interprets or compiles, never both."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.kernels.processes import python

pytest.importorskip("triton")

HERE = Path(__file__).parent
PYTEST = ("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")

interpreted = pytest.mark.parametrize(
    "path", sorted(HERE.glob("interpreted/*_checks.py")), ids=lambda p: p.stem
)


@interpreted
def test_interpreted(path):
    python(*PYTEST, "-m", "not long", path, TRITON_INTERPRET="1")


@pytest.mark.long
@interpreted
def test_interpreted_on_every_case_and_more_inputs(path):
    examples = os.environ.get("REWRITE_TEST_EXAMPLES", "50")
    python(*PYTEST, path, TRITON_INTERPRET="1", REWRITE_TEST_EXAMPLES=examples)


def test_compiled():
    python(*PYTEST, HERE / "compiled_checks.py")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_against_a_stub_driver():
    python(*PYTEST, HERE / "stub_checks.py")


@pytest.mark.long
def test_a_sample_builds_for_every_chip():
    output = python("benchmarks/compile_kernels.py", "--sample")
    lines = output.splitlines()

    def built(*words):
        return any(all(word in line for word in words) for line in lines)

    assert built("sm_80", "attend", "HMMA", "LDGSTS")
    assert built("sm_90", "attend", "HGMMA", "UTMALDG")
    assert built("sm_90  linear", "multiply", "HGMMA", "UTMALDG")
    assert built("sm_80", "quantized_linear", "multiply", "HMMA")
    assert built("sm_90", "quantized_linear", "multiply", "MMA")
    assert built("sm_100", "attend", "UTCHMMA", "UTMALDG")
    assert built("gfx90a", "v_mfma") and built("gfx942", "v_mfma")


@pytest.mark.long
def test_the_gpu_command_has_a_dry_run(tmp_path):
    # One row of each kind. Shrunk, the others are the same.
    words = ["16 batch 32", "decoding", "mask=", "linear float32", "add_", "rotary", "tests"]
    options = "--dry-run", "--match", *words, "--out", tmp_path / "gpu.json"
    output = python("benchmarks/gpu.py", *options)
    report = json.loads((tmp_path / "gpu.json").read_text())
    rows = report["rows"]
    assert report["dry_run"] and rows.pop("tests") == {"passed": True}
    kinds = {"model", "attention", "linear", "add_rms_norm", "add_layer_norm", "rotary"}
    assert {name.split()[0] for name in rows} == kinds
    for name, row in rows.items():
        assert name in output
        assert row["milliseconds"]["ours"] > 0 and row["difference"] < 0.02
        assert set(row["unavailable"]) <= {"cudnn", "efficient"}
        if name.startswith("model"):
            assert set(row["speedups"]) == {"eager", "sdpa", "inductor"}
            ran = {line.split(" (")[0] for line in row["kernels"]}
            assert {"attention: triton", "linear: triton"} <= ran


def test_a_skipped_row_fails_the_gpu_command(tmp_path):
    out = tmp_path / "gpu.json"
    with pytest.raises(AssertionError, match="failed: rotary"):
        python("benchmarks/gpu.py", "--dry-run", "--match", "rotary", "--seconds", 0, "--out", out)
    assert "skipped" in out.read_text()
