"""Draws KL divergence against size or speed as SVG, with no library and no script."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 760, 420, 70, 30, 20, 50
_COLOURS = ("#2563eb", "#dc2626", "#059669", "#b45309", "#7c3aed", "#475569")
_FLOOR = 1e-6


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[tuple[float, float, str]]  # a place along the axis, divergence and a label
    is_joined: bool = False


def divergence_chart(series: Sequence[Series], title: str, axis: str = "file size, MB") -> str:
    points = [point for each in series for point in each.points]
    places = [place for place, _, _ in points]
    margin = (max(places) - min(places)) * 0.08 or max(places) * 0.1
    left, right = min(places) - margin, max(places) + margin
    logs = [math.log10(max(divergence, _FLOOR)) for _, divergence, _ in points]
    low, high = min(logs) - 0.2, max(logs) + 0.2

    def x(place: float) -> float:
        return round(_LEFT + (place - left) / (right - left) * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(divergence: float) -> float:
        share = (high - math.log10(max(divergence, _FLOOR))) / (high - low)
        return round(_TOP + share * (_HEIGHT - _TOP - _BOTTOM), 1)

    base, parts = _HEIGHT - _BOTTOM, []
    for value in _log_ticks(low, high):
        parts.append(f'<path d="M{_LEFT} {y(value)}H{_WIDTH - _RIGHT}" stroke="#e2e8f0"/>')
        parts.append(_text(_LEFT - 8, y(value) + 4, f"{value:g}", "end"))
    for value in _linear_ticks(left, right):
        parts.append(f'<path d="M{x(value)} {_TOP}V{base}" stroke="#e2e8f0"/>')
        parts.append(_text(x(value), base + 18, f"{value:g}", "middle"))
    parts.append(_text((_LEFT + _WIDTH) / 2, _HEIGHT - 10, axis, "middle"))
    parts.append(
        f'<g transform="rotate(-90)">{_text(-base / 2, 16, "KL divergence", "middle")}</g>'
    )
    for index, each in enumerate(series):
        colour, row = _COLOURS[index % len(_COLOURS)], base - 16 - 18 * (len(series) - 1 - index)
        if each.is_joined:
            path = " ".join(
                f"{x(place)},{y(divergence)}" for place, divergence, _ in sorted(each.points)
            )
            parts.append(
                f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>'
            )
        for place, divergence, label in each.points:
            hint = f"<title>{place:.1f}, KL {divergence:.4f}</title>"
            centre = f'cx="{x(place)}" cy="{y(divergence)}"'
            parts.append(f'<circle {centre} r="4" fill="{colour}">{hint}</circle>')
            parts.append(_text(x(place) + 6, y(divergence) - 7, label, "start"))
        parts.append(f'<circle cx="{_LEFT + 16}" cy="{row - 4}" r="4" fill="{colour}"/>')
        parts.append(_text(_LEFT + 26, row, each.name, "start"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'font-family="sans-serif" font-size="12"><title>{escape(title)}</title>'
        f'<rect width="100%" height="100%" fill="#fff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _text(x: float, y: float, words: str, anchor: str) -> str:
    return (
        f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" fill="#334155">{escape(words)}</text>'
        * bool(words)
    )


def _log_ticks(low: float, high: float) -> list[float]:
    steps = (1, 2, 5) if high - low < 4 else (1,)
    ticks = (
        step * 10.0**power for power in range(math.floor(low), math.ceil(high)) for step in steps
    )
    return [each for each in ticks if low <= math.log10(each) <= high]


def _linear_ticks(left: float, right: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10((right - left) / 10))
    step = next(each * power for each in (1, 2, 5, 10) if (right - left) / (each * power) <= 10)
    return [index * step for index in range(math.ceil(left / step), math.floor(right / step) + 1)]
