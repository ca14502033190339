"""Colours, symbols and numbers. Users' text reaches the screen only through `line` or `block`."""

import time
from collections.abc import Sequence
from typing import TypeVar

from rich.text import Text
from textual.theme import Theme

from holdlight.v1 import trainer_pb2 as wire
from holdlight.verdict import STATE_NAMES, State
from holdlight_sidecar.runs.state import RunState
from holdlight_sidecar.runs.track import JudgedRead
from holdlight_sidecar.text import bars, printable
from holdlight_sidecar.views.figures import state_with_advice
from holdlight_sidecar.views.overview import RECENT_READS, Progress
from holdlight_sidecar.views.prompts import turns
from holdlight_sidecar.views.timeline import Moment

BACKGROUND, PANEL, SELECTED = "#12151c", "#1c212c", "#2b3750"
INK, MUTED, FAINT = "#dde3ee", "#97a1b5", "#5a6479"
GOOD, DOUBT, BAD = "#63d392", "#e9c05c", "#ff7078"
SCORE, REWARD = "#6cb8ff", "#d79bff"
PARTS = (REWARD, "#5fd7d7", "#ffaf6b", "#b5d96b", "#ff9ecb", INK)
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
CHAT_TURNS = 60
Item = TypeVar("Item")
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


def chat(text: str) -> Text:
    """A prompt or a transcript as turns, or any other text as it is."""
    every = turns(text)
    half = CHAT_TURNS // 2
    if (excess := len(every) - CHAT_TURNS) > 0:
        every[half:-half] = [("…", f"{excess:,} turns left out; `holdlight log sql` has them")]
    return Text("\n").join(
        Text.assemble(line(role and f"{role}: ", SCORE), block(said)) for role, said in every
    )


def joined(*parts: Text | str | None) -> Text:
    texts = (Text(part) if isinstance(part, str) else part for part in parts if part)
    return Text.assemble((" · ", FAINT), style=INK).join(texts)


def heading(title: Text) -> Text:
    return Text.assemble(" ", title, " ") if title else title


def state(name: State) -> Text:
    return Text(f"{SYMBOLS[name]} {name}", f"bold {COLOURS[name]}" if name == "hold" else COLOURS[name])


def advice(verdict: wire.Verdict) -> Text:
    """A verdict's state, with the advice to stop where it has any."""
    name = STATE_NAMES[verdict.state]
    return Text(f"{SYMBOLS[name]} {state_with_advice(verdict)}", state(name).style)


def run_state(run: RunState) -> Text:
    """The last state of a run that was cut short is no result, so only a hold is shown in place of that."""
    return Text("✗ cut short", DOUBT) if run.failure and run.state != "hold" else advice(run.standing)


def warning(text: str) -> Text:
    return line(f"! {text}", DOUBT)


def number(value: float | None, sign: str = "") -> str:
    if value is None:
        return "–"
    return f"{value:{sign}.3f}" if abs(value) < 10 else f"{value:{sign}.4g}"


def interval(change: wire.Difference, style: str = "") -> Text:
    bounds = f" [{number(change.low, '+')}, {number(change.high, '+')}]"
    return Text.assemble((number(change.delta, "+"), style), (bounds, MUTED))


def gain(verdict: wire.Verdict | wire.PassAt | None) -> Text:
    if verdict is None or not verdict.HasField("versus_baseline"):
        return Text("–", FAINT)
    colour = _GAIN_COLOURS.get(verdict.gain, "") if isinstance(verdict, wire.Verdict) else ""
    return interval(verdict.versus_baseline, colour)


def score(verdict: wire.Verdict | wire.PassAt) -> Text:
    if not verdict.HasField("score"):
        return Text("–", FAINT)
    band = f" [{number(verdict.score.low)}, {number(verdict.score.high)}]"
    return Text.assemble(number(verdict.score.value), (band, MUTED))


def gain_word(verdict: wire.Verdict | None) -> Text:
    if verdict is None or not verdict.HasField("versus_baseline"):
        return Text()
    return line(verdict.gain.replace("_", " "), _GAIN_COLOURS.get(verdict.gain, MUTED))


def clock(microseconds: int | None) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(microseconds / 1e6)) if microseconds else ""


def level_bars(levels: Sequence[float], width: int, least_span: float = 0) -> Text:
    """Levels as a row of bars, thinned to the width."""
    if not levels:
        return Text()
    levels = _thinned(levels, width)
    span = max(max(levels) - min(levels), least_span) or 1.0
    floor = (min(levels) + max(levels) - span) / 2
    return Text(bars(levels, floor, floor + span, heights=7), SCORE)


def sparkline(reads: Sequence[JudgedRead | Moment], width: int) -> Text:
    """It is never scaled to less than twice the latest score's interval, so that a flat run looks flat."""
    reads = [read for read in reads[-RECENT_READS:] if read.score is not None]
    interval_width = reads[-1].verdict.score.high - reads[-1].verdict.score.low if reads else 0
    drawn = level_bars([read.score or 0 for read in reads], width, 2 * interval_width)
    for at, read in enumerate(_thinned(reads, width)):
        if read.state == "hold":
            drawn.stylize(BAD, at, at + 1)
    return drawn


def _thinned(items: Sequence[Item], width: int) -> Sequence[Item]:
    if len(items) <= width:
        return items
    return [items[(len(items) - 1) * place // (width - 1)] for place in range(width)]


def whiskers(change: wire.Difference, among: Sequence[wire.Difference], width: int, style: str) -> Text:
    """Draws an interval on a line that has zero in the middle, and room for all those `among` which it is."""
    low, delta, high = change.low, change.delta, change.high
    reach = max(abs(value) for other in among for value in (other.low, other.delta, other.high))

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
