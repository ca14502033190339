"""Large checkpoints are copied beside the verdicts, and not named while a save in place could spoil them."""

import os
import shutil
import tempfile
import threading
from pathlib import Path

import pytest

import holdlight
from arrived import contents, outcomes, save
from holdlight.staging import secure, stage, unstage
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.checkpoints import store
from holdlight_sidecar.runs.state import FileState
from holdlight_sidecar.server.assembly import assemble
from holdlight_sidecar.server.checkpoint_transfers import CheckpointTransfers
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
                    lambda state: any(
                        c.files.state is FileState.LINKED for c in state.runs["r"].checkpoints.values()
                    )
                )
            )
        )
        held = score(2, 0.1)
    assert held.state == wire.STATE_HOLD
    assert held.HasField("last_good") != saved_in_place


@pytest.fixture
def other_disk(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert os.stat(folder).st_dev != tmp_path.stat().st_dev
        yield Path(folder)


def test_a_copy_from_another_disk_holds_nothing_up_and_an_overtaken_one_is_not_made(
    tmp_path, other_disk, monkeypatch
):
    copied, copying, copy_staged = [], threading.Event(), store.CheckpointStore.copy_staged

    def slowly(self, awaited):
        copied.append(Path(awaited.path).name)
        copying.wait(60)
        return copy_staged(self, awaited)

    monkeypatch.setattr(store, "COPIED_AT_ONCE_BYTES", 0)
    monkeypatch.setattr(store.CheckpointStore, "copy_staged", slowly)
    with assemble(Settings(data=tmp_path / "data")) as parts:
        journal, saved = parts.journal, {}
        transfers = CheckpointTransfers(journal, parts.ingest.store, 1e9)
        journal.append(run_started(wire.Hello(run_id="r", run=wire.RunInfo(name="r"))))
        for step in (1, 2, 3):
            saved[step] = save(other_disk / str(step), step)
            run = journal.snapshot(lambda state: Sending.of(state, "r"))
            upload = wire.Upload(checkpoint=secure(step, other_disk / str(step)))
            journal.append(*parts.ingest.entries(run, "", upload))
            shutil.rmtree(other_disk / str(step))
            eventually(lambda: copied)
        copying.set()
        eventually(lambda: not transfers.awaited("r"))
        arrived = journal.snapshot(lambda state: [c.announced for c in state.runs["r"].checkpoints.values()])
        assert copied == ["1", "3"]
        assert [bool(each.failure) for each in arrived] == [False, True, False]
        assert contents(parts.ingest.store.path(arrived[2])) == saved[3]
        eventually(lambda: not list(other_disk.iterdir()))


def test_flush_waits_for_a_large_checkpoint_on_another_disk(sidecar, other_disk):
    running = sidecar()
    saved = save(other_disk / "out/step-1", megabytes=store.COPIED_AT_ONCE_BYTES / 2**20 + 1)
    with holdlight.connect(running.address, run="elsewhere") as run:
        run.checkpoint(1, other_disk / "out/step-1")
        assert run.flush(60)
        shutil.rmtree(other_disk / "out")
        assert running.sql("FROM events WHERE kind = 'checkpoint_arrived'")
        assert outcomes(running, run.id) == {1: saved}
