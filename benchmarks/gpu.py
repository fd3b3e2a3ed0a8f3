"""Time the fused operators and whole models on a GPU, beside PyTorch's, and run the GPU tests.

    python benchmarks/gpu.py [--match WORD ...] [--seconds N] [--out gpu.json] [--dry-run | --stub]

Nothing is downloaded, and the project need not be installed. Packages that are missing are taken
from the wheels that `make gpu-wheels` has gathered. The exit status is 1 if a test fails, or if a
row fails, is wrong or is skipped. A missed target is only marked.

`--dry-run` rehearses on a CPU, with tiny sizes and interpreted kernels, so its times mean nothing.
`--stub` needs no GPU either. It measures host time, launches and bytes against a stub driver, and
fails if the rewritten code costs more than the original.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def find_packages() -> None:
    """This checkout goes first on the path. A gathered wheel serves if nothing is installed."""
    sys.path[0] = str(ROOT)
    for wheel in sorted((ROOT / ".wheels").glob("*.whl")):
        if not any(importlib.metadata.distributions(name=wheel.name.split("-")[0])):
            sys.path.append(str(wheel))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("gpu.json"), help="written as rows come")
    parser.add_argument("--match", nargs="+", default=[""], help="rows with one of these words")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no row after this")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--dry-run", action="store_true", help="rehearse on a CPU")
    modes.add_argument("--stub", action="store_true", help="measure the host's share, with no GPU")
    args = parser.parse_args()
    end = time.monotonic() + args.seconds
    report: dict[str, Any] = {}

    def save() -> None:
        args.out.write_text(json.dumps(report, indent=1) + "\n")

    # Triton reads its mode when it is imported, so all imports of torch come after this.
    os.environ["TRITON_INTERPRET"] = str(int(args.dry_run))
    os.environ["REWRITE_KERNELS"] = "triton" if args.dry_run else "auto"
    find_packages()
    try:
        import torch

        import rewrite.api  # noqa: F401
        from benchmarks.gpu_parts import contest
    except ModuleNotFoundError as error:
        parser.error(f"{error}. Install it, or run `make gpu-wheels` where there is a network")
    if args.stub:
        from benchmarks.gpu_parts import host

        failed = host.run(report, save)
    elif args.dry_run or torch.cuda.is_available():
        failed = contest.run(report, save, args.dry_run, args.match, end)
    else:
        parser.error("there is no GPU; --dry-run and --stub need none")
    print(f"failed: {'; '.join(failed)}" if failed else "all passed")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
