"""Writes a run's adapter or model from its last checkpoint, in pieces. It is the same for any device mesh."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torch import Tensor

from snugfit.formats.huggingface.config_changes import config_identity
from snugfit.formats.huggingface.reader import Checkpoint
from snugfit.formats.huggingface.writer import copy_companions, replace_tokenizer, write_checkpoint
from snugfit.formats.peft.adapter import verify_adapter
from snugfit.formats.peft.base_model import Base
from snugfit.formats.peft.tensors import write_adapter
from snugfit.formats.stored.integrity import write_checks
from snugfit.formats.stored.manifest import find_manifest, read_manifest
from snugfit.hub.model_files import ADAPTER_CONFIG, CONFIG_FILE
from snugfit.io.atomic_write import publish
from snugfit.io.paths import shareable_name
from snugfit.loading.planning import cache_job
from snugfit.loading.sources import open_model
from snugfit.modeling.generation_config import write_generation_config
from snugfit.modeling.source import Source
from snugfit.spec.anatomy import Param
from snugfit.spec.errors import InputError
from snugfit.spec.options import Options
from snugfit.spec.progress import QUIET
from snugfit.spec.tuning import Earlier, Tuning
from snugfit.training.checkpoint_tensors import CheckpointReader
from snugfit.training.folder import RunFolder
from snugfit.training.tokens import TokenizedData
from snugfit.training.trained_tensor import Box


@dataclass(frozen=True)
class Result:
    source: Source
    fit: Options
    tuning: Tuning
    name: str  # of the model, as the user gave it
    tokens: TokenizedData
    stops: bool = True  # the result stops at the tokens that the examples' answers end with

    @property
    def key_file(self) -> str:
        """The file that is written last, since nothing in the folder loads without it."""
        return CONFIG_FILE if self.tuning.task == "full" else ADAPTER_CONFIG

    def write(self, folder: RunFolder, step: int) -> None:
        saved = folder.checkpoints.open(step)
        saved.verify()
        publish(folder.path, partial(self._write, saved, folder.earlier()), self.key_file, "model*.safetensors*")

    def verify(self, folder: RunFolder) -> None:
        """Checks a result that an earlier command wrote."""
        try:
            if self.tuning.task == "lora":
                verify_adapter(folder.path)
            else:
                tuned, _ = open_model(folder.path, replace(self.fit, revision=None))
                Checkpoint(tuned.origin, tuned.skeleton(), tuned.anatomy, QUIET)
        except InputError as error:
            if not folder.checkpoints.steps():
                raise
            raise InputError(
                f"{error} To have this command write the result again from its checkpoint, delete "
                f"{folder.path / self.key_file}."
            ) from error

    def _write(self, saved: CheckpointReader, plan: Earlier, pending: Path) -> None:
        source, trained = self.source, self.tuning.trained(self.source.anatomy)
        copy_companions(source.origin, pending)
        if (own := source.tokenizer_origin()) != source.origin:
            replace_tokenizer(pending, source.origin, own)
        write_generation_config(pending, source.origin, source.adapter, stops=self.tokens.stop_tokens * self.stops)
        if self.tuning.task == "lora":
            base = replace(self._base(plan), config=config_identity(source.config))
            write_adapter(pending, source, partial(_read_half, saved), self.tuning, base)
        else:
            _write_model(pending, source, trained, saved)
        write_checks(pending)

    @property
    def base_name(self) -> str:
        origin = self.source.origin
        name = origin.name if origin.commit else shareable_name(self.name)
        if not (origin.commit or name.startswith(".") or Path(self.name).is_absolute()):
            name = f"./{name}"  # or PEFT would look for it on the Hub when it is not there
        return name

    def _base(self, plan: Earlier) -> Base:
        origin, name = self.source.origin, self.base_name
        if manifest := find_manifest(origin):
            return Base(name, origin.commit, manifest.weights, manifest.checksum, manifest.settings)
        if plan.bits is None:
            return Base(name, origin.commit, origin.fingerprint(), None, {})
        job, cached = cache_job(self.source, self.fit.recipe, plan.bits, plan.mixed, plan.kept)
        checksum = read_manifest(cached).checksum if cached.exists() else None
        return Base(name, origin.commit, origin.fingerprint(), checksum, job.settings)


def _read_half(saved: CheckpointReader, name: str, shape: tuple[int, int]) -> Tensor:
    return saved.read(name, "weights", Box(0, 0, *shape))


def _write_model(folder: Path, source: Source, trained: Sequence[Param], saved: CheckpointReader) -> None:
    origin, anatomy = source.origin, source.anatomy
    model, names = source.skeleton(), {param.name for param in trained}
    original = Checkpoint(origin, model, anatomy, QUIET)

    def read(param: Param, expert: int | None, rows: range) -> Iterator[Tensor]:
        tuned = param.name in names
        if not param.is_matrix:
            whole = saved.read(param.name, "weights", Box(0, 0, param.count, 1)) if tuned else original.read(param)
            yield whole if expert is None else whole.view(param.shape)[expert, rows.start : rows.stop]
            return
        for start, stop in param.runs(rows):
            box = Box((expert or 0) * param.rows + start, 0, stop - start, param.cols)
            yield saved.read(param.name, "weights", box) if tuned else original.read_rows(param, expert, start, stop)

    write_checkpoint(folder, origin, model, anatomy, read)
