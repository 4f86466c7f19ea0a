"""Finds a model of any format from the user's name for it."""

import os
import re
from typing import Any

from snugfit.hub.model_files import ModelFiles, locate
from snugfit.io.paths import user_path

TAGGED = re.compile(r"(\w[\w.-]*/[\w.-]+):([\w./-]+)")  # a repository, and the type or the name of a GGUF file in it


def locate_model(
    model: str | os.PathLike[str],
    trust_remote_code: bool = False,
    subfolder: str = "",
    revision: str | None = None,
    **client: Any,
) -> ModelFiles:
    """It downloads no weights."""
    if isinstance(model, ModelFiles):
        return model
    path = user_path(name := os.fspath(model))
    tagged = None if os.path.exists(path) else TAGGED.fullmatch(name)  # noqa: PTH110 (a name may be too long for Path)
    if not (tagged or (name.lower().endswith(".gguf") and not os.path.isdir(path))):  # noqa: PTH112
        return locate(model, trust_remote_code, subfolder, revision, **client)
    from snugfit.formats.gguf.files import open_local, open_on_hub  # no other model's limit should pay for gguf

    return open_on_hub(tagged[1], tagged[2], revision, client) if tagged else open_local(path, revision)
