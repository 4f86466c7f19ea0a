"""Checks of single settings, with errors that name the option and what it takes."""

from collections.abc import Sequence

from snugfit.spec.errors import InputError


def check_choice(name: str, choice: object, choices: Sequence[str]) -> None:
    if choice not in choices:
        raise InputError(f"{str(choice)[:40]!r} is not a choice of {name}. Choose {', '.join(choices)}.")


def check_number(name: str, number: float, least: float, most: float) -> None:
    _check_range(name, number, least, most, "number", isinstance(number, int | float))


def check_count(name: str, count: int, least: int, most: int) -> None:
    _check_range(name, count, least, most, "whole number", isinstance(count, int))


def _check_range(name: str, number: float, least: float, most: float, kind: str, is_kind: bool) -> None:
    if type(number) is bool or not is_kind or not least <= number <= most:
        raise InputError(f"{name} must be a {kind} from {least:,} to {most:,}, not {number!r:.40}.")
