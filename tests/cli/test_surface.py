"""What the docs promise to programs: the functions, their keywords, the flags and the JSON fields."""

import inspect
import json
import os
from pathlib import Path

import pytest
import typer

import snugfit
from snugfit.cli.main import app
from snugfit.spec.declarations import REQUIRED, options_of

SNAPSHOT = Path(__file__).with_name("surface.json")
REFERENCE = Path(__file__).parents[2] / "docs" / "python.md"
FUNCTIONS = {
    "load": "load",
    "plan": "plan",
    "quantize": "quantize",
    "eval": "evaluate",
    "train": "train",
    "export": "export",
}


def keywords(function):
    """Each as `name=default`, with a `*` before those that can only be named."""
    found = []
    for each in inspect.signature(function).parameters.values():
        found += ["*"] * (each.kind == each.KEYWORD_ONLY and "*" not in found)
        default = "" if each.default is each.empty else "=..." if each.name == "progress" else f"={each.default!r}"
        found += ["**" * (each.kind == each.VAR_KEYWORD) + each.name + default] * (each.name != "self")
    return found


def signatures():
    found = {
        name: getattr(snugfit, name) for name in (*FUNCTIONS.values(), "quantize_module", "SnugfitConfig", "Engine")
    }
    found |= {f"Engine.{name}": getattr(snugfit.Engine, name) for name in ("chat", "stream", "submit", "generate")}
    found |= {f"Progress.{name}": each for name, each in vars(snugfit.Progress).items() if not name.startswith("_")}
    return {name: keywords(function) for name, function in found.items() if callable(function)}


def flags(command, name="snugfit"):
    found = {name: sorted(flag for param in command.params for flag in (*param.opts, *param.secondary_opts))}
    for verb, each in getattr(command, "commands", {}).items():
        found |= flags(each, f"{name} {verb}")
    return found


def test_the_surface_is_that_of_the_snapshot(cli, llama, stored, pairs, tmp_path):
    """To add to it on purpose, run this with UPDATE_SURFACE=1. Anything that goes needs a line in CHANGELOG.md."""
    runs = {
        "plan": [llama],
        "run": [stored, "--prompt", "a", "--max-new-tokens", 1],
        "quantize": [llama, "-o", tmp_path / "q", "--method", "rtn"],
        "eval": [stored, "--text", pairs],
        "train": [stored, "--data", pairs, "-o", tmp_path / "t", "--steps", 1],
        "export": [stored, "-o", tmp_path / "e", "--format", "hf"],
    }
    errors = snugfit.SnugfitError, snugfit.InputError, snugfit.DoesNotFitError
    surface = {
        "names": sorted(snugfit.__all__),
        "exit codes": [f"{error.__name__}={error.exit_code}" for error in errors],
        **signatures(),
        **flags(typer.main.get_command(app)),
        **{f"{verb} --json": sorted(cli(verb, *more, "--json").json) for verb, more in runs.items()},
    }
    surface = {name: " ".join(items) for name, items in surface.items()}
    if os.environ.get("UPDATE_SURFACE"):
        SNAPSHOT.write_text(json.dumps(surface, indent=1) + "\n")
    assert surface == json.loads(SNAPSHOT.read_text())


@pytest.mark.parametrize("verb", FUNCTIONS)
def test_each_function_takes_its_verbs_options_with_their_defaults(verb):
    parameters = inspect.signature(getattr(snugfit, FUNCTIONS[verb])).parameters
    found = {name: REQUIRED if each.default is each.empty else each.default for name, each in parameters.items()}
    declared = {option.name: option.defaults.get(verb, option.default) for option in options_of(verb)}
    only_python = {"model", "progress"} | ({"forward_tokens"} if verb == "plan" else set())
    assert {name: default for name, default in found.items() if name not in only_python} == declared


def test_the_python_reference_has_every_signature_as_it_is():
    text = " ".join(REFERENCE.read_text().split())
    written = {name: f"{name}({', '.join(items)})" for name, items in signatures().items()}
    assert [each for each in written.values() if each not in text] == []
