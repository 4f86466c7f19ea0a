"""LoRA with PEFT and transformers alone, as a process of its own. Prints JSON.

python benchmarks/peft_peer.py speed MODEL TEXT STEPS [ADAPTER]
python benchmarks/peft_peer.py quality MODEL TRAIN HELD_OUT STEPS BATCH
"""

import json
import sys
import time
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from snugfit.spec.tuning import DEFAULT_RATES, Schedule
from snugfit.training.tokens import shuffled

TOKENS = 512
Row = tuple[torch.Tensor, torch.Tensor]  # ids and labels


def fastest_dtype() -> torch.dtype:
    """bfloat16 is many times slower than float32 where it is emulated, which would be no contest."""

    def seconds(dtype: torch.dtype) -> float:
        x = torch.ones(512, 1024, dtype=dtype)
        x @ x.T
        start = time.perf_counter()
        x @ x.T
        return time.perf_counter() - start

    return min((torch.bfloat16, torch.float32), key=seconds)


def adapted(name: str, adapter: str = "", **options: object) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(name, dtype=fastest_dtype(), **options)
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = PeftModel.from_pretrained(base, adapter, is_trainable=True) if adapter else get_peft_model(base, config)
    return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], weight_decay=0, fused=True)


def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, rows: list[Row], rate: float) -> None:
    count = sum(int((labels[0, 1:] != -100).sum()) for _, labels in rows)
    for ids, labels in rows:
        model.train()(input_ids=ids, labels=labels, num_items_in_batch=count, use_cache=False).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.param_groups[0]["lr"] = rate
    optimizer.step()
    optimizer.zero_grad()


def speed(name: str, text: str, steps: str, adapter: str = "") -> dict[str, object]:
    ids = AutoTokenizer.from_pretrained(name)(Path(text).read_text()[:100_000], return_tensors="pt").input_ids
    model, optimizer = adapted(name, adapter)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    rates = []
    for window in ids.split(TOKENS, 1)[: int(steps)]:
        start = time.perf_counter()
        step(model, optimizer, [(window, window)], DEFAULT_RATES["lora"])
        rates.append(TOKENS / (time.perf_counter() - start))
    return {"rates": rates, "dtype": str(model.dtype).removeprefix("torch.")}


def quality(name: str, train: str, held_out: str, steps: str, batch: str) -> dict[str, object]:
    """With snugfit's order of examples and its learning rates."""
    tokenizer = AutoTokenizer.from_pretrained(name)

    def encoded(line: str) -> Row:
        row = json.loads(line)
        asked = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
        ids = tokenizer(prompt + row["answer"] + tokenizer.eos_token, return_tensors="pt").input_ids
        return ids, ids.masked_fill(torch.arange(ids.shape[1]) < len(tokenizer(prompt).input_ids), -100)

    rows, tests = ([*map(encoded, Path(path).read_text().splitlines())] for path in (train, held_out))
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=fastest_dtype())
    model, optimizer = adapted(name, quantization_config=nf4, device_map="cpu")

    @torch.no_grad()
    def loss() -> float:
        count = sum(int((labels[0, 1:] != -100).sum()) for _, labels in tests)
        return sum(float(model.eval()(input_ids=i, labels=t, num_items_in_batch=count).loss) for i, t in tests)

    course, size = Schedule(int(steps), None, DEFAULT_RATES["lora"]), int(batch)
    for done in range(int(steps)):
        chosen = [rows[shuffled(place, len(rows), 0)] for place in range(done * size, (done + 1) * size)]
        step(model, optimizer, chosen, course.rate(done + 1, int(steps)))
    after = loss()
    with model.disable_adapter():
        return {"initial_eval_loss": loss(), "eval_loss": after}


if __name__ == "__main__":
    print(json.dumps({"speed": speed, "quality": quality}[sys.argv[1]](*sys.argv[2:])))
