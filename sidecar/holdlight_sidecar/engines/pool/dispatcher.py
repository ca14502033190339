"""The pool's bookkeeping divides requests among workers, so that each is answered once. It does no I/O."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from holdlight_sidecar.engines.interface import Request, Sample

# How long a worker may go without a decoding step before an idle one takes over its requests.
STALL_SECONDS = 10.0


@dataclass(eq=False)
class _Entry:
    request: Request
    losses: int = 0
    """Workers that died while they had it."""
    takeovers: int = 0


@dataclass
class _Assignment:
    progressed_at: float
    entries: dict[int, _Entry] = field(default_factory=dict)
    to_abort: list[int] = field(default_factory=list)


class Dispatcher:
    """A queue of requests, from which each worker is topped up as its samples finish.

    A request belongs to one worker at a time, and moves only if that worker dies or stalls. Racing a long
    sample on a second worker would be quicker, but where two engines differ in their last bits the first
    answer is more often the shorter one, and that would bias the scores.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._waiting: dict[int, _Entry] = {}
        self._assignments: dict[Hashable, _Assignment] = {}
        self.most_losses = 0
        """The most workers that were lost on any one request."""

    @property
    def unfinished(self) -> int:
        return len(self._waiting) + sum(len(each.entries) for each in self._assignments.values())

    def add(self, requests: Iterable[Request]) -> None:
        self._waiting |= {request.id: _Entry(request) for request in requests}

    def abort(self, ids: Iterable[int]) -> None:
        unwanted = set(ids)
        for each in unwanted:
            self._waiting.pop(each, None)
        for assignment in self._assignments.values():
            for each in unwanted & assignment.entries.keys():
                del assignment.entries[each]
                assignment.to_abort.append(each)

    def has_work(self, worker: Hashable) -> bool:
        return worker in self._assignments and bool(self._assignments[worker].entries)

    def take(self, worker: Hashable, workers: int, now: float) -> tuple[list[int], list[Request]]:
        """The ids that one of `workers` should abort, and then the requests that it should add."""
        own = self._assignments.setdefault(worker, _Assignment(now))
        if not own.entries:
            own.progressed_at = now
            if not self._waiting:
                self._requeue_stalled(now)
        fair_share = -(-self.unfinished // workers)
        room = max(0, min(self._capacity, fair_share) - len(own.entries))
        taken = {each: self._waiting.pop(each) for each in list(islice(self._waiting, room))}
        own.entries |= taken
        to_abort, own.to_abort = own.to_abort, []
        return to_abort, [entry.request for entry in taken.values()]

    def accept(self, worker: Hashable, samples: Sequence[Sample], progressed_at: float) -> list[Sample]:
        """Those of a worker's samples that are still wanted from it."""
        own = self._assignments[worker]
        own.progressed_at = progressed_at
        return [sample for sample in samples if own.entries.pop(sample.id, None)]

    def lose(self, worker: Hashable) -> None:
        if assignment := self._assignments.pop(worker, None):
            for entry in assignment.entries.values():
                entry.losses += 1
                self.most_losses = max(self.most_losses, entry.losses)
            self._waiting = assignment.entries | self._waiting

    def _requeue_stalled(self, now: float) -> None:
        for assignment in self._assignments.values():
            # The patience doubles, or a step that is merely long would send requests to and fro for ever.
            takeovers = max((entry.takeovers for entry in assignment.entries.values()), default=0)
            if now - assignment.progressed_at > STALL_SECONDS * 2**takeovers:
                for entry in assignment.entries.values():
                    entry.takeovers += 1
                self._waiting |= assignment.entries
                assignment.to_abort += assignment.entries
                assignment.entries = {}
