"""What the sidecar tells a trainer, as plain values."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from holdlight.v1 import trainer_pb2 as wire

State = Literal["clear", "unresolved", "hold"]
STATE_NAMES: dict[int, State] = {
    wire.STATE_CLEAR: "clear",
    wire.STATE_UNRESOLVED: "unresolved",
    wire.STATE_HOLD: "hold",
}


@dataclass(frozen=True)
class Difference:
    """A current score minus an earlier one, paired by case, with its interval."""

    delta: float
    low: float
    high: float


@dataclass(frozen=True)
class PassAt:
    """The share of cases that at least one of k samples solves."""

    score: float
    score_interval: tuple[float, float]
    versus_baseline: Difference | None


@dataclass(frozen=True)
class RolloutWarning:
    """Something in the training rollouts that is bad in any run. It never changes a state."""

    kind: str
    text: str
    since_step: int

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Verdict:
    """The state of a run, or of one of its sets, after a read. docs/python.md explains each field."""

    state: State = "unresolved"
    reason: str = "no_read"
    summary: str = "No read yet."
    step: int | None = None
    score: float | None = None
    reference: float | None = None
    versus_reference: Difference | None = None
    versus_baseline: Difference | None = None
    gain: str = "not_shown"
    since_step: int | None = None
    fall: Difference | None = None
    last_good_step: int | None = None
    last_good_path: str | None = None
    stale: bool = False
    stop: bool = False
    reads_until_stop: int | None = None
    score_interval: tuple[float, float] | None = None
    set: str | None = None
    role: str | None = None
    slice: str | None = None
    cause: str | None = None
    pass_at: dict[int, PassAt] = field(default_factory=dict, hash=False)
    sets: dict[str, "Verdict"] = field(default_factory=dict, hash=False)
    warnings: list[RolloutWarning] = field(default_factory=list, hash=False)
    headline: str = "No fall seen yet: nothing has been read."
    unguarded: bool = False
    trend: str | None = None

    @property
    def hold(self) -> bool:
        return self.state == "hold"

    def __str__(self) -> str:
        return f"{self.state}: {self.summary}"

    def gone_stale(self) -> "Verdict":
        """Without a sidecar nothing stays clear, and nothing lifts a hold."""
        sets = {name: own.gone_stale() for name, own in self.sets.items()}
        stale = replace(self, stale=True, unguarded=True, sets=sets)
        if self.hold:
            return stale
        stale = replace(stale, state="unresolved", reason="stale", summary="The sidecar is not answering.")
        return replace(stale, headline="Not guarded: the sidecar is not answering.")

    def with_warnings(self, warnings: Iterable[wire.RolloutWarning]) -> "Verdict":
        in_force = [RolloutWarning(each.kind, each.text, each.since_step) for each in warnings]
        return self if in_force == self.warnings else replace(self, warnings=in_force)

    @classmethod
    def from_wire(cls, sent: wire.Verdict) -> "Verdict":
        has = sent.HasField
        return cls(
            state=STATE_NAMES.get(sent.state, "unresolved"),
            reason=sent.reason,
            summary=sent.summary,
            headline=sent.headline,
            unguarded=sent.unguarded,
            trend=sent.trend or None,
            step=sent.step,
            score=sent.score.value if has("score") else None,
            score_interval=(sent.score.low, sent.score.high) if has("score") else None,
            reference=sent.reference.level if has("reference") else None,
            versus_reference=_difference(sent.versus_reference) if has("versus_reference") else None,
            versus_baseline=_difference(sent.versus_baseline) if has("versus_baseline") else None,
            gain=sent.gain or "not_shown",
            since_step=sent.since_step if has("since_step") else None,
            fall=_difference(sent.fall) if has("fall") else None,
            last_good_step=sent.last_good.step if has("last_good") else None,
            last_good_path=sent.last_good.path or None,
            stop=sent.stop,
            reads_until_stop=sent.reads_until_stop if has("reads_until_stop") else None,
            set=sent.set or None,
            role=sent.role or None,
            slice=sent.slice or None,
            cause=sent.cause or None,
            pass_at={each.k: _pass_at(each) for each in sent.pass_at},
            sets={each.set: cls.from_wire(each) for each in sent.sets},
        )


def _difference(sent: wire.Difference) -> Difference:
    return Difference(sent.delta, sent.low, sent.high)


def _pass_at(sent: wire.PassAt) -> PassAt:
    change = _difference(sent.versus_baseline) if sent.HasField("versus_baseline") else None
    return PassAt(sent.score.value, (sent.score.low, sent.score.high), change)
