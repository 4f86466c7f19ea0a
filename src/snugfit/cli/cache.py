"""`snugfit cache`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from snugfit.backends.startup import import_torch
from snugfit.cli import options, terminal
from snugfit.spec.errors import InputError
from snugfit.spec.settings import AFFINE, KEPT
from snugfit.spec.sizes import format_size

if TYPE_CHECKING:
    from snugfit.formats.stored.model_cache import CacheEntry

app = Typer(
    help="List or remove the quantized models that snugfit has kept.", no_args_is_help=True, rich_markup_mode=None
)


@app.command("list")
def list_models(json: options.Json = False, verbose: options.Verbose = False) -> None:
    """Show the quantized models, and Hugging Face's downloads."""
    import_torch()
    from snugfit.formats.stored.model_cache import cache_root, list_entries
    from snugfit.hub.downloads import downloaded_models, downloads_root

    entries, downloads = list_entries(), downloaded_models()
    if json:
        listed = [asdict(entry) | {"path": str(entry.path)} for entry in entries]
        models = [{"model": name, "size_bytes": size} for name, size in downloads.items()]
        terminal.show_json({"folder": str(cache_root()), "entries": listed, "downloads": models})
        return
    if entries:
        head = "Id", "Model", "Revision", "Bits", "Method", "Layout", "Group", "Dtype", "Size", "State"
        terminal.show(*terminal.table([head, *map(_row, entries)], "<<<><<><><"))
    terminal.show(f"{format_size(sum(entry.size_bytes for entry in entries))} in {cache_root()}")
    if downloads:
        rows = [("Download", "Size"), *((name, format_size(size)) for name, size in downloads.items())]
        total = f"{format_size(sum(downloads.values()))} in {downloads_root()}. `hf cache rm model/NAME` deletes one."
        terminal.show("", *terminal.table(rows, "<>"), total)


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
    settings = entry.settings
    bits, method, group, dtype = (str(settings.get(key) or "") for key in ("bits", "method", "group_size", "dtype"))
    bits += f" mixed{''.join(f'/{each}' for each in settings.get('widths', ()))}" * bool(settings.get("mixed"))
    layout = "" if not settings or method in KEPT else str(settings.get("layout", AFFINE))
    described = entry.revision[:8], bits, method, layout, group, dtype
    return entry.id, entry.model, *described, format_size(entry.size_bytes), entry.state
