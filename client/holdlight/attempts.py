"""A handle names, in each upload, the attempt in which the upload was made."""

import threading
from copy import deepcopy
from dataclasses import dataclass, field

from holdlight.sender import BackgroundSender, Message
from holdlight.v1 import trainer_pb2 as wire


def after_rollback(attempt: wire.Attempt, step: int) -> wire.Attempt:
    """The attempt that follows a rollback. Every rank arrives at the same name."""
    later = deepcopy(attempt)
    later.rollbacks, later.step = attempt.rollbacks + 1, step
    return later


class TrainerAttempt:
    """The attempt that a trainer's own process is in, and how far it has got.

    After a rollback, scores for a step that the new attempt has not reached may be an evaluation of the old
    one that has only now finished. They are sent as the old attempt's, and sent again as the new one's if the
    trainer's next call shows that it is at that step.
    """

    def __init__(self, name: wire.Attempt, sender: BackgroundSender) -> None:
        self.name, self._sender = name, sender
        self.reach = self._step_before = -1
        self._scored: set[tuple[str, int]] = set()
        self._abandoned = name, -1, self._scored
        self._doubtful: list[tuple[int, Message]] = []
        # Re-entrant, since a trainer's signal handler may announce a checkpoint.
        self._lock = threading.RLock()

    def begin(self, name: wire.Attempt) -> None:
        with self._lock:
            self._abandoned, self._scored = (self.name, self.reach, self._scored), set()
            self.name, self.reach, self._step_before, self._doubtful = name, name.step, -1, []
            self._sender.resume(name.step, name)

    def follow(self, latest: wire.Attempt, step: int) -> None:
        """Join another rank's rollback, unless this call is one of the old attempt that comes late."""
        went_back = step < self.reach or (step == self.reach and self._step_before <= latest.step)
        if latest.rollbacks > self.name.rollbacks and (went_back or self.reach <= latest.step):
            self.begin(latest)

    def at(self, step: int) -> wire.Attempt:
        """Note that the trainer is at a step."""
        with self._lock:
            self.claim(step)
            self._doubtful = []
            if step > self.reach:
                self._step_before, self.reach = self.reach, step
            return self.name

    def claim(self, step: int) -> None:
        """Send the scores up to a step as the present attempt's: the trainer is there, or awaits them."""
        with self._lock:
            claimed = [scores for scored_step, scores in self._doubtful if scored_step <= step]
            self._doubtful = [entry for entry in self._doubtful if entry[0] > step]
            for scores in claimed:
                self._sender.post(scores, self.name)

    def of_scores(self, set_name: str, step: int, scores: Message) -> wire.Attempt:
        with self._lock:
            old_name, old_reach, old_scored = self._abandoned
            if self.reach < min(step, old_reach) and (set_name, step) not in old_scored:
                self._doubtful.append((step, scores))
                return old_name
            self._scored.add((set_name, step))
            return self.at(step) if step >= self.reach else self.name


@dataclass
class HelperAttempt:
    """The attempt in which a copy of a `Run` went to another process, such as an evaluator, or was forked.

    Its first job is of that attempt. A copy that goes past that job, or goes back, may serve a later one.
    """

    name: wire.Attempt
    last_step: int
    """The last step of its first job."""
    _latest: dict[str | None, int] = field(default_factory=dict)

    def of(self, step: int, series: str | None) -> wire.Attempt:
        """`series` names the uploads that come once for a step, such as a set's scores, and not rollouts."""
        if not self._latest:
            self.last_step = max(self.last_step, step)
        before, self._latest[series] = self._latest.get(series, -1), step
        if step > self.last_step or step < before or (step == before and series is not None):
            self.name = deepcopy(self.name)
            self.name.or_later = True
        return self.name
