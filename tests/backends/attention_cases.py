"""Attention in a program of its own, against float64. Each token has its own row of a table."""

import math
from dataclasses import dataclass

import torch
from oracle import relative_error

from anybit.backends.placement import place
from anybit.ir.graph import Graph
from anybit.ir.step import Capacity, Extras
from anybit.ir.values import Table


@dataclass(frozen=True)
class Case:
    heads: int
    group: int
    head_dim: int
    chunks: tuple  # for each sequence, the tokens before the last step, and those in it
    value_dim: int | None = None
    latent: bool = False
    window: int | None = None
    chunked: bool = False
    softcap: float | None = None
    sinks: bool = False
    span: tuple | None = None  # in the first sequence's last step
    sees_spans: bool = True
    dtype: str = "float16"


CASES = {
    "sinks": Case(1, 4, 128, ((150, 1), (0, 1)), sinks=True),
    "window": Case(2, 3, 18, ((130, 30), (7, 1), (0, 5)), window=70, softcap=2.0, dtype="int8"),
    "wide": Case(1, 1, 272, ((45, 18),), value_dim=40, window=40, span=(48, 60)),
    "latent": Case(1, 2, 272, ((40, 2),), value_dim=264, latent=True, dtype="int8"),
    "chunked": Case(2, 1, 16, ((20, 30),), value_dim=24, window=24, chunked=True, sinks=True),
}
LARGER = {
    "deepseek": Case(1, 32, 576, ((250, 9), (3, 1)), value_dim=512, latent=True),
    "span-across-segments": Case(2, 2, 32, ((200, 100), (0, 3)), span=(210, 290)),
    "span-in-a-causal-layer": Case(1, 2, 32, ((5, 30),), span=(9, 30), sees_spans=False),
}


def expected(case, q, k, v, sinks, span):
    q, k, v = (each.double().unflatten(1, (case.heads, -1)) for each in (q, k, v))
    scores = torch.einsum("qhgd,khd->hgqk", q.unflatten(2, (case.group, -1)), k)
    scores *= case.head_dim**-0.5
    if case.softcap:
        scores = case.softcap * (scores / case.softcap).tanh()
    own, other = torch.arange(len(q))[:, None], torch.arange(len(q))
    visible = other <= own
    if span and case.sees_spans:
        visible[span[0] : span[1], span[0] : span[1]] = True
    if case.window:
        size = case.window
        visible &= own // size == other // size if case.chunked else own - other < size
    weights = scores.masked_fill(~visible, -math.inf).exp()
    totals = weights.sum(-1, keepdim=True)
    if sinks is not None:
        totals += sinks.double().exp().view(case.heads, case.group, 1, 1)
    return torch.einsum("hgqk,khd->qhgd", weights / totals, v).flatten(1)


def check(case, device="cpu"):
    placement, total = place(device), sum(map(sum, case.chunks))
    value_dim = case.value_dim or case.head_dim
    widths = [case.heads * each for each in (case.group * case.head_dim, case.head_dim, value_dim)]
    table = torch.randn(total, sum(widths))
    sinks = torch.randn(case.heads * case.group) + 2 if case.sinks else None
    g = Graph()
    x = g.embed(Table(placement.program.dense_matrix(table, placement.device)))
    (q, k, v), inputs = g.split(x, widths), list(table.split(widths, 1))
    if case.latent:
        v = g.split(x, [widths[0], value_dim, sum(widths[1:]) - value_dim])[1]
        inputs[2] = inputs[1][:, :value_dim]
    settings = case.window, case.softcap, sinks, case.chunked, case.sees_spans
    g.select_outputs(g.attention("own", q, k, v, case.head_dim, case.head_dim**-0.5, *settings))
    assert g.caches[0].is_latent == case.latent
    capacity = Capacity(total, total, 512, 40, window_pages=30)
    program = placement.program(g, capacity, case.dtype, True, placement.device)

    free, free_windows = torch.randperm(40).tolist(), torch.randperm(30).tolist()
    earlier, last, wanted, row = [], [], [], 0
    for first, count in case.chunks:
        ids, span = list(range(row, row + first + count)), None if row else case.span
        pages, windows = (
            [each.pop() for _ in range(-(-len(ids) // 16))] for each in (free, free_windows)
        )
        earlier += [(ids[:first], 0, pages, 0, Extras(windows))] * bool(first)
        passed = max(0, first + 1 - (case.window or 512)) // 16
        extras = Extras([0] * passed + windows[passed:], spans=[span] if span else [])
        last.append((ids[first:], first, pages, count, extras))
        wanted.append(expected(case, *(each[ids] for each in inputs), sinks, span)[first:])
        row += len(ids)
    program.run(earlier)
    for ours, theirs in zip(torch.tensor(program.run(last)), torch.cat(wanted), strict=True):
        assert relative_error(ours, theirs) < (0.02 if case.dtype == "int8" else 0.002)
