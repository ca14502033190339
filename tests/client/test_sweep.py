"""A run as one seed of a sweep."""

import hashlib
import json

import pytest

import holdlight
from holdlight.sweep import fingerprint, place_in_sweep, sidecar_address


def logged(sidecar, run, kind):
    assert run.flush()
    rows = sidecar.sql("SELECT detail FROM events WHERE run_id = ? AND kind = ? ORDER BY seq", run.id, kind)
    return [json.loads(row["detail"]) for row in rows]


@pytest.fixture
def launched(monkeypatch):
    monkeypatch.setenv("HOLDLIGHT_SEED", "0")
    monkeypatch.setenv("HOLDLIGHT_SWEEP", "lr")


def test_empty_variables_leave_the_arguments_alone(monkeypatch):
    monkeypatch.setenv("HOLDLIGHT_SEED", "")
    monkeypatch.setenv("HOLDLIGHT_SWEEP", "")
    assert place_in_sweep(None, None) == (None, None)
    assert place_in_sweep(3, "mine") == (3, "mine")


@pytest.mark.parametrize("given", [{}, {"seed": 0, "sweep": "lr"}])
def test_the_variables_reach_the_log(shared_sidecar, launched, given):
    with holdlight.connect(shared_sidecar.address, run="launched", **given) as run:
        run.round(0)
        [started] = logged(shared_sidecar, run, "run_started")
    assert (started["seed"], started["sweep"]) == ("0", "lr")


@pytest.mark.parametrize("given", [{"seed": 1}, {"sweep": "other"}])
def test_an_argument_may_not_contradict_them(launched, given):
    with pytest.raises(ValueError, match="conflicts with HOLDLIGHT_"):
        holdlight.connect(run="launched", **given)


@pytest.mark.parametrize("usual", ["127.0.0.1:7411", "localhost:7411"])
def test_the_default_address_gives_way_to_the_sweeps(launched, monkeypatch, usual):
    monkeypatch.setenv("HOLDLIGHT_ADDRESS", "127.0.0.1:40000")
    assert sidecar_address(usual) == sidecar_address(None) == "127.0.0.1:40000"
    assert sidecar_address("head:7411") == "head:7411"
    monkeypatch.delenv("HOLDLIGHT_SWEEP")
    assert sidecar_address(usual) == usual


def test_a_seed_must_be_a_number(monkeypatch):
    monkeypatch.setenv("HOLDLIGHT_SEED", "{seed}")
    with pytest.raises(ValueError, match="HOLDLIGHT_SEED must be a whole number"):
        holdlight.connect(run="launched")


def test_a_fingerprint_depends_on_the_texts_and_not_on_order_or_split():
    assert fingerprint(["é"]) == int(hashlib.sha256("é".encode()).hexdigest()[:16], 16)
    texts = [f"text {n}" for n in range(50)] + ["text 0"] * 3
    assert fingerprint(texts) == sum(fingerprint([text]) for text in reversed(texts)) % 2**64
    assert fingerprint(texts) != fingerprint(texts[:-1])
    assert fingerprint([]) == 0


def test_rounds_rollouts_and_a_winner_are_logged(shared_sidecar):
    with holdlight.connect(shared_sidecar.address, run="search", seed=1, sweep="client-calls") as run:
        run.round(3, sampled=[7, "b"], proposed=["Be brief."], cost=0.25)
        run.rollouts(3, prompts=["é", "é"], completions=["x", "y"])
        run.checkpoint(3, prompt="Be brief.", winner=True)
        run.checkpoint(4, prompt="Be kind.")
        with pytest.raises(ValueError, match="cost"):
            run.round(4, cost=float("nan"))
        [searched] = logged(shared_sidecar, run, "round_logged")
        [batch] = logged(shared_sidecar, run, "rollouts_logged")
        announced = logged(shared_sidecar, run, "checkpoint_announced")
    assert (int(searched["sampled"]), searched["cost"]) == (fingerprint(["7", "b"]), 0.25)
    assert int(searched["proposed"]) == fingerprint(["Be brief."])
    assert int(batch["sampled"]) == fingerprint(["é", "é"])
    assert int(batch["proposed"]) == fingerprint(["x", "y"])
    assert [each["winner"] for each in announced] == [True, False]
