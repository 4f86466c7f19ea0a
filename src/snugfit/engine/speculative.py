"""Speculative decoding: draft tokens from a draft model or by prompt lookup. A wrong one costs only time.

The model samples every token itself, with the noise that it would have used anyway. A draft token that matches only
lets the next position's logits be used too, so the output's distribution is the model's own.
"""

from array import array
from dataclasses import dataclass, field, replace

from torch import Tensor

from snugfit.engine.kv_pool import KVPool, shared_length
from snugfit.engine.sequence import Sequence
from snugfit.planner.forecast import least_chance
from snugfit.runners.guard import Guard
from snugfit.runners.model_runner import ModelRunner
from snugfit.runners.step import Branch, Span

# How often the token after an earlier match of this many tokens comes again. Rough, and only for how far to draft.
MATCH_CHANCES = {2: 0.4, 3: 0.55, 4: 0.7, 8: 0.85}
TRUSTED_MATCH = 4  # tokens, from which the text is a better guide than a draft
USUAL_CHANCE = 0.6  # that a draft model's next token is right, before its own probability is known
RUNNERS_UP = 3  # tree candidates at each position


@dataclass(eq=False)
class Proposal:
    sequence: Sequence
    most: int  # draft tokens that it has room for
    tokens: list[int] = field(default_factory=list)
    others: list[tuple[float, Branch]] = field(default_factory=list)  # runners-up, with their chances
    chance: float = 1.0  # that all of `tokens` are right


class Speculator:
    def __init__(self, guard: Guard, draft: Guard | None) -> None:
        self._guard, self._draft = guard, draft and DraftModel(draft)
        self._chances: dict[int, tuple[float, float]] = {}  # by the count of sequences

    def extend(self, work: list[tuple[Sequence, Span]], takes_branches: bool) -> list[tuple[Sequence, Span]]:
        """Adds draft tokens to the spans of sequences that decode."""
        plan, proposals = self._guard.plan, [Proposal(each, self._room(each)) for each, _ in work]
        if (count := len(work)) not in self._chances:
            self._chances[count] = least_chance(plan, False, count), least_chance(plan, True, count)
        to_verify, to_draft = self._chances[count]
        for each in proposals if plan.workload.lookup else ():
            each.tokens = look_up(each.sequence.tokens, each.most, to_verify, TRUSTED_MATCH if self._draft else 2)
        if self._draft:
            self._draft.propose([each for each in proposals if each.most and not each.tokens], to_draft)
        extended = []
        for (sequence, span), each in zip(work, proposals, strict=True):
            likely = [branch for chance, branch in sorted(each.others, reverse=True) if chance >= to_verify]
            branches, tokens = likely[: (each.most - len(each.tokens)) * takes_branches], span.tokens + each.tokens
            sequence.drafted_tokens += len(each.tokens) + len(branches)
            extended.append(
                (sequence, replace(span, tokens=[*map(int, tokens)], outputs=len(tokens), branches=branches))
            )
        return extended

    def release(self, sequence: Sequence) -> None:
        if self._draft and sequence.draft_slot:
            self._draft.pool.release(sequence.draft_slot)
        sequence.draft_slot = None

    def _room(self, sequence: Sequence) -> int:
        """How many tokens to draft: none before the first answer token, or past max_length or LongRoPE's switch."""
        length, switch = len(sequence.tokens), self._guard.rope.switch
        end = min(sequence.max_length - 1, switch) if switch and length <= switch else sequence.max_length - 1
        return min(self._guard.plan.workload.draft_tokens, end - length) * (len(sequence.times) > 1)


class DraftModel:
    """A smaller model with the same tokenizer, and a KV pool of its own."""

    def __init__(self, guard: Guard) -> None:
        self._plan, self._runner, self.pool = guard.plan, ModelRunner(guard), KVPool(guard.plan, guard.sliding_window)
        self._context = guard.rope.switch or guard.plan.workload.context

    def propose(self, proposals: list[Proposal], least_chance: float) -> None:
        """Fills in each one's likeliest run of tokens, for as long as another is worth a forward pass."""
        if any(not each.sequence.draft_slot for each in proposals) and self._runner.refresh():
            self.pool.forget_tokens()
        active = [each for each in proposals if self._prepare(each)]
        try:
            while active:
                for each, logits in self._forward(active):
                    _add_token(each, logits)
                    if len(each.tokens) == each.most or each.chance * USUAL_CHANCE < least_chance:
                        active.remove(each)
        except BaseException:
            self.pool.forget_tokens()
            raise

    def _prepare(self, proposal: Proposal) -> bool:
        """Rewinds its slot past any rejected tokens. False if the draft model has no room for it."""
        sequence, slot = proposal.sequence, proposal.sequence.draft_slot
        proposal.most = min(proposal.most, self._context - len(sequence.tokens))
        if proposal.most <= 0 or (not slot and self.pool.in_use == self._plan.workload.batch):
            return False
        if slot is None:
            sequence.draft_slot = self.pool.acquire(sequence.tokens, min(sequence.max_length, self._context))
        elif (shared := shared_length(slot.tokens, sequence.tokens)) >= slot.floor:
            del slot.tokens[shared:]
        else:
            slot.tokens, slot.floor = [], 0
        return True

    def _forward(self, proposals: list[Proposal]) -> list[tuple[Proposal, Tensor]]:
        """One step. Returns the logits of those that have no token left to compute."""
        work, complete, budget = [], [], self._plan.step_tokens
        for each in proposals:
            slot, tokens = each.sequence.draft_slot, each.sequence.tokens + each.tokens
            if slot and (new := tokens[len(slot.tokens) :][:budget]):
                work.append((slot, Span(slot.id, 0, len(slot.tokens), new)))
                complete.append(each if work[-1][1].length == len(tokens) else None)
                budget -= len(new)
        step, last = self.pool.step(work), self._plan.anatomy.vocab_size - 1
        # Vocabularies may be padded to different sizes.
        spans = [replace(span, tokens=[min(int(token), last) for token in span.tokens]) for span in step.spans]
        outputs = self._runner.execute(replace(step, spans=spans))
        return [(each, logits[0]) for each, logits in zip(complete, outputs, strict=True) if each]


def _add_token(proposal: Proposal, logits: Tensor) -> None:
    ahead, sequence = len(proposal.tokens), proposal.sequence
    top = sequence.sampler.perturb(ahead, logits.float()).softmax(-1).topk(1 + RUNNERS_UP)
    (proposal.chance, token), *rest = zip((top.values * proposal.chance).tolist(), top.indices.tolist(), strict=True)
    proposal.others += [(chance, Branch(len(sequence.tokens) + ahead, other)) for chance, other in rest]
    proposal.tokens.append(token)


def look_up(tokens: list[int], most: int, least_chance: float, least_match: int = 2) -> list[int]:
    """Prompt lookup: what followed the latest earlier occurrence of the longest ending that has one."""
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
            text.append(text[start + count])  # a match that reaches the end goes on into its own draft tokens
        return text[len(tokens) :].tolist()
    return []
