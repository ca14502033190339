"""Plots as lines of characters, for the terminal and Markdown."""

import numpy as np
from rich.cells import cell_len, set_cell_size

from holdlight_sidecar.reports.document import SYMBOLS, IntervalPlot, StepPlot
from holdlight_sidecar.text import BARS, bars, printable

WIDTH = 48
MAX_NAME_WIDTH = 26


def draw(plot: StepPlot | IntervalPlot) -> list[str]:
    rows = _steps(plot) if isinstance(plot, StepPlot) else _intervals(plot)
    names = [" ".join(printable(name).splitlines()).expandtabs(1) for name, _ in rows]
    width = min(max(map(cell_len, names)), MAX_NAME_WIDTH)
    return [f"{_fit(name, width)}  {row}".rstrip() for name, (_, row) in zip(names, rows, strict=True)]


def _fit(name: str, width: int) -> str:
    """A long name keeps its end, where runs differ."""
    while cell_len(name) > width:
        name = f"…{name[2:]}"
    return set_cell_size(name, width)


def _steps(plot: StepPlot) -> list[tuple[str, str]]:
    first, last = plot.steps()
    columns = np.linspace(first, last, WIDTH)
    rows = []
    for panel in plot.panels:
        lines = [line for line in panel.lines if line.style == "solid" and line.points]
        if not lines:
            continue
        values = [value for line in lines for _, value in line.points]
        low, high = min(values), max(values)
        rows.append(("", f"{panel.title}: {BARS[0]} {low:.3g}, {BARS[-1]} {high:.3g}"))
        for line in lines:
            steps, levels = np.array(line.points).T
            # Half a column of slack, so that a lone point still shows.
            slack = (last - first) / (WIDTH - 1) / 2
            covered = (columns >= steps[0] - slack) & (columns <= steps[-1] + slack)
            drawn = zip(bars(np.interp(columns, steps, levels), low, high), covered, strict=True)
            rows.append((line.name, "".join(bar if is_covered else " " for bar, is_covered in drawn)))
    if plot.states:
        at = np.searchsorted([step for step, _ in plot.states], columns, side="right") - 1
        rows.append(("state", "".join(SYMBOLS[plot.states[each][1]] if each >= 0 else " " for each in at)))
    return [*rows, ("step", _ends(str(first), str(last)))]


def _intervals(plot: IntervalPlot) -> list[tuple[str, str]]:
    low, high = plot.extent()

    def column(value: float) -> int:
        return round((value - low) / ((high - low) or 1) * (WIDTH - 1))

    rows = []
    for row in plot.rows:
        cells = ["─" if column(row["low"]) <= at <= column(row["high"]) else " " for at in range(WIDTH)]
        cells[column(0)] = "│" if cells[column(0)] == " " else "┼"
        cells[column(row["delta"])] = "◆"
        rows.append((row["name"], "".join(cells)))
    return [*rows, ("│ is zero", _ends(f"{low:+.3f}", f"{high:+.3f}"))]


def _ends(left: str, right: str) -> str:
    return left + right.rjust(WIDTH - len(left))
