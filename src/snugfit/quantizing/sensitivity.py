"""Sensitivity analysis for mixed precision: how much each matrix's quantization error would move the predictions.

To second order, errors E in a matrix cost a KL divergence of <E, G>^2 / 2, averaged over G, the gradient of
the log-likelihood of tokens that the model itself samples. Rounding errors are independent, with a variance
that is close to a row's factor times a column's. The sum then needs only two token-by-token Gram matrices, one
of the inputs and one of the output gradients, and never G itself.
"""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import cross_entropy

from snugfit.backends.registry import backend_for
from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.io.spill import Spill, Spilled
from snugfit.modeling.probe import forward_options
from snugfit.modeling.skeleton import Model, quiet
from snugfit.modeling.source import Source
from snugfit.offload.disk_prefetch import DiskPrefetcher
from snugfit.planner.memory import sensitivity_positions
from snugfit.quant.noise import rounding_noise
from snugfit.quantizing.calibration import Windows
from snugfit.quantizing.observed import ObservedMatrix, observed_model
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import SnugfitError, summarize
from snugfit.spec.progress import Progress
from snugfit.spec.scheme import Scheme
from snugfit.spec.settings import SENSITIVITY_WINDOW

WINDOWS = 12


def measure_sensitivity(
    source: Source,
    checkpoint: Checkpoint,
    windows: Windows,
    scheme: Scheme,
    device: torch.device,
    folder: Path,
    progress: Progress,
) -> dict[str, float]:
    """For each matrix, the loss from a grid of one step over each group's whole range."""
    losses: dict[str, float] = defaultdict(float)
    chosen = [windows[index * len(windows) // WINDOWS] for index in range(WINDOWS)]
    generator = torch.Generator().manual_seed(0)
    with Spill(folder) as spill, progress.task("Measuring sensitivity", WINDOWS) as advance:
        model = observed_model(source, checkpoint, partial(_SensitivityMatrix, device, scheme, spill, losses))
        for window in chosen:
            spill.clear()
            try:
                _backpropagate(model, window[:SENSITIVITY_WINDOW], source.anatomy.vocab_size, spill, generator)
            except (AssertionError, RuntimeError) as error:
                if backend_for(device).is_out_of_memory(error):
                    raise
                raise SnugfitError(
                    f"Cannot measure the sensitivity of this {source.anatomy.model_type} model, because its "
                    f"backward pass fails: {summarize(error)} Name the bits with --bits."
                ) from error
            advance(1)
    return {param.name: losses[param.name] for param in source.anatomy.matrices}


def _backpropagate(model: Model, window: list[int], vocab_size: int, spill: Spill, generator: torch.Generator) -> None:
    def pack(tensor: Tensor) -> Tensor | Spilled:
        return tensor if isinstance(tensor, torch.nn.Parameter) or type(tensor) is not Tensor else spill.put(tensor)

    def unpack(saved: Tensor | Spilled) -> Tensor:
        return spill.get(saved) if isinstance(saved, Spilled) else saved

    positions = sensitivity_positions(vocab_size)
    with torch.inference_mode(False), torch.enable_grad(), saved_tensors_hooks(pack, unpack), quiet():
        logits = model(input_ids=torch.tensor([window]), **forward_options(model, None, positions)).logits
        logits = logits[0, -positions:].float()
        labels = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)[:, 0]
        loss = cross_entropy(logits, labels, reduction="sum")
        del logits
        loss.backward()


class _SensitivityMatrix(ObservedMatrix):
    def __init__(
        self,
        device: torch.device,
        scheme: Scheme,
        spill: Spill,
        losses: dict[str, float],
        param: Param,
        prefetcher: DiskPrefetcher,
    ) -> None:
        super().__init__(param, prefetcher, device)
        self._scheme, self._spill, self._losses = scheme, spill, losses
        self._noise: tuple[Tensor, Tensor] | None = None

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        rows = super().lookup(ids, dtype)
        by_row, _ = rounding_noise([rows], None, self._scheme)

        def on_gradient(gradient: Tensor) -> None:
            scaled = gradient.float() * by_row.sqrt()[:, None]
            self._add((scaled @ scaled.T) * (ids[:, None] == ids))

        # The graph starts here. The model may scale its embeddings in place, which a leaf would not allow.
        rows = rows.requires_grad_().clone()
        rows.register_hook(on_gradient)
        return rows

    def watch(self, x: Tensor, y: Tensor, expert: int | None) -> None:
        inputs = x.detach().flatten(0, -2).float()
        if not len(inputs):
            return
        by_row, by_col = self._noise or rounding_noise(self.slabs(expert), inputs, self._scheme)
        if expert is None:  # experts are too many to keep
            self._noise = by_row, by_col
        saved = self._spill.put((inputs * by_col) @ inputs.T), self._spill.put(by_row)

        def on_gradient(gradient: Tensor) -> None:
            gram, by_row = map(self._spill.get, saved)
            scaled = gradient.flatten(0, -2).float() * by_row.sqrt()
            self._add((scaled @ scaled.T) * gram)

        y.register_hook(on_gradient)

    def _add(self, terms: Any) -> None:
        if not terms.isfinite().all():
            raise SnugfitError(f"The gradient at {self.param.name} is not finite, so its sensitivity is unknown.")
        self._losses[self.param.name] += float(terms.sum())
