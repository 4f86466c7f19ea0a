"""Sensitivity analysis for mixed precision: how much each matrix's quantization error would move the predictions.

To second order, errors E in a matrix cost a KL divergence of <E, G>^2 / 2, averaged over G, the gradient of
the log-likelihood of tokens that the model itself samples. Rounding errors are independent, with a variance
that is close to a row's factor times a column's. The sum then needs only two token-by-token Gram matrices, one
of the inputs and one of the output gradients, and never G itself.
"""

from collections import defaultdict
from functools import partial
from math import isfinite
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from snugfit.backends.registry import CPU, backend_for
from snugfit.io.spill import Spill, Spilled
from snugfit.modeling.probe import forward_options
from snugfit.modeling.skeleton import Model, quiet
from snugfit.modeling.source import Source
from snugfit.offload.disk_prefetch import DiskPrefetcher
from snugfit.planner.memory import sensitivity_positions
from snugfit.quant.noise import row_noise, stretches
from snugfit.quant.solver import RUN_WEIGHTS
from snugfit.quantizing.calibration import Windows, batches
from snugfit.quantizing.observed import Backing, ObservedMatrix, observed_model
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import SnugfitError, summarize
from snugfit.spec.progress import Progress
from snugfit.spec.scheme import Scheme
from snugfit.spec.settings import SENSITIVITY_WINDOW, SENSITIVITY_WINDOWS
from snugfit.system.host import multiplies_fast, release_memory

BATCH = 2  # windows in a pass on the host: as many tokens as one of calibration's, which the plan counts


def measure_sensitivity(
    source: Source, backing: Backing, windows: Windows, scheme: Scheme, folder: Path, progress: Progress
) -> dict[str, float]:
    """For each matrix, the loss from a grid of one step over each group's whole range."""
    losses: dict[str, float] = defaultdict(float)
    chosen = [windows[i * len(windows) // SENSITIVITY_WINDOWS][:SENSITIVITY_WINDOW] for i in range(SENSITIVITY_WINDOWS)]
    generator = torch.Generator().manual_seed(0)
    with Spill(folder) as spill, Spill(folder) as kept, progress.task("Measuring sensitivity", len(chosen)) as advance:
        observer = partial(_SensitivityMatrix, backing, scheme, spill, kept, losses)
        model = observed_model(source, backing.checkpoint, observer)
        for batch in batches(chosen, BATCH if backing.device == CPU else 1):
            spill.clear()
            try:
                _backpropagate(model, batch, source.anatomy.vocab_size, spill, generator)
            except (AssertionError, RuntimeError) as error:
                if backend_for(backing.device).is_out_of_memory(error):
                    raise
                raise SnugfitError(
                    f"Cannot measure the sensitivity of this {source.anatomy.model_type} model, because its "
                    f"backward pass fails: {summarize(error)} Name the bits with --bits."
                ) from error
            advance(len(batch))
    return {param.name: losses[param.name] for param in source.anatomy.matrices}


def _backpropagate(model: Model, batch: Windows, vocab_size: int, spill: Spill, generator: torch.Generator) -> None:
    def pack(tensor: Tensor) -> Tensor | Spilled:
        return tensor if isinstance(tensor, torch.nn.Parameter) or type(tensor) is not Tensor else spill.put(tensor)

    def unpack(saved: Tensor | Spilled) -> Tensor:
        return spill.get(saved) if isinstance(saved, Spilled) else saved

    positions = sensitivity_positions(vocab_size)
    with torch.inference_mode(False), torch.enable_grad(), saved_tensors_hooks(pack, unpack), quiet():
        with _WideAttention():
            logits = model(input_ids=torch.tensor(batch), **forward_options(model, None, positions)).logits
        release_memory()  # the graph's small nodes lie among the freed activations, which the logits cannot reuse
        loss = _SampledLoss.apply(logits, positions, generator)
        del logits
        loss.backward()
    release_memory()


class _SampledLoss(torch.autograd.Function):
    """Has the gradient of the cross-entropy with tokens sampled at the last positions, and takes few copies for it."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, positions: int, generator: torch.Generator) -> Tensor:
        ctx.gradient = torch.zeros_like(logits)
        for own, out in zip(logits[:, -positions:], ctx.gradient[:, -positions:], strict=True):
            chances = own.softmax(-1, dtype=torch.float32)
            labels = torch.multinomial(chances, 1, generator=generator)
            out.copy_(chances.scatter_add_(1, labels, torch.full(labels.shape, -1.0, dtype=torch.float32)))
            del chances
        return logits.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return vars(ctx).pop("gradient"), None, None


class _WideAttention(TorchFunctionMode):
    """Attends in float32 where the CPU would emulate the model's dtype, which makes the backward pass far slower."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not scaled_dot_product_attention or not args or multiplies_fast(dtype := args[0].dtype):
            return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(Tensor, lambda t: t.float() if t.dtype == dtype else t, (args, kwargs or {}))
        return func(*args, **kwargs).to(dtype)


class _SensitivityMatrix(ObservedMatrix):
    """`spill` lasts for one pass, and `kept` for all of them."""

    def __init__(
        self,
        backing: Backing,
        scheme: Scheme,
        spill: Spill,
        kept: Spill,
        losses: dict[str, float],
        param: Param,
        prefetcher: DiskPrefetcher,
    ) -> None:
        super().__init__(param, prefetcher, backing)
        self._scheme, self._spill, self._kept, self._losses = scheme, spill, kept, losses
        self._stretch: Tensor | None = None
        self._offsets: dict[int | None, int] = {}  # of each expert's deviations in `kept`

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        rows = super().lookup(ids, dtype)
        deviations = row_noise(rows, torch.ones(()), self._scheme).sqrt()

        def on_gradient(gradient: Tensor) -> None:
            self._add(float((_gram(gradient, deviations[:, None]) * (ids[:, None] == ids)).sum()))

        # The graph starts here. The model may scale its embeddings in place, which a leaf would not allow.
        rows = rows.requires_grad_().clone()
        rows.register_hook(on_gradient)
        return rows

    def watch(self, x: Tensor, y: Tensor, expert: int | None) -> None:
        if not x.numel():
            return
        inputs = _by_window(x.detach())
        stretch = self._stretch if self._stretch is not None else stretches(inputs.flatten(0, 1).float(), self._scheme)
        if expert is None:  # an expert sees too few tokens for one pass to speak for the others
            self._stretch = stretch
        if expert not in self._offsets:
            self._offsets[expert] = self._kept.put(self._deviations(expert, stretch)).offset
        saved = [self._spill.put(gram) for gram in self._grams(inputs, stretch.reciprocal())]

        def on_gradient(gradient: Tensor) -> None:
            self._kept.read(self._offsets[expert], deviations := torch.empty(self.param.rows, dtype=torch.float32))
            pairs = zip(self._grams(_by_window(gradient), deviations), map(self._spill.get, saved), strict=True)
            self._add(sum(float((of_outputs * of_inputs).sum()) for of_outputs, of_inputs in pairs))

        y.register_hook(on_gradient)

    def _deviations(self, expert: int | None, stretch: Tensor) -> Tensor:
        """Each row's factor in the standard deviation of its errors."""
        read, ranges = self.reader(expert), self.param.slabs(max(RUN_WEIGHTS // self.param.cols, 1))
        variances = torch.empty(self.param.rows, dtype=torch.float32)

        def job(start: int, stop: int) -> None:
            variances[start:stop] = row_noise(read(start, stop).to(self.device), stretch, self._scheme)

        self.workers.run(partial(job, *rows) for rows in ranges)
        return variances.sqrt_()

    def _grams(self, windows: Tensor, factors: Tensor) -> list[Tensor]:
        grams: dict[int, Tensor] = {}

        def job(index: int) -> None:
            grams[index] = _gram(windows[index], factors)

        self.workers.run(partial(job, index) for index in range(len(windows)))
        return [grams[index] for index in range(len(windows))]

    def _add(self, loss: float) -> None:
        if not isfinite(loss):
            raise SnugfitError(f"The gradient at {self.param.name} is not finite, so its sensitivity is unknown.")
        self._losses[self.param.name] += loss


def _by_window(values: Tensor) -> Tensor:
    """[windows, tokens, size]. Tokens that the model has pooled count as one window: their cross terms average to 0."""
    return values if values.dim() == 3 and len(values) <= BATCH else values.reshape(1, -1, values.shape[-1])


def _gram(values: Tensor, factors: Tensor) -> Tensor:
    """Of [tokens, size] values, times `factors`. They are widened a few columns at a time."""
    gram, step = values.new_zeros(len(values), len(values), dtype=torch.float32), max(RUN_WEIGHTS // len(values), 1)
    for piece, own in zip(values.split(step, 1), factors.expand(values.shape).split(step, 1), strict=True):
        scaled = piece.to(torch.float32, copy=True).mul_(own)
        gram.addmm_(scaled, scaled.T)
    return gram
