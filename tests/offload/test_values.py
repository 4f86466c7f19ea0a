"""Training state on disk."""

import os

import pytest
import torch

from snugfit.io.spill import Spill
from snugfit.offload.values import OnDisk


@pytest.fixture
def spill(tmp_path):
    with Spill(tmp_path) as opened:
        yield opened


def test_pieces_written_in_any_order_lie_among_zeros(spill):
    values, expected = OnDisk(spill, 40), torch.zeros(40)
    for piece in (slice(20, 30), slice(0, 10), slice(30, 35)):
        expected[piece] = torch.rand(piece.stop - piece.start)
        values.write(piece, expected[piece])
        found = [values.read(slice(start, start + 4), torch.ones(4)) for start in range(0, 40, 4)]
        assert torch.equal(torch.cat(found), expected)


def test_what_was_never_written_is_not_asked_of_the_disk(spill, monkeypatch):
    values, calls = OnDisk(spill, 40), []
    values.write(slice(0, 20), torch.ones(20))
    monkeypatch.setattr(os, "posix_fadvise", lambda *call: calls.append("advice"))
    monkeypatch.setattr(spill, "read", lambda *call: calls.append("read"))
    for piece in (slice(20, 40), slice(0, 20)):
        values.prefetch(piece)
        values.read(piece, torch.ones(20))
    assert calls == ["advice", "read"]
