"""Every call here runs a native kernel, with its result and its scratch space against a guard."""

import os
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import settings

import rewrite.replacements  # noqa: F401  (registers the operators)
from rewrite.kernels.cpu.jit import machine, operands, targets, threads
from rewrite.replacements.selection import selector
from tests.kernels.native import emulator, guards

HOST = targets.host()
examples = settings(max_examples=int(os.environ.get("REWRITE_TEST_EXAMPLES", 40)))


def runnable(kind):
    """Just the features of `kind` if this processor has them, and else its tile on this one."""
    if HOST.has(*kind.features.replace("+", "").split(",")):
        return replace(kind, triple=HOST.triple)
    return replace(HOST, name=kind.name, lanes=kind.lanes, vectors=kind.vectors, pairs=kind.pairs)


def having(kind, name, features="", pairs=False):
    return replace(kind, name=name, features=f"{kind.features}{features}", pairs=pairs)


# Where this processor lacks an instruction, its twin runs on the same packing.
DOTS = having(targets.AVX512, "AVX-512-dots", ",+avx512vnni,+avx512bf16", pairs=True)
VNNI = having(targets.AVX2, "AVX-VNNI", ",+avxvnni")
TWINS = having(targets.AVX2, "twins", pairs=True)
KINDS = {str(kind): kind for kind in (*targets.TARGETS, DOTS, VNNI, TWINS, *emulator.TARGETS)}


@pytest.fixture(autouse=True)
def native(monkeypatch):
    def workspace(size):
        owner = guards.empty([size], [1], torch.uint8)
        return threads.Workspace(size, owner.data_ptr(), owner)

    monkeypatch.setenv("REWRITE_KERNELS", "native")
    monkeypatch.setattr(operands, "allocate", lambda layout: guards.empty(*layout[:3]))
    monkeypatch.setattr(operands, "on_huge_pages", guards.guarded)
    monkeypatch.setattr(threads, "workspace", workspace)
    selector.forget()
    yield
    selector.forget()


EMULATED = [pytest.param(kind, marks=pytest.mark.long) for kind in emulator.TARGETS]


@pytest.fixture(params=[*targets.TARGETS, *EMULATED], ids=str)
def target(request, monkeypatch):
    """Each kind of processor. A test may ask for one by its name instead."""
    kind = KINDS[str(request.param)]
    if kind in emulator.TARGETS:
        monkeypatch.setattr(machine, "_linked", partial(emulator.linked, kind))
    monkeypatch.setattr(
        targets, "host", lambda: kind if kind in emulator.TARGETS else runnable(kind)
    )
    return kind


def on_targets(names, *cases, among=targets.TARGETS):
    """Each case on one kind of processor in turn, since a build takes most of a test's time."""
    every = "REWRITE_TEST_EXAMPLES" in os.environ
    kinds = [str(kind) for kind in among]
    rows = [
        (kind, *case)
        for at, case in enumerate(cases)
        for kind in (dict.fromkeys(kinds) if every else [kinds[at % len(kinds)]])
    ]
    for at, case in enumerate(cases):
        rows.append(pytest.param(str(emulator.TARGETS[at % 2]), *case, marks=pytest.mark.long))
    return pytest.mark.parametrize(f"target,{names}", rows, indirect=["target"], ids=str)
