"""Large checkpoints are copied beside the verdicts, and not named while a save in place could spoil them."""

import threading

import pytest

from arrived import save
from holdlight.staging import stage, unstage
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.checkpoints import store
from holdlight_sidecar.server.assembly import assemble
from holdlight_sidecar.server.ingest import Sending, run_started
from holdlight_sidecar.settings import Settings
from sidecar_process import eventually
from submitted import CASES, scores_at


@pytest.mark.parametrize("saved_in_place", [False, True])
def test_a_checkpoint_is_named_as_good_only_once_it_is_copied(tmp_path, monkeypatch, saved_in_place):
    copying, detach = threading.Event(), store.CheckpointStore.detach
    monkeypatch.setattr(store, "COPIED_AT_ONCE_BYTES", 0)
    monkeypatch.setattr(store.CheckpointStore, "detach", lambda *args: copying.wait(60) and detach(*args))
    with assemble(Settings(data=tmp_path / "data")) as parts:
        journal = parts.journal

        def upload(**body):
            run = journal.snapshot(lambda state: Sending.of(state, "r"))
            journal.append(*parts.ingest.entries(run, "", wire.Upload(**body)))
            return journal.snapshot(lambda state: state.runs["r"].verdict)

        def score(step, level):
            return upload(
                scores={"step": step, "case_ids": map(str, range(CASES)), "scores": scores_at(level)}
            )

        journal.append(run_started(wire.Hello(run_id="r", run=wire.RunInfo(name="r"))))
        save(tmp_path / "out")
        upload(checkpoint=(staged := stage(1, tmp_path / "out")))
        unstage(staged.staged_path)
        assert not score(1, 0.7).HasField("last_good")
        if saved_in_place:
            (tmp_path / "out/model.safetensors").write_bytes(b"other weights")
        copying.set()
        eventually(
            lambda: (
                not journal.snapshot(
                    lambda state: any(c.is_linked for c in state.runs["r"].announced.values())
                )
            )
        )
        held = score(2, 0.1)
    assert held.state == wire.STATE_HOLD
    assert held.HasField("last_good") != saved_in_place
