"""Small pieces of text that every view words in the same way, and making users' text safe to show."""

import math
from collections.abc import Iterable, Mapping

BARS = "▁▂▃▄▅▆▇█"
_CONTROLS = [*range(0x20), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in _CONTROLS if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """Spell out control codes, so that model output cannot move the cursor or reorder a line."""
    return text.translate(_ESCAPES)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def listed(names: Iterable[str], most: int = 5, word: str = "and") -> str:
    items = list(names)
    if len(items) > most:
        items[most - 1 :] = [f"{len(items) - most + 1:,} more"]
    return f"{', '.join(items[:-1])} {word} {items[-1]}" if len(items) > 1 else "".join(items)


def with_interval(difference: object) -> str:
    """A mapping or an object that has `delta`, `low` and `high`, in words. None gives the empty string."""
    if difference is None:
        return ""
    values = difference if isinstance(difference, Mapping) else vars(difference)
    return "{delta:+.3f} ({low:+.3f} to {high:+.3f})".format_map(values)


def duration(hours: float) -> str:
    if hours < 1.5 / 60:
        return counted(max(round(hours * 3600), 1), "second")
    if hours < 1.5:
        return counted(round(hours * 60), "minute")
    return counted(round(hours), "hour")


def bars(levels: Iterable[float], low: float, high: float, heights: int = len(BARS)) -> str:
    """Draws levels between `low` and `high` as a sparkline, with one character for each."""
    return "".join(BARS[round((level - low) / ((high - low) or 1) * (heights - 1))] for level in levels)


def ticks(span: tuple[float, float], most: int, smallest_gap: float = 0) -> list[float]:
    """Returns the round numbers within a span at which to label an axis."""
    rough = max((span[1] - span[0]) / max(most, 1), smallest_gap)
    power = 10 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first, last = math.ceil(span[0] / gap - 1e-9), math.floor(span[1] / gap + 1e-9)
    return [gap * index for index in range(first, last + 1)]
