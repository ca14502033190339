"""Sampling rollouts from files that a trainer, or `holdlight log export`, has already written."""

import json
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from holdlight.integrations import rollout_files
from holdlight_sidecar.causes.sample import FULL, Sample, Sampler
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs import cells
from holdlight_sidecar.inputs.chunk import Chunk, column_key, is_blank
from holdlight_sidecar.inputs.json_rows import has_json_lines
from holdlight_sidecar.inputs.table import explained, read_table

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
MAX_FILES = 256
# JSON Lines past this size are read only at some places, and no more than the second size in all.
WHOLE_BYTES, SCANNED_BYTES = 32 * 2**20, 768 * 2**20
_PLACES = 96
_COMPLETION_KEY = re.compile(rb'"(?:completion|output|response)"\s*:')


def sample_files(
    paths: Sequence[Path], run: str | None = None, on_progress: Callable[[float], None] = lambda _: None
) -> Sample:
    """`paths` are files, or folders of one file a step. `run` chooses among the runs of an export."""
    files = [file for path in paths for file in (_step_files(path) if path.is_dir() else [path])]
    with explained(files[0]):
        sizes = {file: file.stat().st_size for file in files}
    total = sum(sizes.values())
    if all(_step_of(file) is not None for file in files):
        most = min(
            MAX_FILES * (1 if total > WHOLE_BYTES else 8), max(24, SCANNED_BYTES * len(files) // (total + 1))
        )
        files = [files[place] for place in _spread(len(files), most)]
        total = sum(sizes[file] for file in files)
    table, done = _Table(run), 0
    for file in files:
        with explained(file):
            is_large = total > WHOLE_BYTES and file.suffix.lower() in (".jsonl", ".ndjson", ".json")
            if is_large and has_json_lines(file):
                chunks = _some_lines(file, sizes[file] / total)
            else:
                chunks = read_table(file, _KNOWN) if sizes[file] or len(files) == 1 else iter(())
            for chunk in chunks:
                table.add(file, chunk)
        done += sizes[file]
        on_progress(done / max(1, total))
    if len(table.runs) > 1 if run is None else run not in table.runs:
        names = ", ".join(sorted(table.runs)[:20]) or "none"
        raise InputError(f"{paths[0]}: choose one of its runs with --run; they are: {names}")
    return table.sampler.sample(rewards_are_advantages=table.only_advantages)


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
        " for a sidecar's folder, name a run and give --data"
    )


def _spread(count: int, most: int) -> list[int]:
    """Evenly spaced places, the first and the last among them."""
    return sorted({round(place * (count - 1) / (most - 1)) for place in range(most)})


def _some_lines(file: Path, share: float) -> Iterator[Chunk]:
    """Whole groups from places all through a file that is `share` of the input. Only those are decoded."""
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
            rows, left, bytes_left = (
                {},
                1.5 * FULL.rollouts * share / places,
                2 * FULL.characters * share / places,
            )
            for key in ordered:
                if left <= 0 or bytes_left <= 0:
                    break
                rows |= {at: _decoded(file, at, line) for at, line in groups[key]}
                left -= min(8, len(groups[key]))
                bytes_left -= sum(min(len(line), 16_000) for _, line in groups[key][:8])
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


class _Table:
    """Hands the rows of any number of files to one sampler."""

    def __init__(self, run: str | None) -> None:
        self.sampler = Sampler()
        self.runs: set[str] = set()
        self.only_advantages = False
        self._run = run

    def add(self, file: Path, chunk: Chunk) -> None:
        columns = _from_nemo(chunk) or chunk.columns
        keys = {column_key(name): name for name in columns}
        found = {
            role: name
            for role, names in _COLUMNS.items()
            for name in [keys[key] for key in map(column_key, names) if key in keys][:1]
        }
        step = _step_of(file)
        for role in ("prompt", "completion") if step is not None else ("step", "prompt", "completion"):
            if role not in found:
                raise InputError(
                    f"{file}: has no column {role} among {', '.join(list(columns)[:20])};"
                    " a table of rollouts has step, prompt, completion and reward"
                )
        # TRL logs each part and the advantage, but not their weighted sum.
        self.only_advantages |= "reward" not in found and "advantage" in found
        found["reward"] = found.get("reward") or found.get("advantage", "")
        others = [name for key, name in keys.items() if key not in _NOT_PARTS and not _ID.search(name)]
        size = len(chunk.numbers)

        def values(name: str | None, rows: Sequence[int] | None = None) -> Sequence[Any]:
            column = columns.get(name or "", [None] * (size if rows is None else 0))
            if isinstance(column, Sequence):
                return column if rows is None else [column[row] if column else None for row in rows]
            listed: list[Any] = (
                column if rows is None else column.take(pa.array(rows, pa.int64()))
            ).to_pylist()
            return listed

        rows = self._wanted(columns, found, size)
        names = [found.get(role) for role in ("run", "step", "prompt", "completion", "reward", "parts")]
        for row, cell in zip(
            rows, zip(*(values(name, rows) for name in [*names, *others]), strict=True), strict=True
        ):
            run, at, prompt, completion, reward, parts, *extra = cell
            if run is not None:
                self.runs.add(str(run))
            if prompt is None or (self._run is not None and str(run) != self._run):
                continue
            column = found.get("step")
            try:
                if (
                    at := at if type(at) is int and 0 <= at < 2**62 else cells.step(at)
                ) is None and step is None:
                    if is_blank(prompt) and is_blank(completion):
                        continue
                    raise ValueError("is blank; give every rollout its step")
                column = found["reward"]
                reward = reward if type(reward) is float else cells.number(reward, chunk.decimal_comma)
            except ValueError as error:
                raise InputError(f"{file}, {chunk.place(row)}, column {column}: {error}") from None
            numbers = _numbers([*_items(parts), *zip(others, extra, strict=True)], chunk)
            self.sampler.add(
                at if at is not None else step or 0, _text(prompt), _text(completion), reward, numbers
            )

    def _wanted(self, columns: Any, found: dict[str, str], size: int) -> Sequence[int]:
        """Most rows of a large Parquet file are dropped here, before they become Python objects."""
        prompts, steps = columns[found["prompt"]], columns.get(found.get("step"))
        is_plain = isinstance(prompts, pa.Array) and isinstance(steps, pa.Array)
        if not (is_plain and pa.types.is_integer(steps.type) and "string" in str(prompts.type)[-6:]):
            return range(size)
        if isinstance(runs := columns.get(found.get("run")), pa.Array):
            self.runs |= set(map(str, runs.unique().drop_null().to_pylist()))
        encoded = prompts.dictionary_encode()
        table = pa.table({"step": steps, "prompt": encoded.indices, "row": pa.arange(0, size)})
        groups = (
            table.drop_null().group_by(["step", "prompt"], use_threads=False).aggregate([("row", "list")])
        )
        texts = encoded.dictionary.take(groups["prompt"]).to_pylist()
        wanted = self.sampler.wanted(groups["step"].to_pylist(), texts)
        rows: list[int] = pc.list_flatten(groups["row_list"].filter(pa.array(wanted, pa.bool_()))).to_pylist()
        return rows + pc.indices_nonzero(steps.is_null()).to_pylist()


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
