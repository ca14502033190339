"""Score tables: `case_id` and `score`, and perhaps `run`, `step`, `set`, `slice`, `cluster` and more."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unicodedata import normalize

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs import cells
from holdlight_sidecar.inputs.cells import Chunk, column_key
from holdlight_sidecar.inputs.table import read_table
from holdlight_sidecar.scores.case_scores import CaseScores, sample_table

# Passed over, these would make different runs or steps look like samples of one read.
_LOOKALIKES = {
    **dict.fromkeys(["run_id", "run_name", "model", "model_name", "seed"], "run"),
    **dict.fromkeys(["steps", "global_step", "checkpoint", "ckpt", "iteration", "epoch"], "step"),
}
_COLUMNS = ("run", "step", "set", "case_id", "score", "slice", "cluster", "reward", "tokens", *_LOOKALIKES)
_PARSERS: dict[str, Callable[[object], Hashable]] = {"step": cells.step, "case_id": cells.case_id}
T = TypeVar("T")
Codes = NDArray[np.int32]

MAX_CELLS_PER_RUN = 200_000_000
DEFAULT_RUN = "run"
_STRAY = 4
"""Rows may have strayed from a run that has at least this many times as many."""
# Rows wait compressed until their run is asked for: steps and cases repeat, so they shrink to little.
_PACKED = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)


@dataclass(frozen=True)
class RunScores:
    """Run scores are one run's reads of one set, as the matrix that the hold rule goes through."""

    name: str
    steps: NDArray[np.int64]
    """Ascending."""
    case_ids: list[str]
    """In an order that does not depend on the order of the rows."""
    scores: NDArray[np.float64]
    """[reads, cases]: the mean of the scored samples; NaN if there is none."""
    samples: NDArray[np.int32]
    """[reads, cases]: rows present, scored or not."""
    slices: list[str | None] | None
    clusters: list[str | None] | None
    rewards: NDArray[np.float64] | None
    """[reads]: the mean training reward; NaN if there is none."""
    tokens: NDArray[np.float64] | None
    """[reads, cases]: what the samples took together."""


class _ScoreColumns:
    """These are one chunk of a table as arrays. Python sees each distinct value once, not each row."""

    def __init__(self, chunk: Chunk, path: Path) -> None:
        self._chunk, self._path = chunk, path
        self._columns: dict[str, pa.Array] = {}
        for role in _COLUMNS:
            found = [name for name in chunk.columns if column_key(name) == column_key(role)]
            if _LOOKALIKES.get(role) in self._columns:
                continue
            if len(found) > 1:
                raise InputError(f"{path}: {' and '.join(map(repr, found))} both mean {role}; rename one")
            if found:
                self._columns[role] = _as_arrow(chunk.columns[found[0]])
            elif role in ("case_id", "score"):
                raise InputError(
                    f"{path}, {chunk.place(0)}: no {role} column among "
                    f"{', '.join(name[:40] for name in list(chunk.columns)[:20])}; a score table has "
                    "a header with the columns case_id and score, and may have run, step and set"
                )

    def __contains__(self, role: str) -> bool:
        return role in self._columns

    def place(self, row: int) -> str:
        return self._chunk.place(row)

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self._path}, {self.place(row)}: {problem}")

    def by_set(self) -> Iterator[tuple[str | None, "_ScoreColumns"]]:
        """Each set's name and rows."""
        names: dict[Any, int] = {}
        codes = self.codes("set", names)
        for name, code in names.items():
            part = copy(self)
            if len(names) > 1:
                rows = np.flatnonzero(codes == code)
                part._chunk = replace(self._chunk, numbers=np.take(self._chunk.numbers, rows).tolist())
                part._columns = {role: column.take(rows) for role, column in self._columns.items()}
            yield name, part

    def codes(self, role: str, codebook: dict[Hashable, int]) -> Codes:
        """Each row's number in `codebook`, which grows. A blank is None there."""
        if role not in self:
            return np.full(len(self._chunk.numbers), codebook.setdefault(None, len(codebook)), np.int32)
        values, indices = self._distinct(role, _PARSERS.get(role, cells.label))
        return np.array([codebook.setdefault(value, len(codebook)) for value in values], np.int32).take(
            indices
        )

    def numbers(self, role: str) -> NDArray[np.float64]:
        column = self._columns[role]
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            plain: NDArray[np.float64] = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
            if not np.isinf(plain).any():
                return plain
        values, indices = self._distinct(role, partial(cells.number, decimal_comma=self._chunk.decimal_comma))
        return np.array(values, np.float64).take(indices)

    def counts(self, role: str) -> NDArray[np.float64]:
        values, indices = self._distinct(role, partial(cells.count, decimal_comma=self._chunk.decimal_comma))
        return np.array(values, np.float64).take(indices)

    def _distinct(self, role: str, parse: Callable[[object], T]) -> tuple[list[T], Codes]:
        column = self._columns[role]
        if pa.types.is_nested(column.type):
            row = int(np.argmax(column.is_valid()))
            raise self.error(row, f"{role} is a list or an object; give one value on each row")
        encoded = column.dictionary_encode(null_encoding="encode")
        indices = encoded.indices.to_numpy()
        values = []
        for index, cell in enumerate(encoded.dictionary.to_pylist()):
            try:
                values.append(parse(cell))
            except ValueError as error:
                raise self.error(int(np.argmax(indices == index)), f"{role} {error}") from None
        return values, indices


def _as_arrow(column: Any) -> pa.Array:
    if not isinstance(column, Sequence):
        return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    with suppress(pa.ArrowException, UnicodeError):
        return pa.array(column, pa.string())
    if any(isinstance(cell, list | dict) for cell in column):
        return pa.array([[] if isinstance(cell, list | dict) else None for cell in column])  # Refused on use.
    labels = map(cells.label, column)
    return pa.array([text and text.encode(errors="backslashreplace") for text in labels], pa.string())


class ScoreTable:
    """A score table holds one set's rows of a score file.

    Without those columns, the set is named "", the one run is named "run" and its one step is 0.
    """

    def __init__(self, path: Path, set_name: str = "") -> None:
        self.path, self.set_name = path, set_name
        self.rows = 0
        self._codebooks: dict[str, dict[Any, int]] = defaultdict(dict)
        self._pieces: dict[int, list[bytes]] = defaultdict(list)
        self._groups: dict[str, dict[int, int]] = {"slice": {}, "cluster": {}}
        self._sizes: Counter[int] = Counter()
        self._first_places: dict[int, str] = {}

    @property
    def names(self) -> list[str]:
        """The runs, in order of first appearance."""
        return list(self._run_codes())

    def run(self, name: str) -> RunScores:
        """Unpacks one run, so that only one need be in memory at a time."""
        codes = self._run_codes()
        if name not in codes:
            raise InputError(f"{self.path}: has no run {name!r}; choose from {', '.join(list(codes)[:30])}")
        rows = self._rows(codes[name])
        steps, _, read = self._axis("step", rows["step"].to_numpy())
        case_ids, case_codes, case = self._axis("case_id", rows["case_id"].to_numpy())
        shape = len(steps), len(case_ids)
        if shape[0] * shape[1] > MAX_CELLS_PER_RUN:
            raise InputError(
                f"{self.path}: run {name!r} has {shape[0]:,} steps of {shape[1]:,} cases, past the limit of "
                f"{MAX_CELLS_PER_RUN:,} cells; check that a case keeps its id from step to step"
            )
        cell, tokens = read * shape[1] + case, None
        scores, samples = _means(cell, rows["score"].to_numpy(), shape[0] * shape[1])
        if "tokens" in rows.column_names:
            counts = np.nan_to_num(rows["tokens"].to_numpy())
            tokens = np.bincount(cell, counts, len(scores)).astype(float).reshape(shape)
        rewarded = "reward" in rows.column_names
        return RunScores(
            name=name,
            steps=np.array([step or 0 for step in steps], np.int64),
            case_ids=case_ids,
            scores=scores.reshape(shape),
            samples=samples.reshape(shape),
            slices=self._labels("slice", case_codes),
            clusters=self._labels("cluster", case_codes),
            rewards=_means(read, rows["reward"].to_numpy(), shape[0])[0] if rewarded else None,
            tokens=tokens,
        )

    def read(self, name: str, step: int) -> CaseScores:
        rows = self._rows(self._run_codes()[name])
        steps, _, read = self._axis("step", rows["step"].to_numpy())
        rows = rows.filter(read == [each or 0 for each in steps].index(step))
        ids, codes = list(self._codebooks["case_id"]), rows["case_id"].to_pylist()
        slices, clusters = (self._labels(role, codes) or [None] * len(codes) for role in ("slice", "cluster"))
        samples = (
            {"case_id": ids[code], "score": score, "slice": slice_name, "cluster": cluster}
            for code, score, slice_name, cluster in zip(
                codes, rows["score"].to_pylist(), slices, clusters, strict=True
            )
        )
        return CaseScores(name, sample_table(samples))

    def steps(self, name: str) -> list[int]:
        codes = self._rows(self._run_codes()[name])["step"].to_numpy()
        return [step or 0 for step in self._axis("step", codes)[0]]

    def clusters(self) -> dict[str, str]:
        """By case id."""
        ids, names = list(self._codebooks["case_id"]), list(self._codebooks["cluster"])
        return {ids[case]: names[cluster] for case, cluster in self._groups["cluster"].items()}

    def _rows(self, code: int) -> pa.Table:
        pieces = [pa.ipc.open_stream(piece).read_all() for piece in self._pieces[code]]
        return pa.concat_tables(pieces, promote_options="default")

    def _run_codes(self) -> dict[str, int]:
        return {
            name or DEFAULT_RUN: code for name, code in self._codebooks["run"].items() if code in self._pieces
        }

    def _add(self, columns: _ScoreColumns) -> None:
        keys = ["run", "step", "case_id", *(role for role in self._groups if role in columns)]
        arrays: dict[str, NDArray[Any]] = {role: columns.codes(role, self._codebooks[role]) for role in keys}
        arrays |= {role: columns.numbers(role) for role in ("score", "reward") if role in columns}
        if "tokens" in columns:
            with suppress(InputError):  # it may hold the tokens themselves, which are of no use here
                arrays["tokens"] = columns.counts("tokens")
        self._refuse_blanks(columns, arrays)
        self._refuse_lookalikes(columns)
        for role in keys[3:]:
            self._note_groups(columns, role, arrays["case_id"], arrays.pop(role))
        runs = arrays.pop("run")
        self.rows += len(runs)
        order = np.arange(len(runs))
        if (runs[1:] < runs[:-1]).any():
            order = np.argsort(runs, kind="stable")
            runs, arrays = runs[order], {role: array[order] for role, array in arrays.items()}
        batch = pa.record_batch(arrays)
        starts = [0, *(np.flatnonzero(runs[1:] != runs[:-1]) + 1)]
        for start, end in zip(starts, [*starts[1:], len(runs)], strict=True):
            packed = pa.BufferOutputStream()
            with pa.ipc.new_stream(packed, batch.schema, options=_PACKED) as writer:
                writer.write_batch(batch[start:end])
            self._pieces[int(runs[start])].append(packed.getvalue().to_pybytes())
            self._sizes[int(runs[start])] += int(end - start)
            self._first_places.setdefault(int(runs[start]), columns.place(int(order[start])))

    def _refuse_mistyped_runs(self) -> None:
        """A few rows under a mistyped name leave their run without those cases, and so out of every pair."""
        codes = self._run_codes()
        largest = max(self._sizes.values())
        for name, code in codes.items():
            if _STRAY * self._sizes[code] > largest:
                continue
            larger = {
                other.casefold(): other
                for other in codes
                if self._sizes[codes[other]] >= _STRAY * self._sizes[code]
            }
            stray = self._keys(code)
            for meant in map(
                larger.__getitem__, get_close_matches(name.casefold(), larger, n=10, cutoff=0.6)
            ):
                present = self._keys(codes[meant])
                if np.isin(stray >> 32, present >> 32).all() and not np.isin(stray, present).any():
                    raise InputError(
                        f"{self.path}, {self._first_places[code]}: run {name!r} has only cases that run "
                        f"{meant!r} lacks; correct its name, or remove its rows"
                    )

    def _keys(self, code: int) -> NDArray[np.int64]:
        """A number for each row of a run, with its step in the upper half and its case in the lower."""
        rows = self._rows(code)
        keys: NDArray[np.int64] = rows["step"].to_numpy().astype(np.int64) << 32 | rows["case_id"].to_numpy()
        return keys

    def _refuse_blanks(self, columns: _ScoreColumns, arrays: Mapping[str, NDArray[Any]]) -> None:
        for role in ("case_id", "run", "step"):
            codebook = self._codebooks[role]
            if None in codebook and (role == "case_id" or len(codebook) > 1):
                row = int(np.argmax(arrays[role] == codebook[None]))
                raise columns.error(row, f"{role} is not given on every row; fill it in or remove the row")

    def _refuse_lookalikes(self, columns: _ScoreColumns) -> None:
        for name, role in _LOOKALIKES.items():
            if name in columns and (others := columns.codes(name, self._codebooks[name])).any():
                problem = (
                    f"{name} changes here; rename that column to {role}, or remove it if the rows are samples"
                )
                raise columns.error(int(np.argmax(others > 0)), problem)

    def _note_groups(self, columns: _ScoreColumns, role: str, cases: Codes, groups: Codes) -> None:
        blank, known = self._codebooks[role].get(None), self._groups[role]
        _, rows = np.unique(cases.astype(np.int64) << 32 | groups, return_index=True)
        for row in np.sort(rows).tolist():
            group = int(groups[row])
            if group != blank and known.setdefault(int(cases[row]), group) != group:
                raise columns.error(row, f"this case has another {role} above; give each case one {role}")

    def _axis(self, role: str, codes: Codes) -> tuple[list[Any], list[int], NDArray[np.int64]]:
        """The values that occur, sorted; their codes; and each row's position among them."""
        values = list(self._codebooks[role])
        occurs = np.zeros(len(values), bool)
        occurs[codes] = True
        # Shorter first puts ids that are numbers in numeric order.
        used = sorted(
            np.flatnonzero(occurs).tolist(), key=lambda code: (len(str(values[code])), values[code])
        )
        position = np.zeros(len(values), np.int64)
        position[used] = np.arange(len(used))
        return [values[code] for code in used], used, position.take(codes)

    def _labels(self, role: str, cases: list[int]) -> list[str | None] | None:
        names, groups = list(self._codebooks[role]), self._groups[role]
        return [names[groups[case]] if case in groups else None for case in cases] if groups else None


def _means(
    positions: NDArray[np.int64], values: NDArray[np.float64], size: int
) -> tuple[NDArray[np.float64], NDArray[np.int32]]:
    rows = scored = np.bincount(positions, minlength=size)
    if (blank := np.isnan(values)).any():
        positions, values = positions[~blank], values[~blank]
        scored = np.bincount(positions, minlength=size)
    with np.errstate(invalid="ignore"):
        return np.bincount(positions, values, size) / scored, rows.astype(np.int32)


def load_score_sets(path: Path | str) -> dict[str, ScoreTable]:
    """A table for each set, by name, in order of first appearance.

    Rows that repeat a set, run, step and case are samples of that case. A blank score is unscorable.
    """
    path = Path(path)
    tables: dict[str, ScoreTable] = {}
    spellings: dict[str, str | None] = {}
    for chunk in read_table(path, _COLUMNS, known_only=True):
        for name, columns in _ScoreColumns(chunk, path).by_set():
            spelling = spellings.setdefault(
                re.sub(r"[.\0]+$", "", normalize("NFKC", name or "").casefold()), name
            )
            if spelling != name:
                raise columns.error(0, f"set {name!r} is spelt {spelling!r} above; spell it in one way")
            table = tables.setdefault(name or "", ScoreTable(path, name or ""))
            if "" in tables and len(tables) > 1:
                raise columns.error(0, "set is given on some rows only; fill it in on every row")
            table._add(columns)
    for table in tables.values():
        table._refuse_mistyped_runs()
    return tables
