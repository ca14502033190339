"""Checkpoints that the sidecar cannot see are sent to it.

Each process finds its own working folder at /proc/self/cwd, so a path through it is another folder, or none,
to the sidecar: just as on another machine.
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import grpc
import pytest

import holdlight
from arrived import contents, outcomes, save
from holdlight import uploader
from holdlight.channel import authorization, open_channel
from holdlight.staging import STAGING_FOLDER
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.trainer_pb2_grpc import TrainerServiceStub
from holdlight_sidecar.server import checkpoint_transfers
from holdlight_sidecar.server.assembly import assemble
from holdlight_sidecar.server.ingest import Sending, run_started
from holdlight_sidecar.settings import Settings
from models import greedy, write_frozen
from sidecar_process import eventually
from submitted import submit

HERE = Path("/proc/self/cwd")
INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def own_machine(tmp_path, monkeypatch):
    (tmp_path / "trainer").mkdir()
    monkeypatch.chdir(tmp_path / "trainer")
    monkeypatch.setattr(uploader, "RETRY_SECONDS", 0.02)


@pytest.fixture
def run(shared_sidecar, request):
    with holdlight.connect(shared_sidecar.address, run=request.node.name) as connected:
        eventually(lambda: shared_sidecar.sql("FROM runs WHERE run_id = ?", connected.id))
        yield connected


@pytest.fixture
def link(monkeypatch):
    """A link that stalls after each attempt's second chunk until it is opened, and notes what it carries."""

    class Link:
        stalled, opened, chunks = threading.Event(), threading.Event(), []

    def chunks(transfer, held, unhindered=uploader.Transfer._chunks):
        for place, chunk in enumerate(unhindered(transfer, held)):
            if chunk.name == "model.safetensors" and place > 3:
                Link.stalled.set()
                Link.opened.wait()
            Link.chunks.append((chunk.name, chunk.offset))
            yield chunk

    monkeypatch.setattr(uploader.Transfer, "_chunks", chunks)
    yield Link
    Link.opened.set()


def test_a_folder_deleted_after_the_call_arrives_and_can_be_rolled_back_to(shared_sidecar, run):
    saved = save(HERE / "out", megabytes=2.5)
    run.checkpoint(0, HERE / "out")
    shutil.rmtree(HERE / "out")
    assert run.flush()
    assert not list(HERE.iterdir())
    submit(run, 0, 0.7)
    assert submit(run, 1, 0.2).hold
    assert run.rollback("back") == 0
    assert contents(Path("back")) == saved


@pytest.mark.parametrize("links", [True, False])
def test_the_sidecars_own_folder_of_that_name_is_never_taken(shared_sidecar, run, monkeypatch, links):
    name = uuid.uuid4().hex
    save(shared_sidecar.data.parent / name, seed=1)
    run.checkpoint(0, HERE / name)
    saved = save(HERE / name, seed=2)
    if not links:
        (HERE / STAGING_FOLDER).touch()
    run.checkpoint(1, HERE / name)
    assert run.flush()
    missing, sent = outcomes(shared_sidecar, run.id).values()
    assert "no such folder" in missing
    assert sent == saved


def test_a_shared_disk_carries_no_bytes(shared_sidecar, run, link, tmp_path):
    saved = save(tmp_path / "shared")
    run.checkpoint(0, tmp_path / "shared")
    assert run.flush()
    assert (outcomes(shared_sidecar, run.id), link.chunks) == ({0: saved}, [])


def test_rollouts_pass_a_stalled_checkpoint_and_its_backlog_stays_short(shared_sidecar, run, link):
    saved = {}
    for step in range(4):
        saved[step] = save(HERE / "out", seed=step, megabytes=3)
        run.checkpoint(step, HERE / "out")
        shutil.rmtree(HERE / "out")
        run.rollouts(step, prompts=["p"], completions=["c"])
        eventually(lambda step=step: step in shared_sidecar.steps(run.id, "rollouts_logged"))
    eventually(lambda: len(list((HERE / STAGING_FOLDER).iterdir())) == 2)
    assert not run.flush(timeout=0.05)
    link.opened.set()
    assert run.flush()
    ended = outcomes(shared_sidecar, run.id)
    assert (ended[0], ended[3]) == (saved[0], saved[3])
    assert shared_sidecar.status(run.id).skipped_reads == 2


def test_a_winner_is_not_given_up(shared_sidecar, run, link):
    saved = {step: save(HERE / str(step), seed=step, megabytes=3) for step in range(4)}
    for step in saved:
        run.checkpoint(step, HERE / str(step), winner=step == 1)
    eventually(lambda: len(list((HERE / STAGING_FOLDER).iterdir())) == 3)
    link.opened.set()
    assert run.flush()
    ended = outcomes(shared_sidecar, run.id)
    assert ended[1] == saved[1]
    assert "given up" in ended[2]


def test_an_earlier_nominee_does_not_displace_the_last_checkpoint(shared_sidecar, run, link):
    saved = {step: save(HERE / str(step), seed=step, megabytes=3) for step in (0, 2, 1)}
    for step in saved:
        run.checkpoint(step, HERE / str(step), winner=step == 1)
    eventually(lambda: len(outcomes(shared_sidecar, run.id)) == 3)
    link.opened.set()
    assert run.flush()
    ended = outcomes(shared_sidecar, run.id)
    assert [ended[step] == saved[step] for step in (1, 2)] == [True, True]


def test_a_save_in_place_during_the_transfer_fails_with_its_reason(shared_sidecar, run, link):
    save(HERE / "out", megabytes=4)
    run.checkpoint(0, HERE / "out")
    assert link.stalled.wait(30)
    with (HERE / "out/model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    link.opened.set()
    assert run.flush()
    assert "overwritten after it was announced" in outcomes(shared_sidecar, run.id)[0]


@pytest.mark.slow
def test_a_transfer_goes_on_from_where_the_sidecar_was_killed(sidecar, link):
    running, saved = sidecar(), save(HERE / "out", megabytes=5)
    with holdlight.connect(running.address, run="restarted") as run:
        run.checkpoint(0, HERE / "out")
        eventually(lambda: sum(f.stat().st_size for f in running.data.glob("*/*/model.*")) == 2 * 2**20)
        running.stop(signal.SIGKILL)
        link.opened.set()
        restart = threading.Thread(target=running.start)
        restart.start()
    restart.join()
    assert outcomes(running, run.id) == {0: saved}
    assert link.chunks.count(("model.safetensors", 0)) == 1


@pytest.mark.slow
def test_the_last_checkpoint_arrives_at_exit(shared_sidecar):
    saved = save(HERE / "out", megabytes=30)
    script = "import sys, holdlight; r = holdlight.connect(sys.argv[1], run='exits'); print(r.id)"
    script += "; r.checkpoint(9, '/proc/self/cwd/out')"
    run_id = subprocess.check_output(
        [sys.executable, "-c", script, shared_sidecar.address], text=True
    ).strip()
    assert outcomes(shared_sidecar, run_id) == {9: saved}
    assert shared_sidecar.status(run_id).ended


def test_the_next_client_sends_what_one_in_a_hurry_left(shared_sidecar, run, link):
    saved = save(HERE / "out", megabytes=4)
    run.checkpoint(0, HERE / "out")
    assert link.stalled.wait(30)
    run.close(timeout=0)
    link.opened.set()
    with holdlight.connect(shared_sidecar.address, run="next"):
        eventually(lambda: not (HERE / STAGING_FOLDER).exists())
    assert outcomes(shared_sidecar, run.id) == {0: saved}


@pytest.mark.slow
def test_an_engine_reads_the_weights_that_were_sent(sidecar, models, tmp_path):
    prompts = [f"What is {n * 37} + {n}?" for n in range(40)]
    write_frozen(
        tmp_path / "frozen.jsonl",
        prompts,
        [f"x{said.encode().hex()}" for said in greedy(models / "start", prompts, 4)],
    )
    (tmp_path / "grader.py").write_text(
        "def same(completion, answer): return completion.encode().hex() == answer[1:]"
    )
    running = sidecar(
        *("--model", models / "start", "--frozen", tmp_path / "frozen.jsonl", "--engine", "transformers"),
        *("--grader", f"{tmp_path}/grader.py:same", "--max-tokens", 4, "--dtype", "float32"),
    )
    shutil.copytree(models / "start", running.data.parent / "out")
    with holdlight.connect(running.address, run="sent") as run:
        for step, name, score in [(1, "start", 1), (2, "other", 0)]:
            run.checkpoint(step, shutil.copytree(models / name, HERE / "out"))
            shutil.rmtree(HERE / "out")
            assert run.wait(step, 200).score == pytest.approx(score, abs=0.2)


class RawSender:
    """Announces a checkpoint as a trainer in another language would."""

    def __init__(self, channel):
        self.stub, self.id = TrainerServiceStub(channel), uuid.uuid4().hex
        hello = wire.Hello(sender=self.id, run_id=self.id, run=wire.RunInfo(name="raw"))
        uploads = [wire.Upload(hello=hello), wire.Upload(number=1, checkpoint=wire.Checkpoint(ticket="t"))]
        assert list(self.stub.Stream(iter(uploads), 30, authorization("trainer")))[-1].awaited == ["t"]

    def send(self, sizes, *chunks, token=None):
        pieces = [wire.Piece(manifest=wire.Manifest(run_id=self.id, ticket="t", sizes=sizes))]
        pieces += [wire.Piece(chunk=chunk) for chunk in chunks]
        return self.stub.Send(iter(pieces), 30, authorization("trainer") if token is None else token)


@pytest.fixture
def raw(shared_sidecar):
    with open_channel(shared_sidecar.address) as channel:
        yield RawSender(channel)


def whole(name, data):
    return wire.FileChunk(name=name, data=data, sha256=hashlib.sha256(data).digest())


@pytest.mark.parametrize(
    ("sizes", "chunks", "reason"),
    [
        ({"../model.safetensors": 1}, [], "not the plain name"),
        ({"pytorch_model.bin": 1}, [], "not the plain name"),
        ({"config.json": 2**27}, [], "over 64 MiB"),
        ({f"{n}.safetensors": 1 for n in range(10_001)}, [], "over 10,000 files"),
        ({"model.safetensors": 2**63}, [], "--receive-gb"),
        ({"model.safetensors": 1}, [whole("model.safetensors", b"ab")], "than was declared"),
        ({"model.safetensors": 1}, [whole("../config.json", b"")], "than was declared"),
        ({INDEX: 17}, [whole(INDEX, b'{"weight_map": 1}')], "live model"),
        ({"model.safetensors": 2}, [whole("model.safetensors", b"ab")], "not a safetensors file"),
    ],
)
def test_names_and_sizes_are_checked(shared_sidecar, raw, sizes, chunks, reason):
    before = set((shared_sidecar.data / "checkpoints").iterdir())
    assert raw.send(sizes, *chunks).done
    assert reason in outcomes(shared_sidecar, raw.id)[0]
    assert set((shared_sidecar.data / "checkpoints").iterdir()) < before


def test_damaged_bytes_are_thrown_away_and_can_be_sent_again(shared_sidecar, raw):
    data = save(HERE / "out")["model.safetensors"]
    sizes, damaged = {"model.safetensors": len(data)}, whole("model.safetensors", data)
    damaged.data = data[:-1] + bytes([data[-1] ^ 1])
    for token, code in [((), grpc.StatusCode.UNAUTHENTICATED), (None, grpc.StatusCode.DATA_LOSS)]:
        with pytest.raises(grpc.RpcError) as raised:
            raw.send(sizes, damaged, token=token)
        assert raised.value.code() == code
    assert raw.send(sizes) == wire.Receipt()
    assert not raw.send(sizes, wire.FileChunk(name="model.safetensors", data=data)).done
    assert raw.send(sizes, wire.FileChunk(name=damaged.name, offset=len(data), sha256=damaged.sha256)).done
    assert outcomes(shared_sidecar, raw.id) == {0: {"model.safetensors": data}}


def test_the_disk_is_not_filled_and_a_silent_trainer_is_not_awaited_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_transfers, "SILENCE_SECONDS", 0.1)
    with assemble(Settings(data=tmp_path / "data")) as parts:
        parts.journal.append(run_started(wire.Hello(run_id="r", run=wire.RunInfo(name="r"))))
        run = parts.journal.snapshot(lambda state: Sending.of(state, "r"))
        upload = wire.Upload(number=1, checkpoint={"ticket": "t"})
        parts.journal.append(*parts.ingest.entries(run, "sender", upload))
        [checkpoint] = parts.journal.snapshot(lambda state: list(state.runs["r"].checkpoints.values()))
        restarted = checkpoint_transfers.CheckpointTransfers(parts.journal, parts.ingest.store, float("inf"))
        too_much = {"model.safetensors": shutil.disk_usage(tmp_path).total}
        with pytest.raises(Exception, match="no room"), restarted.receiving(checkpoint, too_much):
            pass
        eventually(lambda: "sent none of its files" in checkpoint.announced.failure)
