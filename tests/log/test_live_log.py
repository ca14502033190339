"""The log of a real sidecar: damaged, recovered, archived and queried while trainers go on."""

import json
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest

import holdlight
from sidecar_process import eventually
from submitted import submit, submit_all
from written_logs import flip_in_column

pytestmark = pytest.mark.slow


def test_a_damaged_run_fails_its_reads_while_another_goes_on_and_recovery_revives_it(
    sidecar, holdlight_says, tmp_path
):
    running, ids = sidecar(), {}
    for name in ("damaged", "spared"):
        with holdlight.connect(running.address, run=name) as run:
            ids[name] = run.id
            submit_all(run, [0.6, 0.6, 0.6])
        running.stop()
        if name == "spared":
            flip_in_column(running.data / "log.duckdb", "sample_rows", "score", offset=40)
        running.start()

    def resume(name, step):
        return holdlight.connect(running.address, run=name, resume=ids[name], resume_step=step)

    with resume("damaged", 2) as damaged, resume("spared", 2) as spared:
        verdict = submit(damaged, 3, 0.6)
        assert (verdict.state, verdict.reason) == ("unresolved", "log_damaged")
        assert submit(spared, 3, 0.2).hold
        assert json.loads(holdlight_says("log", "verify", "--data", running.data, "--json", code=1))[
            "runs"
        ] == ["damaged"]
    recover = ["log", "recover", "--data", running.data, "--to", tmp_path / "new"]
    assert "stop its sidecar" in holdlight_says(*recover, code=2)
    running.stop()
    assert "having lost history: damaged." in holdlight_says(*recover)
    running.data = tmp_path / "new"
    running.start()
    with resume("damaged", 3) as damaged:
        assert submit(damaged, 4, 0.6).reason == "history_lost"
        assert submit(damaged, 5, 0.2).hold


def test_text_is_archived_while_a_trainer_logs(sidecar, holdlight_says, tmp_path):
    running = sidecar()
    with holdlight.connect(running.address, run="long") as run:
        for step, keep_hours in enumerate([0, 0, 1]):
            run.rollouts(step, prompts=["p"], completions=[f"at {step}"], rewards=[step])
            assert submit(run, step, 0.6)
            holdlight_says(
                "log",
                "archive",
                "--to",
                tmp_path / "cold",
                "--keep-hours",
                keep_hours,
                "--data",
                running.data,
            )
        assert submit(run, 3, 0.2).hold
    running.stop(signal.SIGKILL)
    rows = running.sql("SELECT reward, completion FROM rollouts ORDER BY step")
    assert [tuple(row.values()) for row in rows] == [(0, None), (1, None), (2, "at 2")]
    assert "intact" in holdlight_says("log", "verify", "--data", running.data)


def test_an_endless_query_ends_with_its_command_or_with_the_sidecar(sidecar):
    running = sidecar()
    command = [sys.executable, "-m", "holdlight_sidecar", "log", "sql", "--data", running.data]
    command.append("SELECT max(hash(range)) FROM range(1000000000000000)")

    def start_query(process=None):
        # Tests that a shell runs in the background ignore SIGINT, and their children would too.
        as_on_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        asking = subprocess.Popen(command, stderr=subprocess.DEVNULL, preexec_fn=as_on_a_terminal)
        working = psutil.Process((process or asking).pid)
        before = working.cpu_times().user
        eventually(lambda: working.cpu_times().user > before + (0.5 if process else 2))
        return asking

    with start_query(running.process) as asking:
        asking.send_signal(signal.SIGINT)
    eventually(lambda: not psutil.Process(running.process.pid).cpu_percent(0.2))
    with start_query(running.process) as asking:
        running.stop()
    assert (running.process.returncode, asking.returncode) == (0, 2)
    with start_query() as asking:
        asking.send_signal(signal.SIGINT)
    assert asking.returncode == 130
