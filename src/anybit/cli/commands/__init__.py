"""One module for each command, with its flags and what it does.

Each imports the library only when it runs, so that --help needs no torch.
"""

from types import MappingProxyType

from anybit.cli.commands import (
    analyze,
    bench,
    convert,
    diff,
    eval,
    finetune,
    inspect,
    list_models,
    merge,
    pull,
    quantize,
    rm,
    run,
    serve,
)

# These open no model, so they take no revision and do not wait for torch.
CACHE_COMMANDS = ("list", "rm")
COMMANDS = MappingProxyType(
    {
        "run": run,
        "list": list_models,
        "pull": pull,
        "rm": rm,
        "quantize": quantize,
        "convert": convert,
        "finetune": finetune,
        "merge": merge,
        "serve": serve,
        "inspect": inspect,
        "eval": eval,
        "analyze": analyze,
        "diff": diff,
        "bench": bench,
    }
)
