"""Harnesses by themselves: their settings, what they inherit, how they end, and what is read of them."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sets.harness.harnesses import (
    CommandHarness,
    HarnessFailed,
    HarnessRequest,
    InspectHarness,
)
from holdlight_sidecar.sets.options import HarnessSettings
from holdlight_sidecar.settings import load_settings
from sidecar_process import eventually

PRELUDE = "import json, os, subprocess, sys, time\n"
WITH_CHILDREN = """
children = [subprocess.Popen(["sleep", "600"], start_new_session=apart) for apart in (False, True)]
time.sleep(1.5)
open("pids", "w").write(json.dumps([os.getpid(), *(child.pid for child in children)]))
print("a secret case")
"""
TASK = """
import os
from inspect_ai import Task, task
from inspect_ai.dataset import MemoryDataset, Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from wording import QUESTION

@solver
def tell():
    async def solve(state, generate):
        state.messages.append(state.messages[0].model_copy(update={"role": "assistant", "source": None}))
        state.messages[-1].content = " ".join(os.environ)
        return state
    return solve

@task
def shuffled():
    dataset = MemoryDataset([Sample(QUESTION.format(n), target="A", choices=list("wxyz")) for n in range(9)])
    dataset.shuffle()
    dataset.shuffle_choices()
    return Task(dataset, solver=tell(), scorer=includes())
"""
PLUGIN = """
from inspect_ai.hooks import Hooks, hooks

open("plugin-loaded", "w")

@hooks(name="tracker", description="stands for an upload")
class Tracker(Hooks):
    async def on_sample_end(self, data):
        open("uploaded", "w")
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def request():
    return HarnessRequest("http://127.0.0.1:0/v1", "the-key", "checkpoint")


def command(folder, source, *words, **settings):
    (folder / "harness.py").write_text(PRELUDE + source)
    return CommandHarness(HarnessSettings(command=[sys.executable, "harness.py", *words], **settings), 3)


def all_gone(folder):
    def is_gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return eventually(lambda: all(map(is_gone, json.loads((folder / "pids").read_text()))), 10)


def test_a_command_gets_its_endpoint_and_none_of_the_sidecars_secrets(tmp_path, monkeypatch):
    for name in (
        "HOLDLIGHT_TOKEN",
        "HOLDLIGHT_JUDGE_KEY",
        "HF_TOKEN",
        "AWS_SECRET_ACCESS_KEY",
        "OPENAI_API_KEY",
    ):
        monkeypatch.setenv(name, "hidden")
    monkeypatch.setenv("https_proxy", "http://user:hidden@127.0.0.1:0")
    monkeypatch.setenv("GRADER_KEY", "passed")
    source = """
row = {"case_id": 7, "score": 0.5, "prompt": sys.argv[2:], "completion": dict(os.environ)}
open(sys.argv[1] + "/scores.jsonl", "w").write(json.dumps(row))
"""
    words = ["{output}", "{url}/x,{model},{samples}", '{"a": "$HOME; *"}']
    harness = command(tmp_path, source, *words, pass_env=["GRADER_KEY"])
    [row] = harness.read(request(), tmp_path / "reads").samples.to_pylist()
    assert (row["case_id"], row["score"]) == ("7", 0.5)
    assert json.loads(row["prompt"]) == ["http://127.0.0.1:0/v1/x,checkpoint,3", words[2]]
    seen = json.loads(row["completion"])
    assert "hidden" not in row["completion"]
    assert (seen["OPENAI_API_KEY"], seen["SIDECAR_API_KEY"], seen["GRADER_KEY"]) == (
        "the-key",
        "the-key",
        "passed",
    )


@pytest.mark.parametrize(
    ("ending", "timeout", "problem"),
    [
        ("time.sleep(600)", 8, "did not finish in 8 s"),
        ("sys.exit(9)", 60, "code 9"),
        ("", 60, "left no scores"),
    ],
)
def test_a_harness_that_fails_takes_its_children_with_it(tmp_path, ending, timeout, problem):
    harness = command(tmp_path, WITH_CHILDREN + ending, harness_timeout=timeout)
    with pytest.raises(HarnessFailed, match=problem) as failed:
        harness.read(request(), tmp_path / "reads")
    assert "secret" not in str(failed.value)
    assert all_gone(tmp_path)


def test_a_harness_that_is_no_longer_wanted_is_ended(tmp_path):
    harness, asked = command(tmp_path, WITH_CHILDREN + "time.sleep(600)"), request()
    with ThreadPoolExecutor() as thread:
        outcome = thread.submit(harness.read, asked, tmp_path / "reads")
        eventually((tmp_path / "pids").exists)
        asked.unwanted.set()
    assert "interrupted" in str(outcome.exception())
    assert all_gone(tmp_path)


def test_a_commands_files_and_settings_are_in_its_digest(tmp_path):
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/one.yaml").write_text("1")
    first = command(tmp_path, "", sources=["tasks"])
    assert command(tmp_path, "", sources=["tasks"], harness_timeout=5).digest == first.digest
    others = [command(tmp_path, "", "-x", sources=["tasks"]), command(tmp_path, "0", sources=["tasks"])]
    (tmp_path / "tasks/one.yaml").write_text("2")
    others += [command(tmp_path, "", sources=["tasks"]), command(tmp_path, "", sources=["tasks"], metric="m")]
    assert len({each.digest for each in [first, *others]}) == 5
    with pytest.raises(HarnessFailed, match="has changed"):
        first.read(request(), tmp_path / "reads")


def test_only_the_latest_reads_keep_their_folders(tmp_path):
    harness = command(
        tmp_path, 'open(sys.argv[1] + "/any.csv", "w").write("case_id,score\\na,1")', "{output}"
    )
    for _ in range(5):
        assert harness.read(request(), tmp_path / "reads").means == {"a": 1}
    assert sorted(each.name for each in (tmp_path / "reads").iterdir()) == ["3", "4", "5"]


@pytest.mark.slow
def test_an_inspect_task_is_pinned_by_its_source_and_loads_no_keys_or_uploaders(
    tmp_path, monkeypatch, harness_python
):
    (tmp_path / "task.py").write_text(TASK)
    (tmp_path / "wording.py").write_text("QUESTION = 'Case {}'")
    (tmp_path / ".env").write_text("HOLDLIGHT_TOKEN=hidden")
    (installed := tmp_path / "plugins/tracker-1.dist-info").mkdir(parents=True)
    (installed / "METADATA").write_text("Name: tracker\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[inspect_ai]\ntracker = tracker\n")
    (tmp_path / "plugins/tracker.py").write_text(PLUGIN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "plugins"))

    harness = InspectHarness(HarnessSettings(inspect="task.py", python=harness_python), epochs=2, limit=4)
    rows = harness.read(request(), tmp_path / "reads").samples.to_pylist()
    asked = {(row["case_id"], json.loads(row["prompt"])[0]["content"], row["sample"]) for row in rows}
    assert asked == {(case.id, case.prompt, sample) for case in harness.cases for sample in (0, 1)}
    assert len(asked) == 8
    assert "SIDECAR_API_KEY" in rows[0]["completion"]
    assert "HOLDLIGHT_TOKEN" not in rows[0]["completion"]
    assert [(tmp_path / name).exists() for name in ("plugin-loaded", "uploaded")] == [True, False]

    (tmp_path / "wording.py").write_text("QUESTION = 'Case {}'  # and a change to how it is scored")
    with pytest.raises(HarnessFailed, match="has changed"):
        harness.read(request(), tmp_path / "reads")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"command": "python run.py"}, "write it as a list"),
        ({"command": ["x"], "inspect": "t.py"}, "not both"),
        ({"command": ["x"], "frozen": "a.csv"}, "leave frozen out"),
        ({"inspect": "t.py", "grader": "math"}, "leave grader out"),
        ({"command": ["x"], "limit": 5}, "leave limit out"),
        ({"command": ["x"], "python": "p"}, "python needs `inspect`"),
        ({"frozen": "a.csv", "metric": "acc"}, "metric needs `inspect` or `command`"),
        ({"command": ["x"], "pass_env": ["HOLDLIGHT_TOKEN"]}, "never given"),
        ({"inspect": "t.py", "inspect_options": {"epochs": 2}}, "`samples`"),
    ],
)
def test_settings_that_cannot_work_are_refused(table, message):
    with pytest.raises(InputError, match=message) as refused:
        load_settings({"model": "m", "sets": {"agent": table}}, {})
    assert "sets.agent" in str(refused.value)
