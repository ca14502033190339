"""The command, really training a tiny model, with no sidecar up."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest
import torch
from safetensors.torch import load_file, save_file

from tiny_model import save_tiny_model

pytestmark = pytest.mark.slow


def weights(folder):
    (file,) = Path(folder).glob("*.safetensors")
    return load_file(file)


def rewards(events):
    return [step["reward"] for step in events["step"]]


@pytest.mark.parametrize(
    "changes",
    [{}, {"lora_rank": 8}, {"kl": 0.02, "updates_per_step": 2, "micro_batch": 7}, {"dtype": "bfloat16"}],
    ids=str,
)
def test_reward_rises(train, no_sidecar, changes):
    events = train(no_sidecar, steps=30, learning_rate=5e-3, **changes)
    assert mean(rewards(events)[-3:]) > mean(rewards(events)[:3]) + 0.2
    assert events["done"][0]["step"] == 30
    assert events["no_verdict"] == [{"step": 30, "reason": "no sidecar answers"}]


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_resumed_run_is_the_run_that_was_never_stopped(train, no_sidecar, tmp_path, lora_rank):
    shared = {"lora_rank": lora_rank, "kl": 0.05, "warmup_steps": 5}
    whole = train(no_sidecar, steps=6, out=tmp_path / "whole", **shared)
    first = train(no_sidecar, steps=3, resume=True, **shared)
    second = train(no_sidecar, steps=6, resume=True, **shared)
    assert second["resumed"] == [{"step": 3, "optimizer": "restored"}]
    assert second["start"][0]["run_id"] == first["start"][0]["run_id"] != whole["start"][0]["run_id"]
    assert rewards(first) + rewards(second) == rewards(whole)
    ends = (weights(events["done"][0]["folder"]) for events in (whole, second))
    torch.testing.assert_close(*ends, atol=0, rtol=0)


def test_a_resume_without_optimizer_state_says_so(train, no_sidecar):
    train(no_sidecar, steps=1, save_optimizer=False)
    assert train(no_sidecar, steps=2, resume=True)["resumed"] == [{"step": 1, "optimizer": "reset"}]


def test_another_seed_is_another_run(train, no_sidecar, tmp_path):
    assert rewards(train(no_sidecar, seed=1, out=tmp_path / "other")) != rewards(train(no_sidecar))


def test_rotation_keeps_the_newest_and_nothing_is_pickled(train, no_sidecar, task):
    train(no_sidecar, steps=7, save_every=2, keep=2)
    out = Path(task["out"])
    assert sorted(folder.name for folder in out.glob("step-*")) == ["step-6", "step-7"]
    assert {file.suffix for file in out.glob("step-*/**/*.*")} == {".safetensors", ".json", ".jinja"}


def test_stdout_has_the_events_and_nothing_that_a_reward_prints(no_sidecar, task, tmp_path):
    settings = task | {"reward": ["my_rewards:digits", "my_rewards:letters"], "reward_weights": [2, -1]}
    (tmp_path / "run.toml").write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()))
    command = [
        sys.executable,
        "-m",
        "holdlight_trainer",
        "--json",
        "--config",
        "run.toml",
        "--sidecar",
        no_sidecar,
    ]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    start, step, *_, done = map(json.loads, ran.stdout.splitlines())
    assert (start["event"], step["event"], done["event"]) == ("start", "step", "done")
    assert step["reward"] == pytest.approx(2 * step["parts"]["digits"] - step["parts"]["letters"])
    assert "a reward function that talks" in ran.stderr


def test_rewards_that_are_all_missing_move_nothing(train, no_sidecar, task, tmp_path):
    (tmp_path / "broken.py").write_text("def broken(completions, **_): return [None] * len(completions)")
    events = train(no_sidecar, reward=f"{tmp_path / 'broken.py'}:broken")
    assert {(step["reward"], step["unscored"]) for step in events["step"]} == {(None, 1)}
    torch.testing.assert_close(weights(events["done"][0]["folder"]), weights(task["model"]), atol=0, rtol=0)


def test_another_runs_checkpoints_are_left_alone(train, no_sidecar):
    train(no_sidecar, steps=1)
    with pytest.raises(SystemExit, match=r"exit 2.*already has checkpoints"):
        train(no_sidecar)
    with pytest.raises(SystemExit, match=r"exit 2.*seed = 0, not 5"):
        train(no_sidecar, resume=True, seed=5)


def test_a_prompt_too_long_is_refused_at_the_start(train, no_sidecar):
    with pytest.raises(SystemExit, match=r"exit 2.*train.jsonl, record 5.*context of 512"):
        train(no_sidecar, max_new_tokens=500)


def test_a_model_with_a_missing_tensor_or_pickled_weights_is_refused(train, no_sidecar, tmp_path):
    folder = save_tiny_model(tmp_path / "model")
    tensors = {name: tensor.clone() for name, tensor in weights(folder).items()}
    torch.save(tensors, folder / "pytorch_model.bin")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(SystemExit, match=r"exit 2.*lacks the tensor model.norm.weight"):
        train(no_sidecar, model=folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(SystemExit, match=r"exit 2.*safetensors weights"):
        train(no_sidecar, model=folder)


def test_an_adapter_is_not_taken_for_a_starting_model(train, no_sidecar, tmp_path):
    adapter = train(no_sidecar, steps=1, lora_rank=2)["done"][0]["folder"]
    with pytest.raises(SystemExit, match=r"exit 2.*is an adapter"):
        train(no_sidecar, model=adapter, out=tmp_path / "second")


def test_an_out_folder_that_cannot_be_written_is_refused_before_training(train, no_sidecar, task):
    with pytest.raises(SystemExit, match=r"exit 2.*train.jsonl: cannot be written"):
        train(no_sidecar, out=task["data"])
