"""Clients that leave, full queues, dying engines and SIGTERM."""

import json
import signal
import socket

import openai
import pytest

# Steps wait while the file `pause` exists, and fail while `broken` does, or once for `glitch`.
PRELUDE = """
import pathlib, time
from anybit.engine.batcher import Batcher
folder, step = pathlib.Path(sys.argv[2]), Batcher._step
def slow_step(self):
    time.sleep(0.002)
    if (folder / "glitch").exists() or (folder / "broken").exists():
        (folder / "glitch").unlink(missing_ok=True)
        raise RuntimeError("The device fell off the bus")
    if not (folder / "pause").exists() or not self.scheduler.running:
        step(self)
Batcher._step = slow_step
"""
LONG = {"model": "tiny", "prompt": "a", "max_tokens": 200, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(start_server):
    return start_server("--max-queue", "4", prelude=PRELUDE)


def hold(server, **options):
    """Starts a request that stays in the batch until `pause` is removed."""
    (server.log.parent / "pause").touch()
    connection = server.send("POST", "/v1/completions", json.dumps(LONG | options))
    server.wait_for("anybit_running", options.get("n", 1))
    return connection


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_place_and_its_cache(server, stream):
    connection = hold(server, n=4, stream=stream)
    assert server.metric("anybit_cache_blocks_used") > 0
    with pytest.raises(openai.RateLimitError, match="queue is full"):
        server.client.completions.create(model="tiny", prompt="a")
    connection.close()
    server.wait_for("anybit_cache_blocks_used", 0)
    (server.log.parent / "pause").unlink()
    assert server.client.completions.create(model="tiny", prompt="a").choices[0].text


def test_a_client_that_never_reads_holds_nobody_up(server):
    stalled = hold(server, n=2, stream=True, logprobs=20)
    stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    (server.log.parent / "pause").unlink()
    assert server.client.completions.create(model="tiny", prompt="a").choices[0].text
    server.wait_for("anybit_cache_blocks_used", 0)
    stalled.close()
    assert "Traceback" not in server.log.read_text()


def test_one_failed_step_is_survived_and_a_dead_engine_is_reported(server):
    for fault, health in (("glitch", 200), ("broken", 503)):
        connection = hold(server)
        (server.log.parent / fault).touch()
        (server.log.parent / "pause").unlink()
        response = connection.getresponse()
        assert response.status == 503 and b"fell off the bus" in response.read()
        status, _ = server.fetch("POST", "/v1/completions", json.dumps(LONG | {"max_tokens": 1}))
        assert status == server.fetch("GET", "/health")[0] == health


def test_sigterm_lets_running_requests_finish(start_server):
    server = start_server(prelude=PRELUDE)
    connection = hold(server)
    server.process.send_signal(signal.SIGTERM)
    with pytest.raises(ConnectionError):
        while True:
            server.fetch("GET", "/health")
    (server.log.parent / "pause").unlink()
    assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 200
    assert server.process.wait(120) == 0


def test_a_busy_port_is_named_before_the_model_loads(capsys):
    from anybit.cli import main

    previous = signal.getsignal(signal.SIGTERM)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "./absent", "--port", str(taken.getsockname()[1])]) == 1
    signal.signal(signal.SIGTERM, previous)
    assert "Choose another --host or --port" in capsys.readouterr().err
