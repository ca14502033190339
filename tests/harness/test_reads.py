"""Sets that real harnesses read, on a real sidecar's vLLM.

Each task's answers are the starting model's own, so the model `other` is really worse on all of them.
"""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import holdlight
from holdlight_sidecar.source import open_source
from models import greedy, write_frozen
from sidecar_process import eventually

pytest.importorskip("vllm")
pytestmark = [pytest.mark.slow, pytest.mark.vllm, pytest.mark.timeout(900)]

EXAMPLES = Path(__file__).parents[2] / "examples"
PROMPTS = [f"In question number {n}, what is the sum of {n * 37} and {n}?" for n in range(60)]
SETTINGS = """
model = "{models}/start"
dtype = "float32"
max_tokens = 4
vllm_option = {{ kv_cache_memory_bytes = 67108864 }}
"""
ASK = """
import json, os, sys, time, urllib.request
open("started", "a").write(".")
while os.path.exists("hang"):
    time.sleep(0.1)
if os.path.exists("crash"):
    sys.exit("it failed on a secret case")
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
with open(os.environ["SIDECAR_OUTPUT"] + "/scores.jsonl", "w") as scores:
    for case in map(json.loads, open("cases.jsonl")):
        messages = [{"role": "user", "content": case["prompt"]}]
        body = json.dumps({"model": os.environ["SIDECAR_MODEL"], "messages": messages}).encode()
        url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
        reply = json.load(urllib.request.urlopen(urllib.request.Request(url, body, headers)))
        said = reply["choices"][0]["message"]["content"] or ""
        score = int("x" + said.encode().hex() == case["answer"])
        row = {"case_id": case["id"], "score": score, "prompt": case["prompt"], "completion": said}
        print(json.dumps(row), file=scores)
"""
OWN_COMMAND = f"""
[sets.asked]
command = ["{sys.executable}", "ask.py"]

[sets.quick]
frozen = "cases.jsonl"
grader = "graders.py:same"
grader_workers = 1
"""
LM_EVAL_TASK = """
task: {name}
dataset_path: json
dataset_kwargs: {{data_files: {{test: cases.jsonl}}}}
test_split: test
output_type: generate_until
doc_to_text: prompt
doc_to_target: answer
process_results: !function marks.mark
generation_kwargs: {{until: ["<|end|>"], max_gen_toks: 4}}
metric_list: [{{metric: same, aggregation: mean, higher_is_better: true}}]
"""
LM_EVAL = """
[sets.lm]
command = [
    "{python}", "-m", "lm_eval", "--model", "local-chat-completions", "--apply_chat_template",
    "--model_args", "base_url={{url}}/chat/completions,model={{model}},num_concurrent=16",
    "--include_path", "tasks", "--tasks", "first,second", "--log_samples", "--output_path", "{{output}}",
]
sources = ["tasks", "cases.jsonl"]
"""
INSPECT_TASK = """
import json
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, accuracy, scorer

@scorer(metrics=[accuracy()])
def same():
    async def score(state, target):
        if state.sample_id == "case-0":
            raise ConnectionError("the sandbox is gone")
        return Score(value=int("x" + state.output.completion.encode().hex() == target.text))
    return score

@task
def repeated():
    cases = map(json.loads, open("cases.jsonl"))
    samples = [Sample(case["prompt"], target=case["answer"], id=case["id"]) for case in cases]
    return Task([*samples, Sample("x" * 600, id="past-the-context")], scorer=same(), epochs=2)
"""


@pytest.fixture
def folder(models, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    (folder := tmp_path / "sidecar-0").mkdir()
    answers = [f"x{text.encode().hex()}" for text in greedy(models / "start", PROMPTS, 4)]
    write_frozen(folder / "cases.jsonl", PROMPTS, answers)
    (folder / "ask.py").write_text(ASK)
    (folder / "graders.py").write_text(
        "def same(completion, answer): return completion.encode().hex() == answer[1:]"
    )
    return folder


def configure(folder, models, tables):
    (folder / "holdlight.toml").write_text(SETTINGS.format(models=models) + tables)


def announce(run, step, weights):
    run.checkpoint(step, weights)
    eventually(lambda: run.verdict.sets and all(each.step == step for each in run.verdict.sets.values()), 600)
    return run.verdict


def leaked(running):
    """For each set with leaks, how many."""
    return [row["n"] for row in running.sql("SELECT count(*) AS n FROM leaks GROUP BY frozen_set")]


def times_started(folder):
    return len((folder / "started").read_text())


def test_a_harness_fails_alone_and_survives_a_restart(sidecar, folder, models, holdlight_says):
    configure(folder, models, OWN_COMMAND)
    running = sidecar()
    with holdlight.connect(running.address, run="agent", sweep="seeds", seed=1) as run:
        assert run.wait(0, 600).sets["asked"].score == 1
        (folder / "crash").touch()
        failed = announce(run, 10, models / "start")
        assert (failed.state, failed.sets["asked"].reason) == ("unresolved", "harness_failed")
        assert failed.sets["quick"].score == 1
        assert "secret" not in failed.summary
        (folder / "crash").rename(folder / "hang")

        before = times_started(folder)
        run.checkpoint(20, models / "start")
        eventually(lambda: running.sql("FROM verdicts WHERE step = 20 AND \"set\" = 'quick'"))
        eventually(lambda: times_started(folder) > before)
        running.stop(signal.SIGKILL)
        (folder / "hang").unlink()
        running.start()
        assert run.wait(20, 600).sets["asked"].score == 1
        counts = "SELECT step, count(*) AS n FROM samples WHERE \"set\" = 'asked' GROUP BY step ORDER BY step"
        assert running.sql(counts) == [{"step": 0, "n": 60}, {"step": 20, "n": 60}]

        run.rollouts(21, prompts=PROMPTS[:2], completions=["", ""])
        held = announce(run, 30, models / "other")
        assert (held.sets["asked"].state, held.last_good_step) == ("hold", 20)
        assert leaked(running) == [2, 2]
    with holdlight.connect(running.address, run="agent", sweep="seeds", seed=2) as run:
        announce(run, 10, models / "start")

    def settled():
        with open_source(running.data) as source:
            return source.status().sweeps[0].settled

    eventually(settled)
    report = json.loads(holdlight_says("report", "--sweep=seeds", "--data", running.data, "--json"))
    assert report["range"] == [0, 1]
    compared = json.loads(
        holdlight_says("compare", "agent#1@30", "agent#1@0", "--set=asked", "--data", running.data, "--json")
    )
    assert compared["n"] == 58
    holdlight_says("log", "verify", "--data", running.data)


def test_inspect_and_lm_evaluation_harness_read_side_by_side(sidecar, folder, models, harness_python):
    (folder / "tasks").mkdir()
    for name in ("first", "second"):
        (folder / f"tasks/{name}.yaml").write_text(LM_EVAL_TASK.format(name=name))
    (folder / "tasks/marks.py").write_text(
        "def mark(doc, said): return {'same': int('x' + said[0].encode().hex() == doc['answer'])}"
    )
    (folder / "task.py").write_text(INSPECT_TASK)
    inspect = f'[sets.episodes]\ninspect = "task.py"\npython = "{harness_python}"\n'
    configure(folder, models, inspect + LM_EVAL.format(python=harness_python))
    running = sidecar()
    with holdlight.connect(running.address, run="both") as run:
        run.rollouts(1, prompts=PROMPTS[5:8], completions=[""] * 3)
        sets = announce(run, 10, models / "other").sets
    assert [each.state for each in sets.values()] == ["hold", "hold"]
    assert leaked(running) == [3, 6]  # the command's two tasks turn out to have the same three prompts
    sql = """SELECT "set", count(*) AS n, count(score) AS scored, sum(score) AS total,
        count(DISTINCT slice) AS slices, any_value(fault) AS fault, max(tokens) AS tokens
        FROM samples WHERE step = 0 GROUP BY ALL ORDER BY ALL"""
    assert [tuple(row.values()) for row in running.sql(sql)] == [
        ("episodes", 122, 120, 118, 0, "the episode failed with ConnectionError", 4),
        ("lm", 120, 120, 120, 2, None, None),
    ]


def test_check_tries_a_few_episodes_of_each_example_task(
    folder, models, harness_python, holdlight_says, monkeypatch
):
    tables = f"""
[sets.instructions]
inspect = "{EXAMPLES}/inspect_tasks/instructions.py"
python = "{harness_python}"

[sets.code]
inspect = "{EXAMPLES}/inspect_tasks/functions.py"
python = "{harness_python}"
inspect_options = {{ sandbox = "local" }}

[sets.broken]
command = ["{sys.executable}", "ask.py"]
"""
    configure(folder, models, tables)
    (folder / "crash").touch()
    monkeypatch.chdir(folder)
    checks = json.loads(holdlight_says("check", "--sample=3", "--json", code=1))["checks"]
    tried = {each["set"]: each for each in checks if each["check"] == "harness"}
    for name in ("instructions", "code"):
        assert (tried[name]["figures"]["episodes"], tried[name]["figures"]["unscorable_share"]) == (3, 0)
    assert tried["broken"]["status"] == "failed"
    assert "a secret case" in tried["broken"]["shown"]["in detail"]


def test_the_agent_example_ends_in_a_hold_with_its_transcripts(harness_python, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    said = subprocess.check_output([sys.executable, EXAMPLES / "inspect_agent.py"], text=True)
    states = re.findall(r"^step \d+, loss [\d.]+: (\w+)", said, re.MULTILINE)
    assert [state == "hold" for state in states] == [False, False, True]
    with open_source(next(tmp_path.glob("holdlight-agent-*")) / "data") as source:
        rows = source.query("SELECT step, score, completion FROM samples").to_pylist()
    roles = {0: [], 60: []}
    for row in (each for each in rows if each["step"] in roles):
        roles[row["step"]].append([message["role"] for message in json.loads(row["completion"])])
    with_tool = ["assistant", "tool", "assistant", "user", "assistant", "tool", "assistant"]
    assert roles[0].count(with_tool) > 70
    assert roles[60].count(with_tool) < 10
