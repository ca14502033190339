"""`holdlight check` with real graders, on a scripted endpoint or the tiny model."""

import json
import random
import re
from dataclasses import replace

import pytest

from holdlight_sidecar.cli.main import main
from holdlight_sidecar.preflight.machine import check_gpus
from holdlight_sidecar.preflight.read_checks import check_resolution
from holdlight_sidecar.preflight.training_data import (
    TrainerFormat,
    TrainingData,
    check_overlap,
    check_template,
)
from holdlight_sidecar.reads.setup import prepare_reading
from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.settings import Settings
from models import write_frozen
from scripted_endpoint import completion, scripted_endpoint
from tiny_model import CHAT_TEMPLATE

QUESTIONS = [f"What is {n} + {n}?" for n in range(100)]


@pytest.fixture
def frozen(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_frozen(tmp_path / "frozen.jsonl", QUESTIONS, [str(2 * n) for n in range(100)])


@pytest.fixture
def check(frozen, capsys):
    def run(*flags):
        status = main(["check", "--json", "--frozen", str(frozen), "--grader-workers=1", *map(str, flags)])
        printed = json.loads(capsys.readouterr().out)
        assert printed["ok"] == (status == 0)
        assert all(each["cure"] for each in printed["checks"] if each["status"] in ("warning", "failed"))
        return status, {each["check"]: each for each in printed["checks"]}

    return run


@pytest.fixture
def served():
    def doubles_even_numbers(request):
        number = int(re.search(r"\d+|$", request.text)[0] or 0)
        return str(number * 2 + number % 2)

    with scripted_endpoint(doubles_even_numbers) as server:
        yield "--endpoint", server.url, "--model", "scripted"


def test_a_sound_setup_passes_on_a_sample_and_leaves_nothing_behind(check, served, tmp_path):
    status, found = check(*served, "--sample", 40)
    assert status == 0
    assert found["grader"]["figures"]["right_passed"] == 100
    assert found["score"]["figures"]["low"] < 0.5 < found["score"]["figures"]["high"]
    assert found["time"]["estimate"]
    assert "estimate from 40 of 100" in found["time"]["summary"]
    assert [file.name for file in tmp_path.iterdir()] == ["frozen.jsonl"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "flags", "cure"),
    [
        ("True", [], "Wrong answers passed"),
        ("completion == answer or None", [], "get no score"),
        ("completion == f'<{answer}>'", [], "--answer-format"),
        ("completion == f'<{answer}>'", ["--answer-format", "<{answer}>"], ""),
        ("completion != answer", ["--lower-is-better"], ""),
    ],
)
def test_a_grader_must_pass_right_answers_and_fail_wrong_ones(check, served, tmp_path, body, flags, cure):
    (tmp_path / "grade.py").write_text(f"def score(completion, answer): return {body}")
    status, found = check(*served, "--grader", "grade.py:score", "--sample", 8, *flags)
    assert (status, found["grader"]["status"]) == ((1, "failed") if cure else (0, "ok"))
    assert cure in found["grader"]["cure"]


def test_a_case_whose_own_answer_cannot_be_graded_is_named(check, served, tmp_path):
    rows = [{"id": f"q{n}", "question": f"What is {n} + 0?", "answer": str(n or "none")} for n in range(40)]
    (tmp_path / "frozen.jsonl").write_text("\n".join(map(json.dumps, rows)))
    _, found = check(*served, "--grader", "numeric", "--sample", 8)
    assert (found["grader"]["status"], found["grader"]["figures"]["ungradable"]) == ("warning", 1)
    assert "(q0)" in found["grader"]["cure"]


@pytest.mark.slow
def test_the_tiny_model_loads_is_cut_off_and_has_seen_a_case(check, tiny_model, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": each}]} for each in (QUESTIONS[7], "What is 1 + 2?")]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    status, found = check(
        "--model", tiny_model, "--engine=transformers", "--max-tokens=2", "--train=train.jsonl"
    )
    assert status == 1
    assert [name for name, each in found.items() if each["status"] == "failed"] == ["overlap", "truncation"]
    assert found["overlap"]["figures"]["case_ids"] == ["case-7"]
    assert found["template"]["status"] == "ok"
    assert found["template"]["shown"]["a frozen prompt"] == "<|user|>What is 0 + 0?<|end|><|assistant|>"
    assert found["memory"]["figures"]["engine_bytes"] > 1e8
    weights = (tiny_model / "model.safetensors").stat().st_size
    assert 0.9 * weights < found["disk"]["figures"]["checkpoint_bytes"] < weights


@pytest.mark.parametrize(("median", "advised"), [(1000, 4096), (10_000, 16_384)])
def test_a_reasoning_model_is_advised_a_length_and_a_temperature(check, median, advised):
    def reasons(request):
        needed = round(median * random.Random(request.text).lognormvariate(0, 0.5))
        usage = {"prompt_tokens": 9, "completion_tokens": min(needed, request.body["max_tokens"])}
        if needed > request.body["max_tokens"]:
            return completion("<think>It may be 4", "length", usage=usage)
        return completion("<think>Add them.</think>4", usage=usage)

    with scripted_endpoint(reasons) as server:
        _, found = check("--endpoint", server.url, "--model=scripted")
        assert f"--max-tokens {advised}," in found["truncation"]["cure"]
        assert "never get past their reasoning" in found["truncation"]["summary"]
        assert found["decoding"]["status"] == "warning"
        _, found = check(
            "--endpoint", server.url, "--model=scripted", "--temperature=0.6", "--max-tokens=65536"
        )
        assert found["truncation"]["status"] == found["decoding"]["status"] == "ok"


def test_a_model_that_does_not_answer_fails_and_the_rest_is_still_checked(check):
    with scripted_endpoint(lambda request: "") as server:
        stopped = server.url
    status, found = check("--endpoint", stopped, "--model=gone", "--endpoint-retries=0")
    assert status == 1
    assert [found[name]["status"] for name in ("model", "time", "grader")] == ["failed", "skipped", "ok"]


@pytest.mark.slow
def test_templates_are_compared_by_what_surrounds_the_question(frozen, tiny_model, tmp_path):
    (tmp_path / "same.jinja").write_text(CHAT_TEMPLATE)
    (tmp_path / "other.jinja").write_text(CHAT_TEMPLATE + "{% if think %}Hmm.{% endif %}")
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    settings = Settings(model=str(tiny_model), frozen=str(frozen), engine="transformers", grader_workers=1)
    with prepare_reading(settings, tmp_path / "engine.log") as reading:

        def status(changes=None, **trainer):
            read_set = replace(reading.sets[0], settings=settings.model_copy(update=changes))
            return check_template(read_set, reading.start, TrainerFormat(**trainer)).status

        assert status() == "skipped"
        assert status(template=str(tiny_model)) == status(template="same.jinja", prompt="Why?") == "ok"
        assert status(template="other.jinja", options={"think": True}) == "failed"
        assert status({"chat_template": False}, template="same.jinja") == "failed"
        assert status(prompt=chat) == status(prompt="Why?") == "warning"
        assert status({"system_prompt": "Be brief."}, prompt=chat) == "ok"
        assert status({"chat_template": False}, prompt="Why?") == "ok"
        assert status(prompt="<|user|>Why?<|end|><|assistant|>") == "ok"


def test_overlap_is_found_in_a_real_verl_file(shared_data):
    from holdlight_sidecar.sets.load import load_frozen

    file = str(shared_data / "frozen/math500_verl.parquet")
    cases = load_frozen(file).cases[:20]
    assert check_overlap(cases, [TrainingData(file)], lambda _: None).figures["leaked"] == 20
    other = TrainingData(str(shared_data / "frozen/pi1_r128_verl.parquet"))
    assert check_overlap(cases, [other], lambda _: None).status == "ok"
    assert other.first_prompt()[0]["role"] == "user"


def test_tokenized_training_data_is_not_taken_for_clean(tmp_path):
    (tmp_path / "train.jsonl").write_text('{"input_ids": [1, 2, 3], "source": "web"}')
    training = [TrainingData(str(tmp_path / "train.jsonl"))]
    assert check_overlap([Case("a", "Why?", "")], training, lambda _: None).status == "warning"


def test_the_cases_it_asks_for_resolve_the_tolerance_and_clusters_count_once():
    def resolution(count, clusters=None):
        cases = [Case(str(n), "q", "a", cluster=clusters and str(n % clusters)) for n in range(count)]
        return check_resolution(cases, None, Settings())

    small = resolution(100)
    assert small.status == "warning"
    assert small.figures["resolvable"] == pytest.approx(2.83 * (0.2 / 100) ** 0.5, rel=0.01)
    enough = resolution(small.figures["cases_needed"])
    assert (enough.status, enough.figures["resolvable"]) == ("ok", pytest.approx(0.05, rel=0.01))
    assert resolution(1000, clusters=100).figures == small.figures


@pytest.mark.parametrize(
    ("engine", "trainer", "status"),
    [
        (None, None, "ok"),
        ("7", "0,1", "ok"),
        ("7", "", "ok"),
        ("6,7", "0,7", "warning"),
        ("7", None, "warning"),
    ],
)
def test_a_shared_gpu_is_warned_of(engine, trainer, status):
    assert check_gpus(Settings(gpu=engine), trainer).status == status
