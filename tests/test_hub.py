"""Downloads that break, gated models and no network, against a small stand-in for the Hub."""

import hashlib
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from checks import command, contents

COMMIT, NAME = "a" * 40, "owner/tiny"
ANSWER = "run", NAME, "--prompt", "hi", "--temperature", 0, "--max-new-tokens", 8, "--json"


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        name = path.split("/", 5)[-1]
        if path.startswith("/api/"):
            listing = [
                {"type": "file", "path": each, "size": len(data), "oid": _tag(data)} for each, data in files.items()
            ]
            info = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": each} for each in files]}
            self._send(200, json.dumps(listing if "/tree/" in path else info).encode())
        elif self.server.gated and name != "README.md":
            self._send(401, b"", {"X-Error-Code": "GatedRepo"})
        elif name not in files:
            self._send(404, b"", {"X-Error-Code": "EntryNotFound"})
        else:
            data, start = files[name], int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
            headers = {"ETag": f'"{_tag(data)}"', "Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"}
            most = max(self.server.breaks_at - start, 0) if name == "model.safetensors" else len(data)
            self._send(206 if start else 200, data[start:], headers, most)

    def _send(self, status, body, headers=None, most=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:most])

    def log_message(self, *_):
        pass


def _tag(data):
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


@pytest.fixture
def hub(llama, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.gated, server.breaks_at = contents(llama), False, 2**40
        threading.Thread(target=server.serve_forever, daemon=True).start()
        own = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "NO_PROXY": "*",
        }

        def run(*arguments, line=command, **more):
            inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
            return subprocess.run(
                line(*arguments), env=inherited | own | more, capture_output=True, text=True, timeout=280
            )

        server.run = run
        yield server
        server.shutdown()


def tokens(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["token_ids"]


def test_a_broken_download_is_explained_and_the_next_run_is_right(hub, cli, llama):
    hub.breaks_at = 100_000
    broken = hub.run(*ANSWER, "--bits", 4)
    assert (broken.returncode, broken.stdout) == (1, "")
    assert f"Downloading {NAME} failed" in broken.stderr
    hub.breaks_at = 2**40
    assert tokens(hub.run(*ANSWER, "--bits", 4)) == cli("run", llama, *ANSWER[2:], "--bits", 4).json["token_ids"]


def test_a_gated_model_says_what_to_do(hub):
    hub.gated = True
    result = hub.run(*ANSWER)
    assert result.returncode == 2
    assert "gated" in result.stderr
    assert "hf auth login" in result.stderr


def test_a_warm_cache_needs_no_network(hub, tmp_path):
    del hub.files["generation_config.json"]  # that a file is absent must be remembered too
    expected = tokens(hub.run(*ANSWER, "--bits", 4))
    hub.shutdown()
    hub.server_close()
    assert tokens(hub.run(*ANSWER, "--bits", 4)) == expected
    assert hub.run("export", NAME, "-o", tmp_path / "out", "--format", "gguf", HF_HUB_OFFLINE="1").returncode == 0
    cold = hub.run("plan", "owner/other", HF_HUB_OFFLINE="1")
    assert (cold.returncode, "out of reach" in cold.stderr) == (2, True)


def test_from_pretrained_finds_a_stored_model_on_the_hub(hub, stored, tmp_path):
    hub.files = {place + name: data for name, data in contents(stored).items() for place in ("", "inner/")}
    hub.files["inner/consolidated.safetensors"] = b"the same weights for another program"
    script = f"""
import snugfit, transformers
for options in ({{}}, {{"revision": "{COMMIT}", "cache_dir": "{tmp_path}/other", "subfolder": "inner", "token": "t"}}):
    model = transformers.AutoModelForCausalLM.from_pretrained("{NAME}", **options)
    print(model.snugfit_plan.bits, model.name_or_path)
"""
    result = hub.run("-c", script, line=lambda *arguments: [command()[0], *arguments])
    assert result.stdout == 2 * f"4 {NAME}\n", result.stderr
    fetched = {path.name for path in (tmp_path / "other").glob("*/snapshots/*/inner/*")}
    assert fetched == contents(stored).keys()
