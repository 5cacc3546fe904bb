"""Finds norms and rotary embeddings in a dataflow, however a model spells them.

Each has a kernel of its own. What is not found here still runs, as a formula.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anybit.integrations.tracing.dataflow import Columns, Dataflow, Level


class Norm(NamedTuple):
    x: Columns
    group: int
    epsilon: float
    is_centred: bool
    gains: tuple[Columns, ...] = ()  # each of one group
    bias: Columns | None = None


class Waves(NamedTuple):
    """For each column, factor * cos(position[axis] * frequency), or the sine."""

    is_sine: NDArray[np.bool_]
    frequencies: NDArray[np.float64]
    axes: Columns
    factor: float


class Rope(NamedTuple):
    x: Columns
    angles: Waves  # one for each pair
    head_dim: int
    first: int
    is_interleaved: bool


class Latent(NamedTuple):
    """Attention whose keys and values are one product of a narrow vector."""

    latent: Columns
    shared_key: Columns  # the rotated part, which all heads have
    layer: str
    key_rows: int  # of the product, for each head
    value_rows: int


def find_norm(f: Dataflow, columns: Columns) -> Norm | None:
    if (terms := f.operands(columns, "add")) and not f.level(terms[1]):
        norm = find_norm(f, terms[0])
        if norm and norm.is_centred and norm.bias is None:
            bias = _of_one_group(terms[1], norm.group)
            return None if bias is None else norm._replace(bias=bias)
    if (terms := f.operands(columns, "mul")) and not f.level(terms[1]):
        norm = find_norm(f, terms[0])
        if norm and norm.bias is None and (gain := _of_one_group(terms[1], norm.group)) is not None:
            return norm._replace(gains=(*norm.gains, gain))
    elif terms:
        for x, scale in (terms, terms[::-1]):
            if root := f.operands(scale, "rsqrt"):
                return _plain_norm(f, x, root[0])
    elif (terms := f.operands(columns, "div")) and (root := f.operands(terms[1], "sqrt")):
        return _plain_norm(f, terms[0], root[0])
    return None


def _plain_norm(f: Dataflow, x: Columns, under_root: Columns) -> Norm | None:
    terms = f.operands(under_root, "add")
    if not terms or (epsilon := f.scalar(terms[1])) is None:
        return None
    squares = _averaged(f, terms[0])
    if squares is None or not (sides := f.operands(squares.reshape(-1), "mul")):
        return None
    group = squares.shape[1]
    origins = [_before_centring(f, each, group) for each in (x, *sides)]
    if origins[0] is not None and all(np.array_equal(origins[0], each) for each in origins):  # type: ignore[arg-type]
        return Norm(origins[0], group, epsilon, True)
    return Norm(x, group, epsilon, False) if all((each == x).all() for each in sides) else None


def _averaged(f: Dataflow, columns: Columns) -> Columns | None:
    """[groups, group]"""
    terms = f.operands(columns, "div")
    groups = f.group_of(terms[0], "group_sum") if terms else None
    return groups if groups is not None and f.scalar(terms[1]) == groups.shape[1] else None


def _before_centring(f: Dataflow, columns: Columns, group: int) -> Columns | None:
    terms = f.operands(columns, "sub")
    groups = _averaged(f, terms[1]) if terms else None
    return (
        terms[0]
        if groups is not None and np.array_equal(groups, terms[0].reshape(-1, group))
        else None
    )


def _of_one_group(columns: Columns, group: int) -> Columns | None:
    return columns[:group] if (columns.reshape(-1, group) == columns[:group]).all() else None


def find_waves(f: Dataflow, columns: Columns) -> Waves | None:
    factor = 1.0
    while (terms := f.operands(columns, "mul")) and (scale := f.scalar(terms[1])) is not None:
        columns, factor = terms[0], factor * scale
    angles = f.operands(columns, "cos", "sin")
    if not angles or not (terms := f.operands(angles[0], "mul")):
        return None
    position, frequencies = f.only(terms[0]), f.numbers(terms[1])
    if position is None or position.op != "position" or frequencies is None:
        return None
    return Waves(f.have(columns, "sin"), frequencies, terms[0] - position.start, factor)


def find_rope(f: Dataflow, columns: Columns) -> Rope | None:
    """Each rotated column must be x * cos ± partner * sin. The layout is guessed from the first
    head, and then compared in every column."""
    is_rotated = f.have(columns, "add", "sub")
    sums = columns[is_rotated]
    sides = [_wave_products(f, each) for each in f.operands(sums, "add", "sub")]
    if not sides or sides[0] is None or sides[1] is None:
        return None
    (a, a_sign, a_waves), (b, b_sign, b_waves) = sides[0], sides[1]
    b_sign = np.where(f.have(sums, "sub"), -b_sign, b_sign)
    swap = a_waves.is_sine
    own, partner = np.where(swap, b, a), np.where(swap, a, b)
    sign, angles = np.where(swap, a_sign, b_sign), np.stack([a_waves.frequencies, a_waves.axes], 1)
    if (
        (swap == b_waves.is_sine).any()
        or (np.where(swap, b_sign, a_sign) != 1).any()
        or a_waves.factor != b_waves.factor
        or (np.stack([b_waves.frequencies, b_waves.axes], 1) != angles).any()
    ):
        return None
    distance = int((own == partner[0]).argmax())
    repeats = np.flatnonzero((angles[2:] == angles[0]).all(1))
    size = 2 * distance if distance != 1 else int(repeats[0]) + 2 if len(repeats) else len(own)
    if not size or size % 2 or len(own) % size or len(columns) % (heads := len(own) // size):
        return None
    head_dim, first, places = len(columns) // heads, int(is_rotated.argmax()), np.arange(size)
    pair, is_second = divmod(places, 2) if distance == 1 else divmod(places, distance)[::-1]
    other = np.where(is_second, places - distance, places + distance)
    leading = np.flatnonzero(is_second == 0)
    if not (
        first + size <= head_dim
        and is_rotated.reshape(heads, head_dim)[:, first : first + size].all()
        and (partner.reshape(heads, size) == own.reshape(heads, size)[:, other]).all()
        and (sign.reshape(heads, size) == np.where(is_second, -sign[0], sign[0])).all()
        and (angles.reshape(heads, size, 2) == angles[leading][pair]).all()
    ):
        return None
    x = columns.copy()
    x[is_rotated] = own
    frequencies = a_waves.frequencies[leading] * -sign[0]  # a few models turn the other way
    waves = Waves(swap[leading], frequencies, a_waves.axes[leading], a_waves.factor)
    return Rope(x, waves, head_dim, first, distance == 1 and size > 2)


def _wave_products(f: Dataflow, columns: Columns) -> tuple[Columns, Columns, Waves] | None:
    """Of ±x * wave: x, the sign and the wave."""
    terms = f.operands(columns, "mul")
    if not terms or f.level(terms[1]) != Level.POSITION or not (waves := find_waves(f, terms[1])):
        return None
    x = terms[0]
    if (is_negated := f.have(x, "neg")).any():
        x[is_negated] = f.operands(x[is_negated], "neg")[0]
    return x, np.where(is_negated, -1, 1), waves


def find_latent(f: Dataflow, k: Columns, v: Columns, heads: int, head_dim: int) -> Latent | None:
    node = f.only(v)
    if node is None or node.op != "linear" or node.settings["bias"] or len(k) != heads * head_dim:
        return None
    keys, values = k.reshape(heads, -1), v.reshape(heads, -1)
    own = node.width // heads - values.shape[1]
    if not 0 < own < head_dim or node.settings["transposed"]:
        return None
    shared = keys[0, own:]
    if (
        not node.is_whole(np.hstack([keys[:, :own], values]).reshape(-1))
        or (keys[:, own:] != shared).any()
    ):
        return None
    return Latent(node.operand(0), shared, node.settings["layer"], own, values.shape[1])
