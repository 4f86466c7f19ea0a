"""Downloads that break, a Hub that fails or changes, and no network, against a small mock of the Hub."""

import hashlib
import json
import logging
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import huggingface_hub
import pytest
import torch
import transformers
from checks import contents, edit_json, logits
from exports import export, save_adapter
from huggingface_hub import constants
from huggingface_hub.utils import _http
from safetensors.torch import load, save
from tuning import train

import snugfit
from snugfit import InputError, SnugfitError
from snugfit.data.locate import open_data
from snugfit.formats.gguf import header
from snugfit.hub import repository

NAME = "owner/tiny"
ANSWER = "run", NAME, "--prompt", "hi", "--temperature", 0, "--max-new-tokens", 8, "--json"
PACKED = "--bits", 4, "--method", "rtn"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        kind, revision, name = (*path.partition(NAME)[2].split("/", 3)[1:], "", "", "")[:3]
        self.commit = hub.head if revision in ("main", "") else revision
        files, name = hub.commits.get(self.commit), name if kind == "resolve" else "listing"
        if trouble := hub.trouble(name):
            self._send(*trouble)
        elif files is None:
            self._send(404, {"X-Error-Code": "RevisionNotFound"})
        elif kind != "resolve":
            listing = [_entry(*each) for each in files.items()]
            self._send(200, {}, json.dumps(listing if kind == "tree" else {"id": NAME, "sha": self.commit}).encode())
        elif name not in files:
            self._send(404, {"X-Error-Code": "EntryNotFound"})
        else:
            self._send_file(name, files[name])

    def _send_file(self, name, data):
        start, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
        start, stop, entry = int(start), int(last or len(data) - 1) + 1, _entry(name, data)
        headers = {
            "ETag": f'"{entry.get("lfs", entry)["oid"]}"',
            "Content-Range": f"bytes {start}-{stop - 1}/{len(data)}",
        }
        most = max(self.server.breaks_at - start, 0) if "lfs" in entry else None
        self.server.weight_bytes += len(data[start:stop][:most]) * (self.command == "GET" and "lfs" in entry)
        self._send(206 if "Range" in self.headers else 200, headers, data[start:stop], most)

    def _send(self, status, headers, body=b"", most=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), "X-Repo-Commit": self.commit, **headers}.items():
            if value is not None:
                self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:most])

    def log_message(self, *_):
        pass


def _entry(name, data):
    entry = {"type": "file", "path": name, "size": len(data)}
    entry["oid"] = hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()
    large = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return entry | ({"lfs": large} if name.endswith((".safetensors", ".gguf")) else {})


class Hub(ThreadingHTTPServer):
    """`trouble` may give a status and headers to answer with, for a file's name or for "listing"."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.head, self.trouble = {}, "", lambda name: None
        self.breaks_at, self.weight_bytes = 2**40, 0

    def push(self, files, keep=True):
        before, self.head = self.commits.get(self.head, {}) if keep else {}, f"{len(self.commits) + 10:x}" * 40
        self.commits[self.head] = {name: data for name, data in (before | files).items() if data is not None}
        return self.head

    def close(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    server = Hub()
    server.push(contents(llama))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {"ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "hf"), "HF_HUB_OFFLINE": False}
    settings["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    monkeypatch.setattr(time, "sleep", lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.01)))  # between retries
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "*")
    _http.close_session()
    yield server
    server.close()
    _http.close_session()


def other_weights(llama):
    return {
        "model.safetensors": save(
            {name: -values for name, values in load(contents(llama)["model.safetensors"]).items()}
        )
    }


def test_a_broken_download_is_explained_and_the_next_run_is_right(hub, cli, llama):
    hub.breaks_at = 100_000
    broken = cli(*ANSWER, *PACKED)
    assert (broken.code, broken.out) == (1, "")
    assert f"Downloading {NAME} failed" in broken.err
    hub.breaks_at = 2**40
    assert cli(*ANSWER, *PACKED).json["token_ids"] == cli("run", llama, *ANSWER[2:], *PACKED).json["token_ids"]


@pytest.mark.parametrize(
    ("status", "headers", "code", "message"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, 2, "is gated.*hf auth login"),
        (404, {"X-Error-Code": "RepoNotFound"}, 2, "no such model"),
        (404, {"X-Error-Code": "RevisionNotFound"}, 2, "no such revision"),
        (403, {"X-Error-Message": "Access to this resource is disabled."}, 2, "has been disabled"),
        (403, {}, 2, r"forbidden by the Hub at 127.*\(HF_ENDPOINT\)"),
        (429, {}, 1, "limiting the rate"),
        (200, {"X-Repo-Commit": None}, 1, "does not answer like a Hub"),
    ],
)
def test_each_refusal_of_the_hub_is_told_apart(hub, status, headers, code, message):
    hub.trouble = lambda name: (status, headers)
    with pytest.raises(SnugfitError, match=message) as caught:
        snugfit.plan(NAME)
    assert caught.value.exit_code == code


def test_waits_for_the_hub_are_shown(hub, request):
    logger = logging.getLogger("huggingface_hub")
    request.addfinalizer(lambda level=logger.level: logger.setLevel(level))
    logger.setLevel(logging.ERROR)  # as the command has it
    refusals = [(429, {"RateLimit": '"api";r=0;t=1'})] * 2
    hub.trouble = lambda name: refusals.pop() if refusals and name == "model.safetensors" else None
    with pytest.warns(UserWarning, match="Waiting for the Hub"):
        snugfit.plan(NAME)


@pytest.mark.sample(2)
@pytest.mark.parametrize("status", [429, 500])
@pytest.mark.parametrize("failing", ["listing", "chat_template.jinja", "generation_config.json"])
def test_a_failing_hub_never_means_that_a_file_is_absent(hub, llama, tmp_path, failing, status):
    hub.trouble = lambda name: name == failing and (status, {})
    with pytest.raises(SnugfitError, match=f"HTTP {status}"):
        snugfit.quantize(NAME, tmp_path / "out", method="rtn")
    hub.trouble = lambda name: None
    found = contents(snugfit.quantize(NAME, tmp_path / "out", method="rtn").path)
    assert found.keys() > contents(llama).keys() - {"model.safetensors"}


def test_a_warm_cache_needs_no_network(hub, cli, tmp_path, monkeypatch, llama):
    hub.push({"generation_config.json": None})  # that a file is absent must be remembered too
    expected = cli(*ANSWER, *PACKED).json["token_ids"]
    hub.push(other_weights(llama))
    assert snugfit.plan(NAME).fits  # which must not leave the cache at a commit that has no weights
    hub.close()
    assert cli(*ANSWER, *PACKED).json["token_ids"] == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert cli("export", NAME, "-o", tmp_path / "out", "--format", "gguf").code == 0
    cold = cli("plan", "owner/other")
    assert (cold.code, "out of reach" in cold.err) == (2, True)


def test_a_new_readme_costs_no_quantizing_and_new_weights_no_resume(hub, cli, cache, pairs, tmp_path, llama):
    options, first = {"bits": 4, "method": "rtn", "dtype": "auto"}, hub.head
    train(NAME, pairs, run := tmp_path / "run", steps=1, **options)
    hub.push({"README.md": b"A typo is mended."})
    assert train(NAME, pairs, run, steps=2, **options).steps == 2
    assert cli(*ANSWER, *PACKED).code == 0
    expected = logits(snugfit.load(NAME, adapter=run))
    hub.push({"config.json": json.dumps(json.loads(contents(llama)["config.json"]) | {"rms_norm_eps": 0.1}).encode()})
    assert torch.equal(logits(snugfit.load(NAME, adapter=run)), expected)
    hub.push(other_weights(llama))
    assert torch.equal(logits(snugfit.load(NAME, adapter=run)), expected)
    assert train(NAME, pairs, run, steps=3, **options).steps == 3
    assert len(list(cache.glob("*/snugfit.json"))) == 1
    assert torch.equal(logits(snugfit.load(NAME, revision=first)), logits(snugfit.load(llama)))
    with pytest.raises(InputError, match="--force-adapter"):
        snugfit.load(NAME, adapter=run, revision="main")


def test_an_adapter_from_peft_runs_at_the_revision_that_it_names(hub, llama, tmp_path):
    expected = logits(snugfit.load(llama, adapter=(adapter := save_adapter(llama, tmp_path / "adapter"))))
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=NAME, revision=hub.head)
    hub.push(other_weights(llama))
    assert torch.equal(logits(snugfit.load(NAME, adapter=adapter)), expected)


@pytest.mark.parametrize("verb", [snugfit.plan, snugfit.load])
def test_a_checkpoint_that_cannot_be_read_is_refused_before_its_download(hub, llama, verb):
    config = json.loads(contents(llama)["config.json"])
    hub.push({"config.json": json.dumps(config | {"num_hidden_layers": 3}).encode()})
    with pytest.raises(InputError, match=r"holds model\.layers\.3.*config leaves out"):
        verb(NAME)
    assert 0 < hub.weight_bytes < 10_000


def test_a_config_with_no_dtype_takes_that_of_the_weights(hub, llama):
    files = contents(llama)
    config = {key: value for key, value in json.loads(files["config.json"]).items() if key != "dtype"}
    halved = {name: values.bfloat16() for name, values in load(files["model.safetensors"]).items()}
    hub.push({"config.json": json.dumps(config).encode(), "model.safetensors": save(halved)})
    assert snugfit.plan(NAME).anatomy.dtype == "bfloat16"
    assert hub.weight_bytes < 10_000
    assert snugfit.load(NAME).dtype == torch.bfloat16


def test_a_file_too_large_for_the_client_comes_in_ranges_and_resumes(hub, llama, monkeypatch):
    monkeypatch.setattr(constants, "MAX_HTTP_DOWNLOAD_SIZE", 50_000)
    monkeypatch.setattr(repository, "RESUMED_BYTES", 50_000)
    monkeypatch.setattr(repository, "RANGE_BYTES", 70_000)
    weights, hub.breaks_at = (llama / "model.safetensors").read_bytes(), 300_000
    with pytest.raises(SnugfitError, match="Downloading"):
        snugfit.load(NAME, bits="none", context=64)
    hub.breaks_at, hub.weight_bytes = 2**40, 0
    found = logits(snugfit.load(NAME, bits="none", context=64))
    assert hub.weight_bytes <= len(weights) - 280_000
    assert torch.equal(found, logits(snugfit.load(llama, bits="none", context=64)))


def test_a_run_whose_dataset_has_changed_goes_on_at_the_commit_that_it_began_with(hub, cli, llama, tmp_path):
    first = hub.push({"train.jsonl": b'{"text": "one two three"}\n' * 4}, keep=False)
    line = "train", llama, "-o", tmp_path / "run", "--context", 16, "--batch", 1, "--data"
    assert cli(*line, NAME, "--steps", 1).code == 0
    hub.push({"train.jsonl": b'{"text": "four five six"}\n' * 4})
    assert f"--data {NAME}@{first}" in " ".join(cli(*line, NAME, "--steps", 2).err.split())
    assert cli(*line, f"{NAME}@{first}", "--steps", 2).code == 0


def test_a_dataset_is_read_whole_or_not_at_all(hub, monkeypatch):
    def texts(name=NAME):
        return [example.text for example in open_data(name)]

    hub.push(
        {f"{name}.jsonl": b'{"text": "%b"}' % name.encode() for name in ("train-1", "train-2", "test")}, keep=False
    )
    hub.trouble = lambda name: name == "train-2.jsonl" and (500, {})
    with pytest.raises(SnugfitError, match="HTTP 500"):
        texts()
    with monkeypatch.context() as offline, pytest.raises(InputError, match="out of reach"):
        offline.setattr(constants, "HF_HUB_OFFLINE", True) or texts()
    hub.trouble = lambda name: None
    assert texts() == ["train-1", "train-2"]
    hub.close()
    assert texts() == ["train-1", "train-2"]
    with pytest.raises(InputError, match="out of reach"):
        texts(f"{NAME}:test")


def test_from_pretrained_finds_a_stored_model_on_the_hub(hub, stored, tmp_path):
    files = {place + name: data for name, data in contents(stored).items() for place in ("", "inner/")}
    commit = hub.push(files | {"inner/consolidated.safetensors": b"the same weights for another program"}, keep=False)
    for options in ({}, {"revision": commit, "cache_dir": tmp_path / "other", "subfolder": "inner", "token": "t"}):
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME, **options)
        assert (model.snugfit_plan.bits, model.name_or_path) == (4, NAME)
    fetched = {path.name for path in (tmp_path / "other").glob("*/snapshots/*/inner/*")}
    assert fetched == contents(stored).keys()


def test_only_the_named_gguf_file_is_downloaded_and_only_to_run(hub, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(header, "PIECE_BYTES", 4096)
    path = export(llama, tmp_path / "tiny.gguf", bits=8).path
    others = dict.fromkeys(["tiny-Q4_0.gguf", "tiny-IQ4_NL.gguf", "tiny-UD-Q8_0_XL.gguf", "mmproj-Q8_0.gguf"], b"x")
    hub.push(others | {"Q8_0/tiny.q8_0.gguf": path.read_bytes()}, keep=False)
    plan = snugfit.plan(f"{NAME}:Q8_0")
    assert (plan.kept, plan.bits, plan.first_run.download_bytes) == ("keep", 8, path.stat().st_size)
    assert hub.weight_bytes < path.stat().st_size / 4
    with pytest.raises(InputError, match=r"no file for Q4_K_M. It has Q8_0/tiny.q8_0.gguf, tiny-IQ4_NL.gguf"):
        snugfit.plan(f"{NAME}:Q4_K_M")
    expected = logits(snugfit.load(path))
    assert torch.equal(logits(snugfit.load(f"{NAME}:Q8_0")), expected)
    assert [each.name for each in (tmp_path / "hf").glob("*/snapshots/**/*.gguf")] == ["tiny.q8_0.gguf"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(logits(snugfit.load(f"{NAME}:Q8_0")), expected)


def test_a_model_that_is_there_both_whole_and_split_is_taken_whole(hub, llama, tmp_path):
    path = export(llama, tmp_path / "tiny.gguf", bits=8).path
    others = ["tiny-Q8_0-00001-of-00002.gguf", "tiny-Q8_0-00002-of-00002.gguf", "mtp-tiny-Q8_0.gguf"]
    hub.push(dict.fromkeys(others, b"x") | {"tiny-Q8_0.gguf": path.read_bytes()}, keep=False)
    assert snugfit.plan(f"{NAME}:Q8_0").first_run.download_bytes == path.stat().st_size


def test_a_download_that_the_disk_cannot_hold_is_not_begun(hub, monkeypatch):
    plan = snugfit.plan(NAME, bits=4, method="rtn")
    needs, sent = plan.first_run, hub.weight_bytes
    assert needs.download_bytes == len(hub.commits[hub.head]["model.safetensors"])
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=needs.disk_bytes - 1))
    with pytest.raises(SnugfitError, match=r"Downloading owner/tiny needs .* for the quantized model"):
        snugfit.load(NAME, bits=4, method="rtn")
    assert hub.weight_bytes == sent
    assert snugfit.load(NAME, bits="none").snugfit_plan.fits
