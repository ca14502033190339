"""What the pool is asked for and what its workers are doing. Hold `changed` to read or write any of it."""

import threading
import time
from dataclasses import dataclass, field

from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.engines.interface import Description, Sample
from holdlight_sidecar.engines.pool.shards import Shards
from holdlight_sidecar.engines.pool.weight_transfer import Parcel


@dataclass(eq=False)
class Load:
    """One request to hold some weights. A worker samples only while it holds the current one."""

    weights: Weights
    parcel: Parcel
    losses: int = 0
    refusal: str = ""
    """Why an engine would not load them."""
    spoiled: bool = False
    """The files have changed or gone, so no more workers can load them."""


@dataclass(eq=False)
class Job:
    load: Load
    policy_prompt: str
    shards: Shards
    samples: list[Sample] = field(default_factory=list)
    """Accepted, and not yet passed on."""


@dataclass
class Board:
    load: Load
    job: Job | None = None
    description: Description | None = None
    """The first worker's, which all must share."""
    starting: set[object] = field(default_factory=set)
    ready: dict[object, Load | None] = field(default_factory=dict)
    """What each admitted worker holds."""
    empty_since: float = field(default_factory=time.monotonic)
    start_failure: str = ""
    """The latest since the pool was last emptied."""
    disagreement: str = ""
    news: list[tuple[bool, str]] = field(default_factory=list)
    """Sentences for the operator, each with whether it is a warning."""
    changed: threading.Condition = field(default_factory=threading.Condition)

    def tell(self, sentence: str, *, warning: bool) -> None:
        """The engine's log has it at once, and the sidecar's messages after the current call."""
        print(sentence, flush=True)
        self.news.append((warning, sentence))
        self.changed.notify_all()

    @property
    def loaded(self) -> bool:
        return self.load in self.ready.values()
