"""A report is written here as one HTML file that loads nothing and runs nothing. Its plots are inline SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import groupby
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from holdlight_sidecar.reports.document import SYMBOLS, Document, IntervalPlot, Line, Panel, StepPlot
from holdlight_sidecar.text import printable, ticks

WIDTH, LEFT, RIGHT = 900, 56, 876
PANEL_HEIGHTS = (210, 130)
ROW_HEIGHT, MAX_NAME_CHARACTERS = 26, 28
COLOURS = 6
# States differ in thickness as well as colour. The legend in page.css matches.
STRIP_HEIGHTS = {"unresolved": 3, "clear": 8, "hold": 14}
MAX_POINTS, MAX_DOTS = 800, 60


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float
    end: float

    @classmethod
    def around(cls, low: float, high: float, start: float, end: float) -> "_Axis":
        flat = math.isclose(low, high, abs_tol=1e-12)
        margin = 0.05 * (max(abs(high), 1) if flat else high - low)
        return cls(low - margin, high + margin, start, end)

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)


def draw(plot: StepPlot | IntervalPlot) -> str:
    root = Element("svg", {"role": "img", "aria-label": printable(plot.title)})
    height = _steps(root, plot) if isinstance(plot, StepPlot) else _intervals(root, plot)
    root.set("viewBox", f"0 0 {WIDTH} {height}")
    return tostring(root, encoding="unicode")


def legend(plot: StepPlot | IntervalPlot) -> list[tuple[str, str]]:
    """Classes and a name for each entry."""
    if isinstance(plot, IntervalPlot):
        return []
    present = {state for _, state in plot.states}
    lines = [(classes, name) for name, classes in _colours(plot).items()]
    return lines + [(f"swatch {state}", state) for state in SYMBOLS if state in present]


def _colours(plot: StepPlot) -> dict[str, str]:
    styles = {line.name: line.style for panel in plot.panels for line in panel.lines if line.points}
    solid = [name for name, style in styles.items() if style == "solid"]
    return {name: f"c{solid.index(name) % COLOURS}" if name in solid else styles[name] for name in styles}


def _add(parent: Element, tag: str, classes: str, text: str = "", /, **attributes: object) -> Element:
    given = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    child = SubElement(parent, tag, {"class": classes} | given)
    child.text = printable(text)
    return child


def _steps(root: Element, plot: StepPlot) -> int:
    first, last = plot.steps()
    # Room after the last step, where its state shows.
    x = _Axis(first, last + max(0.02 * (last - first), first == last), LEFT, RIGHT)
    top = bottom = 4 + 15 * len(plot.marks)
    colours = _colours(plot)
    for index, panel in enumerate(each for each in plot.panels if any(line.points for line in each.lines)):
        bottom = _panel(root, panel, x, bottom + (44 if index else 26), PANEL_HEIGHTS[index > 0], colours)
    changes = [next(same) for _, same in groupby(plot.states, key=lambda each: each[1])]
    for (step, state), end in zip(changes, [*(x(step) for step, _ in changes[1:]), RIGHT], strict=False):
        span = {"x": x(step), "width": round(end - x(step), 1)}
        height = STRIP_HEIGHTS[state]
        strip = _add(root, "rect", f"solid-fill {state}", y=bottom + 12 - height / 2, height=height, **span)
        _add(strip, "title", "", f"{state} from step {step}")
        if state == "hold":
            shade = _add(root, "rect", "shade hold", y=top + 26, height=bottom - top - 26, **span)
            shade.set("pointer-events", "none")
    for index, (step, name) in enumerate(plot.marks):
        leftward = x(step) > WIDTH / 2
        y = 16 + 15 * index
        _add(root, "line", "mark", x1=x(step), x2=x(step), y1=y - 10, y2=bottom)
        anchor, offset = ("end", -5) if leftward else ("start", 5)
        _add(root, "text", "label", name, x=x(step) + offset, y=y, text_anchor=anchor)
    axis = bottom + (34 if changes else 20)
    for tick in ticks((x.low, x.high), 8, smallest_gap=1):
        _add(root, "text", "", f"{tick:,.0f}", x=x(tick), y=axis, text_anchor="middle")
    _add(root, "text", "", "step", x=0, y=axis)
    return axis + 10


def _panel(root: Element, panel: Panel, x: _Axis, top: int, height: int, colours: dict[str, str]) -> int:
    values = [value for line in panel.lines for _, *each in (*line.points, *line.band) for value in each]
    y = _Axis.around(min(values), max(values), top + height, top)
    _add(root, "text", "label", panel.title, x=0, y=top - 13)
    for tick in ticks((y.low, y.high), height // 22):
        _add(root, "line", "grid", x1=LEFT, x2=RIGHT, y1=y(tick), y2=y(tick))
        _add(root, "text", "", f"{tick:.6g}", x=LEFT - 8, y=y(tick) + 4, text_anchor="end")
    for line in panel.lines:
        if line.points:
            _line(root, line, x, y, colours[line.name])
    return top + height


def _line(root: Element, line: Line, x: _Axis, y: _Axis, colour: str) -> None:
    def path(points: Iterable[tuple[int, float]]) -> str:
        return " ".join(f"{x(step)},{y(value)}" for step, value in points)

    if line.band:
        lows = _thin([(step, low) for step, low, _ in line.band])
        highs = _thin([(step, high) for step, _, high in line.band])
        _add(root, "polygon", f"band {colour}", points=path([*lows, *reversed(highs)]))
    _add(_add(root, "polyline", f"curve {colour}", points=path(_thin(line.points))), "title", "", line.name)
    if line.style != "dashed" and len(line.points) <= MAX_DOTS:
        for step, value in line.points:
            dot = _add(root, "circle", f"solid-fill {colour}", cx=x(step), cy=y(value), r=2.5)
            _add(dot, "title", "", f"{line.name}, step {step}: {value:.4g}")


def _thin(points: Sequence[tuple[int, float]]) -> Sequence[tuple[int, float]]:
    """Keeps the lowest and highest of each stretch, so that no fall is smoothed away."""
    if len(points) <= MAX_POINTS:
        return points
    values, kept = np.array([value for _, value in points]), {0, len(points) - 1}
    for stretch in np.array_split(np.arange(len(points)), MAX_POINTS // 2):
        kept |= {int(stretch[values[stretch].argmin()]), int(stretch[values[stretch].argmax()])}
    return [points[index] for index in sorted(kept)]


def _intervals(root: Element, plot: IntervalPlot) -> int:
    longest = min(max(len(row["name"]) for row in plot.rows), MAX_NAME_CHARACTERS)
    x = _Axis.around(*plot.extent(), 24 + 8 * longest, RIGHT)
    bottom = 8 + ROW_HEIGHT * len(plot.rows)
    for tick in ticks((x.low, x.high), 8):
        _add(root, "line", "grid" if tick else "mark", x1=x(tick), x2=x(tick), y1=6, y2=bottom)
        label = f"{tick:+.6g}" if tick else "0"
        _add(root, "text", "", label, x=x(tick), y=bottom + 16, text_anchor="middle")
    for index, row in enumerate(plot.rows):
        y = 8 + ROW_HEIGHT * (index + 0.5)
        name = row["name"] if len(row["name"]) <= longest else f"…{row['name'][1 - longest :]}"
        _add(root, "text", "label", name, x=0, y=y + 4)
        _add(root, "line", "curve ink", x1=x(row["low"]), x2=x(row["high"]), y1=y, y2=y)
        dot = _add(root, "circle", "solid-fill ink", cx=x(row["delta"]), cy=y, r=4.5)
        _add(dot, "title", "", "{name}: {delta:+.3f}, from {low:+.3f} to {high:+.3f}".format_map(row))
    return bottom + 24


def render(document: Document) -> str:
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.from_string(_resource("page.html")).render(
        document=document,
        style=Markup(_resource("page.css")),
        symbols=SYMBOLS,
        kind=lambda block: type(block).__name__,
        draw=lambda plot: Markup(draw(plot)),
        legend=legend,
    )


def _resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
