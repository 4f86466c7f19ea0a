"""Starts `snugfit serve` as a process of its own."""

import http.client
import json
import re
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass

import openai
from checks import command


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    plan: dict
    key: str

    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, timeout=120)

    def send(self, path, body=None, **headers):
        """The connection, whose response has not been read."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=120)
        usual = {"content-type": "application/json", "authorization": f"Bearer {self.key}"}
        given = usual | {name.replace("_", "-"): value for name, value in headers.items()}
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(given.pop("method", "GET" if body is None else "POST"), path, data, given)
        return connection

    def fetch(self, path, body=None, **headers):
        with (connection := self.send(path, body, **headers)).getresponse() as response:
            found = response.status, response.read().decode(), response.headers
        connection.close()
        return found

    def metric(self, name):
        return float(re.search(rf"^{re.escape(name)} (\S+)$", self.fetch("/metrics")[1], re.MULTILINE)[1])

    def wait_for(self, name, value):
        deadline = time.monotonic() + 60
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} stays {self.metric(name)}"
            time.sleep(0.01)


@contextmanager
def serving(model, *options, key="secret"):
    line = command("serve", model, "--port", 0, "--api-key", key, "--json", *options)
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = json.loads(process.stdout.readline())
            yield Server(process, ready["url"], ready["plan"], key)
        finally:
            process.kill()
