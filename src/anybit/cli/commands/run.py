"""`anybit run`."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from anybit.cli import options, output, streams, values
from anybit.cli.chat_display import show_reply
from anybit.errors import InputError

if TYPE_CHECKING:
    from anybit.apps.chat import Chat

PURPOSE = "Answer a prompt, or chat. The model is quantized and cached first."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"{options.MODEL_HELP}; or an adapter")
    parser.add_argument(
        "prompt",
        metavar="PROMPT",
        nargs="*",
        help="quoted or not; piped text joins it, and - is all of stdin; with none, a chat begins",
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
        metavar="N",
        help="for each answer (default: 512, or 8192 for a model that reasons)",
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
    parser.add_argument(
        "--verbose", action="store_true", help="tell the device, and each answer's rates"
    )
    options.add_engine(parser)
    options.add_quantization(parser)


def execute(arguments: Namespace) -> None:
    from anybit.apps.chat import Chat
    from anybit.apps.engine import any_engine, command_config
    from anybit.engine.params import SamplingParams

    prompt = " ".join(arguments.prompt) if arguments.prompt else None
    if prompt is not None and not prompt.strip():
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
        output.tell_device(engine.device_reason, arguments.verbose)
        if images and engine.inputs(adapter).vision is None:
            raise InputError(f"{arguments.model} cannot see. Drop --image, or choose one that can.")
        if engine.is_follower:
            return engine.follow()
        _converse(Chat(engine, params, arguments.system), prompt, images, arguments.verbose)


def _read_images(files: list[str]) -> list[Any]:
    if not files:
        return []
    from anybit.data.images import read_images

    return read_images(files, opens_paths=True)


def _converse(chat: "Chat", prompt: str | None, images: list[Any], verbose: bool) -> None:
    if prompt is None and sys.stdin.isatty():
        from anybit.cli.chat_terminal import converse

        return converse(chat, images, verbose)
    for message in _piped_messages() if prompt is None else [_with_stdin(prompt)]:
        show_reply(chat, message, images, verbose)
        images = []


def _with_stdin(prompt: str) -> str:
    if prompt != "-":
        return f"{piped}\n\n{prompt}" if (piped := streams.read_piped()).strip() else prompt
    if not (text := streams.read_all()).strip():
        raise InputError("The prompt is empty, since stdin held no text.")
    return text


def _piped_messages() -> Iterator[str]:
    return filter(None, map(str.strip, streams.read_lines()))
