"""What each part of a run costs in memory. docs/memory.md explains the parts."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from snugfit.planner.text_memory import text_bytes
from snugfit.spec.anatomy import POOL_RANK, Anatomy, Footprint, Param
from snugfit.spec.blocks import ring_tokens
from snugfit.spec.hardware import Abilities, Accelerator, Hardware
from snugfit.spec.plan import Memory, Plan, graph_tokens, longest_span
from snugfit.spec.scheme import DEVICE_ALIGNMENT, ITEM_BYTES, TILE_ROWS
from snugfit.spec.settings import (
    GPTQ_PANEL_COLS,
    SENSITIVITY_LOGITS,
    SENSITIVITY_WINDOW,
    Recipe,
    Workload,
)
from snugfit.spec.sizes import KIB, MIB, PAGE_BYTES, round_up
from snugfit.spec.training import STATE_BYTES, Training
from snugfit.spec.tuning import Adapter

# Allowances for what cannot be read off the model. benchmarks/memory.py checks them.
GROWTH_BYTES = 48 * MIB  # library code that pages in, and Python objects, once the model runs
THREAD_BYTES = 2 * MIB  # a stack, an allocator arena and attention buffers
TOKENIZER_BYTES_PER_ENTRY = 448
TOKENIZER_LOADING_BYTES_PER_ENTRY = 1024  # more, while its file is parsed
PROMPT_BYTES_PER_TOKEN = 768  # of heap that tokenizing the longest prompt leaves behind
ID_BYTES = 64  # for each token of the KV pool, in Python's lists
HEAP_SLACK = 2  # freed activations are not all reused at once
DEVICE_SLACK = 1.25  # an accelerator reuses them, but products and operators make copies of their own
SAMPLING_COPIES = 12  # float32 rows of logits alive while top-p sorts
NATIVE_SCRATCH_BYTES = 4 * MIB
SIDE_BY_SIDE = 4  # projections of one input, whose adapters' products are alive together
SLAB_SCRATCH_BYTES = 24 * MIB  # one slab in float32, with the steps that unpack or convert it
SOLVER_BYTES = {"rtn": 40 * MIB, "hqq": 40 * MIB, "default": 48 * MIB, "best": 128 * MIB}
WHOLE_MATRIX_WEIGHTS = 2**22  # a matrix of up to so many is solved by one thread, which reads it whole
SOLVER_RUN_BYTES = {"rtn": 7 * MIB, "hqq": 7 * MIB, "default": 9 * MIB, "best": 16 * MIB}  # for each thread
BATCH_BYTES = 32 * MIB  # of SOLVER_BYTES, that larger batches may take while the solver is idle
MAX_CALIBRATION_BATCH = 4
QUANTIZER_RESIDUE_BYTES = 16 * MIB  # of heap that stays after quantizing
TENSOR_BYTES = 16 * KIB  # of Python objects that describe one tensor and its module
GRAPH_BYTES = 32 * KIB  # of autograd nodes around one matrix
SLOT_PADDING_BYTES = 8 * PAGE_BYTES  # direct I/O aligns both ends of a slab's four parts
TILE_BYTES_PER_WEIGHT = 16  # while a tile is unpacked on an accelerator
GRAPH_FLOAT_BYTES = 16  # for each float of a token's workspace, in a captured step
PAIR_BYTES = 10  # for each input and output of a token's expert, while grouped products are made
TILE_SHARE = 32  # that tile may take 1 / TILE_SHARE of the accelerator's limit
TRAINING_GROWTH_BYTES = 16 * MIB  # more code, for the backward pass
BLAS_THREAD_BYTES = 6 * MIB  # of panels that a large product is packed into
UPDATE_PIECES = 6  # weights, gradient, two moments and two temporaries
STAGING_SLOTS = 2
EXPORT_RUN_WEIGHTS = 2**18  # converted at a time
GGUF_BYTES_PER_ENTRY = 2048  # while a tokenizer's pieces and merges are Python objects
PINNED_STEP_BYTES, PINNED_CHUNK_BYTES = MIB, 256 * MIB


def runtime_bytes(anatomy: Anatomy, hardware: Hardware) -> int:
    tokenizer = anatomy.vocab_size * TOKENIZER_BYTES_PER_ENTRY
    return hardware.process_bytes + GROWTH_BYTES + hardware.threads * THREAD_BYTES + tokenizer


def startup_peak(anatomy: Anatomy, hardware: Hardware) -> int:
    loading = anatomy.vocab_size * TOKENIZER_LOADING_BYTES_PER_ENTRY
    return max(hardware.startup_bytes, runtime_bytes(anatomy, hardware) + loading)


def slot_bytes(streamed: Iterable[Param]) -> int:
    """One buffer that can take any slab of these matrices."""
    largest = max((param.slab_bytes(param.slab_rows()) for param in streamed), default=0)
    return round_up(largest + SLOT_PADDING_BYTES, PAGE_BYTES) if largest else 0


def fused_footprint(traced: Footprint, anatomy: Anatomy, workload: Workload, external: bool) -> Footprint:
    """With fused blocks in place of transformers'. `external` says that Python does some of their projections."""
    tokens, linears = workload.batch * traced.chunk, [p for p in anatomy.matrices if p.role == "linear"]
    outputs = 4 * max(param.rows + param.cols for param in linears) * external
    # Between blocks there are an input and an output, and under `model.generate` an attention mask.
    activations = 2 * traced.carry_bytes + tokens * (outputs + anatomy.mask_bytes * workload.context // HEAP_SLACK)
    sliding = traced.cache_bytes > traced.full_attention_bytes  # such a layer copies its window for each token
    activations += sliding * traced.largest_layer_bytes
    return replace(traced, activation_bytes=activations)


def native_footprint(footprint: Footprint, anatomy: Anatomy, workload: Workload, runner: bool) -> Footprint:
    """With native programs' workspace. The native `runner` keeps windows and recurrent state in its own way."""
    ranks = max((layer.rank for layer in workload.adapter.layers.values()), default=0) if workload.adapter else 0
    rows = max(workload.batch * footprint.chunk, anatomy.active_experts, 1 + workload.draft_tokens)
    workspace = 4 * rows * (anatomy.workspace_floats + SIDE_BY_SIDE * ranks)
    workspace *= 1 + (workload.mesh.tp > 1)  # ranks sum contiguous copies of their results
    span, size = longest_span(workload, footprint), ITEM_BYTES[anatomy.dtype]
    rings = sum(ring_tokens(window, span, workload.context) * values * size for window, values in anatomy.windows)
    cache = footprint.full_attention_bytes + workload.batch * (rings + anatomy.state_bytes)
    return replace(footprint, workspace_bytes=workspace, cache_bytes=max(footprint.cache_bytes, cache * runner))


def graph_footprint(footprint: Footprint, decoding: int, anatomy: Anatomy, workload: Workload) -> Footprint:
    """With captured steps. `decoding` is the activations of transformers' forward for a token each, or 0.

    It is 0 where attention reads the KV cache in place. Otherwise a step gathers a layer's keys and values, once as
    it is first run and again in its graph.
    """
    tokens, gathered = graph_tokens(workload), footprint.largest_layer_bytes * bool(decoding)
    pool = tokens * (GRAPH_FLOAT_BYTES * anatomy.workspace_floats + footprint.logit_bytes)
    pool += int(DEVICE_SLACK * (decoding + gathered * (1 + footprint.narrow)))
    tables = 2 * workload.context * anatomy.rotary_values * ITEM_BYTES[anatomy.dtype]  # LongRoPE has two
    state = (footprint.cache_bytes - footprint.full_attention_bytes) * (not anatomy.rewinds)
    sliding = footprint.cache_bytes > footprint.full_attention_bytes  # a prompt copies a layer's window from its ring
    activations = footprint.activation_bytes + footprint.largest_layer_bytes * (sliding or bool(decoding))
    return replace(footprint, graph_bytes=pool + tables + state, activation_bytes=activations)


def sampler_graph_bytes(plan: Plan) -> int:
    """Where the logits are: those that captured steps write, and the graphs that sample from them."""
    sampling = (SAMPLING_COPIES + 2) * 4 * plan.anatomy.vocab_size + 8 * plan.workload.context * (
        1 + plan.workload.batch
    )
    return plan.captured * (sampling + plan.graph_tokens * plan.footprint.logit_bytes)


def graph_bytes(plan: Plan, tile: int) -> int:
    """On each accelerator."""
    if not plan.captured:
        return 0
    anatomy, abilities = plan.anatomy, plan.hardware.abilities
    assert abilities is not None
    # Without a kernel, the unpacking and the copy of an expert are in the graph too.
    unpacks = any(p.scheme and not has_kernel(abilities, p) for p in anatomy.matrices if p.role != "embedding")
    copied = (p.device_bytes(p.rows) for p in anatomy.matrices if p.experts and not groups_experts(abilities, p))
    looked_up = (plan.graph_tokens * TILE_ROWS * p.cols for p in anatomy.matrices if p.role != "linear" and p.scheme)
    unpacked = max(unpacks * _largest_tile(anatomy, tile), min(max(looked_up, default=0), _largest_tile(anatomy, tile)))
    return plan.footprint.graph_bytes + TILE_BYTES_PER_WEIGHT * unpacked + max(copied, default=0)


def has_kernel(abilities: Abilities, param: Param) -> bool:
    scheme = param.scheme
    return scheme is None or (scheme.bits in abilities.widths if scheme.affine else abilities.compact)


def groups_experts(abilities: Abilities, param: Param) -> bool:
    return has_kernel(abilities, param) and (param.scheme.bits if param.scheme else 16) in abilities.expert_widths


def run_memory(
    anatomy: Anatomy, footprint: Footprint, workload: Workload, hardware: Hardware, quantizing: bool
) -> Memory:
    """Memory for inference, with every weight resident."""
    sampling = (
        (SAMPLING_COPIES + workload.draft_tokens) * 4 * anatomy.vocab_size
    )  # a draft token's position keeps its noise
    text = workload.context * (PROMPT_BYTES_PER_TOKEN + workload.batch * ID_BYTES)
    text += text_bytes(anatomy.vocab_size, workload)
    portable = not hardware.native_kernel and anatomy.bits is not None
    loading = 0 if anatomy.bits is not None else SLAB_SCRATCH_BYTES + conversion_bytes(anatomy)
    return Memory(
        runtime=runtime_bytes(anatomy, hardware) + text + quantizing * QUANTIZER_RESIDUE_BYTES,
        weights=anatomy.weight_bytes + anatomy.buffer_bytes,
        cache=footprint.cache_bytes,
        activations=HEAP_SLACK * footprint.activation_bytes + footprint.workspace_bytes,
        logits=logit_bytes(footprint, workload) + workload.batch * sampling,
        scratch=max(SLAB_SCRATCH_BYTES if portable else NATIVE_SCRATCH_BYTES, loading),
        vision=workload.vision.nbytes(workload.batch, workload.context) if workload.vision else 0,
    )


def training_memory(
    anatomy: Anatomy,
    footprint: Footprint,
    hardware: Hardware,
    quantizing: bool,
    training: Training,
    full: bool,
) -> Memory:
    """Memory for training, without the trained tensors' state. The scratch is each accelerator's, if there are any."""
    scratch = (
        (UPDATE_PIECES + full * STAGING_SLOTS * bool(hardware.accelerators)) * STATE_BYTES * training.piece_weights
    )
    if hardware.accelerators:
        cast = (p for p in anatomy.matrices if not (full or p.scheme) and p.dtype != training.dtype)
        scratch += 2 * device_slot_bytes(cast)
    else:
        scratch += SLAB_SCRATCH_BYTES + (conversion_bytes(anatomy) if anatomy.bits is None else 0)
    growth = TRAINING_GROWTH_BYTES + hardware.threads * BLAS_THREAD_BYTES + GRAPH_BYTES * len(anatomy.params)
    return Memory(
        runtime=runtime_bytes(anatomy, hardware) + growth + quantizing * QUANTIZER_RESIDUE_BYTES,
        weights=anatomy.weight_bytes + anatomy.buffer_bytes,
        cache=footprint.cache_bytes,
        activations=footprint.activation_bytes + training.burst_bytes,
        logits=0,  # they exist while no block works, and count among the activations
        scratch=scratch,
    )


def staging_memory(training: Training, full: bool) -> Memory:
    """On the host of accelerators: the buffers that state is updated in, and the pinned ones that it passes through."""
    piece = STATE_BYTES * training.piece_weights
    pinned = full * 2 * STAGING_SLOTS * (1 << (piece - 1).bit_length())
    return Memory(scratch=UPDATE_PIECES * piece + pinned)


def logit_bytes(footprint: Footprint, workload: Workload) -> int:
    return (
        workload.batch * footprint.logit_bytes * (footprint.chunk if workload.all_logits else 1 + workload.draft_tokens)
    )


def draft_bytes(draft: Plan | None) -> int:
    """What a draft model adds to the device that it shares with the model."""
    if draft is None:
        return 0
    if draft.accelerators:  # a model that is not quantized has no scratch there to share
        return draft.accelerators[0].memory.total - draft.accelerators[0].memory.runtime
    return draft.memory.total - draft.memory.runtime - draft.memory.scratch


def adapter_bytes(anatomy: Anatomy, adapter: Adapter | None) -> dict[str, int]:
    """By the name of the base matrix. LoRA's matrices are held in float32."""
    layers = adapter.layers if adapter else {}
    return {
        p.name: 4 * layers[p.name].count(p)
        + 2 * DEVICE_ALIGNMENT
        + layers[p.name].dora * (4 * p.rows + 2 * DEVICE_ALIGNMENT)
        for p in anatomy.params
        if p.name in layers
    }


def staging_bytes(anatomy: Anatomy) -> int:
    """Host memory for weights on their way to an accelerator."""
    dense = max((param.nbytes for param in anatomy.params if not param.is_matrix), default=0)
    return max(SLAB_SCRATCH_BYTES, dense) + (conversion_bytes(anatomy) if anatomy.bits is None else 0)


def tile_weights(device: Accelerator) -> int:
    """Large tiles need fewer launches, and small devices small tiles."""
    return min(max(device.limit_bytes // TILE_SHARE // TILE_BYTES_PER_WEIGHT, 2**15), 2**24)


def device_scratch_bytes(plan: Plan, tile: int) -> int:
    """A tile being unpacked or a slab being loaded, a product's input with its channels scaled, and grouped experts."""
    anatomy, cols = plan.anatomy, max((param.cols for param in plan.anatomy.matrices if param.scheme), default=0)
    stacks = [param for param in anatomy.matrices if param.experts and anatomy.expert_pairs and not plan.training]
    pairs = plan.step_tokens * (anatomy.active_experts or 1)
    grouped = pairs * max((PAIR_BYTES * (param.rows + param.cols) for param in stacks), default=0)
    return (
        TILE_BYTES_PER_WEIGHT * _largest_tile(anatomy, tile, bool(plan.training))
        + 8 * cols * plan.step_tokens
        + grouped
    )


def _largest_tile(anatomy: Anatomy, tile: int, across_experts: bool = False) -> int:
    packed = [param for param in anatomy.matrices if param.scheme]
    sizes = (round_up(p.rows, TILE_ROWS) * p.cols * max(p.experts * across_experts, 1) for p in packed)
    cols = max((param.cols for param in packed), default=0)
    return min(max(tile, TILE_ROWS * cols), max(sizes, default=0))


def device_slot_bytes(matrices: Iterable[Param]) -> int:
    return max((param.device_bytes(param.slab_rows()) for param in matrices), default=0)


def pinned_bytes(param: Param) -> int:
    """Each slab is kept as it will be on the device. That is room for the stored layout too."""
    return (param.experts or 1) * sum(param.device_bytes(stop - start) for start, stop in param.slabs())


def pinned_chunks(nbytes: int) -> list[int]:
    """torch rounds each pinned allocation up to a power of two, so a large region is made of such pieces."""
    whole, rest = divmod(round_up(nbytes, PINNED_STEP_BYTES), PINNED_CHUNK_BYTES)
    return [PINNED_CHUNK_BYTES] * whole + [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]


def pinned_buffer_bytes(streamed: Iterable[Param], slots: int) -> int:
    return 1 << (slots * slot_bytes(streamed) - 1).bit_length()


def conversion_bytes(anatomy: Anatomy) -> int:
    """Checkpoints hold experts in pieces. One expert's pieces, stacked and then joined, are alive at once."""
    return max((3 * p.count // p.experts * ITEM_BYTES[p.dtype] for p in anatomy.matrices if p.experts), default=0)


def quantize_peak(anatomy: Anatomy, window: Footprint, recipe: Recipe, hardware: Hardware, mixed: bool) -> int:
    """`window` is the footprint of one calibration window."""
    peak = runtime_bytes(anatomy, hardware) + conversion_bytes(anatomy) + TENSOR_BYTES * len(anatomy.params)
    if recipe.calibrated or mixed:
        peak += anatomy.buffer_bytes + sum(param.nbytes for param in anatomy.params if not param.is_matrix)
    peak += max(_solving_bytes(anatomy, window, recipe), _sensitivity_bytes(anatomy, window) if mixed else 0)
    return max(peak, startup_peak(anatomy, hardware))


def export_peak(anatomy: Anatomy, hardware: Hardware, adapter: Adapter | None, gguf: bool) -> int:
    """Everything is read in float32. A run has at least one head's rows, and a tensor without rows comes whole."""
    runs = (128 * p.cols if len(p.shape) in (2, 3) else p.count for p in anatomy.params)
    converting = SOLVER_BYTES["rtn"] + 32 * max(runs) + 2 * conversion_bytes(anatomy)
    converting += 3 * max(adapter_bytes(anatomy, adapter).values(), default=0)
    objects = TENSOR_BYTES * len(anatomy.params) + 8 * KIB * sum(param.experts for param in anatomy.params)
    peak = (
        runtime_bytes(anatomy, hardware) + objects + max(converting, gguf * GGUF_BYTES_PER_ENTRY * anatomy.vocab_size)
    )
    return max(peak, startup_peak(anatomy, hardware) if adapter else hardware.startup_bytes)  # it may have a tokenizer


def sensitivity_positions(vocab_size: int) -> int:
    """How many of a window's predictions the sensitivity is taken from."""
    return min(max(SENSITIVITY_LOGITS // vocab_size, 16), SENSITIVITY_WINDOW)


def calibration_batch(window: Footprint) -> int:
    """How many windows share a forward pass, and so one reading of the weights. The limit must not affect results."""
    return min(1 + BATCH_BYTES // max(HEAP_SLACK * window.activation_bytes, 1), MAX_CALIBRATION_BATCH)


def solver_workers(params: Iterable[Param], method: str, threads: int) -> int:
    """How many threads may solve these matrices at once, within what the plan has for the solver and for threads."""
    each = SOLVER_RUN_BYTES[method] + max(
        (_whole_bytes(p, method) for p in params if solved_whole(p, method)), default=0
    )
    return max(min((SOLVER_BYTES[method] + threads * THREAD_BYTES // 2) // each, threads), 1)


def solved_whole(param: Param, method: str) -> bool:
    if param.scheme is None or param.rows * param.cols > WHOLE_MATRIX_WEIGHTS:
        return False
    return method != "best" or bool(param.experts and _whole_bytes(param, method) <= SOLVER_BYTES[method] // 2)


def _whole_bytes(param: Param, method: str) -> int:
    factors = {"default": _factor_bytes(param), "best": _factor_bytes(param) + _panel_bytes(param)}.get(method, 0)
    return param.slab_bytes(param.rows) + param.dense_bytes // (param.experts or 1) + factors


def _solving_bytes(anatomy: Anatomy, window: Footprint, recipe: Recipe) -> int:
    if not recipe.calibrated:
        return SOLVER_BYTES[recipe.method]
    total = SOLVER_BYTES[recipe.method] + HEAP_SLACK * (
        window.activation_bytes + recipe.window_count * window.carry_bytes
    )
    panels = max(map(_panel_bytes, anatomy.matrices), default=0) if recipe.method == "best" else 0
    return total + _statistics_bytes(anatomy) + panels


def _statistics_bytes(anatomy: Anatomy) -> int:
    """The sums of the largest block, and what is made from one matrix's."""
    sums: Counter[str] = Counter()
    for param in anatomy.matrices:
        sums[param.unit] += (param.experts or 1) * param.cols * (8 + 4 * param.sketch_rank)
    return max(sums.values(), default=0) + max(map(_factor_bytes, anatomy.matrices), default=0)


def _factor_bytes(param: Param) -> int:
    """The principal directions in their several forms, and the stages of error feedback."""
    return 4 * param.cols * (4 * (param.sketch_rank + bool(param.experts) * POOL_RANK) + 64)


def _panel_bytes(param: Param) -> int:
    """The factors of one matrix's Hessian, and the copies that making one of them takes."""
    panel = min(param.cols, GPTQ_PANEL_COLS)
    return 4 * panel * (param.cols + 3 * panel)


def solver_bytes(anatomy: Anatomy, recipe: Recipe) -> int:
    """On an accelerator that quantizes: the solver's work, or one window's product with one matrix."""
    tokens = recipe.window_tokens(anatomy.max_context)
    product = max((8 * tokens * (param.rows + param.cols) for param in anatomy.matrices), default=0)
    return max(SOLVER_BYTES["rtn"], product + SLAB_SCRATCH_BYTES)


def _sensitivity_bytes(anatomy: Anatomy, window: Footprint) -> int:
    """What the backward pass needs waits on disk, so one block's activations and gradients are alive at once."""
    logits = 4 * 4 * sensitivity_positions(anatomy.vocab_size) * anatomy.vocab_size
    noise = sum(4 * (param.rows + param.cols) + GRAPH_BYTES for param in anatomy.matrices)
    return SOLVER_BYTES["default"] + int(2 * HEAP_SLACK * window.activation_bytes) + logits + noise
