"""The planner's entry point."""

from dataclasses import replace

from snugfit.planner.advice import advise
from snugfit.planner.mesh_search import search_meshes
from snugfit.planner.request import Request
from snugfit.spec.plan import Plan


def make_plan(request: Request) -> Plan:
    """The best plan for the request, with advice. It may not fit: check its `fits`."""
    plan = search_meshes(request)
    return replace(plan, advice=advise(request, plan))
