"""The figures, lines and columns that the run and sweep reports both take from a timeline."""

from datetime import UTC, datetime
from typing import Any, Literal

from holdlight_sidecar.reports.document import Column, Line, Row
from holdlight_sidecar.runs.state import RunState
from holdlight_sidecar.text import with_interval
from holdlight_sidecar.views.figures import read_values
from holdlight_sidecar.views.timeline import Moment, Timeline


def score_line(name: str, reads: list[Moment], style: Literal["solid", "faint"] = "solid") -> Line:
    scored = sorted((read for read in reads if read.score is not None), key=lambda read: read.step)
    estimates = [(read.step, read.verdict.score) for read in scored]
    band = [(step, score.low, score.high) for step, score in estimates] if style == "solid" else []
    return Line(name, [(step, score.value) for step, score in estimates], band, style)


def reward_line(name: str, history: Timeline) -> Line:
    # A resume may log its own step again; the later attempt stands.
    by_step = {reward.step: reward.mean for reward in history.rewards if reward.abandoned_at is None}
    return Line(name, sorted(by_step.items()))


def score_title(reads: list[Moment], name: str = "Frozen score") -> str:
    return f"{name} (lower is better)" if reads and reads[-1].scale.lower_is_better else name


def identity(run: RunState) -> dict[str, Any]:
    return {
        "run": run.label,
        "id": run.id,
        "seed": run.seed,
        "sweep": run.info.sweep or None,
        "ended": run.ended,
        "failure": run.failure or None,
        "trained_to": run.step,
        "state": run.state,
        "stop": run.standing.stop,
        "reason": run.standing.reason,
        "headline": run.standing.headline,
        "trend": run.standing.trend or None,
        "summary": run.standing.summary,
    }


def measurements(moment: Moment | None) -> dict[str, Any]:
    return read_values(moment.verdict if moment else None)


def number(title: str, key: str, spec: str = ".3f") -> Column:
    return Column(title, lambda row: "" if row[key] is None else format(row[key], spec), "number")


def words(title: str, key: str) -> Column:
    """For a code such as `not_shown`."""
    return Column(title, lambda row: (row[key] or "").replace("_", " "))


def text(title: str, key: str) -> Column:
    return Column(title, lambda row: row[key] or "")


def score_with_interval(row: Row) -> str:
    return "" if row["score"] is None else "{score:.3f} ({score_low:.3f} to {score_high:.3f})".format_map(row)


def difference_column(title: str, key: str) -> Column:
    return Column(title, lambda row: with_interval(row[key]), "number")


def utc(microseconds: int) -> str:
    return f"{datetime.fromtimestamp(microseconds / 1e6, UTC):%Y-%m-%d %H:%M} UTC"


STATE = Column("State", lambda row: row["state"], "state")
STOP = Column("Advice", lambda row: "stop" if row["stop"] else "")
