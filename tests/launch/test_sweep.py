"""`holdlight sweep` as a process, with real sidecars and a scripted trainer."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from holdlight_sidecar.source import open_source
from sidecar_process import eventually

TRAINER = Path(__file__).with_name("scripted_trainer.py")

pytestmark = pytest.mark.slow


class Sweep:
    def __init__(self, folder, *flags, trainer=(), env=()):
        self.folder, self.said = folder, folder / "stderr"
        command = [sys.executable, "-m", "holdlight_sidecar", "sweep", "--seeds", "7,13,29", *flags]
        command += ["--", sys.executable, TRAINER, folder, "{seed}", *trainer]
        with self.said.open("w") as said:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                stdout=subprocess.PIPE,
                stderr=said,
                text=True,
                env=os.environ | dict(env),
            )

    def finish(self, status=0):
        printed, _ = self.process.communicate(timeout=120)
        assert self.process.returncode == status, self.said.read_text()
        return printed, self.said.read_text()


@pytest.fixture
def sweep(tmp_path):
    started = []

    def start(*flags, **options):
        started.append(Sweep(tmp_path, *flags, **options))
        return started[-1]

    yield start
    for each in started:
        each.process.terminate()
        each.process.communicate()


@pytest.fixture
def shared(shared_sidecar, tmp_path):
    return "--connect", shared_sidecar.address, "--name", tmp_path.name


def launches(folder, seed):
    file = folder / f"launched-{seed}"
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_sweep_starts_a_sidecar_outlasts_its_crash_and_ends_in_the_report(sweep, tmp_path):
    keys = {f"KEY_{seed}": f"sk-private-{seed}" for seed in (7, 13, 29)}
    (tmp_path / "pause-7").touch()
    running = sweep(
        *["--json", "--env-from", "API_KEY=KEY_{seed}", "--env", "BUCKET=b{job}", "--trainer-gpus", "4,5"],
        trainer=["$HOME; {other}", "--", "--model"],
        env=keys,
    )
    eventually(lambda: (tmp_path / "paused-7").exists())
    children = psutil.Process(running.process.pid).children()
    [sidecar] = [child for child in children if not gone(child.pid) and "serve" in child.cmdline()]
    sidecar.kill()
    (tmp_path / "pause-7").unlink()
    printed, said = running.finish()

    report = json.loads(printed)
    assert report["reproduces"] is True
    assert sorted(report["tied"]) == ["seed-13", "seed-29", "seed-7"]
    assert "3 of 3 seeds done" in said
    assert "cost 2.25" in said
    [first], [second] = launches(tmp_path, 7), launches(tmp_path, 13)
    assert first["arguments"] == ["$HOME; {other}", "--", "--model"]
    names = ["HOLDLIGHT_SEED", "HOLDLIGHT_SWEEP", "API_KEY", "BUCKET", "CUDA_VISIBLE_DEVICES", "KEY_7"]
    assert list(map(second["env"].get, names)) == ["13", "scripted_trainer", "sk-private-13", "b1", "5", None]
    data = tmp_path / "holdlight-data"
    assert "my key is [secret]" in (data / "sweeps/scripted_trainer/seed-7.log").read_text()
    assert not any(b"sk-private" in file.read_bytes() for file in data.rglob("*") if file.is_file())
    with open_source(data) as source:
        assert not hasattr(source, "address"), "its sidecar was left running"


def test_failed_seeds_are_shown_and_only_they_are_run_again(sweep, shared, tmp_path):
    (tmp_path / "crash-13").touch()
    (tmp_path / "silent-29").touch()
    printed, said = sweep(*shared).finish(status=1)
    assert "seed 13 failed" in said
    assert "MemoryError: out of memory\\x07" in said
    assert "without connecting" in said.partition("seed 29 failed")[2].splitlines()[0]
    assert "1 of 3 seeds done" in said
    assert "seed-13" in printed
    assert "seed-29" in printed
    assert "holdlight sweep --seeds 7,13,29 " in printed

    (tmp_path / "crash-13").unlink()
    (tmp_path / "silent-29").unlink()
    assert "has changed" in sweep(*shared, trainer=["--faster"]).finish(status=2)[1]
    printed, said = sweep(*shared, "--json", "--accept-changes", trainer=["--faster"]).finish()
    report = json.loads(printed)
    assert report["reproduces"] is True
    assert [(row["seed"], row["replaced"]) for row in report["seeds"] if row["seed"] != 29] == [
        (7, False),
        (13, True),
        (13, False),
    ]
    assert [len(launches(tmp_path, seed)) for seed in (7, 13, 29)] == [1, 2, 2]
    assert "MemoryError" in (tmp_path / "holdlight-sweeps" / tmp_path.name / "seed-13.1.log").read_text()


def test_an_ignored_seed_is_called_out_early_and_ctrl_c_loses_nothing(sweep, shared, tmp_path):
    (tmp_path / "pause-13").touch()
    running = sweep(*shared, "--jobs", "1", trainer=["--ignore-seed"])
    eventually(lambda: "duplicates" in running.said.read_text() and (tmp_path / "paused-13").exists())
    running.process.send_signal(signal.SIGINT)
    _, said = running.finish(status=130)
    assert "resumes" in said
    assert gone(launches(tmp_path, 13)[0]["pid"])
    assert not launches(tmp_path, 29)

    (tmp_path / "pause-13").unlink()
    printed, _ = sweep(*shared, trainer=["--ignore-seed"]).finish()
    assert [len(launches(tmp_path, seed)) for seed in (7, 13, 29)] == [1, 2, 1]
    assert "duplicates" in printed


def test_a_seed_that_finishes_with_no_sidecar_is_not_run_again(sweep, sidecar, tmp_path):
    lost = sidecar()
    (tmp_path / "pause-7").touch()
    running = sweep("--data", lost.data, "--jobs", "1")
    eventually(lambda: (tmp_path / "paused-7").exists())
    lost.stop(signal.SIGKILL)
    (tmp_path / "pause-7").unlink()
    # A Ctrl-C that comes while the seed is still exiting counts as an interruption.
    exit_is_noted = (lost.data / "sweeps/scripted_trainer/.unlogged.json").exists
    eventually(lambda: exit_is_noted() and "is away" in running.said.read_text())
    running.process.send_signal(signal.SIGINT)
    running.finish(status=130)
    sweep("--data", lost.data).finish()
    assert [len(launches(tmp_path, seed)) for seed in (7, 13, 29)] == [1, 1, 1]


def test_seeds_do_not_outlive_a_killed_sweep(sweep, shared, tmp_path):
    (tmp_path / "pause-7").touch()
    running = sweep(*shared, "--jobs", "1")
    eventually(lambda: (tmp_path / "paused-7").exists())
    pid = launches(tmp_path, 7)[0]["pid"]
    group = os.getpgid(pid)
    running.process.kill()
    eventually(lambda: gone(pid))
    os.killpg(group, signal.SIGKILL)  # the watchdog, which is still waiting out its grace
