"""One chunk of a score table as numeric arrays. Python sees each distinct value once, not each row."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs import cells
from holdlight_sidecar.inputs.chunk import Chunk, column_key

# Passed over, these would make different runs or steps look like samples of one read.
LOOKALIKES = {
    **dict.fromkeys(["run_id", "run_name", "model", "model_name", "seed"], "run"),
    **dict.fromkeys(["steps", "global_step", "checkpoint", "ckpt", "iteration", "epoch"], "step"),
}
COLUMNS = ("run", "step", "set", "case_id", "score", "slice", "cluster", "reward", *LOOKALIKES)
_PARSERS: dict[str, Callable[[object], Hashable]] = {"step": cells.step, "case_id": cells.case_id}
T = TypeVar("T")
Codes = NDArray[np.int32]


class ScoreColumns:
    def __init__(self, chunk: Chunk, path: Path) -> None:
        self._chunk, self._path = chunk, path
        self._columns: dict[str, pa.Array] = {}
        for role in COLUMNS:
            found = [name for name in chunk.columns if column_key(name) == column_key(role)]
            if LOOKALIKES.get(role) in self._columns:
                continue
            if len(found) > 1:
                raise InputError(f"{path}: {' and '.join(map(repr, found))} both mean {role}; rename one")
            if found:
                self._columns[role] = _as_arrow(chunk.columns[found[0]])
            elif role in ("case_id", "score"):
                raise InputError(
                    f"{path}, {chunk.place(0)}: no {role} column among "
                    f"{', '.join(name[:40] for name in list(chunk.columns)[:20])}; a score table has the "
                    "columns case_id and score, and may have run, step and set"
                )

    def __contains__(self, role: str) -> bool:
        return role in self._columns

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self._path}, {self._chunk.place(row)}: {problem}")

    def by_set(self) -> Iterator[tuple[str | None, "ScoreColumns"]]:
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

    def codes(self, role: str, book: dict[Hashable, int]) -> Codes:
        """Each row's number in `book`, which grows. A blank is None there."""
        if role not in self:
            return np.full(len(self._chunk.numbers), book.setdefault(None, len(book)), np.int32)
        values, indices = self._distinct(role, _PARSERS.get(role, cells.label))
        return np.array([book.setdefault(value, len(book)) for value in values], np.int32).take(indices)

    def numbers(self, role: str) -> NDArray[np.float64]:
        column = self._columns[role]
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            plain: NDArray[np.float64] = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
            if not np.isinf(plain).any():
                return plain
        values, indices = self._distinct(role, partial(cells.number, decimal_comma=self._chunk.decimal_comma))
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
