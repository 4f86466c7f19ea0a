"""Runs lm-eval's tasks. Its own wrapper keeps the logits of a whole context, so this one scores a run at a time."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lm_eval import evaluator, utils
from lm_eval.api.model import TemplateLM
from lm_eval.tasks import TaskManager

from snugfit.backends.survey import measured_peaks
from snugfit.engine.engine import Engine
from snugfit.engine.load import engine_parts, load_model
from snugfit.jobs.evaluation import TaskResults, window_logits
from snugfit.loading.sources import Name
from snugfit.modeling.tokenizer import encode, leading_tokens
from snugfit.spec.errors import InputError, summarize
from snugfit.spec.options import Options
from snugfit.spec.progress import Progress

SCORED_TOKENS = 64  # in one forward pass
ANSWER_TOKENS = 256  # for a task that names no length


def evaluate_tasks(
    model: Name, fit: Options, names: Sequence[str], most: int | None, progress: Progress
) -> TaskResults:
    try:  # before the plan, which counts what their data takes
        tasks = TaskManager(include_defaults=not all(name.endswith(".yaml") for name in names)).load([*names])
    except Exception as error:
        raise InputError(f"lm-eval cannot load {', '.join(names):.200}: {summarize(error)}") from error
    engine = Engine(
        load_model(model, replace(fit, forward_tokens=min(SCORED_TOKENS, fit.context or SCORED_TOKENS)), progress)
    )
    found = evaluator.evaluate(_Model(engine, progress), tasks, limit=most, log_samples=False, bootstrap_iters=1000)
    results = {
        task: {key.removesuffix(",none"): value for key, value in scores.items() if isinstance(value, int | float)}
        for task, scores in found["results"].items()
    }
    return TaskResults(results, engine.plan, measured_peaks(engine.plan.accelerator_peaks))


class _Model(TemplateLM):  # type: ignore[misc]
    def __init__(self, engine: Engine, progress: Progress) -> None:
        super().__init__()
        self.tokenizer, self._engine, self._progress = engine.tokenizer, engine, progress
        self._context, self._lead = engine.plan.workload.context, leading_tokens(engine.tokenizer)

    @property
    def eot_token_id(self) -> Any:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> Any:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._lead * (add_special_tokens is not False) + encode(self.tokenizer, string, special_tokens=False)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        with self._progress.task("Scoring", len(requests)) as advance:
            found = []
            for _key, given, wanted in requests:
                found.append(self._score(given, wanted))
                advance(1)
        return found

    def loglikelihood_rolling(self, requests: list[Any], **_: Any) -> list[float]:
        def score(text: str) -> float:
            ids = self.tok_encode(text, add_special_tokens=False)
            windows = utils.get_rolling_token_windows(ids, self.prefix_token_id, self._context - 1, 1)
            return sum(self._score(*utils.make_disjoint_window(window))[0] for window in windows)

        return [score(*request.args) for request in requests]

    def generate_until(self, requests: list[Any], **_: Any) -> list[str]:
        answers = []
        with self._progress.task("Answering", len(requests)) as advance:
            for prompt, settings in (request.args for request in requests):
                length = min(settings.get("max_gen_toks", ANSWER_TOKENS), self._context // 2)
                sampling: dict[str, Any] = {
                    "temperature": settings.get("temperature", 1.0) if settings.get("do_sample") else 0
                }
                sampling |= {"stop": settings.get("until"), "max_new_tokens": length, "repetition_penalty": 1}
                answers.append(self._engine.chat(self._last(self.tok_encode(prompt), length), **sampling).text)
                advance(1)
        return answers

    def _score(self, given: list[int], wanted: list[int]) -> tuple[float, bool]:
        """The log-probability of `wanted`, and whether it is the greedy continuation."""
        total, greedy, window = 0.0, True, [~token for token in self._last(given, len(wanted))] + wanted
        for logits, targets in window_logits(engine_parts(self._engine.model).core.guard, window):
            for row, target in ((row, target) for row, target in enumerate(targets.tolist()) if target >= 0):
                own = logits[row].cpu().float().log_softmax(-1)
                total, greedy = total + float(own[target]), greedy and int(own.argmax()) == target
        return total, greedy

    def _last(self, given: list[int], following: int) -> list[int]:
        """As lm-eval does, it drops the start of a prompt that is too long."""
        if following >= self._context:
            raise InputError(f"A task has an answer of {following:,} tokens. Raise --context.")
        if len(given) + following > self._context:
            warnings.warn("Some prompts lose their start to fit the context. Raise --context.", stacklevel=1)
        return given[following - self._context :]
