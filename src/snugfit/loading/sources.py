"""Opens the models that a command names, checks them for damage, and matches an adapter to its base."""

import os
import warnings
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from snugfit.formats.huggingface.config_changes import config_changes
from snugfit.formats.huggingface.reader import check_headers
from snugfit.formats.locate import locate_model
from snugfit.formats.own_layout import OwnLayout
from snugfit.formats.peft.adapter import check_files, verify_adapter, with_adapter
from snugfit.formats.peft.base_model import Base, describe_precision, is_quantized_as, match_base, read_base
from snugfit.formats.quantized.kept import imported_anatomy
from snugfit.formats.stored.integrity import verify_files
from snugfit.formats.stored.manifest import find_manifest
from snugfit.hub.model_files import ADAPTER_CONFIG, CONFIG_FILE, ModelFiles
from snugfit.io.paths import user_path
from snugfit.io.text import read_json
from snugfit.modeling.checkpoint_files import is_fp8, quantization_of
from snugfit.modeling.skeleton import read_config
from snugfit.modeling.source import Source, open_source
from snugfit.spec.errors import InputError
from snugfit.spec.options import Options
from snugfit.spec.settings import DTYPES, KEPT

Name = str | os.PathLike[str]
OTHER_SHARDS = "Weights are compared file by file, so the same tensors saved again in other shards count as different."


def open_model(model: Name, fit: Options, dtypes: Collection[str] = DTYPES) -> tuple[Source, Options]:
    """With an adapter, `fit` comes back with the adapter's own choice for each option that the user left out."""
    model, fit = base_of_adapter(model, fit)
    origin = locate_model(model, fit.trust_remote_code, revision=fit.revision)
    if fit.adapter is None:
        return _open(origin, fit, dtypes), fit
    verify_adapter(folder := user_path(fit.adapter))
    base = read_base(folder)
    origin = _at_commit(origin, base, fit)
    own, manifest, dtype = match_base(base, origin), find_manifest(origin), fit.dtype
    if own and own.settings is not None and not manifest:
        fit = _as_trained(fit, own, folder, dtypes)
    # A wrong shape is reported first, since no option overrides it.
    source = with_adapter(_open(origin, fit, dtypes), fit.adapter or "")
    if fit.tuning and source.adapter:  # training chooses the dtype of its activations by the device
        fit = replace(fit, tuning=fit.tuning.continuing(source.adapter, source.anatomy), dtype=dtype)
    trained = f"{folder} was trained on {base.name!s:.200}"
    if not own:
        problem = f"{trained}, and {source.name} is not known to have the same weights. {OTHER_SHARDS}"
        _refuse_or_warn(problem, "Name that model", fit.force_adapter)
    elif changes := config_changes(base.config, source.unadapted.config):
        problem = f"{trained} with another config than {source.name} has: {changes}."
        _refuse_or_warn(problem, "Restore config.json", fit.force_adapter)
    if own and manifest and not is_quantized_as(own, origin, manifest):
        warnings.warn(
            f"{trained} with {describe_precision(own.settings)}. It is applied to {source.name}, as you asked, whose "
            f"{describe_precision(manifest.settings)} are rounded differently, so some of the tuning may be lost.",
            stacklevel=1,
        )
    return source, fit


def open_other(model: Name, main: Source, fit: Options, dtypes: Collection[str]) -> Source:
    """A draft or reference model. Trust in the `main` model's code extends only to the very same code."""
    origin = locate_model(model)
    if main.origin.trust_remote_code and _code(trusted := replace(origin, trust_remote_code=True)) == _code(
        main.origin
    ):
        origin = trusted
    try:
        return _open(origin, fit, dtypes)
    except InputError as error:
        if not origin.trust_remote_code and "--trust-remote-code" in str(error):
            raise InputError(
                f"{origin.name} brings Python code of its own. --trust-remote-code covers only that of {main.name}."
            ) from error
        raise


def _open(origin: ModelFiles, fit: Options, dtypes: Collection[str]) -> Source:
    verify_files(origin)
    _refuse_embedded_adapter(origin, fit.adapter)
    return open_with_codes(origin, fit.dtype, dtypes)


def open_with_codes(origin: ModelFiles, dtype: str, dtypes: Collection[str] = DTYPES) -> Source:
    """As `open_source`. If another tool has quantized the checkpoint, its headers are read too."""
    source, settings = open_source(origin, dtype, origin.trust_remote_code, dtypes), quantization_of(origin)
    if source.stored or is_fp8(settings) or not (settings or isinstance(origin, OwnLayout)):
        return source
    if matched := check_headers(origin, source.skeleton(), source.anatomy):
        return replace(source, imported=imported_anatomy(source.anatomy, matched))
    if any(name.endswith(".bin") for name in origin.weight_files()):
        raise InputError(f"{origin.name} is quantized in .bin files. Name the folder that `hf download` gives for it.")
    return source


def base_of_adapter(model: Name, fit: Options) -> tuple[Name, Options]:
    """An adapter's folder stands for its base with the adapter. A local base may be beside that folder, or here."""
    if isinstance(model, ModelFiles) or not os.fspath(model):
        return model, fit
    folder = user_path(model)
    if not os.path.isfile(folder / ADAPTER_CONFIG) or (folder / CONFIG_FILE).exists():  # noqa: PTH113
        return model, fit
    if fit.adapter is not None:
        raise InputError(f"{folder} is an adapter already. Name its base, or leave out --adapter.")
    check_files(folder)
    name = read_base(folder).name or ""
    if not name or name.startswith((".", os.sep)):
        places = (folder.resolve().parent / name, Path(name)) if name else ()
        if not (found := [place for place in places if place.exists()]):
            raise InputError(
                f"{folder} is an adapter, and its base {name[:200]} is not here. Name that, and give this as --adapter."
            )
        name = str(found[0].resolve())
    return name, replace(fit, adapter=str(folder))


def _refuse_embedded_adapter(origin: ModelFiles, adapter: str | None) -> None:
    """transformers applies an adapter that lies beside the weights, but the weights may have it merged already."""
    if not origin.has(ADAPTER_CONFIG) or (path := origin.fetch(ADAPTER_CONFIG)) is None:
        return
    if adapter is None or read_json(path) != read_json(user_path(adapter) / ADAPTER_CONFIG):
        first = f"Copy it to a folder with `hf download {origin.name} --local-dir`. " * bool(origin.repository)
        raise InputError(
            f"{origin.name} holds an adapter beside its weights, which transformers would apply. {first}To apply it, "
            f"give the same folder as --adapter. If it is merged already or not wanted, move {ADAPTER_CONFIG} out."
        )


def _code(origin: ModelFiles) -> tuple[object, ...]:
    """Its Python files, and the entry points that its configs name, which may be in other repositories."""
    files = origin.companions()
    configs = (origin.folder / CONFIG_FILE, *(path for path in files if path.name.endswith("_config.json")))
    entry_points = {path.name: named for path in configs if (named := read_json(path).get("auto_map"))}
    return {path.name: path.read_bytes() for path in files if path.suffix == ".py"}, entry_points


def _at_commit(origin: ModelFiles, base: Base, fit: Options) -> ModelFiles:
    """PEFT loads a base at the commit that the adapter names."""
    if fit.revision or not origin.commit or not base.commit or base.name != origin.name:
        return origin
    same = origin.has_weights(base.weights or base.commit) and not config_changes(base.config, read_config(origin))
    return origin if same else origin.at(base.commit)


def _as_trained(fit: Options, base: Base, folder: Path, dtypes: Collection[str]) -> Options:
    """The adapter has learned to undo its base's rounding errors, so other errors would harm it."""
    settings = base.settings or {}
    if fit.bits == "auto":
        if base.bits is None:
            raise InputError(
                f"{folder} was trained on {base.name}, which `snugfit quantize` made from this model. Name that as "
                "the model, or choose another base with --bits (--base-bits to export)."
            )
        fit = replace(fit, bits=base.bits, base_checksum=None if fit.chosen else base.quantized)
    if fit.bits == "none" or not settings or base.bits is None:
        return fit
    fit = replace(fit, dtype=settings["dtype"]) if fit.dtype == "auto" and settings.get("dtype") in dtypes else fit
    if base.bits in KEPT or fit.bits in KEPT:
        return fit
    recipe = {key: settings[key] for key in ("method", "group_size") if key not in fit.chosen}
    return replace(fit, recipe=replace(fit.recipe, **recipe).like(settings), chosen=fit.chosen | {*recipe})


def _refuse_or_warn(problem: str, remedy: str, forced: bool) -> None:
    if not forced:
        raise InputError(f"{problem} {remedy}, or pass --force-adapter to use the adapter all the same.")
    warnings.warn(f"{problem} Unless the two compute the same, the answers will be wrong.", stacklevel=1)
