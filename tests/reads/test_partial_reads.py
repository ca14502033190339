"""Reads that take only part of a set: on a budget of tokens, or up to a collapse."""

import json
from itertools import count

import pytest

import holdlight
from models import write_frozen
from scripted_endpoint import scripted_endpoint
from sidecar_process import eventually

CASES, EASY, LONG, READS = 200, 120, "x" * 30, 10
GRADERS = """
def strict(completion):
    return float(completion.startswith("right"))

def lenient(completion):
    return 1.0 if completion.startswith("right") else 0.5
"""


def answer(request):
    """Each draft fails another tenth of the easy cases. The last one solves everything."""
    if not request.text.isdigit():
        return "OK"
    case, draft = int(request.text), request.body["messages"][0]["content"]
    if draft == "last":
        return "right" if case < EASY else f"right{LONG}"
    unlucky = case % 10 == (int(draft[6:]) % 10 if draft.startswith("draft") else 0)
    return "right" if case < EASY and not unlucky else "wrong" if case < EASY else f"wrong{LONG}"


def test_never_solved_cases_are_read_rarely_and_every_figure_allows_for_it(sidecar, tmp_path, holdlight_says):
    frozen = write_frozen(tmp_path / "frozen.jsonl", list(map(str, range(CASES))), ["right"] * CASES)
    (tmp_path / "graders.py").write_text(GRADERS)
    with scripted_endpoint(answer) as endpoint:
        flags = [f"--endpoint={endpoint.url}", "--model=served-1", f"--frozen={frozen}", "--budget=0.4"]
        running = sidecar(*flags, f"--grader={tmp_path}/graders.py:strict")
        with holdlight.connect(running.address, run="thrifty") as run:
            assert run.wait(0, 60).score == pytest.approx(0.54)
            for step in range(1, READS):
                run.checkpoint(step, prompt=f"draft {step}")
                usual = run.wait(step, 120)
            lengths = running.status(run.id).verdict.texture.mean_tokens
            run.checkpoint(READS, prompt="last")
            last = run.wait(READS, 120)

            sql = """SELECT count(*) FILTER (tokens > 5) AS long, sum(tokens)::INT AS tokens FROM samples
                WHERE run_id = ? GROUP BY step ORDER BY step"""
            whole, *reads = running.sql(sql, run.id)
            assert sum(each["tokens"] for each in reads) <= 0.4 * READS * whole["tokens"]
            assert 0 < reads[-1]["long"] < (CASES - EASY) / 2
            # The samples alone would give about 0.75.
            assert (usual.score, last.score) == (pytest.approx(0.54, abs=0.07), 1)
            assert lengths == pytest.approx(whole["tokens"] / CASES, rel=0.15)
            sql = "SELECT weighted_avg(score, weight) AS score FROM samples WHERE step = ?"
            assert running.sql(sql, READS - 1) == [{"score": pytest.approx(usual.score)}]
            where = ["--data", running.data, "--json"]
            gain = json.loads(holdlight_says("compare", f"thrifty@{READS}", "thrifty@0", *where))
            assert gain["delta"] == pytest.approx(0.46, abs=0.07)

            running.stop()
            running.flags[-1] = f"--grader={tmp_path}/graders.py:lenient"
            running.start()
            sql = "SELECT score FROM verdicts WHERE step = ? ORDER BY seq"
            eventually(lambda: len(running.sql(sql, READS)) == 2, 120)
            assert running.sql(sql, READS - 1)[-1]["score"] == pytest.approx((1 + usual.score) / 2)


def test_a_collapse_that_the_first_block_cannot_show_ends_the_read_at_a_later_one(sidecar, tmp_path):
    asked = count()

    def answer(request):
        """Blocks are drawn at random, so the first is told by its place in the order of requests."""
        is_ruined = request.body["messages"][0]["content"] == "ruined"
        return "wrong" if is_ruined and next(asked) >= 64 else "right"

    frozen = write_frozen(tmp_path / "frozen.jsonl", list(map(str, range(800))), ["right"] * 800)
    with scripted_endpoint(answer) as endpoint:
        running = sidecar(
            f"--endpoint={endpoint.url}", "--model=served-1", f"--frozen={frozen}", "--grader=exact"
        )
        with holdlight.connect(running.address, run="ruined") as run:
            run.checkpoint(1, prompt="ruined")
            assert run.wait(1, 120).stop
            [read] = running.sql("SELECT count(*) AS cases FROM samples WHERE step = 1")
    assert read["cases"] in (128, 256)
