"""The command line's grammar."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from anybit.cli import values
from anybit.finetune.settings import Training
from anybit.formats import FORMATS
from anybit.quantization.config import ACTIVATIONS, EFFORTS
from anybit.serve.settings import TOOL_FORMATS, Settings

_MODEL_HELP = "a Hugging Face Hub name, a folder, or a GGUF file"
_CACHED_HELP = "quantized and cached as by `run`"


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments, extra = parser.parse_known_args(argv)
    # Python 3.11's argparse gives up on an optional positional at the first flag.
    words = extra[1:] if extra[:1] == ["--"] else extra
    if (
        getattr(arguments, "prompt", "") is None
        and len(words) == 1
        and (words != extra or not words[0].startswith("-"))
    ):
        arguments.prompt = words[0]
    elif extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="anybit",
        description="Quantize language models to 2-8 bits, and run them fast.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"anybit {version('anybit')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, reports: bool = True) -> argparse.ArgumentParser:
        # Abbreviations would break whenever a later release adds a flag.
        added = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        if reports:
            added.add_argument("--json", action="store_true", help="print the result as JSON")
        return added

    _add_run(
        command(
            "run",
            "Answer a prompt, or chat. The model is quantized and cached first.",
            reports=False,
        )
    )
    _add_quantize(command("quantize", "Quantize a model into a folder."))
    _add_convert(command("convert", "Import another library's quantized model, or export one."))
    _add_finetune(command("finetune", "Train a LoRA adapter on a quantized model."))
    _add_merge(command("merge", "Merge a LoRA adapter into a model."))
    _add_serve(command("serve", "Serve a model to OpenAI's clients.", reports=False))
    _add_inspect(command("inspect", "List a model's tensors, formats and sizes, and check them."))
    _add_eval(command("eval", "Measure perplexity and divergence on a text, or scores on tasks."))
    _add_analyze(command("analyze", "Write a page on what quantizing does to each layer."))
    _add_diff(command("diff", "Show where two models part, layer by layer and token by token."))
    _add_bench(command("bench", "Time a model on the engine, or without one, single layers."))
    command("doctor", "Show what works on this machine, and how to mend what does not.")
    return parser


def _add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="without it, a chat begins")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument(
        "--max-tokens",
        type=values.at_least(1),
        default=512,
        metavar="N",
        help="for each answer (default: 512)",
    )
    parser.add_argument(
        "--temperature",
        type=values.temperature,
        metavar="T",
        help="0 is greedy (default: the model's own)",
    )
    parser.add_argument(
        "--seed", type=values.at_least(0), metavar="N", help="makes sampling repeatable"
    )
    parser.add_argument("--adapter", metavar="DIR", help="a LoRA adapter, as PEFT saves it")
    _add_engine(parser)
    _add_quantization(parser)


def _add_quantize(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face Hub name, or a folder")
    _add_output(parser)
    _add_quantization(parser, effort="balanced")
    source = parser.add_argument_group("calibration").add_mutually_exclusive_group()
    source.add_argument(
        "--calibration",
        type=Path,
        metavar="FILE",
        help="text or JSON Lines (default: the model writes its own)",
    )
    source.add_argument(
        "--calibration-prompt", metavar="TEXT", help="an opening for the model to continue"
    )


def _add_convert(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    _add_output(parser)
    parser.add_argument(
        "--to",
        type=str.lower,
        default="anybit",
        metavar="KIND",
        help="anybit, float or compressed-tensors (default: anybit)",
    )
    parser.add_argument(
        "--dtype",
        type=str.lower,
        help="float32, bfloat16 or float16, for all that is not packed (default: the model's own)",
    )


def _add_merge(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_CACHED_HELP)
    parser.add_argument(
        "adapter", metavar="ADAPTER", type=values.path, help="a folder that PEFT saved"
    )
    _add_output(parser)
    parser.add_argument(
        "--float", dest="as_float", action="store_true", help="write a plain float model"
    )
    parser.add_argument(
        "--data", type=values.path, metavar="FILE", help="to measure on (default: a built-in text)"
    )
    _add_quantization(parser)


def _add_serve(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_CACHED_HELP)
    parser.add_argument(
        "--host", default=Settings.host, help="(default: %(default)s, this machine alone)"
    )
    parser.add_argument(
        "--port",
        type=values.port,
        default=Settings.port,
        metavar="N",
        help="0 takes a free one (default: %(default)s)",
    )
    parser.add_argument(
        "--api-key", metavar="KEY", help="guards all but /health (default: $ANYBIT_API_KEY)"
    )
    parser.add_argument(
        "--name", help="that requests call the model (default: its Hub or folder name)"
    )
    parser.add_argument(
        "--max-queue",
        type=values.at_least(1),
        default=Settings.max_queue,
        metavar="N",
        help="completions waiting or running (default: %(default)s)",
    )
    parser.add_argument(
        "--drain-seconds",
        type=values.at_least(0),
        default=Settings.drain_seconds,
        metavar="N",
        help="for requests to finish after SIGTERM (default: %(default)s)",
    )
    parser.add_argument(
        "--tool-format",
        type=str.lower,
        choices=TOOL_FORMATS,
        help="(default: from the chat template)",
    )
    parser.add_argument(
        "--adapter",
        type=values.named_folder,
        action="append",
        default=[],
        metavar="NAME=DIR",
        help="a LoRA adapter, which requests name as their model; may be repeated",
    )
    _add_engine(parser)
    _add_quantization(parser)


def _add_inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)


def _add_eval(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("--text", type=Path, metavar="FILE")
    subject.add_argument(
        "--tasks", nargs="+", metavar="TASK", help="lm-eval's names, or its YAML files"
    )
    parser.add_argument(
        "--reference", metavar="MODEL", help="adds KL divergence and top-1 agreement, or its scores"
    )
    parser.add_argument(
        "--window",
        type=values.at_least(2),
        metavar="N",
        help="tokens in each window (default: 512)",
    )
    parser.add_argument(
        "--max-windows", type=values.at_least(1), metavar="N", help="score only the first N"
    )
    parser.add_argument("--activations", choices=ACTIVATIONS, help="(default: the model's own)")

    parser.add_argument(
        "--limit", type=values.at_least(1), metavar="N", help="examples of each task"
    )
    parser.add_argument(
        "--fewshot", type=values.at_least(0), metavar="N", help="solved examples in each prompt"
    )


def _add_analyze(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_CACHED_HELP)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("analysis.html"),
        metavar="FILE",
        help="(default: analysis.html)",
    )
    parser.add_argument("--force", action="store_true", help="replace FILE")
    parser.add_argument("--reference", metavar="MODEL", help="the original, if MODEL is quantized")
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="to score (default: the model writes one)"
    )
    parser.add_argument(
        "--max-windows",
        type=values.at_least(1),
        default=4,
        metavar="N",
        help="of 512 tokens (default: 4)",
    )
    _add_quantization(parser)


def _add_diff(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help=_MODEL_HELP)
    parser.add_argument("b", metavar="B", help=_MODEL_HELP)
    read = parser.add_mutually_exclusive_group()
    read.add_argument(
        "--text", type=Path, metavar="FILE", help="for both to read (default: a built-in one)"
    )
    read.add_argument("--prompt", metavar="TEXT", help="in place of a file")
    parser.add_argument(
        "--max-tokens",
        type=values.at_least(1),
        default=128,
        metavar="N",
        help="of that text (default: 128)",
    )


def _add_bench(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help=_CACHED_HELP)
    parser.add_argument(
        "--shape",
        type=values.shape,
        action="append",
        metavar="ROWSxCOLS",
        help="may be repeated (default: a 1.7B model's)",
    )
    parser.add_argument(
        "--tokens",
        type=values.at_least(1),
        nargs="+",
        metavar="N",
        help="(default: 512 for a model's prompt; 1 8 512 for layers)",
    )
    _add_engine(parser)
    _add_quantization(parser)


def _add_finetune(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_CACHED_HELP)
    parser.add_argument(
        "--data", type=values.path, required=True, metavar="FILE", help="text or JSON Lines"
    )
    parser.add_argument(
        "--held-out", type=values.path, metavar="FILE", help="(default: a twentieth of the data)"
    )
    _add_output(parser)
    group = parser.add_argument_group("training", argument_default=argparse.SUPPRESS)
    length = group.add_mutually_exclusive_group()
    for owner, flag, least, purpose in (
        (length, "--epochs", 1, f"passes over the data (default: {Training.epochs})"),
        (length, "--steps", 1, "in place of epochs"),
        (group, "--batch-size", 1, f"sequences in a step (default: {Training.batch_size})"),
        (group, "--max-length", 2, "tokens in a sequence (default: 1024)"),
        (group, "--rank", 1, f"LoRA's (default: {Training.rank})"),
        (group, "--alpha", 1, "LoRA's (default: twice the rank)"),
        (group, "--seed", 0, f"(default: {Training.seed})"),
        (group, "--check-every", 1, f"steps to a checkpoint (default: {Training.check_every})"),
    ):
        owner.add_argument(flag, type=values.at_least(least), metavar="N", help=purpose)
    group.add_argument(
        "--learning-rate",
        type=values.rate,
        metavar="R",
        help=f"(default: {Training.learning_rate})",
    )
    group.add_argument("--dora", action="store_true", help="train each row's length too")
    group.add_argument("--fsdp", action="store_true", help="under torchrun, shard the model")
    _add_quantization(parser)


def _add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=values.path, required=True, metavar="DIR")
    parser.add_argument("--force", action="store_true", help="replace DIR and all that is in it")


def _add_engine(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--engine-config", type=Path, metavar="FILE", help="an EngineConfig as JSON"
    )


def _add_quantization(parser: argparse.ArgumentParser, effort: str | None = None) -> None:
    # These default to absent, so that QuantConfig alone holds the defaults.
    group = parser.add_argument_group("quantization", argument_default=argparse.SUPPRESS)
    group.add_argument(
        "--format",
        type=str.lower,
        choices=FORMATS,
        metavar="F",
        help=f"{', '.join(FORMATS)} (default: any4)",
    )
    group.add_argument(
        "--group-size", type=values.group_size, metavar="N", help="32, 64, 128 or row (default: 32)"
    )
    group.add_argument("--offsets", action="store_true", help="give each group an offset")
    group.add_argument(
        "--activations", choices=ACTIVATIONS, help="float is exact and slower (default: int8)"
    )
    group.add_argument(
        "--effort",
        type=str.lower,
        choices=EFFORTS,
        default=effort or argparse.SUPPRESS,
        help=f"(default: {effort or 'fast'})",
    )
    group.add_argument(
        "--bits", type=float, metavar="N", help="mix formats, for N bits a weight in the whole file"
    )
    group.add_argument("--size", metavar="SIZE", help="the same, for a size such as 600MB")
    group.add_argument(
        "--embedding-format",
        type=str.lower,
        choices=FORMATS,
        metavar="F",
        help="for embeddings and the head (default: int6)",
    )
    group.add_argument(
        "--skip",
        action="append",
        metavar="PATTERN",
        help="leave these layers in float; may be repeated",
    )
    group.add_argument(
        "--override",
        dest="overrides",
        type=values.override,
        action="append",
        metavar="PATTERN=F",
        help="another format for these layers; may be repeated",
    )
