"""A model with its adapter merged, as a dense checkpoint that lasts while it is quantized."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from snugfit.exporting.export import export_within, open_job
from snugfit.formats.stored.manifest import MANIFEST_FILE, read_manifest
from snugfit.formats.stored.reader import verify_store
from snugfit.hub.model_files import ModelFiles
from snugfit.io.atomic_write import require_vacant
from snugfit.io.digests import digest_of
from snugfit.loading.sources import Name
from snugfit.quantizing.report import Report
from snugfit.spec.options import Options
from snugfit.spec.progress import Progress
from snugfit.spec.settings import Recipe
from snugfit.spec.targets import HF


@dataclass(frozen=True, kw_only=True)
class _Merged(ModelFiles):
    identity: str  # of the base, the adapter and the settings, since the files themselves are deleted

    def revision(self) -> str:
        return self.identity


def quantize_merged(
    model: Name,
    fit: Options,
    output: Path,
    settings: object,
    quantize: Callable[[ModelFiles], Report],
    progress: Progress,
) -> Report:
    """The adapter is merged into the base that it learned on, beside `output`. `settings` are those of `quantize`."""
    fit = replace(fit, bits="auto", recipe=Recipe(), chosen=frozenset())
    job = open_job(model, HF, None, None, None, fit)
    assert job.adapter is not None
    identity, work = digest_of([next(job.identities()), settings])[:40], output.with_name(f".{output.name}.merged")
    if (output / MANIFEST_FILE).is_file() and read_manifest(output).source.get("revision") == identity:
        verify_store(output)
        return Report.of(read_manifest(output).entries.values(), output)
    require_vacant(output)
    dense = work / identity / f"{Path(job.source.name).name}-{job.adapter.path.parent.resolve().name}"
    export_within(job, HF, dense, fit, progress)
    report = quantize(_Merged(str(dense), dense, None, fit.trust_remote_code, identity=identity))
    shutil.rmtree(work)
    return report
