"""Guesses at the next tokens, from a draft model or from the text so far. A wrong one costs only time."""

from array import array
from collections.abc import Callable

from torch import Tensor

from snugfit.engine.track import Branch, Track
from snugfit.modeling.kv_cache import shared_length
from snugfit.runners.guard import Guard

# How often the token after an earlier match of this many tokens comes again. Rough, and only for how far to guess.
MATCH_CHANCES = {2: 0.4, 3: 0.55, 4: 0.7, 8: 0.85}
TRUSTED_MATCH = 4  # tokens, from which the text is a better guide than a draft
USUAL_CHANCE = 0.6  # that a draft's next guess is right, before it is made. After, its own probability is a fair guide.
RUNNERS_UP = 3  # at each place

Perturb = Callable[[int, Tensor], Tensor]  # the logits for the nth next token, to scores whose largest is the sample


def look_up(tokens: list[int], most: int, least_chance: float, least_match: int = 2) -> list[int]:
    """What followed the latest earlier occurrence of the longest ending that has one."""
    text = array("I", tokens)
    data, width = text.tobytes(), text.itemsize
    for length in sorted((n for n in MATCH_CHANCES if least_match <= n < len(tokens)), reverse=True):
        ending, at = data[-length * width :], len(data) - width
        while (at := data.rfind(ending, 0, at)) > 0 and at % width:
            at += len(ending) - 1
        if at < 0:
            continue
        start, chance = at // width + length, 1.0
        for count in range(most):
            chance *= MATCH_CHANCES[max(n for n in MATCH_CHANCES if n <= length + count)]
            if chance < least_chance:
                break
            text.append(text[start + count])  # a match that reaches the end goes on into its own guesses
        return text[len(tokens) :].tolist()
    return []


class Draft:
    """A smaller model with the same tokenizer. Its cache lasts from one answer to the next."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._track: Track | None = None
        self._fed: list[int] = []

    def __deepcopy__(self, memo: object) -> "Draft":
        return self  # its track holds raw addresses

    def guess(
        self, tokens: list[int], most: int, least_chances: tuple[float, float], perturb: Perturb
    ) -> tuple[list[int], list[Branch]]:
        """Its likeliest run of tokens, and runners-up along it, best first.

        `least_chances` are what a guess needs to be worth checking, and to be worth a pass of the draft too.
        """
        plan = self._guard.plan
        most = min(most, plan.workload.context - len(tokens))
        if most <= 0:
            return [], []
        shared, self._fed = shared_length(self._fed, tokens), []  # unknown, should a pass be interrupted
        if not (shared and self._track and self._track.rewind(shared)):
            self._track, shared = None, 0  # frees the arena for the next cache
            self._track = Track(self._guard, self._guard.new_cache())
        guesses: list[int] = []
        others: list[tuple[float, Branch]] = []
        fresh, chance = tokens[shared:], 1.0
        while not guesses or (len(guesses) < most and chance * USUAL_CHANCE >= least_chances[1]):
            # Vocabularies may be padded to different sizes.
            (logits,) = self._track.feed([min(token, plan.anatomy.vocab_size - 1) for token in fresh])
            top = perturb(len(guesses), logits.float()).softmax(-1).topk(1 + RUNNERS_UP)
            (best, token), *rest = zip((top.values * chance).tolist(), top.indices.tolist(), strict=True)
            others += [(each, Branch(len(tokens) + len(guesses), other)) for each, other in rest]
            fresh, chance = [token], best
            guesses += fresh
        self._fed = tokens + guesses[:-1]
        return guesses, [branch for each, branch in sorted(others, reverse=True) if each >= least_chances[0]]
