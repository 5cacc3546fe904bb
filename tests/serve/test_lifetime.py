"""Clients that leave, full queues, dying engines and SIGTERM."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial

import openai
import psutil
import pytest
from launching import LOOPBACK, rank_variables, ranks, torchrun

from anybit import Engine, SamplingParams

# Steps wait while the file `pause` exists, and fail while `broken` does, or once for `glitch`.
# They give NaN while `nan` exists. Tokenizing waits while `slow` exists.
PRELUDE = """
import pathlib, time
from anybit.backends.cpu.program import NativeProgram
from anybit.engine.core import Core
folder, step, run = pathlib.Path(sys.argv[2]), Core._step, NativeProgram.run
def slow_step(self):
    time.sleep(0.002)
    if not (folder / "pause").exists() or not self.scheduler.running:
        step(self)
def faulty_run(*arguments):
    if (folder / "glitch").exists() or (folder / "broken").exists():
        (folder / "glitch").unlink(missing_ok=True)
        raise RuntimeError("The device fell off the bus")
    return run(*arguments) + (float("nan") if (folder / "nan").exists() else 0)
Core._step, NativeProgram.run = slow_step, faulty_run
from anybit.engine.text.tokenizer import Tokenizer
encode = Tokenizer.encode
def slow_encode(*arguments, **options):
    while (folder / "slow").exists():
        time.sleep(0.01)
    return encode(*arguments, **options)
Tokenizer.encode = slow_encode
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


def test_requests_that_are_still_being_read_fill_the_queue_too(server):
    (server.log.parent / "slow").touch()
    with ThreadPoolExecutor(5) as pool:
        body = json.dumps(LONG | {"max_tokens": 1})
        calls = [pool.submit(server.fetch, "POST", "/v1/completions", body) for _ in range(5)]
        assert next(as_completed(calls)).result()[0] == 429
        (server.log.parent / "slow").unlink()
    assert sorted(each.result()[0] for each in calls) == [200] * 4 + [429]


def test_nan_is_the_servers_error(server):
    create = partial(server.client.completions.create, model="tiny", prompt="a")
    (server.log.parent / "nan").touch()
    with pytest.raises(openai.InternalServerError, match="NaN") as caught:
        create()
    with pytest.raises(openai.APIError, match="NaN") as streamed:
        list(create(stream=True, extra_body={"response_format": {"type": "json_object"}}))
    (server.log.parent / "nan").unlink()
    assert caught.value.status_code == 500 and streamed.value.type == "server_error"
    assert create().choices[0].text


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


# With small buffers, so that a small answer cannot all be sent.
IMPATIENT = """
import socket
from anybit.serve import server, settings
settings.PATIENCE_SECONDS, bound = 2, server._bound
def narrow(*address):
    listener = bound(*address)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    return listener
server._bound = narrow
"""


def test_quiet_clients_are_dropped_and_undrained_ones_are_told(start_server):
    server = start_server("--drain-seconds", "0", prelude=PRELUDE + IMPATIENT)
    large = LONG | {"n": 8, "logprobs": 20}
    deaf = [
        server.send("POST", "/v1/completions", json.dumps(large | {"stream": each}))
        for each in (True, False)
    ]
    with socket.create_connection(("127.0.0.1", server.port), 120) as mute:
        mute.sendall(b"POST /v1/completions HTTP/1.1\r\n")
        assert mute.recv(1) == b""
    server.wait_until(
        lambda: not any(each.raddr for each in psutil.Process(server.process.pid).net_connections())
    )
    for each in deaf:
        each.close()

    whole = hold(server)
    stream = server.client.completions.create(model="tiny", prompt="a", stream=True)
    server.process.send_signal(signal.SIGTERM)
    response = whole.getresponse()
    assert (response.status, json.load(response)["error"]["code"]) == (503, "shutting_down")
    with pytest.raises(openai.APIError, match="was shut down"):
        list(stream)
    assert server.process.wait(120) == 0 and "ERROR" not in server.log.read_text()


def split(folder, **settings):
    (folder / "split.json").write_text(json.dumps({"rank_timeout_seconds": 4} | settings))
    return "--engine-config", folder / "split.json"


@pytest.mark.slow
def test_a_split_server_outlasts_idleness_and_drains_under_torchrun(start_server, tmp_path):
    options = split(tmp_path, tensor_parallel=2)
    server = start_server(*options, prelude=PRELUDE, launcher=torchrun(2), variables=LOOPBACK)
    time.sleep(5)
    connection = hold(server, max_tokens=20)
    server.process.send_signal(signal.SIGTERM)
    with pytest.raises(ConnectionError):
        while True:
            server.fetch("GET", "/health")
    (server.log.parent / "pause").unlink()
    params = SamplingParams(max_tokens=20, ignore_eos=True)
    (alone,) = Engine.from_pretrained(server.log.parent).generate("a", params)
    assert json.load(connection.getresponse())["choices"][0]["text"] == alone.text
    server.process.wait(120)
    assert not any(each in server.log.read_text() for each in ("anybit: ", "forcefully"))


@pytest.mark.slow
def test_an_idle_server_notices_a_lost_rank(start_server, _quantized_llama, tmp_path):
    options, (first, second) = split(tmp_path, pipeline_parallel=2), rank_variables(2)
    with ranks([second], "-m", "anybit", "serve", _quantized_llama, *options) as (follower,):
        server = start_server(*options, variables=first)
        assert server.client.completions.create(model="tiny", prompt="a").choices[0].text
        follower.kill()
    server.wait_until(lambda: server.fetch("GET", "/health")[0] == 503)
    with pytest.raises(openai.InternalServerError, match="lost another rank"):
        server.client.completions.create(model="tiny", prompt="a")
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(120) == 0


def test_a_busy_port_is_named_before_the_model_loads(capsys):
    from anybit.cli import main

    previous = signal.getsignal(signal.SIGTERM)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "./absent", "--port", str(taken.getsockname()[1])]) == 1
    signal.signal(signal.SIGTERM, previous)
    assert "Choose another --host or --port" in capsys.readouterr().err
