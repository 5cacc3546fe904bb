"""`anybit merge`."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from anybit.cli import columns, options, values
from anybit.cli.output import report

if TYPE_CHECKING:
    from anybit.finetune.merging.job import Losses, Merged

PURPOSE = "Merge a LoRA adapter into a model."

_METHODS = {
    "low-rank term": "The update is stored beside the model's codes",
    "refit": "The merged float weights were quantized anew",
    "float": "The update is added to the float weights",
}


def add_arguments(parser: ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("model", metavar="MODEL", help=options.CACHED_HELP)
    parser.add_argument(
        "adapter", metavar="ADAPTER", type=values.path, help="a folder that PEFT saved"
    )
    options.add_destination(parser, options.EXPORT_KINDS)
    parser.add_argument(
        "--float", dest="as_float", action="store_true", help="write a plain float model"
    )
    parser.add_argument(
        "--data",
        type=values.path,
        metavar="FILE",
        help="held-out examples to measure the tuning on; they may allow a smaller result",
    )
    columns.add_arguments(parser)
    options.add_quantization(parser, exports=True)


def execute(arguments: Namespace) -> None:
    from anybit.finetune.merging.job import Job, merge, merge_for

    data = columns.data_file(arguments, arguments.data)
    job = Job(arguments.adapter, arguments.output, arguments.force, arguments.as_float, data)
    if (to := options.destination(arguments)) == "anybit":
        return report(arguments, merge(job, *options.opening(arguments)), _describe)
    settings = options.given_settings(arguments)
    report(arguments, merge_for(to, job, arguments.model, settings), _describe)


def _describe(result: "Merged[Any]") -> str:
    from anybit.checkpoint.summary import Summary
    from anybit.cli.reports import export, totals

    added, model = result.added_bytes, result.model
    share = added / max(1, model.file_bytes - added)
    cost = f"adds {added / 1e6:,.1f} MB ({share:.0%})" if share >= 0.001 else "adds no size"
    written = totals(model) if isinstance(model, Summary) else export(model)
    lines = [written, f"{_METHODS[result.method]}, which {cost}."]
    if result.update_kept is not None:
        lines.append(f"The weights keep {result.update_kept:.1%} of the adapter's update.")
    if result.losses:
        lines.append(_gain(result.losses, result.tokens))
    if result.kl_divergence is not None:
        text = "the data" if result.losses else "a built-in text"
        lines.append(
            f"KL divergence from the unmerged model, on {text}: {result.kl_divergence:.5f}. "
            f"Without the adapter it is {result.kl_divergence_without_adapter:.5f}."
        )
    return "\n".join(lines)


def _gain(losses: "Losses", tokens: int) -> str:
    verdict = (
        "The adapter gains nothing on this data."
        if losses.gain_kept is None
        else f"That keeps {losses.gain_kept:.1%} of the gain."
    )
    return (
        f"Loss on {tokens:,} tokens: {losses.without_adapter:.4f} without the adapter, "
        f"{losses.with_adapter:.4f} with it, and {losses.merged:.4f} merged. {verdict}"
    )
