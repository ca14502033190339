"""What every file format is read into."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Chunk:
    """A chunk is some rows of a file, by column. Text is as typed; a cell that a row lacks is None."""

    columns: Mapping[str, Any]
    """A sequence of Python values, or an Arrow array, for each column."""
    numbers: Sequence[int]
    unit: str
    """What `numbers` counts in the file: line, row or item."""
    layout: str
    """The format, in words."""
    decimal_comma: bool = False
    has_header: bool = True
    """If not, the columns are named `column 1`, `column 2` and so on."""

    def place(self, row: int) -> str:
        return f"{self.unit} {self.numbers[row]}"

    def records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each row that is not blank, with its place."""
        columns = [
            cells if isinstance(cells, Sequence) else cells.to_pylist() for cells in self.columns.values()
        ]
        for row, cells in enumerate(zip(*columns, strict=True)):
            if not all(map(is_blank, cells)):
                yield self.place(row), dict(zip(self.columns, cells, strict=True))


def column_key(name: str) -> str:
    """The same for `case_id`, `Case ID` and `caseId`."""
    return re.sub(r"[\s_-]", "", name).casefold()


def is_blank(cell: object) -> bool:
    return cell is None or cell != cell or (isinstance(cell, str) and not cell.strip())


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch
