"""The tables that TRL writes with `log_completions=True`: its latest batch, at each logging step."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from holdlight.integrations import layouts
from holdlight.integrations.rollout_files import Batch


@dataclass(frozen=True)
class History:
    """What the metrics in a checkpoint's `trainer_state.json` say about the tables."""

    has_evaluated: bool
    functions: tuple[str, ...]
    """The columns that are reward functions. Others, whatever their names, come from `log_extra`."""
    weights: tuple[float, ...] | None


def training_tables(
    folder: Path, checkpoints: Sequence[layouts.Saved]
) -> Iterator[tuple[int, Path, History]]:
    """TRL writes evaluation batches to the same files, and their prompts may be frozen cases.

    So a table counts only once a later checkpoint's history shows that the run has not evaluated.
    """
    ours = [each for each in checkpoints if each.layout is layouts.TRANSFORMERS]
    if not ours or not (folder / "completions").is_dir():
        return
    latest = max(ours, key=lambda each: each.step)
    try:
        state = latest.folder / "trainer_state.json"
        history = _history(state, state.stat().st_mtime_ns)
    except (OSError, ValueError):  # still being saved
        return
    for file in () if history.has_evaluated else (folder / "completions").glob("*.parquet"):
        named = re.fullmatch(r"completions_(\d+)\.parquet", file.name)
        if named and int(named[1]) <= latest.step:
            yield int(named[1]), file, history


def read_batches(file: Path, history: History) -> Iterator[Batch]:
    import pyarrow.parquet as pq  # only this trainer's users wait for the import

    size = file.stat().st_size
    table = pq.read_table(file).to_pydict()
    if not table.keys() >= {"prompt", "completion"}:
        raise ValueError("it has no columns prompt and completion")
    parts = {name: np.array(table[name], float) for name in history.functions if name in table}
    rewards = None
    if history.weights and len(parts) == len(history.weights):
        values = np.column_stack(list(parts.values()))
        rewards = np.where(np.isnan(values).all(axis=1), np.nan, np.nansum(values * history.weights, axis=1))
    texts = {f"{name}s": list(map(_text, table[name])) for name in ("prompt", "completion")}
    yield Batch(texts | {"rewards": rewards, "parts": parts} if table["prompt"] else {}, size)


def _text(cell: Any) -> Any:
    """Messages with different keys, as in a chat with tool calls, are each stored as JSON."""
    if isinstance(cell, list):
        return [json.loads(message) if isinstance(message, str) else message for message in cell]
    return cell


@lru_cache(maxsize=1)
def _history(state: Path, _modified_ns: int) -> History:
    logs = json.loads(state.read_bytes()).get("log_history", ())
    keys = dict.fromkeys(key for logged in logs for key in logged)
    named = [found for key in keys if (found := re.fullmatch("rewards/(.+)/mean", key))]
    columns = [*(found[0] for found in named), "reward"]
    means = np.array([[logged.get(key) for key in columns] for logged in logs], float).reshape(
        -1, len(columns)
    )
    return History(
        has_evaluated=any(key.startswith("eval_") for key in keys),
        functions=tuple(found[1] for found in named),
        weights=_weights(means[np.isfinite(means).all(axis=1)]) if named else None,
    )


def _weights(means: np.ndarray) -> tuple[float, ...] | None:
    """The functions' weights, from rows of each one's mean and then the mean reward.

    They are saved only in a pickle. So they are the default of 1, or else the one solution, if either
    explains every row.
    """
    parts, rewards = means[:, :-1], means[:, -1]
    rows, functions = parts.shape
    candidates = [np.ones(functions)] if rows else []
    if rows > functions and np.linalg.matrix_rank(parts, tol=1e-3) == functions:
        candidates.append(np.linalg.lstsq(parts, rewards)[0].round(5))
    for weights in candidates:
        if np.allclose(parts @ weights, rewards, rtol=1e-4, atol=1e-5):
            return tuple(weights.tolist())
    return (1.0,) if functions == 1 else None
