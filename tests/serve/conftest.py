import contextlib
import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest

openai = pytest.importorskip("openai")
pytest.importorskip("fastapi")

KEY = "a-key-for-tests"
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}<tool_call>{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}<end>{% endfor %}"
    "assistant: "
)


class Server:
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
        self.url = line.split()[-1]
        self.port = int(self.url.split(":")[-1].removesuffix("/v1"))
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

    def metric(self, name):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.fetch("GET", "/metrics")[1].decode())
        return sum(each.value for own in families for each in own.samples if each.name == name)

    def wait_for(self, name, value):
        deadline = time.monotonic() + 120
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} stayed at {self.metric(name)}"
            time.sleep(0.02)


@pytest.fixture(scope="package")
def start_server(_quantized_llama, tmp_path_factory):
    servers = []

    def start(*options, prelude="", launcher=(), variables=()):
        folder = shutil.copytree(_quantized_llama, tmp_path_factory.mktemp("served") / "tiny")
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        servers.append(Server(folder, options, prelude, launcher, variables))
        return servers[-1]

    yield start
    for each in servers:
        if each.process.poll() is None:
            for child in psutil.Process(each.process.pid).children():
                child.kill()
        each.process.kill()
        each.process.communicate()
