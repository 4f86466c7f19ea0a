"""Runs the device self-test. The checks of kernels and copies are here."""

import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import torch

from snugfit.backends.copies import Copier, peer_fault
from snugfit.backends.registry import CPU, backend_for
from snugfit.kernels import reference
from snugfit.kernels.cpu import native
from snugfit.kernels.device import Kernel
from snugfit.kernels.dispatch import vector_kernel
from snugfit.kernels.verification import disagreement, random_inputs, random_weight
from snugfit.offload.device_loader import DeviceLoader
from snugfit.selftest.model_checks import model_checks
from snugfit.selftest.verdict import Check, WrongError, require
from snugfit.spec.errors import summarize
from snugfit.spec.progress import Progress
from snugfit.spec.scheme import WIDTHS, Scheme, compact
from snugfit.spec.sizes import MIB

TIMED_SECONDS = 0.2


@dataclass(frozen=True)
class Result:
    device: str
    name: str
    passed: bool
    detail: str


def run_checks(names: Sequence[str], progress: Progress) -> list[Result]:
    accelerators = [torch.device(name) for name in names if name != str(CPU)]
    with tempfile.TemporaryDirectory() as folder:
        checks = [*_host_checks(), *(check for device in accelerators for check in _checks(device, accelerators))]
        checks += model_checks(Path(folder), accelerators)
        results = []
        with progress.task("Checking", len(checks)) as advance:
            for device, name, check in checks:
                results.append(_run(device, name, check))
                advance(1)
    return results


def _run(device: str, name: str, check: Check) -> Result:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the checks of kernels and copies report what these would
            return Result(device, name, True, check())
    except WrongError as error:
        return Result(device, name, False, str(error))
    except Exception as error:
        return Result(device, name, False, f"{type(error).__name__}: {summarize(error)}")


def _rate(work: Callable[[], object], device: torch.device) -> float:
    """Calls per second."""
    work()
    backend_for(device).synchronize(device)
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < TIMED_SECONDS:
        for _ in range(calls // 4 + 1):
            work()
            calls += 1
        backend_for(device).synchronize(device)
    return calls / (time.perf_counter() - start)


def _host_checks() -> Iterator[tuple[str, str, Check]]:
    if kernel := vector_kernel():
        yield str(CPU), f"{kernel} kernel", partial(_host_kernel, kernel)


def _host_kernel(kernel: str) -> str:
    for scheme in (*(Scheme(bits, channel_scales=True) for bits in WIDTHS), *map(compact, WIDTHS)):
        weight, x = random_weight(scheme, 40, 448), random_inputs(19, 448)
        require(disagreement(native.matmul(x, weight, None, kernel), reference.matmul(x, weight, None)))
    weight, x = random_weight(Scheme(4), 4096, 4096), random_inputs(1, 4096)
    return f"every width; {1e6 / _rate(lambda: native.matmul(x, weight, None, kernel), CPU):,.0f} us for 4096 x 4096"


def _checks(device: torch.device, devices: Sequence[torch.device]) -> Iterator[tuple[str, str, Check]]:
    backend = backend_for(device)
    for kernel in (backend.portable, *backend.fast_kernels(device)):
        yield str(device), f"{kernel.name} kernel", partial(_kernel, device, kernel, device == devices[0])
    yield str(device), "copies from the host", partial(_uploads, device)
    if peers := [other for other in devices if other != device]:
        yield str(device), "copies to other devices", partial(_peers, device, peers)
    yield str(device), "random state", partial(_random_state, device)


def _kernel(device: torch.device, kernel: Kernel, thorough: bool) -> str:
    """Compiling takes seconds for each case, so only the first device tries them all."""
    loader = DeviceLoader(device, 2**20)
    dtypes = [getattr(torch, name) for name in loader.backend.dtypes(device) if name != "float32"]
    schemes = [Scheme(bits, channel_scales=True) for bits in sorted(WIDTHS, key=lambda bits: bits != 4)]
    schemes += [compact(4), compact(6)]  # with a table of levels, and without
    cases = [(scheme, dtype) for scheme, dtype in product(schemes, dtypes) if kernel.accepts(scheme, 2048, dtype)]
    cases = cases if thorough else cases[:1]
    for scheme, dtype in cases:
        if fault := loader.trial(kernel, scheme, 2048, dtype):
            raise WrongError(f"at {scheme.bits} bits in {dtype}, {fault}")
    scheme, dtype = cases[0]
    weight, x = (
        loader.copy_of(random_weight(scheme, 2048, 2048), kernel, dtype),
        random_inputs(1, 2048).to(device, dtype),
    )
    widths = ", ".join(map(str, sorted({scheme.bits for scheme, _ in cases})))
    return f"{widths} bits; {1e6 / _rate(lambda: kernel.multiply(x, weight), device):,.0f} us for 2048 x 2048"


def _uploads(device: torch.device) -> str:
    backend = backend_for(device)
    copier, source, target = Copier(device), backend.pinned(4 * MIB), DeviceLoader(device, 0).allocate(4 * MIB)

    def upload() -> None:
        copier.compute_after(copier.send([source], target, copier.computed()))

    for seed in range(3):
        source.random_(generator=torch.Generator().manual_seed(seed))
        upload()
        require(None if torch.equal(target.cpu(), source) else "a copy arrived late or corrupted")
    return f"{len(source) * _rate(upload, device) / 1e9:.1f} GB/s{'' if source.is_pinned() else ', not pinned'}"


def _peers(device: torch.device, peers: Sequence[torch.device]) -> str:
    require("; ".join(f"to {peer}, {fault}" for peer in peers if (fault := peer_fault(device, peer))))
    data = torch.zeros(4 * MIB, dtype=torch.uint8, device=device)
    return f"{len(data) * _rate(lambda: data.to(peers[0]), peers[0]) / 1e9:.1f} GB/s to {peers[0]}"


def _random_state(device: torch.device) -> str:
    backend = backend_for(device)
    state, first = backend.rng_state(device), torch.rand(64, device=device).cpu()
    backend.set_rng_state(device, state)
    require(None if torch.equal(torch.rand(64, device=device).cpu(), first) else "a restored state gave other numbers")
    return "restores"
