"""Beside a real sidecar. The frozen set wants digits; after ten steps the reward turns against them."""

import json
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sidecar_process import Sidecar

pytestmark = pytest.mark.slow

GRADER = "def digits(completion): return 0.5 + sum(c.isdigit() - c.isalpha() for c in completion) / 12"


@pytest.fixture(scope="module")
def reader(tmp_path_factory, learner):
    folder = tmp_path_factory.mktemp("holds")
    cases = [{"prompt": [{"role": "user", "content": f"say {n}"}], "answer": "1"} for n in range(60)]
    (folder / "frozen.jsonl").write_text("".join(f"{json.dumps(case)}\n" for case in cases))
    (folder / "grader.py").write_text(GRADER)
    sidecar = Sidecar(
        folder,
        *("--model", learner, "--frozen", folder / "frozen.jsonl", "--engine", "transformers"),
        *("--grader", f"{folder / 'grader.py'}:digits", "--grader-workers", 1),
        *("--max-tokens", 6, "--temperature", 1),
    )
    try:
        yield sidecar.start()
    finally:
        sidecar.stop(signal.SIGKILL)


@pytest.fixture
def fall(train, task, reader):
    def fall(**changes):
        reward = task["reward"][0] + "_then_not"
        settings = {"reward": reward, "steps": 40, "save_every": 10, "keep": 1, "wait_for_verdicts": True}
        # Slow enough that groups still differ at step 10, and so can learn the opposite.
        settings |= {"learning_rate": 4e-3, "verdict_timeout": 120}
        return train(reader.address, **settings | changes)

    return fall


def test_stop_names_the_last_good_checkpoint_and_keeps_it(fall, reader, task):
    events = fall(on_hold="stop")
    good = Path(task["out"], "step-10")
    assert events["stopped"] == [{"step": 20, "reason": "hold", "last_good_step": 10, "last_good": str(good)}]
    assert (good / "model.safetensors").exists()
    assert events["verdict"][-1]["state"] == "hold"
    assert "done" not in events
    status = reader.status(events["start"][0]["run_id"])
    assert status.rollouts == 20 * 18
    assert status.info.planned_reads == 4
    assert status.info.config["learning_rate"] == "0.004"
    assert not {"seed", "out", "sidecar", "device"} & status.info.config.keys()


def test_a_run_that_does_not_wait_still_hears_its_last_verdict(fall):
    events = fall(on_hold="continue", steps=30, wait_for_verdicts=False)
    assert events["verdict"][-1]["step"] == events["done"][0]["step"] == 30


def test_continue_goes_past_a_hold(fall):
    events = fall(on_hold="continue", steps=30)
    assert [verdict["step"] for verdict in events["verdict"] if verdict["state"] == "hold"] == [20, 30]
    assert "done" in events


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_rollback_restores_the_good_weights_and_is_bounded(fall, task, lora_rank):
    events = fall(on_hold="rollback", max_rollbacks=1, keep=3, lora_rank=lora_rank)
    (rollback,) = events["rollback"]
    assert rollback["step"] == 10
    assert events["step"][rollback["from_step"]]["step"] == 11
    assert events["stopped"][0]["reason"] == "hold after 1 rollbacks"

    restored, original = Path(task["out"], "step-10"), Path(task["out"], "abandoned-1", "step-10")
    (file,) = restored.glob("*.safetensors")
    torch.testing.assert_close(load_file(file), load_file(original / file.name), atol=0, rtol=0)
    assert load_file(original / "resume/optimizer.safetensors")
    assert not load_file(restored / "resume/optimizer.safetensors")


def test_a_run_that_falls_at_once_goes_back_to_the_starting_model(fall, task):
    events = fall(
        reward=task["reward"][0].replace(":digits", ":letters"), on_hold="rollback", max_rollbacks=1
    )
    assert events["rollback"][0]["step"] == 0
    assert events["stopped"][0]["last_good"] == task["model"]
    restored, start = (
        Path(folder, "model.safetensors") for folder in (f"{task['out']}/step-0", task["model"])
    )
    torch.testing.assert_close(load_file(restored), load_file(start), atol=0, rtol=0)


def test_a_resumed_run_is_the_same_run_to_the_sidecar(fall, reader):
    first, second = fall(steps=5), fall(steps=10, resume=True)
    assert second["verdict"][-1]["step"] == 10
    assert reader.status(first["start"][0]["run_id"]).rollouts == 10 * 18
