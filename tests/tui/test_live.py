"""Against real sidecars, and as a real command on a terminal."""

import asyncio
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

import holdlight
from holdlight.v1.events_pb2 import Event
from holdlight_sidecar.cli.main import main
from holdlight_sidecar.recording import record
from sidecar_process import Sidecar
from tui.driving import driven, watching
from views.scripted_log import Script, answers, write_sweep

CASES = [f"case-{index}" for index in range(200)]


def submit(run, step, right):
    run.rollouts(step, prompts=["a prompt"], completions=[f"said at {step}"], rewards=[step / 10])
    run.scores(step, case_ids=CASES, scores=[float(index < right) for index in range(len(CASES))])
    assert run.flush()


@pytest.mark.slow
@driven
async def test_waiting_following_acknowledging_and_a_restart_on_another_port(tmp_path, request):
    sidecar = Sidecar(tmp_path)
    request.addfinalizer(lambda: sidecar.stop(signal.SIGKILL))
    async with watching(sidecar.data, (120, 30), run="late") as user:
        await user.sees("no sidecar or log yet")
        await asyncio.to_thread(sidecar.start)
        await user.sees("● live", "Waiting for the run late")
        with holdlight.connect(sidecar.address, run="late") as run:
            submit(run, 0, 150)
            await user.sees("The baseline scores 0.750")
            submit(run, 1, 150)
            submit(run, 2, 20)
            await user.sees("HOLD", "frozen score 0.100", "training reward 0.200")
            await user.press("3")
            await user.sees("130 worse")
            await user.press("a", *"seen", "enter", "2")
            await user.sees("The hold was acknowledged")
        assert sidecar.sql(
            "SELECT detail ->> 'note' AS note FROM events WHERE kind = 'hold_acknowledged'"
        ) == [{"note": "seen"}]

        sidecar.stop(signal.SIGKILL)
        await user.sees("finished log", "The hold was acknowledged")
        sidecar.address = "127.0.0.1:0"
        await asyncio.to_thread(sidecar.start)
        await user.sees(f"● live  {sidecar.address}")
        with holdlight.connect(sidecar.address, run="late") as run:
            submit(run, 0, 100)
            await user.sees("late#2", "The baseline scores 0.500")

            await user.press("4")
            submit(run, 1, 100)
            await user.sees("said at 1", "following")
            await user.press("down")
            submit(run, 2, 100)
            await user.until(lambda: user.app.session.run.step == 2)
            await user.sees("paused", without=["said at 2"])
            await user.press("g")
            await user.sees("said at 2")


@pytest.mark.slow
@driven
async def test_a_rollback_past_the_listed_reads_a_relaunch_and_a_death_show_as_they_happen(
    sidecar, monkeypatch
):
    monkeypatch.setattr("holdlight_sidecar.views.overview.RECENT_READS", 2)
    running = sidecar()
    first = holdlight.connect(running.address, run="job")
    for step, right in enumerate([100, 150, 150, 20, 20, 20]):
        submit(first, step, right)
    async with watching(running.data, (140, 30)) as user:
        await user.sees("hold, stop", "0.100")
        with holdlight.connect(running.address, run="job", resume=first.id, resume_step=2) as resumed:
            assert resumed.flush()
            await user.sees("0.750", without=["hold, stop"])
            record(running.data, None, Event(run_id=first.id, run_ended={"failure": "SIGKILL"}))
            await user.sees("✗ cut short", "SIGKILL")
            with holdlight.connect(running.address, run="job") as second:
                submit(second, 3, 160)
                await user.sees("job#2", "0.800", "+0.300")
                await user.press("g", "enter")
                await user.sees("launched again as job#2", "resumed as attempt 2")
    first.close()


@pytest.mark.slow
@driven
async def test_by_address_a_read_under_way_and_a_sidecar_that_hangs_or_dies(tmp_path, request, monkeypatch):
    monkeypatch.setattr("holdlight_sidecar.tui.app.PULSE_SECONDS", 0.3)
    sidecar = Sidecar(tmp_path)
    request.addfinalizer(lambda: sidecar.stop(signal.SIGKILL))
    with Script(sidecar.data) as log:
        log.start("run")
        log.sample("run", 4, answers(20)[:10], planned=40)
    sidecar.start()
    async with watching(tmp_path / "elsewhere", address=sidecar.address, run="run") as user:
        await user.sees("● live", "reading step 4 ━━──────── 10/40")
        sidecar.process.send_signal(signal.SIGSTOP)
        await user.sees("not answering", "Out of touch")
        sidecar.process.send_signal(signal.SIGCONT)
        await user.sees("● live", without=["Out of touch"])
        sidecar.stop(signal.SIGKILL)
        await user.sees(f"no sidecar answers at {sidecar.address}", without=["reading step"])


@pytest.mark.slow
def test_on_a_terminal_it_paints_and_hands_the_terminal_back_when_told_to_stop(tmp_path):
    write_sweep(tmp_path)
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "holdlight_sidecar", "watch", "--data", tmp_path, "--run", "grpo-1"]
    process = subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal)

    def read_until(wanted):
        output = b""
        while wanted not in output:
            assert select.select([screen], [], [], 60)[0], output
            output += os.read(screen, 2**16)

    try:
        read_until(b"reward hacking")
        process.send_signal(signal.SIGINT)
        read_until(b"\x1b[?1049l")
        assert process.wait(30) == 0
    finally:
        process.kill()
        os.close(screen)
        os.close(terminal)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs a terminal"),
        (["--connect", "nowhere"], "HOST:PORT"),
        (["--data", __file__], "not a folder"),
    ],
)
def test_bad_input_is_refused_before_the_screen_opens(flags, message, capsys):
    assert main(["watch", *flags]) == 2
    assert message in capsys.readouterr().err
