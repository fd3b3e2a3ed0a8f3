"""Attention for a few queries against a long cache, where reading the cache is all the cost.

Keys lie along the lanes. A task takes one query through one span of keys, and a second kernel
merges the spans. Queries that share a span are neighbours, so it comes from memory once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rewrite.kernels.cpu.attention.scores import MIN_ROOM, Options, Problem, origin
from rewrite.kernels.cpu.jit import threads
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.functions import exp, row_sums
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.jit.memory import LINE, Memory
from rewrite.kernels.cpu.jit.values import Int, Real
from rewrite.kernels.cpu.tile import copy_row

SPAN = 256
_AHEAD = 16  # keys


def _pitch(spec: Options, lanes: int) -> int:
    """A span's record: its share of the result, then its largest score and its total weight."""
    return spec.room + lanes


def write_spans(k: Builder, spec: Options) -> None:
    p, records = Problem(k, spec), k.tensor("records", dtype=torch.float32)
    q, scores, pitch = k.scratch(spec.room), k.scratch(SPAN), _pitch(spec, k.lanes)
    spans = p.keys.ceil_div(SPAN)
    with k.tasks() as task:
        rest, query = divmod(task, p.queries)
        rest, member = divmod(rest, p.k_ratio)
        rest, span = divmod(rest, spans)
        b, group = divmod(rest, p.heads // p.k_ratio)
        h, left = group * p.k_ratio + member, span * SPAN
        count = (p.keys - left).min(SPAN)
        copy_row(k, p.q.row(b, h, query), p.width, q)
        for i, _ in k.along(p.width):
            q.store(i, q.vector(i) * p.q_scale)

        fetched = (member + query).equals(0).choose(k.integer(k.lanes), 0)  # by a span's first task
        values, most = p.v.row(b, h // p.v_ratio, left), k.cell(k.vector(-math.inf))
        with k.loop(0, count, k.lanes) as j:
            keys = [p.k.row(b, group, left + (j + lane).min(count - 1)) for lane in range(k.lanes)]
            key, live = left + j, count - j
            # Values are asked for with their keys, so that both stream from memory at once.
            with k.loop(0, fetched) as lane, k.loop(0, p.width, LINE // p.q.dtype.itemsize) as i:
                p.k.row(b, group, key + lane + _AHEAD).prefetch(i)
                values.prefetch((j + lane) * p.v.strides[2] + i, nearest=False)
            kept = p.keep.row(b, h, query).vector(key, live) > 0.0 if p.keep else None
            bias = p.bias.row(b, h, query).vector(key, live) if p.bias else None
            future = ~(query + 1 - key).lanes_below(k.lanes)
            factors = p.score_factor.row(b, h, query)
            factor = factors.vector(key, live) if p.score_factor else None
            score = p.score(_products(k, q, keys, p.width) * p.scale, kept, future, bias, factor)
            score = live.lanes_below(k.lanes).choose(score, -math.inf)
            scores.store(j, score)
            most.set(most.get().at_least(score))

        highest, sums = most.get().across(Real.at_least), k.cell(k.vector(0.0))
        with k.loop(0, count, k.lanes) as j:
            weights = exp(scores.vector(j) - origin(highest))
            sums.set(sums.get() + weights)
            if p.weight_factor:
                weights *= p.weight_factor.row(b, h, query).vector(left + j, count - j)
            scores.store(j, weights * (1 / SPAN))  # so that no sum of values can overflow
        record = records + (((b * p.heads + h) * p.queries + query) * spans + span) * pitch
        record.store(pitch - 2, highest)
        record.store(pitch - 1, sums.get().across(Real.__add__))
        _mix(k, scores, count, values, p.v.strides[2], p.v_width, record)


def _products(k: Builder, q: Memory, keys: Sequence[Memory], width: Int) -> Real:
    sums = [k.cell(k.vector(0.0)) for _ in keys]
    for i, rest in k.along(width):
        for key, total in zip(keys, sums, strict=True):
            total.set(key.vector(i, rest).fma(q.vector(i), total.get()))
    return row_sums([total.get() for total in sums])


def _mix(
    k: Builder, weights: Memory, count: Int, values: Memory, stride: Int, width: Int, out: Memory
) -> None:
    def mix(first: Int, is_whole: bool) -> None:
        sums = {c: k.cell(k.vector(0.0)) for c in range(0, MIN_ROOM, k.lanes)}
        with k.loop(0, count) as j:
            row = (values + j * stride).at(first)
            for c, total in sums.items():
                with k.when((first + c < width) | is_whole):
                    value = row.vector(c, None if is_whole else width - first - c)
                    total.set(value.fma(weights.scalar(j), total.get()))
        for c, total in sums.items():
            out.store(first + c, total.get())

    whole = width - width % MIN_ROOM
    with k.loop(0, whole, MIN_ROOM) as first:
        mix(first, True)
    with k.when(whole < width):
        mix(whole, False)


def write_merge(k: Builder, spec: Options) -> None:
    p, records = Problem(k, spec), k.tensor("records", dtype=torch.float32)
    out, pitch = k.tensor("out", rank=4), _pitch(spec, k.lanes)
    size, mixed = p.keys.ceil_div(SPAN) * pitch, k.scratch(pitch)
    with k.tasks() as task:
        own = records + task * size
        most, total = k.cell(own.scalar(pitch - 2)), k.cell(own.scalar().like(0.0))
        with k.loop(0, size, pitch) as at:
            most.set(most.get().at_least(own.scalar(at + pitch - 2)))

        def factor(at: Int) -> Real:
            return exp(own.scalar(at + pitch - 2) - origin(most.get()))

        with k.loop(0, size, pitch) as at:
            total.set(factor(at).fma(own.scalar(at + pitch - 1), total.get()))
        with k.loop(0, p.v_width, k.lanes) as i:
            mixed.store(i, k.vector(0.0))
        head, query = divmod(task, p.queries)
        b, h = divmod(head, p.heads)
        sink = p.sink.row(b, h, query).scalar() if p.sink else None
        whole = p.over(total.get(), most.get(), sink) * SPAN
        with k.loop(0, size, pitch) as at:
            share = factor(at) * whole
            with k.loop(0, p.v_width, k.lanes) as i:
                mixed.store(i, own.vector(at + i).fma(share, mixed.vector(i)))
        row = out.row(b, h, query)
        for i, rest in k.along(p.v_width):
            row.store(i, mixed.vector(i), rest)


def launcher(planner: Planner, spec: Options, out: Tensor, **tensors: Any) -> Callable[..., None]:
    """Builds both kernels for the tensors of `Problem`. The function takes its numbers."""
    attend = planner.kernel(write_spans, spec, **tensors)
    # The merge reads no mask, so one build serves them all.
    unmasked = {name: tensors[name] for name in ("q", "k", "v", "sink")}
    merge = planner.kernel(write_merge, Options(spec.room), **unmasked, out=out)

    def launch(**numbers: Any) -> None:
        rows, spans = math.prod(out.shape[:3]), -(-numbers["keys"] // SPAN)
        size = rows * spans * _pitch(spec, planner.target.lanes)
        numbers["records"] = planner.empty((size,), torch.float32)
        team = threads.team(rows * numbers["keys"] * numbers["v_width"] * 8)
        attend(**numbers, tasks=rows * spans, threads=team)
        merge(**numbers, tasks=rows, threads=threads.team(size))

    return launch
