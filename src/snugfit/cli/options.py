"""Arguments that several verbs share, and their way to the Python interface."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

Model = Annotated[
    str, Argument(metavar="MODEL", help="A Hugging Face id, a checkpoint folder, or a folder snugfit wrote.")
]
Memory = Annotated[
    str | None,
    Option(
        "--memory",
        metavar="SPEC",
        help="Each compute device's limit, as 2GiB, or limits by name, as cpu=2GiB,disk=0. Default: what is free now.",
    ),
]
Device = Annotated[
    str, Option("--device", metavar="D", help="auto, cpu, a kind of device, or a list of what `devices` shows.")
]
Bits = Annotated[str, Option("--bits", metavar="B", help="auto (the most that fit), none, 2, 3, 4, 5, 6 or 8.")]
Context = Annotated[
    int | None,
    Option("--context", metavar="N", help="Tokens of prompt and answer. Default: 2048, or the model's limit if less."),
]
CacheBits = Annotated[
    str,
    Option("--cache-bits", metavar="B", help="Of keys and values: auto (8 if that saves much streaming), none or 8."),
]
PageCache = Annotated[
    bool | None,
    Option("--page-cache/--no-page-cache", help="Use the page cache for weights. Default: if free memory holds them."),
]
Draft = Annotated[
    str | None, Option("--draft", metavar="MODEL", help="A small model with the same tokenizer, to guess tokens ahead.")
]
Lookup = Annotated[bool, Option("--lookup", help="Guess tokens ahead from the text so far.")]
Method = Annotated[str | None, Option("--method", metavar="M", help="How to quantize: default, best, hqq or rtn.")]
GroupSize = Annotated[
    int | None,
    Option("--group-size", metavar="G", help="Weights to a scale: a multiple of 32, or 0 for a row. Default: 64."),
]
Dtype = Annotated[
    str, Option("--dtype", metavar="T", help="Of activations: auto (the checkpoint's), float32, bfloat16 or float16.")
]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run the Python code that comes with MODEL.")]
Revision = Annotated[
    str | None, Option("--revision", metavar="REF", help="A branch, tag or commit of MODEL on the Hub.")
]
ForceAdapter = Annotated[bool, Option("--force-adapter", help="Use the adapter although it learned on other weights.")]
Encoding = Annotated[
    str | None, Option("--encoding", metavar="NAME", help="Of the text or data, as cp1252. Default: detected.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Verbose = Annotated[bool, Option("--verbose", help="Show tracebacks and other libraries' warnings.")]
Adapter = Annotated[str | None, Option("--adapter", metavar="DIR", help="A LoRA adapter, from `train` or PEFT.")]
Columns = Annotated[
    str | None,
    Option(
        "--columns", metavar="MAP", help="The data's columns if they are unusual, as prompt=Frage,completion=Antwort."
    ),
]
Rank = Annotated[int, Option("--rank", metavar="R", help="Of the adapters.")]
Dropout = Annotated[float, Option("--dropout", metavar="P", help="Of the adapters' inputs.")]
Targets = Annotated[
    str | None,
    Option("--targets", metavar="NAMES", help="Layers to adapt, as q_proj,v_proj. Default: the blocks' linear layers."),
]
Freeze = Annotated[
    str | None, Option("--freeze", metavar="NAMES", help="Tensors to leave alone, as embed_tokens,layers.0,*norm.")
]
Offload = Annotated[
    str, Option("--offload", metavar="WHERE", help="For the optimizer: auto (only if need be), none, cpu or disk.")
]
MicroBatch = Annotated[
    int | None,
    Option("--micro-batch", metavar="N", help="Full-length examples in one pass. Default: the fastest that fits."),
]
Recompute = Annotated[
    bool | None,
    Option(
        "--recompute/--no-recompute",
        help="Run every block again in the backward pass, or none. Default: as few as fit.",
    ),
]
Tp = Annotated[int | None, Option("--tp", metavar="N", help="Ranks that each matrix is cut among.")]
Pp = Annotated[int | None, Option("--pp", metavar="N", help="Stages that the blocks are shared among.")]
Dp = Annotated[int | None, Option("--dp", metavar="N", help="Replicas that the examples are shared among.")]
Shard = Annotated[
    bool | None,
    Option(
        "--shard/--no-shard", help="Each replica keeps only a share of the weights, as in ZeRO-3. Default: if need be."
    ),
]


def keywords(invocation: typer.Context) -> dict[str, Any]:
    """A verb's arguments for the function of the same name, which calls them the same."""
    return {name: value for name, value in invocation.params.items() if name not in ("config", "json", "verbose")}
