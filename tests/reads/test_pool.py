from hypothesis import given
from hypothesis import strategies as st

from holdlight_sidecar.engines.interface import Request, Sample
from holdlight_sidecar.engines.pool.dispatcher import STALL_SECONDS, Dispatcher
from holdlight_sidecar.engines.pool.weight_transfer import FileSet, LocalCopies
from holdlight_sidecar.engines.settings import SamplingSettings


def dispatcher_of(count, capacity):
    dispatcher = Dispatcher(capacity)
    dispatcher.add(Request(number, "", SamplingSettings(), 0) for number in range(count))
    return dispatcher


def take(dispatcher, worker, workers, now):
    to_abort, to_add = dispatcher.take(worker, workers, now)
    return to_abort, [request.id for request in to_add]


def answer(dispatcher, worker, ids, now):
    return [s.id for s in dispatcher.accept(worker, [Sample(each, "", "stop", 1, 1) for each in ids], now)]


@given(st.integers(0, 40), st.integers(1, 9), st.lists(st.tuples(st.integers(0, 2), st.booleans())))
def test_each_request_is_answered_once_whoever_dies_or_stalls(count, capacity, turns):
    dispatcher, holding, accepted = dispatcher_of(count, capacity), {}, []
    # Then one healthy worker finishes, though others may still sit on their requests.
    for turn, (worker, dies) in enumerate([*turns, *[(0, False)] * 200]):
        now = 2.0 ** min(turn, 900) if turn >= len(turns) else 10.0 * turn
        if dies:
            dispatcher.lose(worker)
            holding.pop(worker, None)
            continue
        if held := holding.get(worker, []):
            accepted += answer(dispatcher, worker, [held.pop()], now)
        to_abort, to_add = take(dispatcher, worker, 3, now)
        holding[worker] = [each for each in held if each not in to_abort] + to_add
        assert len(holding[worker]) <= capacity
    assert not dispatcher.unfinished
    assert sorted(accepted) == list(range(count))


def test_a_worker_is_refilled_in_order_while_its_long_sample_goes_on():
    dispatcher = dispatcher_of(20, 3)
    assert [take(dispatcher, worker, 2, 0)[1] for worker in "ab"] == [[0, 1, 2], [3, 4, 5]]
    answer(dispatcher, "a", [1, 2], 1)
    dispatcher.abort([0, 6])
    assert take(dispatcher, "a", 2, 1) == ([0], [7, 8, 9])


def test_a_long_sample_stays_where_it_is_and_a_stalled_one_moves():
    dispatcher = dispatcher_of(4, 256)
    assert [take(dispatcher, worker, 2, 0)[1] for worker in ("quick", "slow")] == [[0, 1], [2, 3]]
    answer(dispatcher, "quick", [0, 1], 1)
    answer(dispatcher, "slow", [2], 1000)
    assert take(dispatcher, "quick", 2, 1001) == ([], [])
    assert take(dispatcher, "quick", 2, 1001 + STALL_SECONDS) == ([], [3])
    assert answer(dispatcher, "slow", [3], 1020) == []
    assert answer(dispatcher, "quick", [3], 1030) == [3]


def test_a_node_is_sent_only_what_it_cannot_see_and_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "weights").write_bytes(b"abc")
    files, model = FileSet.of(tmp_path, ["weights"]), FileSet(tmp_path / "model", ())
    first, second = LocalCopies(always_copy=False), LocalCopies(always_copy=False)
    assert first.expect(files, model) == []

    (tmp_path / "weights").write_bytes(b"other weights of the same name")
    assert first.expect(files, model) == ["weights"]
    for chunk in (b"ab", b"c", b""):
        first.receive(tmp_path, "weights", chunk)
    assert second.expect(files, model) == []
    copy = first.folder(tmp_path)
    first.expect(model, model)
    assert not copy.exists()
    assert (second.folder(tmp_path) / "weights").read_bytes() == b"abc"
