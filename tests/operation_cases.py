"""Checks of the graph's stateless operations against float64, for any program."""

import math
from dataclasses import replace
from typing import get_args

import torch
from torch.nn import functional

from anybit.ir.formula import Binary, Constant, Input, Position, Reduce, Unary, softmax
from anybit.ir.graph import Graph
from anybit.ir.ops import Expert
from anybit.ir.step import Capacity
from anybit.ir.values import Table

FIRST = 37  # the position of the first row
_EXACT = {
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "softplus": lambda x: torch.logaddexp(x, torch.zeros_like(x)),
    "silu": functional.silu,
    "gelu": functional.gelu,
    "min": torch.minimum,
    "max": torch.maximum,
}


class Bench:
    """A graph whose inputs are views of an embedding, with a row for each token."""

    def __init__(self, placement, *inputs, exact=True):
        self.exact = exact
        self.placement, self.g, self.count = placement, Graph(), len(inputs[0])
        whole = self.g.embed(Table(self.dense(torch.cat(inputs, 1))))
        self.inputs = self.g.split(whole, [each.shape[1] for each in inputs])

    def dense(self, weight, bias=None):
        device = self.placement.device
        matrix = self.placement.program.dense_matrix(weight, device)
        return matrix if bias is None else replace(matrix, bias=bias.to(device))

    def capture(self, *outputs):
        self.g.select_outputs(self.g.concat(*outputs))
        capacity = Capacity(self.count, self.count, FIRST + self.count, 1)
        self.program = self.placement.program(
            self.g, capacity, "float16", self.exact, self.placement.device
        )
        return self.rows(0, self.count).split([each.width for each in outputs], 1)

    def rows(self, start, end):
        chunk = list(range(start, end)), FIRST + start, [0] * (FIRST + end), end - start
        return torch.tensor(self.program.run([chunk]))


def close(found, expected, rtol=2e-5, atol=2e-5, name=""):
    torch.testing.assert_close(
        found, expected.float(), rtol=rtol, atol=atol, equal_nan=True, msg=lambda m: f"{name} {m}"
    )


def functions(placement):
    a, b = torch.randn(2, 2, 53) * torch.logspace(-4, 1.5, 53)
    a[0, :6], b[0, 1:3] = torch.tensor([0, -math.inf, 3, math.nan, 80, -80]), 3
    bench, x, y = Bench(placement, a, b), Input(0), Input(1)
    finite = x.apply("max", -200)
    cases = {name: (x if name == "exp" else finite).apply(name) for name in get_args(Unary)}
    cases |= {name: x.apply(name, y) for name in get_args(Binary)}
    cases["where"] = x.apply("gt", y).apply("where", y, x)
    found = bench.capture(*(bench.g.elementwise(each, *bench.inputs) for each in cases.values()))
    a, b = a.double(), b.double()
    for name, ours in zip(cases, found, strict=True):
        operands = [a, b] if name in get_args(Binary) else [a if name == "exp" else a.clamp(-200)]
        if name == "where":
            operands = [a > b, b, a]
        expected = (_EXACT.get(name) or getattr(torch, name))(*operands)
        # Gates and decays are small, and need their relative precision.
        close(ours, expected, atol=1e-6 if name.startswith("gelu") else 1e-20, name=name)
    return bench


def gathers_and_reductions(placement):
    x, gate, weight = torch.randn(2, 1080), torch.randn(2, 30), torch.randn(1080)
    bench, columns = Bench(placement, x, gate), torch.arange(1080)
    orders = [columns ^ 1, columns.flip(0)[::3], torch.randint(1080, (700,)), columns[400:]]
    a, b = Input(0), Input(1, columns // 36)
    inverse = (Reduce("sum", a * a, 36) / 36 + 1e-6).apply("rsqrt")
    scale = ((Position() / 2).apply("floor") + 1).apply("log") * 0.1 + 1
    formulas = [
        a * inverse * Constant(weight) * b.apply("silu"),
        softmax(a, 1080) * scale,
        Reduce("max", a, 8) - Reduce("sum", a, 135),
        *(Input(0, each) for each in orders),
    ]
    values = [bench.g.elementwise(each, *bench.inputs) for each in formulas]
    found = bench.capture(*values, bench.g.elementwise(scale, width=3))
    x, scales = x.double(), 1 + 0.1 * torch.tensor([[FIRST // 2], [(FIRST + 1) // 2]]).log1p()
    normed = functional.rms_norm(x.view(2, 30, 36), [36], eps=1e-6)
    largest, sums = x.view(2, -1, 8).amax(2), x.view(2, -1, 135).sum(2)
    expected = [
        (normed * functional.silu(gate)[..., None]).flatten(1) * weight,
        x.softmax(1) * scales,
        largest.repeat_interleave(8, 1) - sums.repeat_interleave(135, 1),
        *(x[:, each] for each in orders),
        scales.expand(2, 3),
    ]
    for ours, exact in zip(found, expected, strict=True):
        close(ours, exact)
    return bench


def top_k(placement):
    keys, scores = torch.randint(5, (2, 36)).float(), torch.randn(2, 36)
    keys[0, :11], keys[0, 3] = -math.inf, math.nan
    bench = Bench(placement, keys, scores)
    g, logits = bench.g, bench.inputs[1]
    grouped, whole = g.top_k(*bench.inputs, 3, 12), g.top_k(*bench.inputs, 36)
    found = bench.capture(*grouped, *whole, *g.route(logits, 4, True), *g.route(logits, 4, False))
    for (choices, picked), k, group in ((found[:2], 3, 12), (found[2:4], 36, 36)):
        runs = keys.nan_to_num(-math.inf, neginf=-math.inf).view(-1, group).tolist()
        places = torch.tensor([sorted(range(group), key=lambda i: -run[i])[:k] for run in runs])
        assert torch.equal(choices, places.view(2, -1).float())
        assert torch.equal(picked, scores.view(-1, group).gather(1, places).view(2, -1))
    best, places = scores.double().topk(4)
    expected = places, best.softmax(1), places, scores.double().softmax(1).gather(1, places)
    for ours, exact in zip(found[4:], expected, strict=True):
        close(ours, exact)
    return bench


def rotations(placement):
    x, frequencies = torch.randn(3, 3 * 20), torch.rand(6)
    bench, cases = Bench(placement, x), [(0, False), (0, True), (8, False), (3, True)]
    angles = bench.g.angles(frequencies, 1.5)
    found = bench.capture(*(bench.g.rope(*bench.inputs, angles, 20, *each) for each in cases))
    phases = (torch.arange(FIRST, FIRST + 3)[:, None, None] * frequencies).double()
    for ours, (first, interleaved) in zip(found, cases, strict=True):
        heads, pairs = x.double().view(3, 3, 20), torch.arange(6)
        real = first + (2 * pairs if interleaved else pairs)
        imaginary = real + (1 if interleaved else 6)
        turned = torch.complex(heads[..., real], heads[..., imaginary]) * 1.5 * (1j * phases).exp()
        heads[..., real], heads[..., imaginary] = turned.real, turned.imag
        close(ours, heads.flatten(1))
    return bench


def head_products(placement):
    x, weights = (
        torch.randn(50, 3 * 10),
        [torch.randn(3, 21, 10), torch.randn(3, 32, 10).bfloat16()],
    )
    bench = Bench(placement, x)
    matrices = [bench.dense(each.flatten(0, 1)) for each in weights]
    found = bench.capture(*(bench.g.head_linears(*bench.inputs, each) for each in matrices))
    for ours, weight in zip(found, weights, strict=True):
        expected = torch.einsum("thc,hrc->thr", x.double().view(50, 3, 10), weight.double())
        close(ours, expected.flatten(1))
    return bench


def experts(placement):
    """gpt-oss's, with biases and a clamped activation, and Nemotron-H's, without a gate."""
    x, logits = torch.randn(2, 12), torch.randn(2, 4)
    weights = [torch.randn(4, 8, 12), torch.randn(4, 8, 12), torch.randn(4, 12, 8) / 8]
    biases = [torch.randn(each.shape[:2]) for each in weights]
    bench = Bench(placement, x, logits)
    g = bench.g
    held = [
        [bench.dense(w[e], b[e]) for w, b in zip(weights, biases, strict=True)] for e in range(4)
    ]
    routed = bench.inputs[0], *g.route(bench.inputs[1], 2, True)
    gate, up = Input(0).apply("min", 3), Input(1).apply("min", 3).apply("max", -3)
    positive = Input(0).apply("relu")
    found = bench.capture(
        g.experts(
            *routed, [Expert(*m) for m in held], (up + 1) * gate * (gate * 1.702).apply("sigmoid")
        ),
        g.experts(*routed, [Expert(None, *m[1:]) for m in held], positive * positive),
        g.experts(*routed, [Expert(None, *m[1:]) for m in held], "gelu"),
    )
    best, chosen = logits.double().topk(2)

    def product(layer, x):
        return (weights[layer].double()[chosen] @ x[..., None])[..., 0] + biases[layer][chosen]

    gate, up = product(0, x.double()[:, None]).clamp(max=3), product(1, x.double()[:, None])
    clamped = (up.clamp(-3, 3) + 1) * gate * (1.702 * gate).sigmoid()
    for ours, inner in zip(found, [clamped, up.relu() ** 2, functional.gelu(up)], strict=True):
        close(ours, (product(2, inner) * best.softmax(1)[..., None]).sum(1))
    return bench


CASES = [functions, gathers_and_reductions, top_k, rotations, head_products, experts]
