"""The endpoint engine and the judge against a real server: `transformers serve` with the tiny model."""

import os
import socket
import subprocess
import sys
from contextlib import suppress

import pytest

import holdlight
from holdlight_sidecar.reads.setup import start_graders
from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.settings import load_settings
from models import greedy, write_frozen
from sidecar_process import eventually

pytestmark = pytest.mark.slow

PROMPTS = [f"Secret question {n}: what is {n * 37} + {n}?" for n in range(16)]
MAX_TOKENS = 6


@pytest.fixture(scope="module")
def url(models, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    output = tmp_path_factory.mktemp("served") / "server.log"
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(models / "start")]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}

    def listening():
        assert server.poll() is None, output.read_text()
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return True

    with (
        output.open("w") as sink,
        subprocess.Popen(command, stdout=sink, stderr=sink, env=os.environ | offline) as server,
    ):
        try:
            eventually(listening, 200)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def test_a_read_has_the_models_own_words_and_token_counts(url, sidecar, models, tmp_path):
    frozen = write_frozen(tmp_path / "frozen.jsonl", PROMPTS, ["1"] * len(PROMPTS))
    running = sidecar(
        "--endpoint", url, "--model", models / "start", "--frozen", frozen, "--max-tokens", MAX_TOKENS
    )
    with holdlight.connect(running.address, run="search") as run:
        run.checkpoint(1, prompt="Be brief.")
        assert run.wait(1, 120).score is not None
    sql = """SELECT completion, prompt_tokens, tokens FROM sample_rows JOIN events USING (seq)
             WHERE step = ? ORDER BY CAST(case_id[6:] AS INTEGER)"""
    baseline, prompted = running.sql(sql, 0), running.sql(sql, 1)
    assert [row["completion"] for row in baseline] == greedy(models / "start", PROMPTS, MAX_TOKENS)
    assert [row["completion"] for row in prompted] != [row["completion"] for row in baseline]
    # A token for each character, and for each mark of the template.
    assert [row["prompt_tokens"] for row in baseline] == [len(prompt) + 3 for prompt in PROMPTS]
    assert [row["prompt_tokens"] for row in prompted] == [len(f"Be brief.{p}") + 5 for p in PROMPTS]
    assert max(row["tokens"] for row in baseline) == MAX_TOKENS


def test_a_judge_that_babbles_scores_nothing(url, models, tmp_path):
    flags = {"grader": "judge", "judge_endpoint": url, "judge_model": str(models / "start")}
    judge = start_graders(load_settings(flags | {"judge_max_tokens": 4}, {}), [], tmp_path / "engine.log")
    try:
        grades = judge.grade([(Case("a", "1 + 1?", "2"), said) for said in ("2", "3")])
    finally:
        judge.close()
    assert all(grade.score is None and "the judgement" in grade.fault for grade in grades)
