"""Trains PEFT's LoRA on a quantized model with Trainer, and exports the two merged: finetune.py MODEL FOLDER."""

import sys
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, Trainer, TrainingArguments

import snugfit

name, folder = sys.argv[1], Path(sys.argv[2])
stored = snugfit.quantize(name, folder / "4bit").path
model = get_peft_model(snugfit.load(stored), LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))

ids = AutoTokenizer.from_pretrained(stored)("A wren is a small brown bird.").input_ids
arguments = TrainingArguments(folder / "run", max_steps=10, learning_rate=3e-3, logging_steps=5, save_strategy="no")
Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}] * 8).train()

model.save_pretrained(folder / "adapter")
print(snugfit.export(stored, folder / "merged", "hf", adapter=folder / "adapter").path)
