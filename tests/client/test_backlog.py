"""Large steps, slow links and silent ones: verdicts come promptly, and nothing is lost without a word."""

import socket
import threading
from contextlib import suppress

import pytest

import holdlight
from holdlight import connection, encode, outbox, sender
from holdlight.channel import split_address
from holdlight.spool import Spool, note_sidecar
from holdlight.v1 import trainer_pb2 as wire
from sidecar_process import eventually
from submitted import submit

NOWHERE = "127.0.0.1:0"


class Tunnel:
    """A relay to a sidecar whose present connections can be left open and silent."""

    def __init__(self, target):
        self._listener, self._target = socket.create_server(("127.0.0.1", 0)), split_address(target)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._silent = [self._listener], []
        threading.Thread(target=self._accept, daemon=True).start()

    def go_silent(self):
        self._silent = self._sockets[:]

    def close(self):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                pair = self._listener.accept()[0], socket.create_connection(self._target)
                self._sockets += pair
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, sink):
        with suppress(OSError):
            while (data := source.recv(2**16)) and source not in self._silent:
                sink.sendall(data)


@pytest.fixture
def small_limits(monkeypatch, tmp_path):
    """A step of a few megabytes is then as large as one of gigabytes."""
    monkeypatch.setattr(encode, "BATCH_CHARACTERS", 10_000)
    monkeypatch.setattr(outbox, "MEMORY_BYTES", 100_000)
    monkeypatch.setattr(outbox, "SPOOL_BYTES", 200_000)
    for module in (outbox, sender):
        monkeypatch.setattr(module, "SMALL_BACKLOG_BYTES", 50_000)


@pytest.fixture
def own_spool(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def big_step(run, step, rows=400):
    run.rollouts(step, prompts=["p"] * rows, completions=["c" * 10_000] * rows, rewards=range(rows))


def spooled(address=NOWHERE):
    """The uploads that the next client of this folder would deliver, in order."""
    uploads = []
    for spool in Spool.abandoned(address):
        uploads += [wire.Upload.FromString(spool.load(number)) for number in spool.numbers()]
        spool.release()
    return uploads


def test_a_step_larger_than_memory_and_spool_arrives_whole_behind_its_scores(shared_sidecar, small_limits):
    with holdlight.connect(shared_sidecar.address, run="big") as run:
        submit(run, 0, 0.7)
        big_step(run, 1)
        assert submit(run, 1, 0.1).hold
    status = shared_sidecar.status(run.id)
    assert (status.rollouts, status.dropped_rollouts, status.ended) == (400, 0, True)
    kinds = [row["kind"] for row in shared_sidecar.sql("FROM events WHERE run_id = ? ORDER BY seq", run.id)]
    assert kinds[kinds.index("rollouts_logged") :].index("scores_submitted") < 40
    rewards = shared_sidecar.sql("SELECT reward FROM rollouts WHERE run_id = ? ORDER BY seq", run.id)
    assert [row["reward"] for row in rewards] == list(range(400))


@pytest.mark.parametrize(("rows", "passes"), [(3, False), (12, True)])
def test_a_checkpoint_passes_only_a_large_backlog_and_never_a_resume(small_limits, own_spool, rows, passes):
    with holdlight.connect(NOWHERE, run="ordered") as run:
        big_step(run, 1, rows)
        run.checkpoint(1, prompt="first")
        run._sender.resume(0)
        run.checkpoint(1, prompt="second")
    kinds = [upload.WhichOneof("body") for upload in spooled()]
    assert kinds[-3:] == ["resume", "checkpoint", "end"]
    assert (kinds.count("rollouts"), kinds.index("checkpoint") < rows) == (rows, passes)


def test_a_full_spool_costs_text_and_never_a_reward(small_limits, own_spool, caplog):
    with holdlight.connect(NOWHERE, run="full") as run:
        for step in range(3):
            big_step(run, step, rows=50)
    uploads = spooled()
    assert [reward for each in uploads for reward in each.rollouts.rewards] == [*range(50)] * 3
    texts = sum(len(each.rollouts.completions) for each in uploads)
    assert 0 < texts == 150 - sum(each.dropped.rollouts for each in uploads) <= 20
    assert caplog.text.count("the text of some rollouts is lost") == 1


def test_a_spool_is_delivered_only_by_its_own_project(own_spool, tmp_path, monkeypatch):
    def enter(project, *, serve):
        (tmp_path / project).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / project)
        if serve:
            note_sidecar(NOWHERE, tmp_path / serve)

    enter("a", serve=None)
    holdlight.connect(NOWHERE, run="before any sidecar").close()
    enter("b", serve="b/data")
    assert not spooled()
    holdlight.connect(NOWHERE, run="while b's sidecar restarts").close()
    enter("elsewhere", serve="b/data")
    assert len(spooled()) == 1
    enter("a", serve="a/data")
    [spool] = Spool.abandoned(NOWHERE)
    assert spool.hello().run.name == "before any sidecar"
    spool.describe(wire.Hello(acknowledged=5), str(tmp_path / "a/data"))
    spool.release()
    enter("a", serve="a/other-data")
    assert not spooled()


@pytest.mark.slow
def test_a_connection_that_goes_silent_is_replaced(shared_sidecar, monkeypatch, request):
    monkeypatch.setattr(connection, "RECONNECT_SECONDS", 3)
    tunnel = Tunnel(shared_sidecar.address)
    request.addfinalizer(tunnel.close)
    with holdlight.connect(tunnel.address, run="tunnelled") as run:
        submit(run, 0, 0.7)
        tunnel.go_silent()
        assert submit(run, 1, 0.1).hold
    eventually(lambda: shared_sidecar.status(run.id).reads == 2)
