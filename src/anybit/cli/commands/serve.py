"""`anybit serve`."""

import sys
from argparse import ArgumentParser, Namespace

from anybit.cli import options, values
from anybit.errors import AnybitError
from anybit.serve.settings import TOOL_FORMATS, Settings, public_name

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
    from anybit.apps.engine import Engine, any_engine, command_config

    try:
        from anybit.serve.server import serve
    except ModuleNotFoundError as error:
        raise AnybitError(
            f"Serving needs {error.name}. Install it with: pip install 'anybit[serve]'"
        ) from error

    settings = Settings(
        name=arguments.name or public_name(arguments.model),
        host=arguments.host,
        port=arguments.port,
        api_key=arguments.api_key,
        max_queue=arguments.max_queue,
        drain_seconds=arguments.drain_seconds,
        tool_format=arguments.tool_format,
    )
    config = command_config(options.engine_config(arguments), arguments.adapter)
    settings.check_adapters(config.adapters)

    def load() -> Engine:
        engine = any_engine(options.open_to_run(arguments), config)
        print(engine.device_reason, file=sys.stderr)
        return engine

    serve(load, settings, lambda url: print(f"Serving {settings.name} at {url}", flush=True))
