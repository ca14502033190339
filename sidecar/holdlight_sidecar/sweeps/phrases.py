"""Small pieces of sentences."""

from collections.abc import Iterable

from holdlight_sidecar.stats.seeds import Difference


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def listed(names: Iterable[str], most: int = 5, word: str = "and") -> str:
    items = list(names)
    if len(items) > most:
        items[most - 1 :] = [f"{len(items) - most + 1:,} more"]
    return f"{', '.join(items[:-1])} {word} {items[-1]}" if len(items) > 1 else "".join(items)


def interval(difference: Difference) -> str:
    return f"{difference.delta:+.3f} ({difference.low:+.3f} to {difference.high:+.3f})"


def duration(hours: float) -> str:
    if hours < 1.5 / 60:
        return counted(max(round(hours * 3600), 1), "second")
    if hours < 1.5:
        return counted(round(hours * 60), "minute")
    return counted(round(hours), "hour")
