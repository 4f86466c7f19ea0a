import gc
import json
import re
import shutil
from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import settings
from tiny import save_tiny
from tuning import write_pairs

import snugfit
from snugfit.backends import registry
from snugfit.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Reasons to skip that installing something cannot remove.
HARDWARE = re.compile(r"this processor has no|needs AVX2|no vector kernel|(no|only one) \w+ device|a mount namespace")


def pytest_addoption(parser):
    parser.addoption("--require-tools", action="store_true", help="fail a test that skips for want of a tool")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Gives the cases that a `sample` mark leaves out the mark `full`."""
    seen = Counter()
    for item in items:
        if (sample := item.get_closest_marker("sample")) and not item.get_closest_marker("full"):
            if seen[item.function] % sample.args[0]:
                item.add_marker(pytest.mark.full)
            seen[item.function] += 1


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    # Every plan collects garbage. Skipping what imports and earlier tests have left saves 0.3 s or more each time.
    gc.collect()
    gc.freeze()


def fail_if_a_tool_is_missing(report, config):
    if report.skipped and config.getoption("--require-tools") and not HARDWARE.search(reason := str(report.longrepr)):
        report.outcome, report.longrepr = "failed", f"Skipped for want of a tool: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_if_a_tool_is_missing((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_if_a_tool_is_missing((yield), collector.config)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each test has an empty cache of its own."""
    monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def no_accelerators(monkeypatch):
    """Outside tests/accelerators, `--device auto` means the host, here and in child processes."""
    monkeypatch.setattr(registry, "accelerator_backends", list)
    for backend in registry.VENDORS:
        monkeypatch.setenv(backend.visible_variable, "")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny checkpoint that tests share, and must not change."""
    folder = tmp_path_factory.mktemp("llama")
    save_tiny(folder)
    return folder


@pytest.fixture(scope="session")
def stored(llama, tmp_path_factory):
    """The same at 4 bits."""
    return snugfit.quantize(llama, tmp_path_factory.mktemp("stored") / "model", device="cpu").path


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """A few examples to train on."""
    return write_pairs(tmp_path_factory.mktemp("data") / "pairs.jsonl")


@pytest.fixture
def own(tmp_path):
    """Copies a shared folder, for a test to change."""
    return lambda folder: shutil.copytree(folder, tmp_path / "own")


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Runs the command in this process."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code, *capsys.readouterr())

    return run
