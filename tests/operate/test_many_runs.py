"""`holdlight status` and `holdlight runs` on a log with several runs."""

import json
import os
import signal

import pytest

import holdlight
from arrived import save
from holdlight.v1.events_pb2 import Event
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.recording import record
from sidecar_process import eventually
from synthetic_runs import HACKS, RISES, play, read
from views.scripted_log import Script, answers


def test_live_and_held_runs_come_first_and_an_ended_run_takes_one_whole_line(tmp_path, holdlight_says):
    long_name = "qwen3-8b-dapo-lr1e-6-clip-higher-overlong-shaping-seed-29"
    with Script(tmp_path) as log:
        for name in [*(f"old-{number}" for number in range(25)), long_name, "held", "died", "going"]:
            log.start(name, sweep="old" if name.startswith("old") else "")
            log.read(name, 0, answers(20))
            log.read(name, 4, answers(5 if name == "held" else 30), "hold" if name == "held" else "clear")
            if name != "going":
                log.add(name, run_ended={"failure": "SIGTERM" if name == "died" else ""})

    def listed(*words):
        table = holdlight_says("status", "--data", tmp_path, *words).split("\n\n")[0].splitlines()[2:]
        return [line.split() for line in table]

    rows = listed()
    assert [row[:3] for row in rows[:4]] == [
        ["going", "live", "clear"],
        ["held", "finished", "hold"],
        ["died", "cut", "short"],
        [long_name, "finished", "clear"],
    ]
    assert rows[2][-1] == "SIGTERM"
    assert (len(rows), " ".join(rows[-1])) == (23, "Not shown: 7 earlier. --all lists them.")
    assert len(listed("--all")) == 29
    assert [row[0] for row in listed("--live")] == ["going"]
    assert [row[0] for row in listed("--state", "hold")] == ["held"]
    assert [row[0] for row in listed("old-2?", "--sweep", "old")] == [f"old-2{n}" for n in (4, 3, 2, 1, 0)]
    assert "so this is not its result" in holdlight_says("status", "died", "--data", tmp_path)
    assert "no run is called" in holdlight_says("status", "other", "--data", tmp_path, code=2)


@pytest.mark.slow
@pytest.mark.parametrize("served", [True, False], ids=["live", "stopped"])
def test_ending_hiding_and_freeing(sidecar, tmp_path, holdlight_says, served):
    running = sidecar()
    play(running, "done", RISES[:2])
    dead = holdlight.connect(running.address, run="dead")
    for step, level in enumerate(HACKS):
        save(tmp_path / str(step), step)
        dead.checkpoint(step, tmp_path / str(step))
        verdict = read(dead, step, level)
    save(tmp_path / "next", 9)
    dead.checkpoint(9, tmp_path / "next")
    assert dead.flush()
    if not served:
        running.stop(signal.SIGKILL)

    def says(*words, code=0):
        return holdlight_says(*words, "--data", running.data, code=code)

    def kept():
        return {each["step"]: each for each in json.loads(says("runs", "disk", "--json"))["checkpoints"]}

    def shown():
        return {each["run"]: each for each in json.loads(says("status", "--json"))["runs"]}

    before = kept()
    assert "which is waiting for its scores" in says("runs", "free", "dead")
    assert {step: each["needed_as"] for step, each in kept().items()} == {
        verdict.last_good_step: "the last good checkpoint",
        9: "waiting for its scores",
    }
    eventually(lambda: {step for step, each in before.items() if os.path.exists(each["path"])} == set(kept()))
    good = next(each for each in running.status(dead.id).kept if each.step == verdict.last_good_step)
    for folder, refusal in [(good.folder, "is the last good checkpoint"), ("other", "no longer keeps")]:
        released = Event(run_id=dead.id, checkpoint_released={"checkpoint_id": good.id, "folder": folder})
        with pytest.raises(InputError, match=refusal):
            record(running.data, None, released)

    if served:
        assert "--force" in says("runs", "end", "dead", code=2)
    says("runs", "end", "dead", "--force")
    assert shown()["dead"]["failure"].startswith("it was ended by ")
    assert "already ended" in says("runs", "end", "done", code=2)
    assert "which was the last good checkpoint" in says("runs", "free", "dead", "--force")
    eventually(lambda: not any(os.path.exists(each["path"]) for each in before.values()))
    assert "Stop. No good checkpoint is kept." in says("status", "dead")

    says("runs", "hide", "dead", "done")
    assert (shown(), "2 hidden" in says("status")) == ({}, True)
    says("runs", "show", "done")
    assert list(shown()) == ["done"]
    if served:
        assert 'run="dead"' not in running.metrics()
        read(dead, 9, 0.1)
        assert list(shown()) == ["done", "dead"]
    dead.close(timeout=0)
