"""Resident 4-bit speed through `model.generate`, beside bitsandbytes NF4 and torch's int4 kernel, in turns."""

import argparse
import time
from statistics import median

import peers
import torch
from harness import LARGE, Scorecard
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import snugfit

ROUNDS = 5
NEW_TOKENS = 32


class Clock:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def decode_speed(model: PreTrainedModel, prompt: torch.Tensor, tokens: int) -> float:
    clock = Clock()
    with torch.inference_mode():
        model.generate(prompt, do_sample=False, max_new_tokens=tokens, eos_token_id=None, streamer=clock)
    return (tokens - 1) / (clock.times[-1] - clock.times[1])


def load_peer(name: str, dtype: torch.dtype, kind: str) -> PreTrainedModel:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    peers.replace_linears(model, peers.nf4 if kind == "NF4" else peers.TorchInt4)
    if kind == "torch int4":  # a dense head would cost it more than our 8-bit one costs us
        model.set_output_embeddings(peers.TorchInt4(model.get_output_embeddings()))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    name, card = parser.parse_args().model, Scorecard("bitsandbytes")
    models = {"snugfit": snugfit.load(name, bits=4, context=512, device="cpu")}
    for kind in ("NF4", "torch int4"):
        models |= {
            f"{kind}, {dtype}": load_peer(name, getattr(torch, dtype), kind) for dtype in ("bfloat16", "float32")
        }
    prompt = AutoTokenizer.from_pretrained(name)("Why is the sky blue?", return_tensors="pt").input_ids
    # The first call also warms each model up. A slow one gets fewer tokens, so that a round takes seconds.
    lengths = {label: min(max(int(10 * decode_speed(m, prompt, 3)), 4), NEW_TOKENS) for label, m in models.items()}
    rounds = [{label: decode_speed(m, prompt, lengths[label]) for label, m in models.items()} for _ in range(ROUNDS)]
    speeds = {label: sorted(found[label] for found in rounds) for label in models}
    card.header("Engine", "Decode, tokens/s", "Range")
    for label, found in speeds.items():
        card.row(label, f"{median(found):.2f}", f"{found[0]:.2f} to {found[-1]:.2f}")
    for kind, least in (("NF4", 1.5), ("torch int4", 1.0)):
        best = max(median(found) for label, found in speeds.items() if label.startswith(kind))
        card.target(f"snugfit / {kind} in its faster dtype", median(speeds["snugfit"]) / best, least=least)
    card.finish()


if __name__ == "__main__":
    main()
