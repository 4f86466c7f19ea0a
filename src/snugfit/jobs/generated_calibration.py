"""Calibration text that the model writes itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from snugfit.backends.registry import CPU, backend_for
from snugfit.engine.sampler import sampling_settings
from snugfit.loading.assembly import assemble, obtain_weights
from snugfit.loading.planning import require_fit
from snugfit.modeling.skeleton import Model, quiet
from snugfit.modeling.source import Source
from snugfit.planner.plan import make_plan
from snugfit.planner.request import Request
from snugfit.quantizing.calibration import Calibration, Windows, built_in
from snugfit.spec.hardware import Hardware
from snugfit.spec.options import parse_options
from snugfit.spec.progress import Progress
from snugfit.spec.settings import Recipe, Sampling, Workload
from snugfit.system.host import release_memory

OPENING_TOKENS = 8  # of each built-in window, so that the model writes many kinds of text
# Settings of a generation config that change the model's distribution, with the values that do not.
_UNSKEWED = {
    "top_k": 0,
    "min_p": None,
    "top_h": None,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": None,
    "sequence_bias": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
}


def generated(hardware: Hardware) -> Calibration:
    def windows(source: Source, recipe: Recipe, progress: Progress) -> Windows:
        length = recipe.window_tokens(source.anatomy.max_context)
        openings = [window[:OPENING_TOKENS] for window in built_in().windows(source, recipe, progress)]
        openings = [opening for opening in openings if len(opening) == len(openings[0])]
        # The largest batch that fits: a model that streams from disk is read once for each token of a batch.
        request = Request(source.anatomy, source.measure, replace(hardware, disk_bytes=None), Workload(length), "none")
        for batch in (len(openings), 8, 4, 2, 1):
            plan = make_plan(replace(request, workload=Workload(length, min(batch, len(openings)))))
            if plan.fits:
                break
        weights, plan = obtain_weights(source, parse_options(), require_fit(source.name, plan), progress)
        model, written = assemble(source, weights, plan, progress).model, []
        with _keeping_random_state(model.device), progress.task("Writing calibration text", len(openings)) as advance:
            torch.manual_seed(0)
            for batch_ids in torch.tensor(openings, device=model.device).split(plan.workload.batch):
                written += continue_freely(model, batch_ids, length)
                advance(len(batch_ids))
        del model
        release_memory(collect=True)
        return written

    return Calibration("generated", windows)


def continue_freely(model: Model, openings: Tensor, length: int) -> list[list[int]]:
    """Samples from the model's own distribution until each row is `length` tokens long."""
    stop = model.generation_config.eos_token_id
    with torch.inference_mode(), quiet():
        rows = model.generate(  # type: ignore[operator]
            openings,
            attention_mask=torch.ones_like(openings),
            min_length=0 if stop is None else length,
            min_new_tokens=None,
            max_length=length,
            max_new_tokens=None,
            **sampling_settings(model, Sampling(temperature=1, top_p=1)) | _UNSKEWED,
        )
    return list(rows.tolist())


@contextmanager
def _keeping_random_state(device: torch.device) -> Iterator[None]:
    states = {each: backend_for(each).rng_state(each) for each in (CPU, device)}
    try:
        yield
    finally:
        for each, state in states.items():
            backend_for(each).set_rng_state(each, state)
