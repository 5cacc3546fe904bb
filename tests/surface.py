"""What a program that follows the manual can name. At a release, this adds the new names:

python tests/surface.py > tests/stored/version1/surface.txt
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import io
import re
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import anybit
from anybit.cli import main

MODULES = "", ".nn", ".optim", ".measure", ".accelerator", ".backends"
SOURCE = Path(anybit.__file__).parent
MODEL = Path(__file__).with_name("stored") / "version1/model"


def surface():
    """One fact on each line. A later release must have every line of an earlier one."""
    from anybit.backends.conformance import check

    facts = [*command_line(), *routes(), *variables()]
    facts += describe("anybit.backends.conformance.check", check)
    for module in (importlib.import_module(f"anybit{each}") for each in MODULES):
        for name in module.__all__:
            facts += describe(f"{module.__name__}.{name}", getattr(module, name))
    return sorted(set(facts))


def describe(name, thing):
    yield name
    if inspect.isclass(thing):
        ours = [each for each in thing.__mro__ if each.__module__.startswith("anybit")]
        members = {member for each in ours for member in vars(each)}
        if dataclasses.is_dataclass(thing):
            members |= {each.name for each in dataclasses.fields(thing)}
        if thing is anybit.Engine:
            members |= vars(thing.from_pretrained(MODEL)).keys()
        for member in (each for each in members if not each.startswith("_")):
            yield from describe(f"{name}.{member}", getattr(thing, member, None))
        # Nobody makes these by calling the class.
        if not issubclass(thing, Exception) and thing not in (
            anybit.Engine,
            anybit.QuantizedTensor,
        ):
            yield from parameters(name, thing)
    elif inspect.isfunction(thing) or inspect.ismethod(thing):
        yield from parameters(name, thing)


def parameters(name, function):
    found = inspect.signature(function).parameters.values()
    for index, each in enumerate(found):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) or each.name == "self":
            continue
        yield f"{name}({each.name}=)"
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{name}({each.name}=) at {index}"
        if isinstance(each.default, str | int | float | None):
            yield f"{name}({each.name}=) defaults to {each.default!r}"
    needed = [each.name for each in found if each.default is each.empty and "*" not in str(each)]
    yield f"{name}() needs {', '.join(each for each in needed if each != 'self') or 'nothing'}"


class Stop(BaseException):
    pass


def command_line():
    def stop(parser, *arguments):
        raise Stop(parser)

    try:
        with patch.object(argparse.ArgumentParser, "parse_known_args", stop):
            main(["doctor"])
    except Stop as stopped:
        (commands,) = stopped.args[0]._subparsers._group_actions
    for command, parser in commands.choices.items():
        positionals = [each for each in parser._actions if not each.option_strings]
        yield from (f"$ {command} {each.metavar} at {at}" for at, each in enumerate(positionals))
        for action in parser._actions:
            for flag in set(action.option_strings) - {"-h", "--help"}:
                yield f"$ {command} {flag}{' VALUE' * (action.nargs != 0)}"
                yield from (f"$ {flag} {choice}" for choice in action.choices or ())


def routes():
    """Of a server that is stopped as it starts to listen."""
    import tokenizers
    import uvicorn

    with (
        patch.object(uvicorn.Server, "serve", autospec=True, side_effect=Stop) as served,
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(Stop),
    ):
        shutil.copytree(MODEL, folder, dirs_exist_ok=True)
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        tokenizer.save(f"{folder}/tokenizer.json")
        main(["serve", folder, "--port", "0"])
    for each in served.call_args.args[0].config.app.endpoints:
        yield from (f"{method} {each.path}" for method in each.methods)


def variables():
    """Those that the source names."""
    text = "".join(path.read_text("utf-8") for path in SOURCE.rglob("*.py"))
    return (f"${name}" for name in re.findall(r'"(ANYBIT_[A-Z_]+|XDG_CACHE_HOME)"', text))


if __name__ == "__main__":
    print("\n".join(surface()))
