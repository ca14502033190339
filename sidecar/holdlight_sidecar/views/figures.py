"""Verdicts and runs as plain values and short phrases, so that every view says them in the same way."""

from dataclasses import asdict
from typing import Any

from holdlight.v1 import operator_pb2 as operator
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.events_pb2 import VerdictIssued
from holdlight.verdict import STATE_NAMES, Verdict
from holdlight_sidecar.runs.state import RunState


def life(run: RunState | operator.RunStatus) -> str:
    """Whether a run is still going. The last state of one that was cut short is no result."""
    return "live" if not run.ended else "cut short" if run.failure else "finished"


def lag(run: RunState) -> int:
    """The steps trained since the target set's latest read."""
    return max(run.step - run.scored.step, 0) if run.scored else 0


def state_with_advice(verdict: wire.Verdict) -> str:
    """The state's name, with the advice to stop where there is any, or that a fall would go unseen."""
    if verdict.unguarded and verdict.state != wire.STATE_HOLD:
        return "not guarded"
    return "hold, stop" if verdict.stop else STATE_NAMES[verdict.state]


def verdict_values(verdict: wire.Verdict, *, without: tuple[str, ...] = ()) -> dict[str, Any]:
    """The fields that a trainer sees in `run.verdict`, for JSON."""
    values = asdict(Verdict.from_wire(verdict))
    own_values = list(values["sets"].values())
    for own in own_values:
        del own["sets"]
    for each in (values, *own_values):
        for key in ("stale", "warnings", *without):
            each.pop(key, None)
    return values


def warning_values(warning: wire.RolloutWarning) -> dict[str, Any]:
    return {"kind": warning.kind, "text": warning.text, "since_step": warning.since_step}


def set_values(status: operator.SetStatus) -> dict[str, Any]:
    """A set's present state, with the figures of its latest read."""
    return {
        "set": status.name,
        "role": status.role,
        "state": STATE_NAMES[status.verdict.state],
        "stop": status.verdict.stop,
        "reason": status.verdict.reason,
        "leaked_cases": status.leaked_cases,
        **read_values(_optional(status, "read")),
    }


def read_values(read: wire.Verdict | None) -> dict[str, Any]:
    """The figures in the verdict on a read. Each is None where it was not measured."""
    verdict = read or wire.Verdict()
    output = verdict.texture
    return {
        "step": read.step if read else None,
        **_score(verdict),
        "reference": verdict.reference.level if verdict.HasField("reference") else None,
        "versus_reference": _difference(verdict, "versus_reference"),
        "versus_baseline": _difference(verdict, "versus_baseline"),
        "gain": verdict.gain if verdict.HasField("versus_baseline") else None,
        "pass_at": [
            {"k": each.k, **_score(each), "versus_baseline": _difference(each, "versus_baseline")}
            for each in verdict.pass_at
        ],
        "resolvable": _optional(verdict, "resolvable"),
        "no_answer_share": _optional(output, "no_answer_share"),
        "truncated_share": _optional(output, "truncated_share"),
        "mean_tokens": _optional(output, "mean_tokens"),
        "unscorable_share": output.unscorable_share if verdict.HasField("texture") else None,
    }


def slice_values(issued: VerdictIssued) -> list[dict[str, Any]]:
    """Returns each slice's level in a read and its difference from the reference, worst first."""
    return [
        {"name": part.name, "level": _optional(part, "level"), **_bounds(part.difference)}
        | {"caused_hold": part.name == issued.slice}
        for part in issued.slices
    ]


def _score(scored: wire.Verdict | wire.PassAt) -> dict[str, float | None]:
    values = {"score": scored.score.value, "score_low": scored.score.low, "score_high": scored.score.high}
    return {key: value if scored.HasField("score") else None for key, value in values.items()}


def _optional(message: Any, field: str) -> Any:
    return getattr(message, field) if message.HasField(field) else None


def _difference(compared: Any, field: str) -> dict[str, float] | None:
    return _bounds(getattr(compared, field)) if compared.HasField(field) else None


def _bounds(change: wire.Difference) -> dict[str, float]:
    return {"delta": change.delta, "low": change.low, "high": change.high, "cases": change.cases}
