"""The examples under torchrun. A rank that stopped alone would hang the other in its backward pass."""

import json
import re

import pytest

pytestmark = pytest.mark.slow

ROLLOUTS = "SELECT step, count(*) AS n FROM rollouts WHERE run_id = ? GROUP BY step ORDER BY step"


def test_a_plain_loop_is_one_run_and_stops_at_one_step(reading, models, examples, torchrun):
    flags = f"--address {reading.address} --model {models}/start --steps 2000 --learning-rate 0.1"
    printed = torchrun(examples / "torchrun_loop.py", *flags.split())
    first, second = re.findall(r"of run (\w+) ended at step (\d+)", printed)
    assert first == second
    run_id, last = first[0], int(first[1])
    assert 4 <= last < 2000
    assert reading.sql(ROLLOUTS, run_id) == [{"step": step, "n": 16} for step in range(1, last + 1)]
    assert reading.steps(run_id, "checkpoint_announced") == list(range(4, last + 1, 4))


def test_trl_is_one_run_and_stops_at_one_step(reading, models, examples, torchrun):
    flags = f"--address {reading.address} --model {models}/start --seed 77 --learning-rate 0.1"
    printed = torchrun(examples / "trl_grpo.py", *flags.split())
    first, second = map(int, re.findall(r"Ended at step (\d+)", printed))
    # A rank may hear of the hold a moment before rank 0, whose word counts.
    assert first == second in (4, 5)
    [run] = reading.sql("SELECT run_id FROM runs WHERE seed = 77")
    assert reading.sql(ROLLOUTS, run["run_id"]) == [{"step": step, "n": 48} for step in range(1, first + 1)]
    assert reading.steps(run["run_id"], "checkpoint_announced") == [4]
    # Each rank must pair its own completions with its own slice of the gathered rewards.
    rows = reading.sql("FROM rollouts WHERE run_id = ? AND step = 1", run["run_id"])
    assert any(row["reward"] for row in rows)
    for row in rows:
        tokens = round((1 - dict(row["parts"])["brevity"]) * 14)
        assert len(json.loads(row["completion"])[0]["content"]) <= tokens
