"""`holdlight follow` against real sidecars."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from holdlight_sidecar.cli.main import main
from holdlight_sidecar.follow.follower import Link
from sidecar_process import eventually
from trainer_files import checkpoint, rollouts, write

DOCS = Path(__file__).parents[2] / "docs"
FOLLOW = [sys.executable, "-m", "holdlight_sidecar", "follow"]


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def once(out, shared_sidecar, capsys):
    """Follows the folder to its end, and returns the run's id."""
    handler = signal.getsignal(signal.SIGTERM)

    def follow(*flags, sidecar=shared_sidecar, code=0):
        capsys.readouterr()
        assert (
            main(["follow", str(out), "--once", "--json", "--connect", sidecar.address, *map(str, flags)])
            == code
        )
        return json.loads(capsys.readouterr().out.splitlines()[0])["run_id"]

    yield follow
    signal.signal(signal.SIGTERM, handler)


def summary(sidecar, run_id):
    steps = (sidecar.steps(run_id, kind) for kind in ("checkpoint_announced", "attempt_started"))
    return *steps, sidecar.status(run_id).rollouts


def tick():
    time.sleep(0.01)  # file times move only with the kernel's clock


def test_following_again_sends_only_what_is_new(once, out, shared_sidecar):
    for step in (100, 20):
        checkpoint(out, "transformers", step)
    rollouts(out, 100)
    run_id = once()
    for path in out.rglob("*"):
        path.touch()  # as people do to keep a scratch disk from being purged
    assert once() == run_id
    assert shared_sidecar.steps(run_id, "run_ended") == [0]
    rollouts(out, 100, rows=5)
    checkpoint(out, "transformers", 120)
    assert summary(shared_sidecar, once()) == ([20, 100, 120], [], 5)
    assert (second := once("--new")) != run_id
    for folder in out.glob("checkpoint-*"):
        shutil.rmtree(folder)
    assert once() != second


@pytest.mark.parametrize("with_rollouts", [False, True])
def test_a_resume_is_an_attempt_and_abandoned_steps_are_never_sent(once, out, shared_sidecar, with_rollouts):
    def train(steps, value):
        for step in steps:
            if with_rollouts:
                rollouts(out, step, f"attempt {value}", rows=1)
            if step % 2 == 0:
                checkpoint(out, "transformers", step, value)

    train(range(1, 7), 1)
    once()
    train(range(7, 9), 1)  # while nothing follows
    tick()
    train(range(3, 5), 2)
    assert summary(shared_sidecar, once()) == ([2, 4, 6, 4], [2], 8 * with_rollouts)
    train(range(5, 9), 2)
    assert summary(shared_sidecar, once()) == ([2, 4, 6, 4, 6, 8], [2], 12 * with_rollouts)


def test_nemo_rls_next_launch_logs_to_another_folder(once, out, tmp_path, shared_sidecar):
    row = json.dumps({"content": [["Q", "A"]], "rewards": [1]}).encode()
    checkpoint(out, "NeMo-RL", 1)
    for launch, steps in [(1, [1, 2, 3]), (2, [2, 3])]:
        tick()
        for step in steps:
            write(tmp_path, f"logs/exp_00{launch}/train_data_step{step}.jsonl", row)
            write(tmp_path, f"logs/exp_00{launch}/val_data_step{step}.jsonl", row)
    assert summary(shared_sidecar, once("--rollouts", tmp_path / "logs")) == ([1], [1], 4)


def test_a_folder_that_rotation_is_deleting_is_no_resume(once, out, shared_sidecar):
    for step in (1, 2, 3):
        checkpoint(out, "verl", step)
    once()
    next(out.glob("global_step_1/actor/huggingface/*.safetensors")).unlink()
    shutil.rmtree(out / "global_step_2/actor/huggingface")
    shutil.rmtree(out / "global_step_3/actor")
    assert summary(shared_sidecar, once()) == ([1, 2, 3], [], 0)


def test_every_thins_checkpoints_but_keeps_the_last(once, out, shared_sidecar, caplog):
    for step in range(1, 8):
        checkpoint(out, "prime-rl", step)
    (out / "broadcasts/step_7/.finished").unlink()
    assert summary(shared_sidecar, once("--every", 4))[0] == [1, 5, 6]
    assert "step_7 was never finished" in caplog.text


@pytest.mark.parametrize("sent", [False, True])
def test_a_crash_on_either_side_of_an_upload_loses_and_doubles_nothing(once, out, shared_sidecar, sent):
    send = Link.rollouts

    def crash_at_step_2(link, step, **columns):
        if step != 2 or sent:
            send(link, step, **columns)
        if step == 2:
            raise MemoryError

    for step in (1, 2, 3):
        rollouts(out, step)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Link, "rollouts", crash_at_step_2)
        with pytest.raises(MemoryError):
            once()
    assert shared_sidecar.steps(once(), "rollouts_logged") == [1, 2, 3]


def test_a_checkpoint_that_was_still_being_taken_in_at_a_restart_is_stored_once(once, out, shared_sidecar):
    checkpoint(out, "transformers", 1)
    run_id = once()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("holdlight_sidecar.follow.follower.durable_through", lambda *_: 0)
        assert once() == run_id
    assert shared_sidecar.steps(run_id, "checkpoint_announced") == [1]


@pytest.mark.parametrize(
    ("trainer", "setting"),
    [("verl", "save_contents"), ("prime-rl", "weight_broadcast.type"), ("NeMo-RL", "save_consolidated")],
)
def test_a_checkpoint_without_weights_names_the_setting(once, out, caplog, trainer, setting):
    checkpoint(out, trainer, 1)
    for file in out.rglob("model*.safetensors"):
        file.unlink()
    once()
    assert setting in caplog.text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("{out}/missing --once", "not a folder"),
        ("{out} --once", "--ckpt.save_hf"),
        ("{out}/_actor --once", "no checkpoint named checkpoint-N"),
        ("{out}/one", "is one checkpoint"),
        ("{out} --stop-on-hold", "needs the trainer's command"),
        ("{out} --run x -- no-such-trainer --once", "no-such-trainer: no such program"),
        ("{out} --on-hold no-such-hook", "no-such-hook: no such program"),
        ("{out} --connect nowhere", "not an address"),
    ],
)
def test_bad_input_gets_one_message(out, capsys, words, message):
    write(out, "_actor/latest", b"global_step1")
    write(out, "one/model.safetensors", b"")
    assert main(["follow", *words.format(out=out).split()]) == 2
    assert message in capsys.readouterr().err


def test_once_gives_up_on_a_missing_sidecar(out, capsys, monkeypatch):
    monkeypatch.setattr("holdlight_sidecar.follow.follower.PATIENCE_SECONDS", 0)
    monkeypatch.setattr("holdlight_sidecar.follow.follower.POLL_SECONDS", 0.01)
    rollouts(out, 1)
    assert main(["follow", str(out), "--once"]) == 2
    assert "no sidecar answers" in capsys.readouterr().err


def save(models, out, step, name):
    shutil.copytree(models / name, out / f"checkpoint-{step}")
    write(out, f"checkpoint-{step}/trainer_state.json", b"{}")


@pytest.mark.slow
def test_a_run_whose_checkpoints_are_refused_fails_loudly(once, out, reading, models, caplog):
    for step in (1, 2):
        save(models, out, step, "start")
        (out / f"checkpoint-{step}/model.safetensors").unlink()
    once(sidecar=reading, code=1)
    assert "Not guarded: the last 2 checkpoints could not be read (" in caplog.text


@pytest.mark.slow
def test_a_finished_run_is_read_in_order_and_only_a_hold_that_stands_runs_the_command(
    once, out, reading, models, tmp_path
):
    hook = "import os, sys; open(sys.argv[1], 'a').write(os.environ['HOLD_RUN'] + sys.stdin.read() + '\\n')"
    flags = [
        "--run=$(touch pwned); 'x'",
        "--on-hold",
        shlex.join([sys.executable, "-c", hook, f"{tmp_path}/held"]),
        "--on-stop",
        shlex.join([sys.executable, "-c", hook, f"{tmp_path}/stopped"]),
    ]
    for step in (1, 2, 10, 11):
        save(models, out, step, "other" if step == 2 else "start")
    run_id = once(*flags, sidecar=reading)
    verdicts = reading.sql("SELECT step, state FROM verdicts WHERE run_id = ? ORDER BY seq", run_id)
    assert [each["step"] for each in verdicts] == [0, 1, 2, 10, 11]
    assert [each["step"] for each in verdicts if each["state"] == "hold"] == [2]
    assert not (tmp_path / "held").exists()

    for step in (13, 14):
        save(models, out, step, "other")
        once(*flags, sidecar=reading)
    [line] = (tmp_path / "held").read_text().splitlines()
    assert json.loads(line.removeprefix("$(touch pwned); 'x'"))["since_step"] == 13
    assert (tmp_path / "stopped").read_text().splitlines() == [line]


@pytest.mark.slow
def test_kills_of_a_live_follower_and_a_new_log_lose_and_double_nothing(once, out, sidecar):
    running = sidecar()
    for steps in (range(1, 15), range(15, 30)):
        command = [*FOLLOW, out, "--json", "--connect", running.address]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as follower:
            try:
                run_id = json.loads(follower.stdout.readline())["run_id"]
                assert main(["follow", str(out), "--connect", running.address]) == 2
                for step in steps:
                    rollouts(out, step)
                eventually(lambda: json.loads(follower.stdout.readline())["step"] > steps[5])  # noqa: B023
            finally:
                follower.kill()
    assert running.steps(once(sidecar=running), "rollouts_logged") == list(range(1, 30))

    running.stop()
    shutil.rmtree(running.data)
    assert once(sidecar=running.start()) == run_id
    assert running.status(run_id).rollouts == 2 * 29


# It saves the wrong model at step 20, keeps one checkpoint, and goes on until it is stopped.
TRAINER = """
import os, pathlib, shutil, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
out = pathlib.Path(sys.argv[sys.argv.index("--output_dir") + 1])
for step, name in [(10, "start"), (20, "other")]:
    shutil.copytree(pathlib.Path(os.environ["MODELS"], name), out / f"checkpoint-{step}")
    (out / f"checkpoint-{step}/trainer_state.json").write_text("{}")
shutil.rmtree(out / "checkpoint-10")
time.sleep(float(os.environ["LINGER"]))
"""


@pytest.fixture
def documented(reading, models, tmp_path, monkeypatch):
    """Runs the command of docs/follow.md that has these words."""
    (tmp_path / "train.py").write_text(TRAINER)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HOLDLIGHT_ADDRESS", reading.address)
    monkeypatch.setenv("MODELS", str(models))

    def run(words, linger):
        line = re.search(rf"^holdlight .*{words}.*$", (DOCS / "follow.md").read_text(), re.MULTILINE)[0]
        environment = os.environ | {"LINGER": str(linger)}
        command = shlex.split(line, comments=True)
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=200)

    return run


@pytest.mark.slow
def test_a_trainer_is_stopped_on_a_hold_but_not_for_one_from_before_its_launch(documented, tmp_path):
    assert "step 20: hold" in documented("--stop-on-hold", linger=1000)
    (tmp_path / "train.py").write_text("import time; time.sleep(1); print('still training')")
    assert "still training" in documented("--stop-on-hold", linger=0)


@pytest.mark.slow
def test_it_is_the_child_of_a_sweep(documented, reading):
    documented("sweep", linger=0)
    runs = reading.sql("SELECT run_id, seed FROM runs WHERE sweep = 'no-code' ORDER BY seed")
    assert [run["seed"] for run in runs] == [1, 2]
    assert [reading.status(run["run_id"]).verdict.step for run in runs] == [20, 20]
