"""A handle names, in each upload, the attempt in which the upload was made."""

import threading
import time
from copy import deepcopy
from dataclasses import dataclass, field

from holdlight.sender import BackgroundSender, Message
from holdlight.v1 import trainer_pb2 as wire


def after_rollback(attempt: wire.Attempt, step: int) -> wire.Attempt:
    """The attempt that follows a rollback. Every rank arrives at the same name."""
    later = deepcopy(attempt)
    later.rollbacks, later.step = attempt.rollbacks + 1, step
    later.rolled_back_at_us = time.time_ns() // 1000
    return later


def latest_of_its_job(own: wire.Attempt, *heard_of: wire.Attempt) -> wire.Attempt:
    """An attempt, or the last that followed it by a rollback."""
    return max([own, *(other for other in heard_of if other.id == own.id)], key=lambda one: one.rollbacks)


class TrainerAttempt:
    """The attempt that a trainer's own process is in, and how far it has got.

    After a rollback, scores for a step that the new attempt has not reached may be an evaluation of the old
    one that has only now finished. They are sent as the old attempt's, and sent again as the new one's if the
    trainer's next call shows that it is at that step.
    """

    def __init__(self, name: wire.Attempt, sender: BackgroundSender) -> None:
        self.name, self._sender = name, sender
        self.reach = self._step_before = -1
        self._sent: set[tuple[str, int]] = set()
        """The series and the step of each of its checkpoints and scores."""
        self._abandoned = name, -1, self._sent
        self._doubtful: list[tuple[int, Message]] = []
        # Re-entrant, since a trainer's signal handler may announce a checkpoint.
        self._lock = threading.RLock()

    def begin(self, name: wire.Attempt) -> None:
        with self._lock:
            self._abandoned, self._sent = (self.name, self.reach, self._sent), set()
            self.name, self.reach, self._step_before, self._doubtful = name, name.step, -1, []
            self._sender.resume(name.step, name)

    def follow(self, latest: wire.Attempt, step: int, series: str | None) -> None:
        """Join another process's rollback, unless this call is one of the old attempt that comes late."""
        repeats = series is None or (series, step) in self._sent
        went_back = step < self.reach or (step == self.reach and repeats and self._step_before <= latest.step)
        if latest.rollbacks > self.name.rollbacks and (went_back or self.reach <= latest.step):
            self.begin(latest)

    def at(self, step: int, series: str | None = None) -> wire.Attempt:
        """Note that the trainer is at a step."""
        with self._lock:
            if series:
                self._sent.add((series, step))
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

    def of_scores(self, series: str, step: int, scores: Message) -> wire.Attempt:
        with self._lock:
            old_name, old_reach, old_sent = self._abandoned
            if self.reach < min(step, old_reach) and (series, step) not in old_sent:
                self._doubtful.append((step, scores))
                return old_name
            self._sent.add((series, step))
            return self.at(step) if step >= self.reach else self.name


@dataclass
class HelperAttempt:
    """The attempt in which a copy of a `Run` went to another process, such as an evaluator, or was forked.

    Of a step that the trainer had not reached by then, or once it goes back, it cannot know the attempt.
    """

    name: wire.Attempt
    last_step: int
    """The step that the trainer had reached."""
    _latest: dict[str | None, int] = field(default_factory=dict)

    def of(self, step: int, series: str | None) -> wire.Attempt:
        """`series` names the uploads that come once for a step, such as a set's scores, and not rollouts."""
        before, self._latest[series] = self._latest.get(series, -1), step
        if step > self.last_step or step < before or (step == before and series is not None):
            self.name = deepcopy(self.name)
            self.name.or_later = True
        return self.name
