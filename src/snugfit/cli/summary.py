"""The ways a plan is shown."""

from collections.abc import Mapping, Sequence

from snugfit.cli import terminal
from snugfit.planner.forecast import tokens_per_second
from snugfit.spec.hardware import HOST
from snugfit.spec.plan import DevicePlan, Plan
from snugfit.spec.sizes import format_size
from snugfit.spec.training import Training

BAR_COLUMNS = 24


def summarize(made: Plan) -> list[str]:
    """For the start of a run."""
    away = {"in host memory": made.host_bytes, "on disk" if made.training else "streamed from disk": made.disk_bytes}
    places = [f"{format_size(nbytes)} {place}" for place, nbytes in away.items() if nbytes] or ["all in memory"]
    peaks = [
        f"{format_size(d.peak_bytes)} of {format_size(d.limit_bytes)}{f' on {d.name}' if made.accelerators else ''}"
        for d in _some(made)
    ]
    batch = f"{made.workload.batch} x " if made.workload.batch > 1 else ""
    context = f"context {batch}{made.workload.context:,}{_cache_precision(made)}"
    line = f"Plan: {_precision(made)}, {', '.join(places)}, {context}, peak {', '.join(peaks)}."
    return [line, *_mesh(made), *([_training(made, made.training)] if made.training else []), *made.advice]


def _some(made: Plan) -> Sequence[DevicePlan]:
    """With several ranks, the first of each stage, whose others hold no more."""
    step = made.mesh.tp * made.mesh.dp if made.shares else 1
    return (*made.devices[: len(made.accelerators) : step], *made.devices[len(made.accelerators) :])


def _mesh(made: Plan) -> list[str]:
    mesh, hosts = made.mesh, f" on {made.hardware.hosts} hosts" * (made.hardware.hosts > 1)
    if not made.shares:
        return [f"Mesh: one process. {made.reason}"] if made.reason else []
    blocks = " + ".join(str(len(share.anatomy.blocks)) for share in made.shares)
    most = max(share.devices[0].weight_bytes for share in made.shares)
    stages = f", with stages of {blocks} blocks" * (mesh.pp > 1)
    line = f"Mesh: {mesh.options()}, {mesh.size} ranks{hosts}{stages}. Each holds up to {format_size(most)} of weights."
    return [f"{line} {made.reason}".strip()]


def _training(made: Plan, training: Training) -> str:
    places = {"cpu": "in host memory", "disk": "on disk"}
    away = [f"{kind} {' and '.join(map(places.__getitem__, tiers))}" for kind, tiers in made.offloaded_state.items()]
    return (
        f"Trains {_amount(training.trained_count)} parameters in {training.dtype}, "
        f"{made.footprint.chunk:,} tokens a pass, with {len(training.recomputed)} of {len(made.anatomy.blocks)} blocks "
        "computed twice."
    ) + (f" Offloaded: {'; '.join(away)}." if away else "")


def _amount(count: int) -> str:
    return (
        f"{count / 1e9:.2f} billion" if count >= 1e9 else f"{count / 1e6:.1f} million" if count >= 1e5 else f"{count:,}"
    )


def describe_peaks(measured: Mapping[str, int], planned: Mapping[str, int]) -> str:
    if len(measured) > 9:
        fullest = max(measured.keys() - {HOST}, key=measured.__getitem__)
        measured = {name: measured[name] for name in (fullest, HOST)}
    parts = [
        format_size(peak)
        + (f" on {name}" if len(measured) > 1 else "")
        + (f", planned {format_size(planned[name])}" if name in planned else "")
        for name, peak in measured.items()
    ]
    return f"Peak memory {'; '.join(parts)}."


def describe(model: str, made: Plan) -> list[str]:
    amount = _amount(sum(param.count for param in made.anatomy.params))
    if made.accelerators:
        work = f"{made.workload.batch} x {made.workload.context:,} tokens{_cache_precision(made)}"
        lines = [f"{model}: {amount} parameters, {_precision(made)}, {work}", "", *_device_table(made), ""]
    else:
        lines = [f"{model}: {amount} parameters, on cpu", "", *_host_table(made), ""]
    lines += _mesh(made)
    if not made.fits:
        return [*lines, "Does not fit."]
    if made.training:
        away = {"in host memory": made.host_bytes, "on disk": made.disk_bytes}
        places = " and ".join(f"{format_size(nbytes)} {place}" for place, nbytes in away.items() if nbytes)
        lines += [_training(made, made.training), *([f"That is {places}."] if places else [])]
    elif made.offloaded:
        away = {f"in {'pinned ' * (not made.host_computes)}host memory": made.pinned_bytes, "on disk": made.disk_bytes}
        places = " and ".join(f"{format_size(nbytes)} {place}" for place, nbytes in away.items() if nbytes)
        lines.append(f"Offloaded weights: {places}. {_traffic(made)}")
    if not made.hardware.host_known:
        lines.append(f"The host needs {format_size(made.peak_bytes)}. Add cpu= to --hardware to plan for less.")
    if made.streamed and not made.page_cache:
        lines.append("Reads from disk bypass the page cache.")
    if not made.training:
        eager = f"transformers' forward, since {made.obstacle}"
        lines.append(f"Runner: {'captured graphs' if made.captured else eager if made.obstacle else 'native'}.")
    return [*lines, f"Fits. {_forecast(made)}", *made.advice]


def _traffic(made: Plan) -> str:
    read = f"Each token reads {format_size(made.streamed_bytes_per_token)}"
    if not made.host_computes:
        return f"{read}."
    return "The host computes with its own while decoding." + f" {read} from disk." * bool(made.streamed)


def _forecast(made: Plan) -> str:
    basis = "on this machine" if made.speed_measured else "on typical hardware"
    if made.training:
        return f"About {made.tokens_per_second:,.0f} tokens/s {basis}."
    work = (
        " for each sequence"
        if made.workload.batch > 1
        else " without speculation"
        if made.workload.draft_tokens
        else ""
    )
    if made.shares:
        return f"About {made.tokens_per_second:.3g} tokens/s{work} on typical hardware."
    full = tokens_per_second(made, made.workload.context)
    return f"About {made.tokens_per_second:.3g} tokens/s{work} {basis}, and {full:.3g} once the context is full."


def _host_table(made: Plan) -> list[str]:
    memory, workload = made.memory, made.workload
    work = [
        ("KV cache", memory.cache, f"{workload.batch} x {workload.context:,} tokens{_cache_precision(made)}"),
        ("Activations", memory.activations, f"{made.footprint.chunk:,} prompt tokens at a time"),
        ("Logits", memory.logits, f"vocabulary of {made.anatomy.vocab_size:,}"),
    ]
    if made.training:
        work = [
            ("Gradients", memory.gradients, ""),
            ("Optimizer", memory.optimizer, "AdamW"),
            ("Kept", memory.cache, "for the backward pass"),
            ("Activations", memory.activations, f"of one block, or the logits of {made.training.loss_tokens} tokens"),
        ]
    accounts = [
        ("Weights", memory.weights, "float32" if _tunes_all(made) else _precision(made)),
        *([("Adapter", memory.adapter, "")] if memory.adapter else []),
        *work,
        ("Scratch", memory.scratch, ""),
        ("Prefetch", memory.prefetch, f"{made.slots} slots" if made.slots else ""),
        *([("Draft", memory.draft, _precision(made.draft))] if made.draft else []),
        *([("Vision", memory.vision, f"images of up to {seen.tokens:,} tokens")] if (seen := workload.vision) else []),
        ("Runtime", memory.runtime, "Python, torch, tokenizer"),
    ]
    rows = [
        *accounts,
        ("Peak training" if made.training else "Peak running", memory.total, ""),
        *([("Peak quantizing", made.quantize_peak_bytes, "first run only")] if made.quantize_peak_bytes else []),
        *([("Peak starting", made.startup_peak_bytes, "")] if made.startup_peak_bytes > memory.total else []),
        ("Limit", made.limit_bytes, ""),
    ]
    full = max(size for _, size, _ in rows)
    cells = [(name, format_size(size), "#" * round(BAR_COLUMNS * size / full), note) for name, size, note in rows]
    lines = terminal.table(cells, "<><<")
    lines.insert(len(accounts), "")
    return lines


def _device_table(made: Plan) -> list[str]:
    stages = {stage.name: stage for stage in made.accelerators}
    rows: list[tuple[str, ...]] = [
        ("Device", "Blocks", "Weights", "State" if made.training else "KV cache", "Other", "Peak", "Limit", "", "")
    ]
    for device in _some(made):
        stage = stages.get(device.name)
        own, share = stage.memory if stage else made.memory, device.peak_bytes / max(device.limit_bytes, 1)
        cache = own.adapter + own.gradients + own.optimizer if made.training else own.cache
        sizes = [device.weight_bytes, cache, device.peak_bytes - device.weight_bytes - cache, device.peak_bytes]
        limit = (format_size(device.limit_bytes), f"{share:.0%}", "#" * round(BAR_COLUMNS * min(share, 1)))
        shown = limit if stage or made.hardware.host_known else ("", "", "")
        rows.append((device.name, str(len(stage.blocks)) if stage else "", *map(format_size, sizes), *shown))
    return terminal.table(rows, "<>>>>>>><")


def _cache_precision(made: Plan) -> str:
    return " at 8 bits" if made.footprint.narrow else ""


def _precision(made: Plan) -> str:
    if _tunes_all(made):
        return "full tuning"
    if made.bits is None:
        return f"{made.anatomy.dtype}, not quantized"
    return f"{made.bits} bits{' on average' if made.mixed or made.bits % 1 else ''}{', as published' * bool(made.kept)}"


def _tunes_all(made: Plan) -> bool:
    return bool(made.workload.tuning and made.workload.tuning.task == "full")
