"""What a plan tells someone who has not downloaded the model yet."""

from dataclasses import dataclass

# KL divergence from the original by width, of SmolLM2-360M with the default method: see benchmarks/typical_error.py.
TYPICAL_KL = {8: 0.0003, 6: 0.004, 5: 0.015, 4: 0.05, 3: 0.2, 2: 1.2}


@dataclass(frozen=True)
class FirstRun:
    """What is still to be done before the model can load."""

    download_bytes: int = 0
    disk_bytes: int = 0  # for the download and the quantized model together
    seconds: float = 0  # a forecast of quantizing on the host, without the download


@dataclass(frozen=True)
class Alternative:
    """The plan at one value of `--bits`."""

    option: str
    bits: float | None
    fits: bool
    weight_bytes: int
    host_bytes: int  # of those, that wait in the host's memory for an accelerator
    disk_bytes: int
    tokens_per_second: float | None
    longest_context: int | None  # that needs no more weights offloaded
    typical_kl: float | None  # that its rounding adds
