"""The models in Hugging Face's own cache."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants


def downloads_root() -> Path:
    return Path(constants.HF_HUB_CACHE)


def downloaded_models() -> dict[str, int]:
    """The bytes of each, unfinished files included."""
    sizes = {}
    for folder in sorted(downloads_root().glob("models--*")):
        with suppress(OSError):  # a download may finish meanwhile
            files = {path.resolve() for path in folder.rglob("*") if path.is_file()}
            sizes[folder.name.removeprefix("models--").replace("--", "/")] = sum(path.stat().st_size for path in files)
    return sizes
