"""`evaluate`."""

from array import array
from dataclasses import replace
from datetime import datetime
from math import inf

import torch

from snugfit.api.aliases import Columns, Devices, PathLike
from snugfit.backends.survey import common_dtypes
from snugfit.data.examples import Data, DataOptions
from snugfit.data.locate import open_data
from snugfit.formats.stored.model_cache import cache_root
from snugfit.io.paths import user_path
from snugfit.io.text import TextFile
from snugfit.jobs.evaluation import MAX_TEXT_BYTES, Evaluation, TaskResults, evaluate_windows
from snugfit.jobs.evaluation_windows import Window, shared_tokenizer, text_windows
from snugfit.loading.assembly import TOKENIZER_SAMPLE
from snugfit.loading.planning import start_devices
from snugfit.loading.sources import open_model, open_other
from snugfit.modeling.source import Source
from snugfit.spec.checks import check_count
from snugfit.spec.errors import InputError
from snugfit.spec.options import Options, parse_options
from snugfit.spec.progress import QUIET, Progress, check_listener
from snugfit.spec.settings import MAX_CONTEXT
from snugfit.spec.tuning import Patterns
from snugfit.system.cores import restoring_threads
from snugfit.training.datasets import Datasets, tokenized

MAX_DATA_TOKENS = 2**22


@restoring_threads()
def evaluate(
    model: PathLike,
    text: PathLike | None = None,
    *,
    data: PathLike | None = None,
    tasks: Patterns = None,
    reference: PathLike | None = None,
    adapter: PathLike | None = None,
    force_adapter: bool = False,
    max_tokens: int | None = None,
    max_examples: int | None = None,
    columns: Columns = None,
    encoding: str | None = None,
    raw: bool = False,
    memory: str | int | None = None,
    bits: int | str | None = "auto",
    context: int | None = None,
    device: Devices = "auto",
    threads: int | None = None,
    cache_bits: int | str | None = "auto",
    page_cache: bool | None = None,
    method: str | None = None,
    group_size: int | None = None,
    layout: str | None = None,
    dtype: str | torch.dtype = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    progress: Progress = QUIET,
) -> Evaluation | TaskResults:
    """Evaluates the model that `load` would give, on one of `text`, `data` and `tasks`.

    The file `text` gives the perplexity, in windows of `context` tokens. With a `reference`, which runs at the
    precision it is stored in, there is also the KL divergence from it. `data` has examples as `train` takes them, whose
    answers are scored, with an `adapter` and without it. `tasks` are lm-eval's.
    """
    fit = parse_options(**locals())
    check_listener(progress)
    if sum(each is not None for each in (text, data, tasks)) != 1:
        raise InputError("Give one of --text, --data and --tasks.")
    if (max_tokens if text is None else max_examples) is not None:
        raise InputError("--max-tokens is for --text, and --max-examples for --data and --tasks.")
    for name, count, least in (("max-tokens", max_tokens, 2), ("max-examples", max_examples, 1)):
        if count is not None:
            check_count(name, count, least, MAX_CONTEXT)
    if tasks is not None:
        if reference is not None:
            raise InputError("--reference is for --text and --data. Evaluate that model on the tasks by itself.")
        return _run_tasks(model, fit, tasks, max_examples, progress)
    reading = DataOptions(columns, encoding, fit.limits.host, learning=True)
    content = TextFile(user_path(text), MAX_TEXT_BYTES, encoding) if text is not None else None
    examples = None if data is None else open_data(data, reading, ("test", "validation", "train"), progress)
    devices = start_devices(fit)
    source, fit = open_model(model, fit, common_dtypes(devices))
    original = None if reference is None else open_other(reference, source, fit, common_dtypes(devices))
    if content:
        context = min(fit.workload(each.anatomy).context for each in (source, original) if each)
        windows = text_windows(source, original, content, context, max_tokens)
    else:
        assert examples is not None
        if original:
            shared_tokenizer(source, original, TOKENIZER_SAMPLE)
        windows = _example_windows(examples, raw, source, fit, max_examples, progress)
        context = max(map(len, windows))
    return evaluate_windows(source, original, replace(fit, context=context), devices, windows, not content, progress)


def _example_windows(
    data: Data, raw: bool, source: Source, fit: Options, most: int | None, progress: Progress
) -> list[Window]:
    datasets = Datasets(data, None, raw)
    with tokenized(datasets, source, fit, datetime.now(), cache_root(), progress, most or inf) as (tokens, _):
        if tokens.report.tokens > MAX_DATA_TOKENS:
            raise InputError(f"{data.name} has over {MAX_DATA_TOKENS:,} tokens. Give --max-examples.")
        examples = map(tokens.__getitem__, range(min(len(tokens), most or len(tokens))))
        return [array("i", torch.where(each.learned, each.ids, ~each.ids).tolist()) for each in examples]


def _run_tasks(model: PathLike, fit: Options, tasks: Patterns, most: int | None, progress: Progress) -> TaskResults:
    if not (names := [name.strip() for name in (tasks.split(",") if isinstance(tasks, str) else tasks or ()) if name]):
        raise InputError("--tasks names no task.")
    try:
        from snugfit.jobs.tasks import evaluate_tasks
    except ImportError as error:
        raise InputError(f"--tasks needs lm-eval: install snugfit with its `eval` extra. ({error})") from error
    return evaluate_tasks(model, fit, names, most, progress)
