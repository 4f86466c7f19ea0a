"""The hardware that a plan is for: this machine as it is now, or one that a user describes."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from snugfit.backends import survey
from snugfit.backends.cards import REACHED_SHARE, cards_named, is_card
from snugfit.backends.registry import backend_for
from snugfit.io.paths import user_path
from snugfit.io.text import read_json
from snugfit.kernels.dispatch import vector_kernel
from snugfit.spec.checks import check_count
from snugfit.spec.errors import InputError
from snugfit.spec.hardware import (
    DISK,
    HOST,
    MAX_DEVICES,
    Accelerator,
    DeviceSpeeds,
    Hardware,
    Limits,
    kind_of,
    parse_limits,
)
from snugfit.spec.mesh import MAX_RANKS
from snugfit.spec.sizes import MAX_BYTES, MIB, round_up
from snugfit.system import host as cpu
from snugfit.system.cores import use_threads

# The process's size varies a little between starts, and the plan should not.
PROCESS_STEP_BYTES = 8 * MIB
HOSTS = "hosts"  # in --hardware, how many such machines there are


def this_machine(
    limits: Limits, devices: Sequence[torch.device] = (), dtype: str = "float32", threads: int | None = None
) -> Hardware:
    """`devices` are the accelerators to use, already initialized. It also sets torch's thread count."""
    names = [str(device) for device in devices] or [HOST]
    cpu.release_memory(collect=True)
    if devices:
        backend_for(devices[0]).release_pinned()
    accelerators = tuple(survey.accelerator(device, limits.of(str(device), names), dtype) for device in devices)
    startup_bytes = cpu.resident_bytes()
    cpu.unmap_library_code()
    limit, backend = cpu.limit_bytes(limits.of(HOST, names)), backend_for(names[0])
    if backend.shares_host_memory:
        limit = min(limit, cpu.limit_bytes(None) - sum(device.limit_bytes for device in accelerators))
    return Hardware(
        limit_bytes=limit,
        process_bytes=round_up(cpu.resident_bytes(), PROCESS_STEP_BYTES) + backend.host_bytes,
        threads=use_threads(threads),
        disk_bytes=limits.of(DISK, names),
        native_kernel=vector_kernel() is not None,
        startup_bytes=round_up(startup_bytes + PROCESS_STEP_BYTES, PROCESS_STEP_BYTES),
        accelerators=accelerators,
        spare_bytes=max(cpu.free_bytes() + cpu.resident_bytes() - limit, 0),
    )


@dataclass(frozen=True)
class Machine:
    sizes: Mapping[str, int]  # what is free on each device
    hosts: int = 1
    speeds: Mapping[str, DeviceSpeeds] = field(default_factory=dict)  # of the cards that were named


def read_machine(spec: str | os.PathLike[str]) -> Machine:
    """From cards and named sizes, or from a file that `snugfit devices --json` wrote."""
    text = os.fspath(spec)
    path = user_path(text)
    if isinstance(spec, os.PathLike) or os.path.exists(path) or text.lower().endswith(".json"):  # noqa: PTH110
        return _described_in(path)
    hosts = re.search(r"(?:^|,)\s*hosts\s*=([^,]*)", text, re.IGNORECASE)
    if hosts:
        count = int(hosts[1]) if re.fullmatch(r"\s*\d{1,9}\s*", hosts[1], re.ASCII) else hosts[1]
        check_count(HOSTS, count, 1, MAX_RANKS)  # type: ignore[arg-type]
        return replace(read_machine(text.replace(hosts[0], "", 1).strip(", ")), hosts=int(count))
    items = [item for item in text.split(",") if item.strip()]
    if named := [item for item in items if "=" not in item and is_card(item)]:
        cards = {
            f"{card.kind}:{index}": card for index, card in enumerate(c for each in named for c in cards_named(each))
        }
        own = [f"{name}={card.gigabytes}GB" for name, card in cards.items()]
        speeds = {name: DeviceSpeeds(REACHED_SHARE * 1e9 * card.gigabytes_per_second) for name, card in cards.items()}
        return replace(read_machine(",".join([*own, *(item for item in items if item not in named)])), speeds=speeds)
    limits = parse_limits(text)
    sizes = {HOST: limits.bare} if limits.bare is not None else limits.named
    return Machine({name if ":" in name or name in (HOST, DISK) else f"{name}:0": n for name, n in sizes.items()})


def _described_in(path: Path) -> Machine:
    devices = read_json(path).get("devices")
    entries = devices if isinstance(devices, list) and all(isinstance(device, dict) for device in devices) else []
    if not entries or not all(isinstance(e.get("name"), str) and type(e.get("free_bytes")) is int for e in entries):
        raise InputError(f"{path} should list devices with a name and free_bytes, as `snugfit devices --json` does.")
    try:
        free = read_machine(
            ",".join(f"{entry['name']}={entry['free_bytes']}" for entry in entries[: MAX_DEVICES + 3])
        ).sizes
    except InputError as error:
        raise InputError(f"{path} does not describe a machine: {error}") from error
    return Machine({name: int(size * cpu.FREE_SHARE) if name == HOST else size for name, size in free.items()})


def other_machine(described: Machine, wanted: Sequence[str], limits: Limits, dtype: str) -> Hardware:
    """Its interpreter, libraries and threads are taken to be like this one's."""
    machine = described.sizes
    names = _chosen([name for name in machine if name not in (HOST, DISK)], wanted or limits.accelerators)
    compute = names or [HOST]
    if not names and HOST not in machine:
        raise InputError("--hardware needs the machine's memory, as in cpu=16GiB.")

    def least(name: str) -> int | None:
        return min((size for size in (machine.get(name), limits.of(name, compute)) if size is not None), default=None)

    def accelerator(name: str) -> Accelerator:
        """With the headroom that a real one gets, unless it is given a limit that it can hold."""
        asked = limits.of(name, compute)
        limit = asked if asked is not None and asked <= machine[name] else int(survey.FREE_SHARE * machine[name])
        return Accelerator(
            name, limit, held, fused, backend.abilities(), speeds=described.speeds.get(name, DeviceSpeeds())
        )

    backend, here, host = backend_for(compute[0]), this_machine(Limits()), least(HOST)
    fused = dtype != "float32"
    held = backend.workspace_bytes + fused * backend.fused_bytes
    return replace(
        here,
        limit_bytes=MAX_BYTES if host is None else host,
        host_known=host is not None,
        process_bytes=here.process_bytes + backend.host_bytes,
        disk_bytes=least(DISK),
        native_kernel=True,
        hosts=described.hosts,
        spare_bytes=max(machine.get(HOST, 0) - (host or 0), 0),
        accelerators=tuple(map(accelerator, names)),
    )


def _chosen(present: list[str], wanted: Sequence[str]) -> list[str]:
    if tuple(wanted) == (HOST,):
        return []
    if absent := [name for name in wanted if name not in (*present, *map(kind_of, present))]:
        raise InputError(f"The machine that --hardware describes has no {absent[0]}.")
    names = [*dict.fromkeys(name for each in wanted for name in present if each in (name, kind_of(name)))] or present
    if len(set(map(kind_of, names))) > 1 or len(names) > MAX_DEVICES:
        raise InputError(f"One process computes on one kind of device, and on at most {MAX_DEVICES}. Use --device.")
    return names
