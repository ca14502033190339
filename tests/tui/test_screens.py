"""The screens of a finished log. UPDATE_SNAPSHOTS=1 rewrites the files under snapshots/."""

import asyncio
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import pytest

from holdlight_sidecar.log.folder import DataFolder
from holdlight_sidecar.log.writer import LogWriter
from holdlight_sidecar.source import FileSource
from holdlight_sidecar.views.read_model import timeline
from tui.driving import driven, watching
from views.scripted_log import HOSTILE, Script, answers, write_sweep

DATA = Path("data")
SNAPSHOTS = Path(__file__).parent / "snapshots"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return write_sweep(tmp_path_factory.mktemp("sweep")).folder.path


@pytest.fixture(autouse=True)
def same_everywhere(sweep, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")
        patch.chdir(tmp_path)
        time.tzset()
        shutil.copytree(sweep, DATA)
        yield
    time.tzset()


async def matches(user, name):
    file = SNAPSHOTS / f"{name}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        await asyncio.sleep(2)
        file.write_text(user.screen, "utf-8")
    with suppress(AssertionError):
        await user.until(lambda: user.screen == file.read_text("utf-8"), timeout=15)
    assert user.screen == file.read_text("utf-8")


@pytest.mark.slow
@driven
async def test_every_page_at_80_by_24():
    async with watching(DATA) as user:
        await matches(user, "runs")
        for keys, name in [
            ("enter", "run"),
            ("d", "details"),
            ("3", "cases"),
            ("4", "rollouts"),
            ("5", "events"),
            ("6", "sweeps"),
            ("question_mark", "help"),
        ]:
            await user.press(keys)
            await matches(user, name)


@driven
async def test_a_rolled_back_run_at_200_by_60():
    async with watching(DATA, (200, 60), run="grpo-2") as user:
        await matches(user, "run-wide")


@pytest.mark.slow
@driven
async def test_stepping_back_shows_every_page_as_it_was():
    async with watching(DATA, run="grpo-2") as user:
        await user.sees("CLEAR", "step 20 · attempt 2", "↺")
        await user.press("left", "left")
        await user.sees("HOLD", "step 24", "verdict 7 of 9", "frozen score 0.075", without=["↺"])
        await user.press("left_square_bracket")
        await user.sees("HOLD", "step 20", "verdict 6 of 9")
        await user.press("3")
        await user.sees("step 20 · flipped: 21")
        await user.press("t", "x", "enter")
        await user.sees("x is not a step")
        await user.press("9", "enter")
        await user.sees("step 8 · flipped: 4", "4 better")
        await user.press("4")
        await user.sees("the latest 18 training rollouts")
        await user.press("escape", "home")
        await user.sees("starting model", "The baseline scores 0.375")
        await user.press("end")
        await user.sees("step 20 · attempt 2", without=["As of"])


@pytest.mark.slow
@driven
async def test_search_and_filter():
    async with watching(DATA) as user:
        await user.sees("grpo-3")
        await user.press("slash", *"hold", "enter")
        await user.sees("grpo-1", without=["grpo-3"])
        await user.press("3", "slash", *"+ 5?", "enter")
        await user.sees("flipped: 2 ", "leaked into training", "The sum of 19 and 5 is 24.")
        await user.press("escape")
        await user.sees("flipped: 27")
        await user.press("f", "f")
        await user.sees("better: 0", "No case matches")
        await user.press("f", "f", "G")
        await user.sees("all: 40", "─ sum-39")


@pytest.mark.slow
@driven
async def test_acknowledging_on_a_finished_log_and_a_refusal_keeps_the_note():
    async with watching(DATA, run="grpo-1") as user:
        await user.sees("HOLD")
        await user.press("a", "escape")
        await user.sees("HOLD", without=["Acknowledge"])
        await user.press("a")
        await user.sees("Acknowledge the hold on grpo-1")
        user.app.focused.value = "x" * 5000
        await user.press("enter")
        await user.sees("Not acknowledged", "xxxx")
        user.app.focused.value = "[b]fine"
        await user.press("enter")
        await user.sees("UNRESOLVED", "The hold was acknowledged", "◆", without=["a ack"])
        await user.press("d", "G")
        await user.sees(": [b]fine")
    assert [each.note for each in timeline(FileSource(DataFolder(DATA)), "grpo-1").acknowledgements] == [
        "[b]fine"
    ]


@pytest.mark.slow
@driven
async def test_hostile_text_stays_text_on_every_page_and_at_any_size(tmp_path):
    with Script(tmp_path / "hostile") as log:
        log.start("run", name=HOSTILE, sweep=HOSTILE)
        log.rollouts("run", 0, 1e90, HOSTILE + "字\t\n" * 20_000)
        for step, right in enumerate((30, 0)):
            rows = [
                row | {"case_id": HOSTILE + row["case_id"], "slice": HOSTILE}
                for row in answers(right, HOSTILE)
            ]
            log.read("run", step, rows, "hold")
        log.start("bare")
    async with watching(log.folder.path, (140, 50), run="run") as user:
        await user.sees("HOLD", "30 worse")
        for key in "1234567a":
            await user.press(key)
            await user.sees("[bold red]x[/]", without=["Loading"])
            assert not set(user.screen) & set("\x1b\x07\r\t\u202e")
        await user.press("escape")
        await user.pilot.resize_terminal(12, 7)
        await user.press(*"12345672", "n", *"3457")
        await user.pilot.resize_terminal(80, 24)
        await user.press("2")
        await user.sees("No read yet.")


@driven
async def test_warnings_show_and_hidden_runs_do_not_and_a_reply_has_its_reasoning_and_answer(tmp_path):
    with Script(tmp_path / "warned") as log:
        log.start("hidden-run")
        log.add("hidden-run", run_hidden={"hidden": True})
        log.start("run")
        for step, (right, found) in enumerate([(30, "42"), (0, "")]):
            said = {"reasoning": f"Thoughts at {step}", "found_answer": found}
            log.read("run", step, [row | said for row in answers(right)])
        warning = {"kind": "no_signal", "text": "Most groups teach nothing."}
        log.add("run", 1, warning_changed={"warning": warning, "active": True})
    async with watching(log.folder.path) as user:
        await user.sees("! no signal", without=["hidden-run"])
        await user.press("enter")
        await user.sees("! Most groups teach nothing.")
        await user.press("3")
        await user.sees("answer found: 42", "answer found: none", "Thoughts at 0", "Thoughts at 1")


@driven
async def test_the_log_is_free_for_a_writer_while_it_is_watched():
    async with watching(DATA, run="grpo-1") as user:
        await user.sees("frozen score 0.075")
        folder = DataFolder(DATA)
        with folder.claim(), LogWriter(folder.database):
            await user.sees("the sidecar is starting", "frozen score 0.075")
        await user.sees("finished log")


@driven
async def test_a_file_that_is_no_log_is_reported():
    (DATA / "log.duckdb").write_text("not a database")
    async with watching(DATA, (200, 24)) as user:
        await user.sees("log.duckdb: it is damaged")
