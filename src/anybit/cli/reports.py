"""Results as text for people."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from anybit.checkpoint.summary import Summary
from anybit.cli.output import printable
from anybit.conversion.convert import Conversion
from anybit.measure.engine import ModelReport
from anybit.measure.layers import LayerReport

if TYPE_CHECKING:
    from anybit.apps.inspection import Inspection
    from anybit.apps.routes import RoutePlan
    from anybit.finetune.job import Outcome
    from anybit.integrations.exports.export import Exported
    from anybit.measure.accuracy import Scores
    from anybit.measure.analysis import Analysis
    from anybit.measure.diff import Difference
    from anybit.measure.tasks import TaskScores

_TOKENS_SHOWN = 20


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left, and the rest right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    )


def totals(summary: Summary) -> str:
    state = (
        f"format version {summary.format_version}" if summary.format_version else "not quantized"
    )
    return (
        f"{summary.folder}: {summary.weights / 1e6:,.1f}M weights in "
        f"{summary.file_bytes / 1e6:,.1f} MB, "
        f"{summary.bits_per_weight:.2f} bits a weight, {state}"
    )


def export(result: "Exported") -> str:
    rows = [["format", "tensors", "weights", "MB"]]
    rows += [
        [each.format, str(each.tensors), f"{each.weights / 1e6:,.1f}M", f"{each.bytes / 1e6:,.1f}"]
        for each in result.formats
    ]
    return (
        f"{table(rows)}\n\n{result.output}: {result.weights / 1e6:,.1f}M weights in "
        f"{result.file_bytes / 1e6:,.1f} MB, "
        f"{8 * result.file_bytes / result.weights:.2f} bits a weight, as {result.to}"
    )


def route(plan: "RoutePlan") -> str:
    return f"Route: {plan.route or 'none'}. {plan.route_reason}"


def inspection(summary: "Inspection") -> str:
    rows = [["tensor", "shape", "format", "group", "bits", "kB"]]
    for each in summary.tensors:
        rows.append(
            [
                printable(each.name),
                "x".join(map(str, each.shape)),
                each.format + "+offsets" * each.offsets + f"+rank{each.rank}" * bool(each.rank),
                str(each.group_size or "row") if each.quantized else "",
                f"{each.bits_per_weight:.2f}",
                f"{each.bytes / 1e3:,.1f}",
            ]
        )
    checked = "The checksums match." if summary.checksums else "It has no checksums."
    return f"{table(rows)}\n\n{checked}\n{route(summary)}\n{totals(summary)}"


def conversion(result: Conversion) -> str:
    rows = [["from", "to", "tensors", "weights", "codes", "added error"]]
    rows += [
        [
            each.source,
            each.target,
            str(each.tensors),
            f"{each.weights / 1e6:,.1f}M",
            "kept" if each.codes_kept else "not kept",
            f"{100 * each.error:.2g}%" if each.error else "none",
        ]
        for each in result.changes
    ]
    total = f"{result.folder}: {result.file_bytes / 1e6:,.1f} MB, from {result.source}"
    if not result.changes:
        return f"{total}, which held only floats"
    return f"{table(rows)}\n\n{total} to {result.target}"


def training(outcome: "Outcome") -> str:
    rows = [[str(each.step), f"{each.held_out_loss:.4f}"] for each in outcome.checks]
    return (
        f"{table([['step', 'held-out loss'], *rows])}\n\n{outcome.folder}: an adapter of "
        f"{outcome.trained_parameters:,} parameters, from {outcome.sequences:,} sequences, with "
        f"{outcome.held_out_sequences:,} more held out"
    )


def scores(result: "Scores") -> str:
    rows = [
        ["windows", str(result.windows)],
        ["tokens scored", f"{result.tokens:,}"],
        ["perplexity", f"{result.perplexity:.3f}"],
    ]
    if result.kl_divergence is not None:
        rows += [
            ["reference perplexity", f"{result.reference_perplexity:.3f}"],
            ["KL divergence", f"{result.kl_divergence:.4f}"],
            ["top-1 agreement", f"{result.top1_agreement:.1%}"],
        ]
    return table(rows)


def task_scores(result: "TaskScores") -> str:
    rows = [["task", "metric", "value", "standard error", "reference"]]
    for each in result.scores:
        numbers = each.value, each.standard_error, each.reference_value
        rows.append([printable(each.task), each.metric, *(_number(n, ".4f") for n in numbers)])
    has_reference = any(each.reference_value is not None for each in result.scores)
    return table([row[: 4 + has_reference] for row in rows])


def analysis(result: "Analysis", page: Path) -> str:
    rows = [["", "MB", "bits", "KL divergence"]]
    for name, each in [("this model", result.point), *(("fast mix", p) for p in result.curve)]:
        rows.append(
            [
                name,
                f"{each.file_bytes / 1e6:,.1f}",
                f"{each.bits_per_weight:.2f}",
                f"{each.kl_divergence:.4f}",
            ]
        )
    return f"{table(rows)}\n\nWrote {page}"


def difference(result: "Difference") -> str:
    sections = []
    parted = [each for each in result.layers if each.weight_error != 0 or each.output_error]
    if parted:
        rows = [["layer", "A", "B", "weights differ", "outputs differ"]]
        for each in parted:
            weights = "in shape" if each.weight_error is None else f"{each.weight_error:.3%}"
            rows.append(
                [printable(each.name), *each.formats, weights, _number(each.output_error, ".3%")]
            )
        sections.append(table(rows))
    for side, names in (("A", result.only_in_a), ("B", result.only_in_b)):
        if names:
            sections.append(f"Only in {side}: {', '.join(map(printable, names))}")
    ranked = sorted(result.tokens, key=lambda each: (each.agree, -each.kl_divergence))
    if shown := [each for each in ranked[:_TOKENS_SHOWN] if each.kl_divergence or not each.agree]:
        rows = [["position", "after", "A expects", "B expects", "KL divergence"]]
        for token in sorted(shown, key=lambda each: each.position):
            words = map(repr, (token.token, *token.predictions))
            rows.append([str(token.position), *words, f"{token.kl_divergence:.4f}"])
        sections.append(f"The {len(shown)} positions that differ most:\n{table(rows)}")
    lines = [f"{len(parted)} of {len(result.layers)} layers differ"]
    lines[0] += f", first {printable(result.first_layer)}." if result.first_layer else "."
    if tokens := result.tokens:
        first = "" if result.first_position is None else f", first at {result.first_position}"
        lines.append(
            f"{sum(not each.agree for each in tokens)} of {len(tokens)} predictions differ{first}. "
            "The mean KL divergence is "
            f"{sum(each.kl_divergence for each in tokens) / len(tokens):.4f}."
        )
    else:
        lines.append("Only weights were compared: no text suits both models.")
    return "\n\n".join([*sections, "\n".join(lines)])


def _number(value: float | None, layout: str) -> str:
    return "" if value is None else format(value, layout)


def layer_speeds(report: LayerReport) -> str:
    peers = list(report.layers[0].speedups)
    rows = [
        [
            "shape",
            "tokens",
            "microseconds",
            "GOP/s",
            "GB/s",
            "reads GB/s",
            "of reads",
            *(f"vs {name}" for name in peers),
        ]
    ]
    for each in report.layers:
        rows.append(
            [
                f"{each.rows}x{each.cols}",
                str(each.tokens),
                f"{each.microseconds:,.0f}",
                f"{each.gigaops_per_second:,.0f}",
                f"{each.gigabytes_per_second:.1f}",
                f"{each.read_gigabytes_per_second:.1f}",
                f"{each.share_of_read_bandwidth:.0%}",
                *(f"{each.speedups[name]:.2f}x" for name in peers),
            ]
        )
    scheme = f"{report.format}, {report.activations} activations"
    return f"{scheme}, {report.instruction_set}, threads: {report.threads}\n{table(rows)}"


def model_speed(r: ModelReport) -> str:
    def split(shares: dict[str, float]) -> str:
        return ", ".join(f"{name} {share:.0%}" for name, share in shares.items())

    peak = f"{r.peak_memory_bytes / 1e6:,.0f} MB" if r.peak_memory_bytes else "unknown"
    lines = {
        "kernels": f"{r.instruction_set}, threads: {r.threads}",
        "prefill": f"{r.prefill_tokens_per_second:,.1f} tokens/s ({split(r.prefill_split)})",
        "first token": f"{r.first_token_seconds:.3f} s, after {r.prompt_tokens} tokens",
        "decode": f"{r.decode_tokens_per_second:,.1f} tokens/s ({split(r.decode_split)})",
        "bandwidth": f"decode reaches {r.share_of_read_bandwidth:.0%} of "
        f"{r.read_gigabytes_per_second:.1f} GB/s",
        "weights": f"{r.weight_bytes / 1e6:,.0f} MB",
        "peak memory": f"{peak}, with {r.kv_cache_bytes_used / 1e6:,.0f} MB of KV cache",
    }
    return "\n".join(f"{name:13}{text}" for name, text in lines.items())
