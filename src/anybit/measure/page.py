"""An analysis as one HTML page that needs no other file, no script and no network."""

import math
from importlib import resources

from jinja2 import Environment, StrictUndefined

from anybit.measure.analysis import HISTOGRAM_REACH, Analysis, LayerAnalysis
from anybit.measure.chart import Series, divergence_chart

_WORST_SHOWN = 10


def render_page(analysis: Analysis) -> str:
    own = analysis.point
    curve = [
        (each.file_bytes / 1e6, each.kl_divergence, f"{each.bits_per_weight:.1f} bits")
        for each in analysis.curve
    ]
    series = [
        Series("mixed formats, effort fast", curve, is_joined=True),
        Series(
            f"this model, effort {analysis.effort}", [(own.file_bytes / 1e6, own.kl_divergence, "")]
        ),
    ]
    layers = analysis.layers
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    template = resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    return environment.from_string(template).render(
        analysis=analysis,
        chart=divergence_chart(series, "KL divergence against size"),
        worst=sorted(enumerate(layers), key=lambda item: -(item[1].kl_divergence or 0))[
            :_WORST_SHOWN
        ],
        total=sum(each.kl_divergence or 0 for each in layers) or 1,
        top_error=max((each.error for each in layers), default=0) or 1,
        top_sensitivity=max((each.sensitivity or 0 for each in layers), default=0) or 1,
        top_divergence=max((each.kl_divergence or 0 for each in layers), default=0) or 1,
        reach=HISTOGRAM_REACH,
        histogram_path=_histogram_path,
        tables_path=_tables_path,
    )


def _histogram_path(layer: LayerAnalysis) -> str:
    """In a box of 100 by 36. Heights are square roots, so that the tails show."""
    width, top = 100 / len(layer.histogram), max(layer.histogram) or 1
    steps = (f"V{36 - 35 * math.sqrt(count / top):.1f}h{width:g}" for count in layer.histogram)
    return f"M0 36{''.join(steps)}V36Z"


def _tables_path(layer: LayerAnalysis) -> str:
    """In a box of 100 by 36: a line of ticks for each table."""
    height = 36 / len(layer.tables)
    return "".join(
        f"M{50 + 49 * entry:.1f} {row * height:g}v{height:g}"
        for row, table in enumerate(layer.tables)
        for entry in table
    )
