"""What the run and sweep reports both take from a timeline."""

from dataclasses import replace
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any, Literal

from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.log.queries import Queries
from holdlight_sidecar.reports.document import Column, Line, Row
from holdlight_sidecar.sweeps.phrases import counted as counted
from holdlight_sidecar.views.overview import RunSummary
from holdlight_sidecar.views.timeline import Moment, Timeline, timeline


def with_history(source: Queries, run: RunSummary) -> tuple[RunSummary, Timeline]:
    """A live run may have had another verdict since its summary was taken; the two must agree."""
    history = timeline(source, run.id)
    for last in history.moments[-1:]:
        step = max(run.step, last.step)
        run = replace(run, verdict=last.verdict, verdict_at_us=last.logged_at_us, step=step)
    return run, history


def comparable_reads(history: Timeline) -> list[Moment]:
    """The reads since the protocol last changed, abandoned ones too."""
    reads = [moment for moment in history.moments if moment.issued.read_id]
    return list(takewhile(lambda read: read.protocol == reads[-1].protocol, reversed(reads)))[::-1]


def failed(moment: Moment) -> bool:
    return not moment.issued.read_id and moment.verdict.reason not in ("resumed", "acknowledged", "nominated")


def score_line(name: str, reads: list[Moment], style: Literal["solid", "faint"] = "solid") -> Line:
    scored = sorted((read for read in reads if read.score is not None), key=lambda read: read.step)
    estimates = [(read.step, read.verdict.score) for read in scored]
    band = [(step, score.low, score.high) for step, score in estimates] if style == "solid" else []
    return Line(name, [(step, score.value) for step, score in estimates], band, style)


def reward_line(name: str, history: Timeline) -> Line:
    # A resume may log its own step again; the later attempt stands.
    by_step = {reward.step: reward.mean for reward in history.rewards if reward.abandoned_at is None}
    return Line(name, sorted(by_step.items()))


def score_title(reads: list[Moment]) -> str:
    return "Frozen score" + " (lower is better)" * any(read.scale.lower_is_better for read in reads[-1:])


def identity(run: RunSummary) -> dict[str, Any]:
    return {
        "run": run.label,
        "id": run.id,
        "seed": run.seed,
        "sweep": run.info.sweep or None,
        "ended": run.ended,
        "trained_to": run.step,
        "state": run.state,
        "reason": run.verdict.reason,
        "summary": run.verdict.summary,
    }


def measurements(moment: Moment | None) -> dict[str, Any]:
    """Each is None where the verdict has none."""
    verdict = moment.verdict if moment else wire.Verdict()

    def difference(field: Literal["versus_reference", "versus_baseline"]) -> Row | None:
        sent = getattr(verdict, field)
        values = {"delta": sent.delta, "low": sent.low, "high": sent.high, "cases": sent.cases}
        return values if verdict.HasField(field) else None

    scored, texture = verdict.HasField("score"), verdict.texture
    return {
        "step": verdict.step if moment else None,
        "score": verdict.score.value if scored else None,
        "score_low": verdict.score.low if scored else None,
        "score_high": verdict.score.high if scored else None,
        "reference": verdict.reference.level if verdict.HasField("reference") else None,
        "versus_reference": difference("versus_reference"),
        "versus_baseline": difference("versus_baseline"),
        "gain": verdict.gain if verdict.HasField("versus_baseline") else None,
        "resolvable": verdict.resolvable if verdict.HasField("resolvable") else None,
        "truncated_share": texture.truncated_share if texture.HasField("truncated_share") else None,
        "mean_tokens": texture.mean_tokens if texture.HasField("mean_tokens") else None,
        "unscorable_share": texture.unscorable_share if verdict.HasField("texture") else None,
    }


def number(title: str, key: str, spec: str = ".3f") -> Column:
    return Column(title, lambda row: "" if row[key] is None else format(row[key], spec), "number")


def words(title: str, key: str) -> Column:
    """For a code such as `not_shown`."""
    return Column(title, lambda row: (row[key] or "").replace("_", " "))


def text(title: str, key: str) -> Column:
    return Column(title, lambda row: row[key] or "")


def with_interval(difference: Row | None) -> str:
    return "{delta:+.3f} ({low:+.3f} to {high:+.3f})".format_map(difference) if difference else ""


def difference_column(title: str, key: str) -> Column:
    return Column(title, lambda row: with_interval(row[key]), "number")


def utc(microseconds: int) -> str:
    return f"{datetime.fromtimestamp(microseconds / 1e6, UTC):%Y-%m-%d %H:%M} UTC"


STATE = Column("State", lambda row: row["state"], "state")
