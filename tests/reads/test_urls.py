"""Checkpoints at URLs, from a real S3-compatible server on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import time

import pytest

import holdlight
from arrived import outcomes, save
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.checkpoints import remote
from holdlight_sidecar.checkpoints.store import CheckpointStore
from holdlight_sidecar.errors import BadCheckpoint
from sidecar_process import Sidecar, eventually

ROOT = "s3://bucket/runs"


@pytest.mark.parametrize(
    ("roots", "url"),
    [
        ([], f"{ROOT}/a"),
        (["/"], "file:///a"),
        (["local:///"], "local:///a"),
        ([ROOT], f"{ROOT}-private/a"),
        ([ROOT], f"{ROOT}/../private"),
        ([ROOT], f"{ROOT}/%2e%2e/private"),
        ([ROOT], f"{ROOT}/a::file:///a"),
        ([ROOT], f"simplecache::{ROOT}/a"),
        ([ROOT], f"{ROOT}/a?signature=secret"),
        ([ROOT], "s3://key:secret@bucket/runs/a"),
        (["s3://key:secret@bucket/runs"], "s3://key:secret@bucket/runs/a"),
    ],
)
def test_a_url_outside_the_roots_is_refused_unopened(tmp_path, roots, url):
    announced = CheckpointStore(tmp_path / "kept", roots).take(wire.Checkpoint(path=url), will_be_read=True)
    assert announced.failure
    assert not announced.awaited
    assert "secret" not in str(announced)


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """The folder behind s3://bucket, with an environment that leads to its server and nowhere else."""
    if not shutil.which("rclone"):
        pytest.skip("needs rclone")
    served = tmp_path_factory.mktemp("s3")
    (served / "bucket").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = (
        f"rclone serve s3 --addr 127.0.0.1:{port} --auth-key dummy,dummy --dir-cache-time 0s -q --config="
    )

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with pytest.MonkeyPatch.context() as patch, subprocess.Popen([*command.split(), served]) as server:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        try:
            eventually(listening)
            yield served / "bucket", server
        finally:
            server.kill()


@pytest.fixture(scope="module")
def running(bucket, tmp_path_factory):
    started = Sidecar(
        tmp_path_factory.mktemp("urls"), "--checkpoint-root", ROOT, "--receive-gb", 0.02
    ).start()
    yield started
    started.stop(signal.SIGKILL)


@pytest.mark.slow
def test_the_right_weights_or_the_reason(bucket, running):
    folder, _ = bucket
    saved = save(folder / "runs/step 0", megabytes=9)
    (folder / "runs/step 0/optimizer.pt").write_text("left behind")
    save(folder / "runs/large", megabytes=20)
    save(folder / "private")
    save(folder / "runs/later")
    os.utime(folder / "runs/later/model.safetensors", (time.time() + 60,) * 2)
    expected = {
        "runs/step 0/": saved,
        "runs/none": "not there",
        "runs/large": "--receive-gb",
        "private": "under no --checkpoint-root",
        "runs/later": "overwritten after it was announced",
    }
    with holdlight.connect(running.address, run="urls") as run:
        for step, (path, wanted) in enumerate(expected.items()):
            run.checkpoint(step, f"s3://bucket/{path}")
            assert run.flush(120)
            if isinstance(wanted, str):
                [failure] = running.sql(
                    "SELECT detail FROM events WHERE run_id = ? AND step = ? AND detail LIKE '%path%'"
                    " ORDER BY seq DESC LIMIT 1",
                    run.id,
                    step,
                )
                assert wanted in failure["detail"]
            else:
                assert outcomes(running, run.id)[step] == wanted


@pytest.mark.slow
def test_a_download_holds_up_no_rollouts_and_outlives_a_restart_and_the_trainer(bucket, running):
    folder, server = bucket
    saved = save(folder / "runs/last")
    server.send_signal(signal.SIGSTOP)
    try:
        with holdlight.connect(running.address, run="stalled") as run:
            run.checkpoint(0, f"{ROOT}/last")
            run.rollouts(1, prompts=["p"], completions=["c"])
            eventually(lambda: running.sql("FROM rollouts WHERE run_id = ?", run.id))
        assert outcomes(running, run.id) == {0: None}
        running.stop()
        assert running.process.returncode == 0
    finally:
        server.send_signal(signal.SIGCONT)
    running.start()
    assert eventually(lambda: outcomes(running, run.id)[0]) == saved


@pytest.mark.slow
def test_a_save_during_the_download_is_noticed(bucket, monkeypatch):
    monkeypatch.setattr(remote, "RANGE_BYTES", 1000)
    save(bucket[0] / "runs/again", seed=1)
    chunks = remote.RemoteFolder(f"{ROOT}/again", time.time_ns() // 1000).chunks()
    assert [next(chunks)[:2] for _ in range(2)] == [("config.json", 0), ("model.safetensors", 0)]
    save(bucket[0] / "runs/again", seed=2)
    with pytest.raises(BadCheckpoint, match="overwritten"):
        list(chunks)
