"""Folders as trainers write them, a file at a time and in their order."""

import json

import numpy as np
from safetensors.numpy import save

SHARDS = {f"w{n}": f"model-0000{n}-of-00002.safetensors" for n in (1, 2)}


def sharded(home, value):
    files = {shard: save({name: np.full(8, value, np.float32)}) for name, shard in SHARDS.items()}
    files = {"config.json": b"{}", **files}
    files["model.safetensors.index.json"] = json.dumps({"weight_map": SHARDS}).encode()
    return {f"{home}/{name}": content for name, content in files.items()}


def writes(trainer, step, value=0):
    """The last one completes the checkpoint."""
    match trainer:
        case "transformers":
            home = f"checkpoint-{step}"
            return sharded(home, value) | {f"{home}/optimizer.pt": b"", f"{home}/trainer_state.json": b"{}"}
        case "verl" | "verl megatron":
            actor = f"global_step_{step}/actor"
            home = f"{actor}/huggingface" if trainer == "verl" else f"{actor}/model/huggingface"
            marker = {"latest_checkpointed_iteration.txt": b"%d" % step}
            return {f"{actor}/model_world_size_1_rank_0.pt": b""} | sharded(home, value) | marker
        case "prime-rl":
            home = f"broadcasts/step_{step}"
            return {f"{home}/.sender_ready": b""} | sharded(home, value) | {f"{home}/.finished": b""}
        case "prime-rl stable":
            home = f"run_default/broadcasts/step_{step}"
            return sharded(home, value) | {f"{home}/STABLE": b""}
        case "OpenRLHF":
            home = f"global_step{step}_hf"
            return sharded(home, value) | {f"{home}/tokenizer_config.json": b"{}"}
        case "NeMo-RL":
            model = f"tmp_step_{step}/policy/weights/model"
            shard = {f"{model}/shard-00001-model-00001-of-00001.safetensors": b""}
            return (
                {f"tmp_step_{step}/training_info.json": b"{}"}
                | shard
                | sharded(f"{model}/consolidated", value)
            )
        case "save_pretrained":
            return sharded(f"step-{step}", value)


def write(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content)


def checkpoint(folder, trainer, step, value=0):
    for name, content in writes(trainer, step, value).items():
        write(folder, name, content)
    if trainer == "NeMo-RL":
        (folder / f"tmp_step_{step}").rename(folder / f"step_{step}")


def rollouts(folder, step, text="an answer", rows=2):
    row = {"input": "a question", "output": text, "gts": 7, "score": 0.5, "step": step}
    write(folder, f"rollouts/{step}.jsonl", (json.dumps(row) + "\n").encode() * rows)
