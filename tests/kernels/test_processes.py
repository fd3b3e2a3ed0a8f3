"""Checks that need a process of their own: Triton interprets or compiles, never both."""

import json
from pathlib import Path

import pytest

from tests.kernels.processes import python

pytest.importorskip("triton")

HERE = Path(__file__).parent
PYTEST = ("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")


@pytest.mark.parametrize("path", sorted(HERE.glob("interpreted/*_checks.py")), ids=lambda p: p.stem)
def test_interpreted(path):
    python(*PYTEST, path, TRITON_INTERPRET="1")


def test_compiled():
    python(*PYTEST, HERE / "compiled_checks.py")


def test_a_sample_builds_for_every_chip():
    output = python("benchmarks/compile_kernels.py", "--sample")
    lines = output.splitlines()

    def built(*words):
        return any(all(word in line for word in words) for line in lines)

    assert built("sm_80", "attend", "HMMA", "LDGSTS")
    assert built("sm_90", "attend", "HGMMA", "UTMALDG")
    assert built("sm_90", "multiply", "HGMMA", "UTMALDG")
    assert built("sm_100", "attend", "UTCHMMA", "UTMALDG")
    assert built("gfx90a", "v_mfma") and built("gfx942", "v_mfma")


def test_the_gpu_command_has_a_dry_run(tmp_path):
    output = python("benchmarks/gpu.py", "--dry-run", "--out", tmp_path / "gpu.json")
    report = json.loads((tmp_path / "gpu.json").read_text())
    assert report["dry_run"] and report["tests"] == "passed"
    assert {row["suite"] for row in report["rows"]} == {"attention", "linear", "encoder"}
    for row in report["rows"]:
        assert row["name"] in output
        assert row["milliseconds"]["ours"] > 0 and row["difference"] < 0.02
        assert set(row["unavailable"]) <= {"cudnn"}
    (encoder,) = (row for row in report["rows"] if row["suite"] == "encoder")
    assert set(encoder["speedups"]) == {"eager", "inductor"}
    ran = {line.split(" (")[0] for line in encoder["kernels"]}
    assert {"attention: triton", "linear: triton"} <= ran
