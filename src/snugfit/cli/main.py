"""The `snugfit` command. Each verb imports torch only when it runs, so that `--help` is quick."""

import os
import sys
import traceback
import warnings
from typing import Annotated

import typer

from snugfit import __version__
from snugfit.cli import cache, devices, evaluate, export, plan, quantize, run, serve, terminal, train
from snugfit.cli.options import Verbose, command
from snugfit.io.streams import open_missing_streams
from snugfit.spec.errors import ResultWarning, SnugfitError, summarize

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_VERBS = {
    "run": run.run,
    "serve": serve.serve,
    "plan": plan.plan,
    "quantize": quantize.quantize,
    "eval": evaluate.evaluate,
    "train": train.train,
    "export": export.export,
}
for _verb, _function in _VERBS.items():
    app.command(_verb)(command(_verb, _function))
app.command("devices")(devices.devices)
app.add_typer(cache.app, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"snugfit {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
    verbose: Verbose = False,
) -> None:
    """Make a Hugging Face model fit the memory you have."""


def main(arguments: list[str] | None = None) -> None:
    open_missing_streams()
    arguments = sys.argv[1:] if arguments is None else arguments
    verbose = "--verbose" in arguments
    if not verbose:
        # Other libraries' advice is about code that the user did not write.
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    with warnings.catch_warnings():
        if not verbose:
            warnings.simplefilter("ignore")
            warnings.filterwarnings("once", module=r"snugfit\.", category=UserWarning)
            warnings.showwarning = lambda message, *_, **__: terminal.tell(f"warning: {message}")
        warnings.simplefilter("ignore", ResultWarning)
        try:
            app(arguments, prog_name="snugfit")
        except Exception as error:
            if verbose:
                traceback.print_exc()
            terminal.tell(f"error: {_explain(error)}")
            sys.exit(error.exit_code if isinstance(error, SnugfitError) else 1)


def _explain(error: Exception) -> str:
    if isinstance(error, SnugfitError):
        return str(error)
    return f"{type(error).__name__}: {summarize(error)} (--verbose shows where it happened.)"
