"""What the sidecar tells a trainer."""

from dataclasses import dataclass, replace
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
    """Current minus earlier, paired by case, with its interval."""

    delta: float
    low: float
    high: float


@dataclass(frozen=True)
class Verdict:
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

    @property
    def hold(self) -> bool:
        return self.state == "hold"

    def __str__(self) -> str:
        return f"{self.state}: {self.summary}"

    def gone_stale(self) -> "Verdict":
        """Without a sidecar nothing stays clear, and nothing lifts a hold."""
        if self.hold:
            return replace(self, stale=True)
        summary = "The sidecar is not answering."
        return replace(self, state="unresolved", reason="stale", summary=summary, stale=True)

    @classmethod
    def from_wire(cls, sent: wire.Verdict) -> "Verdict":
        def difference(field: Literal["versus_reference", "versus_baseline", "fall"]) -> Difference | None:
            value = getattr(sent, field)
            return Difference(value.delta, value.low, value.high) if sent.HasField(field) else None

        return cls(
            state=STATE_NAMES.get(sent.state, "unresolved"),
            reason=sent.reason,
            summary=sent.summary,
            step=sent.step,
            score=sent.score.value if sent.HasField("score") else None,
            reference=sent.reference.level if sent.HasField("reference") else None,
            versus_reference=difference("versus_reference"),
            versus_baseline=difference("versus_baseline"),
            gain=sent.gain or "not_shown",
            since_step=sent.since_step if sent.HasField("since_step") else None,
            fall=difference("fall"),
            last_good_step=sent.last_good.step if sent.HasField("last_good") else None,
            last_good_path=sent.last_good.path or None,
        )
