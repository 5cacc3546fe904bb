"""Fails the build unless the extension holds exactly the instruction sets that were asked for.

Usage: check_binary.py load|read EXTENSION SET...
"""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path


def read(extension: str) -> set[str]:
    """By the marks of csrc/dispatch.cpp, for a binary that cannot run here."""
    marks = re.findall(rb"anybit kernels:(\w+)\0", Path(extension).read_bytes())
    return {mark.decode() for mark in marks}


def load(extension: str) -> set[str]:
    """In a process of its own, since an illegal instruction cannot be caught."""
    done = subprocess.run([sys.executable, __file__, extension], capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        sys.exit(
            f"anybit: error: {extension} does not load: {cause}\n"
            "If it is built for another machine, set ANYBIT_BUILD_CHECK=read."
        )
    return set(done.stdout.split())


def print_sets(extension: str) -> None:
    spec = importlib.util.spec_from_file_location("_native", extension)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    print(*(each.name for each in module.instruction_sets()))


def check(method: str, extension: str, *requested: str) -> None:
    held = sorted({"load": load, "read": read}[method](extension))
    if held != sorted(requested):
        sys.exit(
            f"anybit: error: the build asked for {', '.join(sorted(requested))}, but {extension} "
            f"holds {', '.join(held) or 'no kernels'}. Look in CXXFLAGS, and in any wrapper of "
            "the compiler, for what changed its flags."
        )
    print(f"anybit: the extension holds {', '.join(held)}, as asked")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        print_sets(sys.argv[1])
    else:
        check(*sys.argv[1:])
