"""`snugfit serve`."""

import os
from typing import TYPE_CHECKING

from snugfit.cli import options, terminal
from snugfit.cli.startup import import_library
from snugfit.cli.summary import summarize
from snugfit.spec.options import parse_options
from snugfit.spec.plan import Plan
from snugfit.spec.serving import Serving

if TYPE_CHECKING:
    from snugfit.distributed.controller import Controller


def serve(keywords: options.Keywords, json: bool) -> None:
    """Answer OpenAI's HTTP requests, within a memory limit."""
    fit = parse_options(**{name: value for name, value in keywords.items() if value is not None})
    serving = Serving(
        keywords["host"],
        keywords["port"],
        os.environ.get("SNUGFIT_API_KEY") if keywords["api_key"] is None else keywords["api_key"],
        keywords["no_api_key"],
        tuple(keywords["allow_host"] or ()),
        tuple(origin.lower().removesuffix("/") for origin in keywords["allow_origin"] or ()),
        keywords["queue"],
    )

    import_library()
    from snugfit.loading.launch import run_on_ranks
    from snugfit.server import serve as server

    def on_ready(url: str, plan: Plan) -> None:
        terminal.tell(f"Serving at {url}/v1. Ctrl-C stops it once the answers in progress are done.")
        if json:
            terminal.show_json({"url": url, "plan": plan.to_dict()})

    def work(controller: "Controller") -> None:
        model, choose_batch = keywords["model"], keywords["batch"] is None
        server.serve(
            controller, model, fit, serving, choose_batch, lambda plan: terminal.tell(*summarize(plan)), on_ready
        )

    run_on_ranks(work, fit.devices, fit.limits, terminal.ProgressDisplay())
