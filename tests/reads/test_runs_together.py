"""Several runs' adapters or prompts share the engine's batch, and each score stays its own checkpoint's."""

import pytest

import holdlight
from models import ENGINES, SMALL_CACHE, edited_copy, greedy, write_frozen
from sidecar_process import eventually

pytestmark = pytest.mark.slow

PROMPTS = [f"What is {n * 37} + {n}?" for n in range(12)]
MAX_TOKENS = 6
ADAPTER = "adapter_model.safetensors"
GRADER = """
import pathlib, time

def slow(completion):
    while pathlib.Path(__file__).with_name("pause").exists():
        time.sleep(0.01)
    return 1.0
"""


@pytest.mark.parametrize("engine", ENGINES)
def test_adapters_that_come_during_a_read_join_it(engine, sidecar, models, tmp_path):
    (tmp_path / "grader.py").write_text(GRADER)
    # The second set is still being sampled when the first has been graded, which is when the others join.
    quick = write_frozen(tmp_path / "quick.jsonl", PROMPTS, PROMPTS)
    long = write_frozen(tmp_path / "long.jsonl", [f"{each}!" for each in PROMPTS], PROMPTS)
    (tmp_path / "sets.toml").write_text(
        f'[sets.quick]\nfrozen = "{quick}"\nmax_tokens = {MAX_TOKENS}\n'
        f'[sets.long]\nfrozen = "{long}"\nmax_tokens = 400\n'
    )
    flags = [
        f"--config={tmp_path}/sets.toml",
        f"--model={models}/start",
        f"--engine={engine}",
        "--dtype=float32",
    ]
    flags += [f"--grader={tmp_path}/grader.py:slow", "--grader-timeout=200"]
    flags += [f"--vllm-option={key}={value}" for key, value in SMALL_CACHE.items() if engine == "vllm"]
    running = sidecar(*flags)
    edits = {
        "negated": lambda tensors: {k: -v if "lora_B" in k else v for k, v in tensors.items()},
        "holed": lambda tensors: dict(list(tensors.items())[1:]),
        "halved": lambda tensors: {k: v / 2 for k, v in tensors.items()},
    }
    adapters = {"first": models / "adapter"}
    adapters |= {
        name: edited_copy(models / "adapter", tmp_path / name, edits[name], ADAPTER) for name in edits
    }
    runs = {name: holdlight.connect(running.address, run=name) for name in adapters}
    assert all(run.wait(0, 240) for run in runs.values())

    (tmp_path / "pause").touch()
    for name, run in runs.items():
        run.checkpoint(1, adapters[name])
        assert run.flush()
        eventually(lambda: running.sql("FROM events WHERE kind = 'read_started' AND step = 1"), 240)
    (tmp_path / "pause").unlink()
    verdicts = {name: run.wait(1, 240) for name, run in runs.items()}
    for run in runs.values():
        run.close()

    assert verdicts.pop("holed").reason == "bad_checkpoint"
    said = {}
    for name in verdicts:
        sql = """SELECT completion FROM samples WHERE run = ? AND step = 1 AND "set" = 'quick'
            ORDER BY case_id[6:]::INT"""
        said[name] = tuple(row["completion"] for row in running.sql(sql, name))
        assert list(said[name]) == greedy(models / "start", PROMPTS, MAX_TOKENS, adapters[name])
    assert len(set(said.values())) == 3
    sql = "SELECT min(seq) AS first, max(seq) AS last FROM events WHERE run_id = ? AND step = 1 AND kind = ?"
    [began], [ended] = (
        running.sql(sql, runs[name].id, kind)
        for name, kind in (("halved", "read_started"), ("first", "read_finished"))
    )
    assert (began["first"] < ended["last"]) == (engine == "vllm")
