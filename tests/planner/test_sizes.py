from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugfit import InputError
from snugfit.spec.hardware import parse_limits
from snugfit.spec.sizes import GIB, MIB, format_size, parse_size


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("8GB", 8 * 10**9),
        ("8gb", 8 * 10**9),
        ("8Gb", 8 * 10**9),
        ("8G", 8 * 10**9),
        ("1.5 GiB", 3 * GIB // 2),
        (" 900mib\n", 900 * MIB),
        ("2\u00a0Gi", 2 * GIB),
        ("1TB", 10**12),
        ("0", 0),
        (4096, 4096),
    ],
)
def test_sizes_are_bytes(text, expected):
    assert parse_size(text) == expected


@pytest.mark.parametrize(
    "text", ["", "GiB", "-1GB", "1.5", "1,5GB", "2 GiB extra", "nan", "1e9", "9" * 19 + "TB", True]
)
def test_bad_sizes_are_refused(text):
    with pytest.raises(InputError):
        parse_size(text)


@given(st.integers(0, 2**50))
def test_a_printed_size_reads_back(count):
    assert parse_size(format_size(count).replace(",", "")) == pytest.approx(count, rel=0.05, abs=512)


def test_a_bare_limit_is_for_the_compute_device():
    limits = parse_limits("2GiB")
    assert (limits.of("cpu"), limits.of("disk")) == (2 * GIB, None)
    assert (limits.of("cuda:0", ["cuda:0"]), limits.of("cpu", ["cuda:0"])) == (2 * GIB, None)


def test_named_limits():
    limits = parse_limits(" CPU = 32GiB, disk=0,")
    assert (limits.of("cpu"), limits.of("disk")) == (32 * GIB, 0)


@pytest.mark.parametrize(
    ("spec", "cause"), [("cpu 0=1G", "not a limit"), ("cpu=1G,cpu=2G", "twice"), ("cpu=1G,2G", "not a limit")]
)
def test_bad_limits_are_refused(spec, cause):
    with pytest.raises(InputError, match=cause):
        parse_limits(spec)


@given(st.text() | st.text("0123456789.,=:- kKmMgGtTiIbBcpunda", max_size=24))
def test_any_text_is_a_size_or_a_limit_or_is_refused(text):
    with suppress(InputError):
        assert 0 <= parse_size(text) <= 2**60
    with suppress(InputError):
        limits = parse_limits(text)
        assert all(0 <= size <= 2**60 for size in (limits.bare or 0, *limits.named.values()))


@given(st.integers(0, 10**5), st.integers(0, 999), st.integers(1, 4), st.sampled_from(["", "B", "iB"]), st.booleans())
def test_a_size_is_exact_in_any_spelling(whole, thousandths, power, unit, lower):
    text = f"{whole}.{thousandths:03} {' KMGT'[power]}{unit}"
    expected = (1000 * whole + thousandths) * (1024 if unit == "iB" else 1000) ** power // 1000
    assert parse_size(text.lower().replace(" ", "") if lower else text) == expected
