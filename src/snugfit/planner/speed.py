"""A rough decoding speed: each token reads its weights once, from memory or from disk."""

from snugfit.spec.anatomy import Anatomy
from snugfit.spec.hardware import Hardware

BLOCK_SECONDS = 0.0004  # Python overhead
PORTABLE_WEIGHTS_PER_SECOND = 1e9  # unpacked by the torch path


def tokens_per_second(anatomy: Anatomy, streamed: frozenset[str], hardware: Hardware) -> float:
    """For each sequence."""
    compute, disk = BLOCK_SECONDS * len(anatomy.units), 0.0
    for param in anatomy.matrices:
        touched = anatomy.bytes_per_token(param)
        if param.scheme and not hardware.native_kernel:
            compute += param.count * touched / param.nbytes / PORTABLE_WEIGHTS_PER_SECOND
        compute += touched / hardware.memory_bytes_per_second
        if param.name in streamed:
            disk += touched / hardware.disk_bytes_per_second
    return 1 / max(compute, disk)
