"""DPO or KTO with TRL's trainers, as a process of its own. Prints JSON.

python benchmarks/trl_peer.py dpo|kto full|lora MODEL ROWS.jsonl STEPS BATCH RATE
"""

import json
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from peft_peer import fastest_dtype
from transformers import AutoModelForCausalLM, TrainerCallback


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.times.append(time.perf_counter())


def main(objective: str, task: str, name: str, path: str, steps: str, batch: str, rate: str) -> None:
    """`order` has the prompts as the trainer has shuffled them, which decides KTO's mismatched pairs."""
    rows, clock = Dataset.from_list([*map(json.loads, Path(path).read_text().splitlines())]), Clock()
    dtype = torch.float32 if task == "full" else fastest_dtype()
    kind, settings = getattr(trl, f"{objective.upper()}Trainer"), getattr(trl, f"{objective.upper()}Config")
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    with tempfile.TemporaryDirectory() as folder:
        arguments = settings(
            folder,
            max_steps=int(steps),
            per_device_train_batch_size=int(batch),
            learning_rate=float(rate),
            lr_scheduler_type="constant",
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
            bf16=dtype == torch.bfloat16,
        )
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        adapter = lora if task == "lora" else None
        trainer = kind(model, args=arguments, train_dataset=rows, peft_config=adapter, callbacks=[clock])
        trainer.train()
    logged = [line for line in trainer.state.log_history if "loss" in line]
    tokens = [after["num_tokens"] - before["num_tokens"] for before, after in pairwise(logged)]
    found = {"losses": [line["loss"] for line in logged], "order": list(trainer.train_dataset["prompt"])}
    print(json.dumps(found | {"rate": sum(tokens) / (clock.times[-1] - clock.times[0]), "dtype": str(dtype)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
