"""Every option, declared once: its default, its help, its check, and the verbs that take it.

The command's flags are made from this table. A test holds the public functions' keywords to it.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from snugfit.spec.errors import InputError
from snugfit.spec.gguf_types import MIXES
from snugfit.spec.hardware import parse_devices, parse_limits
from snugfit.spec.json_limits import parse_schema
from snugfit.spec.settings import (
    DEFAULT_CONTEXT,
    Recipe,
    parse_bits,
    parse_cache_bits,
    parse_logit_bias,
    parse_threads,
    parse_tool_choice,
)
from snugfit.spec.targets import TARGETS
from snugfit.spec.tuning import DEFAULT_BATCH, Tuning

RUN, SERVE, PLAN, QUANTIZE, EVAL, TRAIN, EXPORT = "run", "serve", "plan", "quantize", "eval", "train", "export"
LOAD, CHAT = "load", "chat"  # in Python only
REQUIRED: Any = ...
_INFERENCE, _TUNING = (LOAD, RUN, SERVE, PLAN, EVAL), (PLAN, TRAIN)
_PLANNED = (*_INFERENCE, TRAIN)
_ALL = (*_PLANNED, QUANTIZE, EXPORT)


@dataclass(frozen=True)
class Option:
    name: str  # the Python keyword. The flag is the same with dashes, unless `flags` has others.
    verbs: tuple[str, ...]
    kind: Any  # on the command line
    default: Any
    metavar: str | None
    help: str
    parse: Callable[[Any], Any] = lambda value: value  # checks the value too. Ranges are checked by its dataclass.
    flags: tuple[str, ...] = ()
    helps: Mapping[str, str] = field(default_factory=dict)  # for verbs where it reads differently
    defaults: Mapping[str, Any] = field(default_factory=dict)


def _text(meaning: str, value: object) -> str | None:
    if value is not None and not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        raise InputError(f"{meaning}, not {value!r:.60}.")
    return None if value is None else os.fspath(value)


def _switch(name: str, value: object) -> object:
    if value not in (None, True, False):
        raise InputError(f"{name} takes True or False, not {value!r:.60}.")
    return value


def _flag(name: str, verbs: tuple[str, ...], help: str, default: bool | None = False) -> Option:
    """With no default, it has a `--no-` form too."""
    flag = name.replace("_", "-")
    flags = (f"--{flag}/--no-{flag}" if default is None else f"--{flag}",)
    return Option(name, verbs, bool, default, None, help, partial(_switch, name), flags)


def _strings(value: str | Iterable[str] | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value or ())


# fmt: off
MODEL_OPTIONS = (
    Option("memory", _ALL, str, None, "SPEC",
           "Each compute device's limit, as 2GiB, or limits by name, as cpu=2GiB,disk=0. Default: what is free now.",
           parse_limits, helps={EXPORT: "The process's limit. Default: what is free now."}),
    Option("device", (*_PLANNED, QUANTIZE), str, "auto", "D",
           "auto, cpu, a kind of device, or a list of what `devices` shows.", parse_devices),
    Option("threads", _ALL, int, None, "N",
           "CPU threads, which a machine's ranks share. Default: one for each performance core that may be used.",
           parse_threads),
    Option("bits", _PLANNED, str, "auto", "B",
           "Bits per weight: auto (the most that fit), none, 2, 3, 4, 5, 6, 8, or keep (a quantized model's own).",
           parse_bits),
    Option("context", _PLANNED, int, None, "N",
           f"Tokens of prompt and answer. Default: {DEFAULT_CONTEXT}, or the model's limit if less.",
           helps={RUN: f"Tokens of prompt and answer. Default: {DEFAULT_CONTEXT}, or in a chat what memory is left.",
                  SERVE: "Tokens of each request's prompt and answer. Default: what memory is left for.",
                  TRAIN: "Cut examples to this many tokens. Default: the longest example, whole."}),
    Option("batch", (LOAD, RUN, SERVE, PLAN, TRAIN), int, 1, "N",
           "Sequences that run at once. Default: 1, or with --input the fastest count.",
           helps={PLAN: f"Sequences, or examples in a training step. Default: 1, or {DEFAULT_BATCH} to train.",
                  SERVE: "Answers that run at once. Default: up to 8, in memory that is left over.",
                  TRAIN: "Examples in an optimizer step."},
           defaults={RUN: None, SERVE: None, PLAN: None, TRAIN: DEFAULT_BATCH}),
    Option("forward_tokens", (LOAD,), int, None, "N", "Plan for calls of the model on this many tokens, with logits."),
    Option("adapter", (*_INFERENCE, QUANTIZE, EXPORT, TRAIN), str, None, "DIR", "A LoRA adapter, from `train` or PEFT.",
           partial(_text, "The adapter must be a folder"),
           helps=dict.fromkeys((QUANTIZE, EXPORT), "A LoRA adapter to merge.") | {TRAIN: "An adapter to continue."}),
    _flag("force_adapter", (*_INFERENCE, QUANTIZE, EXPORT, TRAIN),
          "Use the adapter although it learned on other weights."),
    Option("cache_bits", _INFERENCE, str, "auto", "B",
           "KV cache precision: auto (8 if that saves much streaming), none or 8.", parse_cache_bits),
    _flag("page_cache", _PLANNED, "Read weights through the page cache. Default: if free memory holds them.", None),
    Option("draft", (LOAD, RUN, SERVE, PLAN), str, None, "MODEL",
           "Speculative decoding with this small model, which must have the same tokenizer.",
           partial(_text, "The draft must be a model's name or folder")),
    _flag("lookup", (LOAD, RUN, SERVE, PLAN),
          "Speculative decoding by prompt lookup, for answers that repeat their prompt."),
    _flag("vision", (LOAD, SERVE, PLAN), "Plan for images. Default: in `serve`, if that costs nothing.", None),
    Option("tp", (LOAD, RUN, SERVE, *_TUNING), int, None, "N", "Tensor parallelism: ranks that share each matrix."),
    Option("pp", (LOAD, RUN, SERVE, *_TUNING), int, None, "N", "Pipeline parallelism: stages that share the blocks."),
    Option("dp", (RUN, *_TUNING), int, None, "N", "Data parallelism: replicas that share the examples or prompts."),
    _flag("shard", _TUNING, "Shard the weights among replicas, as in FSDP or ZeRO-3. Default: if need be.", None),
    Option("method", (*_PLANNED, QUANTIZE, EXPORT), str, None, "M", "How to quantize: default, best, hqq or rtn.",
           helps={EXPORT: "How to solve --type: best, or the quicker default. Default: best if it fits."},
           defaults={QUANTIZE: Recipe.method}),
    Option("group_size", (*_PLANNED, QUANTIZE), int, None, "G",
           f"Weights that share a scale: a multiple of 32, or 0 for a whole row. Default: {Recipe.group_size}."),
    Option("layout", (*_PLANNED, QUANTIZE), str, None, "L",
           "compact loses least for its bytes, and affine suits accelerators' kernels. Default: by the device."),
    Option("dtype", _ALL, str, "auto", "T", "Activation dtype: auto (the checkpoint's), float32, bfloat16 or float16.",
           str, helps={TRAIN: "Activation dtype: auto (the fastest that is safe), float32, bfloat16 or float16.",
                       EXPORT: "Dtype of unquantized weights: auto (the checkpoint's), float32, bfloat16 or float16."}),
    _flag("trust_remote_code", _ALL, "Run the Python code that comes with MODEL."),
    Option("revision", _ALL, str, None, "REF", "A branch, tag or commit of MODEL on the Hub.",
           partial(_text, "The revision must be the name of a branch, tag or commit")),
)
SAMPLING_OPTIONS = (
    Option("max_new_tokens", (RUN,), int, None, "N", "The longest answer. Default: until the context is full."),
    Option("temperature", (RUN,), float, None, "T", "Sampling temperature. 0 is greedy. Default: the model's."),
    Option("top_p", (RUN,), float, None, "P", "Sample from the likeliest tokens that add up to this probability."),
    Option("seed", (RUN,), int, None, "N", "Makes sampling repeatable."),
    Option("stop", (RUN,), list[str], None, "TEXT", "End the answer before this text. May be repeated.", _strings),
    _flag("ignore_eos", (RUN,), "Go on past the model's stop tokens."),
    Option("top_k", (RUN,), int, None, "N", "Sample from this many of the likeliest tokens. 0 is all."),
    Option("min_p", (RUN,), float, None, "P", "Leave out tokens with less than this share of the likeliest's chance."),
    Option("repetition_penalty", (RUN,), float, None, "X", "Above 1, tokens that have occurred are less likely."),
    Option("presence_penalty", (RUN,), float, None, "X", "Subtracted from the logits of tokens that the answer has."),
    Option("frequency_penalty", (RUN,), float, None, "X", "The same, for each time that the answer has them."),
    Option("json_schema", (RUN,), str, None, "FILE", "Answer with JSON that follows this schema.", parse_schema),
    _flag("thinking", (RUN,), "Whether a reasoning model thinks before it answers. Default: the model's.", None),
    Option("reasoning_effort", (RUN,), str, None, "E", "low, medium or high, for a model whose template takes it."),
    Option("logit_bias", (CHAT,), dict, None, None, "Added to the logits of these tokens.", parse_logit_bias),
    Option("logprobs", (CHAT,), int, None, None, "Report log-probabilities, with so many of the likeliest tokens."),
    Option("tool_choice", (CHAT,), str, "auto", None, "auto, none, required, or a function.", parse_tool_choice),
    _flag("parallel_tool_calls", (CHAT,), "An answer may have several calls.", True),
)
_SERVING = (
    Option("host", (SERVE,), str, "127.0.0.1", "ADDRESS", "Where to listen. All but loopback need --api-key."),
    Option("port", (SERVE,), int, 8000, "N", "The port. 0 takes a free one."),
    Option("api_key", (SERVE,), str, None, "KEY", "The bearer token that clients need. Default: $SNUGFIT_API_KEY."),
    _flag("no_api_key", (SERVE,), "Let anyone who can reach --host use the model."),
    Option("allow_host", (SERVE,), list[str], None, "NAME", "Another name for the server. May be repeated."),
    Option("allow_origin", (SERVE,), list[str], None, "URL", "A web page's origin that may call it. May be repeated."),
    Option("queue", (SERVE,), int, 64, "N", "Requests that may wait for their turn. More get 429."),
)
_OUTPUT = ("--output", "-o")
_INPUTS = (
    Option("prompt", (RUN,), str, None, "TEXT", "As PROMPT, but standard input is not read."),
    Option("input", (RUN,), str, None, "FILE", "Prompts to answer in batches: data as `train` takes it."),
    Option("image", (RUN,), list[str], None, "FILE", "A picture for the prompt, or a chat's first. May be repeated."),
    Option("system", (RUN,), str, None, "TEXT", "The system prompt. It stays when a long chat drops its oldest turns."),
    Option("text", (EVAL,), str, None, "FILE", "The text to predict."),
    Option("tasks", (EVAL,), str, None, "NAMES", "lm-eval's tasks, or their YAML files, with commas between."),
    Option("data", (TRAIN, EVAL), str, REQUIRED, "FILE", "JSONL, JSON, CSV, TSV, Parquet, text, a folder, or a Hub id.",
           helps={EVAL: "Held-out examples, as `train` takes them. Their answers are scored."}, defaults={EVAL: None}),
    Option("output", (QUANTIZE, TRAIN, EXPORT), str, REQUIRED, "PATH", "A new or empty folder.", flags=_OUTPUT,
           helps={TRAIN: "The folder for the result. A run in it is resumed.",
                  EXPORT: "A new file for gguf, and else a new or empty folder."}, defaults={TRAIN: None}),
    Option("format", (EXPORT,), str, None, "F", "hf, gguf or compressed-tensors. Default: gguf for a .gguf file."),
    Option("type", (EXPORT,), str, None, "TYPE", f"Quantize for llama.cpp, with calibration: {', '.join(MIXES)}."),
    Option("task", _TUNING, str, Tuning.task, "T", "lora, or full for every weight.",
           helps={PLAN: "What to plan for: infer, lora or full."}, defaults={PLAN: "infer"}),
    Option("hardware", (PLAN,), str, None, "SPEC|FILE",
           "Plan for another machine: cards and limits, as 2xrtx4090,cpu=64GiB, or what `devices --json` wrote."),
    _flag("compare", (PLAN,), "Also show the plan at each width."),
    Option("reference", (EVAL,), str, None, "MODEL", "Also measure the KL divergence from this model."),
    Option("max_tokens", (EVAL,), int, None, "N", "Use only the text's first tokens."),
    Option("max_examples", (EVAL,), int, None, "N", "Use only the first examples of the data, or of each task."),
)
_QUANTIZING = (
    Option("bits", (QUANTIZE, EXPORT), str, None, "B",
           "Bits per weight: 2, 3, 4, 5, 6 or 8. Default: 4, or a quantized model's own.",
           helps={EXPORT: "Round to 4, 5 or 8 bits, uncalibrated. Default: lose as little as possible."}),
    Option("size", (QUANTIZE,), str, None, "SIZE", "Mix bit widths to meet a size, as 900MiB."),
    Option("target", (QUANTIZE, EXPORT), str, None, "TARGET",
           f"Quantize so that it exports exactly to: {', '.join(TARGETS)}.", flags=("--for",),
           helps={EXPORT: "The runtime for compressed-tensors. Default: what the model was quantized for, or vllm."}),
    Option("calibration", (QUANTIZE,), str, None, "FILE", "Data, or `generated`. Default: a built-in text."),
    Option("ranks", (QUANTIZE,), int, None, "N", "Processes that share the blocks. Default: one per device named."),
    Option("base_bits", (EXPORT,), str, "auto", "B",
           "Bits of the base that the adapter is merged into. Default: those it was trained on."),
)
_TRAINING = (
    Option("objective", _TUNING, str, "auto", "NAME",
           "sft learns answers, dpo pairs of preferences, and kto good and bad answers. auto goes by the data."),
    Option("beta", (TRAIN,), float, None, "X", "For dpo and kto: higher stays closer to the start. Default: 0.1."),
    Option("steps", (TRAIN,), int, None, "N", "Optimizer steps."),
    Option("epochs", (TRAIN,), float, None, "N", "Passes over the data. Default: 1, or more for little data."),
    Option("lr", (TRAIN,), float, None, "X", "Peak learning rate. Default: by the task, the objective and the data."),
    Option("schedule", (TRAIN,), str, "cosine", "S", "Learning rate after the warm-up: cosine, linear or constant."),
    Option("warmup", (TRAIN,), float, 0.03, "X", "Warm-up: a share of the steps, or from 1 up their count."),
    Option("weight_decay", (TRAIN,), float, 0.0, "X", "AdamW's weight decay, on matrices only."),
    Option("clip", (TRAIN,), float, 1.0, "X", "Clip the gradient to this norm. 0 turns clipping off."),
    Option("rank", _TUNING, int, Tuning.rank, "R", "LoRA rank. Higher learns more and takes more memory."),
    Option("alpha", (TRAIN,), float, None, "X", "LoRA's update is scaled by alpha / rank. Default: twice the rank."),
    Option("dropout", _TUNING, float, Tuning.dropout, "P", "LoRA dropout."),
    Option("targets", _TUNING, str, None, "NAMES",
           "Layers to adapt, as q_proj,v_proj. Default: all-linear. For a mixture's experts too: all-linear,experts."),
    _flag("dora", _TUNING, "DoRA: also learn the length of each adapted row."),
    Option("router_loss", (TRAIN,), float, Tuning.router_loss, "X",
           "Weight of a mixture's load-balancing loss, such as 0.001."),
    Option("freeze", _TUNING, str, None, "NAMES", "Tensors to leave alone, as embed_tokens,layers.0,*norm."),
    Option("offload", _TUNING, str, Tuning.offload, "WHERE",
           "Offload the optimizer's state: auto (only if need be), none, cpu or disk."),
    Option("micro_batch", _TUNING, int, None, "N",
           "Full-length examples in one forward pass. Default: the fastest that fits."),
    _flag("recompute", _TUNING, "Activation checkpointing for every block, or none. Default: as few as fit.", None),
    _flag("pack", _TUNING, "Put examples end to end, with no padding. Default: if the model allows.", None),
    Option("seed", (TRAIN,), int, 0, "N", "Seeds the adapter, the data's order and dropout."),
    Option("save_every", (TRAIN,), int, None, "N", "Steps between checkpoints. Default: ten minutes."),
    Option("eval_data", (TRAIN,), str, None, "FILE", "Held-out examples, whose loss is measured before and after."),
    Option("eval_every", (TRAIN,), int, None, "N", "Also measure the held-out loss after every so many steps."),
    _flag("tensorboard", (TRAIN,), "Also write TensorBoard's events."),
    Option("preview", (TRAIN,), int, None, "N", "Show the first N examples with the learned tokens marked, and stop."),
)
_DATA = (
    Option("columns", (RUN, QUANTIZE, EVAL, TRAIN), str, None, "MAP",
           "The data's columns, as prompt=Frage,completion=Antwort. An empty name, as in tools=, leaves a part out."),
    Option("encoding", (RUN, QUANTIZE, EVAL, TRAIN), str, None, "NAME", "The text's encoding. Default: detected."),
    _flag("raw", (RUN, EVAL, TRAIN), "Use the text as it is, without the chat template."),
)
# fmt: on
OPTIONS = (*_INPUTS, *_QUANTIZING, *MODEL_OPTIONS, *SAMPLING_OPTIONS, *_SERVING, *_TRAINING, *_DATA)


def options_of(verb: str) -> list[Option]:
    return [option for option in OPTIONS if verb in option.verbs]


def check_keywords(options: Iterable[Option], keywords: Iterable[str], kind: str = "an option") -> None:
    known = [option.name for option in options]
    if unknown := [name for name in keywords if name not in known]:
        raise TypeError(f"{unknown[0]!r} is not {kind}. These are: {', '.join(known)}.")


def parsed(options: Iterable[Option], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The checked value of each option, or of its default."""
    return {option.name: option.parse(keywords.get(option.name, option.default)) for option in options}
