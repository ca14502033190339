from hypothesis import given
from hypothesis import strategies as st

from holdlight_sidecar.engines.interface import Draw, Sample
from holdlight_sidecar.engines.pool.shards import Shards
from holdlight_sidecar.engines.pool.weight_transfer import Depot, Parcel


def draws(count):
    return [Draw(case, 0, case) for case in range(count)]


def answers(taken):
    return [Sample(draw, "", "stop", 1, 1) for draw in taken]


@given(st.integers(0, 40), st.integers(1, 9), st.lists(st.tuples(st.integers(0, 2), st.booleans())))
def test_each_draw_is_answered_once_whoever_dies_or_dawdles(count, largest, turns):
    shards, holding, accepted = Shards(draws(count), 3, largest), {}, []
    # Then one healthy worker finishes, though others may still sit on their shards.
    for turn, (worker, dies) in enumerate([*turns, *[(0, False)] * 200]):
        now = 2.0 ** min(turn, 900) if turn >= len(turns) else 10.0 * turn
        if dies:
            shards.lose(worker)
            holding.pop(worker, None)
        elif worker not in holding:
            if taken := shards.take(worker, now):
                assert len(taken) <= largest
                holding[worker] = taken
        elif holding[worker]:
            accepted += shards.accept(answers([holding[worker].pop()]))
        else:
            shards.finish(worker, now)
            del holding[worker]
    assert shards.done
    assert sorted(sample.draw.case for sample in accepted) == list(range(count))


def test_only_what_a_late_worker_has_left_is_sampled_again():
    shards = Shards(draws(10), 2, 256)
    quick, slow = shards.take("quick", 0), shards.take("slow", 0)
    assert len(quick) == len(slow) == 5
    shards.accept(answers(quick + slow[:2]))
    shards.finish("quick", 10)
    assert shards.take("quick", 15) == []
    assert shards.take("quick", 17) == slow[2:]


def test_a_node_is_sent_only_what_it_cannot_see_and_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "weights").write_bytes(b"abc")
    parcel, model = Parcel.of(tmp_path, ["weights"]), Parcel(tmp_path / "model", ())
    first, second = Depot(always_copy=False), Depot(always_copy=False)
    assert first.expect(parcel, model) == []

    (tmp_path / "weights").write_bytes(b"other weights of the same name")
    assert first.expect(parcel, model) == ["weights"]
    for chunk in (b"ab", b"c", b""):
        first.receive(tmp_path, "weights", chunk)
    assert second.expect(parcel, model) == []
    copy = first.folder(tmp_path)
    first.expect(model, model)
    assert not copy.exists()
    assert (second.folder(tmp_path) / "weights").read_bytes() == b"abc"
