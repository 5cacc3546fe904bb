"""`anybit serve`."""

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from anybit.cli import options, values
from anybit.cli.output import tell_device
from anybit.engine.replies.syntaxes import SYNTAXES
from anybit.errors import AnybitError, InputError
from anybit.serve.settings import Settings

if TYPE_CHECKING:
    from anybit.apps.open_model import OpenedModel
    from anybit.engine.config import EngineConfig

PURPOSE = "Serve models to OpenAI's and Anthropic's clients, and in a chat page."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help=f"{options.CACHED_HELP} (default: all that the cache holds)",
    )
    parser.add_argument("others", nargs="*", metavar="MODEL", help="each loads on its first use")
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
        "--api-key",
        metavar="KEY",
        help="guards all but /health and the chat page (default: $ANYBIT_API_KEY)",
    )
    parser.add_argument(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="lets web pages from there call the server; may be repeated, and may hold *",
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
        "--max-model-len",
        type=values.at_least(2),
        metavar="N",
        help="tokens of a prompt and its answer (default: the model's context)",
    )
    parser.add_argument(
        "--drain-seconds",
        type=values.at_least(0),
        default=Settings.drain_seconds,
        metavar="N",
        help="for requests to finish after SIGTERM (default: %(default)s)",
    )
    parser.add_argument(
        "--chat-template", type=values.path, metavar="FILE", help="Jinja, in place of the model's"
    )
    parser.add_argument(
        "--tool-format", type=str.lower, choices=SYNTAXES, help="(default: from the chat template)"
    )
    parser.add_argument(
        "--adapter",
        type=values.named_folder,
        action="append",
        default=[],
        metavar="NAME=DIR",
        help="a LoRA adapter, which requests name as their model; may be repeated",
    )
    parser.add_argument("--no-quantize", action="store_true", help="serve a float model as it is")
    parser.add_argument("--verbose", action="store_true", help="tell the device of each model")
    options.add_engine(parser)
    options.add_quantization(parser)


def execute(arguments: Namespace) -> None:
    from anybit.data.files import read_text
    from anybit.engine.engine import Engine

    try:
        from anybit.serve.models.catalog import CacheCatalog, Catalog, named_catalog
        from anybit.serve.server import serve
    except ModuleNotFoundError as error:
        raise AnybitError(
            f"Serving needs {error.name}. Install it with: pip install 'anybit[serve]'"
        ) from error

    settings = Settings(
        host=arguments.host,
        port=arguments.port,
        api_key=arguments.api_key,
        origins=arguments.allow_origin,
        max_queue=arguments.max_queue,
        drain_seconds=arguments.drain_seconds,
        tool_format=arguments.tool_format,
        chat_template=arguments.chat_template and read_text(arguments.chat_template),
    )
    config = _engine_config(arguments)
    if arguments.no_quantize and options.given_settings(arguments):
        raise InputError("--no-quantize rules out the options for quantizing. Drop one or other.")
    names = [each for each in (arguments.model, *arguments.others) if each is not None]
    if not names and (arguments.name or arguments.no_quantize or options.given_settings(arguments)):
        raise InputError("--name and the options about quantizing need a MODEL. Name one.")

    def open_catalog() -> Catalog:
        if not names:
            return CacheCatalog(config, settings)
        return named_catalog(names, partial(_open, arguments), config, settings, arguments.name)

    def on_load(name: str, engine: Engine) -> None:
        print(f"Loaded {name}.", file=sys.stderr)
        tell_device(engine.device_reason, arguments.verbose)

    def on_ready(catalog: Catalog, url: str) -> None:
        served = {each.name: each.kind for each in catalog.listings.values()}
        print(f"Serving {', '.join(served)} at {url}", flush=True)
        if "chat" in served.values():
            print(f"Chat in a browser at {url.removesuffix('v1')}", file=sys.stderr)

    serve(open_catalog, settings, on_load, on_ready)


def _engine_config(arguments: Namespace) -> "EngineConfig":
    from anybit.apps.engine import command_config

    config = command_config(options.engine_config(arguments), arguments.adapter)
    return replace(config, max_seq_len=arguments.max_model_len or config.max_seq_len)


def _open(arguments: Namespace, model: str) -> "OpenedModel":
    from anybit.apps.open_model import open_model

    if arguments.no_quantize:
        return open_model(model)
    return options.open_to_run(Namespace(**vars(arguments) | {"model": model}))
