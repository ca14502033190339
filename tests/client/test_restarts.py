"""Ranks that restart around a store that outlives them, as under torchrun on several nodes."""

from collections import Counter
from types import SimpleNamespace

import pytest

from holdlight import ranks

pytestmark = pytest.mark.slow


@pytest.fixture
def start(monkeypatch):
    """Starts a rank as a new process would, on torch's own store."""
    import torch.distributed as dist

    default = SimpleNamespace(_get_default_store=lambda store=dist.HashStore(): store)  # noqa: B008

    def rank(number, restarts=0):
        group = SimpleNamespace(
            get_rank=lambda: number, PrefixStore=dist.PrefixStore, distributed_c10d=default
        )
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        monkeypatch.setattr(ranks, "_group", lambda: group)
        monkeypatch.setattr(ranks, "_launches", Counter())
        return ranks.Ranks("run")

    return rank


def test_nodes_that_count_restarts_differently_are_one_new_run(start):
    before = [start(0), start(1)]
    assert [each.agree("id", f"old {n}") for n, each in enumerate(before)] == ["old 0"] * 2
    assert [each.should_stop(True) for each in before] == [True] * 2
    second, first = start(1, restarts=1), start(0, restarts=0)
    assert [second.agree("id", "new"), first.agree("id", "other")] == ["new"] * 2
    assert [second.should_stop(False), first.should_stop(True)] == [False] * 2
    assert [second.should_stop(False), first.should_stop(True)] == [True] * 2


def test_a_rank_that_died_before_it_connected_still_stops_with_the_others(start):
    start(0)
    second, first = start(1, restarts=1), start(0)
    assert [first.should_stop(True), second.should_stop(False)] == [True] * 2
