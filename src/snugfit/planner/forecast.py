"""Forecasts of speed. A pass reads its weights once to decode, and up to three times to train."""

from math import ceil

from snugfit.planner.memory import groups_experts, has_kernel
from snugfit.planner.training_state import State, moved_bytes
from snugfit.spec.anatomy import Param
from snugfit.spec.hardware import Accelerator, Speeds
from snugfit.spec.plan import Plan

EARLY_TOKENS = 96  # the sequence length that the plan's tokens_per_second is for
# Python's overhead, in small torch operations. Between two products it runs with cold caches.
PASS_OPERATIONS = 600
BLOCK_OPERATIONS, FUSED_OPERATIONS, NATIVE_OPERATIONS = 600, 60, 15  # for a stock block, a fused one, a native one
NATIVE_PASS_OPERATIONS = 150
UNHIDDEN_SHARE = 1 / 3  # of the shorter of computing and reading, that does not overlap the longer
SCORING_PASSES = {"dpo": 1, "kto": 3}  # forward passes without gradients, for the reference and the baseline
STATIC_KERNELS, EXPERT_KERNELS, PAIR_KERNELS = 55, 4, 8  # in a graph: of transformers' block, more for experts, of one
UNPACKED_BYTES = 40  # of an accelerator's memory traffic, for each weight that torch unpacks
GATHER_PASSES = 4  # over the KV cache, where a step gathers it with some padding
ROUND_TRIP_SECONDS = 80e-6  # of activations to the host and back, with the start of another graph
PORTABLE_WEIGHTS_PER_SECOND = 1e9  # unpacked by the torch path on the host
# Training, in tokens' worth of a dense product.
WEIGHT_TOKENS = {False: 24, True: 200}  # the cost of fetching or unpacking a weight: on the host, on an accelerator
VALUE_PRODUCTS = 120  # for each value that goes into or comes out of a product, for all the work between products
UPDATE_BYTES = 32  # of memory traffic for each parameter


def tokens_per_second(plan: Plan, length: int = EARLY_TOKENS) -> float:
    """Decoding speed of each sequence, once it is `length` tokens long."""
    return 1 / pass_seconds(plan, plan.workload.batch, length)


def pass_seconds(plan: Plan, tokens: int, length: int = EARLY_TOKENS) -> float:
    """The time of one forward pass over `tokens` tokens. Computing, copying and reading ahead mostly overlap."""
    busy = _busy_seconds(plan, tokens, length)
    return max(busy) + UNHIDDEN_SHARE * (sum(busy) - max(busy))


def host_tokens(plan: Plan, param: Param) -> int:
    """Up to how many tokens the host multiplies by a matrix or an expert sooner than the bus could carry it."""
    link = plan.hardware.accelerators[0].speeds.link_bytes_per_second
    products = plan.hardware.speeds.products_per_second(param.scheme.bits if param.scheme else param.dtype)
    return max(int(param.nbytes / link * products / param.count), 1 if param.experts else plan.graph_tokens)


def decode_threads(plan: Plan) -> int:
    """Enough threads to keep up with the disk. More would only spin, and a virtual machine's disk needs a core too."""
    (compute, _, disk), threads = _busy_seconds(plan, 1, plan.workload.context), plan.hardware.threads
    ahead = disk and not plan.cached_pairs  # the disk waits for the routers, so experts need every thread
    return min(ceil(threads * compute / disk), threads) if ahead and plan.speed_measured else threads


def _busy_seconds(plan: Plan, tokens: int, length: int) -> tuple[float, float, float]:
    """How long the processors, the link to the accelerators, and the disk are each busy."""
    anatomy, speeds, offloaded = plan.anatomy, plan.hardware.speeds, plan.offloaded
    devices = {device.name: device for device in plan.hardware.accelerators}
    device_of = {name: devices[stage.name] for stage in plan.accelerators for name in stage.params}
    cache_rate = max((d.speeds.memory_bytes_per_second for d in devices.values()), default=speeds.bytes_per_second(4))
    gathers = plan.captured and not (
        anatomy.graph_form == "spec" and plan.hardware.accelerators[0].abilities.attends_in_place
    )
    cache_bytes = (
        plan.footprint.cache_bytes * min(length / plan.workload.context, 1) * (GATHER_PASSES if gathers else 1)
    )
    compute, hosted = _overhead_seconds(plan) + cache_bytes / cache_rate, plan.hosted
    link = disk = waiting = 0.0
    queued = {stack.name for pair in plan.cached_pairs for stack in pair}  # read while other work goes on
    for param in anatomy.matrices:
        touched, device = min(anatomy.bytes_per_token(param) * tokens, param.nbytes), device_of.get(param.name)
        away = plan.missed(param, touched) if param.name in offloaded else 0
        if param.name in hosted:
            compute += _host_seconds(plan, param, tokens, touched, 0) + ROUND_TRIP_SECONDS / (1 + bool(param.experts))
        elif device:
            compute += _device_seconds(device, param, touched, bool(away))
            link += away / device.speeds.link_bytes_per_second
        else:
            compute += _host_seconds(plan, param, tokens, touched, away * plan.page_cache)
        if param.name in plan.streamed and (device or not _cached(plan)):
            disk += away / speeds.disk_bytes_per_second
            waiting += away / speeds.disk_bytes_per_second * (param.experts > 0 and param.name not in queued)
    return compute + waiting, link, disk


def _overhead_seconds(plan: Plan) -> float:
    """Of Python, or of the small kernels in a graph."""
    blocks, seconds = len(plan.anatomy.blocks), plan.hardware.speeds.operation_seconds
    if plan.captured:
        device = plan.hardware.accelerators[0]
        kernels = device.abilities.block_kernels if plan.anatomy.graph_form == "spec" else STATIC_KERNELS
        kernels += EXPERT_KERNELS * bool(plan.anatomy.active_experts)
        return NATIVE_PASS_OPERATIONS * seconds + blocks * kernels * device.speeds.kernel_seconds
    per_block = NATIVE_OPERATIONS if plan.native else FUSED_OPERATIONS if plan.fused else BLOCK_OPERATIONS
    return ((NATIVE_PASS_OPERATIONS if plan.native else PASS_OPERATIONS) + blocks * per_block) * seconds


def _device_seconds(device: Accelerator, param: Param, touched: int, streamed: bool) -> float:
    """With the kernel that will take it."""
    speeds, weights = device.speeds, param.count * touched / param.nbytes
    moved = touched if has_kernel(device.abilities, param) else weights * UNPACKED_BYTES
    seconds = moved / speeds.memory_bytes_per_second
    if param.scheme and (rate := speeds.reading.get(param.scheme.speed_key)):
        seconds = weights / rate
    if param.experts and not (streamed or groups_experts(device.abilities, param)):  # each is copied out first
        experts = touched / param.nbytes * param.experts
        seconds += 2 * touched / speeds.memory_bytes_per_second + experts * PAIR_KERNELS * speeds.kernel_seconds
    return seconds


def _cached(plan: Plan) -> bool:
    return plan.page_cache and plan.disk_bytes <= plan.hardware.spare_bytes


def _host_seconds(plan: Plan, param: Param, tokens: int, touched: int, copied: int) -> float:
    speeds, key = plan.hardware.speeds, param.scheme.bits if param.scheme else param.dtype
    if param.scheme and not plan.hardware.native_kernel:
        return param.count * touched / param.nbytes / PORTABLE_WEIGHTS_PER_SECOND
    copying = max(1 / speeds.cached_bytes_per_second - 1 / speeds.bytes_per_second(4), 0)
    products = param.count * plan.anatomy.bytes_per_token(param) / param.nbytes * tokens * (tokens > 1)
    return max(touched / speeds.bytes_per_second(key), products / speeds.products_per_second(key)) + copied * copying


def least_chance(plan: Plan, drafted: bool, sequences: int = 1) -> float:
    """How likely a draft token must be, with all those before it, to save more time than it costs."""
    alone, most = pass_seconds(plan, sequences), max(plan.workload.draft_tokens, 1)
    cost = (pass_seconds(plan, sequences * (1 + most)) - alone) / most
    cost += pass_seconds(plan.draft, sequences) if drafted and plan.draft else 0
    return min(2 * cost / (alone + 2 * cost), 0.9)  # it saves a token's time, which speculation about halves


def trained_per_second(plan: Plan, state: State, speeds: Speeds) -> float:
    """Tokens trained on per second, if every example fills the context."""
    training, workload = plan.training, plan.workload
    assert training is not None
    device = plan.hardware.accelerators[0] if plan.accelerators else None
    dense = device.speeds.products_per_second if device else speeds.training.get(training.dtype, 100e9)
    assert workload.tuning is not None
    sequences, scoring = workload.tuning.sequences, SCORING_PASSES.get(workload.tuning.objective, 0)
    tokens, compute = training.micro_batch * sequences * workload.context, 0.0
    for param in plan.anatomy.matrices:
        runs = 1 + scoring + (param.unit in training.recomputed)
        rate = speeds.products_per_second(param.scheme.bits) if param.scheme and not device else dense
        uses = ceil(tokens / training.loss_tokens) if param.role == "head" else param.role == "linear"
        backward = 1 + (state.full and param.name in state.counts)
        active = tokens * param.count * plan.anatomy.bytes_per_token(param) / param.nbytes * bool(uses)
        between = (runs + 2) * VALUE_PRODUCTS * (1 / param.rows + 1 / param.cols)
        compute += active * (runs / rate + (backward + between) / dense)
        compute += uses * (1 + backward) * param.count * WEIGHT_TOKENS[bool(device)] / dense
    operations = (3 * len(plan.anatomy.blocks) + len(training.recomputed)) * BLOCK_OPERATIONS
    compute += operations * speeds.operation_seconds
    link = device.speeds.link_bytes_per_second if device else speeds.cached_bytes_per_second
    on_disk = sum(param.nbytes for param in plan.anatomy.matrices if param.name in plan.streamed)
    disk = link if plan.disk_bytes <= plan.hardware.spare_bytes else speeds.disk_bytes_per_second
    (host_pass, _), (disk_pass, disk_step) = (moved_bytes(state, training, tier) for tier in ("cpu", "disk"))
    moving = (3 * plan.pinned_bytes + host_pass) / link + (3 * on_disk + disk_pass) / disk
    on_host = sum(
        count for name, count in state.counts.items() if not device or training.state_tiers[name].weights != "device"
    )
    update = on_host * UPDATE_BYTES / speeds.bytes_per_second("float32") + disk_step / disk
    each = max(compute, moving) + UNHIDDEN_SHARE * min(compute, moving)
    return workload.batch * sequences * workload.context / (each * workload.batch / training.micro_batch + update)
