"""The prompt-search examples and the reference trainer, really run, on the tiny model."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def on_tiny_model(tiny_model, monkeypatch, tmp_path):
    monkeypatch.setenv("EXAMPLE_MODEL", str(tiny_model))
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "true")
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path))
    monkeypatch.syspath_prepend(ROOT / "examples")


def swept(folder, *arguments):
    command = [sys.executable, "-m", "holdlight_sidecar", "sweep", "--json", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "duplicates" not in done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_sweeps_of_gepa_and_of_the_reference_trainer_end_in_the_report(
    on_tiny_model, tiny_model, sidecar, tmp_path
):
    frozen = ROOT / "examples/sums.csv"
    running = sidecar("--model", tiny_model, "--frozen", frozen, "--max-tokens=4", "--engine=transformers")
    searched = swept(
        tmp_path,
        "--data",
        running.data,
        "--seeds=7,13,29",
        "--",
        sys.executable,
        ROOT / "examples/gepa_search.py",
    )
    assert searched["reproduces"] is False  # a random model has nothing to gain
    assert searched["proposal"] == "baseline"

    (tmp_path / "train.csv").write_text("prompt\n" + "".join(f"Say {n}\n" for n in range(40)))
    trainer = f"--model {tiny_model} --data train.csv --reward holdlight_trainer.sums:brevity --steps 3"
    trainer += " --max-new-tokens 4 --seed {seed} --out out-{seed}"
    trained = swept(
        tmp_path,
        *["--data", running.data, "--seeds=7", "--", sys.executable, "-m", "holdlight_trainer"],
        *trainer.split(),
    )
    assert trained["reproduces"] is None  # one seed is not enough to say
    assert trained["range"]


@pytest.mark.slow
def test_the_dspy_example_submits_the_programs_own_scores(on_tiny_model, shared_sidecar, monkeypatch):
    monkeypatch.setenv("HOLDLIGHT_ADDRESS", shared_sidecar.address)
    monkeypatch.setenv("HOLDLIGHT_SEED", "29")
    try:
        run = runpy.run_path(str(ROOT / "examples/dspy_search.py"))["watch"].run
    finally:
        sys.modules["dspy"].configure(lm=None, adapter=None)
    status = shared_sidecar.status(run.id)
    assert (status.info.seed, status.ended) == (29, True)
    assert status.info.prompt.startswith("You are a teacher.")
    assert status.reads >= 1
    assert status.verdict.texture.unscorable_share == 0


def test_the_manuals_snippets_are_lines_of_the_examples():
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/gepa.md").read_text(), re.DOTALL)
    for snippet, name in zip(snippets, ["gepa_search.py", "dspy_search.py"], strict=True):
        lines = set((ROOT / "examples" / name).read_text().splitlines())
        assert set(snippet.splitlines()) - lines == {"    ..."}
