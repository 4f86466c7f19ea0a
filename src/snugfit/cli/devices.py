"""`snugfit devices`."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from snugfit.backends.startup import import_torch
from snugfit.cli import options, terminal
from snugfit.spec.errors import SnugfitError
from snugfit.spec.sizes import format_size


def devices(
    check: Annotated[bool, Option("--check", help="Test kernels, copies and a tiny model, in about a minute.")] = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """List the devices that snugfit sees."""
    import_torch()
    from snugfit.backends.survey import inventory

    found, results = inventory(), []
    if not json:
        terminal.show(*_describe(found))
    if check:
        from snugfit.selftest.checks import run_checks

        results = run_checks([device["name"] for device in found["devices"]], terminal.ProgressDisplay())
        found["checks"] = [asdict(result) for result in results]
    if json:
        terminal.show_json(found)
    elif check:
        rows = [(r.device, r.name, "ok" if r.passed else "FAILED", r.detail) for r in results]
        terminal.show("", *terminal.table([("Device", "Check", "Result", ""), *rows], "<<<<"))
    if failed := sum(not result.passed for result in results):
        raise SnugfitError(f"{failed} of {len(results)} checks failed.")


def _describe(found: dict[str, Any]) -> list[str]:
    rows = [
        (d["name"], d["model"], format_size(d["free_bytes"]), format_size(d["total_bytes"]), " ".join(d["dtypes"]))
        for d in found["devices"]
    ]
    return [
        ", ".join(f"{name} {version}" for name, version in found["versions"].items()),
        *(f"{name}={value}" for name, value in found["environment"].items()),
        "",
        *terminal.table([("Device", "Model", "Free", "Total", "Types"), *rows], "<<>><"),
        *(f"warning: {notice}" for notice in found["warnings"]),
    ]
