"""One function for each command. Transformers takes seconds to import, so only some import it."""

import io
import json
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from anybit.apps.cache import quantized_folder
from anybit.apps.chat import Chat
from anybit.backends.cpu.isa import check_variable
from anybit.backends.cpu.threads import limit_torch_threads
from anybit.checkpoint.config import quantization_entry
from anybit.checkpoint.staging import check_output_file, write_output_file
from anybit.checkpoint.summary import summarize
from anybit.cli import reports
from anybit.conversion.convert import convert, readable_folder
from anybit.data.files import read_text
from anybit.engine.config import EngineConfig
from anybit.engine.engine import Engine
from anybit.engine.parallel.lockstep import Team
from anybit.engine.parallel.ranks import launched
from anybit.engine.params import SamplingParams
from anybit.errors import AnybitError, InputError, first_line
from anybit.finetune.settings import Training
from anybit.import_hook import import_after
from anybit.measure.engine import bench_model
from anybit.measure.layers import DEFAULT_SHAPES, bench_layers
from anybit.models.adapter import Adapter
from anybit.quantization.config import QuantConfig
from anybit.serve.settings import Settings
from anybit.store.locate import cache_root


def execute(arguments: Namespace) -> None:
    check_variable()  # a mistaken variable should fail before a download
    limit_torch_threads()
    import_after("transformers", "anybit.cli.quiet")
    commands = {
        "run": _run,
        "quantize": _quantize,
        "convert": _convert,
        "finetune": _finetune,
        "merge": _merge,
        "serve": _serve,
        "inspect": _inspect,
        "eval": _eval,
        "analyze": _analyze,
        "diff": _diff,
        "bench": _bench,
    }
    try:
        commands[arguments.command](arguments)
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"The device is out of memory. Set ANYBIT_ACCELERATOR=cpu. {first_line(error)}"
        ) from error


def _given_settings(arguments: Namespace) -> dict[str, Any]:
    names = {each.name for each in fields(QuantConfig)}
    given = {name: value for name, value in vars(arguments).items() if name in names}
    if given.keys() & {"bits", "size"} and given.keys() & {"format", "group_size"}:
        raise InputError("--bits and --size choose the formats. Drop --format and --group-size.")
    return {name: dict(value) if name == "overrides" else value for name, value in given.items()}


def _report(arguments: Namespace, result: Any, describe: Callable[[Any], str]) -> None:
    if not arguments.json:
        return print(describe(result))
    # JSON has no NaN or Infinity, so they become strings.
    print(json.dumps(json.loads(json.dumps(asdict(result)), parse_constant=str), indent=2))


def _model_to_run(arguments: Namespace) -> Path:
    settings = _given_settings(arguments)
    config = QuantConfig(**settings)

    def announce(cached: Path) -> None:
        aim = "a mix of formats" if config._has_budget else config.format
        print(f"Quantizing {arguments.model} to {aim}, into {cached}", file=sys.stderr)

    with ExitStack() as stack:
        if launched()[1] > 1:  # one rank of each machine quantizes, and the others find its copy.
            with suppress(OSError):  # a cache that cannot be written is reported if it is needed
                stack.enter_context(FileLock(cache_root() / "ranks.lock"))
        return quantized_folder(arguments.model, config, settings.keys(), announce)


def _engine_config(arguments: Namespace, adapters: Sequence[tuple[str, str]] = ()) -> EngineConfig:
    file = arguments.engine_config
    config = EngineConfig() if file is None else EngineConfig.from_json(read_text(file))
    named = dict(config.adapters)
    for name, folder in adapters:
        if name in named:
            raise InputError(f"Two adapters are named {name!r}. Rename one.")
        named[name] = folder
    for each in named.values():
        Adapter(os.fspath(each))  # a mistake should fail before the model is quantized
    if config._ranks == 1 < launched()[1]:
        raise InputError(
            f"{launched()[1]} processes were started, and the model is not split. Set "
            "tensor_parallel or pipeline_parallel in --engine-config."
        )
    return replace(config, adapters=named)


def _follow(team: Team) -> None:
    """torchrun signals every rank, and rank 0 needs the others until it has drained."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    team.follow()


def _run(arguments: Namespace) -> None:
    if arguments.prompt is not None and not arguments.prompt.strip():
        raise InputError("The prompt is empty. Give one, or leave it out for a chat.")
    adapter = arguments.adapter
    config = _engine_config(arguments, [] if adapter is None else [(adapter, adapter)])
    params = SamplingParams(
        max_tokens=arguments.max_tokens,
        temperature=arguments.temperature,
        seed=arguments.seed,
        adapter=adapter,
    )
    chat = Chat(_model_to_run(arguments), config, params, arguments.system)
    if chat.device_reason:
        print(chat.device_reason, file=sys.stderr)
    if chat.team and not chat.team.is_leader:
        return _follow(chat.team)
    interactive = arguments.prompt is None and sys.stdin.isatty()
    for message in _messages(interactive) if arguments.prompt is None else [arguments.prompt]:
        try:
            if not chat.reply(message, lambda text: print(text, end="", flush=True)):
                print("\n[cut off at the limit on tokens]", end="", file=sys.stderr, flush=True)
        except (KeyboardInterrupt, InputError) as error:
            if not interactive:
                raise
            print(error, end="", file=sys.stderr, flush=True)
        print(flush=True)


def _messages(interactive: bool) -> Iterator[str]:
    if interactive:
        print("Ctrl-C stops an answer. Ctrl-D ends the chat.", file=sys.stderr)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # refused later, by name
    while True:
        if interactive:
            print("\n> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if message := line.lstrip("\ufeff").strip():
            yield message


def _quantize(arguments: Namespace) -> None:
    config = QuantConfig(**_given_settings(arguments))
    from anybit.integrations.transformers.models import quantize_to_folder
    from anybit.quantization.calibration.sources import Prompt

    prompt = arguments.calibration_prompt
    calibration = arguments.calibration if prompt is None else Prompt(prompt)
    summary = quantize_to_folder(
        arguments.model, arguments.output, config, arguments.force, calibration
    )
    _report(arguments, summary, reports.totals)


def _convert(arguments: Namespace) -> None:
    done = convert(
        arguments.model, arguments.output, arguments.to, arguments.dtype, arguments.force
    )
    _report(arguments, done, reports.conversion)


def _finetune(arguments: Namespace) -> None:
    from anybit.finetune.job import Job, finetune

    names = {each.name for each in fields(Training)} & vars(arguments).keys()
    training = Training(**{name: getattr(arguments, name) for name in names})
    files = arguments.data, arguments.held_out, arguments.output
    job = Job(arguments.model, *files, arguments.force, training)
    if outcome := finetune(job, readable_folder(job.model), lambda: _model_to_run(arguments)):
        _report(arguments, outcome, reports.training)


def _merge(arguments: Namespace) -> None:
    from anybit.finetune.merge import merge

    def base() -> tuple[Path, QuantConfig | None]:
        """Not the cached copy of a float model, since a merge can use the weights behind it."""
        config = QuantConfig(**_given_settings(arguments))
        if config.effort == "fast" and not arguments.as_float:
            source = readable_folder(arguments.model)
            if not quantization_entry(source):
                return source, config
        return _model_to_run(arguments), None

    merged = merge(
        base,
        arguments.adapter,
        arguments.output,
        arguments.force,
        arguments.as_float,
        arguments.data,
    )
    _report(arguments, merged, reports.merged)


def _serve(arguments: Namespace) -> None:
    try:
        from anybit.serve.server import serve
    except ModuleNotFoundError as error:
        raise AnybitError(
            f"Serving needs {error.name}. Install it with: pip install 'anybit[serve]'"
        ) from error

    key = os.environ.get("ANYBIT_API_KEY") if arguments.api_key is None else arguments.api_key
    if key is not None and not (key.strip() and key.isascii()):
        raise InputError("The API key is empty, or not ASCII. Give another, or none.")
    # A folder's path would tell clients about this machine.
    folder = Path(os.path.abspath(os.path.expanduser(arguments.model)))
    settings = Settings(
        name=arguments.name or (folder.name if os.path.exists(folder) else arguments.model),
        host=arguments.host,
        port=arguments.port,
        api_key=key and key.strip(),
        max_queue=arguments.max_queue,
        drain_seconds=arguments.drain_seconds,
        tool_format=arguments.tool_format,
    )
    config = _engine_config(arguments, arguments.adapter)
    if settings.name in config.adapters:
        raise InputError(f"An adapter has the model's own name, {settings.name!r}. Rename it.")

    def load() -> Engine:
        engine = Engine(_model_to_run(arguments), config)
        print(engine.device_reason, file=sys.stderr)
        return engine

    if launched()[0] and (team := load()._team):
        return _follow(team)
    serve(load, settings, lambda url: print(f"Serving {settings.name} at {url}", flush=True))


def _inspect(arguments: Namespace) -> None:
    _report(arguments, summarize(readable_folder(arguments.model)), reports.tensors)


def _eval(arguments: Namespace) -> None:
    strays = ("window", "max_windows") if arguments.tasks else ("limit", "fewshot")
    for name in (each for each in strays if getattr(arguments, each) is not None):
        needed = "--text" if arguments.tasks else "--tasks"
        raise InputError(f"--{name.replace('_', '-')} goes with {needed}. Drop it.")
    if arguments.tasks:
        return _eval_tasks(arguments)
    from anybit.measure.accuracy import evaluate

    scores = evaluate(
        arguments.model,
        arguments.text,
        arguments.reference,
        arguments.window or 512,
        arguments.max_windows,
        arguments.activations,
    )
    _report(arguments, scores, reports.scores)


def _eval_tasks(arguments: Namespace) -> None:
    from anybit.measure.tasks import evaluate_tasks

    tasks = [name.strip() for each in arguments.tasks for name in each.split(",")]
    results = evaluate_tasks(
        arguments.model,
        tasks,
        arguments.reference,
        arguments.limit,
        arguments.fewshot,
        arguments.activations,
    )
    _report(arguments, results, reports.task_scores)


def _analyze(arguments: Namespace) -> None:
    from anybit.measure.analysis import analyze
    from anybit.measure.page import render_page

    output = Path(os.path.expanduser(arguments.output))
    check_output_file(output, arguments.force)
    text = None if arguments.text is None else (arguments.text.name, read_text(arguments.text))
    names = arguments.model, arguments.reference or arguments.model
    original = readable_folder(names[1])
    if quantization_entry(original):
        raise InputError(f"{names[1]} is quantized. Name its float original with --reference.")
    analysis = analyze(_model_to_run(arguments), original, names, text, arguments.max_windows)
    write_output_file(output, render_page(analysis), arguments.force)
    _report(arguments, analysis, lambda each: reports.analysis(each, output))


def _diff(arguments: Namespace) -> None:
    from anybit.measure.diff import diff

    text = arguments.prompt if arguments.text is None else read_text(arguments.text)
    _report(
        arguments, diff(arguments.a, arguments.b, text, arguments.max_tokens), reports.difference
    )


def _bench(arguments: Namespace) -> None:
    if arguments.model is None:
        if arguments.engine_config or _given_settings(arguments).keys() - {
            "format",
            "group_size",
            "offsets",
            "activations",
        }:
            raise InputError("Those options are for a whole model. Name one: anybit bench MODEL.")
        config = QuantConfig(**_given_settings(arguments))
        shapes, tokens = arguments.shape or DEFAULT_SHAPES, arguments.tokens or (1, 8, 512)
        return _report(
            arguments,
            bench_layers(config._scheme(), shapes, tokens, config.activations),
            reports.layer_speeds,
        )
    if arguments.shape or len(arguments.tokens or ()) > 1:
        raise InputError("With a model, drop --shape, and give --tokens one length for the prompt.")
    engine_config = _engine_config(arguments)
    if engine_config._ranks > 1:
        raise InputError("bench times one process. Drop tensor_parallel and pipeline_parallel.")
    engine = Engine(_model_to_run(arguments), engine_config)
    _report(arguments, bench_model(engine, *arguments.tokens or ()), reports.model_speed)
