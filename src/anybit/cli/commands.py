"""One function for each command. Transformers takes seconds to import, so only some import it."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import asdict, fields
from typing import Any

import torch

from anybit.backends.cpu.isa import instruction_set
from anybit.backends.cpu.threads import limit_torch_threads
from anybit.checkpoint.locate import model_folder
from anybit.checkpoint.summary import summarize
from anybit.cli import reports
from anybit.errors import InputError
from anybit.measure.layers import DEFAULT_SHAPES, bench_layers
from anybit.quantization.config import QuantConfig


def execute(arguments: Namespace) -> None:
    instruction_set()  # a mistaken variable should fail before a download
    limit_torch_threads()
    commands = {
        "run": _run,
        "quantize": _quantize,
        "inspect": _inspect,
        "eval": _eval,
        "bench": _bench,
    }
    commands[arguments.command](arguments)


def _given_settings(arguments: Namespace) -> dict[str, Any]:
    names = {each.name for each in fields(QuantConfig)}
    given = {name: value for name, value in vars(arguments).items() if name in names}
    return {name: dict(value) if name == "overrides" else value for name, value in given.items()}


def _report(arguments: Namespace, result: Any, describe: Callable[[Any], str]) -> None:
    print(json.dumps(asdict(result), indent=2) if arguments.json else describe(result))


def _quiet_transformers() -> None:
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))


def _run(arguments: Namespace) -> None:
    settings = _given_settings(arguments)
    config = QuantConfig(**settings)
    if arguments.prompt is not None and not arguments.prompt.strip():
        raise InputError("The prompt is empty. Give one, or leave it out for a chat.")
    _quiet_transformers()
    from anybit.hf.chat import Chat, chat_folder

    folder = chat_folder(
        arguments.model, config, settings.keys(), lambda note: print(note, file=sys.stderr)
    )
    chat = Chat(folder, arguments.max_tokens, arguments.temperature, arguments.system)
    torch.seed() if arguments.seed is None else torch.manual_seed(arguments.seed)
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
    while True:
        if interactive:
            print("\n> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if message := line.lstrip("\ufeff").strip():
            yield message


def _quantize(arguments: Namespace) -> None:
    config = QuantConfig(**_given_settings(arguments))
    _quiet_transformers()
    from anybit.hf.models import quantize_to_folder

    output = arguments.output.expanduser()
    quantize_to_folder(arguments.model, output, config, arguments.force)
    _report(arguments, summarize(output), reports.totals)


def _inspect(arguments: Namespace) -> None:
    _report(arguments, summarize(model_folder(arguments.model)), reports.tensors)


def _eval(arguments: Namespace) -> None:
    _quiet_transformers()
    from anybit.measure.accuracy import evaluate

    scores = evaluate(
        arguments.model,
        arguments.text,
        arguments.reference,
        arguments.window,
        arguments.max_windows,
        arguments.activations,
    )
    _report(arguments, scores, reports.scores)


def _bench(arguments: Namespace) -> None:
    config = QuantConfig(**_given_settings(arguments))
    report = bench_layers(
        config._scheme(), arguments.shape or DEFAULT_SHAPES, arguments.tokens, config.activations
    )
    _report(arguments, report, reports.layer_speeds)
