"""A sidecar with a real engine reading a trainer's checkpoints.

The frozen answers are what the starting model says, so it scores 1 and a model with other weights scores 0.
"""

import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import holdlight
from models import ENGINES, SMALL_CACHE, edited_copy, greedy, write_frozen
from sidecar_process import Sidecar, eventually

pytestmark = pytest.mark.slow

PROMPTS = [f"Secret question {n}: what is {n * 37} + {n}?" for n in range(80)]
MAX_TOKENS = 6
GRADER = """
import pathlib, time

def same(completion, answer):
    while pathlib.Path(__file__).with_name("pause").exists():
        time.sleep(0.01)
    return float(completion.encode().hex() == answer[1:])
"""


@pytest.fixture(scope="module")
def task(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    answers = [f"x{text.encode().hex()}" for text in greedy(models / "start", PROMPTS, MAX_TOKENS)]
    write_frozen(folder / "frozen.jsonl", PROMPTS, answers)
    (folder / "grader.py").write_text(GRADER)
    return folder


def flags(engine, models, task):
    chosen = {
        "model": models / "start",
        "frozen": task / "frozen.jsonl",
        "engine": engine,
        "dtype": "float32",
    }
    chosen |= {"grader": f"{task}/grader.py:same", "grader-timeout": 200, "max-tokens": MAX_TOKENS}
    options = [f"--vllm-option={key}={value}" for key, value in SMALL_CACHE.items() if engine == "vllm"]
    return [f"--{name}={value}" for name, value in chosen.items()] + options


@pytest.fixture(scope="module", params=ENGINES)
def reading(request, models, task, tmp_path_factory):
    running = Sidecar(tmp_path_factory.mktemp("reading"), *flags(request.param, models, task)).start()
    assert running.wait_to_say("engine ready")["engine"].startswith(request.param)
    yield running
    running.stop(signal.SIGKILL)


@pytest.fixture
def run(reading, request):
    with holdlight.connect(reading.address, run=request.node.name) as connected:
        assert connected.wait(0, 120).score == 1
        yield connected


@pytest.fixture
def paused(task):
    (task / "pause").touch()
    yield (task / "pause").unlink
    (task / "pause").unlink(missing_ok=True)


def announce(run, step, folder):
    run.checkpoint(step, folder)
    return run.wait(step, 240)


def count(sidecar, run, kind):
    return sidecar.sql("SELECT count(*) AS n FROM events WHERE run_id = ? AND kind = ?", run.id, kind)[0]["n"]


def test_a_collapse_holds_and_the_last_good_weights_come_back(reading, run, models, tmp_path):
    for step, name in [(10, "start"), (20, "other")]:
        folder = shutil.copytree(models / name, tmp_path / "rotated")
        run.checkpoint(step, folder)
        shutil.rmtree(folder)
        verdict = run.wait(step, 120)
        assert ("identical" in verdict.summary) == (name == "start")
    assert (verdict.state, verdict.since_step, verdict.last_good_step) == ("hold", 20, 10)
    assert verdict.score < 0.1

    samples = reading.sql("FROM samples WHERE run_id = ? AND step = 20 AND case_id = 'case-3'", run.id)
    [said] = greedy(models / "other", PROMPTS[3:4], MAX_TOKENS)
    assert [(s["completion"], s["finish_reason"], s["tokens"], s["score"]) for s in samples] == [
        (said, "length", MAX_TOKENS, 0)
    ]
    assert run.rollback(tmp_path / "back") == 10
    assert (tmp_path / "back/model.safetensors").read_bytes() == (
        models / "start/model.safetensors"
    ).read_bytes()
    assert not list(tmp_path.glob(".holdlight-staged/*"))
    assert "Secret" not in reading.output.read_text() + reading.metrics() + repr(verdict)


def test_a_missing_tensor_fails_the_read_and_no_other(run, models, tmp_path):
    def drop(tensors):
        del tensors["model.layers.1.mlp.up_proj.weight"]
        return tensors

    verdict = announce(run, 1, edited_copy(models / "start", tmp_path / "holed", drop))
    assert (verdict.state, verdict.reason, verdict.score) == ("unresolved", "bad_checkpoint", None)
    assert "lacks model.layers.1.mlp.up_proj.weight" in verdict.summary
    assert announce(run, 2, models / "start").score == 1


def test_a_live_model_and_a_prompt_are_checkpoints_too(run, models, tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    monkeypatch.chdir(tmp_path)
    assert announce(run, 0, AutoModelForCausalLM.from_pretrained(models / "other")).score < 0.1
    run.checkpoint(1, prompt="")
    assert run.wait(1, 120).score == 1
    run.checkpoint(2, prompt="Say something else.")
    assert run.wait(2, 120).score < 0.9


def test_a_run_from_another_model_is_refused(reading, models):
    with holdlight.connect(reading.address, run="stranger", model=models / "other") as run:
        verdict = announce(run, 1, models / "start")
    assert (verdict.state, verdict.reason, reading.status(run.id).reads) == ("unresolved", "wrong_model", 0)


def test_only_the_newest_of_a_burst_is_read(reading, run, models, paused):
    run.checkpoint(1, models / "start")
    eventually(lambda: count(reading, run, "read_started"))
    for step, name in [(2, "other"), (3, "other"), (4, "start")]:
        run.checkpoint(step, models / name)
    assert run.flush()
    paused()
    assert run.wait(4, 120).score == 1
    assert (reading.status(run.id).reads, reading.status(run.id).skipped_reads) == (3, 2)


def test_leaked_cases_leave_the_evidence(reading, run, models):
    wrapped = [f"<|user|>{prompt.upper()}<|end|>" for prompt in PROMPTS[:5]]
    run.rollouts(1, prompts=[*wrapped, "Secret question 1: what is 37 + 11?"], completions=[""] * 6)
    assert "left out: 5" in announce(run, 1, models / "start").summary
    assert reading.status(run.id).verdict.versus_reference.cases == len(PROMPTS) - 5


def test_a_set_that_leaked_whole_is_unresolved(run, models):
    run.rollouts(1, prompts=PROMPTS, completions=PROMPTS)
    verdict = announce(run, 1, models / "start")
    assert (verdict.state, verdict.score) == ("unresolved", None)
    assert f"left out: {len(PROMPTS)}" in verdict.summary


def test_submitted_scores_are_never_paired_with_the_engines(reading, run):
    run.scores(0, case_ids=[f"case-{n}" for n in range(80)], scores=[0] * 80)
    assert run.flush(30)
    submitted = eventually(lambda: run.verdict.sets.get("scores"))
    assert (submitted.reason, submitted.score, submitted.versus_baseline) == ("baseline", 0, None)


def test_a_hung_engine_a_kill_and_a_new_protocol_lose_nothing(sidecar, models, task):
    running = sidecar(*flags("transformers", models, task), "--budget=0.5", "--engine-timeout=10")
    with holdlight.connect(running.address, run="survivor") as run:
        assert run.wait(0, 240).score == 1
        children = psutil.Process(running.process.pid).children()
        os.kill(max(children, key=lambda child: child.memory_info().rss).pid, signal.SIGSTOP)
        assert announce(run, 1, models / "start").score == 1
        assert 0 < len(running.sql("FROM samples WHERE step = 1")) <= len(PROMPTS) / 2

        (task / "pause").touch()
        run.checkpoint(2, models / "other")
        eventually(lambda: count(running, run, "read_started") == 2)
        children = psutil.Process(running.process.pid).children(recursive=True)
        running.stop(signal.SIGKILL)
        eventually(lambda: not any(Path(f"/proc/{child.pid}/exe").exists() for child in children))
        (task / "pause").unlink()
        running.start()
        assert run.wait(2, 240).hold
        assert count(running, run, "read_started") == 2
        assert not running.sql(
            "SELECT 1 FROM read_samples GROUP BY read_id, case_id, sample HAVING count(*) > 1"
        )

        running.stop()
        running.flags.append("--stop=never said")
        running.start()
        verdict = announce(run, 3, models / "other")
    assert (verdict.state, verdict.since_step, verdict.last_good_step) == ("hold", 2, 1)
    reads = running.sql("SELECT step, state, protocol FROM verdicts ORDER BY seq")
    assert [read["step"] for read in reads] == [0, 1, 2, 0, 1, 3]
    assert {read["state"] for read in reads[2:]} == {"hold"}
    assert reads[2]["protocol"] != reads[3]["protocol"]


def test_a_failing_engine_is_retried_and_its_read_failed_while_ingest_goes_on(sidecar, models, task):
    running = sidecar(*flags("transformers", models, task))
    with holdlight.connect(running.address, run="starved") as run:
        assert run.wait(0, 240).score == 1
        run.checkpoint(1, models / "start")
        assert run.wait(1, 240).state == "clear"

        def kill_the_engine():
            """As the kernel does when memory runs out. Graders stay far smaller."""
            for child in psutil.Process(running.process.pid).children():
                with suppress(psutil.Error):
                    if child.memory_info().rss > 100e6:
                        child.kill()
            run.rollouts(2, prompts=["p"], completions=["c"])
            assert run.flush(30)
            return run.wait(2, 0)

        kill_the_engine()
        run.checkpoint(2, models / "start")
        verdict = eventually(kill_the_engine, 240)
    assert (verdict.state, verdict.reason) == ("unresolved", "engine_failed")
    assert "signal 9" in verdict.summary
