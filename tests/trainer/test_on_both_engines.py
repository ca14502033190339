"""The reference trainer on a mixture of experts, read through `holdlight serve`."""

from importlib.util import find_spec

import pytest

import families
from models import SMALL_CACHE, write_frozen

pytestmark = [
    pytest.mark.slow,
    pytest.mark.families,
    pytest.mark.vllm,
    pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed"),
]

CASES, STEPS = 8, 3


@pytest.mark.timeout(900)
def test_vllm_says_what_transformers_says_at_every_checkpoint(train, sidecar, tmp_path):
    model = families.save_start("qwen3_moe", tmp_path / "start")
    frozen = write_frozen(
        tmp_path / "frozen.jsonl", [f"What is {n} + {7**n}?" for n in range(CASES)], range(CASES)
    )
    flags = ["--model", model, "--frozen", frozen, "--dtype", "float32", "--max-tokens", 8]
    small = [f"--vllm-option={key}={value}" for key, value in SMALL_CACHE.items()]
    said = {}
    for engine, options in [("transformers", []), ("vllm", small)]:
        running = sidecar(*flags, "--engine", engine, *options)
        for run, lora_rank in [("full", 0), ("lora", 4)]:
            settings = {"steps": STEPS, "save_every": 1, "wait_for_verdicts": True, "on_hold": "continue"}
            train(
                running.address,
                model=model,
                run=run,
                lora_rank=lora_rank,
                out=tmp_path / engine / run,
                **settings,
            )
        sql = "SELECT run, step, list(completion ORDER BY case_id) AS texts FROM samples GROUP BY ALL"
        said[engine] = {(row["run"], row["step"]): tuple(row["texts"]) for row in running.sql(sql)}
        running.stop()

    assert said["vllm"] == said["transformers"]
    # The two runs share their baseline, and no other checkpoint says what another does.
    assert len(set(said["vllm"].values())) == 2 * STEPS + 1
    assert running.output.read_text().count("vLLM starts afresh") == 1
