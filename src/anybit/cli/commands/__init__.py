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
    merge,
    quantize,
    run,
    serve,
)

COMMANDS = MappingProxyType(
    {
        "run": run,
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
