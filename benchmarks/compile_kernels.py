"""Build every shipped kernel configuration for each kind of GPU. No GPU is needed.

    python benchmarks/compile_kernels.py [--sample] [--arch sm_90 ...] [--match TEXT] [--jobs N]

Builds go through the real launchers, so they are specialised exactly as a launch would be. The
exit status is 1 if a build fails or exceeds the chip's memory, or if a half-precision attention or
matrix product for an NVIDIA chip spills, lacks tensor-core instructions or lacks async loads.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

sys.path.insert(0, str(Path(__file__).parent.parent))  # for `benchmarks.gpu_parts`

from benchmarks.gpu_parts.chips import CHIPS, run_once
from rewrite.kernels.codes import Quantizer
from rewrite.kernels.gpu import attention, experts, linear, norm, quantized, rotary
from rewrite.kernels.gpu.chip import INTERPRETED, Chip

PLAIN = dict(fill=-math.inf, scale=0.125, causal=False, causal_bias=0.0, safe=False) | dict(
    cap=None, low=None, high=None, floor=None
)
HALF, BRAIN, FLOAT = torch.float16, torch.bfloat16, torch.float32
TENSOR_MEMORY_COLUMNS = 512


class OfflineDriver:
    """Stands in for Triton's driver, which would ask a GPU what it is."""

    def __init__(self, chip: Chip) -> None:
        if chip.is_amd:
            self.target = GPUTarget("hip", chip.arch, 64)
        else:
            self.target = GPUTarget("cuda", int(chip.arch[3:]), 32)

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> GPUTarget:
        return self.target

    def get_current_stream(self, device: object) -> int:
        return 0


@dataclass(frozen=True)
class OfflineChip(Chip):
    """A chip on which a launch only builds the kernel."""

    built: list[Any] = field(default_factory=list)

    @classmethod
    def named(cls, arch: str) -> OfflineChip:
        return cls(arch, CHIPS[arch].processors, CHIPS[arch].shared_memory)

    def start(self, kernel: Any, grid: Any, device: Any, args: Any, options: Any) -> None:
        triton.runtime.driver.set_active(OfflineDriver(self))
        self.built.append(kernel.warmup(*args, grid=grid, **options))


@dataclass(frozen=True)
class Call:
    """One call of a launcher, to be built in each configuration that tuning would try."""

    label: str
    launcher: Callable[..., Any]
    args: tuple[torch.Tensor | None, ...]
    options: dict[str, Any]
    tf32: bool = False
    sampled: tuple[str, ...] = ()
    """The chips for which `--sample` builds its default configuration."""

    def configs(self, chip: Chip) -> tuple[Any, ...]:
        return sys.modules[self.launcher.__module__].configs(chip, *self.args, **self.options)


def attention_call(
    dtype: torch.dtype, width: int, form: str, queries: int = 1000, v_width: int = 0, **more: Any
) -> Call:
    empty = partial(torch.empty, dtype=dtype)
    q, k = empty(2, 8, queries, width), empty(2, 2, 1000, width)
    row, tile = empty(2, 1, 1, 1000), empty(2, 1, queries, 1000)
    lowest = torch.finfo(dtype).min
    everything = dict(causal=True, causal_bias=lowest, cap=30.0, low=-9.0, high=9.0, floor=lowest)
    bias, keep, options = {
        "plain": (None, None, {}),
        "causal": (None, None, dict(causal=True)),
        "padding": (row, None, {}),
        "causal+padding": (row, None, dict(causal_bias=lowest)),
        "causal+floor": (None, None, dict(causal_bias=lowest, floor=lowest)),
        "bias": (tile, None, {}),
        "float32 bias+keep": (tile.float(), tile.bool(), {}),
        "keep": (None, tile.bool(), {}),
        "standard keep": (None, tile.bool(), dict(standard=True, token_major=True)),
        "everything": (tile, tile.bool(), everything),
        "sink": (row, None, dict(causal=True)),
        "factors": (row, None, dict(causal=True)),
    }[form]
    sink = empty(1, 8, 1, 1)
    extras = {"sink": (None, None, sink), "factors": (tile.bool(), row, sink)}.get(form, ())
    args = (q, k, empty(2, 2, 1000, v_width or width), bias, keep, *extras)
    label = f"d{width}{f'/{v_width}' * bool(v_width)} {form}{' decoding' * (queries == 1)}"
    return Call(label, attention.attention, args, PLAIN | options, **more)


def linear_call(dtype: torch.dtype, rows: int, form: str, **more: Any) -> Call:
    empty = partial(torch.empty, dtype=dtype)
    gated, n, k = "gated" in form, 1024, 1040 if "ragged" in form else 1024
    weight = empty(k, n * (1 + gated)).T if "transposed" in form else empty(n * (1 + gated), k)
    extras = (empty(rows, n) if word in form else None for word in ("factor", "residual"))
    args = (empty(rows, k), weight, empty(n * (1 + gated)), *extras)
    options = dict(activation=form.split()[0], gated=gated)
    return Call(f"m{rows} {form}", linear.linear, args, options, **more)


def quantized_call(
    dtype: torch.dtype, rows: int, codes: str, group: int, form: str = "none", **more: Any
) -> Call:
    """`codes` names a dtype, or is `uint` and the bits of each. `form` starts with `quantize`."""
    (scheme, *words), is_packed = form.split(), codes.startswith("uint")
    k, n = 1001 if "ragged" in words else 1024, 1024 * (1 + ("gated" in words))
    bits, stored = (int(codes[4:]), torch.uint8) if is_packed else (8, getattr(torch, codes))
    x, weight = torch.empty(rows, k, dtype=dtype), torch.empty(n, -(-k * bits // 8), dtype=stored)
    scales = torch.empty(n, -(-k // group), dtype=FLOAT if words else dtype)
    given = (x[:, :1].float(), x[:, :1].char()) if scheme in ("given", "codes") else ()
    residual = torch.empty(rows, 1024, dtype=dtype)
    args = (x, weight, scales, scales.char() if is_packed else None, None, None, residual, *given)
    options = dict(activation="silu", gated="gated" in words, bits=bits, group=group)
    if scheme != "none":
        how = "whole" not in words, "divide" in words, 1e-7
        options["rounding"] = Quantizer(scheme, -128, 127, *how)
    label = f"m{rows} {codes}/{group} {form}"
    return Call(label, quantized.quantized_linear, args, options, **more)


def experts_call(dtype: torch.dtype, tokens: int, form: str, **more: Any) -> Call:
    empty, bits = partial(torch.empty, dtype=dtype), 4 if "uint4" in form else 0
    stacks, tables = [], list[Any]()
    for rows, depth in ((1024, 1024), (1024, 512)):
        weight = empty(8, depth, rows).mT if "transposed" in form else empty(8, rows, depth)
        stacks.append(weight[..., ::2].byte() if bits else weight)
        tables += [empty(8, rows, depth // 32) if bits else None] * 2
    routing = torch.empty(tokens, 2, dtype=torch.int64), empty(tokens, 2)
    args = empty(tokens, 1024), *stacks, *routing, empty(8, 1024), None, *tables
    options = dict(activation="silu", gated=True, interleaved=False, limit=None, offset=0.0)
    options |= dict(interleaved=True, limit=7.0, offset=1.0) if "clamped" in form else {}
    return Call(f"m{tokens} {form}", experts.experts, args, options, **more)


def calls() -> Iterator[Call]:
    """Each tier of head width and each class of shape, from the lightest form to the heaviest."""
    yield attention_call(HALF, 64, "plain", sampled=("sm_90", "gfx90a"))
    yield attention_call(BRAIN, 128, "causal", sampled=("sm_100",))
    for form in ("sink", "factors"):
        yield attention_call(HALF, 64, form)
        yield attention_call(BRAIN, 128, form, queries=1)
    for width, first, second in ((64, HALF, BRAIN), (128, BRAIN, HALF), (256, HALF, BRAIN)):
        if width != 64:
            yield attention_call(second, width, "plain")
        if width != 128:
            yield attention_call(second, width, "causal")
        yield attention_call(first, width, "causal+padding")
        yield attention_call(second, width, "padding")
        yield attention_call(second, width, "causal+floor")
        yield attention_call(second, width, "bias")
        yield attention_call(first, width, "float32 bias+keep")
        yield attention_call(first, width, "everything", sampled=("sm_90",) * (width == 64))
        yield attention_call(first, width, "plain", queries=1, sampled=("sm_80",) * (width == 128))
        yield attention_call(second, width, "everything", queries=1)
        yield attention_call(FLOAT, width, "causal+padding", tf32=width == 128)
        yield attention_call(FLOAT, width, "plain")
        yield attention_call(FLOAT, width, "bias", queries=1, tf32=width == 64)
    yield attention_call(BRAIN, 128, "standard keep")
    yield attention_call(HALF, 16, "causal")
    yield attention_call(BRAIN, 80, "causal")
    yield attention_call(HALF, 96, "keep", v_width=64)

    yield linear_call(HALF, 1000, "gelu", sampled=("sm_80", "sm_90", "gfx942"))
    yield linear_call(BRAIN, 1000, "none residual transposed")
    yield linear_call(BRAIN, 1000, "silu gated factor residual ragged")
    yield linear_call(HALF, 8, "relu", sampled=("sm_100",))
    yield linear_call(BRAIN, 8, "gelu_tanh gated factor residual transposed ragged")
    yield linear_call(HALF, 1000, "hardswish")
    yield linear_call(BRAIN, 8, "tanh")
    yield linear_call(FLOAT, 1000, "gelu residual")
    yield linear_call(FLOAT, 1000, "silu gated transposed", tf32=True)
    yield linear_call(FLOAT, 8, "none")
    yield quantized_call(HALF, 1000, "int8", 1024, sampled=("sm_80",))
    yield quantized_call(BRAIN, 8, "uint4", 32, sampled=("sm_90",))
    yield quantized_call(HALF, 1000, "uint1", 48, "none gated ragged")
    yield quantized_call(BRAIN, 1000, "float8_e4m3fn", 128, "codes", sampled=("sm_80",))
    yield quantized_call(HALF, 8, "float8_e5m2", 1024, "none gated")
    yield quantized_call(HALF, 1000, "int8", 1024, "symmetric", sampled=("sm_100", "gfx942"))
    yield quantized_call(BRAIN, 1000, "uint8", 1024, "asymmetric gated", sampled=("sm_90",))
    yield quantized_call(FLOAT, 8, "uint2", 1024, "given divide ragged")
    yield quantized_call(HALF, 8, "int8", 1024, "asymmetric whole")
    yield experts_call(BRAIN, 1000, "plain", sampled=("sm_90",))
    yield experts_call(HALF, 1, "transposed clamped")
    yield experts_call(BRAIN, 1000, "uint4")
    yield experts_call(FLOAT, 1000, "transposed")

    for dtype, width in ((HALF, 384), (BRAIN, 2048), (FLOAT, 4096), (BRAIN, 8192), (HALF, 20000)):
        x, w = torch.empty(100, width, dtype=dtype), torch.empty(width, dtype=dtype)
        sampled = ("sm_90",) * (width == 384)
        options = dict(centred=True, eps=1e-5)
        yield Call(f"d{width} layer_norm", norm.norm, (x, x, w, w), options, sampled=sampled)
    options = dict(centred=False, eps=1e-5, offset=1.0)
    yield Call(f"d{width} rms_norm", norm.norm, (x, None, w, None), options)
    for dtype, width, interleaved in ((BRAIN, 128, False), (HALF, 80, True), (FLOAT, 6, False)):
        x, sampled = torch.empty(2, 4, 9, width, dtype=dtype), ("sm_90",) * (width == 128)
        options = dict(interleaved=interleaved)
        yield Call(f"d{width}", rotary.rotary, (x, x, x), options, sampled=sampled)


@dataclass(frozen=True)
class Resources:
    registers: int
    shared: int
    spilled: int
    """Bytes of stack for each thread."""
    multiplies: str
    loads: str


def assembly(built: Any) -> str:
    """An NVIDIA build's use of resources, and its machine code."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(built.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def resources(chip: Chip, built: Any) -> Resources:
    def number(pattern: str, text: str) -> int:
        return int(re.findall(pattern, text)[0])

    def present(names: tuple[str, ...], text: str) -> str:
        return "+".join(name for name in names if re.search(rf"\b{name}", text))

    if chip.is_amd:
        code = built.asm["amdgcn"]
        registers = number(r"\.vgpr_count:\s+(\d+)", code)
        spilled = number(r"\.private_segment_fixed_size:\s+(\d+)", code)
        return Resources(registers, built.metadata.shared, spilled, present(("v_mfma",), code), "")
    code = assembly(built)
    return Resources(
        number(r"REG:(\d+)", code),
        built.metadata.shared,
        number(r"STACK:(\d+)", code),
        present(("HMMA", "HGMMA", "UTCHMMA", "IMMA", "IGMMA", "UTCIMMA"), code),
        present(("LDGSTS", "UTMALDG"), code),
    )


def faults(
    chip: Chip, used: Resources, tensor_memory: int, demanding: bool, is_half: bool = True
) -> list[str]:
    """`demanding` says that the kernel is attention or a matrix product."""
    strict = demanding and is_half and not chip.is_amd
    checks = {
        "exceeds shared memory": used.shared > chip.shared_memory,
        "exceeds tensor memory": tensor_memory > TENSOR_MEMORY_COLUMNS,
        "spills": strict and used.spilled > 0,
        "no tensor cores": demanding and not used.multiplies,
        "no async loads": strict and not used.loads,
    }
    return [fault for fault, found in checks.items() if found]


def takes_codes(built: Any) -> bool:
    """Whether a build of `multiply` decodes its weight, which passes through registers for that."""
    return built.src.signature["scales"] != "constexpr"


def build(job: tuple[str, int, Any]) -> tuple[list[str], bool]:
    """Build one configuration of one call: a line for each kernel, and whether all are sound."""
    arch, index, config = job
    chip, call = OfflineChip.named(arch), CALLS[index]
    start = f"{arch:7}{title(call):72}{config!s:42}"
    torch.backends.cuda.matmul.fp32_precision = "tf32" if call.tf32 else "ieee"
    try:
        run_once(call.launcher, *call.args, **call.options, config=config, chip=chip)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # Triton wraps an error once for each enclosing function
            cause = cause.__cause__
        return [f"{start}FAULT: {type(cause).__name__}: {cause}"], False
    lines, sound = [], True
    for built in chip.built:
        used = resources(chip, built)
        demanding = built.name == "attend" or (built.name == "multiply" and not takes_codes(built))
        tensor_memory = getattr(built.metadata, "tmem_size", 0) or 0
        found = faults(chip, used, tensor_memory, demanding, call.args[0].dtype != FLOAT)
        sound &= not found
        lines.append(
            f"{start}{built.name:15}{used.registers:5}{used.shared:8}{used.spilled:6}  "
            f"{used.multiplies:8}{used.loads:15}{'FAULT: ' * bool(found)}{', '.join(found)}"
        )
    return lines, sound


def title(call: Call) -> str:
    dtype = "tf32" if call.tf32 else str(call.args[0].dtype).removeprefix("torch.")
    return f"{call.launcher.__name__} {dtype} {call.label}"


CALLS = list(calls())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sample", action="store_true", help="a few builds for each chip")
    parser.add_argument("--arch", nargs="+", choices=list(CHIPS), default=list(CHIPS))
    parser.add_argument("--match", default="", help="only the calls whose title holds this text")
    parser.add_argument("--jobs", type=int, default=1, help="builds to run at once")
    args = parser.parse_args()
    if INTERPRETED:
        parser.error("unset TRITON_INTERPRET: an interpreted kernel cannot be built")
    jobs = [
        (arch, index, config)
        for arch in args.arch
        for index, call in enumerate(CALLS)
        if args.match in title(call) and (arch in call.sampled or not args.sample)
        for config in call.configs(CHIPS[arch])[: 1 if args.sample else None]
    ]
    if not jobs:
        parser.error("nothing matches")
    print(f"{'chip':7}{'call':72}{'configuration':42}{'kernel':15} regs  shared spill")
    failed = 0
    with multiprocessing.get_context("spawn").Pool(args.jobs) as pool:
        for lines, sound in pool.imap(build, jobs):
            print("\n".join(line.rstrip() for line in lines), flush=True)
            failed += not sound
    print(f"triton {triton.__version__}: {len(jobs) - failed} sound, {failed} faulty")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
