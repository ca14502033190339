"""Small checkpoints, and what became of them at a sidecar."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file


def save(folder, seed=0, megabytes=0.01):
    """Returns the files' contents by name."""
    folder.mkdir(parents=True, exist_ok=True)
    values = np.random.default_rng(seed).random(int(megabytes * 2**18), np.float32)
    save_file({"weight": values}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"seed": seed}))
    return contents(folder)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def outcomes(sidecar, run_id):
    """By step: the files that the sidecar has, a failure's reason, or None while they are awaited."""
    sql = """
        SELECT step, coalesce(detail -> 'checkpoint', detail::JSON) AS checkpoint FROM events
        WHERE run_id = ? AND kind IN ('checkpoint_announced', 'checkpoint_arrived') ORDER BY seq
    """
    latest = {row["step"]: json.loads(row["checkpoint"]) for row in sidecar.sql(sql, run_id)}
    return {
        step: None
        if each["awaited"]
        else each["failure"] or contents(sidecar.data / "checkpoints" / each["folder"])
        for step, each in latest.items()
    }


def saved_seed(folder):
    """The seed with which `save` made the checkpoint in this folder."""
    return json.loads(Path(folder, "config.json").read_text())["seed"]
