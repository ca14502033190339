"""What the pool is asked for and what its workers are doing. Hold `changed` to read or write any of it."""

import threading
import time
from dataclasses import dataclass, field

from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.engines.interface import Description, Sample
from holdlight_sidecar.engines.pool.dispatcher import Dispatcher
from holdlight_sidecar.engines.pool.weight_transfer import FileSet


@dataclass(eq=False)
class Load:
    """One request to hold some weights. A worker samples only while it holds the current one."""

    weights: Weights
    files: FileSet
    losses: int = 0
    refusal: str = ""
    """Why an engine would not load them."""
    files_changed: bool = False
    """The files have changed or gone, so no more workers can load them."""


@dataclass
class PoolState:
    """What the driver and the threads of its worker slots share."""

    load: Load
    dispatcher: Dispatcher
    """The requests for the current load."""
    samples: list[Sample] = field(default_factory=list)
    """Accepted, and not yet passed on."""
    description: Description | None = None
    """The first worker's, which all must share."""
    starting: set[object] = field(default_factory=set)
    ready: dict[object, Load | None] = field(default_factory=dict)
    """What each admitted worker holds."""
    empty_since: float = field(default_factory=time.monotonic)
    start_failure: str = ""
    """The latest since the pool was last emptied."""
    disagreement: str = ""
    messages: list[tuple[bool, str]] = field(default_factory=list)
    """Sentences for the operator, each with whether it is a warning."""
    changed: threading.Condition = field(default_factory=threading.Condition)

    def tell(self, sentence: str, *, warning: bool) -> None:
        """The engine's log has it at once, and the sidecar's messages after the current call."""
        print(sentence, flush=True)
        self.messages.append((warning, sentence))
        self.changed.notify_all()

    @property
    def loaded(self) -> bool:
        return self.load in self.ready.values()
