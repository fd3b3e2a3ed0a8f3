"""Check a range of random programs, count what they reach, and go on after a failure or a crash."""

import gc
import logging
import multiprocessing
import os
import re
import time
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import torch

from tests.engine import opinfo
from tests.engine.differential import Invalid, PyTorchFails, check
from tests.engine.programs import generate

PATIENCE = 300
"""Seconds that a worker may be silent."""


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    rules: Counter = field(default_factory=Counter)  # and the checks that declined them
    operators: set = field(default_factory=set)
    compiled: set = field(default_factory=set)  # the operators of programs that reached the engine
    failures: list = field(default_factory=list)

    def add(self, other):
        self.counts.update(other.counts)
        self.rules.update(other.rules)
        self.operators |= other.operators
        self.compiled |= other.compiled
        self.failures += other.failures

    def __str__(self):
        counts = self.counts
        return (
            f"{counts['run']} programs run, {counts['reached']} reached the engine, "
            f"{counts['rewritten']} rewritten, {counts['folded']} with a folded constant, "
            f"{len(self.failures)} failed; not counted: {counts['Invalid']} invalid, "
            f"{counts['Unstable']} unstable, {counts['PyTorchFails']} that PyTorch cannot "
            f"compile and that fell back; {len(self.operators)} OpInfo operators, "
            f"{len(self.compiled)} in programs that reached the engine; "
            f"{counts['seconds'] / max(counts['run'], 1):.3f} s of processor time a program"
        )


def trial(seed, accelerated, announce=lambda program: None):
    start, tally, program = time.process_time(), Tally(), None
    with warnings.catch_warnings(action="ignore"):
        try:
            announce(program := generate(seed, accelerated))
            reports = check(program)
        except Invalid as error:
            tally.counts[type(error).__name__] += 1
            if isinstance(error, PyTorchFails):
                print(f"seed {seed} fell back: {error}", flush=True)
        except Exception:
            tally.counts["run"] += 1
            tally.failures.append(_failure(seed, program, traceback.format_exc(-6, chain=False)))
        else:
            used = {program.samples[int(n)][0] for n in re.findall(r"\bop(\d)_?\(", program.text)}
            tally.operators, tally.compiled = used, used if reports else set()
            tally.counts.update(run=1, reached=bool(reports))
            tally.counts["rewritten"] += any(report.applied for report in reports)
            tally.counts["folded"] += any(report.folded for report in reports)
            tally.rules.update({rule for report in reports for rule in report.counts})
            tally.rules.update({refusal.check for r in reports for refusal in r.declined})
    tally.counts["seconds"] += time.process_time() - start
    return tally


def _failure(seed, program, reason):
    return f'"seed_{seed}": {program},\n{reason}'


def search(first, count, accelerated):
    """From seed `first` on, until `count` valid programs have run, each in a worker process."""
    total, seed, context = Tally(), first, multiprocessing.get_context("spawn")
    while total.counts["run"] < count:
        results, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(seed, accelerated, sender), daemon=True)
        # Every program has the same symbols, so SymPy can reuse most of what it has worked out.
        with mock.patch.dict(os.environ, SYMPY_CACHE_SIZE="50000", OMP_NUM_THREADS="1"):
            worker.start()
        sender.close()
        has_started = False
        for tally in _received(results, seed):
            has_started, seed = True, seed + 1
            total.add(tally)
            for failure in tally.failures:
                print(failure, flush=True)
            if seed % 250 == 0:
                print(f"before seed {seed}: {total}", flush=True)
            if total.counts["run"] == count:
                break
        worker.kill()
        worker.join()
        assert has_started, "the worker does not start"
    print(f"seeds {first} to {seed - 1}: {total}", flush=True)
    return total


def _received(results, seed):
    """The worker's tallies, the last of which stands for the program that ended it."""
    message = None
    try:
        while results.poll(PATIENCE):
            if isinstance(message := results.recv(), Tally):
                yield message
                seed += 1
    except EOFError:
        pass
    if isinstance(message, str) and message:
        yield Tally(Counter(run=1), failures=[_failure(seed, message, "crashed or hung")])
    elif message is not None:  # while it was written, and so in eager mode
        yield Tally(Counter(Invalid=1))


def _work(seed, accelerated, sender):
    # Dynamo flushes the processor's caches to time each graph's guards, for its log.
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
    logging.disable(logging.CRITICAL)
    opinfo.database()
    sender.send("")
    for number in range(seed, 1 << 62):
        sender.send(trial(number, accelerated, lambda program: sender.send(str(program))))
        if number == seed:
            gc.freeze()  # or each full collection would walk all of PyTorch
