"""`snugfit cache`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from snugfit.backends.startup import import_torch
from snugfit.cli import options, terminal
from snugfit.spec.errors import InputError
from snugfit.spec.sizes import format_size

if TYPE_CHECKING:
    from snugfit.formats.stored.model_cache import CacheEntry

app = Typer(
    help="List or remove the quantized models that snugfit has kept.", no_args_is_help=True, rich_markup_mode=None
)


@app.command("list")
def list_models(json: options.Json = False, verbose: options.Verbose = False) -> None:
    """Show what the cache holds."""
    import_torch()
    from snugfit.formats.stored.model_cache import cache_root, list_entries

    entries = list_entries()
    if json:
        terminal.show_json(
            {"folder": str(cache_root()), "entries": [asdict(e) | {"path": str(e.path)} for e in entries]}
        )
        return
    if entries:
        terminal.show(
            *terminal.table([("Id", "Model", "Bits", "Method", "Size", "State"), *map(_row, entries)], "<<><><")
        )
    terminal.show(f"{format_size(sum(entry.size_bytes for entry in entries))} in {cache_root()}")


@app.command("remove")
def remove(
    names: Annotated[list[str] | None, Argument(metavar="[NAME]...", help="An id from the list, or a model.")] = None,
    everything: Annotated[bool, Option("--all", help="Empty the cache.")] = False,
    verbose: options.Verbose = False,
) -> None:
    """Delete quantized models. The checkpoints they came from stay."""
    import_torch()
    from snugfit.formats.stored.model_cache import list_entries, remove_entry, select_entries

    if everything == bool(names):
        raise InputError("Name what to remove, or else pass --all. `snugfit cache list` shows what is there.")
    chosen = [entry for name in names for entry in select_entries(name)] if names else list_entries()
    for entry in {entry.id: entry for entry in chosen}.values():
        remove_entry(entry)
        terminal.show(f"Removed {entry.id} ({format_size(entry.size_bytes)}).")


def _row(entry: "CacheEntry") -> tuple[str, ...]:
    bits, method = (str(entry.settings.get(key, "")) for key in ("bits", "method"))
    return entry.id, entry.model, bits, method, format_size(entry.size_bytes), entry.state
