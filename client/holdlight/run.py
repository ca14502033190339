"""The trainer's handle. A caller's own mistake raises at the call; nothing about the sidecar does."""

import atexit
import logging
import os
import sys
import threading
import time
import uuid
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, Self

from holdlight import columns
from holdlight.attempts import HelperAttempt, TrainerAttempt, after_rollback, latest_of_its_job
from holdlight.channel import split_address
from holdlight.config import flat_config, seed_settings
from holdlight.encode import RolloutBatches, encodable, scores_upload
from holdlight.fetch import FetchError, fetch_checkpoint
from holdlight.outbox import Place
from holdlight.ranks import Ranks, group_is_yet_to_form
from holdlight.sender import BackgroundSender, Message, spool_only
from holdlight.staging import secure
from holdlight.sweep import fingerprint, place_in_sweep, sidecar_address
from holdlight.termination import sigterm_watch
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.sweeps_pb2 import Round
from holdlight.verdict import Verdict

MAX_NAME_CHARACTERS = 200
MAX_SCORES = 500_000
SIGTERM_WAIT_SECONDS = 3.0
HANDOVER_SECONDS = 30.0
# What is left of a message beside the texts of a read.
MAX_SCORES_BYTES = 56 * 2**20

log = logging.getLogger("holdlight")


def connect(
    address: str | None = None,
    *,
    run: str,
    seed: int | None = None,
    sweep: str | None = None,
    group: str | None = None,
    config: Any = None,
    reads: int | None = None,
    model: str | os.PathLike[str] | None = None,
    start: Any = None,
    prompt: str | None = None,
    score_range: tuple[float, float] | None = None,
    lower_is_better: bool = False,
    resume: str | None = None,
    resume_step: int | None = None,
) -> "Run":
    """Start a run, or resume the one whose `id` is `resume`. Returns at once, sidecar or no sidecar."""
    address = sidecar_address(address)
    split_address(address)
    _check_name("run", run)
    if group is not None:
        _check_name("group", group)
    if reads is not None and not 0 < reads < 2**32:
        raise ValueError(f"reads must be the number of steps that will be read, from 1 up, not {reads}")
    if (resume is None) != (resume_step is None):
        raise ValueError("to resume, give both resume (the run's id) and resume_step (the step restored)")
    seed, sweep = place_in_sweep(seed, sweep)
    info = wire.RunInfo(name=run, seed=seed, sweep=sweep, group=group, prompt=prompt)
    info.planned_reads, info.announces_start = reads or 0, start is not None
    if config is not None:
        info.config.update(flat_config(config))
        info.seeds.update(seed_settings(config))
    if model is not None:
        info.model = model_name(model)
    if score_range or lower_is_better:
        low, high = score_range or (0.0, 1.0)
        if not 0 < high - low < float("inf"):
            raise ValueError(f"score_range must be (low, high), finite and rising, not {score_range}")
        info.scale.CopyFrom(wire.Scale(low=low, high=high, lower_is_better=lower_is_better))
    step = None if resume_step is None else columns.whole_step(resume_step)
    return Run(address, resume or uuid.uuid4().hex, info.SerializeToString(), resume_step=step, start=start)


def _check_name(argument: str, name: str) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_CHARACTERS):
        raise ValueError(f"{argument} must be a name of 1 to {MAX_NAME_CHARACTERS} characters")


def _errors_in_flight() -> tuple[BaseException | None, BaseException | None]:
    """The exception that is being handled, and the uncaught one that Python is exiting on."""
    interactive = hasattr(sys, "ps1")
    return sys.exception(), None if interactive else getattr(sys, "last_value", None)


def model_name(model: str | os.PathLike[str]) -> str:
    """A folder is made absolute, since the sidecar has another working folder."""
    return os.path.abspath(model) if os.path.isdir(model) else os.fspath(model)


class Run:
    """A trainer's handle on one run. It can be shared between threads, forked, and pickled into a worker."""

    _first_place: Place | None = None
    """Where its uploads begin, if it is not as a new sender."""

    def __init__(
        self,
        address: str,
        run_id: str,
        info: bytes,
        owner: bool = True,
        resume_step: int | None = None,
        start: Any = None,
        helper: HelperAttempt | None = None,
    ) -> None:
        self._address, self._proposed_id, self._resume_step = address, run_id, resume_step
        self._info = wire.RunInfo.FromString(info)
        self._owner = owner
        self._pid = os.getpid()
        self._closed = False
        self._announced = False
        self._logged_advice = False, False
        self._answered_step: int | None = None
        self._start, self._helper = start, helper
        self._attempt: TrainerAttempt | None = None
        self._connected_at_us = time.time_ns() // 1000
        self._earlier_errors = _errors_in_flight()
        self._joining = threading.Lock()
        self._joined: tuple[Ranks, BackgroundSender] | None = None
        # Ranks can agree on an id only once their process group exists, which it will by the first call.
        if not group_is_yet_to_form():
            self._join()
        self._sigterm = sigterm_watch(self._pid) if owner else None
        if self._sigterm:
            self._sigterm.begin(self._end_on_sigterm)
        atexit.register(self.close)

    @property
    def id(self) -> str:
        """Save it with the trainer's state, to resume the run."""
        return self._sender.outbox.hello.run_id

    def rollouts(
        self,
        step: int,
        *,
        prompts: Any,
        completions: Any,
        rewards: Any = None,
        parts: Mapping[str, Any] | None = None,
    ) -> None:
        """Record a step's samples: one prompt, completion, reward and value of each part per row."""
        prompts = columns.copy_texts("prompts", prompts)
        completions = columns.copy_texts("completions", completions)
        parts = {str(name): columns.copy_numbers(name, part) for name, part in (parts or {}).items()}
        given = {"prompts": prompts, "completions": completions}
        if rewards is not None:
            given["rewards"] = rewards = columns.copy_numbers("rewards", rewards)
        columns.require_equal_lengths(given | {f"part {name!r}": part for name, part in parts.items()})
        batches = RolloutBatches(columns.whole_step(step), prompts, completions, rewards or (), parts)
        if prompts:
            self._post(batches, self._attempt_at(batches.step))

    def checkpoint(
        self, step: int, source: Any = None, *, prompt: str | None = None, winner: bool = False
    ) -> None:
        """Announce a saved folder or its URL, a live model (saved during the call) or a prompt, on rank 0.

        `winner` nominates it as the run's entry in its sweep, in place of the last checkpoint.
        """
        step = columns.whole_step(step)
        if (source is None) == (prompt is None):
            raise ValueError("give either a checkpoint (a folder or a model) or prompt=")
        self._announced = True
        # A nominee may be an earlier policy, which is no sign that this rank has gone back.
        attempt = self._attempt.name if winner and self._attempt else self._attempt_at(step, "checkpoints")
        if not self._ranks.leads:
            return
        if prompt is None:
            checkpoint = secure(step, source)
        else:
            checkpoint = wire.Checkpoint(step=step, prompt=encodable(prompt))
        checkpoint.winner = winner
        self._post(wire.Upload(checkpoint=checkpoint), attempt)

    def round(self, step: int, *, sampled: Any = (), proposed: Any = (), cost: float = 0.0) -> None:
        """Fingerprint the cases that a round of a search sampled and the texts it proposed. Calls add up."""
        if not 0 <= cost < float("inf"):
            raise ValueError(f"cost must be a finite number from 0 up, not {cost}")
        searched = Round(
            step=columns.whole_step(step),
            sampled=fingerprint(columns.copy_labels("sampled", sampled)),
            proposed=fingerprint(columns.copy_labels("proposed", proposed)),
            cost=cost,
        )
        self._post(wire.Upload(round=searched), self._attempt_at(searched.step))

    def scores(
        self,
        step: int,
        *,
        case_ids: Any,
        scores: Any,
        slices: Any = None,
        clusters: Any = None,
        set: str | None = None,
        prompts: Any = None,
        completions: Any = None,
    ) -> None:
        """Submit one whole read of `set` that was evaluated elsewhere. None is unscorable, not zero."""
        step = columns.whole_step(step)
        if set is not None:
            _check_name("set", set)
        labelled = {"case_ids": case_ids, "slices": slices, "clusters": clusters}
        given: dict[str, Any] = {
            name: list(map(encodable, columns.copy_labels(name, column)))
            for name, column in labelled.items()
            if column is not None or name == "case_ids"
        }
        given["scores"] = columns.copy_numbers("scores", scores)
        texts = {
            name: columns.copy_texts(
                name, ["" if text is None else text for text in columns.as_list(name, column)]
            )
            for name, column in {"prompts": prompts, "completions": completions}.items()
            if column is not None
        }
        columns.require_equal_lengths(given | texts)
        if not 0 < len(given["scores"]) <= MAX_SCORES:
            raise ValueError(f"a read has 1 to {MAX_SCORES:,} scores, not {len(given['scores']):,}")
        read = wire.Scores(step=step, set=set, **given)
        if read.ByteSize() > MAX_SCORES_BYTES:
            raise ValueError("case_ids, slices and clusters take over 56 MiB; give short ids, not texts")
        self._announced = True
        upload = partial(scores_upload, read, texts.get("prompts", ()), texts.get("completions", ()))
        self._post(upload, self._attempt_at(step, f"scores of {read.set}", upload))

    @property
    def verdict(self) -> Verdict:
        verdict = self._sender.verdict
        out_of_touch = self._forked or (self._sender.connection.down and not self._closed)
        return verdict.gone_stale() if out_of_touch else verdict

    def should_stop(self) -> bool:
        """True once the verdict advises a stop. Ranks that each call it once a step get the same answer."""
        verdict = self._sender.verdict
        before, self._logged_advice = self._logged_advice, (verdict.hold, verdict.stop)
        if verdict.hold and self._logged_advice != before and self._ranks.leads:
            log.warning("holdlight: %s\n%s", verdict.headline, verdict)
        return verdict.stop if self._forked else self._ranks.should_stop(verdict.stop)

    def wait(self, step: int, timeout: float | None = 600) -> Verdict | None:
        """Block until every set has judged `step` or later, or the run holds there. None on a timeout."""

        def missed() -> Verdict | None:
            """The answer for a slow rank, which asks only after another has acted on it and rolled back."""
            own, old, last = self._attempt, self._sender.verdict_before_attempt, self._answered_step
            if not own or self._latest_attempt(own.name).rollbacks == own.name.rollbacks:
                return None
            is_of_the_old = step <= own.reach if last is None else last < step
            return old if is_of_the_old and old.state == "hold" and step <= (old.step or 0) else None

        def answered() -> bool:
            sent = self._sender.latest
            if missed():
                return True
            if sent is None or sent.step < step or (sent.starting_model and self._announced):
                return False
            all_read = all(unread > step for unread in self._sender.unread_steps)
            return self._sender.reads_are_durable and (all_read or sent.state == wire.STATE_HOLD)

        self._join()
        if self._attempt and not (self._forked or self._closed):
            self._attempt.claim(step)
        came = answered() if self._forked or self._closed else self._sender.wait_for(answered, timeout)
        if not came:
            return None
        verdict, self._answered_step = missed() or self._sender.verdict, step
        return verdict

    def flush(self, timeout: float | None = 30) -> bool:
        """Block until the sidecar has everything so far on its disk. Returns whether it has."""
        return not self._forked and self._sender.flush(timeout) and not self._sender.outbox.dropped

    def rollback(self, folder: str | os.PathLike[str], timeout: float = 3600) -> int:
        """Fetch the last good checkpoint into `folder`, open a new attempt from its step, return that.

        Nothing is fetched where the last good policy is the starting model, at step 0.
        """
        sent = None if self._forked else self._sender.latest
        if sent is None or not (sent.last_good.checkpoint_id or sent.last_good.starting_model):
            raise FetchError("the sidecar has no good checkpoint of this run")
        if not sent.last_good.starting_model:
            request = wire.FetchRequest(run_id=self.id, checkpoint_id=sent.last_good.checkpoint_id)
            fetch_checkpoint(self._address, request, Path(folder), timeout)
        self._go_back(sent.last_good.step)
        self._ranks.publish(stop=False)
        return sent.last_good.step

    def close(self, timeout: float | None = None) -> None:
        """End the run. What the sidecar has not taken by `timeout` stays in the spool. Also runs at exit.

        Without one it waits for as long as the sidecar is taking data.
        """
        if not self._forked:
            self._wait_if_dying()
            self._end(timeout)
            self._wait_if_dying()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        copy = partial(Run, owner=False, helper=self._hand_over())
        return copy, (self._address, self.id, self._info.SerializeToString())

    def _go_back(self, step: int) -> None:
        if self._attempt:
            self._attempt.begin(after_rollback(self._latest_attempt(self._attempt.name), step))
            self._ranks.tell_of_rollback(self._attempt.name.SerializeToString().hex())
        elif self._helper:
            self._helper = HelperAttempt(after_rollback(self._latest_attempt(self._helper.name), step), step)
            self._sender.resume(step, self._helper.name)
            self._sender.flush(HANDOVER_SECONDS)  # The trainer learns of it from the sidecar.
        else:
            self._sender.resume(step)

    def _latest_attempt(self, own: wire.Attempt) -> wire.Attempt:
        return latest_of_its_job(own, self._sender.attempt)

    def _first_attempt(self, ranks: Ranks, sender: BackgroundSender) -> TrainerAttempt:
        attempt = TrainerAttempt(wire.Attempt(id=sender.outbox.hello.run_id), sender)
        if self._resume_step is not None:
            name = ranks.agree("attempt", uuid.uuid4().hex)
            attempt.begin(
                wire.Attempt(id=name, step=self._resume_step, connected_at_us=self._connected_at_us)
            )
        elif self._start is not None and ranks.leads:
            sender.post(wire.Upload(checkpoint=secure(0, self._start)), attempt.name)
        return attempt

    def _hand_over(self) -> HelperAttempt | None:
        self._join()
        if self._helper or not self._attempt:
            return deepcopy(self._helper)
        return HelperAttempt(self._attempt.name, self._attempt.reach)

    def _attempt_at(
        self, step: int, series: str | None = None, scores: Message | None = None
    ) -> wire.Attempt | None:
        """The attempt that a call at this step is made in. `series` is as for `HelperAttempt.of`."""
        ranks = self._ranks
        if self._forked and not self._helper:
            self._helper = self._hand_over()
        if self._helper or not self._attempt:
            return self._helper.of(step, series) if self._helper else None
        told = wire.Attempt.FromString(bytes.fromhex(ranks.latest_rollback() or ""))
        self._attempt.follow(latest_of_its_job(self._attempt.name, told, self._sender.attempt), step, series)
        if scores:
            return self._attempt.of_scores(series or "", step, scores)
        return self._attempt.at(step, series)

    def _failure(self) -> str:
        """The signal or the type of the exception that is ending the trainer, if one is."""
        if self._sigterm and self._sigterm.received():
            return "SIGTERM"
        for error, earlier in zip(_errors_in_flight(), self._earlier_errors, strict=True):
            finished = isinstance(error, StopIteration) or (isinstance(error, SystemExit) and not error.code)
            if error is not None and error is not earlier and not finished:
                return type(error).__name__
        return ""

    def _join(self) -> tuple[Ranks, BackgroundSender]:
        if self._joined is None:
            with self._joining:
                if self._joined is None:
                    ranks = Ranks(self._info.name if self._owner and not self._forked else None)
                    sender = BackgroundSender(
                        self._address, ranks.agree("id", self._proposed_id), self._info, self._first_place
                    )
                    if self._owner:
                        self._attempt = self._first_attempt(ranks, sender)
                    self._joined = ranks, sender
        return self._joined

    @property
    def _ranks(self) -> Ranks:
        return self._join()[0]

    @property
    def _sender(self) -> BackgroundSender:
        return self._join()[1]

    @property
    def _forked(self) -> bool:
        return os.getpid() != self._pid

    def _post(self, posted: RolloutBatches | Message, attempt: wire.Attempt | None = None) -> None:
        if self._closed:
            self._wait_if_dying()
            raise ValueError("this run is closed")
        if self._forked:
            spool_only(self._address, self.id, self._info, posted, attempt)
        else:
            self._sender.post(posted, attempt)

    def _end(self, timeout: float | None) -> None:
        if self._closed or self._joined is None:
            return
        self._closed = True
        atexit.unregister(self.close)
        if self._attempt and self._ranks.leads:
            end = wire.Upload(end=wire.End(failure=self._failure()))
            self._sender.post(end, self._latest_attempt(self._attempt.name))
        try:
            self._sender.close(timeout)
        finally:
            if self._sigterm:
                self._sigterm.finish(self._end_on_sigterm)

    def _end_on_sigterm(self) -> None:
        if self._closed:  # the trainer's own close is still waiting
            self._sender.close(SIGTERM_WAIT_SECONDS)
        self._end(SIGTERM_WAIT_SECONDS)

    def _wait_if_dying(self) -> None:
        if self._sigterm and not self._forked:
            self._sigterm.wait_if_dying()
