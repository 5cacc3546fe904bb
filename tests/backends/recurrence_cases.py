"""A recurrent operation in a program of its own. Each token has its own row of a table."""

from dataclasses import dataclass

import torch
from oracle import relative_error
from torch.nn import functional

from anybit.backends.placement import place
from anybit.ir.graph import Graph
from anybit.ir.step import NO_SLOT, Capacity, Extras
from anybit.ir.values import Table

SLOTS = 6


@dataclass
class Convolution:
    channels: int
    taps: int
    plain: bool = False  # without a bias or SiLU

    def inputs(self, tokens):
        self.weight = torch.randn(self.channels, self.taps)
        self.bias = None if self.plain else torch.randn(self.channels)
        return [torch.randn(tokens, self.channels)]

    def append(self, g, x):
        return g.convolution("own", x, self.weight, self.bias, not self.plain)

    def expected(self, x):
        padded = functional.pad(x.T, (self.taps - 1, 0))
        y = functional.conv1d(padded, self.weight[:, None].double(), groups=self.channels).T
        return y if self.plain else functional.silu(y + self.bias)


@dataclass
class Scan:
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int

    def vectors(self, tokens):
        widths = [self.key_heads * self.key_dim] * 2 + [self.heads * self.value_dim]
        return [torch.randn(tokens, each) for each in widths]

    def log_decays(self):
        """From a head that forgets everything at once to one that forgets almost nothing."""
        return -torch.logspace(2, -3, self.heads)

    def by_head(self, q, k, v):
        keys = torch.arange(self.heads) * self.key_heads // self.heads
        q, k = (each.unflatten(1, (self.key_heads, -1))[:, keys] for each in (q, k))
        return q, k, v.unflatten(1, (self.heads, -1))


class DeltaRule(Scan):
    def inputs(self, tokens):
        log_decay = torch.rand(tokens, self.heads) * self.log_decays()
        return [*self.vectors(tokens), log_decay, 2 * torch.rand(tokens, self.heads)]

    def append(self, g, *inputs):
        return g.delta_rule("own", *inputs, self.key_dim)

    def expected(self, q, k, v, log_decay, beta):
        """The paper's form, in which each token multiplies the state by a matrix."""
        q, k, v = self.by_head(q, k, v)
        q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        state, outputs = q.new_zeros(self.heads, self.key_dim, self.value_dim), []
        for t in range(len(q)):
            written = (beta[t, :, None] * k[t])[..., None]
            kept = torch.eye(self.key_dim) - written * k[t, :, None]
            state = log_decay[t, :, None, None].exp() * kept @ state + written * v[t, :, None]
            outputs.append((q[t, :, None] @ state).flatten())
        return torch.stack(outputs) / self.key_dim**0.5


class Mamba2(Scan):
    def inputs(self, tokens):
        self.a, self.d = self.log_decays(), torch.randn(self.heads)
        return [*self.vectors(tokens), torch.rand(tokens, self.heads)]

    def append(self, g, c, b, x, dt):
        return g.mamba2("own", x, dt, b, c, self.a, self.d, self.key_dim)

    def expected(self, c, b, x, dt):
        """The paper's dual form, as attention with a decaying mask."""
        c, b, x = self.by_head(c, b, x)
        elapsed = (dt * self.a).cumsum(0).T
        mask = (elapsed[:, :, None] - elapsed[:, None]).exp().tril()
        y = torch.einsum(
            "hts,shv->thv", mask * torch.einsum("thk,shk->hts", c, b), dt[..., None] * x
        )
        return (y + self.d[:, None] * x).flatten(1)


CASES = {
    "convolution": Convolution(300, 4),
    "plain-convolution": Convolution(7, 3, plain=True),
    "delta-rule": DeltaRule(2, 1, 19, 40),
    "mamba2": Mamba2(2, 2, 9, 12),
}
LARGER = {
    "one-tap": Convolution(70, 1),
    "qwen": DeltaRule(6, 3, 128, 128),
    "nemotron": Mamba2(6, 2, 128, 80),
}


def program_of(case, inputs, device="cpu"):
    """The operation's inputs are views that start at odd columns."""
    placement, g, tokens = place(device), Graph(), len(inputs[0])
    table = torch.cat([torch.full((tokens, 1), torch.nan), *inputs], 1)
    x = g.embed(Table(placement.program.dense_matrix(table, placement.device)))
    g.select_outputs(case.append(g, *g.split(x, [1, *(each.shape[1] for each in inputs)])[1:]))
    capacity = Capacity(tokens, tokens, tokens, 1, states=SLOTS)
    return placement.program(g, capacity, "float16", True, placement.device)


def chunk(ids, source=NO_SLOT, saves=()):
    return list(ids), 0, [0] * len(ids), len(ids), Extras((), source, saves)


def check(case, device="cpu", length=20):
    """Sequences start, go on in place and branch from snapshots, in mixed steps."""
    inputs = case.inputs(length + 12)
    program, fresh = program_of(case, inputs, device), iter(range(len(inputs[0])))
    held = {NO_SLOT: []}  # the tokens that each slot's state has seen
    for step in [
        [(length, NO_SLOT, [(1, 4), (length - 1, 2), (length, 0)]), (1, NO_SLOT, [(1, 1)])],
        [(1, 0, [(1, 0)]), (2, 1, [(2, 1)]), (3, 2, [(1, 3)])],
        [(1, 0, []), (1, 1, []), (1, 2, []), (1, 3, []), (1, 4, [])],
    ]:
        chunks, wanted = [], []
        for count, source, saves in step:
            ids, before = [next(fresh) for _ in range(count)], held[source]
            held |= {slot: before + ids[:after] for after, slot in saves}
            chunks.append(chunk(ids, source, saves))
            wanted += case.expected(*(each[before + ids].double() for each in inputs))[-count:]
        for ours, theirs in zip(torch.tensor(program.run(chunks)), wanted, strict=True):
            assert relative_error(ours, theirs) < 1e-5
    return program
