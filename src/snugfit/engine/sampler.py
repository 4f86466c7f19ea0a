"""Picks one sequence's tokens from its logits, after transformers' logits processors."""

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugfit.engine.logit_rules import LogitRules
from snugfit.modeling import compat
from snugfit.modeling.skeleton import Model, quiet
from snugfit.runners.graph_sampler import GraphSampler, pick, reads_ids, settings_of
from snugfit.spec.errors import SnugfitError
from snugfit.spec.settings import Sampling

GREEDY_BELOW = 1e-4  # a smaller temperature would overflow the logits


class Logprobs(NamedTuple):
    """Of one position, by the model's own logits."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens, with theirs


class Sampler:
    """Draws each position's noise once, in order, as `torch.multinomial` does.

    A draft model can be shown the noise of later positions, which makes it predict the samples at any temperature
    (arXiv 2408.07978). With no `generator`, the noise is torch's own. With `graphs`, an accelerator picks each
    token in one launch.
    """

    def __init__(
        self,
        config: Any,
        processors: Any,
        vocab_size: int,
        device: torch.device,
        generator: torch.Generator | None,
        graphs: GraphSampler | None = None,
    ) -> None:
        self._temperature = (config.temperature or 1.0) if config.do_sample else None
        self._processors, self._size, self._device, self._generator = processors, vocab_size, device, generator
        self._ids = torch.empty(1, 0, dtype=torch.int64, device=device)
        self._settings = settings_of(processors) if graphs else None
        self._graphs, self._known = None if self._settings is None else graphs, 0
        self._noise: deque[Tensor] = deque()
        self.rules: LogitRules | None = None
        self.top_logprobs: int | None = None  # None records no `logprobs`
        self.logprobs: list[Logprobs] = []

    @classmethod
    def of(
        cls,
        model: Model,
        graphs: GraphSampler | None,
        sampling: Sampling,
        seed: int,
        prompt: list[int],
        **settings: Any,
    ) -> "Sampler":
        """With the model's generation config wherever `sampling` and `settings` leave it alone."""
        with quiet():
            config = compat.merged_generation_config(model, **sampling_settings(model, sampling), **settings)
            processors = compat.logits_processors(model, config, torch.tensor([prompt], device=model.device))
        size = vars(model)["snugfit_plan"].anatomy.vocab_size
        return cls(config, processors, size, model.device, torch.Generator(model.device).manual_seed(seed), graphs)

    def ids(self, tokens: list[int]) -> Tensor:
        """[1, len(tokens)]. They must start with those of the last call."""
        if self._ids.shape[1] < len(tokens):
            room = max(2 * len(tokens), self._graphs.context if self._graphs else 0)
            with torch.inference_mode(False):
                self._ids, self._known = self._ids.new_full((1, room), tokens[0]), 0
        if len(tokens) == self._known + 1:
            self._ids[0, self._known].fill_(tokens[-1])  # a copy from the host would wait for the device
        elif len(tokens) > self._known:
            self._ids[0, self._known : len(tokens)] = torch.tensor(tokens[self._known :], device="cpu")
        self._known = max(self._known, len(tokens))
        return self._ids[:, : len(tokens)]

    def sample(self, tokens: list[int], logits: Tensor) -> int:
        ids, noise = self.ids(tokens) if reads_ids(self._processors) else None, None
        if self._temperature is not None:
            self._ahead(0)
            noise = self._noise.popleft()
        own = logits.to(self._device)
        logits = self.rules.apply(own) if self.rules else own
        if self._graphs:
            padded = None if ids is None else self._ids[:, : self._graphs.context]
            token = int(self._graphs.pick(self._settings, self._processors, logits, padded, noise))
        else:
            token = int(pick(self._processors, logits, ids, noise))
        if token < 0:
            remedy = " They may have overflowed: use --dtype bfloat16 or float32." * (own.dtype == torch.float16)
            raise SnugfitError(f"The model's logits are not finite.{remedy}")
        if self.rules:
            self.rules.advance(token)
        if self.top_logprobs is not None:
            values, top = (every := own.float().log_softmax(-1)).topk(min(self.top_logprobs, len(own)))
            self.logprobs.append(
                Logprobs(token, float(every[token]), [*zip(top.tolist(), values.tolist(), strict=True)])
            )
        return token

    def perturb(self, ahead: int, logits: Tensor) -> Tensor:
        """A draft's logits for the token `ahead` positions on, as scores whose largest would be the sample."""
        logits = pad(logits.to(self._device), (0, self._size - len(logits)), value=-torch.inf)
        return logits if self._temperature is None else logits / self._temperature - self._ahead(ahead).log()

    def clear(self) -> None:
        """Frees its tensors, once the sequence has ended."""
        self._noise.clear()
        self.rules = None
        self._ids, self._known = self._ids[:, :0].clone(), 0

    def _ahead(self, count: int) -> Tensor:
        while len(self._noise) <= count:
            noise = torch.empty(self._size, dtype=torch.float32, device=self._device)
            self._noise.append(noise.exponential_(generator=self._generator))
        return self._noise[count]


def sampling_settings(model: Model, sampling: Sampling) -> dict[str, Any]:
    """Changes to the model's generation config."""
    config = model.generation_config
    settings: dict[str, Any] = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True}
    settings |= {"prompt_lookup_num_tokens": None, "stop_strings": None, "guidance_scale": None}
    if sampling.repetition_penalty is not None:
        settings["repetition_penalty"] = float(sampling.repetition_penalty)
    if sampling.temperature is None:
        sample = bool(config.do_sample) or (sampling.top_p, sampling.top_k, sampling.min_p) != (None,) * 3
    else:
        sample = sampling.temperature >= GREEDY_BELOW
    if not sample:
        return settings | {"do_sample": False}
    chosen = {"temperature": sampling.temperature, "top_p": sampling.top_p, "min_p": sampling.min_p}
    # transformers would otherwise add a top-k of 50 that nobody asked for.
    settings |= {"do_sample": True, "top_k": config.top_k or 0 if sampling.top_k is None else sampling.top_k}
    return settings | {name: float(value) for name, value in chosen.items() if value is not None}
