import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from unittest.mock import Mock, patch

import psutil
import pytest

openai = pytest.importorskip("openai")
pytest.importorskip("starlette")
pytest.importorskip("uvicorn")

KEY = "a-key-for-tests"
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<end>{% endfor %}assistant: "
)


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}/v1"
        self.client = openai.OpenAI(
            base_url=self.url, api_key=KEY, max_retries=0, timeout=120,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )  # fmt: skip

    def send(self, method, path, body=None, headers=None):
        """Returns the connection, with the response still to read."""
        from http.client import HTTPConnection

        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.request(method, path, body, {"Authorization": f"Bearer {KEY}"} | (headers or {}))
        return connection

    def fetch(self, *request, **options):
        with contextlib.closing(self.send(*request, **options)) as connection:
            response = connection.getresponse()
            return response.status, response.read()

    def post(self, path, **fields):
        status, data = self.fetch("POST", path, json.dumps(fields))
        return status, json.loads(data)

    def metric(self, name):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.fetch("GET", "/metrics")[1].decode())
        return sum(each.value for own in families for each in own.samples if each.name == name)

    def wait_for(self, name, value):
        self.wait_until(lambda: self.metric(name) == value)

    def wait_until(self, holds):
        deadline = time.monotonic() + 120
        while not holds():
            assert time.monotonic() < deadline
            time.sleep(0.02)


class Server(Client):
    """A real `anybit serve`, on a free port of this machine."""

    def __init__(self, folder, options, prelude, launcher, variables):
        code = f"import sys\n{prelude}\nfrom anybit.cli import main\nsys.exit(main(sys.argv[1:]))"
        command = [*launcher, sys.executable, "-c", code, "serve", folder, "--port", "0", *options]
        self.log = folder / "log"
        with self.log.open("w") as log:
            own = {"ANYBIT_API_KEY": KEY, "ANYBIT_NUM_THREADS": "1"} | dict(variables)
            self.process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | own
            )
        line = self.process.stdout.readline()
        assert line.startswith("Serving tiny at http://127.0.0.1:"), self.log.read_text()
        super().__init__(int(line.split(":")[-1].strip().removesuffix("/v1")))


class InProcess(Client):
    """The same command on a thread of this process, which starts far sooner."""

    def __init__(self, arguments):
        from anybit.cli.arguments import parse_arguments
        from anybit.cli.commands.serve import execute
        from anybit.serve import server

        started, run = Future(), server._Server.run

        def announce(own, sockets):
            started.set_result((own, sockets[0].getsockname()[1]))
            run(own, sockets)

        def work():
            try:
                execute(parse_arguments(["serve", *map(str, arguments), "--port", "0"]))
            except BaseException as error:
                started.set_exception(error)

        with patch.object(server._Server, "run", announce):
            self._thread = threading.Thread(target=work, daemon=True)
            self._thread.start()
            self._server, port = started.result(300)
        self.pool = self._server._service.pool
        super().__init__(port)

    def stop(self):
        self._server.should_exit = self._server.force_exit = True
        self._thread.join(120)


@pytest.fixture(scope="package")
def tiny(_quantized_llama, tmp_path_factory):
    """A model's folder, which is served as "tiny"."""
    folder = shutil.copytree(_quantized_llama, tmp_path_factory.mktemp("served") / "tiny")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    """Starts `anybit serve` with these arguments, until the module's tests are over."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch("anybit.serve.server.signal", Mock()))  # for the main thread only
        stack.enter_context(pytest.MonkeyPatch.context()).setenv(
            "ANYBIT_CACHE", str(tmp_path_factory.mktemp("cache"))
        )

        def start(*arguments, key=KEY):
            server = InProcess([*arguments, *["--api-key", key] * bool(key)])
            stack.callback(server.stop)
            return server

        yield start


@pytest.fixture(scope="package")
def start_server(tiny, tmp_path_factory):
    servers = []

    def start(*options, prelude="", launcher=(), variables=()):
        folder = shutil.copytree(tiny, tmp_path_factory.mktemp("served") / "tiny")
        servers.append(Server(folder, options, prelude, launcher, variables))
        return servers[-1]

    yield start
    for each in servers:
        if each.process.poll() is None:
            for child in psutil.Process(each.process.pid).children():
                child.kill()
        each.process.kill()
        each.process.communicate()
