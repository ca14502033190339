"""The README's five lines, run as written but for the port."""

import re
from pathlib import Path

import pytest

from models import greedy, write_frozen

README = Path(__file__).parents[1] / "README.md"


@pytest.mark.slow
def test_the_five_lines_stop_a_run_that_collapses(sidecar, models, tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    questions = [f"Question {n}?" for n in range(60)]
    answers = [text.encode().hex() for text in greedy(models / "start", questions, 4)]
    frozen = write_frozen(tmp_path / "frozen.jsonl", questions, [f"x{answer}" for answer in answers])
    (tmp_path / "grade.py").write_text(
        "def same(completion, answer): return completion.encode().hex() == answer[1:]"
    )
    running = sidecar(
        *f"--model {models}/start --frozen {frozen} --grader {tmp_path}/grade.py:same --max-tokens 4".split(),
        *["--engine=transformers", "--dtype=float32"],
    )
    monkeypatch.chdir(tmp_path)
    scope = {"seed": 29, "steps": 200, "model": AutoModelForCausalLM.from_pretrained(models / "start")}

    def train_one_step():
        """Stands in for training: the weights are ruined at step 30, and a step outlasts a read."""
        if scope["step"] == 30:
            scope["model"] = AutoModelForCausalLM.from_pretrained(models / "other")
        if scope["step"] % 20 == 1:
            scope["run"].wait(scope["step"] - 1, timeout=200)
        return ["a prompt"], ["a completion"], [0.5]

    snippet = re.search(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[1]
    exec(
        snippet.replace("127.0.0.1:7411", running.address),
        scope := scope | {"train_one_step": train_one_step},
    )
    scope["run"].close()
    assert scope["step"] in (40, 41)
    assert (scope["run"].verdict.since_step, scope["run"].verdict.last_good_step) == (40, 20)
    assert running.status(scope["run"].id).rollouts == scope["step"] + 1
