"""Score tables: `case_id` and `score`, and perhaps `run`, `step`, `set`, `slice`, `cluster` and `reward`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.table import read_table
from holdlight_sidecar.scores.columns import COLUMNS, LOOKALIKES, Codes, ScoreColumns

MAX_CELLS_PER_RUN = 200_000_000
DEFAULT_RUN = "run"
# Rows wait compressed until their run is asked for: steps and cases repeat, so they shrink to little.
_PACKED = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)


@dataclass(frozen=True)
class RunScores:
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


class ScoreTable:
    """A score table holds one set's rows of a score file.

    Without those columns, the set is named "", the one run is named "run" and its one step is 0.
    """

    def __init__(self, path: Path, set_name: str = "") -> None:
        self.path, self.set_name = path, set_name
        self.rows = 0
        self._books: dict[str, dict[Any, int]] = defaultdict(dict)
        self._pieces: dict[int, list[bytes]] = defaultdict(list)
        self._groups: dict[str, dict[int, int]] = {"slice": {}, "cluster": {}}

    @property
    def names(self) -> list[str]:
        """The runs, in order of first appearance."""
        return list(self._run_codes())

    def runs(self) -> Iterator[RunScores]:
        """One run at a time, so that only one is unpacked."""
        for name, code in self._run_codes().items():
            yield self._unpack(name, code)

    def run(self, name: str) -> RunScores:
        codes = self._run_codes()
        if name not in codes:
            raise InputError(f"{self.path}: has no run {name!r}; choose from {', '.join(list(codes)[:30])}")
        return self._unpack(name, codes[name])

    def samples(self, name: str, step: int) -> dict[str, list[float]]:
        """One read's scores by case id, not averaged."""
        rows = self._rows(self._run_codes()[name])
        steps, _, read = self._axis("step", rows["step"].to_numpy())
        wanted = read == [each or 0 for each in steps].index(step)
        ids, found = list(self._books["case_id"]), defaultdict(list)
        cases, scores = (rows[role].to_numpy()[wanted].tolist() for role in ("case_id", "score"))
        for case, score in zip(cases, scores, strict=True):
            found[ids[case]].append(score)
        return dict(found)

    def steps(self, name: str) -> list[int]:
        codes = self._rows(self._run_codes()[name])["step"].to_numpy()
        return [step or 0 for step in self._axis("step", codes)[0]]

    def clusters(self) -> dict[str, str]:
        """By case id."""
        ids, names = list(self._books["case_id"]), list(self._books["cluster"])
        return {ids[case]: names[cluster] for case, cluster in self._groups["cluster"].items()}

    def _rows(self, code: int) -> pa.Table:
        pieces = [pa.ipc.open_stream(piece).read_all() for piece in self._pieces[code]]
        return pa.concat_tables(pieces, promote_options="default")

    def _run_codes(self) -> dict[str, int]:
        return {
            name or DEFAULT_RUN: code for name, code in self._books["run"].items() if code in self._pieces
        }

    def _add(self, columns: ScoreColumns) -> None:
        keys = ["run", "step", "case_id", *(role for role in self._groups if role in columns)]
        arrays: dict[str, NDArray[Any]] = {role: columns.codes(role, self._books[role]) for role in keys}
        arrays |= {role: columns.numbers(role) for role in ("score", "reward") if role in columns}
        self._refuse_blanks(columns, arrays)
        self._refuse_lookalikes(columns)
        for role in keys[3:]:
            self._note_groups(columns, role, arrays["case_id"], arrays.pop(role))
        runs = arrays.pop("run")
        self.rows += len(runs)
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

    def _refuse_blanks(self, columns: ScoreColumns, arrays: Mapping[str, NDArray[Any]]) -> None:
        for role in ("case_id", "run", "step"):
            book = self._books[role]
            if None in book and (role == "case_id" or len(book) > 1):
                row = int(np.argmax(arrays[role] == book[None]))
                raise columns.error(row, f"{role} is not given on every row; fill it in or remove the row")

    def _refuse_lookalikes(self, columns: ScoreColumns) -> None:
        for name, role in LOOKALIKES.items():
            if name in columns and (others := columns.codes(name, self._books[name])).any():
                problem = (
                    f"{name} changes here; rename that column to {role}, or remove it if the rows are samples"
                )
                raise columns.error(int(np.argmax(others > 0)), problem)

    def _note_groups(self, columns: ScoreColumns, role: str, cases: Codes, groups: Codes) -> None:
        blank, known = self._books[role].get(None), self._groups[role]
        _, rows = np.unique(cases.astype(np.int64) << 32 | groups, return_index=True)
        for row in np.sort(rows).tolist():
            group = int(groups[row])
            if group != blank and known.setdefault(int(cases[row]), group) != group:
                raise columns.error(row, f"this case has another {role} above; give each case one {role}")

    def _unpack(self, name: str, code: int) -> RunScores:
        rows = self._rows(code)
        steps, _, read = self._axis("step", rows["step"].to_numpy())
        case_ids, case_codes, case = self._axis("case_id", rows["case_id"].to_numpy())
        shape = len(steps), len(case_ids)
        if shape[0] * shape[1] > MAX_CELLS_PER_RUN:
            raise InputError(
                f"{self.path}: run {name!r} has {shape[0]:,} steps of {shape[1]:,} cases, past the limit of "
                f"{MAX_CELLS_PER_RUN:,} cells; check that a case keeps its id from step to step"
            )
        scores, samples = _means(read * shape[1] + case, rows["score"].to_numpy(), shape[0] * shape[1])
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
        )

    def _axis(self, role: str, codes: Codes) -> tuple[list[Any], list[int], NDArray[np.int64]]:
        """The values that occur, sorted; their codes; and each row's position among them."""
        values = list(self._books[role])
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
        names, groups = list(self._books[role]), self._groups[role]
        return [names[groups[case]] if case in groups else None for case in cases] if groups else None


def _means(
    cells: NDArray[np.int64], values: NDArray[np.float64], size: int
) -> tuple[NDArray[np.float64], NDArray[np.int32]]:
    rows = scored = np.bincount(cells, minlength=size)
    if (blank := np.isnan(values)).any():
        cells, values = cells[~blank], values[~blank]
        scored = np.bincount(cells, minlength=size)
    with np.errstate(invalid="ignore"):
        return np.bincount(cells, values, size) / scored, rows.astype(np.int32)


def load_score_sets(path: Path | str) -> dict[str, ScoreTable]:
    """A table for each set, by name, in order of first appearance.

    Rows that repeat a set, run, step and case are samples of that case. A blank score is unscorable.
    """
    path = Path(path)
    tables: dict[str, ScoreTable] = {}
    for chunk in read_table(path, COLUMNS, known_only=True):
        for name, columns in ScoreColumns(chunk, path).by_set():
            table = tables.setdefault(name or "", ScoreTable(path, name or ""))
            if "" in tables and len(tables) > 1:
                raise columns.error(0, "set is given on some rows only; fill it in on every row")
            table._add(columns)
    return tables


def load_scores(path: Path | str, set_name: str | None = None) -> ScoreTable:
    """The table of the named set, or of the first, which is the target."""
    tables = load_score_sets(path)
    if set_name is not None and set_name not in tables:
        cure = "add a set column" if "" in tables else f"choose from {', '.join(tables)}"
        raise InputError(f"{path}: has no set {set_name!r}; {cure}")
    return tables[next(iter(tables)) if set_name is None else set_name]
