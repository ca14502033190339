"""These are a sweep and its candidates as the analysis sees them, whether from the log or a score table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, get_args

from holdlight_sidecar.stats.power import MINUTES_PER_CASE

if TYPE_CHECKING:
    from holdlight.v1.sweeps_pb2 import Shipment
    from holdlight_sidecar.views.wear import Selections
Kind = Literal["baseline", "seed", "entered"]
TieBreak = Literal["tokens", "cost", "latency", "editability"]
Axis = TieBreak | Literal["score", "none"]
TIE_BREAKS: tuple[TieBreak, ...] = get_args(TieBreak)


@dataclass(frozen=True)
class Candidate:
    """A candidate is the baseline, a seed's winner, or a prompt that a person entered."""

    name: str
    kind: Kind
    samples: Mapping[str, Sequence[float]]
    """Each case's scores, by case id; NaN if unscorable."""
    seed: int | None = None
    run_id: str = ""
    step: int | None = None
    prompt: str | None = None
    """None for weights."""
    weights_digest: str = ""
    path: str = ""
    """Where its weights are."""
    prompt_tokens: float | None = None
    """The mean for a request, the case included."""
    completion_tokens: float | None = None
    latencies: Sequence[float] = ()
    """Seconds, of requests that were timed singly."""
    read_seconds: float | None = None
    author: str = ""
    """The person who wrote or owns it; empty for a machine's work."""
    rating: int | None = None
    """How easy it is to edit, from 1 (hard) to 5, as the user recorded."""
    held_on: Sequence[str] = ()
    """The guarding sets on which it lies within a fall."""
    unread_on: Sequence[str] = ()
    """The guarding sets that have no usable read of it."""
    ablation_of: str = ""
    """The candidate that it copies, less `removed`."""
    removed: Sequence[str] = ()
    group: str = ""
    """The name of its group. Only the seeds of one group are pooled."""


@dataclass(frozen=True)
class Missing:
    """This is a seed or an entry that has no comparable read, with the reason."""

    name: str
    seed: int | None
    state: Literal["running", "failed"]
    reason: str
    run_id: str = ""


@dataclass(frozen=True)
class Lineage:
    """The lineage says whether the seeds searched apart."""

    duplicates: Sequence[Sequence[str]]
    """Groups of candidates whose first rounds were identical."""
    parted_at: int | None
    """The round, from 1, by which every run differs from every other; None if some never do."""
    independent: bool | None
    """Fingerprints differ in rounds 1 and 3. None where those rounds were not recorded."""
    sentences: Sequence[str]


@dataclass(frozen=True)
class Sweep:
    """A sweep is the candidates' scores on the first set, with all else that is known of them."""

    name: str
    candidates: Sequence[Candidate]
    """Winners and entries, all read under one protocol."""
    baseline: Candidate | None = None
    missing: Sequence[Missing] = ()
    clusters: Mapping[str, str] = field(default_factory=dict)
    low: float = 0.0
    high: float = 1.0
    lower_is_better: bool = False
    lineage: Lineage | None = None
    wear: "Selections | None" = None
    shipped: "Shipment | None" = None
    seconds: float | None = None
    """From the first launch to the last read."""
    run_seconds: float | None = None
    """Summed over the seeds."""
    cost: float | None = None
    notes: Sequence[str] = ()
    """What a reader must know about how it was loaded."""
    set_name: str = ""
    other_sets: Sequence["Sweep"] = ()
    """The same candidates on each further set. They are shown, and never ranked."""

    @property
    def everyone(self) -> list[Candidate]:
        return [*filter(None, [self.baseline]), *self.candidates]


@dataclass(frozen=True)
class Preferences:
    """Preferences are the user's say in how a proposal is chosen."""

    axes: tuple[TieBreak, ...] = TIE_BREAKS
    """What chooses among tied candidates, in order."""
    input_price: float | None = None
    """Of a million tokens."""
    output_price: float | None = None
    allow_flagged: bool = False
    minutes_per_case: float = MINUTES_PER_CASE


DEFAULTS = Preferences()
