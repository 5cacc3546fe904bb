"""Starts real ranks, which talk over loopback."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def torchrun(count):
    """The start of a command, to be followed by a program and its arguments."""
    options = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}", "--no-python"
    return [sys.executable, "-m", "torch.distributed.run", *options]


def rank_variables(count):
    """What torchrun would set for each. Without it, nobody ends the survivors of a lost rank."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    shared = LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": str(count)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


@contextmanager
def ranks(variables, *arguments):
    """Starts Python with these arguments, once for each set of variables."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, *map(str, arguments)]
    started = [
        subprocess.Popen(command, env=os.environ | each, text=True, **pipes) for each in variables
    ]
    try:
        yield started
    finally:
        for each in started:
            with each:
                each.kill()
