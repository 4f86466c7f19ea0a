"""Makes a verb's command from the options that spec/declarations.py gives it."""

from collections.abc import Callable, Mapping
from inspect import Parameter, Signature
from typing import Annotated, Any

import typer

from snugfit.cli.config import apply_config
from snugfit.spec.declarations import REQUIRED, RUN, TRAIN, options_of
from snugfit.spec.errors import InputError

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A Hugging Face id, a folder, a GGUF file, or owner/repo:Q4_K_M.")
]
Question = Annotated[
    str | None,
    typer.Argument(metavar="[PROMPT]", help="Answer this, followed by any piped input, and exit. Without it, chat."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show tracebacks and other libraries' warnings.")]
Config = Annotated[
    str | None,
    typer.Option(metavar="FILE", is_eager=True, callback=apply_config, help="Options from a YAML, TOML or JSON file."),
]
Keywords = dict[str, Any]  # MODEL and the verb's options, under the names that its Python function has


def command(verb: str, function: Callable[[Keywords, bool], None]) -> Callable[..., None]:
    """`function` gets the keywords, and whether --json was given."""

    def run(context_: typer.Context, json: bool, verbose: bool, config: None = None, **keywords: Any) -> None:
        _prefer_command_line(keywords, context_.default_map or {})
        function(keywords, json)

    declared: list[tuple[str, Any, Any]] = [("context_", typer.Context, REQUIRED), ("model", Model, REQUIRED)]
    declared += [("question", Question, None)] * (verb == RUN)
    for option in options_of(verb):
        flags = option.flags or ("--" + option.name.replace("_", "-"),)
        info = typer.Option(*flags, metavar=option.metavar, help=option.helps.get(verb, option.help))
        declared.append((option.name, Annotated[option.kind | None, info], option.defaults.get(verb, option.default)))
    declared += [*[("config", Config, None)] * (verb == TRAIN), ("json", Json, False), ("verbose", Verbose, False)]
    parameters = [
        Parameter(
            name, Parameter.KEYWORD_ONLY, annotation=kind, default=Parameter.empty if usual is REQUIRED else usual
        )
        for name, kind, usual in declared
    ]
    vars(run)["__signature__"], run.__doc__ = Signature(parameters), function.__doc__
    run.__annotations__ = {name: kind for name, kind, _ in declared}
    return run


def _prefer_command_line(keywords: Keywords, from_file: Mapping[str, Any]) -> None:
    """--steps and --epochs exclude each other, so one on the command line replaces the other in a config file."""
    filed = {"steps", "epochs"} & from_file.keys()
    if filed and keywords["steps"] is not None and keywords["epochs"] is not None:
        if len(filed) > 1:
            raise InputError("The config gives both steps and epochs.")
        keywords[filed.pop()] = None
