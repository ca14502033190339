"""Reading the JSON Lines files in which trainers dump each step's rollouts, while they are written."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from holdlight import columns

# verl's and NeMo-RL's. NeMo-RL's val_data_stepN.jsonl is evaluation, whose prompts may be frozen cases.
_NAME = re.compile(r"(?:train_data_step)?(\d{1,18})\.jsonl")
_TEXTS = (("input", "output"), ("prompt", "completion"))
_REWARDS = ("score", "reward", "rewards")
NOT_PARTS = {"step", "gts", "uid", "idx", "request_id", "input_lengths", "sample_loss_mask", "advantage"}
_PADDING_UID = re.compile(r"pad[0-9a-f]{32}")
# The end of a turn that went through a chat template: the header of the reply, and perhaps of its reasoning.
_OPENS_A_REPLY = re.compile(
    r"(?i)([>|\uff5c](assistant|model)([|\uff5c]>)?|\[/INST\]|\nAssistant:)\s*(<[^<>]*>\s*)*$"
)
# Little enough to travel as one upload, which is stored whole or not at all.
BATCH_BYTES = 2**20

log = logging.getLogger("holdlight")


@dataclass(frozen=True)
class Batch:
    """Some of a file's rollouts."""

    columns: dict[str, Any]
    """The keywords of `Run.rollouts`. Empty where no row was a rollout."""
    end: int
    """How much of the file has been read."""


def step_of(file: Path) -> int | None:
    named = _NAME.fullmatch(file.name)
    return int(named[1]) if named else None


def read_batches(file: Path, start: int = 0) -> Iterator[Batch]:
    """From byte `start` on. A last line that is still being written is left for the next call."""
    with file.open("rb") as lines:
        lines.seek(start)
        rows: list[dict[str, Any]] = []
        end, warned = start, False
        for line in lines:
            if end > start and end - start + len(line) > BATCH_BYTES:
                yield Batch(as_columns(rows), end)
                rows, start = [], end
            try:
                if line.strip() and not _is_padding(row := json.loads(line)):
                    rows.append(rollout(row))
            except (ValueError, TypeError, RecursionError) as error:
                if not (line.endswith(b"\n") or b"\r" in line):
                    break
                if not warned:
                    log.warning(
                        "holdlight: %s: lines like that at byte %d are left out: %s", file, end, error
                    )
                    warned = True
            end += len(line)
        if end > start:
            yield Batch(as_columns(rows), end)


def rollout(row: Any) -> dict[str, Any]:
    """A row's `prompt`, `completion`, `reward` and `parts`. Its other numbers are the parts."""
    if not isinstance(row, dict):
        raise ValueError("a rollout is a JSON object")
    if isinstance(row.get("content"), list) and row["content"]:
        # NeMo-RL writes a batch of one, whose content is the text of each turn.
        row = {key: value[0] for key, value in row.items() if isinstance(value, list) and value}
        turns = [str(turn) for turn in columns.copy_texts("content", row["content"])]
        asked = _prompt_turns(turns)
        row |= {"prompt": "\n".join(turns[:asked]), "completion": "\n".join(turns[asked:])}
    keys = next((pair for pair in _TEXTS if row.keys() >= set(pair)), None)
    if keys is None:
        raise ValueError("a rollout has the keys input and output, or prompt and completion")
    prompt, completion = columns.copy_texts(" and ".join(keys), [row[key] for key in keys])
    reward_key = next((key for key in _REWARDS if key in row), "reward")
    [reward] = columns.copy_numbers(reward_key, [row.get(reward_key)])
    parts = {
        key: value
        for key, value in row.items()
        if isinstance(value, int | float)
        and abs(value) < 1e300
        and key != reward_key
        and key not in NOT_PARTS
    }
    return {"prompt": prompt, "completion": completion, "reward": reward, "parts": parts}


def _is_padding(row: Any) -> bool:
    """verl fills a batch up with empty rows of reward 0, which it leaves out of its own metrics."""
    return isinstance(row, dict) and bool(_PADDING_UID.match(str(row.get("uid"))))


def _prompt_turns(turns: Sequence[str]) -> int:
    """How many of NeMo-RL's turns, which have no roles, come before the model's first reply."""
    if not turns:
        raise ValueError("its content has no turns")
    for place, turn in enumerate(turns[:-1], 1):
        if _OPENS_A_REPLY.search(turn[-200:]):
            return place
    # Each reply is followed by the environment's, so an even count has a system turn.
    return 2 if len(turns) > 2 and len(turns) % 2 == 0 else 1


def as_columns(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    if not rows:
        return {}
    names = dict.fromkeys(name for row in rows for name in row["parts"])
    return {
        "prompts": [row["prompt"] for row in rows],
        "completions": [row["completion"] for row in rows],
        "rewards": [row["reward"] for row in rows],
        "parts": {name: [row["parts"].get(name) for row in rows] for name in names},
    }
