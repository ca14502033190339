"""When a checkpoint is complete, and what a rollout file holds."""

import json
import math
import os
import time

import numpy as np
import pytest
from safetensors.numpy import load_file, save

from holdlight.integrations import rollout_files
from holdlight_sidecar.follow.folder import TrainerFolder
from trainer_files import SHARDS, checkpoint, write, writes

MARKED = [
    "transformers",
    "verl",
    "verl megatron",
    "prime-rl",
    "prime-rl stable",
    "OpenRLHF",
    "save_pretrained",
]


def complete(folder, **options):
    return [found.saved for found in TrainerFolder(folder).scan() if found.saved.is_complete(**options)]


def age(folder, seconds):
    for path in folder.rglob("*"):
        os.utime(path, (path.stat().st_mtime - seconds,) * 2)


@pytest.mark.parametrize("trainer", [*MARKED, "NeMo-RL"])
def test_a_checkpoint_is_complete_at_its_last_write_and_no_sooner(tmp_path, trainer):
    for name, content in writes(trainer, 20).items():
        assert not complete(tmp_path)
        if name.endswith(("safetensors", "index.json", ".txt")):
            write(tmp_path, name, content[:-1])
            assert not complete(tmp_path)
        write(tmp_path, name, content)
    if trainer == "NeMo-RL":
        assert not complete(tmp_path, trainer_gone=True)
        (tmp_path / "tmp_step_20").rename(tmp_path / "step_20")
    [saved] = complete(tmp_path)
    assert (saved.step, saved.layout.trainer) == (20, trainer.split()[0])
    assert saved.weights == tuple(saved.home / shard for shard in SHARDS.values())


@pytest.mark.parametrize("trainer", ["transformers", "verl", "OpenRLHF", "save_pretrained"])
def test_an_old_marker_does_not_vouch_for_a_save_over_it(tmp_path, trainer):
    checkpoint(tmp_path, trainer, 20)
    age(tmp_path, 3600)
    for name, content in writes(trainer, 20, value=1).items():
        if "00002-of" in name:
            age(tmp_path, 600)  # the trainer crashed between two shards
            assert not complete(tmp_path, trainer_gone=True)
        write(tmp_path, name, content)
    assert complete(tmp_path)


def test_a_copy_whose_marker_came_first_is_complete_once_it_is_quiet(tmp_path):
    checkpoint(tmp_path, "transformers", 20)
    os.utime(tmp_path / "checkpoint-20/trainer_state.json", (time.time() - 1,) * 2)
    assert not complete(tmp_path)
    assert complete(tmp_path, trainer_gone=True)
    age(tmp_path, 10)
    assert complete(tmp_path)


def test_prime_rls_adapter_gets_pefts_names(tmp_path):
    tensors = {f"model.q_proj.lora_{half}.weight": np.full((1, 3), ord(half), np.float32) for half in "AB"}
    write(tmp_path, "broadcasts/step_1/adapter_model.safetensors", save(tensors))
    write(tmp_path, "broadcasts/step_1/adapter_config.json", b'{"r": 1, "lora_alpha": 8}')
    write(tmp_path, "broadcasts/step_1/.finished", b"")
    [saved] = complete(tmp_path)
    adapter = saved.readable(tmp_path / "scratch")
    np.testing.assert_equal(
        load_file(adapter / "adapter_model.safetensors"),
        {f"base_model.model.{name}": tensor for name, tensor in tensors.items()},
    )
    assert json.loads((adapter / "adapter_config.json").read_text())["lora_alpha"] == 8

    write(saved.folder, "adapter_model.safetensors", save(tensors | {"lm_head.weight": np.ones(1)}))
    with pytest.raises(ValueError, match="is not a LoRA tensor"):
        saved.readable(tmp_path / "scratch")


@pytest.mark.parametrize(
    ("row", "completion", "parts"),
    [
        ({"input": "Q", "output": "A", "gts": 4, "score": 1, "step": 3, "acc": True}, "A", {"acc": [1]}),
        ({"content": [["Q", "A", "ok"]], "rewards": [1], "input_lengths": [9], "idx": 0}, "A\nok", {}),
        ({"prompt": "Q", "completion": "A", "reward": 1, "note": "text"}, "A", {}),
    ],
    ids=["verl", "NeMo-RL", "plain"],
)
def test_a_rollout_is_read_once_its_line_is_whole(tmp_path, row, completion, parts):
    line = json.dumps(row).encode() + b"\n"
    write(tmp_path, "3.jsonl", line + line[:-5])
    [batch] = rollout_files.read_batches(tmp_path / "3.jsonl")
    assert batch.columns == {"prompts": ["Q"], "completions": [completion], "rewards": [1], "parts": parts}
    write(tmp_path, "3.jsonl", line + line[:-1])
    assert [each.columns for each in rollout_files.read_batches(tmp_path / "3.jsonl", batch.end)] == [
        batch.columns
    ]


def test_bad_lines_cost_only_themselves_and_no_reward_is_not_zero(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(rollout_files, "BATCH_BYTES", 100)
    good = b'{"input": "Q", "output": "A", "score": null}\n'
    bad = [
        b"\xff\n",
        b"[1]\n",
        b'{"input": [1, 2], "output": "A"}\n',
        b'{"content": [[]]}\n',
        b"[" * 9999 + b"\n",
    ]
    write(tmp_path, "1.jsonl", b"".join(good + line for line in bad))
    batches = list(rollout_files.read_batches(tmp_path / "1.jsonl"))
    rewards = [reward for batch in batches for reward in batch.columns.get("rewards", ())]
    assert list(map(math.isnan, rewards)) == [True] * len(bad)
    assert (len(batches) > 1, batches[-1].end) == (True, (tmp_path / "1.jsonl").stat().st_size)
    assert len(caplog.records) == 1


def test_verls_padding_rows_are_no_rollouts(tmp_path):
    padding = {"input": "", "output": "", "score": 0.0, "uid": f"pad{'0a' * 16}_0_0"}
    rows = [padding, {"input": "Q", "output": "", "score": 0.5, "uid": "padua_0_0"}, padding]
    write(tmp_path, "1.jsonl", "\n".join(map(json.dumps, rows)).encode())
    [batch] = rollout_files.read_batches(tmp_path / "1.jsonl")
    assert batch.columns["rewards"] == [0.5]


@pytest.mark.parametrize(
    ("asked", "answered"),
    [
        (["Be brief.", "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"], ["A", "correct"]),
        (["You are an assistant", "Q<|start_header_id|>assistant<|end_header_id|>\n\n"], ["A"]),
        (["Q<end_of_turn>\n<start_of_turn>model\n"], ["A", "more", "B"]),
        (["Be brief.", "Q<\uff5cAssistant\uff5c><think>\n"], ["A"]),
        (["Be brief.", "Q"], ["A", "correct"]),
    ],
)
def test_nemo_rls_prompt_ends_where_the_first_reply_begins(asked, answered):
    row = rollout_files.rollout({"content": [asked + answered], "rewards": [1]})
    assert (row["prompt"], row["completion"]) == ("\n".join(asked), "\n".join(answered))


@pytest.mark.parametrize(
    ("weights", "logs", "reward"), [((1, 1), 1, 3), ((0.5, -2), 4, -3.5), ((0.5, -2), 2, None), ((1,), 1, 1)]
)
def test_the_reward_in_trls_tables_is_the_weighted_sum_or_none(tmp_path, weights, logs, reward):
    import pyarrow as pa
    import pyarrow.parquet as pq

    names = ["score", "format"][: len(weights)]
    means = np.random.default_rng(0).random((logs, len(names)))
    history = [
        {"reward": row @ weights}
        | {f"rewards/{name}/mean": mean for name, mean in zip(names, row, strict=True)}
        for row in means
    ]
    checkpoint(tmp_path, "transformers", 4)
    write(tmp_path, "checkpoint-4/trainer_state.json", json.dumps({"log_history": history}).encode())
    chat = [{"role": "assistant", "tool_calls": []}, {"role": "tool", "content": "4"}]
    table = {"prompt": ["Q"], "completion": [list(map(json.dumps, chat))], "score": [1.0], "format": [2.0]}
    (tmp_path / "completions").mkdir()
    pq.write_table(pa.table(table | {"reward": [99.0]}), tmp_path / "completions/completions_00004.parquet")
    [batch] = TrainerFolder(tmp_path).scan()[0].batches(0)
    assert (batch.columns["completions"], list(batch.columns["parts"])) == ([chat], names)
    assert batch.columns["rewards"] == (None if reward is None else pytest.approx([reward]))
