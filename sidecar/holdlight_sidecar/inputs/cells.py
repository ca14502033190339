"""Labels, steps and numbers from cells. Each raises ValueError with the cause and the cure."""

import math
import re
import unicodedata
from decimal import Decimal

from holdlight_sidecar.inputs.chunk import is_blank

_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(["na", "n/a", "#n/a", "<na>", "null", "none"], math.nan)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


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
