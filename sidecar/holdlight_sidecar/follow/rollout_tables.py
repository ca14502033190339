"""Sampling rollouts from files that a trainer, or `holdlight log export`, has already written."""

import ast
import json
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from holdlight.integrations import rollout_files
from holdlight_sidecar.causes.replies import MAX_REPLY_CHARACTERS
from holdlight_sidecar.causes.sample import FULL, THINNED_GROUP, Sample, Sampler
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs import cells
from holdlight_sidecar.inputs.cells import Chunk, column_key, is_blank
from holdlight_sidecar.inputs.json_rows import has_json_lines
from holdlight_sidecar.inputs.table import arrow_chunk, explained, read_table

T = TypeVar("T")

# Each column's names in the files of Holdlight, TRL, verl and others, the first that is present counting.
_COLUMNS = {
    "step": ("step", "global_step", "iteration"),
    "prompt": ("prompt", "input", "question"),
    "completion": ("completion", "output", "response", "messages", "transcript"),
    "reward": ("reward", "score", "rewards", "total_reward"),
    "advantage": ("advantage",),
    "parts": ("parts",),
    "run": ("run",),
}
_KNOWN = [name for names in _COLUMNS.values() for name in names]
_NOT_PARTS = {
    *map(column_key, [*_KNOWN, *rollout_files.NOT_PARTS, "seq", "position", "seed", "epoch", "rank"])
}
_ID = re.compile(r"(^|[\s_-])(id|idx|index)$", re.IGNORECASE)
_TRL_TABLE = re.compile(r"completions_(\d{1,18})\.parquet")
MAX_FILES, MIN_PIECES = 256, 24
# Input past the first size is sampled before it is decoded, and about the second size of it is looked at.
WHOLE_BYTES, SCANNED_BYTES = 16 * 2**20, 768 * 2**20
# Parquet is slower to look through, since it must be unpacked.
UNPACKED_BYTES = SCANNED_BYTES // 2
_PLACES = 96
_COMPLETION_KEY = re.compile(rb'"(?:completion|output|response)"\s*:')


def sample_files(
    paths: Sequence[Path], run: str | None = None, on_progress: Callable[[float], None] = lambda _: None
) -> Sample:
    """`paths` are files, or folders of one file a step. `run` chooses among the runs of an export."""
    files = [file for path in paths for file in (_step_files(path) if path.is_dir() else [path])]
    sizes = {}
    for file in files:
        with explained(file):
            sizes[file] = file.stat().st_size
    if (total := sum(sizes.values())) > WHOLE_BYTES and None not in map(_step_of, files):
        most = min(MAX_FILES, max(MIN_PIECES, SCANNED_BYTES * len(files) // total))
        files = [files[place] for place in _spread(len(files), most)]
        total = sum(sizes[file] for file in files)
    rollouts, done = _Rollouts(run), 0
    for file in files:
        # One run's rows could be anywhere, so to find them all is read.
        share = sizes[file] / total if total > WHOLE_BYTES and run is None else None
        with explained(file):
            for chunk in _chunks(file, share) if sizes[file] or len(files) == 1 else ():
                rollouts.add(file, chunk)
        done += sizes[file]
        on_progress(done / max(1, total))
    if len(rollouts.runs) > 1 if run is None else run not in rollouts.runs:
        names = ", ".join(sorted(rollouts.runs)[:20]) or "none"
        raise InputError(f"{paths[0]}: choose one of its runs with --run; they are: {names}")
    return rollouts.sampler.sample(rewards_are_advantages=rollouts.only_advantages)


def _chunks(file: Path, share: float | None) -> Iterator[Chunk]:
    """All of a file's rows or, where it is `share` of a large input, whole groups from all through it."""
    suffix = file.suffix.lower()
    if share and suffix == ".parquet":
        return _some_rows(file, share)
    if share and suffix in (".jsonl", ".ndjson", ".json") and has_json_lines(file):
        return _some_lines(file, share)
    return read_table(file, _KNOWN)


def _step_of(file: Path) -> int | None:
    return int(named[1]) if (named := _TRL_TABLE.fullmatch(file.name)) else rollout_files.step_of(file)


def _step_files(folder: Path) -> list[Path]:
    """TRL's tables are in a folder inside the one that its users name."""
    for place in (folder, folder / "completions"):
        with explained(place):
            files = sorted(place.iterdir()) if place.is_dir() else []
        if named := {file: step for file in files if (step := _step_of(file)) is not None}:
            return sorted(named, key=named.__getitem__)
    if tables := [file for file in sorted(folder.iterdir()) if file.suffix in (".jsonl", ".parquet", ".csv")]:
        return tables
    raise InputError(
        f"{folder}: has no tables of rollouts, such as 1.jsonl or completions_00001.parquet;"
        " to ask about a logged run, give its name and --data"
    )


def _spread(count: int, most: int) -> list[int]:
    """Evenly spaced places, the first and the last among them."""
    return sorted({round(place * (count - 1) / (most - 1)) for place in range(most)})


def _filling(groups: Iterable[Sequence[tuple[T, int]]], share: float) -> Iterator[T]:
    """The rows of as many groups as fill `share` of a sample, and a little more. Each row has its size."""
    rows_left, characters_left = 1.25 * FULL.rollouts * share, 1.5 * FULL.characters * share
    for group in groups:
        if rows_left <= 0 or characters_left <= 0:
            return
        yield from (row for row, _ in group)
        rows_left -= len(group[:THINNED_GROUP])
        characters_left -= sum(min(size, MAX_REPLY_CHARACTERS) for _, size in group[:THINNED_GROUP])


def _some_rows(path: Path, share: float) -> Iterator[Chunk]:
    """Only the chosen rows of a Parquet file become Python objects."""
    with pa.OSFile(str(path)) as source:
        file = pq.ParquetFile(source, pre_buffer=False)
        pieces = [file.metadata.row_group(place) for place in range(file.num_row_groups)]
        size, rows = sum(piece.total_byte_size for piece in pieces), file.metadata.num_rows
        if not rows:
            return
        chosen = _spread(len(pieces), max(MIN_PIECES, int(len(pieces) * UNPACKED_BYTES * share / size)))
        share_of_row = share / sum(pieces[place].num_rows for place in chosen)
        names = _column_names(path, file.schema_arrow.names)
        for place in chosen:
            first = 1 + sum(piece.num_rows for piece in pieces[:place])
            for batch in file.iter_batches(min(2**15, max(2**10, 2**25 * rows // size)), [place]):
                groups = _groups(batch, names.get("step"), names["prompt"])
                sized = ([(row, size // rows) for row in group] for group in groups)
                kept = list(_filling(sized, share_of_row * len(batch)))
                yield replace(
                    arrow_chunk(batch.take(kept), 0, "Parquet"), numbers=[first + row for row in kept]
                )
                first += len(batch)


def _groups(batch: pa.RecordBatch, step: str | None, prompt: str) -> Iterator[list[int]]:
    """The rows of each group, in an order that has nothing to do with what is in them."""
    prompts = batch[prompt]
    if pa.types.is_nested(prompts.type):
        prompts = pa.array(map(str, prompts.to_pylist()), pa.large_string())
    keys = {"step": batch[step] if step else pa.nulls(len(batch), pa.int8()), "prompt": prompts}
    table = pa.table(keys | {"row": np.arange(len(batch))})
    groups = table.group_by(list(keys), use_threads=False).aggregate([("row", "list")])["row_list"]
    return (groups[place].as_py() for place in np.random.default_rng(0).permutation(len(groups)).tolist())


def _some_lines(file: Path, share: float) -> Iterator[Chunk]:
    """Only the chosen lines of JSON Lines are decoded. A file of one step is scanned whole."""
    size = file.stat().st_size
    places = 1 if _step_of(file) is not None else math.ceil(_PLACES * share)
    span = size if places == 1 else min(size, int(SCANNED_BYTES * share)) // places
    with file.open("rb", buffering=2**20) as lines:
        for place in range(places):
            at = start = lines.seek((size - span) * place // max(1, places - 1))
            at += len(lines.readline()) if start else 0
            # What comes before the completion is the same for a group's lines, wherever in the step they are.
            groups = defaultdict(list)
            while at <= start + span and (line := lines.readline()):
                if line.strip():
                    key = _COMPLETION_KEY.search(line)
                    groups[zlib.crc32(line[: key.start()]) if key else at].append((at, line))
                at += len(line)
            # Where lines have nothing in common, neighbours are the best guess at a group.
            ordered = sorted(groups, key=lambda key: key if len(groups[key]) > 1 else math.inf)
            sized = ([(entry, len(entry[1])) for entry in groups[key]] for key in ordered)
            rows = {at: _decoded(file, at, line) for at, line in _filling(sized, share / places)}
            names = dict.fromkeys(name for row in rows.values() for name in row)
            if names:
                columns = {name: [row.get(name) for row in rows.values()] for name in names}
                yield Chunk(columns, list(rows), "the line at byte", "JSON lines")


def _decoded(file: Path, at: int, line: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(line).items())
    except (ValueError, AttributeError, RecursionError):
        if not line.endswith(b"\n"):  # The trainer is still writing it.
            return {}
        raise InputError(f"{file}, the line at byte {at}: not a JSON object; correct it there") from None


def _column_names(file: Path, names: Sequence[str]) -> dict[str, str]:
    """The file's own name for each of the columns that it has."""
    keys = {column_key(name): name for name in names}
    found = {
        role: keys[key]
        for role, spellings in _COLUMNS.items()
        for key in map(column_key, reversed(spellings))
        if key in keys
    }
    for role in ("prompt", "completion") if _step_of(file) is not None else ("step", "prompt", "completion"):
        if role not in found:
            raise InputError(
                f"{file}: has no column {role} among {', '.join(names[:20])};"
                " a table of rollouts has step, prompt, completion and reward"
            )
    return found


class _Rollouts:
    """Hands the rows of any number of files to one sampler."""

    def __init__(self, run: str | None) -> None:
        self.sampler = Sampler()
        self.runs: set[str] = set()
        self.only_advantages = False
        self._run = run

    def add(self, file: Path, chunk: Chunk) -> None:
        chunk = replace(chunk, columns=_from_nemo(chunk) or chunk.columns)
        names = _column_names(file, list(chunk.columns))
        # TRL logs each part and the advantage, but not their weighted sum.
        if "reward" not in names and "advantage" in names:
            names["reward"], self.only_advantages = names["advantage"], True
        others = [
            name for name in chunk.columns if column_key(name) not in _NOT_PARTS and not _ID.search(name)
        ]
        file_step = _step_of(file)
        for place, row in chunk.records():
            run, step, prompt, completion, reward, parts = (
                row.get(names.get(role, ""))
                for role in ("run", "step", "prompt", "completion", "reward", "parts")
            )
            self.runs |= set() if run is None else {str(run)}
            if prompt is None or self._run not in (None, str(run)):  # The log may have kept no text.
                continue
            column = "step"
            try:
                if not (type(step) is int and 0 <= step < 2**62):
                    step = file_step if is_blank(step) else cells.step(step)
                if step is None:
                    raise ValueError("is blank; give every rollout its step")
                column = "reward"
                reward = reward if type(reward) is float else cells.number(reward, chunk.decimal_comma)
            except ValueError as error:
                raise InputError(f"{file}, {place}, column {names[column]}: {error}") from None
            numbers = _numbers([*_items(parts), *((name, row[name]) for name in others)], chunk)
            self.sampler.add(step, _text(prompt), _text(completion), reward, numbers)


def _from_nemo(chunk: Chunk) -> dict[str, Any] | None:
    """NeMo-RL writes each rollout as a batch of one, with the text of each turn under `content`."""
    if "content" not in chunk.columns or "rewards" not in chunk.columns:
        return None
    try:
        rows = [
            rollout_files.rollout(json.loads(json.dumps(row, default=float))) for _, row in chunk.records()
        ]
    except (ValueError, TypeError):
        return None
    return {key: [row[key] for row in rows] for key in ("prompt", "completion", "reward", "parts")}


def _text(cell: object) -> str:
    if isinstance(cell, str) and cell.startswith("[{'"):  # This is how a data frame writes messages to CSV.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            cell = ast.literal_eval(cell)
    if cell is None or isinstance(cell, str):
        return cell or ""
    if isinstance(cell, list | dict):
        return json.dumps([cell] if isinstance(cell, dict) else cell, ensure_ascii=False, default=str)
    return str(cell)


def _items(parts: Any) -> list[tuple[str, Any]]:
    """An export has the parts as a map, an object, or in CSV the JSON text of one."""
    try:
        return list(dict(json.loads(parts) if isinstance(parts, str) else parts or ()).items())
    except (ValueError, TypeError):
        return []


def _numbers(items: Sequence[tuple[str, Any]], chunk: Chunk) -> dict[str, float]:
    """Every other number of a row is a part of its reward. In CSV, numbers come as text."""
    numbers = {}
    for name, cell in items:
        try:
            if isinstance(cell, int | float | Decimal):
                numbers[name] = float(cell)
            elif (
                isinstance(cell, str)
                and len(cell) < 32
                and "JSON" not in chunk.layout
                and chunk.layout != "Parquet"
            ):
                numbers[name] = cells.number(cell, chunk.decimal_comma)
        except (ValueError, OverflowError):
            continue
    return numbers
