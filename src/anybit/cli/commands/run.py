"""`anybit run`."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from anybit.cli import options, streams, values
from anybit.errors import InputError

if TYPE_CHECKING:
    from anybit.apps.chat import Chat

PURPOSE = "Answer a prompt, or chat. The model is quantized and cached first."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"{options.MODEL_HELP}; or an adapter")
    parser.add_argument(
        "prompt",
        metavar="PROMPT",
        nargs="?",
        help="piped text joins it, and - is all of stdin; without it, a chat begins",
    )
    parser.add_argument(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="a picture for the first message; give it again for more",
    )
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
    options.add_engine(parser)
    options.add_quantization(parser)


def execute(arguments: Namespace) -> None:
    from anybit.apps.chat import Chat
    from anybit.apps.engine import any_engine, command_config
    from anybit.engine.params import SamplingParams

    if arguments.prompt is not None and not arguments.prompt.strip():
        raise InputError("The prompt is empty. Give one, or leave it out for a chat.")
    adapter = arguments.adapter
    config = command_config(
        options.engine_config(arguments), [] if adapter is None else [(adapter, adapter)]
    )
    params = SamplingParams(
        max_tokens=arguments.max_tokens,
        temperature=arguments.temperature,
        seed=arguments.seed,
        adapter=adapter,
    )
    images = _read_images(arguments.image)
    model = options.open_to_run(arguments)
    if model.adapter and adapter is not None:
        raise InputError(f"{arguments.model} is an adapter already. Drop --adapter.")
    with any_engine(model, config) as engine:
        print(engine.device_reason, file=sys.stderr)
        if images and engine.inputs(adapter).vision is None:
            raise InputError(f"{arguments.model} cannot see. Drop --image, or choose one that can.")
        if engine.is_follower:
            return engine.follow()
        _converse(Chat(engine, params, arguments.system), arguments.prompt, images)


def _read_images(files: list[str]) -> list[Any]:
    if not files:
        return []
    from anybit.data.images import read_images

    return read_images(files, opens_paths=True)


def _converse(chat: "Chat", prompt: str | None, images: list[Any]) -> None:
    interactive = prompt is None and sys.stdin.isatty()
    for message in _messages(interactive) if prompt is None else [_with_stdin(prompt)]:
        try:
            if not chat.reply(message, lambda text: print(text, end="", flush=True), images):
                print("\n[cut off at the limit on tokens]", end="", file=sys.stderr, flush=True)
            images = []
        except (KeyboardInterrupt, InputError) as error:
            if not interactive:
                raise
            print(error, end="", file=sys.stderr, flush=True)
        print(flush=True)


def _with_stdin(prompt: str) -> str:
    if prompt != "-":
        return f"{piped}\n\n{prompt}" if (piped := streams.read_piped()).strip() else prompt
    if not (text := streams.read_all()).strip():
        raise InputError("The prompt is empty, since stdin held no text.")
    return text


def _messages(interactive: bool) -> Iterator[str]:
    if interactive:
        print("Ctrl-C stops an answer. Ctrl-D ends the chat.", file=sys.stderr)
    lines = streams.read_lines()
    while True:
        if interactive:
            print("\n> ", end="", file=sys.stderr, flush=True)
        if not (line := next(lines, "")):
            return
        if message := line.strip():
            yield message
