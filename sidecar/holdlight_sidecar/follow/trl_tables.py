"""The tables that TRL writes with `log_completions=True`: its latest batch, at each logging step."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from holdlight.integrations import layouts
from holdlight.integrations.rollout_files import Batch, as_columns, rollout


def training_tables(folder: Path, checkpoints: Sequence[layouts.Saved]) -> Iterator[tuple[int, Path]]:
    """TRL writes evaluation batches to the same files, and their prompts may be frozen cases.

    So a table counts only once a later checkpoint's history shows that the run has not evaluated.
    """
    ours = [each for each in checkpoints if each.layout is layouts.TRANSFORMERS]
    if not ours or not (folder / "completions").is_dir():
        return
    latest = max(ours, key=lambda each: each.step)
    try:
        state = latest.folder / "trainer_state.json"
        if _has_evaluated(state, state.stat().st_mtime_ns):
            return
    except (OSError, ValueError):  # still being saved
        return
    for file in (folder / "completions").glob("*.parquet"):
        named = re.fullmatch(r"completions_(\d+)\.parquet", file.name)
        if named and int(named[1]) <= latest.step:
            yield int(named[1]), file


def read_batches(file: Path, _start: int) -> Iterator[Batch]:
    import pyarrow.parquet as pq  # only this trainer's users wait for the import

    size = file.stat().st_size
    table = pq.read_table(file)
    rows = [rollout(row) for row in table.to_pylist()]
    # The functions' weights are in no file but a pickle, so only a lone function's part is the reward.
    names = {name for row in rows for name in row["parts"]}
    for row in rows if len(names) == 1 else ():
        row["reward"] = next(iter(row["parts"].values()), math.nan)
    yield Batch(as_columns(rows), size)


@lru_cache(maxsize=1)
def _has_evaluated(state: Path, _modified_ns: int) -> bool:
    history = json.loads(state.read_bytes()).get("log_history", ())
    return any(key.startswith("eval_") for logged in history for key in logged)
