"""The chunks that every file format is read into, and the labels, steps and numbers in their cells.

Each function that parses a cell raises ValueError with the cause and the cure.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")

_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(["na", "n/a", "#n/a", "<na>", "null", "none"], math.nan)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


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


def label(cell: object) -> str | None:
    """An id or a name. Whole floats lose their `.0`, which a data frame adds to a column with a gap."""
    if is_blank(cell):
        return None
    if isinstance(cell, list | dict):
        raise ValueError("is a list or an object; give one text or number")
    if isinstance(cell, float | Decimal):
        return str(cell).removesuffix(".0")
    return unicodedata.normalize("NFC", str(cell).strip())


def case_id(cell: object) -> str | None:
    """A case's id in a score file. `1` and `1.0` are one id, since a data frame turns one into the other."""
    text = label(cell)
    return text and re.sub(r"^(-?\d+)\.0$", r"\1", text)


def step(cell: object) -> int | None:
    text = label(cell)
    if text is None:
        return None
    # Not `1.000`, which is a thousand in much of the world.
    if whole := re.fullmatch(r"(\d{1,18})([.,]00?)?", text):
        return int(whole[1])
    raise ValueError(f"{text[:40]!r} is not a whole number from 0 up; write it in digits alone")


def count(cell: object, decimal_comma: bool = False) -> float:
    """A number of things. A spreadsheet sets its thousands apart with whatever is not its decimal mark."""
    text, mark = label(cell) or "", "." if decimal_comma else ","
    if re.fullmatch(rf"[1-9]\d{{0,2}}(?:[{mark}'\s]\d{{3}})+", text):
        return float(re.sub(r"\D", "", text))
    return number(cell, decimal_comma)


def number(cell: object, decimal_comma: bool = False) -> float:
    """NaN for a blank, or for the usual words for one."""
    text = (label(cell) or "nan").replace("−", "-")
    if (word := text.casefold()) in _WORDS:
        return _WORDS[word]
    if not decimal_comma and _THOUSANDS.fullmatch(text):
        raise ValueError(
            f"{text!r} could have a decimal comma or a thousands separator; write it without one"
        )
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"{text[:40]!r} is not a number; write one such as 0.5, or leave it blank") from None
    if math.isinf(value):
        raise ValueError("is infinite; write a finite number, or leave it blank")
    return value
