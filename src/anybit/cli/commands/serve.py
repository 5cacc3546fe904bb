"""`anybit serve`."""

import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from anybit.cli import options, values
from anybit.errors import AnybitError, InputError
from anybit.serve.settings import TOOL_FORMATS, Settings

PURPOSE = "Serve a model to OpenAI's clients."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.CACHED_HELP)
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
    options.add_engine(parser)
    options.add_quantization(parser)


def execute(arguments: Namespace) -> None:
    from anybit.engine.engine import Engine
    from anybit.engine.parallel.ranks import launched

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
    config = options.engine_config(arguments, arguments.adapter)
    if settings.name in config.adapters:
        raise InputError(f"An adapter has the model's own name, {settings.name!r}. Rename it.")

    def load() -> Engine:
        engine = Engine(options.model_to_run(arguments), config)
        print(engine.device_reason, file=sys.stderr)
        return engine

    if launched()[0] and (team := load()._team):
        return options.follow(team)
    serve(load, settings, lambda url: print(f"Serving {settings.name} at {url}", flush=True))
