"""`save_pretrained` for a model whose weights are packed or offloaded, a piece at a time."""

import copy
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snugfit.formats.huggingface.writer import (
    FREE_SETTINGS,
    copy_companions,
    replace_tokenizer,
    retire_token_map,
    text_settings,
    write_checkpoint,
)
from snugfit.formats.stored.integrity import write_checks
from snugfit.formats.stored.manifest import Manifest
from snugfit.formats.stored.reader import Store
from snugfit.formats.stored.writer import complete, unit_files, write_file
from snugfit.hub.model_files import CONFIG_FILE, TOKENIZER_CONFIG
from snugfit.io.atomic_write import alone, publish, writing
from snugfit.io.paths import output_path, shareable_name
from snugfit.io.text import read_json
from snugfit.loading.onto_host import Weights
from snugfit.modeling.skeleton import Model
from snugfit.modeling.source import Source
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError, SnugfitError
from snugfit.spec.plan import Plan
from snugfit.weights.install import aliases
from snugfit.weights.weight_tensor import WeightTensor

_LOCK_FILE = ".snugfit-lock"
# Options of transformers' own method that would change nothing here, or only how the weights are cut into files.
_IGNORED = ("safe_serialization", "max_shard_size", "save_peft_format", "save_original_format", "token")


@dataclass(frozen=True)
class Saver:
    """Saves a quantized model as a stored one, and any other as a checkpoint, with its current dense tensors."""

    model: Model
    source: Source
    weights: Weights
    plan: Plan

    def __deepcopy__(self, memo: dict[int, Any]) -> "Saver":
        return replace(self, model=copy.deepcopy(self.model, memo))

    def __call__(self, save_directory: str | os.PathLike[str], is_main_process: bool = True, **options: Any) -> None:
        if getattr(self.model, "_hf_peft_config_loaded", False):  # transformers then saves only the adapter
            type(self.model).save_pretrained(self.model, save_directory, is_main_process, **options)
            return
        self._check(options)
        if not is_main_process:
            return
        folder = output_path(save_directory)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with alone(folder / _LOCK_FILE, f"Another process is saving a model in {folder}."):
                self._publish(folder)

    def _check(self, options: dict[str, Any]) -> None:
        if unknown := [key for key, value in options.items() if key not in _IGNORED and value not in (None, False)]:
            raise InputError(f"save_pretrained cannot take {unknown[0]} for a model that snugfit holds.")
        if self.plan.workload.adapter:
            raise SnugfitError("This model runs with an adapter. snugfit.export writes the two merged.")
        if self.plan.mesh.size > 1:
            raise SnugfitError("This rank has only a part of the model. snugfit.quantize or snugfit.export writes it.")
        tensors = self.model.state_dict()
        expected = {param.name: param.shape for param in self.plan.anatomy.params}
        found = {name: tuple(tensors[name].shape) for name in aliases(self.model)}
        if changed := sorted(name for name in found.keys() | expected.keys() if found.get(name) != expected.get(name)):
            raise SnugfitError(
                f"{changed[0]} is not as it was loaded, so the model cannot be saved. If it has an adapter, save that "
                "with PEFT, and merge it with snugfit.export."
            )

    def _publish(self, folder: Path) -> None:
        try:
            weights = (path for pattern in ("*.safetensors", "*.bin") for path in folder.glob(pattern))
            if (folder / CONFIG_FILE).exists() and any(path.name != "training_args.bin" for path in weights):
                raise InputError(f"{folder} holds a model already, which snugfit will not replace. Name a new folder.")
            publish(folder, self._write, CONFIG_FILE)
        finally:
            (folder / _LOCK_FILE).unlink(missing_ok=True)

    def _write(self, pending: Path) -> None:
        model, anatomy, origin = self.model, self.plan.anatomy, self.source.origin
        if isinstance(self.weights, Store):
            changed = {key: getattr(model.config, key, None) for key in FREE_SETTINGS}
            changed = {key: value for key, value in changed.items() if value != getattr(self.source.config, key, None)}
            text_settings(config := read_json(origin.folder / CONFIG_FILE), model).update(changed)
            complete(pending, origin, self._write_store(pending, self.weights), config)
        else:
            copy_companions(origin, pending)
            write_checkpoint(pending, origin, model, anatomy, self._read)
        if (pending.parent / TOKENIZER_CONFIG).exists():  # the caller has saved theirs
            replace_tokenizer(pending, origin, None)
        retire_token_map(pending)
        model.generation_config.to_json_file(pending / "generation_config.json")
        write_checks(pending, stored=isinstance(self.weights, Store))

    def _write_store(self, pending: Path, store: Store) -> Manifest:
        tensors, stored = self.model.state_dict(), store.manifest

        def pieces(param: Param) -> Iterator[tuple[str, Tensor]]:
            if param.scheme is None:
                yield "values", _narrowed(param, tensors[param.name])
                return
            self._require_held(param, tensors[param.name])
            store.verify(param)
            yield from ((part, piece) for part, found in store.parts(param).items() for piece in found.pieces())

        entries = {}
        for unit, filename in unit_files(self.plan.anatomy).items():
            params = [stored.entries[param.name].param for param in self.plan.anatomy.params if param.unit == unit]
            for entry in write_file(pending / filename, params, pieces):
                entries[entry.param.name] = replace(entry, error=stored.entries[entry.param.name].error)
        named = {**stored.source, "model": shareable_name(str(stored.source.get("model")))}
        return replace(stored, source=named, entries=entries)

    def _read(self, param: Param, expert: int | None, rows: range) -> Iterator[Tensor]:
        assert not isinstance(self.weights, Store)
        tensor = self.model.get_parameter_or_buffer(param.name).detach()
        if isinstance(tensor, WeightTensor):
            yield from (self.weights.read_rows(param, expert, start, stop) for start, stop in param.runs(rows))
        elif not rows:
            yield tensor
        else:
            matrix = tensor if expert is None else tensor[expert]
            yield from ((matrix.T if param.transposed else matrix)[start:stop] for start, stop in param.runs(rows))

    @staticmethod
    def _require_held(param: Param, tensor: Tensor) -> None:
        if not isinstance(tensor, WeightTensor):
            raise SnugfitError(f"{param.name} was quantized and has been replaced, so the model cannot be saved.")


def _narrowed(param: Param, tensor: Tensor) -> Tensor:
    """Casts to the stored dtype. That is exact for a tensor that was widened and has not been changed."""
    values = tensor.to(getattr(torch, param.dtype))
    if values.dtype != tensor.dtype and not torch.equal(values.to(tensor.dtype), tensor):
        warnings.warn(
            f"Dense tensors that were changed are rounded to {param.dtype}, as they are stored.", stacklevel=1
        )
    return values
