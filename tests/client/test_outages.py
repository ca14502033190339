"""The trainer goes on whatever happens to the sidecar, and its events arrive exactly once."""

import logging
import random
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import holdlight
from holdlight import connection, outbox
from holdlight.staging import STAGING_FOLDER
from sidecar_process import eventually
from submitted import submit_all


def python(script, *arguments, interpreter=sys.executable):
    command = [interpreter, "-c", textwrap.dedent(script), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)


def steps_stored(sidecar, run_id):
    return [
        row["step"] for row in sidecar.sql("SELECT step FROM rollouts WHERE run_id = ? ORDER BY seq", run_id)
    ]


def test_with_no_sidecar_nothing_raises_and_one_warning_says_so(caplog):
    with caplog.at_level(logging.WARNING, "holdlight"), holdlight.connect(run="alone") as run:
        run.rollouts(0, prompts=["p"], completions=["c"], rewards=[1])
        run.checkpoint(0, "/no/such/folder")
        assert not run.flush(timeout=0.6)
        assert run.wait(0, timeout=0) is None
        assert (run.verdict.state, run.verdict.stale, run.should_stop()) == ("unresolved", True, False)
    assert caplog.text.count("no sidecar answers") == 1


def test_an_outage_pins_only_the_newest_checkpoint(tmp_path):
    with holdlight.connect(run="alone") as run:
        for step in range(4):
            (folder := tmp_path / f"step-{step}").mkdir()
            (folder / "model.safetensors").write_text(str(step))
            run.checkpoint(step, folder)
    assert [file.read_text() for file in tmp_path.glob(f"{STAGING_FOLDER}/*/*")] == ["3"]


@pytest.mark.slow
def test_kills_lose_nothing_and_repeat_nothing(sidecar):
    running, chance = sidecar(), random.Random(0)
    with holdlight.connect(running.address, run="killed") as run:
        step = 0
        for _ in range(4):
            eventually(lambda: not run.verdict.stale)
            for _ in range(chance.randint(20, 60)):
                run.rollouts(step, prompts=["p" * 50_000], completions=["c"], rewards=[step])
                step += 1
                time.sleep(chance.random() / 200)
            running.stop(signal.SIGKILL)
            running.start()
        assert run.flush()
    assert steps_stored(running, run.id) == list(range(step))
    python(
        "import sys; from holdlight_sidecar.cli.main import main; sys.exit(main())",
        "log",
        "verify",
        "--data",
        running.data,
    )


@pytest.mark.slow
def test_a_silent_sidecar_leaves_no_clear_and_lifts_no_hold(sidecar, monkeypatch):
    monkeypatch.setattr(connection, "SILENCE_SECONDS", 2.5)
    running = sidecar()
    with (
        holdlight.connect(running.address, run="a") as fine,
        holdlight.connect(running.address, run="b") as fallen,
    ):
        assert submit_all(fine, [0.6, 0.7])[-1].state == "clear"
        assert submit_all(fallen, [0.7, 0.2])[-1].hold
        running.process.send_signal(signal.SIGSTOP)
        eventually(lambda: fine.verdict.stale and fallen.verdict.stale)
        assert (fine.verdict.state, fallen.verdict.state, fallen.should_stop()) == (
            "unresolved",
            "hold",
            True,
        )
        running.process.send_signal(signal.SIGCONT)
        eventually(lambda: fine.verdict.state == "clear")


@pytest.mark.slow
def test_events_outlive_the_trainer_and_a_full_spool_gives_up_text_only(sidecar, monkeypatch):
    running = sidecar()
    running.stop()
    monkeypatch.setattr(outbox, "SPOOL_BYTES", 25_000)
    with holdlight.connect(running.address, run="early") as early:
        for step in range(5):
            early.rollouts(step, prompts=["p" * 10_000], completions=["c"], rewards=[step])
        early.checkpoint(5, prompt="x" * 50_000)
    running.start()
    eventually(lambda: running.sql("FROM events WHERE kind = 'rollouts_dropped'"))
    eventually(lambda: running.status(early.id).ended)
    status = running.status(early.id)
    assert (status.rollouts, status.dropped_rollouts, status.step) == (5, 3, 5)


@pytest.mark.slow
def test_forks_threads_and_pickles_share_one_run_in_silence(shared_sidecar):
    done = python(
        """
        import multiprocessing, operator, sys, threading, time
        import holdlight

        run = holdlight.connect(sys.argv[1], run="workers")
        def send(step):
            return operator.methodcaller("rollouts", step, prompts=["p"], completions=["c"])
        send(0)(run)
        assert run.flush()
        workers = [threading.Thread(target=send(1), args=[run])]
        for step, method in [(2, "fork"), (3, "spawn")]:
            workers.append(multiprocessing.get_context(method).Process(target=send(step), args=[run]))
        for worker in workers:
            worker.start()
            worker.join()
        print(run.id)
        """,
        shared_sidecar.address,
    )
    assert done.stderr == ""
    assert sorted(steps_stored(shared_sidecar, done.stdout.strip())) == [0, 1, 2, 3]


def test_the_client_imports_only_grpc_and_protobuf():
    script = """
        import sys
        before = set(sys.modules)
        import holdlight
        print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
    """
    heavy = {"numpy", "torch", "holdlight_sidecar", "pyarrow", "duckdb", "structlog", "pydantic"}
    assert not heavy & set(python(script).stdout.split())


def test_the_client_works_on_the_oldest_grpcio_and_protobuf(shared_sidecar, monkeypatch):
    root = Path(__file__).parents[2]
    if not (oldest := root / ".venv-protoc/bin/python").exists():
        pytest.skip("`make stubs` installs those releases")
    monkeypatch.setenv("PYTHONPATH", str(root / "client"))
    script = """
        import sys, google.protobuf, grpc, holdlight
        with holdlight.connect(sys.argv[1], run="oldest") as run:
            run.rollouts(0, prompts=["p"], completions=["c"], rewards=[None], parts={"part": [1]})
            run.scores(0, case_ids=[1, 2], scores=[0, 1])
            print(google.protobuf.__version__[:4], grpc.__version__[:4], run.wait(0, 30).score)
    """
    assert python(script, shared_sidecar.address, interpreter=oldest).stdout == "4.25 1.62 0.5\n"


@pytest.mark.slow
def test_data_loaders_asyncio_and_ctrl_c_make_no_noise_and_lose_nothing(shared_sidecar):
    done = python(
        """
        import asyncio, signal, sys
        from torch.utils.data import DataLoader
        import holdlight

        run = holdlight.connect(sys.argv[1], run="interrupted")
        print(run.id)

        async def train():
            for step in range(6):
                assert list(DataLoader(range(2), num_workers=2, collate_fn=sum)) == [0, 1]
                run.rollouts(step, prompts=["p"], completions=["c"])
            signal.raise_signal(signal.SIGINT)
            await asyncio.sleep(60)
        try:
            asyncio.run(train())
        except KeyboardInterrupt:
            pass
        """,
        shared_sidecar.address,
    )
    assert done.stderr == ""
    assert steps_stored(shared_sidecar, done.stdout.strip()) == list(range(6))
