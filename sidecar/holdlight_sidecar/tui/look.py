"""Colours, symbols and numbers. Users' text reaches the screen only through `line` or `block`."""

import time
from collections.abc import Sequence

from rich.text import Text
from textual.theme import Theme

from holdlight.v1 import trainer_pb2 as wire
from holdlight.verdict import State
from holdlight_sidecar.text import printable
from holdlight_sidecar.views.overview import Point, Progress
from holdlight_sidecar.views.prompts import turns

BACKGROUND, PANEL, SELECTED = "#12151c", "#1c212c", "#2b3750"
INK, MUTED, FAINT = "#dde3ee", "#97a1b5", "#5a6479"
GOOD, DOUBT, BAD = "#63d392", "#e9c05c", "#ff7078"
SCORE, REWARD = "#6cb8ff", "#d79bff"
THEME = Theme(
    "holdlight",
    primary=SCORE,
    accent=SCORE,
    foreground=INK,
    background=BACKGROUND,
    surface=BACKGROUND,
    panel=PANEL,
    success=GOOD,
    warning=DOUBT,
    error=BAD,
    variables={"scrollbar": FAINT, "scrollbar-background": BACKGROUND},
)

SYMBOLS: dict[State, str] = {"clear": "✓", "unresolved": "?", "hold": "■"}
COLOURS: dict[State, str] = {"clear": GOOD, "unresolved": DOUBT, "hold": BAD}
_GAIN_COLOURS = {"shown": GOOD, "lost": BAD}
LINE_CHARACTERS = 400
BLOCK_CHARACTERS = 20_000
_BARS = "▁▂▃▄▅▆▇"
_SEPARATORS = {0x2028: "\\u2028", 0x2029: "\\u2029"}


def line(text: str | None, style: str = "") -> Text:
    safe = printable((text or "")[:LINE_CHARACTERS]).translate(_SEPARATORS)
    return Text(safe.replace("\n", "↵").replace("\t", " "), style)


def block(text: str, style: str = "") -> Text:
    """Of a very long text, the start and the end: an answer is usually at the end."""
    if (excess := len(text) - BLOCK_CHARACTERS) > 0:
        note = (f"\n… {excess:,} characters left out; `holdlight log sql` has them …\n", DOUBT)
        half = BLOCK_CHARACTERS // 2
        return Text.assemble(block(text[:half], style), note, block(text[-half:], style))
    return Text(printable(text).translate(_SEPARATORS).expandtabs(4), style)


def chat(prompt: str) -> Text:
    said = (
        Text.assemble(line(role and f"{role}: ", MUTED), block(content)) for role, content in turns(prompt)
    )
    return Text("\n").join(said)


def joined(*parts: Text | str | None) -> Text:
    texts = (Text(part) if isinstance(part, str) else part for part in parts if part)
    return Text.assemble((" · ", FAINT), style=INK).join(texts)


def heading(title: Text) -> Text:
    return Text.assemble(" ", title, " ") if title else title


def state(name: State) -> Text:
    return Text(f"{SYMBOLS[name]} {name}", f"bold {COLOURS[name]}" if name == "hold" else COLOURS[name])


def number(value: float | None, sign: str = "") -> str:
    if value is None:
        return "–"
    return f"{value:{sign}.3f}" if abs(value) < 10 else f"{value:{sign}.4g}"


def interval(delta: float, low: float, high: float, style: str = "") -> Text:
    return Text.assemble((number(delta, "+"), style), (f" [{number(low, '+')}, {number(high, '+')}]", MUTED))


def gain(verdict: wire.Verdict | None) -> Text:
    if verdict is None or not verdict.HasField("versus_baseline"):
        return Text("–", FAINT)
    change = verdict.versus_baseline
    return interval(change.delta, change.low, change.high, _GAIN_COLOURS.get(verdict.gain, ""))


def gain_word(verdict: wire.Verdict | None) -> Text:
    if verdict is None or not verdict.HasField("versus_baseline"):
        return Text()
    return line(verdict.gain.replace("_", " "), _GAIN_COLOURS.get(verdict.gain, MUTED))


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def clock(microseconds: int | None) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(microseconds / 1e6)) if microseconds else ""


def sparkline(points: Sequence[Point], width: int) -> Text:
    """Never scaled to less than twice the score's interval, so that a flat run looks flat."""
    if not points:
        return Text()
    if len(points) > width:
        points = [points[(len(points) - 1) * bar // (width - 1)] for bar in range(width)]
    low, high = min(point.score for point in points), max(point.score for point in points)
    span = max(high - low, 4 * points[-1].margin) or 1.0
    floor = (low + high - span) / 2
    bars = Text("".join(_BARS[round(6 * (point.score - floor) / span)] for point in points), SCORE)
    for at, point in enumerate(points):
        if point.state == "hold":
            bars.stylize(BAD, at, at + 1)
    return bars


def whiskers(delta: float, low: float, high: float, reach: float, width: int, style: str) -> Text:
    """An interval on a line from -reach to reach, with zero marked."""

    def place(value: float) -> int:
        return round((value / (reach or 1.0) + 1) * ((width - 1) // 2))

    cells = [(" ", "")] * width
    cells[place(low) : place(high) + 1] = [("─", style)] * (place(high) + 1 - place(low))
    cells[place(0)] = ("┼", style) if low <= 0 <= high else ("│", FAINT)
    cells[place(delta)] = ("●", style)
    return Text.assemble(*cells)


def progress(reading: Progress, width: int) -> Text:
    what = f"step {reading.step:,}" if reading.run_id else "the baseline"
    if not reading.planned:
        return Text(f"reading {what}…", SCORE)
    done = width * min(reading.samples, reading.planned) // reading.planned
    bar = ("━" * done, SCORE), ("─" * (width - done), FAINT)
    return Text.assemble(
        (f"reading {what} ", SCORE), *bar, (f" {reading.samples:,}/{reading.planned:,}", MUTED)
    )
