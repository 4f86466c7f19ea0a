"""A lean loop for `generate` on one sequence, which can check several guessed tokens in one pass over the weights.

The model picks every token itself, with the random numbers that plain sampling would use, and a guess only lets the
next position's logits be used too. So the output's distribution is the model's own, whatever the guesses are. A draft
is shown the same random numbers, which makes it guess well at any temperature (arXiv 2408.07978).
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

from snugfit.engine.speculative import TRUSTED_MATCH, Draft, look_up
from snugfit.engine.track import Branch, Track
from snugfit.planner.forecast import least_chance
from snugfit.runners.guard import Guard

# With any of these, transformers decodes in a way of its own.
_OTHER_METHODS = ("custom_generate", "assistant_model", "tokenizer", "inputs_embeds", "position_ids", "synced_gpus")
_KNOWN_INPUTS = {"cache", "attention_mask", "position_ids", "logits_to_keep", "use_cache"}


@dataclass
class Tally:
    """Of the latest answer."""

    guessed: int = 0
    accepted: int = 0


class _Picker:
    """Draws each position's random numbers once, in order, as `torch.multinomial` does on the host."""

    def __init__(self, config: Any, vocab_size: int, device: torch.device) -> None:
        self._temperature = (config.temperature or 1.0) if config.do_sample else None
        self._size, self._device = vocab_size, device
        self._noise: deque[Tensor] = deque()

    def pick(self, scores: Tensor) -> int:
        if self._temperature is None:
            return _largest(scores)
        chances = scores.softmax(-1)
        if chances.isnan().any():
            raise RuntimeError("the model's probabilities are not finite")
        self._ahead(0)
        return _largest(chances / self._noise.popleft().to(scores.device))

    def perturb(self, ahead: int, logits: Tensor) -> Tensor:
        logits = pad(logits.to(self._device), (0, self._size - len(logits)), value=-torch.inf)
        return logits if self._temperature is None else logits / self._temperature - self._ahead(ahead).log()

    def _ahead(self, count: int) -> Tensor:
        while len(self._noise) <= count:
            self._noise.append(torch.empty(self._size, dtype=torch.float32, device=self._device).exponential_())
        return self._noise[count]


class Decoder:
    """Takes over when `generate` samples, or decodes greedily, one sequence of tokens and returns only those."""

    def __init__(self, guard: Guard, draft: Guard | None) -> None:
        self._guard, self._draft, self.tally = guard, draft and Draft(draft), Tally()
        model, plan, self._vocab_size = guard.model, guard.plan, guard.plan.anatomy.vocab_size
        self._chances = least_chance(plan, drafted=False), least_chance(plan, drafted=True)
        stock: Any = model.generate
        vars(model)["generate"] = update_wrapper(partial(self._generate, stock), stock)

    def _generate(self, stock: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        # PEFT's prompt tuning adds its tokens in a method that this loop does not call.
        adapted = getattr(self._guard.model.prepare_inputs_for_generation, "__self__", None) is not self._guard.model
        if adapted or len(args) > 1 or any(options.get(name) is not None for name in _OTHER_METHODS):
            return stock(*args, **options)
        named = {name: value for name, value in options.items() if name != "generation_config"}
        config, _ = self._guard.model._prepare_generation_config(options.get("generation_config"), **named)  # type: ignore[operator]
        if config.get_generation_mode() not in ("greedy_search", "sample") or config.return_dict_in_generate:
            return stock(*args, **options)
        return stock(*args, **options | {"custom_generate": partial(self._decode, options.get("streamer"))})

    def _decode(
        self,
        streamer: Any,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Any:
        cache, mask, self.tally = inputs.get("cache"), inputs.get("attention_mask"), Tally()
        plain = len(input_ids) == 1 and _KNOWN_INPUTS.issuperset(inputs) and (mask is None or bool(mask.all()))
        # A mask that is longer than the tokens means that they continue the cache, and do not repeat it.
        covered = getattr(generation_config, "_mask_length", None) if mask is None else mask.shape[1]
        plain = plain and covered == input_ids.shape[1] and type(cache) is DynamicCache
        plain = plain and self._guard.rope.alike(0, generation_config.max_length)
        if not (plain and inputs.get("use_cache") and inputs["cache"].get_seq_length() < covered):
            rules = logits_processor, stopping_criteria, generation_config
            return type(model)._sample(model, input_ids, *rules, streamer=streamer, **inputs)
        track, picker = Track(self._guard, cache), _Picker(generation_config, self._vocab_size, model.device)
        tokens = input_ids[0].tolist()
        try:
            for logits in self._predictions(track, tokens, generation_config.max_length, picker):
                scores = logits_processor(input_ids, logits[None].to(input_ids.device, torch.float32, copy=True))
                tokens.append(picker.pick(scores[0]))
                input_ids = torch.cat([input_ids, token := input_ids.new_tensor([tokens[-1:]])], dim=-1)
                if streamer is not None:
                    streamer.put(token[0].cpu())
                if stopping_criteria(input_ids, None).item():
                    break
        finally:
            track.rewind(min(track.length, len(tokens) - 1))  # guesses that were never picked
            track.close()
        if streamer is not None:
            streamer.end()
        return input_ids

    def _predictions(self, track: Track, tokens: list[int], max_length: int, picker: _Picker) -> Iterator[Tensor]:
        """The logits that follow `tokens`, to which the caller adds its pick each time."""
        while True:
            # The prompt goes alone, so that the first token does not wait for the draft to read it.
            fresh = tokens[track.length :]
            guesses, branches = self._guess(tokens, max_length, picker) if len(fresh) == 1 else ([], [])
            room = min(track.branch_room(), 1 + self._guard.plan.workload.draft_tokens) if branches else 0
            branches = branches[: max(room - 1 - len(guesses), 0)]
            self.tally.guessed += len(guesses) + len(branches)
            rows = track.feed(fresh + guesses, 1 + len(guesses), branches)
            for logits, guess in zip(rows, [*guesses, None], strict=False):
                yield logits
                if tokens[-1] != guess:
                    break
                self.tally.accepted += 1
            if (picked := Branch(len(tokens) - 1, tokens[-1])) in branches:
                self.tally.accepted += 1
                track.follow(index := branches.index(picked), picked)
                yield rows[1 + len(guesses) + index]
            track.rewind(len(tokens) - 1)

    def _guess(self, tokens: list[int], max_length: int, picker: _Picker) -> tuple[list[int], list[Branch]]:
        workload = self._guard.plan.workload
        most = min(workload.draft_tokens, max_length - len(tokens) - 1)
        found = look_up(tokens, most, self._chances[0], TRUSTED_MATCH if self._draft else 2) if workload.lookup else []
        if found or not self._draft:
            return found, []
        return self._draft.guess(tokens, most, self._chances, picker.perturb)


def _largest(scores: Tensor) -> int:
    """Its index. On the host, numpy finds that ten times as fast."""
    return int(scores.numpy().argmax() if scores.is_cpu else scores.argmax())
