"""Wraps huggingface_hub: explains its errors, shows its retry waits, and forwards its progress."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import constants, errors

from snugfit.spec.errors import InputError, SnugfitError, summarize
from snugfit.spec.progress import Advance, Progress


class OutOfReachError(InputError):
    """A file is not on this machine, and offline mode or the network keeps the Hub from being asked."""


class NoSuchRevisionError(InputError):
    """The repository has no such branch, tag or commit."""


@contextmanager
def hub_errors(name: str, kind: str = "model") -> Iterator[None]:
    """Wraps a call of the Hub client about the repository `name`, and explains its errors."""
    try:
        with _showing_waits():
            yield
    except SnugfitError:
        raise
    except Exception as error:
        raise _explained(error, name, kind) from error


def out_of_reach(name: str) -> OutOfReachError:
    return OutOfReachError(f"{name} is not a folder or fully downloaded, and {_the_hub()} is out of reach.")


def _explained(error: Exception, name: str, kind: str) -> SnugfitError:
    # The client reports most failures as a file that is missing from its cache, with the real cause behind that.
    missing = isinstance(error, errors.LocalEntryNotFoundError)
    cause, hub = error.__cause__ or error if missing else error, _the_hub()
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
    if isinstance(cause, errors.GatedRepoError):
        return InputError(f"{name} is gated. Accept its terms on the Hub, then run `hf auth login`.")
    if isinstance(cause, errors.DisabledRepoError):
        return InputError(f"{name} has been disabled on {hub}.")
    if isinstance(cause, errors.RevisionNotFoundError):
        return NoSuchRevisionError(f"{name} has no such revision on {hub}. Name a branch, tag or commit.")
    if isinstance(cause, errors.RemoteEntryNotFoundError):
        filename = cause.response.url.path.rpartition("/")[2]
        advice = (
            f"Name a GGUF file by its type, as in {name}:Q4_K_M" if "gguf" in name.lower() else "Check the spelling"
        )
        return InputError(f"There is no {filename} for {name} on {hub}. {advice}.")
    if isinstance(cause, errors.HFValidationError) or status in (401, 404):
        return InputError(
            f"There is no folder {name}, and {hub} has no such {kind} that you may read. "
            "Check the spelling, or run `hf auth login`."
        )
    if status == 403:
        return InputError(f"Access to {name} is forbidden by {hub} (403). Check that your token may read it.")
    if status is not None:
        trouble = "is limiting the rate of requests" if status == 429 else "failed"
        return SnugfitError(f"Downloading {name} failed: {hub} {trouble} (HTTP {status}). Try again later.")
    if isinstance(cause, errors.FileMetadataError):
        return SnugfitError(f"Downloading {name} failed, as {hub} does not answer like a Hub: {summarize(cause)}")
    # The HTTP library is the client's own choice, so its errors are known by name.
    unconnected = type(cause).__name__ in ("ConnectError", "ConnectTimeout")
    if missing or unconnected or isinstance(cause, errors.OfflineModeIsEnabled):
        return out_of_reach(name)
    return SnugfitError(f"Downloading {name} failed: {summarize(error)}")


def _the_hub() -> str:
    host = urlsplit(constants.ENDPOINT).netloc.rpartition("@")[2]  # without any password
    return "the Hugging Face Hub" if host == "huggingface.co" else f"the Hub at {host} (HF_ENDPOINT)"


@contextmanager
def _showing_waits() -> Iterator[None]:
    """The client logs each wait before a retry. Where its log is silenced, those become warnings."""

    def warn(record: logging.LogRecord) -> bool:
        if (message := record.getMessage()).startswith(("Rate limited", "Retrying in")):
            warnings.warn(f"Waiting for {_the_hub()}. {message}", stacklevel=1)
        return record.levelno > logging.WARNING

    logger = logging.getLogger("huggingface_hub.utils._http")
    with ExitStack() as undo:
        if not logger.isEnabledFor(logging.WARNING):
            undo.callback(logger.removeFilter, warn)
            undo.callback(logger.setLevel, logger.level)
            logger.addFilter(warn)
            logger.setLevel(logging.WARNING)
        yield


@contextmanager
def download_bar(filename: str, progress: Progress) -> Iterator[Any]:
    """A class that the Hub client can use as its progress bar. Meanwhile downloads go over plain HTTP."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]
            self.advance: Advance = tasks.enter_context(progress.task(f"Downloading {filename}", self.total or 0))
            self.advance(options.get("initial", 0))

        def update(self, n: float | None = 1) -> None:
            self.advance(int(n or 0))

    # The Xet client buffers gigabytes, which would break the memory limit.
    before, constants.HF_HUB_DISABLE_XET = constants.HF_HUB_DISABLE_XET, True
    try:
        with ExitStack() as tasks:
            yield Bar
    finally:
        constants.HF_HUB_DISABLE_XET = before
