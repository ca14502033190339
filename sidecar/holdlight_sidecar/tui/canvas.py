"""Lines in braille dots over a band in eighths of a cell."""

from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from rich.text import Text

from holdlight_sidecar.tui import look

Floats = NDArray[np.float64]
Span = tuple[float, float]
_DOT_BITS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])
_EIGHTHS = " ▁▂▃▄▅▆▇█"


class Canvas:
    """Steps must rise. What is drawn later lies on top."""

    def __init__(self, width: int, height: int, steps: Span, values: Span) -> None:
        self.width, self.height, self.steps, self.values = width, height, steps, values
        self.grounds = [look.BACKGROUND] * width
        self._dots = np.zeros((height, width), np.int64)
        self._inks = np.full((height, width), look.FAINT)
        self._band = np.zeros((2, width))
        self._band_colour = look.BACKGROUND

    def columns(self, steps: Floats) -> NDArray[np.int64]:
        return _scaled(steps, self.steps, self.width)

    def column(self, step: float) -> int:
        return int(self.columns(np.array(step)))

    def row(self, value: float) -> int:
        return self.height - 1 - int(self._up(np.array(value))) // 4

    def line(self, steps: Floats, values: Floats, ink: str, *, dotted: bool = False) -> None:
        """Through the mean of the points in each column of dots."""
        if not len(steps):
            return
        across, groups = np.unique(_scaled(steps, self.steps, 2 * self.width), return_inverse=True)
        up = self._up(np.bincount(groups, values) / np.bincount(groups))
        columns = np.arange(across[0], across[-1] + 1)
        path = np.rint(np.interp(columns, across, up)).astype(int)
        previous = np.r_[path[0], path[:-1]]
        joint = path if dotted else previous + np.sign(path - previous)
        lowest, highest = np.minimum(path, joint), np.maximum(path, joint)
        levels = np.arange(4 * self.height)[::-1, None]
        grid = np.zeros((4 * self.height, 2 * self.width), bool)
        grid[:, columns] = (lowest <= levels) & (levels <= highest) & ((columns % 2 == 0) | (not dotted))
        dots = np.einsum("rycx,yx->rc", grid.reshape(self.height, 4, self.width, 2), _DOT_BITS)
        self._dots = np.where(self._inks == ink, self._dots | dots, np.where(dots, dots, self._dots))
        self._inks[dots > 0] = ink

    def band(self, steps: Floats, lows: Floats, highs: Floats, colour: str) -> None:
        """Around all the points in each column, so that one fall among many reads still shows."""
        if not len(steps):
            return
        across = self.columns(steps)
        columns = np.arange(across[0], across[-1] + 1)
        bottom, top = self.values
        for edge, values, widen in zip(self._band, (lows, highs), (np.minimum, np.maximum), strict=True):
            rows = np.clip((values - bottom) / (top - bottom), 0, 1) * self.height
            edge[columns] = np.interp(columns, across, rows)
            widen.at(edge, across, rows)
        self._band_colour = colour

    def rows(self) -> list[Text]:
        floors = np.arange(self.height)[::-1, None]
        starts, ends = (np.rint(8 * np.clip(edge - floors, 0, 1)).astype(int).tolist() for edge in self._band)
        rows = []
        for row in zip(self._dots.tolist(), self._inks.tolist(), starts, ends, strict=True):
            runs = groupby(map(self._cell, *row, self.grounds), key=lambda cell: cell[1])
            rows.append(Text.assemble(*(("".join(cell[0] for cell in run), style) for style, run in runs)))
        return rows

    def _cell(self, dots: int, ink: str, start: int, end: int, ground: str) -> tuple[str, str]:
        band = self._band_colour
        if dots:
            return chr(0x2800 + dots), f"{ink} on {band if end - start >= 4 else ground}"
        if start == 0 and 0 < end < 8:
            return _EIGHTHS[end], f"{band} on {ground}"
        if end == 8 and 0 < start < 8:
            return _EIGHTHS[start], f"{ground} on {band}"
        return " ", f"on {band if end - start >= 4 else ground}"

    def _up(self, values: Floats) -> NDArray[np.int64]:
        return _scaled(values, self.values, 4 * self.height)


def _scaled(values: Floats, span: Span, places: int) -> NDArray[np.int64]:
    share = (values - span[0]) / (span[1] - span[0])
    return np.clip(share * places, 0, places - 1).astype(np.int64)
