"""Errors meant for users. Each carries the command's exit code."""


class SnugfitError(Exception):
    """A failure whose message names the cause."""

    exit_code = 1


class InputError(SnugfitError, ValueError):
    """An option, model or file is wrong or unsupported."""

    exit_code = 2


class DoesNotFitError(SnugfitError):
    """The work cannot be done within the memory limit."""

    exit_code = 3


class WriteError(SnugfitError):
    """A disk is full or read-only."""


class ResultWarning(UserWarning):
    """Repeats something that the result holds. The command prints the result instead."""


def summarize(error: BaseException) -> str:
    """The first line of another library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    if len(lines) > 1 and lines[0].endswith(":"):  # it only introduces the cause
        return f"{lines[0]} {lines[1].strip()}"[:300]
    return lines[0][:300] if lines else type(error).__name__
