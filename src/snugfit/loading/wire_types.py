"""How models and adapters are serialized between ranks: by name and digest, so each rank opens its own copy."""

import hashlib
from pathlib import Path
from typing import Any

from snugfit.distributed import wire
from snugfit.formats.locate import locate_model
from snugfit.formats.peft.adapter import fingerprint
from snugfit.hub.model_files import CONFIG_FILE, ModelFiles
from snugfit.io.atomic_write import AtomicWrite
from snugfit.loading.sources import open_with_codes
from snugfit.modeling.source import Source
from snugfit.spec.anatomy import Anatomy
from snugfit.spec.errors import InputError
from snugfit.spec.tuning import Adapter

# The Hub client's options that are sent. The token is not: each rank uses that of its own host.
SHARED_OPTIONS = ("cache_dir", "local_files_only")


def _describe_source(source: Source) -> dict[str, Any]:
    origin = source.origin
    client = origin.repository.client if origin.repository else {}
    return {
        "name": origin.name,
        "commit": origin.commit,
        "subfolder": origin.subfolder,
        "trust_remote_code": origin.trust_remote_code,
        "options": {key: client[key] for key in SHARED_OPTIONS if key in client},
        "dtype": source.anatomy.dtype,
        "contents": _contents(origin),
        "adapter": source.adapter,
        "vocab_size": source.anatomy.vocab_size,
        "untie": source.anatomy.tied_head != source.unadapted.anatomy.tied_head,
    }


def _reopen_source(sent: dict[str, Any]) -> Source:
    name, trusted = sent["name"], sent["trust_remote_code"]
    if sent["commit"] is None and not Path(name).exists():
        raise InputError(f"It does not see {name}. Every host needs the model at the same path.")
    options = {key: value for key, value in sent["options"].items() if key in SHARED_OPTIONS}
    origin = locate_model(name, trusted, sent["subfolder"], sent["commit"], **options)
    for part, digest in _contents(origin).items():
        if digest != sent["contents"][part]:
            raise InputError(f"It sees {part} in {name} than rank 0 does. Every host needs the same copy.")
    base = open_with_codes(origin, sent["dtype"])
    return base.reshaped(sent["vocab_size"], sent["untie"]).adapted(base, sent["adapter"]) if sent["adapter"] else base


def _contents(origin: ModelFiles) -> dict[str, str]:
    config = hashlib.sha256((origin.folder / CONFIG_FILE).read_bytes()).hexdigest()
    return {"other weights": origin.commit or origin.sample(), "another config": config}


def _describe_adapter(adapter: Adapter) -> list[Any]:
    return [vars(adapter), fingerprint(adapter)]


def _reopen_adapter(sent: list[Any]) -> Adapter:
    adapter = Adapter(**sent[0])
    if fingerprint(adapter) != sent[1]:
        raise InputError(f"It sees other weights in {adapter.path} than rank 0 does. Every host needs the same copy.")
    return adapter


def allow_models() -> None:
    wire.allow_as(Source, _describe_source, _reopen_source)
    wire.allow(Adapter)  # for the classes of its fields
    wire.allow_as(Adapter, _describe_adapter, _reopen_adapter)
    wire.allow_attributes(AtomicWrite)
    wire.allow(Anatomy)
